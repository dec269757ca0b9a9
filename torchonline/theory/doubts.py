"""What can make a solution wrong although its checks agree with it."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..dynamics.model import Model
from ..dynamics.state import State
from .averages.base import Averages
from .pupil import Pupil
from .twins import Twins
from .updates import Updates
from .velocity import LEAST_Q, Rows

_MOMENT = 0.05  # by which units that really part have begun to


class Doubt(NamedTuple):
    """Why a solution cannot be trusted after the time `t`."""

    t: float
    cause: str


def of_twins(
    twins: Twins,
    rows: Rows,
    pupils: Sequence[Pupil],
    pushes: Averages,
    times: np.ndarray,
    states: State,
) -> Iterator[Doubt]:
    """Under a rule with jumps, rounding parts parallel units at once, and in every check alike."""
    for parting in twins.partings:
        jumps = {pupil.index for pupil in pupils if pupil.sampler.jumps_with_field}
        first, last = np.searchsorted(times, parting.t + np.array([0, _MOMENT]), "right")
        at = min(max(first, last - 1), len(times) - 1)
        if not jumps or not np.isfinite(Q := rows.whole(states[at]).Q).all():
            continue
        parallel = rows.seen(twins.still_parallel(parting, states[at], Q))
        for pair in twins.left_together(parting, Q, pushes(times[at], parallel).noise):
            if not jumps.isdisjoint(pair):
                labels = " and ".join(dict.fromkeys(rows.model.learners[i].label for i in pair))
                yield Doubt(
                    parting.t,
                    f"at t = {parting.t:.6g}, units of {labels} are parallel and learn alike, but "
                    "nothing proves that they go on to, and rounding would part them; write "
                    "their rules in the same way, or start them apart",
                )
                return


def of_held_rows(
    model: Model, edges: Sequence[float], times: np.ndarray, states: State
) -> Iterator[Doubt]:
    """The rule is shown a held unit at another length than its own. `edges` are as for `Twins`."""
    assert states.exponents is not None
    is_held = states.exponents[:, model.student_rows] < 0
    updates, proved = Updates(model, states.scalars[0]), set[tuple[float, bytes]]()
    for at in np.flatnonzero(is_held[1:].any(1)) + 1:
        first = np.searchsorted(edges, times[at - 1], "right") - 1
        for begin, end in pairwise(edges[first : np.searchsorted(edges, times[at]) + 1]):
            if (claim := (begin, is_held[at].tobytes())) in proved:
                continue
            if not updates.are_free_of_scale(np.flatnonzero(is_held[at]), (begin + end) / 2):
                yield Doubt(
                    times[at - 1],
                    f"by t = {times[at]:.6g} a unit's Q is below {LEAST_Q:g}, where it can be "
                    "followed only if its f is proportional to it; try a shorter time",
                )
                return
            proved.add(claim)
