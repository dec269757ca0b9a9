"""Node perturbation against gradient descent, in a network whose output layer is trained too.

After Hiratani, Mehta, Lillicrap and Latham, "On the Stability and Scalability of Node Perturbation
Learning".
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import torchonline as to

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from experiments.figure import ERROR, TIME, Figure, main

N, UNITS, OUTPUTS, ETA, SIGMA, T_MAX = 1000, 2, 3, 0.1, 0.01, 100


@dataclass(frozen=True)
class PerturbBothLayers(to.Rule):
    """Noise on the hidden fields and on the outputs, and one change of the error for both."""

    eta: float

    def _reward(self, s: to.Signals) -> Tensor:
        trial = s.respond(s.field + SIGMA * s.randn(UNITS, "hidden"))
        trial = trial + SIGMA * s.randn(OUTPUTS, "output")
        change = (s.target - trial) ** 2 - (s.target - s.output) ** 2
        return -self.eta * change.sum(-1, keepdim=True) / (2 * SIGMA)

    def modulation(self, s: to.Signals) -> Tensor:
        return self._reward(s) * s.randn(UNITS, "hidden")

    def readout_change(self, s: to.Signals) -> Tensor:
        # The output layer is linear, so this is each output's noise times each hidden activity.
        return s.backward(self._reward(s) * s.randn(OUTPUTS, "output"))[1]


RULES = {
    "gradient descent": to.GradientRule(ETA, readout_eta=ETA),
    "node perturbation": PerturbBothLayers(ETA),
}


def network(outputs: list[list[float]]) -> nn.Module:
    layer = nn.Linear(UNITS, OUTPUTS, bias=False)
    layer.weight.data = torch.tensor(outputs)
    return nn.Sequential(nn.Tanh(), layer)


def modules(device: Any = "cpu") -> tuple[to.Student, to.Teacher]:
    truth, start = network([[1, 0.0], [0, 1], [1, -1]]), network([[0.5, 0], [0, 0.5], [0, 0]])
    teacher = to.Teacher(N, UNITS, head=truth, noise_var=0.1, orthonormal=True, device=device)
    return to.Student(N, UNITS, head=start, device=device).initialize(teacher), teacher


def draw(figure: Figure) -> None:
    errors, lengths = figure.panels((TIME, ERROR), (TIME, "squared length $Q$"))
    errors.ax.set_yscale("log")
    for label, rule in RULES.items():
        folder = figure.folder / label.split()[0]
        trainer = to.Trainer(*modules(figure.device), rule, replicas=16, log_dir=folder)
        result = trainer.fit(T_MAX, times=61)
        errors.curve(label, result)
        lengths.curve(label, result, "Q")


if __name__ == "__main__":
    main(draw)
