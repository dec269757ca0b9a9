"""With many outputs the fastest η tends to 0, and the best γ at that η to 1.

Figure 3 of Hara, Katahira and Okada, "Statistical Mechanics of Node-perturbation Learning with
Noisy Baseline".
"""

import sys
from pathlib import Path

import numpy as np

import torchonline as to

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from experiments.figure import Figure, main

UNITS = np.arange(1, 101)


def draw(figure: Figure) -> None:
    gamma = to.theory.hara.optimal_gamma_at_optimal_eta(units=UNITS)
    eta = to.theory.hara.optimal_eta(units=UNITS, gamma=gamma)
    rate, ratio = figure.panels(
        ("outputs $M$", r"fastest learning rate $\eta_\mathrm{opt}$"),
        ("outputs $M$", r"best noise ratio $\gamma$ at $\eta_\mathrm{opt}$"),
    )
    rate.theory("eq. 30", UNITS, eta)
    rate.guide("limit", UNITS[[0, -1]], 0)
    ratio.theory("eq. 32", UNITS, gamma)
    ratio.guide("limit", UNITS[[0, -1]], 1)


if __name__ == "__main__":
    main(draw)
