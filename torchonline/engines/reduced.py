"""The overlap engine's picture of the moving rows: a few coordinates in place of N weights.

Row i is `[C_i | P_i]`. C holds its coordinates in a fixed orthonormal basis of D
vectors: the fixed rows' span, then the moving rows at the start of the fit. P is a lower
triangular factor of the Gram matrix of all the rest, whose direction is uniformly random.
"""

import numpy as np
import torch
from torch import Tensor

from ..dynamics.process import Process
from ..dynamics.span import Span
from ..dynamics.state import split_coordinates
from .base import Form, Start
from .population import Compact, Key, Population, turned_at_random

_FIXED_ROWS_FIRST = 1e4  # their weight where the starting rows cannot be matched as well


def basis_size(process: Process) -> int:
    """D."""
    return len(process.fixed_rows) + process.rows


def why_not_reducible(process: Process) -> str | None:
    if process.inputs.kind != "gaussian":
        return f"overlaps are exact for Gaussian inputs only, not for {process.inputs.kind} inputs"
    needed = basis_size(process) + process.rows + max(0, len(process.shape.drifting) - 1)
    if process.why_needs_inputs is None and process.size <= needed:
        return f"these teachers and units need in_features above {needed}, got {process.size}"
    return process.why_needs_inputs


class Reduction(Form):
    """Takes the rows of `start` to `[C | P]`, and such rows back to a `Population`."""

    def __init__(self, process: Process, start: Start) -> None:
        self._process, self._seed = process, start.seed
        span, (weight, others) = process.span, start.rows
        if others is not None and others.width + span.size + 2 * process.rows > process.size:
            weight, others = start.rows.weights(start.key), None  # no room for private directions
        parts, self._directions = [span.to_basis(weight)], None
        if others is not None:
            others = others.beside(span.directions, start.key)
            self._directions = others.directions
            parts.append(_with_private(others.coordinates, len(others.directions), process.rows))
        # Without the starting rows in the basis, w(t) would forget its overlap with w(0).
        self._own = [Span(part[..., span.size :]) for part in parts]
        pairs = zip(parts, self._own, strict=True)
        rows = torch.cat(
            [torch.cat([x[..., : span.size], own.coordinates], -1) for x, own in pairs]
        )
        self.starting_rows = torch.nn.functional.pad(rows, (0, process.rows))

    def split(self, rows: Tensor) -> tuple[np.ndarray, np.ndarray]:
        return split_coordinates(rows.cpu().numpy(), self._process.span.size)

    def population(self, rows: Tensor, example: int) -> Population:
        """It has the right law jointly with any fixed vector. Replica 0 gets N weights."""
        span, key = self._process.span, (self._seed, "lift", example)
        whole = min(len(rows), len(self._own[0].coordinates))
        weight = span.from_basis(self._lifted(rows[:whole], self._own[0], 0, key))
        if whole == len(rows):
            return Population(weight)
        if self._directions is None:  # they started alike, so they share the whole basis
            axes = torch.eye(self._process.rows, span.dimensions - span.size).to(rows)
            own = torch.nn.functional.pad(self._own[0].from_basis(axes[None])[0], (span.size, 0))
            directions = torch.cat([span.directions, span.from_basis(own)])
            return Population(weight, Compact(directions, rows[whole:].clone()))
        rest = span.dimensions - span.size - self._own[1].dimensions
        lifted = self._lifted(rows[whole:], self._own[1], rest, (*key, "others"))
        coordinates = _with_private(lifted, len(self._directions), self._process.rows)
        return Population(weight, Compact(self._directions, coordinates))

    def _lifted(self, rows: Tensor, own: Span, rest: int, key: Key) -> Tensor:
        """In the coordinates that the start had, and those of `rest` more dimensions."""
        size, basis = self._process.span.size, basis_size(self._process)
        known = own.dimensions - own.size
        random = turned_at_random(rows[..., basis:], known, rest, key)
        inside = torch.cat([rows[..., size:basis], random[..., :known]], -1)
        inside = own.first(len(rows)).from_basis(inside)
        return torch.cat([rows[..., :size], inside, random[..., known:]], -1)

    def basis(self) -> list[Tensor]:
        """The coordinates of the fixed and the starting rows, which fix all of it that matters."""
        starts = self.starting_rows[..., : basis_size(self._process)]
        return [self._process.span.coordinates.cpu(), starts.cpu().contiguous()]

    def is_left_to_rounding(self) -> bool:
        """A row that depends on earlier ones adds a noise direction, which later ones may use."""
        fixed = self._process.span.coordinates.cpu()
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


def _with_private(coordinates: Tensor, known: int, count: int) -> Tensor:
    """The same rows, with exactly `count` private coordinates after the `known` ones."""
    private = torch.nn.functional.pad(coordinates[..., known:], (0, count))
    return torch.cat([coordinates[..., :known], Span(private).coordinates], -1)


def _landmarks(fixed: Tensor, starts: Tensor) -> Tensor:
    padded = torch.nn.functional.pad(fixed, (0, starts.shape[-1] - fixed.shape[-1]))
    rows = torch.cat([padded.expand(len(starts), -1, -1), starts.nan_to_num(0, 0, 0)], 1)
    rows = torch.nn.functional.normalize(rows, dim=-1, eps=1e-300)
    rows[:, : len(fixed)] *= _FIXED_ROWS_FIRST
    return rows
