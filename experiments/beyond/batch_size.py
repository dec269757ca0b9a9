"""Larger batches save updates in proportion until their size nears N, and then far fewer."""

import math
import sys
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

import torchonline as to

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from experiments.figure import Figure, main

N, SIZES, TARGET = 400, 4 ** np.arange(7), 1e-3


def best_eta(size: int) -> float:
    """A batch multiplies the error by 1 − 2αη + α(1 + α)η², where α = size/N."""
    return 1 / (1 + size / N)


def learn(size: int, eta: float, device: Any = None, **options: Any) -> to.Result:
    """From an error of 1, with each point at the end of a batch."""
    shape = {"activation": "linear", "device": device}
    teacher = to.Teacher(N, orthonormal=True, **shape)
    student = to.Student(N, **shape).initialize(teacher)
    updates = math.ceil(-1.5 * math.log(TARGET) / math.log1p(size / N))
    times = np.unique(np.linspace(0, updates, 101).round()) * size / N
    trainer = to.Trainer(student, teacher, to.GradientRule(eta), batch_size=size, **options)
    return trainer.fit(times[-1], times=times)


def updates_needed(errors: xr.DataArray, size: int) -> np.ndarray:
    """For each curve, interpolated between the points."""
    updates, falls = errors.t.values * N / size, -np.log(errors.transpose(..., "t").values)
    return np.apply_along_axis(lambda fall: np.interp(-math.log(TARGET), fall, updates), -1, falls)


def draw(figure: Figure) -> None:
    panel = figure.panel(
        "batch size", rf"updates until $\epsilon_g$ = {TARGET:g}", xscale="log", yscale="log"
    )
    results = {
        size: learn(size, best_eta(size), figure.device, replicas=16) for size in SIZES.tolist()
    }
    measured, predicted = (
        [updates_needed(getattr(result, part).eps_g, size) for size, result in results.items()]
        for part in ("simulation", "theory")
    )
    panel.simulation(r"each at its best $\eta$", SIZES, measured)
    panel.theory(r"each at its best $\eta$", SIZES, predicted)
    panel.guide("if every example kept its worth", SIZES, predicted[0] / SIZES)


if __name__ == "__main__":
    main(draw)
