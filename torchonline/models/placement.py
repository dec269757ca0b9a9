"""Rows with given overlaps: their part in the teacher's span, and a factor for the rest."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._support import arguments

# In cosines. Overlaps that were summed in float32 are off by several of its roundings.
_TOLERANCE = 5e-6
_DEPENDENT = 1e-6  # a smaller singular value of the teacher's directions is rounding
_RIDGES = (0.0, *np.geomspace(1e-16, 1e-5, 34))


def _is_number(value: Any) -> bool:
    return not isinstance(value, list | tuple | range) and not getattr(value, "ndim", 0)


def cosines_of_units(R_J: Any, units: int) -> np.ndarray:
    if _is_number(R_J):
        return np.full(units, arguments.number("R_J", R_J, -1, 1))
    cosines = _shaped("R_J", R_J, "a number, or one for each unit", (units,))
    for unit, cosine in enumerate(cosines):
        arguments.number(f"R_J[{unit}]", cosine, -1, 1)
    return cosines


def squares_of_units(Q: Any, units: int) -> tuple[np.ndarray, np.ndarray | None]:
    """Each unit's squared length, and the whole matrix if that was given."""
    if _is_number(Q):
        return np.full(units, arguments.number("Q", Q, 0)), None
    given = _shaped("Q", Q, "a number, one for each unit, or a matrix", (units,), (units, units))
    squares = given if given.ndim == 1 else given.diagonal()
    for unit, square in enumerate(squares):
        arguments.number(f"Q{[unit] * given.ndim}", square, 0)
    if given.ndim == 1:
        return squares, None
    lengths = np.sqrt(squares)
    for i, k in np.argwhere(abs(given - given.T) > _TOLERANCE * np.outer(lengths, lengths)):
        raise ValueError(
            f"Q must be symmetric, but Q[{i}, {k}] = {given[i, k]:g} and "
            f"Q[{k}, {i}] = {given[k, i]:g}."
        )
    return squares, given


def overlap_matrix(R: Any, units: int, teacher_units: int) -> np.ndarray:
    if _is_number(R) and units == teacher_units == 1:
        return np.full((1, 1), arguments.number("R", R))
    return _shaped("R", R, "the matrix [units, teacher units]", (units, teacher_units))


def _shaped(name: str, value: Any, words: str, *shapes: tuple[int, ...]) -> np.ndarray:
    array = arguments.array(name, value)
    if array.shape not in shapes:
        allowed = " or ".join(str(list(shape)) for shape in shapes)
        raise ValueError(
            f"{name} must be {words}, here of the shape {allowed}; got {list(array.shape)}."
        )
    return array


def rows_and_rest(
    teacher: Tensor, R: np.ndarray, squares: np.ndarray, Q: np.ndarray | None
) -> tuple[Tensor, Tensor]:
    """The unit-length rows' part in the span of `teacher`, and a factor F of Q − R T⁻¹ Rᵀ.

    F has a column for each new direction that is needed. Without a matrix Q, the units' rests are
    orthogonal to one another.
    """
    _refuse_overlaps_of_zero_rows(R if Q is None else np.hstack([R, Q]), squares)
    rows = teacher.detach().cpu().double().numpy()
    lengths, norms = _nonzero(np.sqrt(squares)), _nonzero(np.linalg.norm(rows, axis=1))
    cosines = R / lengths[:, None] / norms
    own = np.diag(1.0 * (squares > 0)) if Q is None else (Q + Q.T) / 2 / lengths[:, None] / lengths
    mixes, values, directions = (
        part.numpy() for part in torch.linalg.svd(torch.from_numpy(rows / norms[:, None]), False)
    )
    kept = values > _DEPENDENT
    mixes, values, directions = mixes[:, kept], values[kept], directions[kept]

    # Where the teacher's rows are nearly dependent, T⁻¹ magnifies the rounding of R. A ridge gives
    # up the last digits of R instead, so the least one that leaves a valid rest is taken.
    cause = (
        "the teacher's rows are linearly dependent or zero, and the columns of R must depend on "
        "one another in the same way"
    )
    for ridge in _RIDGES:
        inside = cosines @ mixes * (values / (values**2 + ridge))
        if abs(inside * values @ mixes.T - cosines).max() > _TOLERANCE:
            break
        rest = own - inside @ inside.T
        variances, axes = np.linalg.eigh(np.diag(rest.diagonal()) if Q is None else rest)
        if abs(axes * np.minimum(variances, 0) @ axes.T).max() <= _TOLERANCE:
            needed = variances > _rounding(teacher, R, squares if Q is None else Q)
            factor = axes[:, needed] * np.sqrt(variances[needed])
            # The symmetric root does not depend on the eigenvectors that LAPACK happens to choose.
            factor = factor @ axes.T if needed.all() else factor
            return torch.from_numpy(inside @ directions), torch.from_numpy(factor)
        if not ridge:
            cause = _too_short(rest, squares, lengths)
    raise ValueError(f"No weights have these overlaps: {cause}.")


def _refuse_overlaps_of_zero_rows(overlaps: np.ndarray, squares: np.ndarray) -> None:
    """Refuse any overlap of a zero row. It has no cosines, so the tolerance does not apply."""
    for unit in np.flatnonzero((squares == 0) & overlaps.any(1)):
        raise ValueError(
            f"No weights have these overlaps: unit {unit} has Q = 0, so all of its overlaps must "
            "be 0."
        )


def _nonzero(lengths: np.ndarray) -> np.ndarray:
    return np.where(lengths == 0, 1, lengths)


def _rounding(teacher: Tensor, R: np.ndarray, Q: np.ndarray) -> float:
    """The variance below which a rest is noise, whose root would turn a student by 10⁻⁴."""
    if arguments.fits_float32(R) and arguments.fits_float32(Q):
        return 8 * torch.finfo(torch.float32).eps
    return max(torch.finfo(teacher.dtype).eps, 1e-14 * len(Q))


def _too_short(rest: np.ndarray, squares: np.ndarray, lengths: np.ndarray) -> str:
    unit = int(rest.diagonal().argmin())
    if rest[unit, unit] < -_TOLERANCE:
        least = squares[unit] - rest[unit, unit] * lengths[unit] ** 2
        return (
            f"for its overlaps with the teacher, unit {unit} needs a Q of at least {least:.7g}, "
            f"and has {squares[unit]:.7g}. A teacher's rows have the length 1 and are orthogonal "
            "only with orthonormal=True"
        )
    least = np.linalg.eigvalsh(rest * np.outer(lengths, lengths))[0]
    return (
        "Q − R T⁻¹ Rᵀ, with T the teacher's Gram matrix, must be positive semidefinite, but has "
        f"the eigenvalue {least:.3g}. Raise the diagonal of Q, or change its other entries"
    )
