"""⟨Θ(h_i) Θ(h_j) relu(h_a) relu(h_b)⟩ for Gaussian fields h = n·x with unit vectors n.

By Stein's lemma, the second moments of x where some fields are positive are

    P I + Σ_(k ≠ q) n_k r_(q|k)ᵀ P(the others are positive | h_k = h_q = 0) / 2π

Here P is the chance of that region, and r_(q|k) is the direction of n_q's part orthogonal to n_k.
A pair (k, q) is called an *edge*. Only the P of four different fields needs an integral, that of
Plackett. Leading axes are a batch.
"""

import itertools
from functools import cache
from typing import NamedTuple

import numpy as np

_EDGES = np.array(
    [(0, 1, 2, 3), (0, 2, 1, 3), (0, 3, 1, 2), (1, 2, 0, 3), (1, 3, 0, 2), (2, 3, 0, 1)]
)
# Each field gets a direction of its own, so that rounding cannot decide how fields in a plane lie.
_APART = 1e-8
_NODES, _NUMBERS_AT_ONCE = 56, 2**14


class _TermIndices(NamedTuple):
    """The index arrays for all i ≤ j and a ≤ b."""

    fields: np.ndarray  # [4, terms]: i, j, a and b
    triples: np.ndarray  # [3, terms]: their different fields, where those are at most three
    edges: np.ndarray  # [2, terms, 6]: k and q
    shares: np.ndarray  # [terms, 6]: the chance of the others, where there is at most one
    of_four: np.ndarray  # the terms with four different fields
    set_of: np.ndarray  # for each of those, its row of `sets`
    sets: np.ndarray  # [4, sets, 6]: for each edge, its two fields and then the other two


@cache
def _terms(gates: int, count: int) -> _TermIndices:
    pairs = (itertools.combinations_with_replacement(range(n), 2) for n in (gates, count))
    fields = np.array([(*ij, *ab) for ij, ab in itertools.product(*pairs)])
    ordered = np.sort(fields)
    is_new = np.diff(ordered, prepend=-1) > 0
    sizes = is_new.sum(1)
    ordered = np.take_along_axis(ordered, np.argsort(~is_new, kind="stable"), 1)
    shares = (_EDGES[:, 1] < sizes[:, None]) * np.where(sizes == 3, 0.5, 1.0)[:, None]
    of_four = np.flatnonzero(sizes == 4)
    sets, set_of = np.unique(ordered[of_four], axis=0, return_inverse=True)
    edges, sets = (np.moveaxis(x[:, _EDGES], -1, 0) for x in (ordered, sets))
    return _TermIndices(
        fields.T, ordered[:, :3].T, edges[:2], shares, of_four, set_of.ravel(), sets
    )


@cache
def _path() -> tuple[np.ndarray, np.ndarray]:
    """1 − s and the weights, for an integral over s from 0 to 1 that may be singular at 1."""
    nodes, weights = np.polynomial.legendre.leggauss(_NODES)
    nodes = (nodes + 1) / 2
    return nodes**8, 4 * nodes**7 * weights


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("...d,...d->...", a, b)


def _left_of(vectors: np.ndarray, directions: np.ndarray, cosines: np.ndarray) -> np.ndarray:
    """The part of unit `vectors` orthogonal to unit `directions`, accurate at small angles too."""
    apart = vectors - np.sign(cosines)[..., None] * directions
    return apart - _dot(apart, directions)[..., None] * directions


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.sqrt(_dot(vectors, vectors) + 1e-300)[..., None]


class Orthants:
    """Averages over fields along the unit vectors `directions`, `[batch, fields, dimensions]`."""

    def __init__(self, directions: np.ndarray) -> None:
        batch, count, _ = directions.shape
        own = np.broadcast_to(_APART * np.eye(count), (batch, count, count))
        self._n = n = _unit(np.concatenate([directions, own], -1))
        self.cosines = np.einsum("vkd,vqd->vkq", n, n)
        self._left = _left_of(n[:, None], n[:, :, None], self.cosines)  # [k, q]: n_q across n_k
        self.sines = np.sqrt(_dot(self._left, self._left))
        self.angles = np.arctan2(self.sines, self.cosines)
        self.both = (np.pi - self.angles) / (2 * np.pi)  # ⟨Θ Θ⟩
        self.products = self.sines / (2 * np.pi) + self.cosines * self.both  # ⟨relu relu⟩

    def gated_products(self, gates: int) -> np.ndarray:
        """⟨Θ(h_i) Θ(h_j) relu(h_a) relu(h_b)⟩ as `[batch, i, j, a, b]`, for i, j < `gates`."""
        batch, count, _ = self._n.shape
        terms, cosines, angles = _terms(gates, count), self.cosines, self.angles
        (i, j, a, b), (k, q), (x, y, z) = terms.fields, terms.edges, terms.triples
        chances = 0.5 - (angles[:, x, y] + angles[:, x, z] + angles[:, y, z]) / (4 * np.pi)
        shares, across = np.stack([terms.shares] * batch), _unit(self._left)
        if len(terms.of_four):
            size = max(1, _NUMBERS_AT_ONCE // (6 * _NODES * batch))
            given = np.einsum("vkmd,vknd->vkmn", self._left, self._left)
            parts = np.split(terms.sets, range(size, terms.sets.shape[1], size), 1)
            of_sets = np.hstack([self._chance_of_four(given, *part) for part in parts])
            chances[:, terms.of_four] = of_sets[:, terms.set_of]
            shares[:, terms.of_four] = _chance_on_edges(across, *terms.sets)[:, terms.set_of]
        slopes, A, B = np.einsum("vkqd,vbd->vkqb", across, self._n), a[:, None], b[:, None]
        edges = cosines[:, k, A] * slopes[:, k, q, B] + cosines[:, q, A] * slopes[:, q, k, B]
        values = cosines[:, a, b] * chances + _dot(edges, shares) / (2 * np.pi)
        whole = np.empty((batch, gates, gates, count, count))
        whole[:, i, j, a, b] = whole[:, i, j, b, a] = values
        whole[:, j, i, a, b] = whole[:, j, i, b, a] = values
        return whole

    def _chance_of_four(self, given: np.ndarray, *sets: np.ndarray) -> np.ndarray:
        """The chance that four fields are positive, by Plackett's integral.

        It runs along the path on which every cosine is multiplied by s. `given[:, k]` holds the
        fields' covariances given h_k.
        """
        (k, q, m, n), (left, weights) = sets, _path()
        # The covariances of two fields given h_k, over s.
        a, b = np.stack([q, m, n, m, n, m]), np.stack([q, m, n, q, q, n])
        parts = given[:, k, a, b], self.cosines[:, k, a] * self.cosines[:, k, b], a == b
        terms = np.stack(np.broadcast_arrays(*parts), -1)
        paths = terms.reshape(-1, 3) @ np.stack([1 + 0 * left, left, left / (1 - left)])
        qq, mm, nn, mq, nq, mn = paths.reshape(*terms.shape[:-1], -1).swapaxes(0, 1)
        spreads = np.sqrt(np.abs((mm * qq - mq * mq) * (nn * qq - nq * nq)) + 1e-300)
        angles = np.arcsin(((mn * qq - mq * nq) / spreads).clip(-1, 1))
        integrals = _dot(angles / np.sqrt(qq), weights / np.sqrt(1 - left))
        pairs = (np.pi / 2 - self.angles[:, k, q]) / (8 * np.pi)
        return 1 / 16 + (pairs + self.cosines[:, k, q] * integrals / (4 * np.pi**2)).sum(-1)


def _chance_on_edges(across: np.ndarray, *sets: np.ndarray) -> np.ndarray:
    """The chance that fields m and n are positive, given that fields k and q are 0."""
    k, q, m, n = sets
    axis, others = across[:, None, k, q], across[:, np.stack([k, k]), np.stack([m, n])]
    first, second = _unit(_left_of(others, axis, _dot(others, axis))).swapaxes(0, 1)
    apart, together = first - second, first + second
    return np.arctan2(np.sqrt(_dot(together, together)), np.sqrt(_dot(apart, apart))) / np.pi
