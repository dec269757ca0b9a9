"""The code that kernels need for each kind of input.

A covariance or clusters reach a kernel as a table of numbers. The overlap engine applies that table
to its white random numbers. The weights engine calls the function that `INPUTS` lists for the kind,
which returns the N numbers of the example with a given key. It keeps the previous input too, so
`place` says which of its buffers to fill.
"""

from collections.abc import Callable
from functools import partial
from operator import mul
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...compiler.code import Code, LoopVariable
from ...compiler.lanes import (
    F32,
    I32,
    I64,
    Array,
    Index,
    Lanes,
    constant,
    fma,
    side_by_side,
    smaller,
    where,
)
from ...compiler.primitives import Slots
from ...dynamics.model import Model
from ..base import WeightForm
from ..hashing import advanced, sfc64, word
from ..reduced import factor_freedoms
from ..sets import GENERATORS, PAIRS_AT_ONCE, SEGMENT
from .passes import fill
from .random_numbers import around_circle, radius
from .spec import KernelSpec

_MOST_COMPARED = 64  # clusters; among more, halving finds the picked one sooner


def input_table(model: Model, form: WeightForm) -> Tensor:
    """The numbers that describe the inputs to a kernel.

    For clusters there is a row for each: its cumulative prior, its deviation and its labels. For a
    covariance there is the inputs' deviation along each of the form's coordinates. A data set
    is its own table.
    """
    if (data := model.inputs.data) is not None:
        return data
    if (mixture := model.inputs.mixture) is not None:
        return torch.column_stack([mixture.bounds, mixture.deviations, mixture.labels]).flatten()
    return form.fixed.new_empty(0) if form.deviations is None else form.deviations


def overlap_table(model: Model, form: WeightForm) -> Tensor:
    """The `input_table`, each eigenspace's degrees of freedom, and then the fixed rows."""
    freedoms = [] if form.deviations is None else factor_freedoms(model)
    return torch.cat([input_table(model, form), form.fixed.new_tensor(freedoms), *form.fixed])


def fixed_rows_in(spec: KernelSpec, table: Array) -> Array:
    """The fixed rows in an `overlap_table`."""
    if spec.has_clusters:
        return table + spec.views.count * _cluster_length(spec)
    return table + (spec.row_length + spec.factors) if spec.has_covariance else table


def freedom(spec: KernelSpec, table: Array, size: Lanes, factor: int = 0) -> Lanes:
    """The degrees of freedom of the χ² for the input's part outside `[C | P]`, for P `factor`."""
    if spec.has_covariance:
        return table[spec.row_length + factor].to(I64)
    return size - spec.input_length


def _cluster_length(spec: KernelSpec) -> int:
    return 2 + len(spec.program.frame.fixed_field)


class PickedCluster:
    """The cluster that the uniform number `pick` selects from an `input_table`."""

    def __init__(self, code: Code, spec: KernelSpec, table: Array, pick: Lanes) -> None:
        self._code, self._spec, self._table, length = code, spec, table, _cluster_length(spec)
        bounds, self.number = spec.views.count - 1, constant(code, 0, I64, pick.width)
        if bounds <= _MOST_COMPARED:
            (self.number,) = code.accumulate(
                [self.number],
                bounds,
                lambda c, number: [number + (pick >= table[c * length]).to(I64)],
            )
        else:  # a binary search
            for digit in reversed(range(bounds.bit_length())):
                tried = smaller(self.number + (1 << digit), bounds)
                self.number = where(pick >= table[(tried - 1) * length], tried, self.number)
        self._first = self.number * length

    @property
    def deviation(self) -> Lanes:
        return self._table[self._first + 1]

    def write_labels(self, slots: Slots) -> None:
        labels = self._spec.program.frame.fixed_field
        for j in self._code.loop(len(labels)):
            slots[labels.start + j] = self._table[self._first + (2 + j)]


class InputMemory(NamedTuple):
    """Where the weights engine's kernel finds and keeps its inputs."""

    size: Lanes  # N
    scratch: Array  # three inputs in float32, two in float64, and then the rows of a drift
    data: Array  # the `input_table`


def input_offset(size: Index, place: Index) -> Index:
    """Where the scratch space keeps float32 input number `place`. Each has some padding."""
    return place * PAIRS_AT_ONCE * ((size - 1) // (2 * PAIRS_AT_ONCE) + 1)


def wide_input_offset(size: Index, place: Index) -> Index:
    """Where the scratch space keeps float64 input number `place`."""
    return input_offset(size, 3 + 2 * place)


def gaussian_input(code: Code, memory: InputMemory, key: Lanes, place: Index) -> Array:
    x = (memory.scratch + input_offset(memory.size, place)).of(F32)
    _write_normals(code, x, memory.size, key)
    return x


def training_set_input(code: Code, memory: InputMemory, key: Lanes, place: Index) -> Array:
    """A training set's white input, which torch can make too."""
    x = (memory.scratch + input_offset(memory.size, place)).of(F32)
    for first in code.rolled(0, memory.size, SEGMENT):
        own = advanced(key, first // SEGMENT * (3 * GENERATORS))
        _write_normals(code, x + first, smaller(memory.size - first, SEGMENT), own)
    return x


def _write_normals(code: Code, x: Array, count: Lanes, key: Lanes) -> None:
    """Fill x from SFC64 generators that the key seeds. They are faster than hashing."""
    keys = advanced(key, code.table(np.arange(GENERATORS)).of(I64, GENERATORS)[0])
    a, b, c = (LoopVariable(word(keys, k * GENERATORS)) for k in range(3))
    step = LoopVariable(constant(code, 1, I64, GENERATORS))

    def halves() -> Lanes:
        """Random int32s. Any two of them make a pair, so they need no particular order."""
        words = []
        for _ in range(PAIRS_AT_ONCE // 2 // GENERATORS):
            bits, a.value, b.value, c.value = sfc64(a.value, b.value, c.value, step.value)
            step.value += 1
            words.append(bits)
        return side_by_side(words, GENERATORS).bits_as(I32)

    # Each round uses the radii from the round before, so it need not wait for its square roots.
    radii, angles = LoopVariable(radius(halves())), LoopVariable(halves())
    for first in code.rolled(0, count, 2 * PAIRS_AT_ONCE):
        normals = (x + first).of(F32, PAIRS_AT_ONCE)
        normals[0], normals[1] = around_circle(radii.value, angles.value)
        radii.value = radius(halves())
        angles.value = halves()


def shaped_input(
    code: Code,
    memory: InputMemory,
    key: Lanes,
    place: Index,
    shape: Callable[..., Lanes],
    row: Array,
) -> Array:
    """An input whose entry j is `shape(z[j], row[j])`, for a white input z."""
    z, x = (
        gaussian_input(code, memory, key, 2),
        memory.scratch + wide_input_offset(memory.size, place),
    )
    fill(x, memory.size, shape, z, row)
    return x


def covariance_input(code: Code, memory: InputMemory, key: Lanes, place: Index) -> Array:
    return shaped_input(code, memory, key, place, mul, memory.data)


def cluster_input(
    code: Code, memory: InputMemory, key: Lanes, place: Index, mean: Array, deviation: Lanes
) -> Array:
    return shaped_input(code, memory, key, place, partial(fma, deviation), mean)


def binary_input(code: Code, memory: InputMemory, key: Lanes, place: Index) -> Array:
    x = (memory.scratch + input_offset(memory.size, place)).of(F32)
    masks = code.table(1 << np.arange(32)).of(I64, 32)[0].to(I32)
    for part in code.loop((memory.size + 31) // 32):
        bits = (word(key, part) >> 32).to(I32)
        x.of(F32, 32)[part] = where(masks & bits, constant(code, 1, F32), -1)
    return x


def data_input(code: Code, memory: InputMemory, number: Lanes, place: Index) -> Array:
    """A row of data, whose number takes the place of a key."""
    return memory.data + memory.size * number


# The function that draws each kind of input.
INPUTS: dict[str, Callable[..., Array]] = {
    "gaussian": gaussian_input,
    "covariance": covariance_input,
    "clusters": cluster_input,
    "binary": binary_input,
    "training set": training_set_input,
    "data": data_input,
}
