"""Rules that estimate the gradient from the change of E = ½ |target − output|² under noise."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .._support import arguments
from .base import RuleWithRate, WeightRule, check_parameter
from .signals import Signals


def _error_change(s: Signals, perturbed: Tensor, baseline: Tensor) -> Tensor:
    """E at the fields `perturbed` minus E at `baseline`. Both trials share the output noise."""
    aim = s.target - (s.output - s.respond(s.field))
    first, second = s.respond(perturbed), s.respond(baseline)
    # a² − b² as (a − b)(a + b), which keeps its digits for small perturbations.
    return ((second - first) * (aim - 0.5 * (first + second))).sum(-1, keepdim=True)


@dataclass(frozen=True)
class SNP(RuleWithRate):
    """Node perturbation, f = −η (E_ξ − E) ξ/σ_ξ², where ξ is noise on the fields.

    Eq. 5 of Hara, Katahira and Okada, "Statistical Mechanics of Node-perturbation Learning with
    Noisy Baseline". `perturbation_var` is σ_ξ².
    """

    perturbation_var: float

    def __post_init__(self) -> None:
        super().__post_init__()
        check_parameter(self, "perturbation_var", arguments.positive)

    def modulation(self, s: Signals) -> Tensor:
        xi = self.perturbation_var**0.5 * s.randn(s.field.shape[-1])
        return -self.eta / self.perturbation_var * _error_change(s, s.field + xi, s.field) * xi


@dataclass(frozen=True)
class DNP(RuleWithRate):
    """Node perturbation with a noisy baseline, f = −η (E_ξ − E_ζ) ξ/σ_ξ².

    Eq. 7 of Hara, Katahira and Okada. `perturbation_var` is σ_ξ², and `gamma` is σ_ζ²/σ_ξ².
    """

    perturbation_var: float
    gamma: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_parameter(self, "perturbation_var", arguments.positive)
        check_parameter(self, "gamma", arguments.number, 0)

    def modulation(self, s: Signals) -> Tensor:
        units = s.field.shape[-1]
        xi = self.perturbation_var**0.5 * s.randn(units)
        zeta = (self.gamma * self.perturbation_var) ** 0.5 * s.randn(units)
        change = _error_change(s, s.field + xi, s.field + zeta)
        return -self.eta / self.perturbation_var * change * xi


@dataclass(frozen=True)
class WeightPerturbation(WeightRule):
    """Weight perturbation, ΔW = −η (E_Ξ − E) Ξ/(N σ²), where Ξ is noise on every weight.

    Its mean is the step of `GradientRule(eta)`. `perturbation_var` is σ², the variance of Ξ, so
    each field is perturbed with the variance N σ².
    """

    eta: float
    perturbation_var: float

    def __post_init__(self) -> None:
        check_parameter(self, "eta", arguments.number)
        check_parameter(self, "perturbation_var", arguments.positive)

    def update(self, weight: Tensor, x: Tensor, s: Signals, state: Any) -> tuple[Tensor, Any]:
        units, n = weight.shape[-2:]
        noise = self.perturbation_var**0.5 * s.randn(units * n).unflatten(-1, (units, n))
        change = _error_change(s, s.field + (noise * x.unsqueeze(-2)).sum(-1), s.field)
        return -self.eta / (n * self.perturbation_var) * change.unsqueeze(-1) * noise, state
