"""The kinds of rule. Each is a pure function, and the leading axes of tensors are a batch."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .._support import arguments
from .signals import Signals


class _TrainsReadout:
    def readout_change(self, s: Signals) -> Tensor | float:
        """g in v ← v + g/N, for the student's readout v, in the shape of `s.readout`.

        The plain number 0 leaves the readout alone.
        """
        return 0.0


class _Shrinks(_TrainsReadout):
    def shrinkage(self, s: Signals) -> Tensor | float:
        """λ in W ← (1 − λ/N) W: a number, or a tensor whose last axis is 1 or the units."""
        return 0.0

    def mixing(self, s: Signals) -> Tensor | float:
        """A in W ← W + A W/N, `[..., units, units]`: unit i gains A[i, j]/N times unit j.

        The plain number 0 mixes nothing.
        """
        return 0.0


class Rule(_Shrinks, ABC):
    """A rule of the form W ← (1 − λ/N) W + f xᵀ/N. It runs on every engine, and has a theory."""

    @abstractmethod
    def modulation(self, s: Signals) -> Tensor:
        """f, with the learning rate included, in the shape of `s.field`."""

    def initial_state(self, units: int) -> Tensor | None:
        """The rule's slow variables at the start, as a 1-D tensor. It reads them as `s.state`."""
        return None

    def state_change(self, s: Signals) -> Tensor | float:
        """g in state ← state + g/N, in the shape of `s.state`. The plain number 0 keeps it."""
        return 0.0


class EpisodeRule(Rule):
    """A `Rule` that sees `length` examples at once, during which the weights stay fixed.

    Its signals and its answers have an axis of `length` before the axes of a single example, so
    `s.field` is `[..., length, units]`. The answers are added up, and t counts every example.
    """

    length: int


class StatefulRule(_Shrinks, ABC):
    """A rule with a state that a single example may change by much, such as a running average.

    It has a theory if the state forgets within N/20 examples. Like a `Rule`, it may define
    `shrinkage`, `mixing` and `readout_change`.
    """

    @abstractmethod
    def initial_state(self, units: int) -> Tensor:
        """The state of one replica, without batch axes."""

    @abstractmethod
    def step(self, s: Signals, state: Tensor) -> tuple[Tensor, Tensor]:
        """f and the next state. Here the state has the signals' batch axes in front."""


class WeightRule(_TrainsReadout, ABC):
    """A rule that makes any change of the weights, and may define a `readout_change`.

    It runs on the weights engine with torch, without theory.
    """

    def initial_state(self, weight: Tensor) -> Any:
        """The state for `weight`, `[..., units, N]`: None, a tensor, or containers of tensors.

        The containers may be tuples, lists and dicts.
        """
        return None

    @abstractmethod
    def update(self, weight: Tensor, x: Tensor, s: Signals, state: Any) -> tuple[Tensor, Any]:
        """The change to add to `weight` for the input `x`, `[..., N]`, and the next state."""


@dataclass(frozen=True)
class RuleWithRate(Rule):
    """A rule with a learning rate η."""

    eta: float

    def __post_init__(self) -> None:
        check_parameter(self, "eta", arguments.number)


AnyRule = Rule | StatefulRule | WeightRule

# Marks a field that a built-in rule gained after a release. Stored runs describe their rule as
# text, which leaves the field out while it has its default, so that older runs still match.
ADDED_LATER = {"added_later": True}


def check_parameter(rule: Any, name: str, check: Callable[..., float], *bounds: float) -> None:
    """Replace a frozen rule's parameter by its checked value."""
    object.__setattr__(rule, name, check(name, getattr(rule, name), *bounds))
