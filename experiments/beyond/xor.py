"""An XOR of four clusters, which one unit cannot learn and a two-layer ReLU network can.

After Refinetti, Goldt, Krzakala and Zdeborová, "Classifying high-dimensional Gaussian mixtures".
"""

import sys
from pathlib import Path
from typing import Any

import torch

import torchonline as to

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from experiments.figure import ERROR, TIME, Figure, main

N, VARIANCE, T_MAX = 2000, 0.05, 60
RULE = to.GradientRule(eta=1.0, readout_eta=1.0)
STUDENTS = {
    "one linear unit": ("linear", 1),
    "one ReLU unit": ("relu", 1),
    "8 ReLU units": ("relu", 8),
}


def xor() -> to.Clusters:
    """The label is +1 at ±μ₁ and −1 at ±μ₂."""
    means = torch.eye(2, N)
    return to.Clusters(torch.cat([means, -means]), [1, -1, 1, -1], variances=VARIANCE)


def trainer(name: str, device: Any = "cpu", **options: Any) -> to.Trainer:
    """The units start with small overlaps, spread around the plane of the means.

    From a random start, the fluctuations at finite N would decide which unit learns what.
    """
    activation, units = STUDENTS[name]
    clusters, order = xor(), torch.arange(units)
    readout = 0.3 * (-1.0) ** (order // 2)
    student = to.Student(N, units, activation=activation, readout=readout, device=device)
    angles = 2 * torch.pi * (order - 0.3) / units
    plane = 0.2 * torch.stack([angles.cos(), angles.sin()], 1)
    student.initialize(clusters, Q=1.0, R=torch.cat([plane, -plane], 1))
    return to.Trainer(student, clusters, RULE, **options)


def draw(figure: Figure) -> None:
    errors, paths = figure.panels((TIME, ERROR), (r"$w \cdot \mu_1$", r"$w \cdot \mu_2$"))
    errors.ax.set(ylim=(0, 0.53))
    paths.ax.set(xlim=(-1.5, 1.5), ylim=(-1.1, 1.1), aspect="equal")
    for number, name in enumerate(STUDENTS):
        log_dir = figure.folder / f"student{number}"
        result = trainer(name, figure.device, replicas=16, log_dir=log_dir).fit(T_MAX)
        errors.curve(name, result)
    for unit in result.theory.unit.values:
        label = "readout > 0" if result.theory.readout[-1, unit] > 0 else "readout < 0"
        paths.theory(label, *result.theory.R_matrix[:, unit, :2].T)
        measured = result.simulation.R_matrix[:, [0, 20, 30, -1], unit].transpose(
            "teacher_unit", "t", ...
        )
        paths.simulation(label, measured[0].mean("replica"), measured[1])


if __name__ == "__main__":
    main(draw)
