"""The numbers that describe structured inputs: written as a table, and read inside a kernel."""

import torch
from torch import Tensor

from ...compiler.code import Array, Code
from ...compiler.lanes import I64, Lanes, constant
from ...compiler.primitives import Slots
from ...dynamics.model import Model
from ..base import Form
from ..reduced import factor_freedoms
from .plan import KernelSpec


def input_table(model: Model, form: Form) -> Tensor:
    """For clusters, a row for each: its bound among the uniforms, its deviation and its labels.

    For a covariance, the deviation of the input along each of the form's coordinates.
    """
    if (mixture := model.inputs.mixture) is not None:
        return torch.column_stack([mixture.bounds, mixture.deviations, mixture.labels]).flatten()
    return form.fixed.new_empty(0) if form.deviations is None else form.deviations


def overlap_table(model: Model, form: Form) -> Tensor:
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


class Cluster:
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
