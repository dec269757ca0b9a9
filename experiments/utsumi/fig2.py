"""Hebbian learning falls monotonically, to a limit that does not depend on η.

Figure 2 of Utsumi, Miyoshi and Okada, "Statistical Mechanics of Nonlinear On-line Learning for
Ensemble Teachers".
"""

import sys
from pathlib import Path

import numpy as np

import torchonline as to

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from experiments.figure import ERROR, TIME, Figure, main
from experiments.utsumi.ensemble import (
    COUNT,
    MUTUAL_COSINE,
    hebbian_limit,
    train,
)

ETAS = (0.03, 0.1, 0.3, 1.0)
TIMES = np.geomspace(0.1, 1000, 101)


def draw(figure: Figure) -> None:
    panel = figure.panel(TIME, ERROR, xscale="log")
    for eta in ETAS:
        panel.curve(rf"$\eta$ = {eta:g}", train(figure, to.Hebbian(eta), TIMES), "eps_test")
    panel.guide("limit", TIMES[[0, -1]], hebbian_limit(COUNT, MUTUAL_COSINE))
    panel.ax.set_ylim(bottom=0)


if __name__ == "__main__":
    main(draw)
