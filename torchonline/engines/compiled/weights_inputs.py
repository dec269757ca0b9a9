"""The weights engine's inputs. Each function returns the N numbers of the example with this key."""

from collections.abc import Callable
from functools import partial
from operator import mul
from typing import NamedTuple

import numpy as np

from ...compiler.code import Array, Code, Index, Variable
from ...compiler.lanes import F32, F64, I32, I64, Lanes, constant, fma, side_by_side, where
from .passes import fill
from .random_numbers import GOLDEN, around_circle, radius, sfc64, uniform, word

_GENERATORS = 8  # few enough to keep their state in registers
_PAIRS_AT_ONCE = 32


class Source(NamedTuple):
    size: Lanes  # N
    # With room for three inputs in float32, two in float64, and then the rows of a drift.
    scratch: Array
    data: Array  # a data set, or the `input_table`
    data_count: Lanes


def room(size: Index, place: Index) -> Index:
    """Where the scratch space keeps input number `place`: N float32, in whole blocks."""
    return place * _PAIRS_AT_ONCE * ((size - 1) // (2 * _PAIRS_AT_ONCE) + 1)


def wide_room(size: Index, place: Index) -> Index:
    """Likewise, for N float64."""
    return room(size, 3 + 2 * place)


def gaussian_input(code: Code, source: Source, key: Lanes, place: Index) -> Array:
    """From SFC64 generators that the key seeds, which take half the time of hashing each word."""
    x = (source.scratch + room(source.size, place)).of(F32)
    keys = key + code.table(np.arange(_GENERATORS)).of(I64, _GENERATORS)[0] * GOLDEN
    a, b, c = (Variable(word(keys, k * _GENERATORS)) for k in range(3))
    step = Variable(constant(code, 1, I64, _GENERATORS))

    def halves() -> Lanes:
        """Any half of a word may pair with any other, which saves sorting them."""
        words = []
        for _ in range(_PAIRS_AT_ONCE // 2 // _GENERATORS):
            bits, a.value, b.value, c.value = sfc64(a.value, b.value, c.value, step.value)
            step.value += 1
            words.append(bits)
        return side_by_side(words, _GENERATORS).bits_as(I32)

    # Each round ends the pairs of the one before, and so need not wait for its own square roots.
    radii, angles = Variable(radius(halves())), Variable(halves())
    for first in code.rolled(0, source.size, 2 * _PAIRS_AT_ONCE):
        normals = (x + first).of(F32, _PAIRS_AT_ONCE)
        normals[0], normals[1] = around_circle(radii.value, angles.value)
        radii.value = radius(halves())
        angles.value = halves()
    return x


def shaped_input(
    code: Code, source: Source, key: Lanes, place: Index, shape: Callable[..., Lanes], row: Array
) -> Array:
    """`shape` of each white number and the number of `row` in its place."""
    z, x = gaussian_input(code, source, key, 2), source.scratch + wide_room(source.size, place)
    fill(x, source.size, shape, z, row)
    return x


def covariance_input(code: Code, source: Source, key: Lanes, place: Index) -> Array:
    return shaped_input(code, source, key, place, mul, source.data)


def cluster_input(
    code: Code, source: Source, key: Lanes, place: Index, mean: Array, deviation: Lanes
) -> Array:
    return shaped_input(code, source, key, place, partial(fma, deviation), mean)


def binary_input(code: Code, source: Source, key: Lanes, place: Index) -> Array:
    x = (source.scratch + room(source.size, place)).of(F32)
    masks = code.table(1 << np.arange(32)).of(I64, 32)[0].to(I32)
    for part in code.loop((source.size + 31) // 32):
        bits = (word(key, part) >> 32).to(I32)
        x.of(F32, 32)[part] = where(masks & bits, constant(code, 1, F32), -1)
    return x


def data_input(code: Code, source: Source, key: Lanes, place: Index) -> Array:
    return source.data + source.size * (uniform(word(key, 0)) * source.data_count).to(I64)


# With the kind of number that each gives.
INPUTS: dict[str, tuple[Callable[..., Array], str]] = {
    "gaussian": (gaussian_input, F32),
    "covariance": (covariance_input, F64),
    "clusters": (cluster_input, F64),
    "binary": (binary_input, F32),
    "data": (data_input, F64),
}
