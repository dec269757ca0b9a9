"""Descent on the squared error E = ½ |target − output|²."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._support import arguments
from . import optimizers
from .base import ADDED_LATER, WeightRule, check_parameter
from .sign_rules import RuleWithRate
from .signals import Signals


@dataclass(frozen=True)
class GradientRule(RuleWithRate):
    """f = η (target − output) · slope: on-line gradient descent with the step η/N.

    `readout_eta` trains the student's readout too, by g = `readout_eta` (target − output) · hidden.
    """

    readout_eta: float = field(default=0.0, kw_only=True, metadata=ADDED_LATER)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_parameter(self, "readout_eta", arguments.number)

    def modulation(self, s: Signals) -> Tensor:
        return self.eta * (s.target - s.output) * s.slope

    def readout_change(self, s: Signals) -> Tensor | float:
        return self.readout_eta * (s.target - s.output) * s.hidden if self.readout_eta else 0.0


@dataclass(frozen=True, init=False)
class TorchOptimizer(WeightRule):
    """An elementwise `torch.optim` optimiser on E, as in `TorchOptimizer(Adam, lr=1e-3)`.

    `lr` is torch's own, so SGD with `lr = eta / N` is `GradientRule(eta)`. What the optimiser
    keeps from step to step, wherever it does, is the rule's state.
    """

    optimizer: type[torch.optim.Optimizer]
    options: dict[str, Any]

    def __init__(self, optimizer: type[torch.optim.Optimizer], **options: Any) -> None:
        if not (isinstance(optimizer, type) and issubclass(optimizer, torch.optim.Optimizer)):
            raise TypeError(
                f"optimizer must be a class such as torch.optim.Adam, got {optimizer!r}; "
                "pass its options as keywords."
            )
        if optimizer.__name__ in ("LBFGS", "Adafactor", "Muon", "SparseAdam"):
            raise ValueError(
                f"optimizer must treat each dense weight on its own, and {optimizer.__name__} does "
                "not; use an elementwise one such as Adam, or write a WeightRule."
            )
        optimizer([torch.zeros(1)], **options)  # torch checks the options
        object.__setattr__(self, "optimizer", optimizer)
        object.__setattr__(self, "options", options)

    def update(self, weight: Tensor, x: Tensor, s: Signals, state: Any) -> tuple[Tensor, Any]:
        gradient = ((s.output - s.target) * s.slope).unsqueeze(-1) * x.unsqueeze(-2)
        moved, state = optimizers.step(self.optimizer, self.options, weight, gradient, state)
        return moved - weight, state
