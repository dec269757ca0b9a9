"""In phase retrieval a student follows a drifting teacher only between two learning rates."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xarray as xr

import torchonline as to

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from experiments.figure import Figure, main

N, T_MAX = 4000, 200
GRID = {"eta": np.arange(1, 19) / 100, "drift": np.arange(1, 20, 2) / 100}
SIMULATED = {"eta": GRID["eta"][1::2], "drift": GRID["drift"][::2]}
CUTS = (0.01, 0.05, 0.13)
RATE, OVERLAP = r"learning rate $\eta$", "steady $R^2$"


def pair(drift: float, device: Any = None) -> tuple[to.Student, to.Teacher]:
    shape = {"activation": torch.square, "device": device}
    teacher = to.Teacher(N, orthonormal=True, drift=drift, **shape)
    return to.Student(N, spherical=True, **shape).initialize(teacher, R_J=0.5), teacher


def predict(eta: float, drift: float) -> xr.DataArray:
    return to.theory.fixed_point(*pair(drift), to.GradientRule(eta)).R ** 2


def simulate(grid: dict[str, Any], device: Any = None, t_max: float = T_MAX) -> xr.DataArray:
    """Each replica's R², averaged over the second half of its run."""

    def build(eta: float, drift: float) -> to.Trainer:
        return to.Trainer(*pair(drift, device), to.GradientRule(eta), replicas=16, theory=None)

    late = to.sweep(build, grid, t_max=t_max, times=np.linspace(t_max / 2, t_max, 51))
    return (late.simulation.R**2).mean("t", skipna=False)


def draw(figure: Figure) -> None:
    predicted, measured = to.scan(predict, GRID).value, simulate(SIMULATED, figure.device)
    plane, cuts = figure.panels((RATE, "drift"), (RATE, OVERLAP))
    scale: Any = {"vmin": 0, "vmax": 1, "cmap": "Blues"}
    predicted.plot(x="eta", ax=plane.ax, cbar_kwargs={"label": OVERLAP}, **scale)
    means = measured.mean("replica", skipna=False).to_dataframe().reset_index()
    plane.ax.scatter(means.eta, means.drift, 45, means.R, edgecolors="black", **scale)
    rates = np.linspace(0, 1 / 6, 101)
    plane.guide("boundary", rates, 4 * rates - 24 * rates**2)
    plane.ax.set(xlabel=RATE, ylabel=r"drift $\delta$", xlim=(0.005, 0.185))

    for drift in CUTS:
        label = rf"$\delta$ = {drift}"
        cuts.theory(label, predicted.eta, predicted.sel(drift=drift))
        cuts.simulation(label, measured.eta, measured.sel(drift=drift))
    cuts.ax.set_ylim(top=1.35)


if __name__ == "__main__":
    main(draw)
