"""The exact first and second moments of linear units on clusters.

The rows are C along an orthonormal basis that spans the means and the start, and W⊥ outside it. An
example is x = m + σζ, and adds (b − H W x + noise) xᵀ to the rows, where b and H hold η/N. With
z = (C, 1), that is a linear map of M = ⟨z zᵀ⟩ and G = ⟨W⊥ W⊥ᵀ⟩. Its powers give any time.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...dynamics.divergence import diverged_since
from ...dynamics.measures import measure
from ...dynamics.model import Model
from ...dynamics.observables import Values, output_matrix
from ...dynamics.span import Span
from ...dynamics.state import State, gram
from ..averages.analytic import unwrapped
from ..snapshot import TheoryState
from ..trajectory import Trajectory
from .linear import is_linear_descent

_MOST_ENTRIES = 40  # of C; the map has about half their square as its size
_ROUNDING = 1e-15  # in each example

einsum = partial(np.einsum, optimize=True)


class AlongMeans(NamedTuple):
    """The part of a `TheoryState`'s scatter that is known to lie along some directions."""

    directions: Tensor  # [count, N], orthonormal
    covariance: np.ndarray  # [rows, count, rows, count]


def _basis(model: Model, start: TheoryState, known: AlongMeans | None) -> Tensor:
    """It begins with the known directions."""
    rows = torch.cat([model.fixed_rows, start.mean.to(model.device)])
    rows, old = torch.nn.functional.normalize(rows, eps=1e-300), rows[:0]
    old = old if known is None else known.directions.to(rows)
    _, lengths, axes = torch.linalg.svd(rows - rows @ old.T @ old, full_matrices=False)
    new = axes[lengths > 1e-11]
    return torch.cat([old, Span(new - new @ old.T @ old).directions]) if len(new) else old


def suits(model: Model, start: TheoryState, known: AlongMeans | None) -> bool:
    return (
        is_linear_descent(model)
        and model.is_plain
        and not unwrapped(model.lessons[0])[1]
        and 0 < model.rows * len(_basis(model, start, known)) <= _MOST_ENTRIES
    )


def exact_moments(
    model: Model, start: TheoryState, known: AlongMeans | None, times: np.ndarray
) -> tuple[Trajectory, Values, AlongMeans]:
    basis, rows, size = _basis(model, start, known), model.rows, model.size
    count, inside = len(basis), start.mean.to(basis) @ basis.T
    step = _Step(model, (model.fixed_rows @ basis.T).cpu().numpy(), start.scalars)

    covariance, scatter = _spread_over(start.scatter, known, count, size)
    z = np.r_[inside.cpu().numpy().ravel(), 1]
    M = np.outer(z, z) + np.pad(covariance.reshape(len(z) - 1, -1), (0, 1))
    counts = np.rint(times * size).astype(np.int64)
    M, G = step.unpack(_powers(step.matrix(), step.pack(M, scatter), counts))

    C = M[:, -1, :-1].reshape(-1, rows, count)
    V = M[:, :-1, :-1].reshape(-1, rows, count, rows, count) - einsum("tia,tjb->tiajb", C, C)
    along = (basis @ model.span.directions.T).cpu().numpy()
    coordinates, all_chance = C @ along, einsum("tiaja->tij", V)
    scatter = G + all_chance + gram(C, C) - gram(coordinates, coordinates)
    states = State(coordinates, scatter, np.stack([start.scalars] * len(times)))
    has_diverged = np.maximum.accumulate(diverged_since(model, states[0])(times, states)[:, 0])
    for part in (C, V, G, coordinates, scatter):
        part[has_diverged] = np.nan
    values = measure(model, states)
    values["eps_g"] = values["eps_g"] + einsum("ij,ab,tiajb->t", step.H, step.moment, V) / 2

    mean = torch.from_numpy(C[-1]).to(basis) @ basis
    end = TheoryState(mean, G[-1] + all_chance[-1], start.scalars)
    error = _ROUNDING * (1e3 + counts[-1] - counts[0]) * np.nanmax(values["eps_g"], initial=0)
    trajectory = Trajectory(
        states,
        float(times[has_diverged][0]) if has_diverged.any() else None,
        end,
        method="analytic",
        error=float(error),
        chance=np.sqrt(einsum("tiaib,tiaib->ti", V, V)),
    )
    return trajectory, values, AlongMeans(basis, V[-1])


def _spread_over(
    scatter: np.ndarray, known: AlongMeans | None, count: int, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """The covariance of C, and the scatter that is left. What is not known is spread evenly."""
    old = np.zeros((len(scatter), 0) * 2) if known is None else known.covariance
    placed = old.shape[1]
    each = (scatter - einsum("iaja->ij", old)) / max(size - placed, 1)
    covariance = einsum("ij,ab->iajb", each, np.eye(count))
    covariance[:, :placed, :, :placed] = old
    return covariance, (size - count) * each


def _powers(matrix: np.ndarray, first: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`first` at `counts[0]`, and at each later count after one product for each example."""
    squares, found = [torch.from_numpy(matrix)], [torch.from_numpy(first)]
    for examples in np.diff(counts).tolist():
        value = found[-1]
        for bit in range(examples.bit_length()):
            if bit == len(squares):
                squares.append(squares[-1] @ squares[-1])
            value = squares[bit] @ value if examples >> bit & 1 else value
        found.append(value)
    return torch.stack(found).numpy()


class _Step:
    """One example's map of M and G. `means` has the clusters' coordinates in the basis."""

    def __init__(self, model: Model, means: np.ndarray, scalars: np.ndarray) -> None:
        (lesson,), self._size, self._means = model.lessons, model.size, means
        rule, _, decay = unwrapped(lesson)
        assert model.inputs.mixture is not None
        labels, self._priors, self._variances = model.inputs.mixture.on_host()
        readout, rows, count = output_matrix(lesson.student, scalars), lesson.rows, len(means.T)
        rate, self._kept = rule.eta / self._size, 1 - decay / self._size
        self.H, self.moment = readout.T @ readout, means.T * self._priors @ means
        self._pull, self._noise = rate * self.H, rate**2 * lesson.student.noise_var * self.H
        # As linear functions of z: h = H C, and for each cluster g = b − H C m.
        entries = np.eye(rows * count + 1)
        self._h = einsum("ij,jaz->iaz", self._pull, entries[:-1].reshape(rows, count, -1))
        self._g = (rate * labels @ readout)[..., None] * entries[-1]
        self._g -= einsum("iaz,ca->ciz", self._h, means)
        self._upper = np.triu_indices(len(entries)), np.triu_indices(rows)

    def pack(self, M: np.ndarray, G: np.ndarray) -> np.ndarray:
        return np.concatenate([x[..., *at] for x, at in zip((M, G), self._upper, strict=True)], -1)

    def unpack(self, y: np.ndarray) -> list[np.ndarray]:
        found = []
        for (i, j), part in zip(
            self._upper, np.split(y, [len(self._upper[0][0])], -1), strict=True
        ):
            found.append(np.empty((len(y), i[-1] + 1, i[-1] + 1)))
            found[-1][:, i, j] = found[-1][:, j, i] = part
        return found

    def matrix(self) -> np.ndarray:
        count = sum(len(i) for i, _ in self._upper)
        return np.ascontiguousarray(self.pack(*self._next(*self.unpack(np.eye(count)))).T)

    def _next(self, M: np.ndarray, G: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of a batch. ⟨e eᵀ x xᵀ⟩ comes from Wick's theorem, where e = g − σ H W ζ + noise."""
        g, h, m, p, s = self._g, self._h, self._means, self._priors, self._variances
        count, outside = len(m.T), self._pull @ G @ self._pull
        hh, gh = einsum("iay,nyz,jbz->niajb", h, M, h), einsum("ciy,nyz,jaz->ncija", g, M, h)
        powers = einsum("ciy,nyz,cjz->ncij", g, M, g) + self._noise
        powers += s[:, None, None] * (einsum("niaja->nij", hh) + outside)[:, None]
        inputs = m[:, :, None] * m[:, None] + s[:, None, None] * np.eye(count)
        mixed = einsum("c,ncija,cb->niajb", p * s, gh + gh.swapaxes(2, 3), m)
        squares = einsum("c,ncij,cab->niajb", p, powers, inputs) - mixed - mixed.swapaxes(2, 4)
        squares += p @ s**2 * (hh + hh.swapaxes(2, 4))
        entries = len(M.T) - 1
        drift = (einsum("c,ciz,ca->iaz", p, g, m) - p @ s * h).reshape(entries, -1)
        kept = np.r_[[self._kept] * entries, 1]
        moved = np.pad(drift, ((0, 1), (0, 0))) @ M * kept
        added = np.pad(squares.reshape(-1, entries, entries), ((0, 0), (0, 1), (0, 1)))
        pulled = self._kept * (p @ s) * self._pull @ G
        noise = (self._size - count) * einsum("c,ncij->nij", p * s, powers) + 2 * p @ s**2 * outside
        return (
            M * np.outer(kept, kept) + moved + moved.mT + added,
            self._kept**2 * G - pulled - pulled.mT + noise,
        )
