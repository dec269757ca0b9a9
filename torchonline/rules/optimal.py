"""The rule that raises a sign unit's cosine to the true teacher fastest."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .base import ADDED_LATER, Rule
from .signals import Signals


@dataclass(frozen=True)
class Channel:
    """How the labels relate to the true teacher: all that `OptimalRule` needs to know."""

    flip_prob: float
    noise_var: float  # on a field of variance 1
    cosine: float = 1.0  # R_B: between a member and the true teacher
    mean_cosine: float = 1.0  # q̄: between two members that are drawn independently

    @staticmethod
    def of(teacher: Any) -> "Channel":
        truth = getattr(teacher, "truth", teacher)
        if not (hasattr(truth, "flip_prob") and hasattr(teacher, "weight")):
            raise TypeError(f"teacher must be a Teacher or EnsembleTeachers, got {teacher!r}.")
        if truth.activation != "sign" or truth.units != 1 or truth.readout is not None:
            raise ValueError(
                "OptimalRule's formula is for one sign unit: activation='sign', which jumps at 0 "
                f"only, and no readout. The teacher has units={truth.units}, activation="
                f"{truth.activation!r} and {'no' if truth.readout is None else 'a'} readout. For "
                "other models, see theory.optimal_schedule."
            )
        rows = torch.cat([truth.weight, teacher.weight.flatten(0, -2)]).detach().cpu().double()
        lengths = rows.norm(dim=1)
        if not (lengths.isfinite().all() and lengths.all()):
            raise ValueError("teacher has a weight that is zero or not finite.")
        first, members = rows[0] / lengths[0], rows[1:] / lengths[1:, None]
        cosines, mutual = members @ first, members @ members.mean(0)
        # The paper's construction makes members equal on average only.
        is_rough = getattr(teacher, "construction", "") == "sign_flip"
        allowed = 8 / math.sqrt(rows.shape[1]) if is_rough else 1e-4
        parts = {
            "cosines to the truth": cosines,
            "mean cosines to each other": mutual,
            "relative lengths": lengths[1:] / lengths[1],
        }
        for words, part in parts.items():
            if part.max() - part.min() > allowed:
                raise ValueError(
                    f"OptimalRule needs equal members, but their {words} run from {part.min():.4g} "
                    f"to {part.max():.4g}. A rule cannot tell which member it is shown."
                )
        if cosines.mean().abs() < 1e-6:
            raise ValueError("The members are orthogonal to the truth, so no rule can learn it.")
        noise_var = teacher.noise_var / lengths[1:].square().mean()
        # Rounded, so that a resumed run finds the same rule on another machine.
        numbers = (teacher.flip_prob, noise_var, cosines.mean(), mutual.mean())
        return Channel(*(float(f"{float(x):.10g}") for x in numbers))


@dataclass(frozen=True)
class OptimalRule(Rule):
    """Kinouchi and Caticha's rule, which raises R_J fastest. It reads the oracle ρ = R_J.

    For one clean sign teacher, f = σ w φ(a)/Φ(a), with w = l √(1 − ρ²)/ρ and a = σu/w.

    The formula is infinite at R_J = 0, runs the wrong way below that, and leaves a zero student
    at rest. So below R_J = 0.05 the rule takes a smaller w than the formula's, and from 0.005 down
    the w of R_J = 0.5. That also keeps l from exploding. l counts as at least 0.001.

    With `teacher`, it is the best rule for that teacher's flips p, field noise s and equal members:

        f = (l/ρ) (R_B − ρρ_k) σ (1 − 2p) φ(h) / (w [p + (1 − 2p) Φ(σh)])

    Here ρ_k = ρ q̄/R_B is the cosine to a member, w² = 1 − ρ_k² + s, and h = ρ_k u/(l w). Start it
    from a zero student: l/ρ is then 1 throughout, and a short student with l ≈ ρ counts as having
    l = ρ. The rule keeps the teacher's numbers, not the module.
    """

    teacher: Any = field(default=None, kw_only=True, metadata=ADDED_LATER)

    def __post_init__(self) -> None:
        if not isinstance(self.teacher, Channel | None):
            object.__setattr__(self, "teacher", Channel.of(self.teacher))

    def modulation(self, s: Signals) -> Tensor:
        if isinstance(self.teacher, Channel):
            return _for_channel(self.teacher, s)
        cosine = torch.maximum(s.R_J, _least_cosine(s.R_J))
        length = s.Q.sqrt().clamp(min=1e-3)
        window = length * (1 - cosine * cosine).clamp(min=1e-16).sqrt() / cosine
        return s.target * window * _hazard(s.target * s.field / window)


def _least_cosine(cosine: Tensor) -> Tensor:
    """The floor under the cosine in the formula. `OptimalRule` says why there is one."""
    return (0.55 - 10 * cosine).clamp(max=0.5)


def _hazard(margin: Tensor) -> Tensor:
    """φ/Φ, computed through erfcx, which keeps its digits where both underflow."""
    return math.sqrt(2 / math.pi) / torch.special.erfcx(-math.sqrt(0.5) * margin)


def _for_channel(channel: Channel, s: Signals) -> Tensor:
    """f of `OptimalRule` with a teacher."""
    flips, q = min(channel.flip_prob, 1 - channel.flip_prob), channel.mean_cosine
    label = s.target * math.copysign(1, channel.cosine * (1 - 2 * channel.flip_prob))
    # The cosine and the length are measured in units of the best cosine that the members allow.
    best = abs(channel.cosine) / math.sqrt(q)
    cosine, length = s.R_J / best, s.Q.sqrt() / best
    # From a zero start l = ρ. While both are small l is used, since ρ has noise of order 1/√N.
    is_near_zero = (length < 0.4) & (cosine < length + 0.15) & (cosine > length - 0.15)
    cosine = torch.maximum(cosine, _least_cosine(cosine))
    ratio = torch.where(is_near_zero, 1.0, length / cosine)  # l/ρ
    cosine = torch.where(is_near_zero, length, cosine)
    unknown = (1 - cosine * cosine).clamp(min=1e-16)
    width = (1 - q + channel.noise_var + q * unknown).sqrt()
    margin = label * s.field * (math.sqrt(q) / best) / (ratio * width)
    if flips:
        density = (1 - 2 * flips) / math.sqrt(2 * math.pi) * (-0.5 * margin * margin).exp()
        hazard = density / (flips + (1 - 2 * flips) * torch.special.ndtr(margin))
    else:
        hazard = _hazard(margin)
    return abs(channel.cosine) * label * ratio * unknown / width * hazard
