"""The theory predicts how far one run lies from the mean, for a rule of each paper."""

import sys
from pathlib import Path
from typing import Any

import numpy as np

import torchonline as to

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from experiments.figure import TIME, Figure, main

SIZES, BATCHES = (250, 4000), 20


def ensemble(n: int, device: Any = None) -> tuple[Any, ...]:
    teachers = to.EnsembleTeachers(to.Teacher(n, orthonormal=True, device=device), 10, 0.7, 0.49)
    return to.Student(n, device=device).initialize(teachers), teachers, to.PerceptronRule(0.5)


def perturbation(n: int, device: Any = None) -> tuple[Any, ...]:
    teacher = to.Teacher(n, 3, activation="linear", orthonormal=True, device=device)
    student = to.Student(n, 3, activation="linear", device=device).initialize(teacher)
    return student, teacher, to.DNP(0.1, 0.01)


def measured_spreads(result: to.Result) -> np.ndarray:
    """`[t, batch]`: the standard deviation of eps_g in each batch of replicas."""
    errors = result.simulation.eps_g.transpose("t", "replica").values
    return errors.reshape(len(errors), BATCHES, -1).std(-1, ddof=1)


def draw(figure: Figure) -> None:
    axes = (TIME, r"standard deviation of $\epsilon_g$")
    models = {"perceptron rule, $K$ = 10": ensemble, "DNP, $M$ = 3": perturbation}
    for (title, model), panel in zip(models.items(), figure.panels(axes, axes), strict=True):
        panel.ax.set(title=title, yscale="log")
        for n in SIZES:
            trainer = to.Trainer(*model(n, figure.device), replicas=1000, fluctuations=True)
            result = trainer.fit(30, times=np.linspace(0.25, 30, 120))
            t = result.theory.t.values
            panel.theory(f"$N$ = {n}", t, result.theory.eps_g_std)
            panel.simulation(f"$N$ = {n}", t[1::6], measured_spreads(result)[1::6])


if __name__ == "__main__":
    main(draw)
