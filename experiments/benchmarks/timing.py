"""The benchmark's jobs, its timers, and its tables, which are printed as Markdown."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torchonline as to

Job = tuple[Any, Any, to.Rule]
_SECONDS = 0.7


def perceptron(n: int = 2000, count: int = 10, rule: to.Rule | None = None) -> Job:
    teachers = to.EnsembleTeachers(to.Teacher(n), count, 0.7, 0.49)
    return to.Student(n), teachers, rule or to.PerceptronRule(0.2)


def dnp(n: int = 1000, units: int = 8) -> Job:
    student, teacher = (kind(n, units, activation="linear") for kind in (to.Student, to.Teacher))
    return student, teacher, to.DNP(0.4 / units, 0.01)


def committee(n: int = 1000, units: int = 4) -> Job:
    shape: dict[str, Any] = {"activation": "erf", "readout": "sum"}
    return to.Student(n, units, **shape), to.Teacher(n, 2, **shape), to.GradientRule(2 / units)


def cpu_seconds(function: Callable[..., Any], *arguments: Any, **options: Any) -> float:
    began = time.process_time()
    function(*arguments, **options)
    return time.process_time() - began


def fit_seconds(job: Job, examples: int, times: int | None = None, **options: Any) -> float:
    """The CPU time of a fit, with 201 points, or one every 0.25 in t if it ends before t = 50."""
    times = times or min(201, 2 + 4 * examples // job[1].in_features)
    trainer = to.Trainer(*job, theory=None, progress=False, **options)
    return cpu_seconds(trainer.fit, examples / job[1].in_features, times=times)


def sized(job: Job, seconds: float = _SECONDS, **options: Any) -> Callable[[], float]:
    """A function that times one fit of about `seconds`, for one example and replica."""
    examples = 100
    fit_seconds(job, examples, **options)  # compiles
    while (taken := fit_seconds(job, examples, **options)) < seconds / 2:
        examples *= 4
    examples = int(examples * seconds / taken)
    return lambda: fit_seconds(job, examples, **options) / examples / options.get("replicas", 1)


def medians(*timers: Callable[[], float], rounds: int = 3) -> list[float]:
    """The timers take turns, so that a slow spell of the machine hits them all."""
    results = [[timer() for timer in timers] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*results, strict=True)]


def print_row(*cells: Any) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*cells: str) -> None:
    print_row(*cells)
    print("|---" * len(cells) + "|")


def print_speed_up(name: str, plain: float, fit: float, *others: str) -> None:
    """A row with the ns of a plain loop and of `fit`, from their seconds, and then their ratio."""
    print_row(name, f"{plain * 1e9:,.0f}", f"{fit * 1e9:,.1f}", f"**{plain / fit:,.0f}×**", *others)
