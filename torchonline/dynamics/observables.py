"""From the state to R_J, eps_g and the rest: one definition for simulation and theory.

This is NumPy without BLAS, where a value does not depend on the batch that it is computed in.
So the chunks that a run happens to be cut into leave no trace in its result.
"""

from collections.abc import Sequence

import numpy as np

from .._support.gaussian import closed_forms
from .cluster_error import cluster_error
from .curve_error import Term, chance_of_mistake, square_of_sum, with_teacher
from .network import Network
from .state import State, dot, gram, squares
from .task import Task

Values = dict[str, np.ndarray]


def against_truth(student: Network, task: Task, state: State, teachers: np.ndarray) -> Values:
    """The errors and overlaps of one student, over the leading axes of `state`.

    `teachers` has the coordinates of the task's teachers, in the basis that `state` uses. It
    may have the same leading axes.
    """
    truth, inside, Q = teachers[..., task.truth_rows, :], state.coordinates, state.Q
    values = {}
    if task.why_not_gaussian is None:
        values["eps_g"] = error_on_task(student, task, state, truth)
    if task.pairs_with(student):
        R = dot(inside, truth)
        values["R_J"] = _cosine(R, Q, truth).mean(-1)
        values["R"] = R.mean(-1)
    values["Q"], values["l"] = Q.mean(-1), np.sqrt(Q).mean(-1)
    values["R_matrix"] = gram(inside, truth)
    values["Q_matrix"] = state.gram
    if task.members and task.pairs_with(student):
        members = teachers[task.shown_rows].reshape(task.members, *truth.shape)
        overlap = dot(inside[..., None, :, :], members)
        values["R_BJ"] = _cosine(overlap, Q[..., None, :], members).mean(-1)
    return values


def error_on_task(student: Network, task: Task, state: State, truth: np.ndarray) -> np.ndarray:
    if (mixture := task.inputs.mixture) is not None:
        return cluster_error(student, state, mixture, truth, task.is_classified_by(student))
    return generalisation_error(student, state, task.teacher, truth)


def watched_errors(student: Network, task: Task, state: State, teachers: np.ndarray) -> np.ndarray:
    errors = [
        generalisation_error(student, state, network, teachers[rows])
        for network, rows in task.watched.values()
    ]
    return np.stack(errors, -1)


def output_matrix(network: Network, scalars: np.ndarray | None = None) -> np.ndarray:
    """`[..., outputs, units]`. For the student, pass its `scalars`: they are its readout now."""
    if network.readout is None:
        return np.eye(network.units)
    return (network.readout.cpu().numpy() if scalars is None else scalars)[..., None, :]


def _cosine(overlap: np.ndarray, Q: np.ndarray, teacher: np.ndarray) -> np.ndarray:
    lengths = np.sqrt(Q) * np.sqrt(squares(teacher))
    return np.clip(overlap / np.where(lengths == 0, np.inf, lengths), -1, 1)


def generalisation_error(
    student: Network, state: State, teacher: Network, rows: np.ndarray
) -> np.ndarray:
    classifies = student.is_classifier and teacher.is_classifier
    if classifies and (polarity := student.polarity * teacher.polarity):
        own = student.answering_units
        rows = np.ascontiguousarray(polarity * rows[..., teacher.answering_units, :])
        return _disagreement(state.part(slice(own[0], own[-1] + 1), slice(0)), rows)
    is_linear = student.activation == teacher.activation == "linear"
    if is_linear and student.readout is None and teacher.readout is None:
        return 0.5 * (squares(state.coordinates - rows) + state.spread).sum(-1)
    ours, theirs = output_matrix(student, state.scalars), output_matrix(teacher)
    if is_linear:
        gap = np.einsum("...oi,...id->...od", ours, state.coordinates) - gram(theirs, rows.mT)
        outside = (state.scatter * gram(ours.mT, ours.mT)).sum(-1).sum(-1)
        return 0.5 * (squares(gap).sum(-1) + np.maximum(outside, 0))
    alone = [(student, np.arange(student.units), state.scalars)]
    error = mean_output_error(alone, state, teacher, rows)
    if classifies:
        return chance_of_mistake(error, (student, 0.0, state.Q), (teacher, 0.0, squares(rows)))
    return error


def mean_output_error(
    students: Sequence[tuple[Network, np.ndarray, np.ndarray]],
    state: State,
    teacher: Network,
    rows: np.ndarray,
) -> np.ndarray:
    """Of the mean of these students' outputs. Each comes with its rows in `state` and its θ."""
    if any(callable(network.activation) for network in (teacher, *(x[0] for x in students))):
        terms = [
            Term(network, own, output_matrix(network, scalars).sum(-2) / len(students))
            for network, own, scalars in students
        ]
        true_rows = state.coordinates.shape[-2] + np.arange(teacher.units)
        terms.append(Term(teacher, true_rows, -output_matrix(teacher).sum(-2)))
        return 0.5 * square_of_sum(terms, with_teacher(state, rows))
    Q, products, overlaps = state.Q, state.gram, gram(state.coordinates, rows)
    true = (teacher, output_matrix(teacher), squares(rows))
    sides = [
        ((network, output_matrix(network, scalars), Q[..., own]), own)
        for network, own, scalars in students
    ]
    square = sum(
        _output_product(a, b, products[..., i[:, None], j]) for a, i in sides for b, j in sides
    )
    cross = sum(_output_product(side, true, overlaps[..., own, :]) for side, own in sides)
    lengths = square / len(sides) ** 2 + _output_product(true, true, gram(rows, rows))
    return np.maximum(0.5 * lengths - cross / len(sides), 0)


def _disagreement(state: State, rows: np.ndarray) -> np.ndarray:
    """The angle over π, from atan2: arccos cannot resolve angles below 10⁻⁸."""
    length = np.sqrt(squares(rows))
    direction = rows / np.where(length == 0, 1, length)[..., None]
    along = dot(state.coordinates, direction)
    across = np.sqrt(squares(state.coordinates - along[..., None] * direction) + state.spread)
    # A zero student always answers +1, which is wrong half of the time.
    is_zero = (along == 0) & (across == 0)
    return np.where(is_zero, 0.5 * (length > 0), np.arctan2(across, along) / np.pi).mean(-1)


_Side = tuple[Network, np.ndarray, np.ndarray]  # with its output matrix and its fields' variances


def _output_product(first: _Side, second: _Side, ab: np.ndarray) -> np.ndarray:
    """Σ_outputs ⟨the first's output · the second's⟩, where `ab` has the fields' covariances."""
    (a, a_outputs, aa), (b, b_outputs, bb) = first, second
    if a.readout is None and b.readout is None:
        i, j = np.diag_indices(a.units)
        weights = np.ones(a.units)
    else:
        i, j = np.indices((a.units, b.units)).reshape(2, -1)
        weights = a_outputs[..., 0, i] * b_outputs[..., 0, j]
    moments = [np.ascontiguousarray(part) for part in (aa[..., i], bb[..., j], ab[..., i, j])]
    if first is second:  # a rounding error in a cosine of 1 would grow to its square root
        moments[2] = np.where(i == j, moments[0], moments[2])
    products = closed_forms.closed_form(str(a.activation), str(b.activation), *moments)
    return np.ascontiguousarray(products * weights).sum(-1)
