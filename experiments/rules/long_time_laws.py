"""The power laws of four rules that learn from one clean sign teacher.

The optimal rule is that of Kinouchi and Caticha.
"""

import sys
from fractions import Fraction
from pathlib import Path

import numpy as np

import torchonline as to

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from experiments.figure import ERROR, TIME, Figure, main

N, TIMES = 2000, np.geomspace(0.1, 1000, 161)
# ε_g → prefactor / t^exponent
LAWS = {
    "Hebbian": (to.Hebbian(eta=1), (2 * np.pi) ** -0.5, Fraction(1, 2)),
    "perceptron": (to.PerceptronRule(eta=1), 0.278, Fraction(1, 3)),
    "AdaTron": (to.AdaTron(eta=1), 1.5, Fraction(1)),
    "optimal": (to.OptimalRule(), 0.883, Fraction(1)),
}


def draw(figure: Figure) -> None:
    panel = figure.panel(TIME, ERROR, xscale="log", yscale="log")
    teacher = to.Teacher(N, device=figure.device)
    for name, (rule, _, _) in LAWS.items():
        student = to.Student(N, device=figure.device).initialize(teacher, R_J=0.1)
        trainer = to.Trainer(student, teacher, rule, replicas=16, log_dir=figure.folder / name)
        panel.curve(name, trainer.fit(TIMES[-1], times=TIMES))
    late = np.array([10, 10 * TIMES[-1]])
    for name, (_, prefactor, exponent) in LAWS.items():
        law = prefactor / late ** float(exponent)
        panel.guide("power laws", late, law)
        if name != "AdaTron":  # it shares the optimal rule's exponent, and its label
            panel.ax.text(1.2 * late[-1], law[-1], f"$t^{{-{exponent}}}$", va="center")
    panel.ax.set_xlim(right=6 * late[-1])


if __name__ == "__main__":
    main(draw)
