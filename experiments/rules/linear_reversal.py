"""With linear units, more and more varied teachers help for η < 1 and hurt for η > 1.

This is the model that Utsumi, Miyoshi and Okada compare theirs with in "Statistical Mechanics of
Nonlinear On-line Learning for Ensemble Teachers".
"""

import sys
from pathlib import Path

import numpy as np
import xarray as xr

import torchonline as to

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from experiments.figure import Figure, main

N, R_B, NOISE_VAR = 2000, 0.7, 0.1
ETAS, SIMULATED_ETAS = np.linspace(0.01, 1.5, 150), (0.2, 0.6, 1.0, 1.4)
SETTLED, T_MAX = 50, 100


def steady_error(figure: Figure, eta: float, count: int, q: float) -> xr.DataArray:
    truth = to.Teacher(N, activation="linear", orthonormal=True, device=figure.device)
    teachers = to.EnsembleTeachers(truth, count, R_B, q, noise_var=NOISE_VAR)
    student = to.Student(N, activation="linear", device=figure.device)
    folder = figure.folder / f"eta={eta},K={count},q={q}"
    trainer = to.Trainer(student, teachers, to.GradientRule(eta), replicas=8, log_dir=folder)
    return trainer.fit(T_MAX).simulation.eps_g.sel(t=slice(SETTLED, None)).mean("t", skipna=False)


def draw(figure: Figure) -> None:
    axis_labels = (r"learning rate $\eta$", r"steady $\epsilon_g$")
    by_count, by_variety = figure.panels(axis_labels, axis_labels, ylim=(0, 1))
    by_count.ax.set_title("$q$ = 0.49")
    by_variety.ax.set_title("$K$ = 5")
    ensembles = [(by_count, f"$K$ = {count}", count, 0.49) for count in (1, 3, 10)]
    ensembles += [(by_variety, f"$q$ = {q}", 5, q) for q in (0.9, 0.7, 0.49)]
    for panel, label, count, q in ensembles:
        predicted = to.theory.utsumi.linear_steady_error(
            eta=ETAS, count=count, cosine=R_B, mutual_cosine=q, noise_var=NOISE_VAR
        )
        panel.theory(label, ETAS, predicted)
        measured = [steady_error(figure, eta, count, q) for eta in SIMULATED_ETAS]
        panel.simulation(label, SIMULATED_ETAS, measured)


if __name__ == "__main__":
    main(draw)
