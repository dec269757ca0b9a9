"""Surplus units raise the final error if the first layer learns alone, and lower it if both do.

After Goldt, Advani, Saxe, Krzakala and Zdeborová, "Dynamics of stochastic gradient descent for
two-layer neural networks in the teacher-student setup".
"""

import sys
from pathlib import Path

import torch

import torchonline as to

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from experiments.figure import ERROR, Figure, main

N, TEACHER_UNITS, WIDTHS, NOISE_VAR = 1000, 2, range(2, 7), 0.01
RULES = {
    "first layer trained": to.GradientRule(eta=0.5),
    "both layers trained": to.GradientRule(eta=0.5, readout_eta=0.5),
}
T_MAX, LATE = 1000, slice(900, None)


def student_for(teacher: to.Teacher, units: int, rule: to.GradientRule) -> to.Student:
    """A small student that leans towards the solution which its kind of training ends in.

    From a random start, the fluctuations at finite N would decide which unit learns what.
    """
    readout, leaning = ("mean", units) if rule.readout_eta else ("sum", TEACHER_UNITS)
    student = to.Student(N, units, activation="erf", readout=readout, device=teacher.weight.device)
    student.initialize(teacher, Q=0.01)
    with torch.no_grad():
        student.weight[:leaning] += 0.3 * teacher.weight[torch.arange(leaning) % TEACHER_UNITS]
    return student


def draw(figure: Figure) -> None:
    shape = {"activation": "erf", "readout": "sum", "device": figure.device}
    teacher = to.Teacher(N, TEACHER_UNITS, orthonormal=True, noise_var=NOISE_VAR, **shape)
    panel = figure.panel("student's units $K$", f"final {ERROR}", yscale="log", xticks=WIDTHS)
    for label, rule in RULES.items():
        measured, predicted = [], []
        for units in WIDTHS:
            student = student_for(teacher, units, rule)
            log_dir = figure.folder / f"{label.split()[0]}-K{units}"
            trainer = to.Trainer(student, teacher, rule, replicas=16, log_dir=log_dir)
            result = trainer.fit(T_MAX)
            measured.append(result.simulation.eps_g.sel(t=LATE).mean("t"))
            predicted.append(result.theory.eps_g.sel(t=LATE).mean("t"))
        panel.simulation(label, WIDTHS, measured)
        panel.theory(label, WIDTHS, predicted)


if __name__ == "__main__":
    main(draw)
