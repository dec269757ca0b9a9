"""One student of a model: whom it learns from, and how its rows pass an update on."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..rules.base import AnyRule
from .layout import Role
from .lesson import Lesson
from .network import Network
from .variables import student_key


class Turn(NamedTuple):
    lesson: Lesson
    tutor: int | None  # the learner whose labels it takes; None for the teacher's


class Passing(NamedTuple):
    """A row becomes `kept` times itself, plus `shares` of earlier rows, plus `gain` f xᵀ/N."""

    kept: Any
    shares: dict[Role, Any]
    gain: Any


@dataclass(frozen=True, eq=False)
class Learner:
    name: str | None  # None for a student that was not given in a dict
    rule: AnyRule  # as it was given; the laws have it without Momentum and Averaged
    student: Network
    turns: tuple[Turn, ...]  # taken in turn; tutors that are alike share a law
    beta: float
    rate: float | None  # of its average

    @property
    def label(self) -> str:
        return student_key(self.name)

    @property
    def units(self) -> int:
        return self.student.units

    @property
    def lesson(self) -> Lesson:
        """For what is the same in all of its lessons."""
        return self.turns[0].lesson

    @property
    def lessons(self) -> list[Lesson]:
        return list(dict.fromkeys(turn.lesson for turn in self.turns))

    @property
    def trains_readout(self) -> bool:
        return any(lesson.moves_scalars for lesson in self.lessons)

    @cached_property
    def needs_direction(self) -> bool:
        """Whether its activation jumps at 0, so that even a vanishing unit's direction matters."""
        return bool(np.ptp(self.student.curve(np.array([-1e-100, 0, 1e-100]))) > 1e-20)

    def passing(self, ends: Any, batch_size: int, in_limit: bool = False) -> dict[Role, Passing]:
        """Without the shrinkage. `ends` is 1 at a batch's last example, and otherwise 0."""
        beta, share = self.beta, (self.rate or 0) / self.lesson.task.size
        forgotten = -math.expm1(-share * batch_size) if in_limit else 1 - (1 - share) ** batch_size
        averaged, direct = ends * forgotten, ends * (1 - beta)
        return {
            Role.BATCH: Passing(1 - ends, {}, 1 - ends),
            Role.VELOCITY: Passing(1 - direct, {Role.BATCH: ends}, ends),
            Role.STUDENT: Passing(1, {Role.BATCH: direct, Role.VELOCITY: direct * beta}, direct),
            Role.AVERAGE: Passing(1 - averaged, {Role.STUDENT: averaged}, 0),
        }
