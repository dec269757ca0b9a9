"""The teachers' span, and a student's place relative to it."""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor


class Span:
    """An orthonormal basis of all N dimensions, whose first `size` vectors span the given rows.

    It is unpivoted float64 Householder QR without a rank threshold, so equal and zero rows need
    no special case. Leading axes of `rows`, `[..., count, N]`, are a batch of spans.
    """

    def __init__(self, rows: Tensor) -> None:
        self._reflectors, self._scales = torch.geqrf(rows.double().mT)
        self.size = min(rows.shape[-2:])
        # Lower triangular: row i uses the first i + 1 basis vectors only.
        self.coordinates = self._reflectors[..., : self.size, :].triu().mT.contiguous()

    def first(self, count: int) -> "Span":
        """The first spans of a batch. A batch of one serves any number of rows."""
        part = copy.copy(self)
        part._reflectors, part._scales = self._reflectors[:count], self._scales[:count]
        part.coordinates = self.coordinates[:count]
        return part

    def to_basis(self, rows: Tensor) -> Tensor:
        """All N coordinates of `rows`, in float64."""
        return self._reflect(rows, transpose=True)

    def from_basis(self, coordinates: Tensor) -> Tensor:
        return self._reflect(coordinates, transpose=False)

    def _reflect(self, rows: Tensor, transpose: bool) -> Tensor:
        batch = self._scales.shape[:-1]
        columns = rows.double().reshape(*batch, -1, rows.shape[-1]).mT
        turned = torch.ormqr(
            self._reflectors[..., : self.size], self._scales, columns, True, transpose
        )
        return turned.mT.reshape(rows.shape)

    def overlaps(self, weight: Tensor) -> "Overlaps":
        """Where the students `weight`, `[..., units, N]`, lie."""
        weight = weight.double()
        inside = weight @ self._directions.T
        outside = (inside @ self._directions).sub_(weight)
        return Overlaps(inside.cpu().numpy(), (outside @ outside.mT).cpu().numpy())

    @cached_property
    def _directions(self) -> Tensor:
        """The first `size` basis vectors. A product with them is faster than the reflections."""
        like = self._reflectors
        return self.from_basis(
            torch.eye(self.size, len(like), dtype=like.dtype, device=like.device)
        ).contiguous()


@dataclass(frozen=True)
class Overlaps:
    """All that matters about students under Gaussian inputs. Leading axes are a batch.

    Unlike R and Q, this form keeps the digits of a small error.
    """

    inside: np.ndarray  # [..., units, span size]: coordinates in the teachers' span
    outside: np.ndarray  # [..., units, units]: Gram matrix of the rest

    def __getitem__(self, index: Any) -> "Overlaps":
        return Overlaps(self.inside[index], self.outside[index])

    @staticmethod
    def stack(parts: "list[Overlaps]") -> "Overlaps":
        return Overlaps(np.stack([p.inside for p in parts]), np.stack([p.outside for p in parts]))

    @staticmethod
    def from_coordinates(coordinates: np.ndarray, span_size: int) -> "Overlaps":
        """From rows in any orthonormal basis that starts with the teachers' span."""
        rest = np.ascontiguousarray(coordinates[..., span_size:])
        inside = np.ascontiguousarray(coordinates[..., :span_size])
        return Overlaps(inside, np.einsum("...id,...jd->...ij", rest, rest))
