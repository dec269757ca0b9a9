"""A student forgets its first task the more, the less the second one resembles it.

The tasks are two erf teachers, and their similarity is the cosine between them.
"""

import sys
from pathlib import Path

import numpy as np

import torchonline as to

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from experiments.figure import TIME, Figure, main

N, RULE = 1000, to.GradientRule(eta=1.0)
SIMILARITIES = (0.0, 0.5, 0.8, 0.95)
SWITCH, T_MAX = 20, 40


def learn_in_turn(figure: Figure, similarity: float) -> to.Result:
    first, second = (
        to.Teacher(N, activation="erf", orthonormal=True, device=figure.device) for _ in range(2)
    )
    second.weight.copy_(to.EnsembleTeachers(first, count=1, cosine=similarity).weight[0])
    student = to.Student(N, activation="erf", device=figure.device).initialize(first)
    trainer = to.Trainer(
        student,
        first,
        RULE,
        replicas=16,
        watch={"first": first, "second": second},
        log_dir=figure.folder / f"similarity={similarity}",
    )
    trainer.fit(SWITCH, times=101)
    return trainer.fit(T_MAX, times=101, teacher=second)


def draw(figure: Figure) -> None:
    course, forgotten = figure.panels(
        (TIME, "error on the first task"),
        ("similarity of the tasks", "final error on the first task"),
    )
    course.ax.set_ylim(-0.02, 0.5)
    final_errors = []
    for similarity in SIMILARITIES:
        result = learn_in_turn(figure, similarity)
        course.curve(f"similarity {similarity:g}", result, "eps_watch", watched="first")
        final_errors.append(result.simulation.eps_watch.sel(watched="first", t=T_MAX))
    forgotten.simulation(f"student at $t$ = {T_MAX}", SIMILARITIES, final_errors)
    # ½⟨(erf(y₁/√2) − erf(y₂/√2))²⟩ for unit fields with this cosine.
    cosines = np.linspace(0, 1, 101)
    forgotten.guide(
        "the second teacher itself", cosines, 1 / 3 - 2 / np.pi * np.arcsin(cosines / 2)
    )


if __name__ == "__main__":
    main(draw)
