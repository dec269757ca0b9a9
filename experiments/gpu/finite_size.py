"""How perceptron learning from ensemble teachers approaches its theory, from N = 10² to 10⁶.

A GPU runs 32,768 replicas at each size. A CPU runs fewer as N grows, down to 16.
"""

import sys
from pathlib import Path

import matplotlib as mpl
import numpy as np

import torchonline as to

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from experiments.figure import ERROR, Figure, main

SIZES, T_MAX, REPLICAS = [10**power for power in range(2, 7)], 5, 32_768


def draw(figure: Figure) -> None:
    on_cpu = figure.device.type == "cpu"
    scatter, mean = figure.panels(
        ("$N$", r"mean of $|\epsilon_g - $theory$|$"), ("$N$", ERROR), xscale="log"
    )
    for size in SIZES:
        teachers = to.EnsembleTeachers(to.Teacher(size, device=figure.device), 10, cosine=0.7)
        # The same overlaps at every size, so that all share one theory.
        student = to.Student(size, device=figure.device).initialize(teachers, R_J=0, Q=1)
        result = to.Trainer(
            student,
            teachers,
            to.PerceptronRule(0.2),
            replicas=min(REPLICAS, 16 * SIZES[-1] // size) if on_cpu else REPLICAS,
            backend="compiled",
            log_dir=figure.folder / f"N={size}",
        ).fit(T_MAX, times=6)
        assert result.theory is not None
        errors, predicted = result.simulation.eps_g.values[:, -1], float(result.theory.eps_g[-1])
        gaps = np.abs(errors - predicted)
        scatter.simulation("simulation", [size], gaps[None])
        mean.simulation("simulation", [size], errors[None])
        if size == SIZES[1]:
            scatter.guide(r"$N^{-1/2}$", SIZES, gaps.mean() * np.sqrt(size / np.array(SIZES)))
    mean.guide(r"theory, $N \to \infty$", SIZES, predicted)
    scatter.ax.set_yscale("log")
    mpl.rcParams["legend.loc"] = "center right"
    where = "a scaled-down CPU run" if on_cpu else f"on {figure.device}"
    scatter.ax.figure.suptitle(f"Ten ensemble teachers, $t$ = {T_MAX}, {where}", fontsize=10)


if __name__ == "__main__":
    main(draw)
