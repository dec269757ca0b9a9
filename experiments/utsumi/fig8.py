"""The perceptron rule's lowest error falls as the teachers grow more varied.

Figure 8 of Utsumi, Miyoshi and Okada, "Statistical Mechanics of Nonlinear On-line Learning for
Ensemble Teachers".
"""

import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from experiments.figure import Figure, main
from experiments.utsumi.ensemble import COUNT, error_at_dip, hebbian_limit, lowest_error

ETAS = (0.2, 0.1, 0.02)
MUTUAL_COSINES, SIMULATED_COSINES = np.linspace(0.49, 1, 27), (0.49, 0.6, 0.8)


def draw(figure: Figure) -> None:
    panel = figure.panel("cosine between teachers $q$", r"minimum $\epsilon_g$")
    for eta in ETAS:
        label = rf"$\eta$ = {eta}"
        panel.theory(label, MUTUAL_COSINES, lowest_error(eta, COUNT, MUTUAL_COSINES))
        errors = [error_at_dip(figure, eta, COUNT, q) for q in SIMULATED_COSINES]
        panel.simulation(label, SIMULATED_COSINES, errors)
    panel.guide("Hebbian limit", MUTUAL_COSINES, hebbian_limit(COUNT, MUTUAL_COSINES))


if __name__ == "__main__":
    main(draw)
