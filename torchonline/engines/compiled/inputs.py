"""The weights engine's inputs. Each function returns the N numbers of the example with this key."""

from collections.abc import Callable
from functools import partial
from operator import mul
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...compiler.code import (
    F32,
    F64,
    I32,
    I64,
    Array,
    Code,
    Index,
    Lanes,
    LoopVariable,
    constant,
    fma,
    side_by_side,
    where,
)
from ...compiler.primitives import Slots
from ...dynamics.model import Model
from ..base import WeightForm
from ..reduced import factor_freedoms
from .passes import fill
from .random_numbers import GOLDEN, around_circle, radius, sfc64, uniform, word
from .spec import KernelSpec


def input_table(model: Model, form: WeightForm) -> Tensor:
    """For clusters, a row for each: its bound among the uniforms, its deviation and its labels.

    For a covariance, the deviation of the input along each of the form's coordinates.
    """
    if (mixture := model.inputs.mixture) is not None:
        return torch.column_stack([mixture.bounds, mixture.deviations, mixture.labels]).flatten()
    return form.fixed.new_empty(0) if form.deviations is None else form.deviations


def overlap_table(model: Model, form: WeightForm) -> Tensor:
    """The `input_table`, each eigenspace's degrees of freedom, and then the fixed rows."""
    freedoms = [] if form.deviations is None else factor_freedoms(model)
    return torch.cat([input_table(model, form), form.fixed.new_tensor(freedoms), *form.fixed])


def fixed_rows_in(plan: KernelSpec, table: Array) -> Array:
    """Of an `overlap_table`."""
    if plan.inputs == "clusters":
        return table + plan.views.count * _cluster_length(plan)
    return table + (plan.row_length + plan.factors) if plan.inputs == "covariance" else table


def freedom(plan: KernelSpec, table: Array, size: Lanes, factor: int = 0) -> Lanes:
    """Of the χ² for the part of an input that the coordinates of this P's space leave."""
    if plan.inputs == "covariance":
        return table[plan.row_length + factor].to(I64)
    return size - plan.input_length


def _cluster_length(plan: KernelSpec) -> int:
    return 2 + len(plan.program.frame.fixed_field)


class PickedCluster:
    """The one that the uniform number `chance` picks."""

    def __init__(self, code: Code, plan: KernelSpec, table: Array, chance: Lanes) -> None:
        self._code, self._plan, self._table, length = code, plan, table, _cluster_length(plan)
        (self.number,) = code.accumulate(
            [constant(code, 0, I64, chance.width)],
            plan.views.count - 1,
            lambda c, number: [number + (chance >= table[c * length]).to(I64)],
        )
        self._first = self.number * length

    @property
    def deviation(self) -> Lanes:
        return self._table[self._first + 1]

    def show_labels(self, slots: Slots) -> None:
        labels = self._plan.program.frame.fixed_field
        for j in self._code.loop(len(labels)):
            slots[labels.start + j] = self._table[self._first + (2 + j)]


_GENERATORS = 8  # few enough to keep their state in registers
_PAIRS_AT_ONCE = 32


class InputMemory(NamedTuple):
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


def gaussian_input(code: Code, source: InputMemory, key: Lanes, place: Index) -> Array:
    """From SFC64 generators that the key seeds, which take half the time of hashing each word."""
    x = (source.scratch + room(source.size, place)).of(F32)
    keys = key + code.table(np.arange(_GENERATORS)).of(I64, _GENERATORS)[0] * GOLDEN
    a, b, c = (LoopVariable(word(keys, k * _GENERATORS)) for k in range(3))
    step = LoopVariable(constant(code, 1, I64, _GENERATORS))

    def halves() -> Lanes:
        """Any half of a word may pair with any other, which saves sorting them."""
        words = []
        for _ in range(_PAIRS_AT_ONCE // 2 // _GENERATORS):
            bits, a.value, b.value, c.value = sfc64(a.value, b.value, c.value, step.value)
            step.value += 1
            words.append(bits)
        return side_by_side(words, _GENERATORS).bits_as(I32)

    # Each round ends the pairs of the one before, and so need not wait for its own square roots.
    radii, angles = LoopVariable(radius(halves())), LoopVariable(halves())
    for first in code.rolled(0, source.size, 2 * _PAIRS_AT_ONCE):
        normals = (x + first).of(F32, _PAIRS_AT_ONCE)
        normals[0], normals[1] = around_circle(radii.value, angles.value)
        radii.value = radius(halves())
        angles.value = halves()
    return x


def shaped_input(
    code: Code,
    source: InputMemory,
    key: Lanes,
    place: Index,
    shape: Callable[..., Lanes],
    row: Array,
) -> Array:
    """`shape` of each white number and the number of `row` in its place."""
    z, x = gaussian_input(code, source, key, 2), source.scratch + wide_room(source.size, place)
    fill(x, source.size, shape, z, row)
    return x


def covariance_input(code: Code, source: InputMemory, key: Lanes, place: Index) -> Array:
    return shaped_input(code, source, key, place, mul, source.data)


def cluster_input(
    code: Code, source: InputMemory, key: Lanes, place: Index, mean: Array, deviation: Lanes
) -> Array:
    return shaped_input(code, source, key, place, partial(fma, deviation), mean)


def binary_input(code: Code, source: InputMemory, key: Lanes, place: Index) -> Array:
    x = (source.scratch + room(source.size, place)).of(F32)
    masks = code.table(1 << np.arange(32)).of(I64, 32)[0].to(I32)
    for part in code.loop((source.size + 31) // 32):
        bits = (word(key, part) >> 32).to(I32)
        x.of(F32, 32)[part] = where(masks & bits, constant(code, 1, F32), -1)
    return x


def data_input(code: Code, source: InputMemory, key: Lanes, place: Index) -> Array:
    return source.data + source.size * (uniform(word(key, 0)) * source.data_count).to(I64)


# With the kind of number that each gives.
INPUTS: dict[str, tuple[Callable[..., Array], str]] = {
    "gaussian": (gaussian_input, F32),
    "covariance": (covariance_input, F64),
    "clusters": (cluster_input, F64),
    "binary": (binary_input, F32),
    "data": (data_input, F64),
}
