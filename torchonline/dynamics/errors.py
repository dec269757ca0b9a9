"""The generalisation error of a student without a head of the user's, from its overlaps.

Named activations have closed forms, and any other is integrated. This is NumPy without BLAS, in
which a value does not depend on the batch that it is computed in. So the chunks that a run happens
to be cut into leave no trace in its result.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._support.division import safe_divide
from .._support.gaussian import closed_forms
from .._support.gaussian.closed_forms import GaussianField
from .._support.gaussian.responses import CurveMoments
from ..models.clusters import Mixture
from .network import Network, are_classifiers
from .state import State, dot, gram, squares


def output_matrix(network: Network, scalars: np.ndarray | None = None) -> np.ndarray:
    """The readout as `[..., outputs, units]`. For a student pass `scalars`, its present readout."""
    if network.readout is None:
        return np.eye(network.units)
    readout = network.readout.cpu().numpy() if scalars is None else network.readout_in(scalars)
    return readout[..., None, :]


def generalisation_error(
    student: Network, state: State, teacher: Network, rows: np.ndarray
) -> np.ndarray:
    classifies = are_classifiers(student, teacher)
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
    """The error of these students' mean output. Each comes with its rows in `state` and its θ."""
    if any(callable(network.activation) for network in (teacher, *(x[0] for x in students))):
        terms = [
            OutputTerm(network, own, output_matrix(network, scalars).sum(-2) / len(students))
            for network, own, scalars in students
        ]
        true_rows = state.coordinates.shape[-2] + np.arange(teacher.units)
        terms.append(OutputTerm(teacher, true_rows, -output_matrix(teacher).sum(-2)))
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


# Activations without a closed form.


class OutputTerm(NamedTuple):
    """A network's share in a sum of outputs."""

    network: Network
    rows: np.ndarray  # in the state
    weights: np.ndarray  # [..., units]: its readout, if any, times its factor in the sum


def with_teacher(state: State, rows: np.ndarray) -> State:
    """The state with the teacher's `rows` added after its own."""
    inside, added = state.coordinates, rows.shape[-2]
    rows = np.broadcast_to(rows, (*inside.shape[:-2], *rows.shape[-2:]))
    scatter = np.pad(state.scatter, [(0, 0)] * (inside.ndim - 2) + [(0, added)] * 2)
    return State(np.concatenate([inside, rows], -2), scatter, state.scalars)


def square_of_sum(terms: Sequence[OutputTerm], state: State) -> np.ndarray:
    """Σ_outputs ⟨(Σ wᵢ gᵢ)²⟩, as (Σ wᵢ)(Σ wᵢ ⟨gᵢ²⟩) − Σ_(i<j) wᵢ wⱼ ⟨(gᵢ − gⱼ)²⟩.

    For one unit against another only the last term is left, so a small error keeps its digits.
    """
    lengths, shape = np.sqrt(state.Q), state.scalars.shape[:-1]
    weights = [np.broadcast_to(x.weights, (*shape, len(x.rows))) for x in terms]
    responses = [response(x.network, 0.0, lengths[..., x.rows]) for x in terms]
    first, second = np.zeros((2, *shape, terms[0].network.outputs))
    for weight, own in zip(weights, responses, strict=True):
        square = (own.mean**2 + own.variance).reshape(weight.shape)
        for total, part in ((first, weight), (second, weight * square)):
            total += np.ascontiguousarray(part).reshape(*total.shape, -1).sum(-1)
    total = dot(first, second)
    for a, b in itertools.combinations_with_replacement(range(len(terms)), 2):
        i, j = np.indices((len(terms[a].rows), len(terms[b].rows))).reshape(2, -1)
        is_pair = (i == j if terms[a].network.outputs > 1 else i >= 0) & ((a < b) | (i < j))
        i, j = i[is_pair], j[is_pair]
        if len(i):
            angles = _cosine_gaps(state, terms[a].rows[i], terms[b].rows[j])
            gaps = square_gaps(responses[a], i, responses[b], j, *angles)
            total -= dot(np.ascontiguousarray(weights[a][..., i] * weights[b][..., j]), gaps)
    return np.maximum(total, 0)


def response(network: Network, centres: np.ndarray | float, deviations: np.ndarray) -> CurveMoments:
    centres = np.broadcast_to(centres, deviations.shape)
    return CurveMoments(network.curve, centres.ravel(), deviations.ravel())


def square_gaps(
    g: CurveMoments,
    i: np.ndarray,
    h: CurveMoments,
    j: np.ndarray,
    sides: np.ndarray,
    own: np.ndarray,
) -> np.ndarray:
    """⟨(gᵢ − hⱼ)²⟩ for the pairs of units `i` and `j`, as `[..., pairs]`."""
    entries = np.arange(own.size // len(i))[:, None]
    i, j = ((entries * (len(x.mean) // len(entries)) + k).ravel() for x, k in ((g, i), (h, j)))
    return g.square_gap(i, h, j, sides.ravel(), own.ravel()).reshape(own.shape)


def _cosine_gaps(state: State, i: np.ndarray, j: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For the rows i and j: each cosine's sign, and 1 − |cosine|, from the chord for its digits."""
    inverse = safe_divide(1.0, np.sqrt(state.Q))
    a, b = (
        np.ascontiguousarray(state.coordinates[..., k, :] * inverse[..., k, None]) for k in (i, j)
    )
    aa, bb, ab = (
        state.scatter[..., m, n] * inverse[..., m] * inverse[..., n]
        for m, n in ((i, i), (j, j), (i, j))
    )
    sides = np.where(dot(a, b) + ab < 0, -1.0, 1.0)
    own = (squares(a - sides[..., None] * b) + np.maximum(aa + bb - 2 * sides * ab, 0)) / 2
    return sides, np.where(inverse[..., i] * inverse[..., j] == 0, 1, np.minimum(own, 1))


def chance_of_mistake(
    half_square: np.ndarray, *sides: tuple[Network, np.ndarray | float, np.ndarray]
) -> np.ndarray:
    """The chance that two classifiers disagree, from ½ Σ ⟨(teacher − student)²⟩.

    Each side comes with the means and the variances of its fields.
    A field that is always 0 makes torch.sign answer 0, which counts as a coin toss.
    """
    total = half_square / 2
    for network, centres, variances in sides:
        if (variances == 0).any():
            is_tie = (variances == 0) & (network.curve(centres + 0 * variances) == 0)
            total = total + is_tie[..., network.answering_units].sum(-1) / 4
    return total / sides[0][0].outputs


# Clusters. In cluster c the fields have the means W m_c and the covariance σ_c² Q.


def cluster_error(
    student: Network, state: State, mixture: Mixture, means: np.ndarray, classifies: bool
) -> np.ndarray:
    """eps_g on clusters. `means` has their coordinates, in the basis that `state` uses."""
    labels, priors, variances = mixture.on_host()
    Q, total = state.Q, np.zeros(state.scalars.shape[:-1])
    for c in np.flatnonzero(priors):
        fields = GaussianField(dot(state.coordinates, means[c]), variances[c] * Q)
        if classifies and isinstance(student.activation, str):
            from scipy.special import ndtr

            margins = student.gain * fields.margin.take(student.answering_units, -1)
            total += priors[c] * ndtr(-labels[c] * margins).mean(-1)
            continue
        mean, variance = _output_moments(student, state, fields, variances[c])
        error = 0.5 * ((labels[c] - mean) ** 2 + np.maximum(variance, 0)).sum(-1)
        total += priors[c] * (chance_of_mistake(error, (student, *fields)) if classifies else error)
    return total


def _output_moments(
    student: Network, state: State, fields: GaussianField, noise: float
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the variance of each output, in a cluster whose variance is `noise`."""
    i, j = np.triu_indices(0 if student.readout is None else student.units, 1)
    if isinstance(student.activation, str):
        covariances = np.ascontiguousarray(noise * state.gram[..., i, j])
        mean, variance, between = _closed_moments(student.activation, fields, i, j, covariances)
    else:
        mean, variance, between = _numeric_moments(student, fields, i, j, state)
    if student.readout is None:
        return mean, variance
    readout = student.readout_in(state.scalars)
    pairs = np.ascontiguousarray(readout[..., i] * readout[..., j] * between).sum(-1)
    return dot(readout, mean)[..., None], (dot(readout**2, variance) + 2 * pairs)[..., None]


def _closed_moments(
    name: str, fields: GaussianField, i: np.ndarray, j: np.ndarray, covariances: np.ndarray
) -> tuple[np.ndarray, ...]:
    """The means and the variances of the units' activations, and the covariances of the pairs."""
    if name == "linear":
        return *fields, covariances
    mean = closed_forms.closed_mean(name, fields)
    square = closed_forms.closed_product(name, fields, fields, fields.variance)
    u, v = (GaussianField(*(np.ascontiguousarray(part[..., k]) for part in fields)) for k in (i, j))
    between = closed_forms.closed_product(name, u, v, covariances) - mean[..., i] * mean[..., j]
    return mean, square - mean**2, between


def _numeric_moments(
    student: Network, fields: GaussianField, i: np.ndarray, j: np.ndarray, state: State
) -> tuple[np.ndarray, ...]:
    """The moments of `_closed_moments`, for any activation."""
    g = response(student, fields.mean, np.sqrt(fields.variance))
    mean, variance = (part.reshape(fields.mean.shape) for part in (g.mean, g.variance))
    between = variance[..., i] + variance[..., j] + (mean[..., i] - mean[..., j]) ** 2
    if len(i):
        between -= square_gaps(g, i, g, j, *_cosine_gaps(state, i, j))
    return mean, variance, between / 2
