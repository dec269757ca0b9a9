"""A student that tracks a drifting teacher has a best learning rate, and decay lowers its error."""

import sys
from pathlib import Path
from typing import Any

import numpy as np

import torchonline as to

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from experiments.figure import ERROR, Figure, main

N, DRIFT, NOISE_VAR = 1000, 0.05, 1.0
DECAYS, ETAS = (0.0, DRIFT), np.geomspace(0.03, 1.2, 11)
T_MAX, LATE = 400, slice(200, None)


def track(eta: float, decay: float, device: Any = None, **options: Any) -> to.Result:
    shape = {"activation": "linear", "device": device}
    teacher = to.Teacher(N, noise_var=NOISE_VAR, drift=DRIFT, orthonormal=True, **shape)
    rule = to.WeightDecay(to.GradientRule(eta), decay)
    return to.Trainer(to.Student(N, **shape), teacher, rule, **options).fit(T_MAX)


def draw(figure: Figure) -> None:
    panel = figure.panel(r"learning rate $\eta$", f"steady {ERROR}", xscale="log", yscale="log")
    for decay in DECAYS:
        results = [track(eta, decay, figure.device, replicas=16) for eta in ETAS]
        label = f"decay {decay:g}" if decay else "no decay"
        panel.simulation(label, ETAS, [x.simulation.eps_g.sel(t=LATE).mean("t") for x in results])
        panel.theory(label, ETAS, [x.theory.eps_g[-1] for x in results])


if __name__ == "__main__":
    main(draw)
