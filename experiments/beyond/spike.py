"""Oja's rule finds the one direction in which the inputs vary more, unless it learns too fast.

The inputs have Σ = 1 + β v vᵀ. The rule uses no label, and the teacher v only measures it.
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
from experiments.figure import TIME, Figure, main

N, BETA, START = 10_000, 1.0, 0.2
SHOWN, ETAS, T_MAX = (0.3, 1.0, 2.5), (0.3, 0.6, 1.0, 1.3, 1.6, 2.5, 3.0), 40


@dataclass(frozen=True)
class Oja(to.Rule):
    """w ← w + η u (x − u w)/N."""

    eta: float

    def modulation(self, s: to.Signals) -> Tensor:
        return self.eta * s.field

    def shrinkage(self, s: to.Signals) -> Tensor:
        return self.eta * s.field**2


def along_spike(o: Any) -> Tensor:
    """w·v, since R = wᵀΣv = (1 + β) w·v and T = 1 + β."""
    return o.R[..., 0, 0] / o.T[..., 0, 0]


def trainer(eta: float, device: Any = "cpu", **options: Any) -> to.Trainer:
    spike = to.Teacher(N, activation="linear", device=device)
    spike.weight.copy_(torch.eye(1, N))
    student = to.Student(N, activation="linear", device=device).initialize(spike, R_J=START)
    inputs = to.GaussianInputs(np.r_[1 + BETA, np.ones(N - 1)])
    return to.Trainer(
        student, spike, Oja(eta), inputs=inputs, observe={"m": along_spike}, **options
    )


def final_overlap(eta: Any) -> Any:
    """Where dm/dt = η m (1 + β − Q) rests. The Euclidean w·w tends to 1 + η/2."""
    return np.sqrt(np.maximum(1 - eta / (2 * BETA), 0))


def draw(figure: Figure) -> None:
    overlap = r"overlap with the spike $w \cdot v$"
    curves, ends = figure.panels((TIME, overlap), (r"learning rate $\eta$", f"final {overlap}"))
    measured = []
    for eta in ETAS:
        log_dir = figure.folder / f"eta{eta}"
        result = trainer(eta, figure.device, replicas=16, log_dir=log_dir).fit(T_MAX)
        measured.append(result.simulation.m[:, -1])
        if eta in SHOWN:
            curves.curve(rf"$\eta$ = {eta:g}", result, "m")
    ends.simulation(f"at $t$ = {T_MAX}", ETAS, measured)
    etas = np.linspace(0, 3, 301)
    ends.guide(r"$\sqrt{1 - \eta / 2\beta}$", etas, final_overlap(etas))


if __name__ == "__main__":
    main(draw)
