"""The CPU time of `theory.solve` for 201 points to t = 50, beside equations written by hand."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.integrate import solve_ivp
from torch import Tensor

import torchonline as to

from .timing import Job, cpu_seconds, medians, print_header, print_row

N, TIMES = 1000, np.linspace(0, 50, 201)
ETA, MEMBERS, COSINE, MUTUAL_COSINE = 0.2, 10, 0.7, 0.49


@dataclass(frozen=True)
class Margin(to.Rule):
    eta: float
    kappa: float

    def modulation(self, s: to.Signals) -> Tensor:
        return self.eta * s.target * (s.target * s.field <= self.kappa)


def modules(
    units: int = 1,
    activation: str = "sign",
    readout: str | None = None,
    members: int = 0,
    noise_var: float = 0.0,
) -> tuple[to.Student, to.Teacher | to.EnsembleTeachers]:
    like = {"activation": activation, "readout": readout}
    truth = to.Teacher(N, units, **like, orthonormal=True, noise_var=noise_var)
    shown = to.EnsembleTeachers(truth, members, COSINE, MUTUAL_COSINE) if members else truth
    return to.Student(N, units, **like), shown


def by_hand() -> np.ndarray:
    """eps_g of the perceptron rule under the ensemble, from Q = 1 and no overlap with a teacher."""
    mean_cosine, rate = (1 + (MEMBERS - 1) * MUTUAL_COSINE) / MEMBERS, ETA / math.sqrt(2 * math.pi)

    def change(_: float, overlaps: np.ndarray) -> list[float]:
        with_truth, with_member, Q = overlaps
        l = math.sqrt(Q)
        cosine = with_member / l
        growth = 2 * rate * l * (cosine - 1) + ETA**2 * math.acos(cosine) / math.pi
        return [rate * (COSINE - with_truth / l), rate * (mean_cosine - cosine), growth]

    R, _, Q = solve_ivp(change, TIMES[[0, -1]], [0, 0, 1], t_eval=TIMES, rtol=1e-8, atol=1e-10).y
    return np.arccos(R / np.sqrt(Q)) / np.pi


def jobs() -> Iterator[tuple[str, Job, str]]:
    """A name, the job, and the method of its averages."""
    perceptron = *modules(members=MEMBERS), to.PerceptronRule(ETA)
    yield "perceptron, K = 10", perceptron, "numeric"
    yield "a user's margin rule, K = 10", (*modules(members=MEMBERS), Margin(0.5, 0.4)), "numeric"
    yield "`OptimalRule`", (*modules(), to.OptimalRule()), "numeric"
    for method in ("analytic", "numeric"):
        yield "DNP, M = 8", (*modules(8, "linear"), to.DNP(0.1, 0.01)), method
    for method in ("analytic", "numeric"):
        yield "erf committee, 2 units", (*modules(2, "erf", "sum"), to.GradientRule(1)), method


def main() -> None:
    student, teachers = modules(members=MEMBERS)
    ours = partial(to.theory.solve, student.initialize(teachers), teachers, to.PerceptronRule(ETA))
    distance = np.abs(ours(TIMES).eps_g.values - by_hand()).max()
    theirs, seconds = medians(
        partial(cpu_seconds, by_hand), partial(cpu_seconds, ours, TIMES), rounds=21
    )
    print_header("the README's theory", "CPU ms")
    print_row("its three equations, by hand in `solve_ivp`", f"{theirs * 1e3:.1f}")
    print_row("`theory.solve`", f"{seconds * 1e3:.1f} ({seconds / theirs:.1f}×)")
    print(f"\nThe two curves of `eps_g` differ by at most {distance:.0e}.\n")

    print_header("theory", "averages", "CPU ms", "error estimate")
    for name, job, method in jobs():
        solve = partial(to.theory.solve, *job, TIMES, method=method)
        estimate = solve().attrs["error_estimate"]
        (seconds,) = medians(partial(cpu_seconds, solve))
        print_row(name, method, f"{seconds * 1e3:,.0f}", f"{estimate:.0e}")
