"""Finds the best way of averaging for an analysis, and checks that it sees the whole rule."""

import itertools
from collections.abc import Callable
from typing import TypeVar

from ..._support.gaussian.adaptive import Unresolved
from ..averages.base import Averages
from ..averages.many_units import ProductAverages, SobolAverages
from ..averages.probing import Visits, refuse_narrow_bumps, unseen_shares
from ..averages.ways import Way, ways_for
from ..budget import NoTheory
from .system import System

Answer = TypeVar("Answer")
_MOST_UNSEEN = 0.01


class Chooser:
    """Calling it does a job with the first way that suits. One that fails is not tried again."""

    def __init__(
        self, system: System, method: str = "auto", skipped: int = 0, is_fine: bool = False
    ) -> None:
        self._ways = list(itertools.islice(ways_for(system.pupil, method, is_fine), skipped, None))

    def __call__(self, job: Callable[[Way], Answer]) -> Answer:
        return first_that_suits(self._ways, job)


def first_that_suits(ways: list[Way], job: Callable[[Way], Answer]) -> Answer:
    """The job's answer. Ways that do not suit it are taken off the list."""
    while True:
        try:
            return job(ways[0])
        except Unresolved as error:
            if len(ways) == 1:
                raise NoTheory(f"the rule cannot be averaged, since {error}") from None
            del ways[0]


def refuse_unseen(system: System, averages: Averages, visits: Visits, duration: float) -> None:
    own = [(t, system.pupil.own(state)) for t, state in visits]
    if isinstance(averages, ProductAverages):
        refuse_narrow_bumps(averages, own, averages.tolerance)
    if not isinstance(averages, SobolAverages):
        return
    if unseen_shares(averages, own, duration).max() > _MOST_UNSEEN:
        raise NoTheory(
            "the update comes from examples that are too rare for the sample points, as with a "
            "narrow window or very few mistakes"
        )
