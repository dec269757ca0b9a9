"""In phase retrieval a random start is almost a fixed point, and leaving it takes a time ∝ ln N."""

import math
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xarray as xr

import torchonline as to

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from experiments.figure import TIME, Figure, main

SIZES, ETA, T_MAX, ESCAPED = (100, 300, 1000, 3000, 10_000), 0.01, 400, 0.5
RULE, OBSERVE = to.GradientRule(ETA), {"overlap": lambda o: o.R[..., 0, 0].abs()}
# The geometric mean of |z| for a standard normal z. A random start has the overlap z/√N.
TYPICAL = math.exp(-np.euler_gamma / 2) / math.sqrt(2)


def pair(size: int, device: Any = None) -> tuple[to.Student, to.Teacher]:
    shape = {"activation": torch.square, "device": device}
    teacher = to.Teacher(size, orthonormal=True, **shape)
    student = to.Student(size, spherical=True, **shape)
    return student.initialize(teacher, R_J=TYPICAL / size**0.5), teacher


def simulate(size: int, device: Any = None, **options: Any) -> xr.DataArray:
    options |= {"starts": "random", "observe": OBSERVE, "theory": None}
    trainer = to.Trainer(*pair(size, device), RULE, **options)
    return trainer.fit(T_MAX, times=T_MAX + 1).simulation.overlap


def predict(size: int) -> xr.DataArray:
    """From a typical start. From the mean of the starts, R = 0, the theory would never leave."""
    return to.theory.solve(*pair(size), RULE, np.arange(T_MAX + 1), observe=OBSERVE).overlap


def escape_time(overlap: xr.DataArray) -> xr.DataArray:
    """NaN for a run that has not escaped."""
    return overlap.t.where(overlap > ESCAPED).min("t")


def draw(figure: Figure) -> None:
    runs, times = figure.panels((TIME, "overlap $|R|$"), ("$N$", "time until $|R|$ = 0.5"))
    times.ax.set_xscale("log")
    measured = {
        size: simulate(size, figure.device, replicas=64, log_dir=figure.folder / f"N={size}")
        for size in SIZES
    }
    predicted = {size: predict(size) for size in SIZES}
    runs.ax.set_xlim(0, 250)
    for replica in measured[1000][:16]:
        runs.guide("single runs, $N$ = 1000", replica.t, replica, "-")
    runs.theory("from a typical start", predicted[1000].t, predicted[1000])
    times.theory("from a typical start", SIZES, [escape_time(x) for x in predicted.values()])
    times.simulation("random starts", SIZES, [escape_time(x) for x in measured.values()])


if __name__ == "__main__":
    main(draw)
