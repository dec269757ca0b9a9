"""The weights engine's inputs. Each function returns the N numbers of the example with this key."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...compiler.code import Array, Code, Index, Variable, smaller
from ...compiler.lanes import F32, F64, I32, I64, Lanes, constant, where
from .random_numbers import GOLDEN, around_circle, sfc64, squared_radius, uniform, word

_GENERATORS = 8  # few enough to keep their state in registers
_PAIRS_AT_ONCE = 32
_WORDS_AT_ONCE = 256  # few enough to stay in the first-level cache


class Source(NamedTuple):
    size: Lanes  # N
    scratch: Array  # with room for two inputs, a third for a drift, and then the drift's rows
    data: Array
    data_count: Lanes


def room(size: Index, place: Index) -> Index:
    """Where the scratch space keeps input number `place`: N float32, in whole blocks."""
    return _WORDS_AT_ONCE + place * _PAIRS_AT_ONCE * ((size - 1) // (2 * _PAIRS_AT_ONCE) + 1)


def gaussian_input(code: Code, source: Source, key: Lanes, place: Index) -> Array:
    """From SFC64 generators that the key seeds, which take half the time of hashing each word."""
    x = (source.scratch + room(source.size, place)).of(F32)
    words, halves = source.scratch.of(I64, _GENERATORS), source.scratch.of(I32, _PAIRS_AT_ONCE)
    keys = key + code.table(np.arange(_GENERATORS)).of(I64, _GENERATORS)[0] * GOLDEN
    a, b, c = (Variable(word(keys, k * _GENERATORS)) for k in range(3))
    step = Variable(constant(code, 1, I64, _GENERATORS))
    for first in code.rolled(0, source.size, 2 * _WORDS_AT_ONCE):
        normals = (x + first).of(F32, _PAIRS_AT_ONCE)
        wanted = smaller(source.size - first, 2 * _WORDS_AT_ONCE)
        blocks, rounds = (wanted - 1) // (2 * _PAIRS_AT_ONCE) + 1, _PAIRS_AT_ONCE // _GENERATORS
        for i in code.loop(blocks):
            for k in range(rounds):
                words[rounds * i + k], a.value, b.value, c.value = sfc64(
                    a.value, b.value, c.value, step.value
                )
                step.value += 1
        # Two loops, because short ones overlap better in the processor.
        for i in code.loop(blocks):
            normals[2 * i] = squared_radius(halves[2 * i])
        for i in code.loop(blocks):
            # Any half of a word may pair with any other, which saves sorting them.
            normals[2 * i], normals[2 * i + 1] = around_circle(
                normals[2 * i], halves[2 * i], halves[2 * i + 1]
            )
    return x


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
    "binary": (binary_input, F32),
    "data": (data_input, F64),
}
