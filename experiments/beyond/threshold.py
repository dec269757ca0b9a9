"""A perceptron that learns its threshold from unbalanced labels, beside one that cannot."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

import torchonline as to

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from experiments.figure import ERROR, TIME, Figure, main

N, BIAS, ETA, T_MAX = 1000, -0.8, 0.5, 60  # 21% of the labels are +1


@dataclass(frozen=True)
class ThresholdRule(to.Rule):
    """The perceptron rule. A mistake moves the bias too, as it would a weight with the input 1."""

    bias_eta: float

    def modulation(self, s: to.Signals) -> Tensor:
        return ETA * (s.target - s.output) / 2

    def readout_change(self, s: to.Signals) -> Tensor:
        return self.bias_eta * (s.target - s.output) / 2


RULES = {"learnt threshold": ThresholdRule(ETA), "threshold fixed at 0": ThresholdRule(0.0)}


def train(rule: to.Rule, device: Any = "cpu", points: int = 61, **options: Any) -> to.Result:
    teacher = to.Teacher(N, head=to.Bias(BIAS, "sign"), orthonormal=True, device=device)
    student = to.Student(N, head=to.Bias(0.0, "sign"), device=device).initialize(teacher)
    return to.Trainer(student, teacher, rule, **options).fit(T_MAX, times=points)


def draw(figure: Figure) -> None:
    errors, biases = figure.panels((TIME, ERROR), (TIME, r"bias over length, $b/\sqrt{Q}$"))
    for label, rule in RULES.items():
        observe = {"relative_bias": lambda o: o.readout[..., 0] / o.Q[..., 0, 0].sqrt()}
        folder = figure.folder / label.split()[0]
        result = train(rule, figure.device, replicas=16, observe=observe, log_dir=folder)
        errors.curve(label, result)
        biases.curve(label, result, "relative_bias")
    biases.guide("teacher", [0, T_MAX], BIAS)


if __name__ == "__main__":
    main(draw)
