"""From overlaps to R_J, eps_g and the rest: one definition for simulation and theory.

This is NumPy without BLAS, where a value does not depend on the batch that it is computed in.
So the chunks that a run happens to be cut into leave no trace in its result.
"""

import numpy as np

from .._support.gaussian import correlations
from .problem import Network, Problem
from .span import Overlaps

Values = dict[str, np.ndarray]

EXTRA_DIMENSIONS = {
    "R_matrix": ("unit", "teacher_unit"),
    "Q_matrix": ("unit", "other_unit"),
    "R_BJ": ("member",),
    "eps_watch": ("watched",),
}
DIVERGENCE_FACTOR = 1e4


class DivergenceWarning(RuntimeWarning):
    """A student's length passed 10⁴ (1 + t) times its starting scale, or stopped being a number."""


def divergence_bound(problem: Problem, starting_Q: float, t: np.ndarray | float) -> np.ndarray:
    """The largest Q of a unit that has not diverged. It allows Hebbian growth, l ∝ t."""
    scale = max(1.0, starting_Q, float(_dot(*[problem.teacher_coordinates] * 2).max()))
    return scale * (DIVERGENCE_FACTOR * (1 + np.asarray(t))) ** 2


def squared_lengths(overlaps: Overlaps) -> np.ndarray:
    """Q of each unit."""
    return _dot(overlaps.inside, overlaps.inside) + _outside_squares(overlaps)


def order_parameters(problem: Problem, overlaps: Overlaps) -> Values:
    """Every variable that is defined for the problem, over the leading axes of `overlaps`."""
    teachers, inside = problem.teacher_coordinates, overlaps.inside
    truth, Q = teachers[problem.truth_rows], squared_lengths(overlaps)
    values = {}
    if problem.why_not_gaussian is None:
        values["eps_g"] = _generalisation_error(problem.student, overlaps, problem.teacher, truth)
    if problem.paired:
        R = _dot(inside, truth)
        values["R_J"] = _cosine(R, Q, truth).mean(-1)
        values["R"] = R.mean(-1)
    values["Q"], values["l"] = Q.mean(-1), np.sqrt(Q).mean(-1)
    values["R_matrix"] = _gram(inside, truth)
    values["Q_matrix"] = _gram(inside, inside) + overlaps.outside
    if problem.members and problem.paired:
        members = teachers[problem.shown_rows].reshape(problem.members, *truth.shape)
        overlap = _dot(inside[..., None, :, :], members)
        values["R_BJ"] = _cosine(overlap, Q[..., None, :], members).mean(-1)
    if problem.watched:
        errors = [
            _generalisation_error(problem.student, overlaps, network, teachers[rows])
            for network, rows in problem.watched.values()
        ]
        values["eps_watch"] = np.stack(errors, -1)
    return values


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("...d,...d->...", a, b)


def _gram(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("...id,...jd->...ij", a, b)


def _outside_squares(overlaps: Overlaps) -> np.ndarray:
    return np.maximum(np.diagonal(overlaps.outside, axis1=-2, axis2=-1), 0)


def _cosine(overlap: np.ndarray, Q: np.ndarray, teacher: np.ndarray) -> np.ndarray:
    lengths = np.sqrt(Q * _dot(teacher, teacher))
    return np.clip(overlap / np.where(lengths == 0, np.inf, lengths), -1, 1)


def _generalisation_error(
    student: Network, overlaps: Overlaps, teacher: Network, rows: np.ndarray
) -> np.ndarray:
    if student.sign_outputs and teacher.sign_outputs:
        return _disagreement(overlaps, rows)
    if student.activation == teacher.activation == "linear":
        if student.readout is None and teacher.readout is None:
            gap = overlaps.inside - rows
            return 0.5 * (_dot(gap, gap) + _outside_squares(overlaps)).sum(-1)
        mix = _output_matrix(student)
        gap = np.einsum("oi,...id->...od", mix, overlaps.inside) - _gram(
            _output_matrix(teacher), rows.T
        )
        outside = (overlaps.outside * _gram(mix.T, mix.T)).sum(-1).sum(-1)
        return 0.5 * (_dot(gap, gap).sum(-1) + np.maximum(outside, 0))

    Q, T = squared_lengths(overlaps), _dot(rows, rows)
    Q_matrix = _gram(overlaps.inside, overlaps.inside) + overlaps.outside
    own = _output_product(student, Q, student, Q, Q_matrix)
    cross = _output_product(student, Q, teacher, T, _gram(overlaps.inside, rows))
    true = _output_product(teacher, T, teacher, T, _gram(rows, rows))
    return np.maximum(0.5 * (own + true) - cross, 0)


def _disagreement(overlaps: Overlaps, rows: np.ndarray) -> np.ndarray:
    """The angle over π, from atan2: arccos cannot resolve angles below 10⁻⁸."""
    length = np.sqrt(_dot(rows, rows))
    direction = rows / np.where(length == 0, 1, length)[:, None]
    along = _dot(overlaps.inside, direction)
    aside = overlaps.inside - along[..., None] * direction
    across = np.sqrt(_dot(aside, aside) + _outside_squares(overlaps))
    # A zero student always answers +1, which is wrong half of the time.
    is_zero = (along == 0) & (across == 0)
    return np.where(is_zero, 0.5 * (length > 0), np.arctan2(across, along) / np.pi).mean(-1)


def _output_matrix(network: Network) -> np.ndarray:
    """Outputs by units."""
    return np.eye(network.units) if network.readout is None else network.readout.cpu().numpy()[None]


def _output_product(
    a: Network, aa: np.ndarray, b: Network, bb: np.ndarray, ab: np.ndarray
) -> np.ndarray:
    """Σ_outputs ⟨a's output · b's output⟩, from the fields' variances and covariances."""
    weights = _gram(_output_matrix(a).T, _output_matrix(b).T)
    i, j = np.nonzero(weights)
    moments = [np.ascontiguousarray(part) for part in (aa[..., i], bb[..., j], ab[..., i, j])]
    if a is b:  # a rounding error in a cosine of 1 would grow to its square root
        moments[2] = np.where(i == j, moments[0], moments[2])
    if isinstance(a.activation, str) and isinstance(b.activation, str):
        products = correlations.closed_form(a.activation, b.activation, *moments)
    elif np.allclose([*a.breakpoints, *b.breakpoints], 0, atol=1e-5):
        products = correlations.quadrature(a.on_arrays, b.on_arrays, *moments)
    else:
        pieces = (a.on_arrays, a.breakpoints, b.on_arrays, b.breakpoints)
        products = correlations.piecewise_quadrature(*pieces, *moments)
    return (products * weights[i, j]).sum(-1)
