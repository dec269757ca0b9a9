"""As η → 0 the best γ tends to 1, and the residual error at that γ to 0.

Figure 5 of Hara, Katahira and Okada, "Statistical Mechanics of Node-perturbation Learning with
Noisy Baseline".
"""

import sys
from pathlib import Path

import numpy as np

import torchonline as to

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from experiments.figure import Figure, main
from experiments.hara.linear import OUTPUT_COUNTS, PERTURBATION_VAR, residual_error

# In units of 2/(M + 2), beyond which no γ is stable.
RATES, SIMULATED_RATES = np.linspace(0.002, 0.9, 450), np.array([0.1, 0.3, 0.75])


def draw(figure: Figure) -> None:
    hara = to.theory.hara
    ratio, residual = figure.panels(
        (r"learning rate $\eta$", r"best noise ratio $\gamma_\mathrm{opt}$"),
        (r"learning rate $\eta$", r"residual error per output at $\gamma_\mathrm{opt}$"),
    )
    for units in OUTPUT_COUNTS:
        label, limit = f"$M$ = {units}", hara.stability_limit(units=units, gamma=0)
        etas = limit * RATES
        gammas = hara.optimal_gamma(eta=etas, units=units)
        ratio.theory(label, etas, gammas)
        predicted = hara.residual_per_output(
            eta=etas, units=units, perturbation_var=PERTURBATION_VAR, gamma=gammas
        )
        residual.theory(label, etas, predicted)
        measured = [
            residual_error(figure, eta, units, hara.optimal_gamma(eta=eta, units=units)) / units
            for eta in limit * SIMULATED_RATES
        ]
        residual.simulation(label, limit * SIMULATED_RATES, measured)
    residual.ax.set(xscale="log", yscale="log", xlim=(0.003, 1), ylim=(1e-5, 0.3))


if __name__ == "__main__":
    main(draw)
