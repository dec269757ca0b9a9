"""Slow variables, a memory, coupled units and episodes, each beside its plain loop, on one thread.

The theories are timed against that of a user's margin rule.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import torchonline as to

from ..beyond import adaptive_rate, baseline, episodes, two_spikes
from .timing import medians, sized

N, LENGTH = 2000, 4


class Margin(to.Rule):
    def modulation(self, s: to.Signals) -> Tensor:
        return 0.2 * s.target * (s.target * s.field <= 0.5)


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
    teacher, units, start = rows[0], rows[1:], time.perf_counter()
    for _ in range(steps):
        number = step(teacher, units, number)
    return (time.perf_counter() - start) / steps / each


def modules(units: int = 1, activation: str = "sign") -> list[Any]:
    return [kind(N, units, activation=activation) for kind in (to.Student, to.Teacher)]


def theory_seconds(rule: Any, activation: str) -> float:
    """The CPU time of one unit's curve to t = 50."""
    student, teacher = modules(1, activation)
    start = time.process_time()
    to.theory.solve(student, teacher, rule, torch.linspace(0, 50, 201))
    return time.process_time() - start


JOBS = {
    "a slow variable": (with_slow_variable, adaptive_rate.AdaptiveRate(), 1, "sign"),
    "a memory": (with_memory, baseline.RunningBaseline(0.5), 1, "linear"),
    "mixing, of two units": (with_mixing, two_spikes.Sanger(0.2), 2, "linear"),
    f"episodes of {LENGTH}": (in_episodes, episodes.Rewarded(LENGTH), 1, "sign"),
}


def main() -> None:
    torch.set_num_threads(1)
    print("ns for one example and replica, with 16 replicas; then one unit's theory\n")
    print("| rule with | plain loop | torchonline | speed-up | theory, over the margin rule's |")
    print("|---|---|---|---|---|")
    for name, (step, rule, units, activation) in JOBS.items():
        job: Any = (*modules(units, activation), rule)
        plain, fit = medians(partial(plain_seconds, step), sized(job, replicas=16))
        timers = (partial(theory_seconds, *x) for x in ((rule, activation), (Margin(), "sign")))
        ours, margin = medians(*timers, rounds=3)
        cells = f"{plain * 1e9:,.0f} | {fit * 1e9:.1f} | **{plain / fit:.0f}×**"
        print(f"| {name} | {cells} | {ours / margin:.1f}× |", flush=True)


if __name__ == "__main__":
    main()
