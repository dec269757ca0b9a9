"""At the fastest η, more outputs lower the residual error of each, and raise the total.

Figure 4 of Hara, Katahira and Okada, "Statistical Mechanics of Node-perturbation Learning with
Noisy Baseline".
"""

import sys
from pathlib import Path

import numpy as np

import torchonline as to

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from experiments.figure import Figure, main
from experiments.hara.linear import OUTPUT_COUNTS, PERTURBATION_VAR, residual_error

UNITS = np.arange(1, 11)


def draw(figure: Figure) -> None:
    hara = to.theory.hara
    gamma = hara.optimal_gamma_at_optimal_eta(units=UNITS)
    eta = hara.optimal_eta(units=UNITS, gamma=gamma)
    predicted = hara.residual_per_output(
        eta=eta, units=UNITS, perturbation_var=PERTURBATION_VAR, gamma=gamma
    )
    simulated = np.array(OUTPUT_COUNTS)
    measured = np.array(
        [residual_error(figure, eta[m - 1], m, gamma[m - 1]) for m in OUTPUT_COUNTS]
    )

    each, total = figure.panels(
        ("outputs $M$", "residual error per output"), ("outputs $M$", "total residual error")
    )
    each.theory("per output", UNITS, predicted)
    each.simulation("per output", simulated, measured / simulated[:, None])
    total.theory("total", UNITS, UNITS * predicted)
    total.simulation("total", simulated, measured)


if __name__ == "__main__":
    main(draw)
