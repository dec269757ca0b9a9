"""The variables of rows that are too short for float64, and so are held with an exponent."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .groups import by_learner, without_learners
from .model import Model
from .observables import Values
from .state import State, scaled

_OF_DIRECTIONS = ("R_J", "R_BJ", "cosine_between")
_OF_LENGTHS = ("Q", "R", "R_matrix", "Q_matrix")


def with_exponent(model: Model, state: State, exponent: float) -> np.ndarray:
    """`[..., learners]`: whether one of a learner's units has this exponent."""
    assert state.exponents is not None
    rows = map(model.rows_of, range(len(model.learners)))
    return np.stack([(state.exponents[..., own] == exponent).any(-1) for own in rows], -1)


def as_answering(model: Model, state: State) -> State:
    """The state without exponents in which each learner gives the answers that it really gives."""
    if state.exponents is None or not state.exponents.any():
        return state
    keeps = np.array([x.needs_direction for x in model.learners] + [True])[model.row_owners]
    return scaled(state, np.exp(np.where(keeps & (state.exponents != -np.inf), 0, state.exponents)))


def at_any_scale(model: Model, state: State, measure: Callable[[Model, State], Values]) -> Values:
    """The variables of a state with exponents, from a function that can `measure` one without.

    Lengths may underflow to 0, so directions are taken from the rows as they are held.
    """
    if (exponents := state.exponents) is None or not exponents.any():
        return measure(model, state)
    held, scales = measure(model, state), np.exp(exponents)
    real = measure(model, scaled(state, scales))
    values = measure(model, as_answering(model, state))
    values |= {name: real[name] for name in _OF_LENGTHS if name in real}
    if model.observables:
        shorter = np.where(exponents == 0, 1, np.geomspace(1e-3, 1e-9, exponents.shape[-1]))
        others = measure(model, scaled(state, shorter))
        underflows = ((scales**2 * state.Q < 1e-290) & (exponents != 0)).any(-1)
        has_no_direction = np.isneginf(exponents).any(-1)
        for name in model.observables:
            values[name] = np.where(
                underflows,
                _past_underflow(real[name], held[name], others[name], has_no_direction),
                real[name],
            )
    own = [model.rows_of(index) for index in range(len(model.learners))]
    lengths = scales * np.sqrt(state.Q)  # float64 holds them long after their squares
    each = [{"l": lengths[..., rows].mean(-1)} for rows in own]
    values |= by_learner(model, each, exponents.ndim - 1)
    if "eps_mean" in values and model.learners[model.voters[0]].needs_direction:
        rows, relative = np.array([np.r_[own[i]] for i in model.voters]), np.zeros_like(scales)
        relative[..., rows] = exponents[..., rows] - exponents[..., rows].max(-2, keepdims=True)
        values["eps_mean"] = measure(model, scaled(state, np.exp(relative)))["eps_mean"]
    directions = {name: held[name] for name in _OF_DIRECTIONS if name in held}
    return values | without_learners(model, directions, with_exponent(model, state, -np.inf))


def _past_underflow(
    real: np.ndarray, held: np.ndarray, shorter: np.ndarray, has_no_direction: Any
) -> np.ndarray:
    """An observable whose Q underflows. One that no length changes is that of the held rows."""
    is_of_directions, is_finite = np.isclose(held, shorter, 1e-9, 0), np.isfinite(real)
    is_known = np.where(is_finite, np.isclose(held, real, 1e-9, 0), ~has_no_direction)
    return np.where(
        is_of_directions, np.where(is_known, held, np.nan), np.where(is_finite, real, np.nan)
    )
