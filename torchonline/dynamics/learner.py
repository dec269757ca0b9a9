"""One student of a model: whom it learns from, and how its rows pass an update on."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from ..rules.base import AnyRule
from .episodes import Episodes
from .example import Example
from .layout import Role
from .lesson import Lesson
from .network import Network

_POOLS = {"normal": "normals", "uniform": "uniforms"}


class Turn(NamedTuple):
    """One source of a learner's labels. A learner with several tutors asks them in turn."""

    lesson: Lesson
    tutor: int | None  # the learner whose labels it takes; None for the teacher's


class Passing(NamedTuple):
    """A row becomes `kept` times itself, plus `shares` of earlier rows, plus `gain` f xᵀ/N."""

    kept: Any
    shares: dict[Role, Any]
    gain: Any


@dataclass(frozen=True, eq=False)
class Learner:
    """A student with its rule and its sources of labels."""

    name: str | None  # None for a student that was not given in a dict
    rule: AnyRule  # as it was given; the lessons have it without Momentum and Averaged
    student: Network
    turns: tuple[Turn, ...]  # tutors that are alike share a lesson
    momentum: float  # the β of its Momentum, or 0
    averaging_rate: float | None  # of its Averaged, or None

    @property
    def title(self) -> str:
        """What messages call it."""
        return self.student.title

    @property
    def units(self) -> int:
        return self.student.units

    @property
    def lesson(self) -> Lesson:
        """Its first lesson, to be asked what all of its lessons have in common."""
        return self.turns[0].lesson

    @property
    def lessons(self) -> list[Lesson]:
        return list(dict.fromkeys(turn.lesson for turn in self.turns))

    @property
    def trains_readout(self) -> bool:
        return any(lesson.trains_readout for lesson in self.lessons)

    @property
    def moves_scalars(self) -> bool:
        """Whether its readout or its rule's slow variables change."""
        return any(lesson.moves_scalars for lesson in self.lessons)

    @property
    def mixes(self) -> bool:
        return any(lesson.mixes for lesson in self.lessons)

    def reads(self, signal: str) -> bool:
        return any(signal in lesson.reads for lesson in self.lessons)

    @cached_property
    def episodes(self) -> Episodes | None:
        return None if self.lesson.length is None else Episodes(self.lesson)

    @property
    def state_size(self) -> int:
        """How many numbers its `rule_state` has: slow variables, or a StatefulRule's state."""
        return len(self.lesson.initial_state) + math.prod(self.lesson.memory_shape or (0,))

    @property
    def memory_shape(self) -> tuple[int, ...] | None:
        """The shape of a StatefulRule's state, or of the memory of an unfinished episode."""
        return self.lesson.memory_shape if self.episodes is None else (self.episodes.memory_size,)

    @cached_property
    def needs_direction(self) -> bool:
        """Whether its answer jumps at 0, so that even a vanishing unit's direction matters."""
        return self.student.head.jumps_at_zero(self.student.readout)

    def passing(self, ends: Any, batch_size: int, in_limit: bool = False) -> dict[Role, Passing]:
        """How one example moves the row of each role, apart from the shrinkage.

        `ends` is 1 at a batch's last example, and otherwise 0. `in_limit` asks for N → ∞.
        """
        beta, share = self.momentum, (self.averaging_rate or 0) / self.lesson.task.size
        forgotten = -math.expm1(-share * batch_size) if in_limit else 1 - (1 - share) ** batch_size
        averaged, direct = ends * forgotten, ends * (1 - beta)
        return {
            Role.BATCH: Passing(1 - ends, {}, 1 - ends),
            Role.VELOCITY: Passing(1 - direct, {Role.BATCH: ends}, ends),
            Role.STUDENT: Passing(1, {Role.BATCH: direct, Role.VELOCITY: direct * beta}, direct),
            Role.AVERAGE: Passing(1 - averaged, {Role.STUDENT: averaged}, 0),
        }


class Noise:
    """Says which of an example's random numbers each learner gets.

    A network answers an example once. So all who learn from it see the same noisy label, and a
    tutor's label is the noisy output that the tutor itself learns from.
    """

    def __init__(self, learners: Sequence[Learner]) -> None:
        self._columns: dict[tuple[Any, ...], slice] = {}
        counts = dict.fromkeys(_POOLS, 0)
        for index, learner in enumerate(learners):
            for turn in learner.turns:
                for key in _keys(index, turn):
                    kind, width = key[:2]
                    if key not in self._columns:
                        self._columns[key] = slice(counts[kind], counts[kind] + width)
                        counts[kind] += width
        self.normals, self.uniforms = counts.values()

    def columns(self, index: int, turn: Turn, kind: str) -> list[slice]:
        """The columns of the example's normals or uniforms that this turn takes, in its order."""
        return [self._columns[key] for key in _keys(index, turn) if key[0] == kind]

    def of_labels(self, kind: str) -> range:
        """The columns of normals or uniforms with the teacher's noise, if a rule reads that."""
        found = (
            at for (own, _, owner), at in self._columns.items() if (own, owner) == (kind, None)
        )
        return next((range(at.start, at.stop) for at in found), range(0))

    def for_turn(self, index: int, turn: Turn, example: Example) -> dict[str, Any]:
        taken = {}
        for kind, pool in _POOLS.items():
            parts = [getattr(example, pool)[:, at] for at in self.columns(index, turn, kind)]
            taken[pool] = torch.cat(parts, 1) if parts else None
        return taken


def _keys(index: int, turn: Turn) -> Iterator[tuple[Any, ...]]:
    """A key for each draw. Draws with equal keys are the same numbers."""
    for place, draw in enumerate(turn.lesson.draws):
        owners = {"target": turn.tutor, "output": index, "rule": (index, place)}
        yield draw.kind, draw.width, owners[draw.purpose]
