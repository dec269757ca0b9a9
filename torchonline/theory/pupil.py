"""One lesson from its learner's side, where a tutor looks like any fixed teacher."""

from collections.abc import Iterator

import numpy as np

from ..dynamics.learner import Turn
from ..dynamics.model import Model
from ..dynamics.state import State, gram, squares
from .averages.base import Averages, Moments, Setting
from .averages.probing import Visits
from .averages.sampler import Sampler
from .budget import Budget, NoTheory
from .distance import over, square_root

_COST_OF_MOMENTS = 3e4
# A zero tutor has no direction, and its labels are unrelated to the input. So are those of a tiny
# one in a direction of its own.
_TINY = 1e-130


class Pupil:
    """`fixed` has the coordinates of the task's teachers."""

    def __init__(
        self,
        model: Model,
        index: int,
        turn: Turn,
        fixed: np.ndarray,
        start: State,
        budget: Budget,
    ) -> None:
        self.index, self.turn, self.lesson = index, turn, turn.lesson
        turns = model.learners[index].turns
        self.share = turns.count(turn) / len(turns)
        self.rows, self.scalars = model.rows_of(index), model.scalars_of(index)
        self.setting = Setting(turn.lesson, budget, self.own(start))
        if turn.tutor is None:
            self.setting.aim(fixed, self.own(start))
        else:
            self._tutor = model.rows_of(turn.tutor), model.scalars_of(turn.tutor)
            self._truth = fixed[model.task.truth_rows]
            tutor = model.learners[turn.tutor]
            is_silent = tutor.student.sign_outputs and not tutor.student.noise_var
            if model.batch_size > 1 and is_silent and not start.Q[self._tutor[0]].all():
                raise NoTheory(
                    f"the tutor {tutor.label} starts at zero, so that all labels of the first "
                    "batch are +1; start it from weights that are not zero"
                )
        self.start = self.facing(start)
        self.sampler = Sampler(self.setting)

    def own(self, state: State) -> State:
        return state.part(self.rows, self.scalars)

    def facing(self, state: State) -> State:
        """The learner's state, with the setting aimed at it. A tutor adds its own directions."""
        own = self.own(state)
        if self.turn.tutor is None:
            return own
        tutor = state.part(*self._tutor)
        factor, self._to_directions = square_root(tutor.scatter, np.sqrt(tutor.spread))
        along = gram(state.scatter[self.rows, self._tutor[0]], self._to_directions)
        # A trial step may have made the overlap larger than the lengths allow.
        along *= np.sqrt(np.fmin(over(own.spread, squares(along)), 1))[:, None]
        rest = own.scatter - gram(along, along)
        is_left = rest.diagonal() > 1e-14 * own.spread
        own = State(
            np.hstack([own.coordinates, along]), rest * np.outer(is_left, is_left), own.scalars
        )

        shown = np.hstack([tutor.coordinates, factor + _TINY * np.eye(len(factor))])
        truth = np.hstack([self._truth, np.zeros((len(self._truth), len(factor)))])
        self.setting.aim(
            np.vstack([truth, shown]), own, tutor.scalars if tutor.scalars.size else None
        )
        return own

    def moments(self, averages: Averages, t: float, state: State) -> Moments:
        """In the coordinates of `state`, with a column of `response` for each of its rows."""
        budget, own = self.setting.budget, self.facing(state)
        budget.t = t
        budget.spend(_COST_OF_MOMENTS + self.setting.shown.size)
        moments, (rows, known) = averages(t, own), state.coordinates.shape
        if rows == self.lesson.rows and self.turn.tutor is None:
            return moments
        response = np.zeros((self.lesson.rows, rows))
        response[:, self.rows] = moments.response
        if self.turn.tutor is not None:
            pull = moments.drift[:, known:] - moments.response @ own.coordinates[:, known:]
            response[:, self._tutor[0]] += pull @ self._to_directions
        return moments._replace(drift=moments.drift[:, :known], response=response)

    def in_groups(self, visits: Visits) -> Iterator[Visits]:
        """The visits as the learner sees them, as many at a time as one setting serves."""
        for group in [[visit] for visit in visits] if self.setting.moves else [visits]:
            yield [(t, self.facing(state)) for t, state in group]


def pupils_of(model: Model, fixed: np.ndarray, start: State, budget: Budget) -> list[Pupil]:
    return [
        Pupil(model, index, turn, fixed, start, budget)
        for index, learner in enumerate(model.learners)
        for turn in dict.fromkeys(learner.turns)
    ]
