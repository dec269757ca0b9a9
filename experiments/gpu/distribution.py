"""The distribution of ε_g over 10⁵ replicas, or over 5,000 on a CPU.

Perceptron learning from ensemble teachers is nearly Gaussian around its theory. Node perturbation
near its stability limit, at a small N, has a long tail.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np

import torchonline as to

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from experiments.figure import ERROR, Figure, Panel, main

T_MAX = 50
REPLICAS, REPLICAS_ON_A_CPU = 100_000, 5_000


def histogram(panel: Panel, result: to.Result) -> None:
    assert result.theory is not None
    errors = result.simulation.eps_g.isel(t=-1).values
    edges = np.histogram_bin_edges(errors, 40)
    centres, width = (edges[1:] + edges[:-1]) / 2, edges[1] - edges[0]
    inside = np.digitize(errors, edges[1:-1]) == np.arange(len(centres))[:, None]
    seen = inside.any(1)
    panel.simulation("simulation", centres[seen], inside[seen] / width)

    x, lowest = np.linspace(edges[0], edges[-1], 400), 0.5 / (len(errors) * width)
    normal = np.exp(-0.5 * ((x - errors.mean()) / errors.std()) ** 2)
    normal /= errors.std() * np.sqrt(2 * np.pi)
    panel.guide("Gaussian fit", x[normal > lowest], normal[normal > lowest])
    predicted = float(result.theory.eps_g[-1])
    panel.guide(r"theory, $N \to \infty$", predicted, [lowest, 2 * normal.max()], ":")
    panel.ax.set_ylim(lowest, 100 * normal.max())


def draw(figure: Figure) -> None:
    device = figure.device
    replicas = REPLICAS_ON_A_CPU if device.type == "cpu" else REPLICAS
    teachers = to.EnsembleTeachers(to.Teacher(2000, device=device), 10, cosine=0.7)
    linear: dict[str, Any] = {"in_features": 50, "activation": "linear", "device": device}
    eta = 0.7 * float(to.theory.hara.stability_limit(units=1))
    runs: dict[str, tuple] = {
        "perceptron": (to.Student(2000, device=device), teachers, to.PerceptronRule(0.2)),
        "DNP": (to.Student(**linear), to.Teacher(**linear), to.DNP(eta, perturbation_var=0.01)),
    }
    panels = figure.panels(*[(ERROR, "probability density")] * 2, yscale="log")
    for panel, (name, run) in zip(panels, runs.items(), strict=True):
        trainer = to.Trainer(
            *run, replicas=replicas, backend="compiled", log_dir=figure.folder / name
        )
        histogram(panel, trainer.fit(T_MAX, times=6))
        panel.ax.set_title(f"{name}, $N$ = {run[0].in_features}, $t$ = {T_MAX}")
    where = "a scaled-down CPU run" if device.type == "cpu" else f"on {device}"
    panels[0].ax.figure.suptitle(f"{replicas:,} replicas, {where}", fontsize=10)


if __name__ == "__main__":
    main(draw)
