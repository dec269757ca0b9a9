"""Variances that fall as k^−α give a linear unit an error that falls as t^−(1 − 1/α).

Mode k keeps the share exp(−2ηλ_k t) of its error, and the sum over the modes is an integral.
"""

import math
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xarray as xr

import torchonline as to

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from experiments.figure import ERROR, TIME, Figure, main

N, ETA, EXPONENTS, SHOWN = 50_000, 0.3, (1.5, 1.75, 2.0, 2.5, 3.0), (1.5, 2.0, 3.0)
EXAMPLES = np.unique(np.geomspace(1, 4096, 25).round())
FITTED_FROM = 256  # examples


def variances(alpha: float, n: int = N) -> np.ndarray:
    """With the mean 1."""
    powers = np.arange(1.0, n + 1) ** -alpha
    return powers / powers.mean()


def train(alpha: float, n: int = N, device: Any = "cpu", **options: Any) -> to.Result:
    """From zero, towards a teacher that has the same weight in every mode."""
    teacher = to.Teacher(n, activation="linear", device=device)
    teacher.weight.copy_(torch.full((1, n), n**-0.5))
    student = to.Student(n, activation="linear", device=device).initialize(teacher, Q=0)
    inputs, times = to.GaussianInputs(variances(alpha, n)), EXAMPLES / n
    # The closed form is that of the ODE, and not of the mean at this N.
    options |= {"inputs": inputs, "theory": "analytic"}
    trainer = to.Trainer(student, teacher, to.GradientRule(ETA), **options)
    return trainer.fit(times[-1], times=times)


def late_error(alpha: float, t: np.ndarray, n: int = N) -> np.ndarray:
    """The closed form. The examples' noise raises the error by the factor 1/(1 − η/2)."""
    top = variances(alpha, n)[0]
    all_modes = math.gamma(1 - 1 / alpha) / alpha * (2 * ETA * top * t) ** (1 / alpha - 1)
    beyond_n = n ** (1 - alpha) / (alpha - 1)
    return top / n * (all_modes - beyond_n) / (2 - ETA)


def exponent(errors: xr.DataArray, n: int = N) -> np.ndarray:
    """Minus the slope of log ε_g over log t, for each replica."""
    late = errors.sel(t=slice((FITTED_FROM - 0.5) / n, None))
    return -np.polyfit(np.log(late.t), np.log(late.transpose("t", ...)), 1)[0]


def draw(figure: Figure) -> None:
    curves, slopes = figure.panels(
        (TIME, ERROR), (r"the spectrum's exponent $\alpha$", "the learning curve's exponent")
    )
    curves.ax.set(xscale="log", yscale="log")
    measured, predicted = [], []
    for alpha in EXPONENTS:
        log_dir = figure.folder / f"alpha{alpha}"
        result = train(alpha, device=figure.device, replicas=16, log_dir=log_dir)
        measured.append(exponent(result.simulation.eps_g))
        predicted.append(exponent(result.theory.eps_g))
        if alpha in SHOWN:
            curves.curve(rf"$\alpha$ = {alpha:g}", result)
            t = result.theory.t.values[6:]
            curves.guide("closed form", t, late_error(alpha, t))
    slopes.simulation("fitted", EXPONENTS, measured)
    slopes.theory("fitted", EXPONENTS, predicted)
    alphas = np.linspace(1.4, 3.1, 50)
    slopes.guide(r"$1 - 1/\alpha$", alphas, 1 - 1 / alphas)


if __name__ == "__main__":
    main(draw)
