"""Averages over a fixed cloud of points, for any number of units and random numbers."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._support.gaussian import cubature
from ..._support.gaussian.adaptive import Unresolved
from ...dynamics.state import State, gram, squares
from ..distance import over
from .base import Moments
from .sampler import Mesh, Sampler

_HIGHEST_DEGREE = 3
_CALLS_BETWEEN_THOROUGH_TESTS = 32
_LARGEST_GRID = 4e6  # numbers
_ORDERS = (2, 3, 4, 5, 6, 8, 10, 12, 14, 17, 20, 24, 29, 35, 42, 51, 64)
_LINES = 12
_CALLS_BETWEEN_CHOICES_OF_ORDER = 12
_LARGEST_PRODUCT = 8e4  # points


class Frame(NamedTuple):
    """For each member, the student's fields as `along y + across z` with standard normals y, z.

    y fixes the member's own fields. So the student's small distance from it keeps its digits.
    """

    along: np.ndarray  # [members, units, teacher units]
    across: np.ndarray  # [members, units, units]
    inverse: np.ndarray  # the pseudo-inverse of `across`
    aside: np.ndarray  # [members, units, directions]: the coordinates that `across` stands for


class Cloud:
    """A point's axes are y, then z, then the rule's normals and its uniforms."""

    def __init__(self, sampler: Sampler) -> None:
        self.sampler, shown = sampler, sampler.setting.shown
        self.members, teacher_units, directions = shown.shape
        self.units = sampler.law.rows
        self.own_axes = slice(teacher_units, teacher_units + self.units)
        room = ((0, 0), (0, 0), (0, max(0, teacher_units - directions)))
        basis, triangle = np.linalg.qr(np.pad(shown, room).mT)
        self._basis, self._teacher_map = basis.mT[..., :directions], torch.from_numpy(triangle)

    def frame(self, state: State) -> Frame:
        along = gram(state.coordinates, self._basis)
        aside = state.coordinates - np.einsum("kia,kad->kid", along, self._basis)
        setting, Q = self.sampler.setting, state.Q
        # Without a least width, ⟨∂f/∂field⟩ would be rounding divided by a vanishing distance.
        widening = setting.distance.resolution**2 * Q
        lengths = np.sqrt(squares(aside) + state.spread + widening)
        lengths[lengths <= setting.distance.least_angle * np.sqrt(Q)] = 0
        inverse = over(1.0, lengths)
        covariance = gram(aside, aside) + state.scatter
        covariance += np.diag(widening + state.spread - state.scatter.diagonal())
        cosines = covariance * inverse[..., None] * inverse[:, None]
        # The symmetric root changes continuously with the student, even where it loses rank.
        values, vectors = np.linalg.eigh(np.nan_to_num(cosines).clip(-1, 1))
        roots = np.sqrt(np.where(values > 1e-14, values, 0))[:, None]
        across = lengths[..., None] * gram(vectors * roots, vectors)
        return Frame(along, across, gram(over(vectors, roots), vectors) * inverse[:, None], aside)

    def answers(self, t: float, state: State, frame: Frame, points: Tensor) -> Tensor:
        """f, λ and g at `points`, `[members or 1, count, axes]`, by member, point and unit."""
        own = self.own_axes
        student_map = torch.from_numpy(np.concatenate([frame.along, frame.across], 2)).mT
        parts = (
            points[..., : own.stop] @ student_map,
            points[..., : own.start] @ self._teacher_map,
            points[..., own.stop :].expand(self.members, -1, -1),
        )
        answers = self.sampler.at_normals(t, state, *(part.flatten(0, 1) for part in parts))
        return answers.unflatten(1, (self.members, -1))

    def moments(
        self, state: State, frame: Frame, points: Tensor, weights: Tensor, answers: Tensor
    ) -> Moments:
        weighted = (answers * (weights[..., None] / self.members)).mT
        moments = (weighted[0] @ points[..., : self.own_axes.stop]).numpy()
        responses = np.einsum("kij,kjl->kil", moments[..., self.own_axes], frame.inverse)
        drift = np.einsum("kia,kad->id", moments[..., : self.own_axes.start], self._basis)
        drift += np.einsum("kij,kjd->id", responses, frame.aside)
        of_f = Moments(drift, responses.sum(0), (weighted[0] @ answers[0]).sum(0).numpy())
        return self.sampler.with_extras(of_f, state, weighted[1:].sum((1, 3)).numpy())


class SobolAverages(Cloud):
    """Any rule, with an error that falls with the number of points."""

    def __init__(self, sampler: Sampler, count: int, seed: int) -> None:
        super().__init__(sampler)
        size = max(count / self.members, 256, 16 * sampler.width)
        # Mirrored in z, ⟨f z⟩ vanishes with the distance from the teacher, as it must.
        blocks = cubature.sobol_blocks(
            self.members, 2 ** int(np.ceil(np.log2(size))), sampler.width, self.own_axes, seed
        )
        self._points = torch.from_numpy(blocks)
        self._weights = self._points.new_full((1, 1), 1 / blocks.shape[1])

    def __call__(self, t: float, state: State) -> Moments:
        frame = self.frame(state)
        answers = self.answers(t, state, frame, self._points)
        return self.moments(state, frame, self._points, self._weights, answers)


class ProductAverages(Cloud):
    """A smooth rule of a few variables. Each axis has the order that the rule needs along it."""

    def __init__(self, sampler: Sampler, mesh: Mesh) -> None:
        super().__init__(sampler)
        width, self._tolerance, self._calls = sampler.width, mesh.tolerance, 0
        if 3**width * self.members > _LARGEST_PRODUCT:
            raise Unresolved("it has too many variables")
        rules = [cubature.gauss_hermite(order) for order in _ORDERS]
        self._nodes, self._weights = map(np.concatenate, zip(*rules, strict=True))
        bases = np.random.default_rng(0).standard_normal((width, _LINES, 1, width))
        lines = np.where(np.eye(width)[:, None, None], self._nodes[:, None], bases)
        self._lines = torch.from_numpy(lines.reshape(1, -1, width))
        self._orders: tuple[int, ...] = ()

    def __call__(self, t: float, state: State) -> Moments:
        frame = self.frame(state)
        # The lowest orders may only mean that the rule was at rest.
        if self._calls % _CALLS_BETWEEN_CHOICES_OF_ORDER == 0 or max(self._orders) == _ORDERS[0]:
            self._choose_grid(t, state, frame)
        self._calls += 1
        points, weights = self._grid
        return self.moments(state, frame, points, weights, self.answers(t, state, frame, points))

    def _unsettled(self, t: float, state: State, frame: Frame) -> np.ndarray:
        """Which orders are too low for each axis, by integrals along random lines."""
        answers = self.answers(t, state, frame, self._lines).numpy()
        shape = (self.members, self.sampler.width, _LINES, len(self._nodes), self.units)
        f, *extras = answers.reshape(-1, *shape).swapaxes(-1, -2)
        terms = np.stack([f * self._nodes, f, f * f, *extras]) * self._weights
        integrals = np.add.reduceat(terms, np.cumsum((0, *_ORDERS[:-1])), -1)
        scales = np.abs(terms[..., -_ORDERS[-1] :]).sum(-1).mean((1, 2, 3, 4))
        errors = np.abs(integrals - integrals[..., -1:]).mean((1, 3, 4))
        unsettled = (errors > self._tolerance * scales[:, None, None]).any(0)
        if unsettled[:, -2].any():
            raise Unresolved("it is not smooth")
        return unsettled

    def _choose_grid(self, t: float, state: State, frame: Frame) -> None:
        # Close to its teacher a rule that answers only to mistakes would pass for smooth.
        lengths = np.minimum(np.sqrt(state.Q), 1)
        if (np.sqrt(squares(frame.across)) < 0.2 * lengths).any():
            self._unsettled(t, state, frame._replace(across=frame.across + np.diag(lengths / 3)))
        unsettled = self._unsettled(t, state, frame)
        needed = np.logical_or.accumulate(unsettled[:, ::-1], 1).sum(1)
        orders = tuple(_ORDERS[index] for index in needed)
        if orders != self._orders:
            most = _LARGEST_PRODUCT / self.members
            points, weights = cubature.product_grid(orders, 1e-4 * self._tolerance, most)
            self._grid = torch.from_numpy(points[None]), torch.from_numpy(weights[None])
            self._orders = orders


class PolynomialAverages(Cloud):
    """Exact for a rule of degree 3 or less in its fields and noise. Every call tests for that."""

    def __init__(self, sampler: Sampler, mesh: Mesh) -> None:
        super().__init__(sampler)
        generator, steps = np.random.default_rng(0), np.arange(_HIGHEST_DEGREE + 2) - 2
        count = max(16, 2048 // self.members)
        centres, directions = generator.standard_normal((2, 1, count, 1, sampler.width))
        reach = mesh.reach * np.linspace(0.04, 0.18, 16)[np.arange(count) % 16, None, None]
        self._lines = torch.from_numpy(reach * (centres + steps[:, None] * directions))
        self._grids: dict[int, tuple[Tensor, Tensor]] = {}
        self._calls, self._far_scale = 0, np.zeros(1)

    def __call__(self, t: float, state: State) -> Moments:
        frame, lines = self.frame(state), self._lines[:, :16]
        if self._calls % _CALLS_BETWEEN_THOROUGH_TESTS == 0 or not self._far_scale[0]:
            # Close to its teacher a rule that answers only to mistakes would pass for 0.
            widths = np.sqrt(state.Q + squares(self.sampler.setting.fixed).max())
            lines, far = self._lines, frame._replace(across=frame.across + np.diag(widths))
            values = self._along(lines, t, state, far)
            self._far_scale = np.abs(values).max((1, 2, 3))
            self._degree(values)
        self._calls += 1
        points, weights = self._grid(self._degree(self._along(lines, t, state, frame)))
        answers = self.answers(t, state, frame, points)
        return self.moments(state, frame, points, weights, answers)

    def _along(self, lines: Tensor, t: float, state: State, frame: Frame) -> np.ndarray:
        values = self.answers(t, state, frame, lines.flatten(1, 2)).numpy()
        return values.reshape(len(values), -1, _HIGHEST_DEGREE + 2, self.units)

    def _degree(self, values: np.ndarray) -> int:
        """From finite differences along random lines, which reach far into the tails."""
        # Near the teacher f is a small difference, with the rounding that it has further away.
        allowed = 1e-9 * np.abs(values).max((1, 2, 3)) + 1e-13 * self._far_scale
        for degree in range(1, _HIGHEST_DEGREE + 1):
            if not (np.abs(np.diff(values, degree + 1, axis=2)).max((1, 2, 3)) > allowed).any():
                return degree
        raise Unresolved("it is not a polynomial of low degree")

    def _grid(self, degree: int) -> tuple[Tensor, Tensor]:
        if degree not in self._grids:
            width = self.sampler.width
            if cubature.sparse_grid_size(width, degree) * width * self.members > _LARGEST_GRID:
                raise Unresolved("its exact grid is too large")
            points, weights = cubature.sparse_grid(width, degree)
            self._grids[degree] = torch.from_numpy(points[None]), torch.from_numpy(weights[None])
        return self._grids[degree]
