"""The three kinds of rule. Each is a pure function, and the leading axes of tensors are a batch."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .signals import Signals


class _TrainsReadout:
    def readout_change(self, s: Signals) -> Tensor | float:
        """g in v ← v + g/N, for the student's readout v, in the shape of `s.field`.

        The plain number 0 leaves the readout alone.
        """
        return 0.0


class Rule(_TrainsReadout, ABC):
    """A rule of the form W ← (1 − λ/N) W + f xᵀ/N. It runs everywhere, and has a theory."""

    @abstractmethod
    def modulation(self, s: Signals) -> Tensor:
        """f, with the learning rate included, in the shape of `s.field`."""

    def shrinkage(self, s: Signals) -> Tensor | float:
        """λ: a number, or a tensor whose last axis is 1 or the student's units."""
        return 0.0


class StatefulRule(_TrainsReadout, ABC):
    """A `Rule` with a memory for each replica. It runs everywhere, but has no theory."""

    @abstractmethod
    def initial_state(self, units: int) -> Tensor:
        """The state of one replica, without batch axes."""

    @abstractmethod
    def step(self, s: Signals, state: Tensor) -> tuple[Tensor, Tensor]:
        """f and the next state. Here the state has the signals' batch axes in front."""

    def shrinkage(self, s: Signals) -> Tensor | float:
        """λ: a number, or a tensor whose last axis is 1 or the student's units."""
        return 0.0


class WeightRule(_TrainsReadout, ABC):
    """Any change of the weights. It runs on the weights engine with torch, without theory."""

    def initial_state(self, weight: Tensor) -> Any:
        """The state for `weight`, `[..., units, N]`: None, a tensor, or containers of tensors.

        The containers may be tuples, lists and dicts.
        """
        return None

    @abstractmethod
    def update(self, weight: Tensor, x: Tensor, s: Signals, state: Any) -> tuple[Tensor, Any]:
        """The change to add to `weight` for the input `x`, `[..., N]`, and the next state."""


AnyRule = Rule | StatefulRule | WeightRule

# Marks a field that a built-in rule gained after a release. Stored runs describe their rule as
# text, which leaves the field out while it has its default, so that older runs still match.
ADDED_LATER = {"added_later": True}


def check_parameter(rule: Any, name: str, check: Callable[..., float], *bounds: float) -> None:
    """Replace a frozen rule's parameter by its checked value."""
    object.__setattr__(rule, name, check(name, getattr(rule, name), *bounds))
