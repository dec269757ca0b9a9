"""Sanger's rule finds two spikes of the covariance in order, the stronger with its first unit.

After Sanger, "Optimal Unsupervised Learning in a Single-Layer Linear Feedforward Neural Network".
The rule uses no label, and the teacher's rows, which are the spikes, only measure it.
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

N, VARIANCES, ETA, T_MAX = 10_000, (4.0, 2.0), 0.2, 40
START = [[0.1, -0.2], [0.2, 0.1]]  # each unit begins nearer to the other's spike


@dataclass(frozen=True)
class Sanger(to.Rule):
    """wᵢ ← wᵢ + η uᵢ (x − Σ uⱼ wⱼ)/N, with the sum over j ≤ i."""

    eta: float

    def modulation(self, s: to.Signals) -> Tensor:
        return self.eta * s.field

    def mixing(self, s: to.Signals) -> Tensor:
        return -self.eta * (s.field[..., :, None] * s.field[..., None, :]).tril()


def along_spike(unit: int, spike: int) -> Any:
    """The observable w·v, which is wᵀΣv over the spike's variance."""
    return lambda o: o.R[..., unit - 1, spike - 1] / VARIANCES[spike - 1]


OVERLAPS = {f"unit {i}, spike {k}": along_spike(i, k) for i in (1, 2) for k in (1, 2)}


def trainer(device: Any = "cpu", **options: Any) -> to.Trainer:
    spikes = to.Teacher(N, 2, activation="linear", device=device)
    spikes.weight.copy_(torch.eye(2, N))
    student = to.Student(N, 2, activation="linear", device=device).initialize(spikes, R=START)
    inputs = to.GaussianInputs(np.r_[VARIANCES, np.ones(N - 2)])
    return to.Trainer(student, spikes, Sanger(ETA), inputs=inputs, observe=OVERLAPS, **options)


def draw(figure: Figure) -> None:
    panel = figure.panel(TIME, r"overlap with a spike $w \cdot v$")
    result = trainer(figure.device, replicas=16, log_dir=figure.folder / "sanger").fit(T_MAX)
    for name in OVERLAPS:
        panel.curve(name, result, name)


if __name__ == "__main__":
    main(draw)
