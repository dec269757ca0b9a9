"""When a learner has diverged: one definition for simulation and theory."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .process import Process
from .state import State, squares

_FACTOR = 1e4


class DivergenceWarning(RuntimeWarning):
    """A student's length passed 10⁴ (1 + t) times its starting scale, or stopped being a number."""


def largest_squares(process: Process, state: State) -> np.ndarray:
    """`[..., learners]`: the largest of each learner's Q and the squares of its readout."""
    Q, readouts = state.Q, np.square(state.scalars)
    each = [
        np.maximum(
            Q[..., process.rows_of(index)].max(-1),
            readouts[..., process.scalars_of(index)].max(-1, initial=0),
        )
        for index in range(len(process.learners))
    ]
    return np.stack(each, -1)


def divergence_test(process: Process, starts: np.ndarray) -> Callable[[Any, State], np.ndarray]:
    """A function that tells which learners have diverged at time t, as `[..., learners]`.

    `starts` has the learners' `largest_squares` at the start. The bound allows l ∝ t. A pupil
    diverges with its tutor.
    """
    problem, depends_on = process.problem, process.depends_on
    scale = max(1.0, float(squares(problem.teacher_coordinates).max()))
    if (spectrum := problem.inputs.spectrum) is not None:  # an update counts with its square
        scale = max(scale, float(spectrum.variances.max()) ** 2)
    if (mixture := problem.inputs.mixture) is not None:
        scale = max(scale, float(mixture.variances.max()), float(mixture.labels.square().max()))
    scales = np.fmax.reduce(np.where(depends_on, starts, scale), -1, initial=scale)

    def test(t: Any, state: State) -> np.ndarray:
        bounds = scales * (_FACTOR * (1 + np.asarray(t)[..., None])) ** 2
        return ~(largest_squares(process, state) <= bounds) @ depends_on.T

    return test


def diverged_since(process: Process, start: State) -> Callable[[Any, State], np.ndarray]:
    """The `divergence_test` for a run from the one state `start`."""
    return divergence_test(process, largest_squares(process, start))
