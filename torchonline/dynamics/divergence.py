"""When a learner has diverged: one definition for simulation and theory."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .model import Model
from .state import State, squares

_FACTOR = 1e4


class DivergenceWarning(RuntimeWarning):
    """A student's length passed 10⁴ (1 + t) times its starting scale, or stopped being a number."""


def largest_squares(model: Model, state: State) -> np.ndarray:
    """`[..., learners]`: the largest of each learner's Q and the squares of its readout.

    Slow variables may have any size, but make it NaN if they are not finite.
    """
    Q, readouts = state.Q, np.square(state.scalars)
    each = [
        np.maximum(
            Q[..., model.rows_of(index)].max(-1),
            readouts[..., model.readout_of(index)].max(-1, initial=0),
        )
        + 0 * state.scalars[..., model.state_of(index)].sum(-1)
        for index in range(len(model.learners))
    ]
    return np.stack(each, -1)


def divergence_test(model: Model, starts: np.ndarray) -> Callable[[Any, State], np.ndarray]:
    """A function that tells which learners have diverged at time t, as `[..., learners]`.

    `starts` has the learners' `largest_squares` at the start. The bound allows l ∝ t. A pupil
    diverges with its tutor.
    """
    task, depends_on = model.task, model.depends_on
    scale = max(
        task.inputs.largest_normal_Q, float(squares(task.teacher_coordinates).max(initial=0))
    )
    scales = np.fmax.reduce(np.where(depends_on, starts, scale), -1, initial=scale)
    lowest_bound = scales.min() * _FACTOR**2

    def test(t: Any, state: State) -> np.ndarray:
        if (Q := state.Q).sum() + np.square(state.scalars).sum() < lowest_bound:
            return np.zeros((*Q.shape[:-1], len(scales)), bool)
        bounds = scales * (_FACTOR * (1 + np.asarray(t)[..., None])) ** 2
        return ~(largest_squares(model, state) <= bounds) @ depends_on.T

    return test


def diverged_since(model: Model, start: State) -> Callable[[Any, State], np.ndarray]:
    """The `divergence_test` for a run from the one state `start`."""
    return divergence_test(model, largest_squares(model, start))
