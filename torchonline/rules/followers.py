"""Rules that give each unit a second vector: a velocity, or a running average."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from .._support import arguments
from .base import Rule, StatefulRule, check_parameter
from .signals import RuleError, Signals
from .wrappers import Scheduled, WeightDecay, WrappedStatefulRule, check_wrapped


@dataclass(frozen=True)
class _WithVector(Rule):
    """A wrapper that adds a vector for each unit. That is no part of f: see `without_vectors`."""

    rule: Rule | StatefulRule

    def __post_init__(self) -> None:
        check_wrapped(self, (Rule, StatefulRule))

    def modulation(self, s: Signals) -> Tensor:
        name = "Momentum" if isinstance(self, Momentum) else "Averaged"
        raise RuleError(
            f"{name} would have no effect inside a rule of your own, or as its base class. Put it "
            f"outside: {name}(YourRule(...), ...)."
        )


@dataclass(frozen=True)
class Momentum(_WithVector):
    """`rule` with a velocity P, which starts at 0: P ← βP + f xᵀ/N, then W += (1 − β) P.

    Only f passes through P. The shrinkage and the readout's change act directly.
    """

    beta: float

    def __post_init__(self) -> None:
        super().__post_init__()
        check_parameter(self, "beta", arguments.number)
        if not 0 <= self.beta < 1:
            raise ValueError(f"beta must be at least 0 and below 1, got {self.beta!r}.")


@dataclass(frozen=True)
class Averaged(_WithVector):
    """`rule` with a running average of the weights, W̄ ← W̄ + `rate` (W − W̄)/N.

    W̄ starts at W, and forgets as exp(−rate · t). Results gain its error, `eps_average`.
    """

    rate: float

    def __post_init__(self) -> None:
        super().__post_init__()
        check_parameter(self, "rate", arguments.number, 0)


class UnwrappedRule(NamedTuple):
    """A rule, and the parameters of the `Momentum` and `Averaged` that were around it."""

    rule: Any
    beta: float | None = None
    rate: float | None = None


def without_vectors(rule: Any) -> UnwrappedRule:
    """Take `Momentum` and `Averaged` out of the library's wrappers, however they are nested.

    A wrapper that is then around a `StatefulRule` becomes one itself.
    """
    if type(rule) not in (Momentum, Averaged, Scheduled, WeightDecay):
        return UnwrappedRule(rule)
    inner = without_vectors(rule.rule)
    if isinstance(rule, Scheduled | WeightDecay):
        same = inner.rule is rule.rule
        rule = rule if same else replace(rule, rule=inner.rule)
        has_memory = isinstance(inner.rule, StatefulRule)
        return inner._replace(rule=WrappedStatefulRule(rule) if has_memory else rule)
    name = "beta" if isinstance(rule, Momentum) else "rate"
    if getattr(inner, name) is not None:
        raise RuleError(f"The rule has {type(rule).__name__} twice; keep one of them.")
    return inner._replace(**{name: getattr(rule, name)})
