"""More varied teachers deepen the perceptron rule's dip, and leave its final error as it is.

Figure 6 of Utsumi, Miyoshi and Okada, "Statistical Mechanics of Nonlinear On-line Learning for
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

RULE, MUTUAL_COSINES = to.PerceptronRule(eta=0.2), (0.49, 0.6, 0.8, 1.0)
TIMES = np.geomspace(2, 500, 121)


def draw(figure: Figure) -> None:
    panel = figure.panel(TIME, ERROR, xscale="log")
    for q in MUTUAL_COSINES:
        panel.curve(f"$q$ = {q:g}", train(figure, RULE, TIMES, mutual_cosine=q), "eps_test")
    mark_one_member(panel, TIMES)


if __name__ == "__main__":
    main(draw)
