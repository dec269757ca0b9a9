"""The exact mean of linear descent on clusters at finite N, from its second moments.

`cluster_scatter.py` says what the ODE leaves out there, and estimates that for other rules.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._support.division import safe_divide
from ...dynamics.divergence import diverged_since
from ...dynamics.errors import output_matrix
from ...dynamics.measures import measure
from ...dynamics.model import Model
from ...dynamics.padding import with_axes
from ...dynamics.span import Span
from ...dynamics.state import State, gram
from ...dynamics.variables import Values
from ..averages.analytic import unwrapped
from ..trajectory import TheoryState, Trajectory
from .linear import is_linear_descent

_MOST_ENTRIES = 40  # of the matrix C in `_MomentMap`, whose size is about half their square
_ROUNDING = 1e-15  # the relative error that each example adds

einsum = partial(np.einsum, optimize=True)


class KnownScatter(NamedTuple):
    """The part of a `TheoryState`'s scatter that is known to lie along some directions."""

    directions: Tensor  # [count, N], orthonormal
    covariance: np.ndarray  # [rows, count, rows, count]


def _basis(model: Model, start: TheoryState, known: KnownScatter | None) -> Tensor:
    """Orthonormal rows that span the means and the start. The known directions come first."""
    rows = torch.cat([model.fixed_rows, start.mean.to(model.device)])
    rows, old = torch.nn.functional.normalize(rows, eps=1e-300), rows[:0]
    old = old if known is None else known.directions.to(rows)
    _, lengths, axes = torch.linalg.svd(rows - rows @ old.T @ old, full_matrices=False)
    new = axes[lengths > 1e-11]
    return torch.cat([old, Span(new - new @ old.T @ old).directions]) if len(new) else old


def has_exact_moments(model: Model, start: TheoryState, known: KnownScatter | None) -> bool:
    """Whether `exact_moments` applies: to one small learner with plain linear descent."""
    return (
        is_linear_descent(model)
        and model.is_plain
        and not unwrapped(model.lessons[0])[1]
        and 0 < model.rows * len(_basis(model, start, known)) <= _MOST_ENTRIES
    )


def exact_moments(
    model: Model, start: TheoryState, known: KnownScatter | None, times: np.ndarray
) -> tuple[Trajectory, Values, KnownScatter]:
    """The exact mean of linear descent on clusters, from the powers of its `_MomentMap`."""
    basis, rows, size = _basis(model, start, known), model.rows, model.size
    count, inside = len(basis), start.mean.to(basis) @ basis.T
    step = _MomentMap(model, (model.fixed_rows @ basis.T).cpu().numpy(), start.scalars)

    covariance, scatter = _spread_over(start.scatter, known, count, size)
    z = np.r_[inside.cpu().numpy().ravel(), 1]
    M = np.outer(z, z) + np.pad(covariance.reshape(len(z) - 1, -1), (0, 1))
    counts = np.rint(times * size).astype(np.int64)
    M, G = step.unpack(_powers(step.matrix(), step.pack(M, scatter), counts))

    C = M[:, -1, :-1].reshape(-1, rows, count)
    V = M[:, :-1, :-1].reshape(-1, rows, count, rows, count) - einsum("tia,tjb->tiajb", C, C)
    along = (basis @ model.span.directions.T).cpu().numpy()
    coordinates, inside_scatter = C @ along, einsum("tiaja->tij", V)
    scatter = G + inside_scatter + gram(C, C) - gram(coordinates, coordinates)
    states = State(coordinates, scatter, np.stack([start.scalars] * len(times)))
    has_diverged = np.maximum.accumulate(diverged_since(model, states[0])(times, states)[:, 0])
    for part in (C, V, G, coordinates, scatter):
        part[has_diverged] = np.nan
    values, errors = _with_scatter_along_means(
        model, states, step.H, einsum("ab,tiajb->tij", step.moment, V)
    )

    mean = torch.from_numpy(C[-1]).to(basis) @ basis
    end = TheoryState(mean, G[-1] + inside_scatter[-1], start.scalars)
    error = _ROUNDING * (1e3 + counts - counts[0]) * np.fmax.accumulate(values["eps_g"].ravel())
    trajectory = Trajectory(
        states,
        float(times[has_diverged][0]) if has_diverged.any() else None,
        end,
        method="analytic",
        point_errors=errors | {"eps_g": error.reshape(values["eps_g"].shape)},
        chance=np.sqrt(einsum("tiaib,tiaib->ti", V, V)),
    )
    return trajectory, values, KnownScatter(basis, V[-1])


def _with_scatter_along_means(
    model: Model, states: State, H: np.ndarray, added: np.ndarray
) -> tuple[Values, Values]:
    """The variables, where that scatter has `added` to the fields' covariance, `[t, rows, rows]`.

    That is exact for eps_g. For the user's errors it is taken as more of the clusters' own noise.
    The second part has their uncertainty, which is the size of that whole correction.
    """
    values, errors = measure(model, states), {}
    gain = with_axes(einsum("ij,tij->t", H, added) / 2, values["eps_g"].ndim)
    values["eps_g"] = values["eps_g"] + gain
    if model.errors:
        assert model.inputs.mixture is not None
        _, priors, variances = model.inputs.mixture.on_host()
        scatter = states.scatter + safe_divide(added, priors @ variances)
        wider, share = (
            measure(model, replace(states, scatter=scatter)),
            safe_divide(gain, values["eps_g"]),
        )
        for name in model.errors:
            errors[name] = np.fmax(abs(wider[name] - values[name]), share * abs(wider[name]))
            values[name] = wider[name]
    return values, errors


def _spread_over(
    scatter: np.ndarray, known: KnownScatter | None, count: int, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """The covariance of C, and the scatter that is left. What is not known is spread evenly."""
    old = np.zeros((len(scatter), 0) * 2) if known is None else known.covariance
    placed = old.shape[1]
    each = (scatter - einsum("iaja->ij", old)) / max(size - placed, 1)
    covariance = einsum("ij,ab->iajb", each, np.eye(count))
    covariance[:, :placed, :, :placed] = old
    return covariance, (size - count) * each


def _powers(matrix: np.ndarray, first: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The vector at each count of examples. It starts as `first`, and each example applies
    `matrix`.
    """
    squares, found = [torch.from_numpy(matrix)], [torch.from_numpy(first)]
    for examples in np.diff(counts).tolist():
        value = found[-1]
        for bit in range(examples.bit_length()):
            if bit == len(squares):
                squares.append(squares[-1] @ squares[-1])
            value = squares[bit] @ value if examples >> bit & 1 else value
        found.append(value)
    return torch.stack(found).numpy()


class _MomentMap:
    """How one example changes the first and second moments of linear units.

    The rows are C along an orthonormal basis that spans the means and the start, and W⊥ outside it.
    An example is x = m + σζ, and adds (b − H W x + noise) xᵀ to the rows, where b and H hold η/N.
    With z = (C, 1), that is a linear map of M = ⟨z zᵀ⟩ and G = ⟨W⊥ W⊥ᵀ⟩. `means` has the clusters'
    coordinates in the basis.
    """

    def __init__(self, model: Model, means: np.ndarray, scalars: np.ndarray) -> None:
        (lesson,), self._size, self._means = model.lessons, model.size, means
        rule, _, decay = unwrapped(lesson)
        assert model.inputs.mixture is not None
        labels, self._priors, self._variances = model.inputs.mixture.on_host()
        readout, rows, count = output_matrix(lesson.student, scalars), lesson.rows, len(means.T)
        rate, self._kept = rule.eta / self._size, 1 - decay / self._size
        self.H, self.moment = readout.T @ readout, means.T * self._priors @ means
        self._pull, self._noise = rate * self.H, rate**2 * lesson.student.noise_var * self.H
        # h = H C, and each cluster's g = b − H C m, as linear functions of z.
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
        """A batch of M and G after one example.

        ⟨e eᵀ x xᵀ⟩ comes from Wick's theorem, where e = g − σ H W ζ + noise.
        """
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
