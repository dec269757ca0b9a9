"""More teachers deepen the perceptron rule's dip, and leave its final error as it is.

Figure 5 of Utsumi, Miyoshi and Okada, "Statistical Mechanics of Nonlinear On-line Learning for
Ensemble Teachers".
"""

import sys
from pathlib import Path

import numpy as np

import torchonline as to

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from experiments.figure import ERROR, TIME, Figure, main
from experiments.utsumi.ensemble import (
    mark_one_member,
    train,
)

RULE, COUNTS = to.PerceptronRule(eta=0.2), (1, 3, 10, 30)
TIMES = np.geomspace(2, 500, 121)


def draw(figure: Figure) -> None:
    panel = figure.panel(TIME, ERROR, xscale="log")
    for count in COUNTS:
        panel.curve(f"$K$ = {count}", train(figure, RULE, TIMES, count=count), "eps_test")
    mark_one_member(panel, TIMES)


if __name__ == "__main__":
    main(draw)
