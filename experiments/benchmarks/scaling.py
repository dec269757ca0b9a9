"""How the compiled overlap engine's cost changes with replicas, threads, N, teachers and units."""

import time
from collections.abc import Callable
from functools import partial

import torch

from .timing import committee, fit_seconds, medians, perceptron, print_header, print_row, sized


def by_the_clock(threads: int, examples: int = 500_000, replicas: int = 160) -> float:
    """The wall time for one example and replica."""
    torch.set_num_threads(threads)
    job, began = perceptron(), time.perf_counter()
    fit_seconds(job, examples, replicas=replicas)
    torch.set_num_threads(1)
    return (time.perf_counter() - began) / examples / replicas


def without_set_up(n: int, examples: int = 4_000_000) -> Callable[[], float]:
    """The basis and the write-back cost time in proportion to N, but once for each fit."""
    job = perceptron(n)
    return lambda: (
        (fit_seconds(job, examples, 201, replicas=16) - fit_seconds(job, 1, replicas=16))
        / examples
        / 16
    )


def main() -> None:
    torch.set_num_threads(1)
    timers = {
        "as above, with 16 replicas": sized(perceptron(), 1.0, replicas=16),
        "160 replicas, wall time on one thread": partial(by_the_clock, 1),
        "the same on two threads": partial(by_the_clock, 2),
        "N = 10⁶, without the set-up": without_set_up(10**6),
        "100 teachers in place of 10": sized(perceptron(count=100), 1.0, replicas=16),
    }
    print_header("the perceptron job", "ns for one example and replica")
    for name, seconds in zip(timers, medians(*timers.values()), strict=True):
        print_row(name, f"{seconds * 1e9:.1f}")
    set_up = fit_seconds(perceptron(10**6), 1, replicas=16)
    print(f"\nThe set-up and the write-back at N = 10⁶ take {set_up:.1f} s.\n")

    print_header("units of the erf committee", "ns, one replica", "ns each, 16 replicas")
    for units in (4, 12, 32, 64):
        seconds = medians(*(sized(committee(units=units), replicas=n, times=2) for n in (1, 16)))
        print_row(units, *(f"{x * 1e9:,.0f}" for x in seconds))
