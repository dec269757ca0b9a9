"""Rules for sign units. σ is the label shown and u the student's field."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .._support import arguments
from .base import Rule, check_parameter
from .signals import Signals


@dataclass(frozen=True)
class RuleWithRate(Rule):
    eta: float

    def __post_init__(self) -> None:
        check_parameter(self, "eta", arguments.number)


@dataclass(frozen=True)
class Hebbian(RuleWithRate):
    """f = η σ: eq. 19 of Utsumi, Miyoshi and Okada."""

    def modulation(self, s: Signals) -> Tensor:
        return (self.eta * s.target).expand_as(s.field)


@dataclass(frozen=True)
class PerceptronRule(RuleWithRate):
    """f = η σ Θ(−uσ), with Θ(0) = 1: eq. 20 of Utsumi, Miyoshi and Okada.

    It reads the field, so the student's `noise_var` does not reach it.
    """

    def modulation(self, s: Signals) -> Tensor:
        return self.eta * s.target * (s.target * s.field <= 0)


@dataclass(frozen=True)
class AdaTron(RuleWithRate):
    """f = −η u Θ(−uσ). It is proportional to the student, so a zero student stays zero."""

    def modulation(self, s: Signals) -> Tensor:
        return -self.eta * s.field * (s.target * s.field <= 0)


@dataclass(frozen=True)
class OptimalRule(Rule):
    """Kinouchi and Caticha's rule, which raises R_J fastest under one clean sign teacher.

    f = σ w φ(a)/Φ(a), with the window w = l √(1 − R_J²)/R_J and a = σu/w. It reads the oracle R_J.

    The formula is infinite at R_J = 0, runs the wrong way below that, and leaves a zero student
    at rest. So below R_J = 0.05 the window narrows again, to that of R_J = 0.5 at and below 0.005,
    which also keeps l from exploding there; and l counts as at least 0.001.
    """

    def modulation(self, s: Signals) -> Tensor:
        cosine = torch.maximum(s.R_J, (0.55 - 10 * s.R_J).clamp(max=0.5))
        length = s.Q.sqrt().clamp(min=1e-3)
        window = length * (1 - cosine * cosine).clamp(min=1e-16).sqrt() / cosine
        margin = s.target * s.field / window
        # φ/Φ through erfcx, which keeps its digits where both underflow.
        hazard = math.sqrt(2 / math.pi) / torch.special.erfcx(-math.sqrt(0.5) * margin)
        return s.target * window * hazard
