"""Slow variables, a memory, coupled units and episodes: each beside its plain loop; its theory."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import torchonline as to

from ..beyond import adaptive_rate, baseline, episodes, two_spikes
from .timing import cpu_seconds, medians, print_header, print_speed_up, sized

N, LENGTH = 2000, 4


# Each plain step takes the teacher, two units and a number, and returns the next number.


def with_slow_variable(teacher: Tensor, units: Tensor, rate: float) -> float:
    x = torch.randn(N)
    label = 1.0 if float(teacher @ x) >= 0 else -1.0
    if is_wrong := float(units[0] @ x) * label <= 0:
        units[0].add_(x, alpha=rate * label / N)
    return rate + 0.4 * rate * (2 * is_wrong - rate) / N


def with_memory(teacher: Tensor, units: Tensor, level: float) -> float:
    x, noise = torch.randn(N), float(torch.randn(())) * 0.5**0.5
    surprise = 0.5 * (float(teacher @ x) - float(units[0] @ x) - noise) ** 2 - level
    units[0].add_(x, alpha=-0.2 * surprise * noise / N)
    return level + 0.5 * surprise


def with_mixing(_: Tensor, units: Tensor, unused: float) -> float:
    x = torch.randn(N)
    fields = units @ x
    units.add_(torch.outer(fields, x) - torch.outer(fields, fields).tril() @ units, alpha=0.2 / N)
    return unused


def in_episodes(teacher: Tensor, units: Tensor, unused: float) -> float:
    x = torch.randn(LENGTH, N)
    answers = (x @ units[0]).sign()
    if torch.equal(answers, (x @ teacher).sign()):
        units[0].addmv_(x.T, answers, alpha=1 / N)
    return unused


def plain_seconds(step: Callable[[Tensor, Tensor, float], float]) -> float:
    """For one example."""
    each, number = LENGTH if step is in_episodes else 1, 1.0
    rows, steps = torch.randn(3, N) / N**0.5, 20_000 // each
    teacher, units, start = rows[0], rows[1:], time.process_time()
    for _ in range(steps):
        number = step(teacher, units, number)
    return (time.process_time() - start) / steps / each


def modules(units: int = 1, activation: str = "sign") -> list[Any]:
    return [kind(N, units, activation=activation) for kind in (to.Student, to.Teacher)]


JOBS = {
    "a slow variable": (with_slow_variable, adaptive_rate.AdaptiveRate(), 1, "sign"),
    "a memory": (with_memory, baseline.RunningBaseline(0.5), 1, "linear"),
    "mixing, of two units": (with_mixing, two_spikes.Sanger(0.2), 2, "linear"),
    f"episodes of {LENGTH}": (in_episodes, episodes.Rewarded(LENGTH), 1, "sign"),
}


def main() -> None:
    torch.set_num_threads(1)
    times = torch.linspace(0, 50, 201)
    to.theory.solve(*modules(), to.Hebbian(1), times)  # imports SciPy
    print_header("rule with", "plain loop, ns", "`fit`, ns", "speed-up", "theory, CPU s")
    for name, (step, rule, units, activation) in JOBS.items():
        job: Any = (*modules(units, activation), rule)
        plain, fit = medians(partial(plain_seconds, step), sized(job, replicas=16))
        theory = cpu_seconds(to.theory.solve, *modules(1, activation), rule, times)
        print_speed_up(name, plain, fit, f"{theory:.2f}")
