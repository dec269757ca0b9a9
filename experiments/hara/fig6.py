"""A small η is slower than the fastest one, and ends lower.

Figure 6 of Hara, Katahira and Okada, "Statistical Mechanics of Node-perturbation Learning with
Noisy Baseline".
"""

import sys
from pathlib import Path

import torchonline as to

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from experiments.figure import Figure, main
from experiments.hara.linear import PERTURBATION_VAR, panel_for_each_output_count, train

SMALL_ETA, T_MAX = 0.01, 800


def draw(figure: Figure) -> None:
    for units, panel in panel_for_each_output_count(figure).items():
        fastest = to.theory.hara.optimal_eta(units=units, gamma=1)
        for symbol, eta in ((r"\eta_\mathrm{opt}", fastest), (r"\eta", SMALL_ETA)):
            result = train(figure, to.DNP(eta, PERTURBATION_VAR, gamma=1), units, T_MAX)
            panel.curve(f"${symbol}$ = {eta:.3g}", result)


if __name__ == "__main__":
    main(draw)
