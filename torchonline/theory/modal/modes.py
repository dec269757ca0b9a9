"""A few modes that stand for a whole spectrum.

Along an eigenvector with the variance λ, the rows' mean part is a smooth function of λ times the
teachers' and the starting weights there, and so is their scatter. So the spectrum is cut into bins,
and each is replaced by the span of those rows times a few polynomials in λ. That is Gauss
quadrature: with p polynomials the overlaps are exact up to the degree 2p − 1. A bin with at most p
distinct eigenvalues is exact.

An *axis* is an eigenvector of the covariance, and a *level* is all axes with one eigenvalue.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from ..._support.division import safe_divide
from ...models.covariance import Levels

_RATIO = 4.0  # of the distances from an end of the spectrum to a bin's two edges
_FINEST = 1e-7  # the narrowest bin, over its own variance; it matters only after as long a time
_LEAST = 1e-16  # and over the largest variance


class SpectrumBin(NamedTuple):
    members: np.ndarray  # the axes or the levels in it
    vectors: np.ndarray  # [members, modes], orthonormal


class ModeBasis(NamedTuple):
    """Orthonormal modes, each within one bin."""

    bins: list[SpectrumBin]
    variances: np.ndarray  # of the inputs along each mode

    def to_modes(self, rows: np.ndarray) -> np.ndarray:
        return np.concatenate([_product(rows[..., at], vectors) for at, vectors in self.bins], -1)

    def from_modes(self, coordinates: np.ndarray) -> np.ndarray:
        rows, first = np.empty((*coordinates.shape[:-1], sum(len(x.members) for x in self.bins))), 0
        for members, vectors in self.bins:
            own, first = (
                coordinates[..., first : first + vectors.shape[1]],
                first + vectors.shape[1],
            )
            rows[..., members] = _product(own, vectors.T)
        return rows


def _product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """a @ b in torch, which runs on one thread here, so that the bits are the same everywhere."""
    return (torch.from_numpy(a) @ torch.from_numpy(b)).numpy()


def bin_ends(variances: np.ndarray) -> np.ndarray:
    """Where each bin of the rising `variances` begins, and the last one ends.

    Bins narrow towards both ends of the spectrum, since one of those dominates after a long time.
    """
    edges, low, high = [], variances[0], variances[-1]
    for end, neighbour, side in ((low, 1, 1), (high, -2, -1)) if high > low else ():
        first = max(abs(variances[neighbour] - end) / 2, _FINEST * end, _LEAST * high)
        distances = (high - low) / 2 / _RATIO ** np.arange(64)
        edges += list(end + side * distances[distances > first / _RATIO])
    return np.unique([0, *np.searchsorted(variances, edges), len(variances)])


def modes_of_rows(levels: Levels, rows: np.ndarray, degree: int) -> ModeBasis:
    """Modes that span the `rows`, which are given along the axes."""
    order, ends = levels.of_axis.argsort(kind="stable"), bin_ends(levels.variances)
    groups = np.split(order, np.cumsum(levels.counts)[ends[1:-1] - 1])
    return _basis(groups, np.diff(ends).clip(max=degree), levels.variances[levels.of_axis], rows)


class ScatterNodes:
    """The *nodes*: modes for a scatter, which is spread evenly over the axes of each level."""

    def __init__(self, levels: Levels, degree: int) -> None:
        ends, self._roots = bin_ends(levels.variances), np.sqrt(levels.counts / levels.counts.sum())
        groups = [np.arange(*pair) for pair in pairwise(ends)]
        degrees = np.diff(ends).clip(max=degree)
        self._basis = _basis(groups, degrees, levels.variances, self._roots[None])
        self._own_roots = self._basis.to_modes(self._roots)
        self.variances, self.shares = self._basis.variances, self._own_roots**2
        self._kept: np.ndarray | slice = slice(None)

    def keep(self, are_kept: np.ndarray) -> None:
        """Leave out the other nodes from now on. They count as having no scatter."""
        self._kept = are_kept
        self.variances, self.shares = self.variances[are_kept], self.shares[are_kept]

    def from_levels(self, scatter: np.ndarray) -> np.ndarray:
        """Each node's scatter, from each level's or from one that is even over all axes."""
        if scatter.ndim == 2:
            return self.shares[:, None, None] * scatter
        return (self._basis.to_modes(scatter.T / self._roots) * self._own_roots).T[self._kept]

    def to_levels(self, scatter: np.ndarray) -> np.ndarray:
        whole = np.zeros((len(self._own_roots), *scatter.shape[1:]))
        whole[self._kept] = scatter
        return (self._basis.from_modes(safe_divide(whole.T, self._own_roots)) * self._roots).T

    def weights_for(self, modes: ModeBasis) -> np.ndarray:
        """`[nodes, modes]`: how the nodes of a bin share what lies along one of its other modes.

        They are Lagrange's polynomials, so that a polynomial in λ has the same sum over both.
        """
        from scipy.linalg import block_diag

        def of_bins(basis: ModeBasis) -> list[np.ndarray]:
            return np.split(basis.variances, np.cumsum([len(x.vectors.T) for x in basis.bins])[:-1])

        blocks = []
        for own, others in zip(of_bins(self._basis), of_bins(modes), strict=True):
            both = np.r_[own, others]
            places = 2 * safe_divide(both - both.min(), np.ptp(both)) - 1
            values = np.polynomial.chebyshev.chebvander(places, len(own) - 1).T
            blocks.append(np.linalg.pinv(values[:, : len(own)], 1e-10) @ values[:, len(own) :])
        return block_diag(*blocks)[self._kept]


def _basis(
    groups: list[np.ndarray], degrees: np.ndarray, variances: np.ndarray, rows: np.ndarray
) -> ModeBasis:
    bins, found = [], []
    for members, degree in zip(groups, degrees, strict=True):
        own = variances[members]
        low, high = own.min(), own.max()
        places = 2 * safe_divide(own - low, high - low) - 1
        polynomials = np.polynomial.chebyshev.chebvander(places, degree - 1)
        spanning = (polynomials[:, :, None] * rows[:, members].T[:, None]).reshape(len(own), -1)
        # Where these depend on one another, QR adds arbitrary directions, which do no harm.
        vectors = torch.linalg.qr(torch.from_numpy(spanning))[0]
        values, turn = torch.linalg.eigh(vectors.T * torch.from_numpy(own - low) @ vectors)
        bins.append(SpectrumBin(members, (vectors @ turn).numpy()))
        found.append((low + values.numpy()).clip(low, high))
    return ModeBasis(bins, np.concatenate(found))
