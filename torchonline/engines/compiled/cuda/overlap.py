"""The overlap engine on a GPU. Replica i sees the examples that it sees in the CPU kernel."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....compiler import lower
from ....dynamics.checks import CheckedRule
from ....dynamics.span import Overlaps
from ...base import Engine, Start, wait_for
from ...reduced import Reduction, basis_size, why_not_reducible
from ..team import check_answers, replica_streams, sample_slots, why_not_compiled
from . import launch
from .plan import make_plan


class FusedOverlap(Engine):
    name = "overlap"
    backend = "compiled"

    @classmethod
    def unsupported(cls, rule: CheckedRule) -> str | None:
        return why_not_reducible(rule) or why_not_compiled(rule) or launch.why_not_launchable()

    @classmethod
    def bytes_per_replica(cls, rule: CheckedRule) -> int:
        units, basis = rule.problem.student.units, basis_size(rule.problem)
        numbers = basis + units + rule.normals + rule.uniforms
        return 8 * (len(lower(rule).slots) + numbers + 4 * units * (basis + units))

    def __init__(self, rule: CheckedRule, start: Start) -> None:
        from . import kernels

        super().__init__(rule, start)
        program, plan, device = lower(rule), make_plan(rule, start), self.problem.device
        samples = torch.from_numpy(sample_slots(rule, program).T.copy()).to(device)
        launch.launch(kernels.rule_kernel(program.source), samples)
        check_answers(rule, program, samples.T.cpu().numpy())

        self._kernel, self._layout = kernels.overlap_kernel(plan), plan.layout
        self._reduction = Reduction(self.problem, start)
        self._teachers = self.problem.span.coordinates.flatten()
        streams = replica_streams(start, self.name, start.replicas)
        self._streams = torch.from_numpy(streams.view(np.int64)).to(device)
        self._memory = start.weight.new_zeros(plan.column_length, start.replicas)
        self._write(0, torch.from_numpy(program.slots)[None])
        self._write(self._layout.radii, start.weight.norm(dim=-1))
        self.restore(start.example, self._reduction.starting_rows, start.rule_state)

    def _write(self, slot: int, values: Tensor | None) -> None:
        """`values` has a leading axis of replicas, or of one for all."""
        if values is not None:
            columns = values.to(self._memory.device).flatten(1).T
            self._memory[slot : slot + len(columns)] = columns

    def _read(self, start: int, stop: int, like: Tensor) -> Tensor:
        copy = self._memory[start:stop].T.clone(memory_format=torch.contiguous_format)
        return copy.reshape(like.shape)

    def _queue(self, stop: int) -> None:
        if stop > self.example:
            numbers = map(int, (self.example, stop, self.problem.size, self.start.origin))
            launch.launch(self._kernel, self._memory, self._teachers, self._streams, *numbers)
            self.example = stop

    def train(self, stop: int) -> None:
        self._queue(stop)
        wait_for(self.problem.device)

    def advance(self, stops: Sequence[int]) -> Overlaps:
        rows = self._memory.new_empty(len(stops), *self._reduction.starting_rows.shape)
        current = self._memory[self._layout.rows : self._layout.spare].T
        for record, stop in zip(rows.flatten(2), stops, strict=True):
            self._queue(stop)
            record.copy_(current)
        return Overlaps.from_coordinates(rows.cpu().numpy(), self.problem.span.size)

    def students(self) -> Tensor:
        return self._read(self._layout.rows, self._layout.spare, self._reduction.starting_rows)

    def weights(self, count: int) -> Tensor:
        return self._reduction.lift(self.students()[:count], self.example)

    def rule_state(self) -> Tensor | None:
        if self.start.rule_state is None:
            return None
        return self._read(self._layout.state, self._layout.f, self.start.rule_state)

    def restore(self, example: int, students: Tensor, rule_state: Any) -> None:
        self.example = example
        self._write(self._layout.rows, students)
        self._write(self._layout.state, rule_state)
