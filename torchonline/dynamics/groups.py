"""The values of several learners: joined along one axis, and NaN for those that have diverged."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .model import Model
from .padding import stack_padded, with_axes
from .state import State
from .variables import Values, is_of_voters, is_per_learner


def by_learner(model: Model, each: Sequence[Values], leading: int) -> Values:
    """The learners' values, joined along an axis after the `leading` ones and padded with NaN."""
    if not model.names:
        return each[0]
    return {name: np.moveaxis(x, 0, leading) for name, x in stack_padded(each).items()}


def with_learners_at(model: Model, state: State, chosen: np.ndarray, value: float) -> State:
    """The state with `value` for all numbers of the `chosen` learners, `[..., learners]`."""
    chosen = np.concatenate([chosen, np.zeros_like(chosen[..., :1])], -1)
    rows, scalars = chosen[..., model.row_owners], chosen[..., model.scalar_owners]
    return State(
        np.where(rows[..., None], value, state.coordinates),
        np.where(rows[..., None] | rows[..., None, :], value, state.scatter),
        np.where(scalars, value, state.scalars),
        state.memory,
        None if state.exponents is None else np.where(rows, 0.0, state.exponents),
    )


def without_learners(model: Model, values: Values, chosen: np.ndarray) -> Values:
    """Blanks each variable that includes one of the `chosen` learners, `[..., learners]`."""

    def mask(name: str) -> Any:
        if not model.names:
            return chosen[..., 0]
        if name == "cosine_between":
            return chosen[..., None] | chosen[..., None, :]
        if is_of_voters(name, model.errors):
            return chosen[..., list(model.voters)].any(-1)
        return chosen if is_per_learner(name, model.errors) else chosen.all(-1)

    return {k: np.where(with_axes(mask(k), v.ndim), np.nan, v) for k, v in values.items()}
