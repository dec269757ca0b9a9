"""Theory and simulation of DNP agree, and the error grows faster than the number of outputs.

Figure 2 of Hara, Katahira and Okada, "Statistical Mechanics of Node-perturbation Learning with
Noisy Baseline".
"""

import sys
from pathlib import Path

import torchonline as to

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from experiments.figure import ERROR, TIME, Figure, main
from experiments.hara.linear import (
    OUTPUT_COUNTS,
    PERTURBATION_VAR,
    train,
)

RULE, T_MAX = to.DNP(eta=0.1, perturbation_var=PERTURBATION_VAR, gamma=1.0), 200


def draw(figure: Figure) -> None:
    panel = figure.panel(TIME, ERROR, yscale="log", ylim=(5e-4, 50))
    for units in OUTPUT_COUNTS:
        panel.curve(f"$M$ = {units}", train(figure, RULE, units, T_MAX))


if __name__ == "__main__":
    main(draw)
