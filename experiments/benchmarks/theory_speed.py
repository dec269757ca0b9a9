"""Times `theory.solve` for curves of 201 points to t = 50, and measures the numeric error.

Run it with `python experiments/benchmarks/theory_speed.py`. Times are CPU seconds.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
import xarray as xr
from torch import Tensor

import torchonline as to
from torchonline.theory import solve

N = 1000
TIMES = np.linspace(0, 50, 201)

Modules = tuple[to.Student, to.Teacher | to.EnsembleTeachers]


@dataclass(frozen=True)
class Margin(to.Rule):
    eta: float
    kappa: float

    def modulation(self, s: to.Signals) -> Tensor:
        return self.eta * s.target * (s.target * s.field <= self.kappa)


@dataclass(frozen=True)
class SignError(to.Rule):
    eta: float

    def modulation(self, s: to.Signals) -> Tensor:
        return self.eta * to.sgn(s.target - s.output)


class Reinforce(to.Rule):
    def modulation(self, s: to.Signals) -> Tensor:
        chance = torch.sigmoid(s.field)
        action = (s.rand(1) < chance).to(chance)
        return (2 * action - 1) * s.target * (action - chance)


class Window(to.Rule):
    def modulation(self, s: to.Signals) -> Tensor:
        return (s.target - s.output) * ((s.field - 1.15).abs() < 0.001)


def modules(
    units: int = 1,
    activation: str = "sign",
    readout: str | None = None,
    members: int = 0,
    noise_var: float = 0.0,
) -> Modules:
    teacher = to.Teacher(
        N, units, activation=activation, readout=readout, orthonormal=True, noise_var=noise_var
    )
    shown = (
        to.EnsembleTeachers(teacher, members, 0.7, 0.49, noise_var=noise_var)
        if members
        else teacher
    )
    return to.Student(N, units, activation=activation, readout=readout), shown


def jobs() -> Iterator[tuple[str, Modules, to.Rule, bool]]:
    """A name, the modules, the rule, and whether it has analytic averages."""
    yield "Hebbian, K = 10", modules(members=10), to.Hebbian(1), True
    yield "perceptron, K = 10", modules(members=10), to.PerceptronRule(0.2), True
    yield "perceptron, K = 1", modules(), to.PerceptronRule(1), True
    yield "AdaTron, K = 10", modules(members=10), to.AdaTron(1), True
    yield "linear, K = 10", modules(1, "linear", None, 10, 0.1), to.GradientRule(0.3), True
    yield "margin, K = 10", modules(members=10), Margin(0.5, 0.4), False
    yield "optimal", modules(), to.OptimalRule(), False
    yield "REINFORCE", modules(), Reinforce(), False
    yield "sign error", modules(1, "linear"), SignError(0.3), False
    yield "narrow window", modules(1, "linear"), Window(), False
    yield "SNP, M = 3", modules(3, "linear"), to.SNP(0.1, 0.01), True
    yield "DNP, M = 8", modules(8, "linear"), to.DNP(0.1, 0.01), True
    yield "perceptron, M = 3", modules(3), to.PerceptronRule(1), True
    yield "erf committee, 2 units", modules(2, "erf", "sum", 0, 0.01), to.GradientRule(1), True
    both_layers = to.GradientRule(1, readout_eta=1)
    yield "the same, both layers", modules(2, "erf", "sum", 0, 0.01), both_layers, True


def timed(
    student: to.Student, teacher: to.Teacher | to.EnsembleTeachers, rule: to.Rule, method: str
) -> tuple[xr.Dataset, float]:
    start = time.process_time()
    curve = solve(student, teacher, rule, TIMES, method=method)
    return curve, time.process_time() - start


def main() -> None:
    torch.manual_seed(0)
    timed(*modules(2), to.Hebbian(1), "numeric")  # imports SciPy
    print(f"{'':24}{'analytic':>10}{'numeric':>10}{'estimate':>10}{'error':>10}")
    for name, (student, teacher), rule, has_entry in jobs():
        numeric, seconds = timed(student, teacher, rule, "numeric")
        analytic_time = error = "-"
        if has_entry:
            exact, exact_seconds = timed(student, teacher, rule, "analytic")
            analytic_time = f"{exact_seconds:.2f} s"
            error = f"{np.abs(numeric.eps_g - exact.eps_g).max().item():.0e}"
        estimate = numeric.attrs["error_estimate"]
        print(f"{name:24}{analytic_time:>10}{seconds:8.2f} s{estimate:10.0e}{error:>10}")


if __name__ == "__main__":
    main()
