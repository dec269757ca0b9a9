"""Every replica's rows between two fits, without storing N numbers for each.

Under Gaussian inputs a replica is known by its coordinates along a few shared directions. The rest
of it points in uniformly random *private* directions. Those are drawn only as far as a later
teacher, or real weights, need them.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._support.reproducibility import stream_key
from ..dynamics.span import Span, factorised
from ..dynamics.starting import Carry
from .ties import RowTies

_NEGLIGIBLE = 1e-11  # a direction with less than this outside a span counts as inside

Key = tuple[int | str, ...]  # what `stream_key` hashes to seed some random numbers


def gaussian_rows(like: Tensor, count: int, rows: int, known: int, rest: int, key: Key) -> Tensor:
    """`count` sets of `rows` Gaussian rows in `known` + `rest` dimensions.

    The last `rest` coordinates are replaced by at most `rows` that give the rows' Gram matrix the
    same distribution, by Bartlett's decomposition. A set does not depend on `count`.
    """
    normals = np.random.default_rng(stream_key(*key, 0))
    values = normals.standard_normal((count, rows, known + min(rows, rest)))
    if rest > rows:
        triangle, squares = values[..., known:], np.random.default_rng(stream_key(*key, 1))
        triangle *= np.tri(rows, k=-1)
        lengths = np.sqrt(squares.chisquare(rest - np.arange(rows), (count, rows)))
        triangle[:, np.arange(rows), np.arange(rows)] = lengths
    return torch.from_numpy(values).to(like)


def turned_at_random(factor: Tensor, known: int, rest: int, key: Key) -> Tensor:
    """`factor` times uniformly random orthonormal rows, in the form of `gaussian_rows`."""
    frames = gaussian_rows(factor, len(factor), factor.shape[-1], known, rest, key)
    return factor @ factorised(frames)[1]


@dataclass(frozen=True, eq=False)
class CompactReplicas:
    """Replicas' rows, as coordinates along shared directions and along private ones.

    The private directions are random, and independent from one replica to the next.
    """

    directions: Tensor  # [known, N], orthonormal
    coordinates: Tensor  # [replicas, rows, known + private]

    def beside(self, first: Tensor, key: Key) -> "CompactReplicas":
        """The same replicas, with shared directions that begin with the orthonormal `first`."""
        known, size = self.directions.shape
        outside = self.directions - self.directions @ first.T @ first
        _, lengths, axes = torch.linalg.svd(outside, full_matrices=False)
        others = axes[lengths > _NEGLIGIBLE]
        directions = torch.cat([first, factorised(others - others @ first.T @ first)[1]])
        change, added = self.directions @ directions.T, len(directions) - known
        coordinates, private = self.coordinates[..., :known] @ change, self.coordinates[..., known:]
        if added:
            private = turned_at_random(private, added, size - len(directions), (*key, known))
            basis = torch.linalg.qr(change.T, mode="complete")[0]
            coordinates += private[..., :added] @ basis[:, known:].T
        return CompactReplicas(directions, torch.cat([coordinates, private[..., added:]], -1))

    def with_rows(self, shared: Tensor, key: Key) -> "CompactReplicas":
        """These replicas with more rows, `[count, N]`, that are the same in all of them."""
        nonzero = shared[shared.any(1)]
        wider = self.beside(Span(nonzero).directions, key) if len(nonzero) else self
        rows = wider.coordinates.new_zeros(len(wider.coordinates), len(shared), wider.width)
        rows[..., : len(wider.directions)] = shared @ wider.directions.T
        return CompactReplicas(wider.directions, torch.cat([wider.coordinates, rows], 1))

    @property
    def width(self) -> int:
        return self.coordinates.shape[-1]

    def weights(self, key: Key) -> Tensor:
        """The rows' weights, `[replicas, rows, N]`, with private directions drawn from `key`."""
        known, size = self.directions.shape
        private = turned_at_random(self.coordinates[..., known:], size - known, 0, key)
        outside = Span(self.directions).from_basis(torch.nn.functional.pad(private, (known, 0)))
        return outside.add_(self.coordinates[..., :known] @ self.directions)


class Population(NamedTuple):
    """The rows of all replicas: weights for the first ones, and coordinates for any others."""

    weight: Tensor  # float64 [count, rows, N]: the first replicas, or one that stands for all
    others: CompactReplicas | None = None

    def handed_over(self, carry: Carry, key: Key) -> "Population":
        """The rows of the next fit, which `carry` takes from these and from its new rows."""
        added, others = carry.added, self.others
        weight = torch.cat([self.weight, added.expand(len(self.weight), -1, -1)], 1)
        if others is not None:
            others = others.with_rows(added, (*key, "teacher"))
            others = CompactReplicas(others.directions, others.coordinates[:, carry.sources])
        return Population(weight[:, carry.sources], others)

    def weights(self, key: Key) -> Tensor:
        """N weights for each row of every replica, or of the one that stands for all."""
        if self.others is None:
            return self.weight
        return torch.cat([self.weight, self.others.weights((*key, "weights"))])

    def coordinates(self, fixed: Tensor, key: Key) -> tuple[Tensor, Tensor | None]:
        """The coordinates of all replicas, and their shared directions, which span the `fixed`.

        Private coordinates follow the shared ones. Without directions, these are the `weights`.
        """
        _, rows, size = self.weight.shape
        if self.others is None or self.others.width + len(fixed) + 2 * rows > size:
            return self.weights(key), None
        others = self.others.beside(Span(fixed).directions, key)
        shared = self.weight @ others.directions.T
        first = torch.cat([shared, Span(self.weight - shared @ others.directions).coordinates], -1)
        parts, width = (first, others.coordinates), max(first.shape[-1], others.width)
        padded = [torch.nn.functional.pad(x, (0, width - x.shape[-1])) for x in parts]
        return torch.cat(padded), others.directions

    def without(self, dead: Tensor) -> "Population":
        """Set the rows that are `dead`, `[replicas, rows]`, to NaN in place, and return `self`."""
        self.weight[dead[: len(self.weight)]] = torch.nan
        if self.others is not None:
            self.others.coordinates[dead[len(self.weight) :]] = torch.nan
        return self

    def to(self, device: torch.device) -> "Population":
        if self.others is None:
            return Population(self.weight.to(device))
        others = CompactReplicas(
            self.others.directions.to(device), self.others.coordinates.to(device)
        )
        return Population(self.weight.to(device), others)


def random_starts(learners: list[Tensor], replicas: int, key: Key) -> Population:
    """Replicas in each of which a learner's `[units, N]` weights have their own random rotation."""
    like, rows, size = learners[0], sum(map(len, learners)), learners[0].shape[1]
    factors = [Span(weight).coordinates for weight in learners]

    def turned(gaussians: Tensor) -> Tensor:
        own = zip(factors, gaussians.split([len(x) for x in learners], 1), strict=True)
        return torch.cat([L @ factorised(part[:, :size])[1] for L, part in own], 1)

    first = turned(gaussian_rows(like, 1, rows, size, 0, (*key, "first")))
    for weight, own in zip(learners, first.split([len(x) for x in learners], 1), strict=True):
        RowTies(weight[None], like[:0], [slice(None)]).restore(own, like[:0])
    if replicas == 1:
        return Population(first)
    others = turned(gaussian_rows(like, replicas - 1, rows, 0, size, (*key, "others")))
    return Population(first, CompactReplicas(like[:0], others))
