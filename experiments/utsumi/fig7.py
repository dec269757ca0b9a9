"""The perceptron rule's lowest error falls as the number of teachers grows.

Figure 7 of Utsumi, Miyoshi and Okada, "Statistical Mechanics of Nonlinear On-line Learning for
Ensemble Teachers".
"""

import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from experiments.figure import Figure, main
from experiments.utsumi.ensemble import (
    MUTUAL_COSINE,
    error_at_dip,
    hebbian_limit,
    lowest_error,
)

ETAS = (0.2, 0.1, 0.02)
COUNTS, SIMULATED_COUNTS = np.unique(np.geomspace(1, 100, 30).round()), (2, 5, 20)


def draw(figure: Figure) -> None:
    panel = figure.panel("number of teachers $K$", r"minimum $\epsilon_g$", xscale="log")
    for eta in ETAS:
        label = rf"$\eta$ = {eta}"
        panel.theory(label, COUNTS, lowest_error(eta, COUNTS, MUTUAL_COSINE))
        errors = [error_at_dip(figure, eta, count, MUTUAL_COSINE) for count in SIMULATED_COUNTS]
        panel.simulation(label, SIMULATED_COUNTS, errors)
    panel.guide("Hebbian limit", COUNTS, hebbian_limit(COUNTS, MUTUAL_COSINE))
    panel.ax.set_ylim(bottom=0)


if __name__ == "__main__":
    main(draw)
