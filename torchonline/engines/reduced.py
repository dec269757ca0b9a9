"""The overlap engine's picture of the moving rows: a few coordinates in place of N weights.

Row i is `[C_i | P_i]`. C holds its coordinates in a fixed orthonormal basis of D
vectors: the fixed rows' span, then the moving rows at the start of the fit. P is a lower
triangular factor of the Gram matrix of all the rest, whose direction is uniformly random.
"""

import numpy as np
import torch
from torch import Tensor

from .._support.seeds import keyed_generator
from ..dynamics.law import Law
from ..dynamics.span import Span
from ..dynamics.state import split_coordinates
from .base import Form, Start

_FIXED_ROWS_FIRST = 1e4  # their weight where the starting rows cannot be matched as well


def basis_size(law: Law) -> int:
    """D."""
    return len(law.fixed_rows) + law.rows


def why_not_reducible(law: Law) -> str | None:
    if law.inputs.kind != "gaussian":
        return f"overlaps are exact for Gaussian inputs only, not for {law.inputs.kind} inputs"
    needed = basis_size(law) + law.rows
    if law.why_needs_inputs is None and law.size <= needed:
        return f"these teachers and units need in_features above {needed}, got {law.size}"
    return law.why_needs_inputs


class Reduction(Form):
    """Takes the rows of `start` to `[C | P]`, and such rows back to weights."""

    def __init__(self, law: Law, start: Start) -> None:
        self._law, self._seed = law, start.seed
        turned, size = law.span.to_basis(start.weight), law.span.size
        # Without the starting rows in the basis, w(t) would forget its overlap with w(0).
        self._own = Span(turned[..., size:])
        coordinates = self._own.coordinates
        self.starting_rows = torch.cat(
            [turned[..., :size], coordinates, torch.zeros_like(coordinates)], -1
        )

    def split(self, rows: Tensor) -> tuple[np.ndarray, np.ndarray]:
        return split_coordinates(rows.cpu().numpy(), self._law.span.size)

    def weights(self, rows: Tensor, example: int) -> Tensor:
        """They have the right law jointly with any fixed vector."""
        law = self._law
        size, basis = law.span.size, basis_size(law)
        normals = rows.new_empty(len(rows), law.rows, law.size - basis)
        for replica, block in enumerate(normals):
            block.normal_(
                generator=keyed_generator(rows.device, self._seed, "lift", replica, example)
            )
        frame, triangle = torch.linalg.qr(normals.mT)
        factor = rows[..., basis:] * triangle.diagonal(dim1=-2, dim2=-1).sign().unsqueeze(-2)
        rest = torch.cat([rows[..., size:basis], factor @ frame.mT], -1)
        rest = self._own.first(len(rows)).from_basis(rest)
        return law.span.from_basis(torch.cat([rows[..., :size], rest], -1))

    def basis(self) -> list[Tensor]:
        """The coordinates of the fixed and the starting rows, which fix all of it that matters."""
        starts = self.starting_rows[..., : basis_size(self._law)]
        return [self._law.span.coordinates.cpu(), starts.cpu().contiguous()]

    def is_left_to_rounding(self) -> bool:
        """A row that depends on earlier ones adds a noise direction, which later ones may use."""
        fixed = self._law.span.coordinates.cpu()
        is_noise = fixed.diagonal().abs() < 1e-10 * fixed.norm(dim=1)
        return bool((fixed[:, is_noise].abs() > 1e-10 * fixed.norm(dim=1, keepdim=True)).any())

    def from_basis(self, rows: Tensor, basis: list[Tensor]) -> Tensor:
        """Where rows depend on one another, rounding decides the basis: it differs between builds.

        So the coordinates are turned by the rotation that takes the fixed and the starting rows
        from their old coordinates to their new ones.
        """
        if all(map(torch.equal, basis, self.basis())):
            return rows
        old, new = _landmarks(*basis), _landmarks(*self.basis())
        left, _, right = torch.linalg.svd(old.mT @ new)
        size = old.shape[-1]
        return torch.cat([rows[..., :size] @ (left @ right).to(rows), rows[..., size:]], -1)


def _landmarks(fixed: Tensor, starts: Tensor) -> Tensor:
    padded = torch.nn.functional.pad(fixed, (0, starts.shape[-1] - fixed.shape[-1]))
    rows = torch.cat([padded.expand(len(starts), -1, -1), starts.nan_to_num(0, 0, 0)], 1)
    rows = torch.nn.functional.normalize(rows, dim=-1, eps=1e-300)
    rows[:, : len(fixed)] *= _FIXED_ROWS_FIRST
    return rows
