"""Three students who see the same examples err less by their vote, most of all with AdaTron.

After Miyoshi, Hara and Okada, "Analysis of ensemble learning using simple perceptrons based on
online learning theory".
"""

import sys
from pathlib import Path
from typing import Any

import xarray as xr

import torchonline as to

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from experiments.figure import TIME, Figure, main

N, VOTERS, T_MAX = 2000, ["a", "b", "c"], 20
RULES = {"Hebbian": to.Hebbian(1), "perceptron": to.PerceptronRule(1), "AdaTron": to.AdaTron(1)}


def voters(rule: to.Rule, device: Any = None, **options: Any) -> to.Trainer:
    teacher = to.Teacher(N, device=device)
    students = {name: to.Student(N, device=device) for name in VOTERS}
    return to.Trainer(students, teacher, rule, vote=VOTERS, starts="random", **options)


def share_left(curves: xr.Dataset) -> xr.DataArray:
    """The vote's error over that of one voter."""
    return curves.eps_vote / curves.eps_g.mean("learner")


def draw(figure: Figure) -> None:
    gain, likeness = figure.panels(
        (TIME, "error of the vote / error of one voter"), (TIME, "cosine between two voters")
    )
    for label, rule in RULES.items():
        trainer = voters(rule, figure.device, replicas=16, log_dir=figure.folder / label)
        result = trainer.fit(T_MAX)
        measured = share_left(result.simulation).transpose("t", "replica")[::10]
        gain.simulation(label, measured.t, measured)
        gain.theory(label, result.theory.t, share_left(result.theory))
        likeness.curve(label, result, "cosine_between", learner="a", other_learner="b")


if __name__ == "__main__":
    main(draw)
