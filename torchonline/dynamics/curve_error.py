"""The error of networks with any activation, where there is no closed form."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._support.gaussian.responses import CurveMoments
from .network import Network
from .state import State, dot, squares


class Term(NamedTuple):
    """A network's share in a sum of outputs."""

    network: Network
    rows: np.ndarray  # in the state
    weights: np.ndarray  # [..., units]: its readout, if any, times its factor in the sum


def with_teacher(state: State, rows: np.ndarray) -> State:
    """With the teacher's `rows` after the state's own."""
    inside, added = state.coordinates, rows.shape[-2]
    rows = np.broadcast_to(rows, (*inside.shape[:-2], *rows.shape[-2:]))
    scatter = np.pad(state.scatter, [(0, 0)] * (inside.ndim - 2) + [(0, added)] * 2)
    return State(np.concatenate([inside, rows], -2), scatter, state.scalars)


def square_of_sum(terms: Sequence[Term], state: State) -> np.ndarray:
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
            angles = angles_between(state, terms[a].rows[i], terms[b].rows[j])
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
    """`[..., pairs]`, for the units `i` and `j` at each entry of the leading axes."""
    entries = np.arange(own.size // len(i))[:, None]
    i, j = ((entries * (len(x.mean) // len(entries)) + k).ravel() for x, k in ((g, i), (h, j)))
    return g.square_gap(i, h, j, sides.ravel(), own.ravel()).reshape(own.shape)


def angles_between(state: State, i: np.ndarray, j: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sign of each cosine, and 1 − |cosine| from the chord, to keep its digits."""
    lengths = np.sqrt(state.Q)
    inverse = 1 / np.where(lengths == 0, np.inf, lengths)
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
    """From ½ Σ ⟨(teacher − student)²⟩ of classifiers, each with its fields' means and variances.

    A field that is always 0 makes torch.sign answer 0, which counts as a coin toss.
    """
    total = half_square / 2
    for network, centres, variances in sides:
        if (variances == 0).any():
            is_tie = (variances == 0) & (network.curve(centres + 0 * variances) == 0)
            total = total + is_tie[..., network.answering_units].sum(-1) / 4
    return total / sides[0][0].outputs
