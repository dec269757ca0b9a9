"""A student can beat the moving teacher that it learns from.

After Miyoshi and Okada, "Analysis of on-line learning when a moving teacher goes around a true
teacher", and for sign learners after Urakami, Miyoshi and Okada.
"""

import sys
from pathlib import Path
from typing import Any

import torch

import torchonline as to

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from experiments.figure import ERROR, TIME, Figure, main

N, TUTORS = 2000, {"student": "moving teacher"}
NOISE_VARS = {"true teacher": 0.2, "moving teacher": 0.3, "student": 0.4}
LINEAR_ETA, LINEAR_STUDENTS = 1.0, (0.3, 1.2)
THRESHOLD, SIGN_ETA, SIGN_STUDENTS = 0.5, 0.1, (0.05, 1.0)


def linear(eta: float, device: Any = None, **options: Any) -> to.Trainer:
    shape = {"activation": "linear", "device": device}
    truth = to.Teacher(N, noise_var=NOISE_VARS["true teacher"], orthonormal=True, **shape)
    rules = {"moving teacher": to.GradientRule(LINEAR_ETA), "student": to.GradientRule(eta)}
    learners = {
        name: to.Student(N, noise_var=NOISE_VARS[name], **shape).initialize(truth) for name in rules
    }
    return to.Trainer(learners, truth, rules, learns_from=TUTORS, **options)


def reversed_wedge(y: torch.Tensor) -> torch.Tensor:
    return to.sgn(y * (y * y - THRESHOLD**2))


def non_monotonic(eta: float, device: Any = None, **options: Any) -> to.Trainer:
    truth = to.Teacher(N, activation=reversed_wedge, orthonormal=True, device=device)
    rules = {"moving teacher": to.PerceptronRule(SIGN_ETA), "student": to.PerceptronRule(eta)}
    learners = {name: to.Student(N, device=device).initialize(truth) for name in rules}
    return to.Trainer(learners, truth, rules, learns_from=TUTORS, **options)


def draw(figure: Figure) -> None:
    left, right = figure.panels((TIME, ERROR), (TIME, "chance of disagreeing with the truth"))
    left.ax.set(yscale="log", ylim=(0.05, 5))
    right.ax.set_ylim(0.28, 0.34)
    for place, (linear_eta, sign_eta) in enumerate(
        zip(LINEAR_STUDENTS, SIGN_STUDENTS, strict=True)
    ):
        options = {"device": figure.device, "replicas": 16}
        linears = linear(linear_eta, log_dir=figure.folder / f"linear-{linear_eta}", **options)
        signs = non_monotonic(sign_eta, log_dir=figure.folder / f"sign-{sign_eta}", **options)
        runs = (left, linears.fit(20), linear_eta), (right, signs.fit(200), sign_eta)
        for panel, result, eta in runs:
            if place == 0:
                panel.curve("moving teacher", result, learner="moving teacher")
            panel.curve(rf"student, $\eta$ = {eta:g}", result, learner="student")


if __name__ == "__main__":
    main(draw)
