"""The span of some rows, and the coordinates of other rows in it."""

import copy
from functools import cached_property

import numpy as np
import torch
from torch import Tensor


class Span:
    """An orthonormal basis of all N dimensions, whose first `size` vectors span the given rows.

    It is unpivoted float64 Householder QR without a rank threshold, so equal and zero rows need
    no special case. Leading axes of `rows`, `[..., count, N]`, are a batch of spans.
    A row that is not finite counts as zero, and has NaN for its coordinates.
    """

    def __init__(self, rows: Tensor) -> None:
        is_finite = rows.sum(-1, keepdim=True).isfinite()
        finite = _batches_on_host(torch.where(is_finite, rows, 0).double())
        self._reflectors, self._scales = torch.geqrf(finite.mT)
        self.size, self.dimensions = min(rows.shape[-2:]), rows.shape[-1]
        # Lower triangular: row i uses the first i + 1 basis vectors only.
        triangle = self._reflectors[..., : self.size, :].triu().mT.to(rows.device)
        self.coordinates = torch.where(is_finite, triangle, torch.nan).contiguous()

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
        if not self.size:
            return rows.double().clone()
        batch = self._scales.shape[:-1]
        columns = rows.to(self._scales).reshape(*batch, -1, rows.shape[-1]).mT
        turned = torch.ormqr(
            self._reflectors[..., : self.size], self._scales, columns, True, transpose
        )
        return turned.mT.reshape(rows.shape).to(rows.device)

    def split(self, weight: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """The coordinates of `[..., rows, N]` in the span, and the Gram matrix of the rest."""
        inside, outside = self._parts(weight.double())
        return inside.cpu().numpy(), (outside @ outside.mT).cpu().numpy()

    def outside(self, rows: Tensor) -> Tensor:
        """The part of float64 `rows` that is orthogonal to the span."""
        return self._parts(rows)[1].neg_()

    def _parts(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The coordinates, and minus the rest, which saves a copy."""
        inside = rows @ self.directions.T
        return inside, (inside @ self.directions).sub_(rows)

    @cached_property
    def directions(self) -> Tensor:
        """The first `size` basis vectors. A product with them is faster than the reflections."""
        like = self._reflectors
        return self.from_basis(
            torch.eye(self.size, len(like), dtype=like.dtype, device=like.device)
        ).contiguous()


def directions_of(rows: Tensor, coordinates: Tensor) -> Tensor:
    """Orthonormal E with `rows` = `coordinates` E, where the two have the same Gram matrix."""
    lengths = coordinates.norm(dim=1, keepdim=True).clamp(min=1e-300)
    mixes, _, axes = torch.linalg.svd(coordinates / lengths, full_matrices=False)
    # From the longest axis down, so that rounding only turns directions that the rows barely use.
    return axes.T @ factorised(mixes.T @ (rows / lengths))[1]


def factorised(rows: Tensor) -> tuple[Tensor, Tensor]:
    """A lower triangular L with no negative diagonal, and orthonormal E, so that `rows` = L E."""
    directions, triangle = (x.to(rows.device) for x in torch.linalg.qr(_batches_on_host(rows).mT))
    signs = torch.where(triangle.diagonal(dim1=-2, dim2=-1) < 0, -1.0, 1.0).to(rows).unsqueeze(-1)
    return (signs * triangle).mT.contiguous(), signs * directions.mT


def _batches_on_host(rows: Tensor) -> Tensor:
    """`rows`, on the host if they are several matrices: CUDA's QR launches kernels for each one."""
    return rows.cpu() if rows.shape[:-2].numel() > 1 else rows
