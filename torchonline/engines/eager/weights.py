"""The weights engine in torch operations: the plain dynamics, which every problem can run on."""

import torch
from torch import Tensor

from ..._support.seeds import next_seed
from ...dynamics.checks import CheckedRule
from ...dynamics.span import Overlaps
from ...rules import WeightRule
from ..base import Start
from .graphs import Feed
from .stepper import TorchEngine


class TorchWeights(TorchEngine):
    name = "weights"

    @classmethod
    def unsupported(cls, rule: CheckedRule) -> str | None:
        return None

    @classmethod
    def bytes_per_replica(cls, rule: CheckedRule) -> int:
        copies = 12 if isinstance(rule.rule, WeightRule) else 4
        return 8 * rule.problem.size * (copies * rule.problem.student.units + 2)

    def __init__(self, rule: CheckedRule, start: Start) -> None:
        problem = rule.problem
        super().__init__(rule, start, problem.size)
        weight = start.weight.expand(start.replicas, -1, -1)
        self._weight = weight.clone(memory_format=torch.contiguous_format)
        self._truth = problem.teacher_rows[problem.truth_rows]
        self._shown = problem.teacher_rows[problem.shown_rows].unflatten(
            0, (problem.shown_count, -1)
        )

    def _draw_inputs(self, length: int, generator: torch.Generator, shown: Tensor) -> Feed:
        inputs = self.problem.inputs.sample(length * self.start.replicas, generator)
        feed = {"x": inputs.double().unflatten(0, (length, -1)), "member": shown}
        if self.problem.custom_teacher is not None:
            feed["teacher_seed"] = next_seed(generator) + torch.arange(length, device="cpu")
        return feed

    def _step(self, feed: Feed) -> None:
        problem, weight, x, reads = self.problem, self._weight, feed["x"], self.rule.reads
        if problem.custom_teacher is None:
            shown = self._shown[feed["member"]] if problem.members else self._shown
            teacher_field = x @ shown[0].T if len(shown) == 1 else (shown @ x[..., None])[..., 0]
            label = None
        else:
            seed = int(feed["teacher_seed"])
            label = problem.custom_labels(x, seed)
            teacher_field = problem.custom_fields(x, seed) if "teacher_field" in reads else label
        update = self._ask_rule(
            feed,
            field=(weight @ x[..., None])[..., 0],
            teacher_field=teacher_field,
            label=label,
            Q=weight.square().sum(-1) if "Q" in reads else None,
            R=(weight * self._truth).sum(-1) if "R" in reads else None,
            weight=weight,
            x=x,
        )
        if self.rule.shrinks:
            weight.mul_(self._kept_fraction(update))
        if isinstance(self.rule.rule, WeightRule):
            weight.add_(update.change)
        else:
            weight.addcmul_(update.change[..., None], x[:, None], value=1 / problem.size)
        if problem.spherical:
            weight.mul_(self._radii / weight.norm(dim=-1, keepdim=True))

    def _students(self) -> Tensor:
        return self._weight

    def _overlaps(self) -> Overlaps:
        return self.problem.span.overlaps(self._weight)

    def weights(self, count: int) -> Tensor:
        return self._weight[:count].clone()
