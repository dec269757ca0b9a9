"""At small η the perceptron rule dips below its final error, and the deeper the smaller η is.

Figure 4 of Utsumi, Miyoshi and Okada, "Statistical Mechanics of Nonlinear On-line Learning for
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

ETAS = (0.05, 0.1, 0.2, 0.5, 1.0)
TIMES = np.geomspace(0.5, 300, 121)


def draw(figure: Figure) -> None:
    panel = figure.panel(TIME, ERROR, xscale="log")
    for eta in ETAS:
        panel.curve(rf"$\eta$ = {eta:g}", train(figure, to.PerceptronRule(eta), TIMES), "eps_test")
    mark_one_member(panel, TIMES)


if __name__ == "__main__":
    main(draw)
