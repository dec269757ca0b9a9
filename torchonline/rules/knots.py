"""The factor of a schedule that is given by its values at some times."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Knots:
    """A factor that has `values` at times from 0 to `t_max`, evenly spaced in ln(1 + t).

    Between two of those times it is a power of 1 + t, and after `t_max` it is constant.
    """

    t_max: float
    values: tuple[float, ...]

    def __post_init__(self) -> None:
        logs = torch.tensor(self.values, dtype=torch.float64, device="cpu").log()
        vars(self).update(_changes=logs.diff(), _numbers=torch.arange(len(logs) - 1).to(logs))

    def __call__(self, t: Any) -> Tensor:
        """The factor at times of any shape."""
        t = t if isinstance(t, Tensor) else torch.tensor(t, dtype=torch.float64, device="cpu")
        place = t.log1p() * ((len(self.values) - 1) / math.log1p(self.t_max))
        if len(self.values) == 1:
            return place + self.values[0]
        tables = _tables_on(self, t.device) if t.device.type == "cuda" else vars(self)
        passed = (place[..., None] - tables["_numbers"]).clamp(0, 1)
        factor = self.values[0] * (passed * tables["_changes"]).sum(-1).exp()
        # Rounding must not take it past its largest value.
        return factor.minimum(torch.full_like(factor, max(self.values)))


@cache
def _tables_on(knots: Knots, device: torch.device) -> dict[str, Tensor]:
    """The knots' tensors on a GPU. They are kept, since a CUDA graph cannot copy from the host."""
    return {name: vars(knots)[name].to(device) for name in ("_numbers", "_changes")}
