"""The CPU time of fluctuations and of a best schedule, beside a plain curve's."""

from functools import partial

import numpy as np

import torchonline as to

from .theory_speed import modules
from .timing import cpu_seconds, medians, print_header, print_row


def main() -> None:
    curve, times = partial(cpu_seconds, to.theory.solve), np.linspace(0, 20, 201)
    curve(*modules(), to.Hebbian(1), [1], fluctuations=True)  # imports SciPy
    jobs = {
        "perceptron": (*modules(), to.PerceptronRule(1)),
        "linear": (*modules(1, "linear", noise_var=0.1), to.GradientRule(0.5)),
        "erf": (*modules(1, "erf", noise_var=0.1), to.GradientRule(1)),
        "ReLU": (*modules(1, "relu", noise_var=0.1), to.GradientRule(0.5)),
    }
    print_header(
        "CPU seconds for one unit to t = 20", "curve", "with fluctuations", "best schedule"
    )
    for name, job in jobs.items():
        seconds = medians(
            partial(curve, *job, times),
            partial(curve, *job, times, fluctuations=True),
            partial(cpu_seconds, to.theory.optimal_schedule, *job, 20, max_factor=2),
        )
        print_row(name, *(f"{x:.2f}" for x in seconds))
