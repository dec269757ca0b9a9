"""The overlap engine's form of the moving rows: a few coordinates in place of N weights.

Row i is `[C_i | P_i]`. C holds its coordinates in a fixed orthonormal basis of D vectors, which
span the fixed rows and then the moving rows at the start of the fit. P is a lower triangular factor
of the Gram matrix of all the rest, whose direction is uniformly random. For M moving rows, P is M ×
M.

Under a covariance the inputs are white within each eigenspace. So each large eigenspace has its own
`[C | P]`, and the small ones keep all of their coordinates. A row is then those coordinates, every
C, and every P.
"""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from .._support.reproducibility import stream_key
from ..dynamics.model import Model
from ..dynamics.span import Span, directions_of
from ..dynamics.state import gram, split_coordinates
from .base import EngineStart, WeightForm
from .population import CompactReplicas, Key, Population, turned_at_random

_FIXED_ROWS_FIRST = 1e4  # how much more the fixed rows count in `realigned` than the others
_FEW_EIGENVALUES = 16
_KINDS_OF_INPUT = ("gaussian", "covariance", "clusters")  # those that the overlap steps can draw
_LEAST_SAVING = 8  # with more eigenvalues than that, a row must be this much shorter than N


def _white_length(model: Model) -> int:
    """The length of `[C | P]` for white inputs, or for one eigenspace."""
    return len(model.fixed_rows) + 2 * model.rows


def large_eigenspaces(model: Model) -> np.ndarray:
    """The indices of the distinct eigenvalues whose eigenspaces are larger than `[C | P]`."""
    assert model.inputs.spectrum is not None
    return np.flatnonzero(model.inputs.spectrum.levels.counts > _white_length(model))


def factor_freedoms(model: Model) -> list[int]:
    """The degrees of freedom of each P's χ²: its space's dimensions outside `[C | P]`."""
    spectrum = model.inputs.spectrum
    sizes = [model.size] if spectrum is None else spectrum.levels.counts[large_eigenspaces(model)]
    return [int(size) - _white_length(model) for size in sizes]


def row_length(model: Model) -> int:
    """How many numbers the overlap engine keeps for a row."""
    return model.size - sum(factor_freedoms(model))


def basis_size(model: Model) -> int:
    """D: how many of a row's numbers are not in a P."""
    return row_length(model) - model.rows * len(factor_freedoms(model))


def why_not_reducible(model: Model) -> str | None:
    """Why the overlap engine cannot run the model, or None."""
    if model.inputs.kind not in _KINDS_OF_INPUT:
        return (
            "overlaps are exact for Gaussian inputs only, each used once, not for "
            f"{model.inputs.kind} inputs"
        )
    needed = _white_length(model) + max(0, len(model.row_layout.drifting) - 1)
    if model.why_needs_inputs is None and model.size <= needed:
        return f"these teachers and units need in_features above {needed}, got {model.size}"
    return model.why_needs_inputs or _why_spectrum_is_not(model)


def _why_spectrum_is_not(model: Model) -> str | None:
    if (spectrum := model.inputs.spectrum) is None:
        return None
    if model.row_layout.drifting:
        return "a teacher that drifts under a covariance needs real weights"
    levels, large = len(spectrum.levels.counts), len(large_eigenspaces(model))
    saves = levels <= _FEW_EIGENVALUES or _LEAST_SAVING * row_length(model) <= model.size
    if 0 < large <= _FEW_EIGENVALUES and saves:
        return None
    return (
        f"overlaps need a covariance with at most {_FEW_EIGENVALUES} distinct eigenvalues besides "
        f"a few single ones, and one that occurs more than {_white_length(model)} times; this "
        f"one has {levels:,}, of which {large} do"
    )


class OverlapForm(WeightForm):
    """Rows as `[C | P]`, for inputs that are white apart from means in the fixed rows' span."""

    def __init__(self, span: Span, start: EngineStart) -> None:
        weight, others = start.rows
        self._span, self.fixed, self._seed = span, span.coordinates, start.seed
        self._count = count = weight.shape[1]
        if others is not None and others.width + span.size + 2 * count > span.dimensions:
            weight, others = start.rows.weights(start.key), None  # no room for private directions
        parts, self._directions = [span.to_basis(weight)], None
        if others is not None:
            others = others.beside(span.directions, start.key)
            self._directions = others.directions
            parts.append(_with_private(others.coordinates, len(others.directions), count))
        # Without the starting rows in the basis, w(t) would forget its overlap with w(0).
        self._own = [Span(part[..., span.size :]) for part in parts]
        pairs = zip(parts, self._own, strict=True)
        rows = torch.cat(
            [torch.cat([x[..., : span.size], own.coordinates], -1) for x, own in pairs]
        )
        self.starting_rows = torch.nn.functional.pad(rows, (0, count))

    def seen(self, rows: Tensor) -> Tensor:
        return rows

    def split(self, rows: Tensor) -> tuple[np.ndarray, np.ndarray]:
        return split_coordinates(rows.cpu().numpy(), self._span.size)

    def population(self, rows: Tensor, example: int) -> Population:
        """The rows with a random direction for P. At least replica 0 gets N weights.

        They have the right distribution jointly with any fixed vector.
        """
        span, key = self._span, (self._seed, "lift", example)
        whole = min(len(rows), len(self._own[0].coordinates))
        weight = span.from_basis(self._lifted(rows[:whole], self._own[0], 0, key))
        if whole == len(rows):
            return Population(weight)
        if self._directions is None:  # they started alike, so they share the whole basis
            axes = torch.eye(self._count, span.dimensions - span.size).to(rows)
            own = torch.nn.functional.pad(self._own[0].from_basis(axes[None])[0], (span.size, 0))
            directions = torch.cat([span.directions, span.from_basis(own)])
            return Population(weight, CompactReplicas(directions, rows[whole:].clone()))
        rest = span.dimensions - span.size - self._own[1].dimensions
        lifted = self._lifted(rows[whole:], self._own[1], rest, (*key, "others"))
        coordinates = _with_private(lifted, len(self._directions), self._count)
        return Population(weight, CompactReplicas(self._directions, coordinates))

    def _lifted(self, rows: Tensor, own: Span, rest: int, key: Key) -> Tensor:
        """The rows in the start's coordinates and `rest` more, with a random direction for P."""
        size, basis = self._span.size, self._span.size + self._count
        known = own.dimensions - own.size
        random = turned_at_random(rows[..., basis:], known, rest, key)
        inside = torch.cat([rows[..., size:basis], random[..., :known]], -1)
        inside = own.first(len(rows)).from_basis(inside)
        return torch.cat([rows[..., :size], inside, random[..., known:]], -1)

    def basis(self, rows: Tensor) -> list[Tensor]:
        """The coordinates of the fixed and of the starting rows, which determine the basis."""
        starts = self.starting_rows[..., : -self._count]
        return [self.fixed.cpu(), starts.cpu().contiguous()]

    def is_left_to_rounding(self) -> bool:
        """Whether a fixed row uses a basis vector that rounding has chosen.

        A row that depends linearly on earlier ones adds such a vector.
        """
        fixed = self.fixed.cpu()
        is_noise = fixed.diagonal().abs() < 1e-10 * fixed.norm(dim=1)
        return bool((fixed[:, is_noise].abs() > 1e-10 * fixed.norm(dim=1, keepdim=True)).any())

    def from_basis(self, rows: Tensor, basis: list[Tensor]) -> Tensor:
        """The stored rows in this basis, which can differ where rows are linearly dependent."""
        return realigned(rows, basis, self.basis(rows))


def realigned(rows: Tensor, before: list[Tensor], now: list[Tensor]) -> Tensor:
    """`rows`, rotated as the fixed and starting rows must be to go from `before` to `now`."""
    if all(map(torch.equal, before, now)):
        return rows
    old, new = _reference_rows(*before), _reference_rows(*now)
    left, _, right = torch.linalg.svd(old.mT @ new)
    size = old.shape[-1]
    return torch.cat([rows[..., :size] @ (left @ right).to(rows), rows[..., size:]], -1)


def _with_private(coordinates: Tensor, known: int, count: int) -> Tensor:
    """The same rows, with exactly `count` private coordinates after the `known` ones."""
    private = torch.nn.functional.pad(coordinates[..., known:], (0, count))
    return torch.cat([coordinates[..., :known], Span(private).coordinates], -1)


def _reference_rows(fixed: Tensor, starts: Tensor) -> Tensor:
    """The rows that `realigned` matches, as unit vectors with more weight on the fixed ones."""
    padded = torch.nn.functional.pad(fixed, (0, starts.shape[-1] - fixed.shape[-1]))
    rows = torch.cat([padded.expand(len(starts), -1, -1), starts.nan_to_num(0, 0, 0)], 1)
    rows = torch.nn.functional.normalize(rows, dim=-1, eps=1e-300)
    rows[:, : len(fixed)] *= _FIXED_ROWS_FIRST
    return rows


def reduced_form(model: Model, start: EngineStart) -> WeightForm:
    """The overlap engine's form for this model's inputs."""
    if model.inputs.spectrum is None:
        return OverlapForm(model.span, start)
    return EigenspaceForm(model, start)


class EigenspaceForm(WeightForm):
    """Rows under a covariance, with an `OverlapForm` for each large eigenspace."""

    def __init__(self, model: Model, start: EngineStart) -> None:
        assert model.inputs.spectrum is not None
        self._spectrum = spectrum = model.inputs.spectrum
        self._seed, self._rows = start.seed, model.rows
        levels, large = spectrum.levels, large_eigenspaces(model)
        small = np.flatnonzero(~np.isin(levels.of_axis, large))
        small = small[levels.of_axis[small].argsort(kind="stable")]
        self._small_levels = levels.of_axis[small]
        places = [small, *(np.flatnonzero(levels.of_axis == level) for level in large)]
        self._axes = [torch.from_numpy(place).to(model.device) for place in places]

        weight, fixed = map(spectrum.to_axes, (start.rows.weights(start.key), model.fixed_rows))
        self._spaces = [
            OverlapForm(
                Span(fixed[:, axes]),
                replace(
                    start, rows=Population(weight[..., axes]), seed=stream_key(start.seed, number)
                ),
            )
            for number, axes in enumerate(self._axes[1:])
        ]
        self.starting_rows = self._joined(
            weight[..., self._axes[0]], [space.starting_rows for space in self._spaces]
        )
        padded = [torch.nn.functional.pad(x.fixed, (0, 2 * self._rows)) for x in self._spaces]
        self.fixed = self._joined(fixed[:, self._axes[0]], padded)
        deviations = spectrum.deviations
        self.deviations = self._joined(
            deviations[self._axes[0]],
            [deviations[axes[0]].expand(padded[0].shape[1]) for axes in self._axes[1:]],
        )
        self._directions = directions_of(self.fixed * self.deviations, model.span.coordinates)
        self.fixed = self.fixed[:, : -len(large) * self._rows].contiguous()

    def _joined(self, small: Tensor, spaces: list[Tensor]) -> Tensor:
        """Whole rows, from their coordinates in the small eigenspaces and each `[C | P]`."""
        parts = [space.split([space.shape[-1] - self._rows, self._rows], -1) for space in spaces]
        return torch.cat([small, *(C for C, _ in parts), *(P for _, P in parts)], -1)

    def _apart(self, rows: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The inverse of `_joined`."""
        count, width = len(self._spaces), self._spaces[0].starting_rows.shape[-1] - self._rows
        small, *parts = rows.split(
            [len(self._axes[0]), *[width] * count, *[self._rows] * count], -1
        )
        return small, [torch.cat(parts[number::count], -1) for number in range(count)]

    def split(self, rows: Tensor) -> tuple[np.ndarray, np.ndarray]:
        seen, directions = (x.cpu().numpy() for x in (self.seen(rows), self._directions))
        seen = np.ascontiguousarray(seen)
        inside = gram(seen, directions)
        rest = seen - gram(inside, np.ascontiguousarray(directions.T))
        return inside, gram(rest, rest)

    def population(self, rows: Tensor, example: int) -> Population:
        """N weights for every replica, since a private direction must stay in its eigenspace."""
        small, parts = self._apart(rows)
        weight = rows.new_empty(*rows.shape[:2], len(self._spectrum.variances))
        weight[..., self._axes[0]] = small
        for number, (space, part) in enumerate(zip(self._spaces, parts, strict=True)):
            key = self._seed, "eigenspace", number, example
            weight[..., self._axes[1 + number]] = space.population(part, example).weights(key)
        return Population(self._weights(weight))

    def basis(self, rows: Tensor) -> list[Tensor]:
        small = len(self._axes[0])
        own = [x[..., :small].cpu().contiguous() for x in (self.fixed, self.starting_rows)]
        return own + [part for space in self._spaces for part in space.basis(rows)]

    def from_basis(self, rows: Tensor, basis: list[Tensor]) -> Tensor:
        """The stored rows in this basis. Each eigenspace's axes may differ, so each is rotated."""
        (small, parts), now = self._apart(rows), self.basis(rows)
        if not all(map(torch.equal, basis[:2], now[:2])):
            small = small.clone()
            ends = np.flatnonzero(np.diff(self._small_levels, prepend=-1, append=-1))
            for own in (slice(*pair) for pair in pairwise(ends)):
                old, new = ([part[..., own] for part in x[:2]] for x in (basis, now))
                small[..., own] = realigned(small[..., own], old, new)
        spaces = [
            space.from_basis(part, basis[2 + 2 * number : 4 + 2 * number])
            for number, (space, part) in enumerate(zip(self._spaces, parts, strict=True))
        ]
        return self._joined(small, spaces)
