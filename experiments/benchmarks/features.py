"""Groups, drift, batches and the like, each beside the plain loop that does the same.

Every job is the perceptron rule on one sign unit, on one thread.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import torchonline as to

from .timing import medians, print_header, print_speed_up, sized

N, ETA, DRIFT, BATCH, BETA, RATE = 2000, 0.2, 0.1, 32, 0.9, 1.0
RULE, VOTERS = to.PerceptronRule(ETA), ["a", "b", "c"]


def _learn(student: Tensor, teacher: Tensor, x: Tensor, into: Tensor | None = None) -> None:
    label = 1.0 if float(teacher @ x) >= 0 else -1.0
    if float(student @ x) * label <= 0:
        (student if into is None else into).add_(x, alpha=ETA * label / N)


# Each plain step takes the teacher, a student, a spare vector and the matrix of all three.


def alone(teacher: Tensor, student: Tensor, *_: Tensor) -> None:
    _learn(student, teacher, torch.randn(N))


def moving_teacher(teacher: Tensor, student: Tensor, tutor: Tensor, _: Tensor) -> None:
    x = torch.randn(N)
    _learn(student, tutor, x)
    _learn(tutor, teacher, x)


def three_voters(teacher: Tensor, _: Tensor, __: Tensor, students: Tensor) -> None:
    x = torch.randn(N)
    label = 1.0 if float(teacher @ x) >= 0 else -1.0
    students.addr_((label * (students @ x) <= 0).float(), x, alpha=ETA * label / N)


def drifting(teacher: Tensor, student: Tensor, *_: Tensor) -> None:
    """Without the projection that keeps the teacher's length exact."""
    _learn(student, teacher, torch.randn(N))
    teacher.mul_(1 - DRIFT / N).add_(torch.randn(N), alpha=(2 * DRIFT) ** 0.5 / N)


def in_batches(teacher: Tensor, student: Tensor, *_: Tensor) -> None:
    x = torch.randn(BATCH, N)
    labels = (x @ teacher).sign()
    student.addmv_(x.T, labels * (labels * (x @ student) <= 0), alpha=ETA / N)


def with_momentum(teacher: Tensor, student: Tensor, velocity: Tensor, _: Tensor) -> None:
    _learn(student, teacher, torch.randn(N), into=velocity.mul_(BETA))
    student.add_(velocity, alpha=1 - BETA)


def with_average(teacher: Tensor, student: Tensor, average: Tensor, _: Tensor) -> None:
    average.lerp_(student, RATE / N)
    _learn(student, teacher, torch.randn(N))


def plain_seconds(step: Callable[..., None]) -> float:
    """For one example."""
    each = BATCH if step is in_batches else 1
    rows, steps = torch.randn(4, N) / N**0.5, 20_000 // each
    arguments = (*rows[:3], rows[1:])
    torch.set_flush_denormal(True)  # a velocity decays into them, which would slow the loop
    start = time.process_time()
    for _ in range(steps):
        step(*arguments)
    seconds = time.process_time() - start
    torch.set_flush_denormal(False)
    return seconds / steps / each


def ours(names: Any = None, drift: float = 0.0, rule: to.Rule = RULE, **options: Any) -> Any:
    student: Any = {name: to.Student(N) for name in names} if names else to.Student(N)
    return sized((student, to.Teacher(N, drift=drift), rule), replicas=16, **options)


FEATURES = {
    "none": (alone, {}),
    "a moving teacher": (moving_teacher, {"names": "ab", "learns_from": {"b": "a"}}),
    "a vote of three": (three_voters, {"names": VOTERS, "vote": VOTERS}),
    "drift": (drifting, {"drift": DRIFT}),
    f"batches of {BATCH}": (in_batches, {"batch_size": BATCH}),
    "`Momentum`": (with_momentum, {"rule": to.Momentum(RULE, BETA)}),
    "`Averaged`": (with_average, {"rule": to.Averaged(RULE, RATE)}),
}


def main() -> None:
    torch.set_num_threads(1)
    print_header("feature", "plain loop, ns", "`fit`, ns", "speed-up")
    for name, (step, options) in FEATURES.items():
        print_speed_up(name, *medians(partial(plain_seconds, step), ours(**options)))
