"""Clusters and covariances: the simulation beside its plain loop, and the theory beside the white.

Every simulation is the perceptron rule on one sign unit, on one thread.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import torchonline as to

from .timing import cpu_seconds, medians, print_header, print_row, print_speed_up, sized

N, ETA, EXAMPLES = 2000, 0.2, 20_000
LABELS, PRIORS, VARIANCES = [1.0, -1.0, 1.0, -1.0], [0.4, 0.3, 0.2, 0.1], [0.5, 1.0, 1.0, 2.0]
SIZES, TIMES = (10**3, 10**5), np.linspace(0, 50, 201)


def power_law(n: int, exponent: float) -> np.ndarray:
    powers = np.arange(1.0, n + 1) ** -exponent
    return powers / powers.mean()


def _learn(student: Tensor, x: Tensor, label: float) -> None:
    if float(student @ x) * label <= 0:
        student.add_(x, alpha=ETA * label / N)


def plain_clusters(means: Tensor) -> float:
    """Seconds for one example, as in the next."""
    student, rows, start = torch.randn(N) / N**0.5, list(means), time.process_time()
    for c in torch.multinomial(torch.tensor(PRIORS), EXAMPLES, replacement=True).tolist():
        _learn(student, torch.add(rows[c], torch.randn(N), alpha=VARIANCES[c] ** 0.5), LABELS[c])
    return (time.process_time() - start) / EXAMPLES


def plain_covariance(variances: np.ndarray) -> float:
    """In the eigenbasis, which spares the loop a product with a matrix."""
    deviations, (teacher, student) = torch.tensor(variances).float().sqrt(), torch.randn(2, N)
    student, start = student / N**0.5, time.process_time()
    for _ in range(EXAMPLES):
        x = torch.randn(N).mul_(deviations)
        _learn(student, x, 1.0 if float(teacher @ x) >= 0 else -1.0)
    return (time.process_time() - start) / EXAMPLES


def simulations() -> None:
    def row(name: str, plain: Callable[[], float], teacher: Any, **options: Any) -> None:
        job = to.Student(N), teacher, to.PerceptronRule(ETA)
        print_speed_up(name, *medians(plain, sized(job, replicas=16, **options)))

    print_header("inputs", "plain loop, ns", "`fit`, ns", "speed-up")
    means = torch.randn(len(LABELS), N) / N**0.5
    clusters = to.Clusters(means, LABELS, priors=PRIORS, variances=VARIANCES)
    row("four clusters", partial(plain_clusters, means), clusters)
    spectra = {
        "a spike": np.r_[5.0, np.ones(N - 1)],
        "four distinct variances": np.arange(N) % 4 + 1.0,
        "a power law, on real weights": power_law(N, 1.0),
    }
    for name, variances in spectra.items():
        row(
            name,
            partial(plain_covariance, variances),
            to.Teacher(N),
            inputs=to.GaussianInputs(variances),
        )


def theories() -> None:
    print_header("theory, CPU s", "white inputs", *(f"a power law, N = {n:,}" for n in SIZES))
    kinds = [(SIZES[0], "gaussian"), *((n, to.GaussianInputs(power_law(n, 1.0))) for n in SIZES)]
    for activation, rule in {
        "sign": to.PerceptronRule(1.0),
        "linear": to.GradientRule(0.5),
    }.items():
        timers = []
        for n, inputs in kinds:
            job = *(kind(n, activation=activation) for kind in (to.Student, to.Teacher)), rule
            timers.append(partial(cpu_seconds, to.theory.solve, *job, TIMES, inputs=inputs))
        print_row(f"`{type(rule).__name__}`", *(f"{x:.2f}" for x in medians(*timers)))


def main() -> None:
    torch.set_num_threads(1)
    simulations()
    print()
    theories()
