"""DNP ends below SNP: far below in the paper's comparison, and a little at the same η.

Figure 7 of Hara, Katahira and Okada, "Statistical Mechanics of Node-perturbation Learning with
Noisy Baseline". The paper runs SNP at its fastest η only; SNP at DNP's η is added here.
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
        fastest = to.theory.hara.optimal_eta(units=units, gamma=0)
        rules: dict[str, to.SNP | to.DNP] = {
            rf"SNP, $\eta_\mathrm{{opt}}$ = {fastest:.3g}": to.SNP(fastest, PERTURBATION_VAR),
            rf"DNP, $\eta$ = {SMALL_ETA}": to.DNP(SMALL_ETA, PERTURBATION_VAR, gamma=1),
            rf"SNP, $\eta$ = {SMALL_ETA}": to.SNP(SMALL_ETA, PERTURBATION_VAR),
        }
        for label, rule in rules.items():
            panel.curve(label, train(figure, rule, units, T_MAX))


if __name__ == "__main__":
    main(draw)
