"""Some learners of a model on their own, such as those that go on after others have diverged."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ..dynamics.model import Model
from ..dynamics.padding import taken
from ..dynamics.state import State
from ..dynamics.variables import is_per_learner
from .trajectory import TheoryState, Trajectory


def diverged_at_start(model: Model, start: TheoryState) -> np.ndarray:
    """Which learners have diverged before this start, or learn from one that has."""
    spreads = start.scatter.diagonal(0, -2, -1).reshape(-1, model.rows).sum(0)
    is_lost = ~(start.mean.isfinite().all(1).cpu().numpy() & np.isfinite(spreads))
    owners = {*model.row_owners[is_lost], *model.scalar_owners[~np.isfinite(start.scalars)]}
    return model.depends_on @ [index in owners for index in range(len(model.learners))]


class Subgroup:
    """The learners that `are_kept`, as a `model` of their own. Their tutors must be kept too."""

    def __init__(self, whole: Model, are_kept: np.ndarray) -> None:
        kept = np.flatnonzero(are_kept).tolist()
        numbers = {None: None} | {old: new for new, old in enumerate(kept)}
        learners = tuple(
            replace(x, turns=tuple(y._replace(tutor=numbers[y.tutor]) for y in x.turns))
            for x in (whole.learners[index] for index in kept)
        )
        voters = tuple(map(kept.index, whole.voters)) if are_kept[list(whole.voters)].all() else ()
        self.model = replace(whole, learners=learners, voters=voters, observables={})
        self._learners = np.where(are_kept, are_kept.cumsum() - 1, -1)
        stays = np.r_[are_kept, True]  # the last is a drifting teacher
        self._rows, self._scalars = stays[whole.row_owners], stays[whole.scalar_owners]
        sizes = [math.prod(x.memory_shape or [0]) for x in whole.learners]
        self._memory = np.repeat(are_kept, sizes)

    def part_of(self, start: TheoryState) -> TheoryState:
        """The kept learners' part of the whole model's start."""
        return start.taken(np.flatnonzero(self._rows), np.flatnonzero(self._scalars))

    def among_all(self, found: Trajectory) -> Trajectory:
        """The kept learners' trajectory as one of the whole model, with NaN for the others."""
        rows, scalars = (np.where(x, x.cumsum() - 1, -1) for x in (self._rows, self._scalars))
        own = found.states
        memory = np.full((len(own.Q), len(self._memory)), np.nan)
        if own.memory is not None:
            memory[:, self._memory] = own.memory.reshape(len(memory), -1)
        states = State(
            taken(own.coordinates, rows, -2),
            taken(taken(own.scatter, rows, -2), rows),
            taken(own.scalars, scalars),
            memory if memory.size else None,
            None if own.exponents is None else taken(own.exponents, rows, fill=0.0),
        )
        chance = None if found.chance is None else taken(found.chance, rows, fill=0.0)
        errors = {
            name: taken(x, self._learners, 1) if is_per_learner(name, self.model.errors) else x
            for name, x in found.point_errors.items()
        }
        end = found.end.taken(rows, scalars)
        return replace(found, states=states, end=end, chance=chance, point_errors=errors)


def spliced(first: Trajectory, rest: Trajectory, count: int) -> Trajectory:
    """The `first` trajectory for `count` times, and then the `rest`, which may end sooner."""

    def joined(early: np.ndarray | None, late: np.ndarray | None) -> Any:
        return (
            late if early is None or late is None else np.concatenate([early[:count], late[count:]])
        )

    parts = map(joined, vars(first.states).values(), vars(rest.states).values())
    return replace(
        first,
        states=State(*parts),
        end=rest.end,
        error=max(first.error, rest.error),
        note=rest.note,
        chance=joined(first.chance, rest.chance),
        point_errors={
            k: joined(x, rest.point_errors.get(k, x)) for k, x in first.point_errors.items()
        },
    )
