"""A sign unit that is trained on a fixed set with flipped labels, beside the on-line theory."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

import torchonline as to

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from experiments.figure import ERROR, TIME, Figure, main

N, FLIP_PROB, TIMES = 400, 0.1, np.geomspace(0.5, 500, 22)
RATIOS = (1, 2, 4, 32)  # P/N


@dataclass(frozen=True)
class Adaline(to.Rule):
    """Gradient descent on the squared distance from the field to the label."""

    eta: float = 0.1

    def modulation(self, s: to.Signals) -> Tensor:
        return self.eta * (s.target - s.field)


def trainer(ratio: int | None, n: int = N, device: Any = "cpu", **options: Any) -> to.Trainer:
    """On `ratio` N examples, or with None on fresh ones."""
    teacher = to.Teacher(n, orthonormal=True, flip_prob=FLIP_PROB, device=device)
    student = to.Student(n, device=device).initialize(teacher, Q=1e-4)
    inputs = "gaussian" if ratio is None else to.TrainingSet(ratio * n)
    return to.Trainer(student, teacher, Adaline(), inputs=inputs, **options)


def on_flipped_labels(eps_g: Any) -> Any:
    """The error on noisy labels that the student has not seen."""
    return FLIP_PROB + (1 - 2 * FLIP_PROB) * eps_g


def draw(figure: Figure) -> None:
    tests, trainings = figure.panels((TIME, ERROR), (TIME, "training error"), xscale="log")
    for ratio in RATIOS:
        options = {"replicas": 16, "log_dir": figure.folder / f"ratio{ratio}"}
        result = trainer(ratio, N, figure.device, **options).fit(TIMES[-1], times=TIMES)
        tests.curve(f"$P/N$ = {ratio}", result)
        trainings.curve(f"$P/N$ = {ratio}", result, "eps_train")
    theory = trainer(None, N, figure.device).fit(TIMES[-1], times=np.geomspace(0.5, 500)).theory
    assert theory is not None
    tests.guide("on-line theory", theory.t, theory.eps_g)
    trainings.guide("on-line theory", theory.t, on_flipped_labels(theory.eps_g))


if __name__ == "__main__":
    main(draw)
