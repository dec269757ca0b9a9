"""A learning rate that follows the mistakes reaches an error of 1/t without a schedule.

After Barkai, Seung and Sompolinsky, "Local and Global Convergence of On-Line Learning".
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import torchonline as to

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from experiments.figure import ERROR, TIME, Figure, main

N, FIRST_RATE, T_MAX = 2000, 1.0, 1000


@dataclass(frozen=True)
class AdaptiveRate(to.Rule):
    """The perceptron rule, whose rate η changes by a η (b · mistake − η)/N."""

    a: float = 0.4
    b: float = 2.0

    def initial_state(self, units: int) -> Tensor:
        return torch.tensor([FIRST_RATE])

    def modulation(self, s: to.Signals) -> Tensor:
        return s.state * s.target * (s.target * s.field <= 0)

    def state_change(self, s: to.Signals) -> Tensor:
        return self.a * s.state * (self.b * (s.target * s.field <= 0) - s.state)


def late_law(rule: AdaptiveRate) -> tuple[float, float]:
    """k and c in ε_g = k/t and η = c/t.

    At small errors dε/dt = −ηε/√(2π) + η²/2π², so k = c²/(2π² (c/√(2π) − 1)), and c = b k + 1/a.
    """
    root, weight = (2 * np.pi) ** 0.5, rule.b / (2 * np.pi**2)
    roots = np.roots([1 / root - weight, -1 - 1 / (rule.a * root), 1 / rule.a])
    c = float(roots.max())
    return (c - 1 / rule.a) / rule.b, c


def train(rule: to.Rule, device: Any = "cpu", points: int = 81, **options: Any) -> to.Result:
    teacher = to.Teacher(N, orthonormal=True, device=device)
    student = to.Student(N, spherical=True, device=device).initialize(teacher)
    times = np.geomspace(0.1, T_MAX, points)
    return to.Trainer(student, teacher, rule, **options).fit(T_MAX, times=times)


def draw(figure: Figure) -> None:
    errors, rates = figure.panels(
        (TIME, ERROR), (TIME, r"learning rate $\eta$"), xscale="log", yscale="log"
    )
    rule, options = AdaptiveRate(), {"device": figure.device, "replicas": 16}
    result = train(rule, log_dir=figure.folder / "adaptive", **options)
    errors.curve("adaptive rate", result)
    rates.curve("adaptive rate", result, "rule_state", rule_state_0=0)
    constant = train(to.PerceptronRule(FIRST_RATE), log_dir=figure.folder / "constant", **options)
    errors.curve("constant rate", constant)
    late = np.geomspace(5, T_MAX)
    for panel, factor in zip((errors, rates), late_law(rule), strict=True):
        panel.guide(f"{factor:.2f}/$t$", late, factor / late)


if __name__ == "__main__":
    main(draw)
