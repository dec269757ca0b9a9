"""Calls the rule itself at the points that a numeric average asks for."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..dynamics.example import Example
from ..dynamics.problem import starting_scalars
from .flow import Position, Setting
from .stepping import Budget

_NUMBERS_AT_ONCE = 2**17  # more would leave the cache
_COST_OF_A_CALL = 6e4


@dataclass(frozen=True)
class Mesh:
    """How finely a method of integration looks at the rule."""

    tolerance: float
    reach: float  # in standard deviations
    panel: float  # the width of the first panels, where one variable is all there is
    kept: bool = False  # whether the rule's values on it serve other students nearby


class Sampler:
    """Takes and gives float64 tensors on the CPU, wherever the rule's own tensors live."""

    def __init__(self, setting: Setting, budget: Budget) -> None:
        self.setting, self.rule, self.budget = setting, setting.rule, budget
        problem = setting.problem
        self.width = problem.student.units + problem.teacher.units
        self.width += self.rule.normals + self.rule.uniforms

    def __call__(
        self,
        t: float | Tensor,
        position: Position,
        field: Tensor,
        teacher_field: Tensor,
        normals: Tensor,
        uniforms: Tensor,
    ) -> Tensor:
        """`[1, points, units]` with f, or `[2, points, units]` with f and λ if the rule shrinks."""
        given = {
            "field": field,
            "fixed_field": teacher_field,
            "scalars": starting_scalars(self.setting.problem).expand(len(field), -1),
            "normals": normals,
            "uniforms": uniforms,
        }
        for name, value in self._order_parameters(t, position).items():
            given[name] = torch.as_tensor(value, dtype=field.dtype, device="cpu").expand(
                len(field), -1
            )
        answers = field.new_empty(1 + self.rule.shrinks, *field.shape)
        rows, device = max(256, _NUMBERS_AT_ONCE // self.width), self.setting.problem.device
        for start in range(0, len(field), rows):
            part = {name: value[start : start + rows] for name, value in given.items()}
            self.budget.spend(_COST_OF_A_CALL + len(part["field"]) * (self.width + 3))
            update = self.rule(Example(**{k: v.contiguous().to(device) for k, v in part.items()}))
            answers[0, start : start + rows] = update.change
            if self.rule.shrinks:
                answers[1, start : start + rows] = update.shrinkage
        return answers

    def _order_parameters(self, t: float | Tensor, position: Position) -> dict[str, object]:
        reads, values = self.rule.reads, dict[str, object]()
        if "t" in reads:
            values["t"] = t if isinstance(t, Tensor) else [t]
        if "Q" in reads:
            values["Q"] = position.Q
        if "R" in reads:
            values["R"] = (position.coordinates * self.setting.truth).sum(1)
        return values

    def at_normals(
        self, t: float | Tensor, position: Position, field: Tensor, teacher_field: Tensor, z: Tensor
    ) -> Tensor:
        """The same, with all of the noise made from the standard normals `z`."""
        count = self.rule.normals
        return self(t, position, field, teacher_field, z[:, :count], as_uniform(z[:, count:]))


def as_uniform(z: Tensor) -> Tensor:
    """Φ(z), kept inside the open interval."""
    return (0.5 * torch.erfc(-(0.5**0.5) * z)).clamp(2.0**-60, 1 - 2.0**-53)
