"""The overlap engine's rows under a covariance with few distinct eigenvalues.

Within an eigenspace the inputs are white, so each large one has its own `[C | P]`. The small ones
keep all of their coordinates. A row is those, then every C, then every P.
"""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from .._support.seeds import stream_key
from ..dynamics.model import Model
from ..dynamics.span import Span, directions_of
from ..dynamics.state import gram
from .base import Form, Start
from .population import Population
from .reduced import Reduction, large_eigenspaces, realigned


def reduced_form(model: Model, start: Start) -> Form:
    if model.inputs.spectrum is None:
        return Reduction(model.span, start)
    return Eigenspaces(model, start)


class Eigenspaces(Form):
    def __init__(self, model: Model, start: Start) -> None:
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
            Reduction(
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
        parts = [space.split([space.shape[-1] - self._rows, self._rows], -1) for space in spaces]
        return torch.cat([small, *(C for C, _ in parts), *(P for _, P in parts)], -1)

    def _apart(self, rows: Tensor) -> tuple[Tensor, list[Tensor]]:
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
        """Every replica gets N weights, since its private directions differ by eigenspace."""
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
        """Another build may find other eigenvectors, so each eigenspace is turned on its own."""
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
