"""The cost of ReLU's averages, of fluctuations and of a best schedule, beside a plain curve's."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import torchonline as to

from .theory_speed import modules
from .timing import medians


def seconds(function: Callable[..., Any], *arguments: Any, **options: Any) -> float:
    began = time.process_time()
    function(*arguments, **options)
    return time.process_time() - began


def main() -> None:
    curve = partial(seconds, to.theory.solve)
    curve(*modules(), to.Hebbian(1), [1], fluctuations=True)  # imports SciPy
    print("CPU seconds, as the median of three\n")
    for eta in (0.1, 0.5):
        job = to.GradientRule(eta), np.linspace(0, 600, 201)
        timers = (partial(curve, *modules(3, kind, "sum"), *job) for kind in ("erf", "relu"))
        erf, relu = medians(*timers, rounds=3)
        print(
            f"Three units to t = 600, η = {eta}: erf {erf:.2f}, ReLU {relu:.2f} ({relu / erf:.1f}×)"
        )

    print("\n| one unit, t = 20 | curve | with fluctuations | best schedule |\n|---|---|---|---|")
    jobs = {
        "Hebbian": (*modules(), to.Hebbian(1)),
        "perceptron": (*modules(), to.PerceptronRule(1)),
        "AdaTron": (*modules(), to.AdaTron(1)),
        "linear": (*modules(1, "linear", noise_var=0.1), to.GradientRule(0.5)),
        "erf": (*modules(1, "erf", noise_var=0.1), to.GradientRule(1)),
        "ReLU": (*modules(1, "relu", noise_var=0.1), to.GradientRule(0.5)),
        "SNP": (*modules(1, "linear"), to.SNP(0.2, 0.01)),
        "DNP": (*modules(1, "linear"), to.DNP(0.2, 0.01)),
    }
    times = np.linspace(0, 20, 201)
    for name, job in jobs.items():
        plain, *others = medians(
            partial(curve, *job, times),
            partial(curve, *job, times, fluctuations=True),
            partial(seconds, to.theory.optimal_schedule, *job, 20, max_factor=2),
            rounds=3,
        )
        cells = " | ".join(f"{other:.2f} (**{other / plain:.1f}×**)" for other in others)
        print(f"| {name} | {plain:.2f} | {cells} |", flush=True)
