"""Rules for sign units. σ is the label shown and u the student's field."""

from dataclasses import dataclass

from torch import Tensor

from .base import RuleWithRate
from .signals import Signals


@dataclass(frozen=True)
class Hebbian(RuleWithRate):
    """Hebbian learning, f = η σ: eq. 19 of Utsumi, Miyoshi and Okada."""

    def modulation(self, s: Signals) -> Tensor:
        return (self.eta * s.target).expand_as(s.field)


@dataclass(frozen=True)
class PerceptronRule(RuleWithRate):
    """The perceptron rule, f = η σ Θ(−uσ), with Θ(0) = 1: eq. 20 of Utsumi, Miyoshi and Okada.

    It reads the field, so the student's `noise_var` does not reach it.
    """

    def modulation(self, s: Signals) -> Tensor:
        return self.eta * s.target * (s.target * s.field <= 0)


@dataclass(frozen=True)
class AdaTron(RuleWithRate):
    """AdaTron, f = −η u Θ(−uσ). f is proportional to the student, so a zero student stays zero."""

    def modulation(self, s: Signals) -> Tensor:
        return -self.eta * s.field * (s.target * s.field <= 0)
