"""Hebbian learning ends lower with more teachers, and with more varied ones.

Figure 3 of Utsumi, Miyoshi and Okada, "Statistical Mechanics of Nonlinear On-line Learning for
Ensemble Teachers".
"""

import sys
from pathlib import Path

import numpy as np

import torchonline as to

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from experiments.figure import Figure, main
from experiments.utsumi.ensemble import hebbian_limit, train

MUTUAL_COSINES = (0.49, 0.6, 0.8)
COUNTS, SIMULATED_COUNTS = np.arange(1, 101), (2, 5, 20)
# The error approaches its limit only as 1/t; by this time it is within 0.002.
TIMES = np.linspace(0, 2000, 21)


def draw(figure: Figure) -> None:
    panel = figure.panel("number of teachers $K$", r"steady $\epsilon_g$", xscale="log")
    for q in MUTUAL_COSINES:
        panel.theory(f"$q$ = {q}", COUNTS, hebbian_limit(COUNTS, q))
        results = [
            train(figure, to.Hebbian(eta=1), TIMES, count=count, mutual_cosine=q)
            for count in SIMULATED_COUNTS
        ]
        errors = [result.simulation.eps_test.isel(t=-1) for result in results]
        panel.simulation(f"$q$ = {q}", SIMULATED_COUNTS, errors)
    panel.ax.set_ylim(bottom=0)


if __name__ == "__main__":
    main(draw)
