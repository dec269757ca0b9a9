"""Rules made from other rules."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .._support import arguments
from .base import Rule, StatefulRule, WeightRule, check_parameter
from .signals import Signals


def check_wrapped(wrapper: Any, kinds: tuple[type, ...]) -> None:
    """Refuse a wrapper whose `rule` is of none of these kinds."""
    name, rule = type(wrapper).__name__, wrapper.rule
    if isinstance(rule, kinds):
        return
    if isinstance(rule, StatefulRule | WeightRule):
        fix = "Write what it does into that rule itself."
    elif isinstance(rule, type):
        fix = f"Did you mean {rule.__name__}(...)?"
    else:
        fix = f"The rule comes first: {name}(rule, ...)."
    allowed = " or ".join(kind.__name__ for kind in kinds)
    raise TypeError(f"{name} wraps an instance of {allowed}, got rule={rule!r}. {fix}")


@dataclass(frozen=True)
class Wrapper(Rule):
    """A rule that answers as `rule` does, except where a subclass says otherwise."""

    rule: Rule

    def __post_init__(self) -> None:
        # `without_vectors` makes a `WrappedStatefulRule` of these two, and of no subclass.
        takes_memory = type(self) in (WeightDecay, Scheduled)
        check_wrapped(self, (Rule, StatefulRule) if takes_memory else (Rule,))

    def modulation(self, s: Signals) -> Tensor:
        return self.rule.modulation(s)

    def shrinkage(self, s: Signals) -> Tensor | float:
        return self.rule.shrinkage(s)

    def readout_change(self, s: Signals) -> Tensor | float:
        return self.rule.readout_change(s)

    def mixing(self, s: Signals) -> Tensor | float:
        return self.rule.mixing(s)

    def initial_state(self, units: int) -> Tensor | None:
        return self.rule.initial_state(units)

    def state_change(self, s: Signals) -> Tensor | float:
        return self.rule.state_change(s)


@dataclass(frozen=True)
class WrappedStatefulRule(StatefulRule):
    """A wrapper around a `StatefulRule`, as the `StatefulRule` that it stands for."""

    wrapper: Any

    def initial_state(self, units: int) -> Tensor:
        return self.wrapper.rule.initial_state(units)

    def step(self, s: Signals, state: Tensor) -> tuple[Tensor, Tensor]:
        f, state = self.wrapper.rule.step(s, state)
        if isinstance(self.wrapper, Scheduled):
            f = self.wrapper.factor(s.t) * f
        return f, state

    def shrinkage(self, s: Signals) -> Tensor | float:
        return self.wrapper.shrinkage(s)

    def mixing(self, s: Signals) -> Tensor | float:
        return self.wrapper.mixing(s)

    def readout_change(self, s: Signals) -> Tensor | float:
        return self.wrapper.readout_change(s)


def innermost(rule: Any) -> Any:
    """The rule inside any number of wrappers."""
    return innermost(rule.rule) if isinstance(rule, Wrapper) else rule


@dataclass(frozen=True)
class WeightDecay(Wrapper):
    """`rule`, with `rate` added to its shrinkage λ.

    Left alone, the weights decay as exp(−λt). The readout does not decay.
    """

    rate: float

    def __post_init__(self) -> None:
        super().__post_init__()
        check_parameter(self, "rate", arguments.number, 0)

    def shrinkage(self, s: Signals) -> Tensor | float:
        return self.rule.shrinkage(s) + self.rate


@dataclass(frozen=True)
class Scheduled(Wrapper):
    """`rule`, with f and the readout's change scaled by `factor(t)`, where t is a tensor.

    The shrinkage, the mixing and the change of the rule's state are not scaled.
    """

    factor: Callable[[Tensor], Tensor | float]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.factor):
            raise TypeError(
                f"factor must be a function of time, such as lambda t: 1 / (1 + t); "
                f"got {self.factor!r}."
            )

    def modulation(self, s: Signals) -> Tensor:
        return self.factor(s.t) * self.rule.modulation(s)

    def readout_change(self, s: Signals) -> Tensor | float:
        g = self.rule.readout_change(s)
        return self.factor(s.t) * g if isinstance(g, Tensor) else g
