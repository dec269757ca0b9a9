"""Descent on a loss."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._support import arguments
from . import optimizers
from .base import ADDED_LATER, RuleWithRate, WeightRule, check_parameter
from .signals import RuleError, Signals

Loss = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class GradientRule(RuleWithRate):
    """On-line gradient descent on a loss E, with the step η/N: f = −η ∂E/∂field.

    Args:
        readout_eta: trains the student's readout too, by g = −readout_eta · ∂E/∂readout.
        loss: `loss(output, target)`, with one number for each example. None is
            ½ |target − output|², for which f = η (target − output) · slope.
    """

    readout_eta: float = field(default=0.0, kw_only=True, metadata=ADDED_LATER)
    loss: Loss | None = field(default=None, kw_only=True, metadata=ADDED_LATER)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_parameter(self, "readout_eta", arguments.number)
        if isinstance(self.loss, type) or not (self.loss is None or callable(self.loss)):
            raise TypeError(
                f"loss must be a function, loss(output, target), or None; got {self.loss!r}."
            )

    def modulation(self, s: Signals) -> Tensor:
        return s.backward(self.eta * self._descent(s))[0]

    def readout_change(self, s: Signals) -> Tensor | float:
        return s.backward(self.readout_eta * self._descent(s))[1] if self.readout_eta else 0.0

    def _descent(self, s: Signals) -> Tensor:
        """−∂E/∂output."""
        if self.loss is None:
            return s.target - s.output
        return s._once_for(self.loss, partial(_descent_in_example, self.loss, s))


def _descent_in_example(loss: Loss, s: Signals) -> Tensor:
    """−∂loss/∂output, in the shape of `s.output`."""
    # Torch's losses take the axes [batch, outputs], so an episode's axis joins the batch.
    target, output = s.target.flatten(0, -2), s.output.flatten(0, -2)
    with suppress(RuntimeError, IndexError):
        return _descent_of(loss, output, target).view_as(s.output)
    try:  # binary_cross_entropy refuses the whole batch for the NaN of one diverged replica
        descent = _descent_of(loss, output.nan_to_num(), target.nan_to_num())
    except (RuntimeError, IndexError) as error:
        # It is no RuleError, since the rule's check may still mend a mismatch of dtypes.
        raise RuntimeError(f"loss(output, target) fails: {error}") from error
    return (descent + 0 * (output + target)).view_as(s.output)


def _descent_of(loss: Loss, output: Tensor, target: Tensor) -> Tensor:
    """−∂loss/∂output, for tensors `[batch, outputs]`."""
    with torch.enable_grad():
        leaf = output.detach().requires_grad_()
        try:
            losses = loss(leaf.clone(), target.clone())
        except TypeError as error:
            raise RuleError(f"loss cannot be called as loss(output, target): {error}") from error
    if not isinstance(losses, Tensor) or losses.shape != output.shape[:-1]:
        found = list(losses.shape) if isinstance(losses, Tensor) else type(losses).__name__
        raise RuleError(
            f"loss must return one number for each example, of the shape "
            f"{list(output.shape[:-1])}; got {found}. Sum over the outputs with .sum(-1), and "
            "give torch's losses reduction='none'."
        )
    if not losses.requires_grad:
        raise RuleError(
            "loss has no gradient by its first argument, the output. To record an error that "
            "counts mistakes, pass it in errors=."
        )
    return torch.autograd.grad(losses, leaf, -torch.ones_like(losses))[0]


@dataclass(frozen=True, init=False)
class TorchOptimizer(WeightRule):
    """An elementwise `torch.optim` optimiser on ½ |target − output|², for the student's weight.

    An example is `TorchOptimizer(Adam, lr=1e-3)`.
    `lr` is torch's own, so SGD with `lr = eta / N` is `GradientRule(eta)`. Whatever the optimiser
    keeps from step to step is the rule's state.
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
        gradient = s.backward(s.output - s.target)[0].unsqueeze(-1) * x.unsqueeze(-2)
        moved, state = optimizers.step(self.optimizer, self.options, weight, gradient, state)
        return moved - weight, state
