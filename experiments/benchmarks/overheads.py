"""Sweeps and a sampled theory: CPU time beside the release, and wall time on one core and two."""

import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from pathlib import Path

import numpy as np

from .against_release import RELEASE, ROOT, environment, unpacked_release

# Runs `job` once small, which loads libraries and compiles, and then prints what the real one took.
TIMED = """
import os, sys, time
cores = int(sys.argv[1])
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-cores:])
import numpy as np, torch, torchonline as to
torch.set_num_threads(cores)
{}
job(small=True)
began = sum(os.times()[:4]), time.perf_counter()
said = job(small=False)
print(sum(os.times()[:4]) - began[0], time.perf_counter() - began[1], said)
"""
SHORT_FITS = """
def build(eta, cosine):
    teachers = to.EnsembleTeachers(to.Teacher(100), 3, cosine, cosine**2)
    return to.Trainer(to.Student(100), teachers, to.PerceptronRule(eta), replicas=4)

def job(small):
    count = 2 if small else 20
    grid = {"eta": np.linspace(0.1, 1, count), "cosine": np.linspace(0.5, 0.9, count)}
    return to.sweep(build, grid, t_max=2, times=21).theory.attrs["error_estimate"]
"""
RELU_THEORY = """
class Gradient(to.Rule):
    def modulation(self, s):
        return {eta} * (s.target - s.output) * s.slope

def job(small):
    torch.manual_seed(0)
    units = dict(activation="relu", readout="sum")
    modules = to.Student(500, 4, **units), to.Teacher(500, {teachers}, **units)
    try:
        curve = to.theory.solve(*modules, {rule}, np.linspace(0, 0.1 if small else 50, 201))
    except ValueError:  # it does not converge
        return "nan"
    return ",".join(map(str, curve.eps_g.values))
"""
LONG_THEORIES = """
import hashlib

class Margin(to.Rule):
    def __init__(self, margin):
        self.margin = margin

    def modulation(self, s):
        return 0.2 * s.target * (s.target * s.field <= self.margin)

def build(margin):
    teachers = to.EnsembleTeachers(to.Teacher(100), 10, 0.7, 0.49)
    return to.Trainer(to.Student(100), teachers, Margin(margin), replicas=4)

def job(small):
    result = to.sweep(build, dict(margin=np.linspace(0.1, 1, 1 if small else {points})), t_max=50)
    return hashlib.sha256(result.theory.eps_g.values.tobytes()).hexdigest()
"""


def run(tree: Path, cache: str, job: str, cores: int = 1) -> tuple[float, float, str]:
    """CPU seconds with those of child processes, wall seconds, and what the job returned."""
    command = [sys.executable, "-c", TIMED.format(job), str(cores)]
    cpu, wall, said = subprocess.check_output(
        command, cwd=tree, env=environment(tree, cache), text=True
    ).split()
    return float(cpu), float(wall), said


def in_turns(*runs: Callable[[], tuple[float, float, str]]) -> list[tuple[float, float, str]]:
    """Of three rounds, each one's run with the median wall time."""
    rounds = [[own() for own in runs] for _ in range(3)]
    return [sorted(column, key=itemgetter(1))[1] for column in zip(*rounds, strict=True)]


def _ratio(ours: float, theirs: float) -> str:
    return f"{ours:.1f} / {theirs:.1f} = **{ours / theirs:.2f}**"


def compare_short_fits(release: Path, cache: str) -> None:
    runs = (partial(run, tree, cache, SHORT_FITS) for tree in (ROOT, release))
    (ours, _, error), (theirs, _, other) = in_turns(*runs)
    print(
        f"A 20 × 20 sweep of short fits with theory, in CPU seconds: {_ratio(ours, theirs)}. "
        f"Error estimates: {float(error):.0e} / {float(other):.0e}."
    )


def compare_relu_theory(release: Path, cache: str) -> None:
    """How many sample points a curve needs varies widely, so there are several."""
    print("\nA user's gradient rule on 4 ReLU units to t = 50. An error of nan is a refusal.\n")
    print("| η | teacher units | CPU seconds | largest distance from the closed form |")
    print("|---|---|---|---|")
    totals = np.zeros(2)
    for eta, teachers in ((0.1, 4), (0.3, 2), (0.3, 4), (0.5, 2)):
        job = partial(RELU_THEORY.format, eta=eta, teachers=teachers)
        runs = [run(tree, cache, job(rule="Gradient()")) for tree in (ROOT, release)]
        runs.append(run(ROOT, cache, job(rule=f"to.GradientRule({eta})")))
        *curves, exact = (np.array(said.split(","), float) for *_, said in runs)
        errors = " / ".join(f"{np.abs(curve - exact).max():.1e}" for curve in curves)
        totals += (seconds := (runs[0][0], runs[1][0]))
        print(f"| {eta} | {teachers} | {_ratio(*seconds)} | {errors} |", flush=True)
    print(f"| all | | {_ratio(*totals)} | |")


def compare_cores(cache: str) -> None:
    if (os.cpu_count() or 1) < 2:
        return
    print("\nSweeps of numeric theories. Starting the helpers weighs on a short one.\n")
    print("| points | seconds on one core / on two | the same bits |\n|---|---|---|")
    for points in (40, 120):
        job = partial(run, ROOT, cache, LONG_THEORIES.format(points=points))
        (_, one, bits), (_, two, same) = in_turns(partial(job, 1), partial(job, 2))
        print(f"| {points} | {_ratio(one, two)} | {bits == same} |", flush=True)


def main() -> None:
    with unpacked_release() as (release, cache):
        print(f"On one core: this tree / {RELEASE}\n")
        compare_short_fits(release, cache)
        compare_relu_theory(release, cache)
        compare_cores(cache)


if __name__ == "__main__":
    main()
