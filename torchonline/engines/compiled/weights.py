"""The weights engine as native CPU code."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ...compiler import lower
from ...dynamics.checks import CheckedRule
from ...dynamics.span import Overlaps
from ...rules import WeightRule
from ..base import Start
from . import native
from .layouts import common_layout, input_room
from .team import CompiledEngine, aligned_zeros, why_not_compiled


class CompiledWeights(CompiledEngine):
    name = "weights"

    @classmethod
    def unsupported(cls, rule: CheckedRule) -> str | None:
        return cls.why_not_for_problem(rule) or why_not_compiled(rule)

    @staticmethod
    def why_not_for_problem(rule: CheckedRule) -> str | None:
        """What stands in the way whatever operations the rule uses."""
        problem = rule.problem
        if problem.device.type != "cpu":
            return f"the weights engine is compiled for the CPU only, not for {problem.device}"
        if isinstance(rule.rule, WeightRule):
            return "a WeightRule runs on the torch back end only"
        if problem.custom_teacher is not None:
            return problem.why_not_gaussian
        if problem.inputs.kind == "callable":
            return "compiled code cannot call a function for its inputs"
        return None

    @classmethod
    def bytes_per_replica(cls, rule: CheckedRule) -> int:
        return 8 * (len(lower(rule).slots) + 3 * rule.problem.student.units * rule.problem.size)

    def __init__(self, rule: CheckedRule, start: Start) -> None:
        super().__init__(rule, start)
        problem, program = self.problem, lower(rule)
        self._weight = torch.from_numpy(aligned_zeros(start.replicas, *start.weight.shape[1:]))
        self._weight.copy_(start.weight)
        self._data = torch.empty(0) if problem.inputs.data is None else problem.inputs.data.double()
        at = common_layout(rule, program, start)
        at = at._replace(data=self._data.data_ptr(), data_count=len(self._data))
        self._form_team(program, at, problem.teacher_rows.numpy(), input_room(problem.size, 2))

    def _share_out(self) -> list[list[tuple[int, int, int]]]:
        threads = min(self.start.threads, self.start.replicas)
        bounds = [self.start.replicas * k // threads for k in range(threads + 1)]
        return [[(first, stop - first, 1)] for first, stop in pairwise(bounds)]

    def _load_loop(self, width: int) -> native.Native:
        return native.weights_loop(self.problem.inputs.kind)

    def advance(self, stops: Sequence[int]) -> Overlaps:
        overlaps = []
        for stop in stops:
            self.train(stop)
            overlaps.append(self.problem.span.overlaps(self._weight))
        return Overlaps.stack(overlaps)

    def train(self, stop: int) -> None:
        self._run([stop], self._weight.numpy())

    def students(self) -> Tensor:
        return self._weight.clone()

    def weights(self, count: int) -> Tensor:
        return self._weight[:count].clone()

    def restore(self, example: int, students: Tensor, rule_state: Any) -> None:
        self.example = example
        self._weight.copy_(students)
        self._write(self._layout.state, rule_state)
