"""Calls the law itself at the points that a numeric average asks for."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...dynamics.example import Example
from ...dynamics.state import State, dot
from .base import Moments, Setting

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

    def __init__(self, setting: Setting) -> None:
        self.setting, self.law = setting, setting.law
        law = setting.law
        self.width = law.rows + law.views.width + law.normals + law.uniforms
        self.extras = law.shrinks + law.moves_scalars  # how many of λ and g there are

    def __call__(
        self,
        t: float | Tensor,
        state: State,
        field: Tensor,
        fixed_field: Tensor,
        normals: Tensor,
        uniforms: Tensor,
    ) -> Tensor:
        """`[1 + extras, points, rows]`: f, then λ if the rows shrink, then g if θ moves."""
        given = {
            "field": field,
            "fixed_field": fixed_field,
            "scalars": torch.tensor(state.scalars, device="cpu").expand(len(field), -1),
            "normals": normals,
            "uniforms": uniforms,
        }
        for name, value in self._order_parameters(t, state).items():
            given[name] = torch.as_tensor(value, dtype=field.dtype, device="cpu").expand(
                len(field), -1
            )
        answers = field.new_empty(1 + self.extras, *field.shape)
        rows, device = max(256, _NUMBERS_AT_ONCE // self.width), self.law.device
        for start in range(0, len(field), rows):
            part = {name: value[start : start + rows] for name, value in given.items()}
            self.setting.budget.spend(_COST_OF_A_CALL + len(part["field"]) * (self.width + 3))
            update = self.law(Example(**{k: v.contiguous().to(device) for k, v in part.items()}))
            answers[0, start : start + rows] = update.change
            if self.law.shrinks:
                answers[1, start : start + rows] = update.shrinkage
            if update.scalar_change is not None:
                answers[-1, start : start + rows] = update.scalar_change
        return answers

    def with_extras(self, moments: Moments, state: State, means: np.ndarray) -> Moments:
        """`moments` of f alone, completed by the `[extras, rows]` means of λ and g."""
        if self.law.shrinks:
            moments = moments.shrunk(state, means[0])
        return moments._replace(scalar_drift=means[-1]) if self.law.moves_scalars else moments

    def _order_parameters(self, t: float | Tensor, state: State) -> dict[str, object]:
        reads, values = self.law.reads, dict[str, object]()
        if "t" in reads:
            values["t"] = t if isinstance(t, Tensor) else [t]
        if "Q" in reads:
            values["Q"] = state.Q
        if "R" in reads:
            values["R"] = dot(state.coordinates, self.setting.fixed[: self.law.rows])
        return values

    def at_normals(
        self, t: float | Tensor, state: State, field: Tensor, fixed_field: Tensor, z: Tensor
    ) -> Tensor:
        """The same, with all of the noise made from the standard normals `z`."""
        count = self.law.normals
        return self(t, state, field, fixed_field, z[:, :count], as_uniform(z[:, count:]))


def as_uniform(z: Tensor) -> Tensor:
    """Φ(z), kept inside the open interval."""
    return (0.5 * torch.erfc(-(0.5**0.5) * z)).clamp(2.0**-60, 1 - 2.0**-53)
