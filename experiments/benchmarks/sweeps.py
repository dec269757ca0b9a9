"""The time of a sweep's point, and what a second core gains."""

import subprocess
import sys
import tempfile
from functools import partial

import numpy as np

import torchonline as to

from .timing import cpu_seconds, medians, print_header, print_row

SIDE, LONG_POINTS = 20, 120
# A sweep of one point first loads the libraries and compiles.
LONG_SWEEP = """
import os, sys, time
cores, points = map(int, sys.argv[1:])
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-cores:])
import numpy as np, torch, torchonline as to
torch.set_num_threads(cores)

class Margin(to.Rule):
    def __init__(self, margin):
        self.margin = margin

    def modulation(self, s):
        return 0.2 * s.target * (s.target * s.field <= self.margin)

def build(margin):
    teachers = to.EnsembleTeachers(to.Teacher(100), 10, 0.7, 0.49)
    return to.Trainer(to.Student(100), teachers, Margin(margin), replicas=4)

to.sweep(build, dict(margin=[0.1]), t_max=50)
began = time.perf_counter()
to.sweep(build, dict(margin=np.linspace(0.1, 1, points)), t_max=50)
print(time.perf_counter() - began)
"""


def build(eta: float, flip_prob: float) -> to.Trainer:
    modules = to.Student(100), to.Teacher(100, flip_prob=flip_prob)
    return to.Trainer(*modules, to.PerceptronRule(eta), replicas=4)


def short_sweep(side: int, log_dir: str | None = None) -> None:
    grid = {"eta": np.linspace(0.1, 1, side), "flip_prob": np.linspace(0.01, 0.2, side)}
    to.sweep(build, grid, t_max=2, times=21, log_dir=log_dir)


def long_sweep(cores: int) -> float:
    """The seconds of a sweep of numeric theories, in a new process."""
    command = [sys.executable, "-c", LONG_SWEEP, str(cores), str(LONG_POINTS)]
    return float(subprocess.check_output(command, text=True))


def main() -> None:
    short_sweep(2)  # loads the libraries and compiles
    print_header(f"a {SIDE} × {SIDE} sweep of short fits with theory", "CPU ms for each point")
    with tempfile.TemporaryDirectory() as folder:
        for name, log_dir in (("in memory", None), ("with a `log_dir`", f"{folder}/sweep")):
            print_row(name, f"{cpu_seconds(short_sweep, SIDE, log_dir) / SIDE**2 * 1e3:.1f}")
    one, two = medians(partial(long_sweep, 1), partial(long_sweep, 2), rounds=1)
    print()
    print_header(f"{LONG_POINTS} numeric theories to t = 50", "seconds")
    print_row("one core", f"{one:.1f}")
    print_row("two cores", f"{two:.1f} ({one / two:.2f}× as fast)")
