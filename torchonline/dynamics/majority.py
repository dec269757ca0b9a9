"""The error of a majority of classifiers, from their overlaps.

Every formula here takes the correlations of the fields, `[count, 1 + V, 1 + V]`, with the
teacher's first. BLAS and LAPACK see one matrix at a time, so no value depends on its batch.
"""

import itertools
from collections.abc import Sequence
from functools import cache

import numpy as np
import scipy  # which loads scipy.special only when that is used
import torch

from .._support.gaussian.adaptive import Unresolved
from .._support.gaussian.responses import steps_of, unknown
from .network import Network

MOST_EXACT = 4  # voters
_NUMBERS_AT_ONCE = 2**15
# A cosine that is rounded to 10⁻¹⁶ leaves its angle open by 10⁻⁸.
_LEAST_VARIANCE, _ROUNDING_ERROR = 1e-16, 1e-7
_STEP, _NODES = 0.5, 38
_SCRAMBLES, _POINTS = 16, 256
_STANDARD_ERRORS = 5
_MOST_JUMPS = 512  # of all the networks together


def majority_error(
    students: np.ndarray, teacher: np.ndarray, overlaps: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The chance that the majority of V signs is not the teacher's sign. A tie is a coin toss.

    Args:
        students: the voters' Gram matrix, `[..., V, V]`.
        teacher: the squared length of the teacher's row, `[...]`.
        overlaps: the voters' overlaps with that row, `[..., V]`.

    Returns the chances and their absolute errors, both `[...]`: a bound for up to `MOST_EXACT`
    voters, and five standard errors for more. Overlaps that are not finite give NaN.
    """
    voters = overlaps.shape[-1]
    shape = np.broadcast_shapes(students.shape[:-2], np.shape(teacher), overlaps.shape[:-1])
    batch = shape or (1,)
    students = np.broadcast_to(students, (*batch, voters, voters))
    teacher, overlaps = np.broadcast_to(teacher, batch), np.broadcast_to(overlaps, (*batch, voters))
    chances, errors = np.full((2, teacher.size), np.nan)
    block = max(1, _NUMBERS_AT_ONCE // (1 + voters) ** 2)
    for first in range(0, chances.size, block):
        places = np.arange(first, min(first + block, chances.size))
        index = np.unravel_index(places, batch)
        gram = np.empty((len(places), 1 + voters, 1 + voters))
        gram[:, 0, 0], gram[:, 1:, 1:] = teacher[index], students[index]
        gram[:, 0, 1:] = gram[:, 1:, 0] = overlaps[index]
        is_finite = np.isfinite(gram).all((1, 2))
        if is_finite.any():
            places = places[is_finite]
            chances[places], errors[places] = _error_of_any_number(_correlations(gram[is_finite]))
    return chances.reshape(shape), (errors + _ROUNDING_ERROR).reshape(shape)


def _correlations(gram: np.ndarray) -> np.ndarray:
    """The fields' correlations, from their Gram matrices.

    Zero rows all answer +1. Since x and −x are equally likely, they act as one independent field.
    """
    lengths = np.sqrt(np.maximum(gram.diagonal(0, 1, 2), 0))
    is_zero = lengths == 0
    lengths[is_zero] = np.inf
    with np.errstate(over="ignore"):
        cosines = np.clip(gram / lengths[:, :, None] / lengths[:, None, :], -1, 1)
    is_same = (is_zero[:, :, None] & is_zero[:, None, :]) | np.eye(gram.shape[1], dtype=bool)
    return np.where(is_same, 1, cosines)


def _error_of_any_number(cosines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    voters = cosines.shape[1] - 1
    alone, error = np.arccos(cosines[:, 0, 1:].copy()).mean(-1) / np.pi, np.zeros(len(cosines))
    if voters <= 2:
        return alone, error
    if voters <= MOST_EXACT:  # to toss a coin at a tie is to leave out one voter at random
        triples = [[0, *three] for three in itertools.combinations(range(1, 1 + voters), 3)]
        parts = [_error_of_three(cosines[:, rows][:, :, rows]) for rows in triples]
        chances = sum(parts[1:], parts[0]) / len(parts)
    else:
        chances, error = np.array([_error_of_many(matrix) for matrix in cosines]).T
    # A wrong majority needs half of the voters wrong, so perfect voters give exactly 0.
    return np.clip(chances, np.maximum(2 * alone - 1, 0), np.minimum(2 * alone, 1)), error


def _root(cosines: np.ndarray) -> np.ndarray:
    """The symmetric square root: a vector for each field, of which no two are quite parallel."""
    variances, axes = np.linalg.eigh(cosines)
    return (axes * np.sqrt(np.maximum(variances, _LEAST_VARIANCE))[..., None, :]) @ axes.mT


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a * b).sum(-1, keepdims=True)


def _error_of_three(cosines: np.ndarray) -> np.ndarray:
    """The error of three voters, by Plackett's identity. The teacher's cosines grow as s ρᵢ:

        ε = 1/2 − (1/π²) Σᵢ ∫₀¹ ds ρᵢ θᵢ(s) / √(1 − s² ρᵢ²).

    θᵢ/π is the chance that the other two voters differ, given that the fields of voter i and of
    the teacher are 0. With s = tanh u the integrand is even and analytic for |Im u| < π/2, however
    parallel the rows are, so the midpoint rule errs by about exp(−π²/step).
    """
    u = _STEP * (np.arange(_NODES) + 0.5)
    s2, rest = np.tanh(u) ** 2, np.cosh(u) ** -2.0  # s² and 1 − s², which is also ds/du
    rows, total = _root(cosines), np.zeros(len(cosines))
    for order in ([1, 2, 3, 0], [2, 3, 1, 0], [3, 1, 2, 0]):
        # Axis 0 is along voter i, and the other two voters reach into axes 1 and 2.
        triangle = np.asarray(np.linalg.qr(rows[:, order].mT, mode="r"))
        triangle = triangle * np.sign(triangle[:, :1, :1])
        teacher = triangle[:, :, 3] / np.sqrt(_dot(triangle[:, :, 3], triangle[:, :, 3]))
        rho, x, y, outside = teacher.T[:, :, None]
        a, b, c = triangle[:, 1, 1, None], triangle[:, 1, 2, None], triangle[:, 2, 2, None]
        unseen = rest + s2 * outside**2  # the teacher's variance, given all voters
        given_one = unseen + s2 * (x * x + y * y)  # and given voter i: 1 − s² ρᵢ²
        covariance = a * (b * unseen + s2 * (y * (b * y - c * x)))
        angle = np.arctan2(abs(a * c) * np.sqrt(unseen * given_one), covariance)
        total += (rho * angle * rest / np.sqrt(given_one)).sum(-1)
    return 0.5 - total * _STEP / np.pi**2


def _error_of_many(cosines: np.ndarray) -> tuple[float, float]:
    """The error of five or more voters, and its uncertainty.

    It is exact along one direction of the input, and a mean over fixed Sobol points across it.
    The same points are applied to voters that are all alike, whose answer is known, and their
    error there is taken off. So voters that are alike are exact, and those nearly so gain much.
    """
    voters = len(cosines) - 1
    rho = cosines[0, 1:].mean()
    mutual = np.clip((cosines[1:, 1:].sum() - voters) / (voters**2 - voters), rho**2, 1)
    alike = np.full_like(cosines, mutual)
    alike[0] = alike[:, 0] = rho
    np.fill_diagonal(alike, 1)

    points, ranked = _sobol_points(voters)
    sampled = _along_diagonal(_root(cosines), points)
    # Among voters that are alike, the middle ones decide.
    control = _along_diagonal(_root(alike)[[0, (voters + 1) // 2, voters // 2 + 1]], ranked)
    centred, tiny = control - control.mean(), _LEAST_VARIANCE**2
    share = ((centred * (sampled - sampled.mean())).sum() + tiny) / ((centred**2).sum() + tiny)
    sampled -= np.clip(share, 0, 1) * (control - _error_of_alike(voters, rho, mutual))

    angles = np.arccos(cosines)
    missed = min(angles[0].max() / np.pi / len(points), abs(angles - np.arccos(alike)).max())
    return _sampled_mean(sampled, missed)


def _sampled_mean(sampled: np.ndarray, missed: float) -> tuple[float, float]:
    """The mean over `_sobol_points`, and its error.

    `missed` allows for a region so small that no point fell into it, which no scatter shows.
    """
    means = sampled.reshape(_SCRAMBLES, -1).mean(-1)
    scatter = means.std(ddof=1) / _SCRAMBLES**0.5
    return means.mean(), _STANDARD_ERRORS * (scatter + missed)


def _along_diagonal(rows: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The error on the line through each point in the direction (1, …, 1). Row 0 is the teacher."""
    slopes = rows.sum(-1) / rows.shape[-1] ** 0.5
    slopes[abs(slopes) < _LEAST_VARIANCE] = _LEAST_VARIANCE
    slopes_up = np.sign(slopes[1:]).astype(np.int32)
    crossings = points @ (rows / -slopes[:, None]).T  # where each field changes its sign
    teacher, votes = scipy.special.ndtr(crossings[:, 0]), crossings[:, 1:]
    voters, at_end = len(slopes_up), slopes_up.sum()
    if abs(at_end) == voters:  # the majority changes once, at the median
        middle = np.sort(votes)[:, sorted({(voters - 1) // 2, voters // 2})]
        changes = 2 * np.sign(at_end) * abs(scipy.special.ndtr(middle) - teacher[:, None]).mean(-1)
    else:
        order = np.argsort(votes)
        majority = np.sign(2 * slopes_up[order].cumsum(-1, dtype=np.int32) - at_end)
        steps = np.diff(majority, prepend=-np.sign(at_end))
        point, rank = np.nonzero(steps)
        apart = abs(scipy.special.ndtr(votes[point, order[point, rank]]) - teacher[point])
        changes = np.bincount(point, steps[point, rank] * apart, len(points))
    return 0.5 - 0.5 * np.sign(slopes[0]) * (np.sign(at_end) - changes)


@cache
def _sobol_points(voters: int) -> tuple[np.ndarray, np.ndarray]:
    """Normal points across the diagonal, and the same with the voters' coordinates in order."""
    engines = (torch.quasirandom.SobolEngine(voters, True, seed) for seed in range(_SCRAMBLES))
    uniform = torch.cat([engine.draw(_POINTS, dtype=torch.float32) for engine in engines])
    normal = scipy.special.ndtri(uniform.double().numpy().clip(2**-25, 1 - 2**-25))
    # Helmert's basis. Its first row, for Sobol's best axis, sets the teacher against the rest.
    basis = np.triu(np.ones((voters, 1 + voters)), 1)
    np.fill_diagonal(basis, -basis.sum(-1))
    points = normal @ (basis / np.sqrt(_dot(basis, basis)))
    return points, np.concatenate([points[:, :1], np.sort(points[:, 1:])], -1)


def _error_of_alike(voters: int, rho: float, mutual: float) -> float:
    """The error of voters with the cosine `rho` to the teacher and `mutual` ≥ rho² to each other.

    Their fields are a shared one plus √(1 − mutual) times a normal of their own. Given the median
    of those normals, the error is 1/2 − 2T, with Owen's T.
    """
    median = np.exp(np.arange(-25, 2, 0.2))
    either_side = scipy.special.ndtr(median) * scipy.special.ndtr(-median)
    weights = median * np.exp(-(median**2) / 2) * (4 * either_side) ** ((voters - 1) // 2)
    tiny = _LEAST_VARIANCE**2
    offsets = median * np.sqrt((1 - mutual) / max(mutual, tiny))
    owen = scipy.special.owens_t(offsets, rho / np.sqrt(max(mutual - rho**2, tiny)))
    return 0.5 - 2 * float((weights * owen).sum() / weights.sum())


def step_majority_error(networks: Sequence[Network], gram: np.ndarray) -> np.ndarray:
    """The error of a majority of classifiers that may change their answers at any fields.

    It gives `[2, ...]`: the chance and its uncertainty. The teacher comes first, in `gram` too.
    It is exact along one direction of the input, and a mean over fixed Sobol points across it.
    """
    found = np.full((2, *gram.shape[:-2]), np.nan)
    for index in np.ndindex(gram.shape[:-2]):
        if np.isfinite(gram[index]).all():
            try:
                found[:, *index] = _error_of_one_state(networks, gram[index])
            except Unresolved as error:
                unknown(str(error))
    return found


def _error_of_one_state(networks: Sequence[Network], gram: np.ndarray) -> tuple[float, float]:
    lengths = np.sqrt(np.maximum(gram.diagonal(), 0))
    steps = [steps_of(x.curve, length) for x, length in zip(networks, lengths, strict=True)]
    if sum(len(places) for places, _ in steps) > _MOST_JUMPS:
        raise Unresolved(f"the voters and the teacher have more than {_MOST_JUMPS} jumps there")
    rows, points = _root(_correlations(gram[None]))[0], _sobol_points(len(gram) - 1)[0]
    slopes = rows.sum(-1) / len(rows) ** 0.5
    slopes[abs(slopes) < 1e-16] = 1e-16
    # Along each line: the answers at its start, and where and by how much they change.
    crossings, changes, first = [], [], np.zeros(2)
    for k, (network, (places, values)) in enumerate(zip(networks, steps, strict=True)):
        side, values = np.array([k == 0, k > 0]), (network.gain * values).round()
        crossings.append((places - (points @ rows[k])[:, None]) / slopes[k])
        changes.append(np.outer(side, np.diff(values) * np.sign(slopes[k])))
        first += side * values[0 if slopes[k] > 0 else -1]
    along = np.hstack(crossings)
    order = np.argsort(along)
    label, votes = (
        start + np.pad(change[order].cumsum(1), ((0, 0), (1, 0)))
        for start, change in zip(first, np.hstack(changes), strict=True)
    )
    ends = scipy.special.ndtr(np.take_along_axis(along, order, 1))
    chances = (np.diff(ends, prepend=0, append=1) * (1 - label * np.sign(votes))).sum(1) / 2
    return _sampled_mean(chances, chances.max() / len(chances))
