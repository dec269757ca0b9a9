"""Derivatives of the equations, by finite differences."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from ..dynamics.state import State
from .budget import NoTheory
from .equations import Equations

# A stencil pairs the multiples of a step at which a function is taken with their weights.
Stencil = tuple[tuple[float, float], ...]
FORWARD: Stencil = ((1, 1), (0, -1))
CENTRAL: Stencil = ((1, 0.5), (-1, -0.5))
# The slope at 0 of a s + b s^1.5 + c s². Sign and ReLU units have such terms at a scatter of 0.
_AHEAD = np.array([1.0, 4.0, 16.0])
_WEIGHTS = np.linalg.inv(_AHEAD[:, None] ** np.array([1, 1.5, 2]))[0]
_ONE_SIDED: Stencil = (*zip(_AHEAD, _WEIGHTS, strict=True), (0, -_WEIGHTS.sum()))

LEAST_SCATTER = 1e-14  # over Q; a smaller one is rounding
_MOST_ENTRIES = 1500


def differences(
    function: Callable[[np.ndarray], np.ndarray],
    y: np.ndarray,
    steps: np.ndarray,
    stencil: Stencil,
    here: np.ndarray | None = None,
) -> np.ndarray:
    """The function's change along each row of `steps`, to the first order: `[steps, ...]`.

    `here` is `function(y)`, if that is already known.
    """
    if here is None:
        here = function(y) if any(x == 0 for x, _ in stencil) else np.zeros(())
    each = (sum(w * (function(y + x * step) - here) for x, w in stencil if x) for step in steps)
    return np.array([*each])


def refuse_large_jacobian(equations: Equations) -> None:
    if (size := equations.coordinates.size) > _MOST_ENTRIES:
        counted = "" if equations.model.inputs.spectrum is None else " over the spectrum's modes"
        raise NoTheory(
            f"there are {size:,} overlaps{counted}, and an analysis can take {_MOST_ENTRIES:,}"
        )


def jacobian(equations: Equations, t: float, state: State, stretch: float = 1.0) -> np.ndarray:
    """The Jacobian of `rhs`, for equations that were taken `near` the state.

    Its steps are `stretch` times the best ones, so two stretches give an estimate of its error.
    """
    coordinates, rhs = equations.coordinates, partial(equations.rhs, t)
    y, seen, rows = coordinates.pack(state), coordinates.seen(state), coordinates.packed_rows
    size, widths = coordinates.row_sizes(seen), np.sqrt(seen.spread)
    least = np.where(coordinates.is_angle, LEAST_SCATTER, 1e-7) ** 0.5 * size
    gaps, is_wide = coordinates.gaps(seen), widths > least
    widths, gaps = np.where(is_wide, widths, size), np.where(gaps > least, gaps, size)
    scales = coordinates.entry_sizes(gaps, widths, state)
    rounding = 1e-16 * (size / gaps).max() ** (1 if coordinates.is_angle.all() else 2)
    roughness, cosines = equations.roughness + rounding, seen.scatter / np.outer(widths, widths)
    if is_wide[rows].all() and np.linalg.eigvalsh(cosines[rows, rows]).min() > 0.02:
        steps = min(roughness ** (1 / 3), 3e-3) * stretch * scales
        return differences(rhs, y, np.diag(steps), CENTRAL).T / steps

    # A singular scatter can only grow, so S_ij goes up together with S_ii and S_jj.
    units, identity = coordinates.unpack_change(np.eye(len(y))), np.eye(coordinates.rows)
    diagonal = identity * (units.scatter * (1 - identity)).sum(-1, keepdims=True)
    steps = coordinates.pack(replace(units, scatter=units.scatter + diagonal))
    steps *= min(roughness**0.4, 1e-3) * stretch * scales
    return np.linalg.solve(steps / scales, differences(rhs, y, steps, _ONE_SIDED)).T / scales
