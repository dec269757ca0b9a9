"""Node perturbation against a running baseline, beside SNP and DNP.

The baseline is an average of the last errors. It needs one trial for each example, not two.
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
from experiments.figure import ERROR, Figure, main

N, ETA, VARIANCE, T_MAX = 1000, 0.1, 0.5, 120
RATES = (0.1, 0.3, 0.5, 0.7, 0.85, 1.0)
OTHERS = {"SNP": to.SNP(ETA, VARIANCE), "DNP": to.DNP(ETA, VARIANCE)}


@dataclass(frozen=True)
class RunningBaseline(to.StatefulRule):
    """f = −η (E_ξ − b) ξ/σ², and then b ← b + α (E_ξ − b)."""

    alpha: float

    def initial_state(self, units: int) -> Tensor:
        return torch.ones(1)

    def step(self, s: to.Signals, state: Tensor) -> tuple[Tensor, Tensor]:
        noise = VARIANCE**0.5 * s.randn(1)
        surprise = 0.5 * (s.target - s.respond(s.field + noise)) ** 2 - state
        return -ETA * surprise * noise / VARIANCE, state + self.alpha * surprise


def modules(device: Any = "cpu") -> tuple[to.Student, to.Teacher]:
    teacher = to.Teacher(N, activation="linear", orthonormal=True, device=device)
    return to.Student(N, activation="linear", device=device).initialize(teacher), teacher


def steady_error(rule: Any) -> float:
    return to.theory.fixed_point(*modules(), rule).eps_g.item()


def late_errors(rule: Any, device: Any = "cpu", **options: Any) -> np.ndarray:
    """Each replica's mean over the second half of its run."""
    trainer = to.Trainer(*modules(device), rule, theory=None, **options)
    return trainer.fit(T_MAX).simulation.eps_g.sel(t=slice(T_MAX / 2, None)).mean("t").values


def draw(figure: Figure) -> None:
    panel = figure.panel(r"the baseline's rate $\alpha$", f"steady {ERROR}")
    rules = [RunningBaseline(alpha) for alpha in RATES]
    panel.theory("running baseline", RATES, [steady_error(rule) for rule in rules])
    runs = [
        late_errors(rule, figure.device, replicas=16, log_dir=figure.folder / f"alpha{rule.alpha}")
        for rule in rules
    ]
    panel.simulation("running baseline", RATES, runs)
    for name, rule in OTHERS.items():
        panel.theory(name, [0, 1], [steady_error(rule)] * 2)
        errors = late_errors(rule, figure.device, replicas=16, log_dir=figure.folder / name)
        panel.simulation(name, [0.5], [errors])


if __name__ == "__main__":
    main(draw)
