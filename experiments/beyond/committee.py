"""A soft committee machine rests on a plateau until its units specialise.

The model is Saad and Solla's: a sum of erf units, trained by on-line gradient descent.
"""

import sys
from pathlib import Path

import numpy as np

import torchonline as to

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from experiments.figure import ERROR, TIME, Figure, main

UNITS, RULE, T_MAX = 2, to.GradientRule(eta=0.5), 400
# The theory leaves the plateau by the asymmetry of its start. A simulation follows it only while
# that is well above the fluctuations, which are of order 1/√N.
N, START = 10_000, {"R_J": 0.03, "Q": 0.5}
PLATEAU = UNITS / 6 - UNITS**2 / np.pi * np.arcsin(1 / (2 * UNITS))


def draw(figure: Figure) -> None:
    teacher = to.Teacher(
        N, UNITS, activation="erf", readout="sum", orthonormal=True, device=figure.device
    )
    student = to.Student(N, UNITS, activation="erf", readout="sum", device=figure.device)
    student.initialize(teacher, **START)
    trainer = to.Trainer(student, teacher, RULE, replicas=16, log_dir=figure.folder / "gradient")
    result = trainer.fit(T_MAX, times=401)

    error, overlaps = figure.panels((TIME, ERROR), (TIME, "overlap of the first student unit"))
    error.ax.set_yscale("log")
    error.curve("gradient descent", result)
    error.guide(r"plateau as $\eta \to 0$", [0, T_MAX], PLATEAU)
    for index in range(UNITS):
        overlaps.curve(
            f"with teacher unit {index + 1}", result, "R_matrix", unit=0, teacher_unit=index
        )


if __name__ == "__main__":
    main(draw)
