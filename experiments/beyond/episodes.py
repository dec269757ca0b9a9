"""Two rules that see several examples at once: a reward for a whole episode, and queries.

The first is after Patel et al., "The RL Perceptron: Generalisation Dynamics of Policy Learning in
High Dimensions".
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

import torchonline as to

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from experiments.figure import ERROR, TIME, Figure, main

N, T_MAX, LABELS = 1000, 100, 10
LENGTHS, CANDIDATES = (1, 3, 5), (1, 2, 5)


@dataclass(frozen=True)
class Rewarded(to.EpisodeRule):
    """Hebbian learning of its own answers, but only after an episode without a mistake."""

    length: int

    def modulation(self, s: to.Signals) -> Tensor:
        return s.output * (s.output == s.target).all(-2, keepdim=True)


@dataclass(frozen=True)
class Query(to.EpisodeRule):
    """Hebbian learning of the one candidate about which the student is least sure."""

    length: int

    def modulation(self, s: to.Signals) -> Tensor:
        sureness = s.field.abs()
        return s.target * (sureness == sureness.amin(-2, keepdim=True))


def trainer(rule: to.EpisodeRule, device: Any = "cpu", **options: Any) -> to.Trainer:
    teacher = to.Teacher(N, orthonormal=True, device=device)
    return to.Trainer(to.Student(N, device=device).initialize(teacher), teacher, rule, **options)


def draw(figure: Figure) -> None:
    rewards, queries = figure.panels((TIME, ERROR), ("labels used / $N$", ERROR))
    for length in LENGTHS:
        log_dir = figure.folder / f"episodes{length}"
        result = trainer(Rewarded(length), figure.device, replicas=16, log_dir=log_dir).fit(T_MAX)
        rewards.curve(f"episodes of {length}", result)
    for count in CANDIDATES:
        label = f"the least sure of {count}" if count > 1 else "random examples"
        log_dir = figure.folder / f"queries{count}"
        result = trainer(Query(count), figure.device, replicas=16, log_dir=log_dir).fit(
            LABELS * count
        )
        runs = result.simulation.eps_g.transpose("t", "replica")[::10]
        queries.simulation(label, runs.t / count, runs)
        queries.theory(label, result.theory.t / count, result.theory.eps_g)


if __name__ == "__main__":
    main(draw)
