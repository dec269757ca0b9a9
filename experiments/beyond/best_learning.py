"""Under an ensemble, a schedule beats the best constant rate, and the best rule beats them all."""

import sys
from pathlib import Path
from typing import Any

import torchonline as to

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from experiments.figure import ERROR, TIME, Figure, main

N, T_MAX, LARGEST_ETA = 2000, 10, 2


def modules(device: Any = None, Q: float = 1.0) -> tuple[to.Student, to.EnsembleTeachers]:
    teachers = to.EnsembleTeachers(to.Teacher(N, orthonormal=True, device=device), 10, 0.7, 0.49)
    return to.Student(N, device=device).initialize(teachers, R_J=0, Q=Q), teachers


def contenders(device: Any = None) -> dict[str, tuple[to.Student, to.EnsembleTeachers, to.Rule]]:
    def best(knots: int) -> to.Scheduled:
        return to.theory.optimal_schedule(
            *modules(), to.PerceptronRule(1), T_MAX, max_factor=LARGEST_ETA, knots=knots
        )

    zero, teachers = modules(device, Q=0)
    return {
        r"perceptron, $\eta$ = 1": (*modules(device), to.PerceptronRule(1)),
        r"perceptron, best constant $\eta$": (*modules(device), best(1)),
        "perceptron, best schedule": (*modules(device), best(32)),
        r"Hebbian, $\eta$ = 1": (*modules(device), to.Hebbian(1)),
        "best rule, from zero": (zero, teachers, to.OptimalRule(teacher=teachers)),
    }


def draw(figure: Figure) -> None:
    errors, rates = figure.panels((TIME, ERROR), (TIME, r"learning rate $\eta$"))
    for label, (student, teachers, rule) in contenders(figure.device).items():
        result = to.Trainer(student, teachers, rule, replicas=32).fit(T_MAX)
        errors.curve(label, result)
        if label.startswith("perceptron"):
            t = result.theory.t.values
            rates.theory(label, t, rule.factor(t) if isinstance(rule, to.Scheduled) else 1 + 0 * t)


if __name__ == "__main__":
    main(draw)
