"""How soon `fixed_point` answers or refuses in hard cases, beside a plain erf unit."""

import math
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import torchonline as to

from .timing import Job, medians

N = 1000


class BothDecay(to.Rule):
    """Gradient descent on two layers, with so much decay that both vanish."""

    def modulation(self, s: to.Signals) -> Tensor:
        return 0.2 * (s.target - s.output) * s.slope

    def shrinkage(self, s: to.Signals) -> Tensor:
        return 0.5 + 0 * s.field

    def readout_change(self, s: to.Signals) -> Tensor:
        return 0.2 * (s.target - s.output) * s.hidden - 0.5 * s.readout


@dataclass(frozen=True)
class Circling(to.Rule):
    """Takes the readout to the unit circle, and round it."""

    frequency: float

    def modulation(self, s: to.Signals) -> Tensor:
        return 0 * s.field

    def readout_change(self, s: to.Signals) -> Tensor:
        v = s.readout
        turned = torch.stack([-v[..., 1], v[..., 0]], -1)
        return self.frequency * turned + v * (1 - v.square().sum(-1, keepdim=True))


class AdaGrad(to.Rule):
    def initial_state(self, units: int) -> Tensor:
        return torch.ones(1)

    def modulation(self, s: to.Signals) -> Tensor:
        return (s.target - s.output) / s.state.sqrt()

    def state_change(self, s: to.Signals) -> Tensor:
        return (s.target - s.output) ** 2


def modules(
    activation: str, readout: list[float], R: float, Q: float, **options: Any
) -> tuple[to.Student, to.Teacher]:
    units = len(readout)
    teacher = to.Teacher(
        N, units, activation=activation, readout="sum", orthonormal=True, **options
    )
    student = to.Student(N, units, activation=activation, readout=readout)
    return student.initialize(teacher, R=R * np.eye(units), Q=Q * np.eye(units)), teacher


def seconds(job: Job, expected: str | None = None) -> float:
    """The CPU time to an answer, or to a refusal with the `expected` words."""
    began, refusal = time.process_time(), None
    try:
        to.theory.fixed_point(*job)
    except to.theory.NoTheory as error:
        refusal = str(error)
    assert refusal is None if expected is None else expected in str(refusal), refusal
    return time.process_time() - began


def main() -> None:
    plain = partial(seconds, (*modules("erf", [1.0], 0, 1), to.GradientRule(1)))
    cases = {
        "at zero, linear": ((*modules("linear", [0.5], 0.3, 1), BothDecay()), None),
        "at zero, erf": ((*modules("erf", [0.5], 0.3, 1), BothDecay()), None),
        "a cycle of period 2π": ((*modules("linear", [0.5, 0], 1, 1), Circling(1)), "oscillates"),
        "a cycle of period 1": (
            (*modules("linear", [0.5, 0], 1, 1), Circling(2 * math.pi)),
            "oscillates",
        ),
        "two erf units that run away": (
            (*modules("erf", [1.0, 1.0], 0.3, 0.5, drift=0.05), to.GradientRule(3)),
            "Q grows for ever",
        ),
        "AdaGrad with noise": (
            (*modules("linear", [1.0], 0, 1, noise_var=0.25), AdaGrad()),
            "rule_state grows for ever",
        ),
    }
    plain()  # imports SciPy
    base, *others = medians(plain, *(partial(seconds, *x) for x in cases.values()), rounds=3)
    print("| `fixed_point` | CPU s |\n|---|---|")
    print(f"| a plain erf unit | {base:.2f} |")
    for name, taken in zip(cases, others, strict=True):
        print(f"| {name} | {taken:.2f} (**{taken / base:.0f}×**) |")
