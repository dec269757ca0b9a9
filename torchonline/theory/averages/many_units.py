"""Averages over a fixed cloud of points, for any number of units and random numbers."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._support.gaussian import cubature
from ..._support.gaussian.adaptive import Unresolved
from ...dynamics.state import State, gram, squares
from ..distance import square_root
from .base import Mesh, Moments
from .sampler import RANDOM, Sampler

_HIGHEST_DEGREE = 3
_LARGEST_GRID = 4e6  # numbers
_ORDERS = (2, 3, 4, 5, 6, 8, 10, 12, 14, 17, 20, 24, 29, 35, 42, 51, 64)
_LINES = 12
_CALLS_BETWEEN_CHOICES_OF_ORDER = 12
_LARGEST_PRODUCT = 8e4  # points


class Frame(NamedTuple):
    """For each view, the moving rows' fields as `along y + across z` with standard normals y, z.

    y sets the fields of the view's fixed rows. So a small distance from them keeps its digits.
    """

    along: np.ndarray  # [views, rows, fixed rows]
    across: np.ndarray  # [views, rows, rows]
    inverse: np.ndarray  # the pseudo-inverse of `across`
    aside: np.ndarray  # [views, rows, directions]: the coordinates that `across` stands for


class Cloud:
    """A point's axes are y, then z, then the rule's normals and its uniforms."""

    def __init__(self, sampler: Sampler) -> None:
        self.sampler, shown = sampler, sampler.setting.shown
        self.views, fixed_rows, _ = shown.shape
        self.rows = sampler.law.rows
        self.own_axes = slice(fixed_rows, fixed_rows + self.rows)
        self._aim()

    def _aim(self) -> None:
        shown = self.sampler.setting.shown
        _, fixed_rows, directions = shown.shape
        room = ((0, 0), (0, 0), (0, max(0, fixed_rows - directions)))
        basis, triangle = np.linalg.qr(np.pad(shown, room).mT)
        # With one sign for each axis, the cloud follows a tutor without jumps.
        signs = np.where(triangle.diagonal(0, 1, 2) < 0, -1, 1)[..., None]
        self._basis = signs * basis.mT[..., :directions]
        self._fixed_map = np.pad(signs * triangle, ((0, 0), (0, self.rows), (0, 0)))

    def frame(self, state: State) -> Frame:
        if self.sampler.setting.moves:
            self._aim()
        along = gram(state.coordinates, self._basis)
        aside = state.coordinates - np.einsum("kia,kad->kid", along, self._basis)
        setting, Q = self.sampler.setting, state.Q
        # Without a least width, ⟨∂f/∂field⟩ would be rounding divided by a vanishing distance.
        widening = setting.distance.resolution**2 * Q
        lengths = np.sqrt(squares(aside) + state.spread + widening)
        lengths[lengths <= setting.distance.least_angle * np.sqrt(Q)] = 0
        covariance = gram(aside, aside) + state.scatter
        covariance += np.diag(widening + state.spread - state.scatter.diagonal())
        return Frame(along, *square_root(covariance, lengths), aside)

    def _field_map(self, frame: Frame) -> np.ndarray:
        """`[views, y and z, moving and then fixed fields]`."""
        moving = np.concatenate([frame.along, frame.across], 2).mT
        return np.concatenate([moving, self._fixed_map], 2)

    def linear_map(self, state: State) -> np.ndarray:
        """`[views, axes, variables]`: from a point to the variables of `Sampler.random`."""
        whole = np.tile(np.eye(self.sampler.width), (self.views, 1, 1))
        whole[:, : self.own_axes.stop, : self.own_axes.stop] = self._field_map(self.frame(state))
        return whole

    def answers(self, t: float, state: State, frame: Frame, points: Tensor) -> Tensor:
        """f, λ and g at `points`, `[views or 1, count, axes]`, by view, point and row."""
        stop, sampler = self.own_axes.stop, self.sampler
        fields = points[..., :stop] @ torch.from_numpy(self._field_map(frame))
        noise = points[..., stop:].expand(self.views, -1, -1)
        random = sampler.random(fields.flatten(0, 1).numpy(), noise.flatten(0, 1).numpy())
        return sampler.answers(random | sampler.held(t, state)).unflatten(1, (self.views, -1))

    def moments(self, frame: Frame, points: Tensor, weights: Tensor, answers: Tensor) -> Moments:
        weighted = (answers * (weights[..., None] / self.views)).mT
        moments = (weighted[0] @ points[..., : self.own_axes.stop]).numpy()
        responses = np.einsum("kij,kjl->kil", moments[..., self.own_axes], frame.inverse)
        drift = np.einsum("kia,kad->id", moments[..., : self.own_axes.start], self._basis)
        drift += np.einsum("kij,kjd->id", responses, frame.aside)
        of_f = Moments(drift, responses.sum(0), (weighted[0] @ answers[0]).sum(0).numpy())
        return self.sampler.with_extras(of_f, weighted[1:].sum((1, 3)).numpy())


class _FixedCloud(Cloud):
    """The same points serve every state."""

    _points: Tensor
    _weights: Tensor

    def on_points(self, t: float, state: State) -> Tensor:
        return self.answers(t, state, self.frame(state), self._points)

    def __call__(self, t: float, state: State) -> Moments:
        frame = self.frame(state)
        answers = self.answers(t, state, frame, self._points)
        return self.moments(frame, self._points, self._weights, answers)


class SobolAverages(_FixedCloud):
    """Any rule, with an error that falls with the number of points."""

    def __init__(self, sampler: Sampler, count: int, seed: int) -> None:
        super().__init__(sampler)
        size = max(count / self.views, 256, 16 * sampler.width)
        # Mirrored in z, ⟨f z⟩ vanishes with the distance from the teacher, as it must.
        blocks = cubature.sobol_blocks(
            self.views, 2 ** int(np.ceil(np.log2(size))), sampler.width, self.own_axes, seed
        )
        self._points = torch.from_numpy(blocks)
        self._weights = self._points.new_full((1, 1), 1 / blocks.shape[1])


class ProductAverages(Cloud):
    """A smooth rule of a few variables. Each axis has the order that the rule needs along it."""

    @staticmethod
    def suits(sampler: Sampler) -> bool:
        analysis = sampler.analysis(RANDOM)
        fits = 3**sampler.width * sampler.law.views.count <= _LARGEST_PRODUCT
        return fits and analysis is not None and analysis.is_smooth

    def __init__(self, sampler: Sampler, mesh: Mesh) -> None:
        super().__init__(sampler)
        width, self.tolerance, self._calls = sampler.width, mesh.tolerance, 0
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
        return self.moments(frame, points, weights, self.answers(t, state, frame, points))

    def _unsettled(self, t: float, state: State, frame: Frame) -> np.ndarray:
        """Which orders are too low for each axis, by integrals along random lines."""
        answers = self.answers(t, state, frame, self._lines).numpy()
        shape = (self.views, self.sampler.width, _LINES, len(self._nodes), self.rows)
        f, *extras = answers.reshape(-1, *shape).swapaxes(-1, -2)
        terms = np.stack([f * self._nodes, f, f * f, *extras]) * self._weights
        integrals = np.add.reduceat(terms, np.cumsum((0, *_ORDERS[:-1])), -1)
        scales = np.abs(terms[..., -_ORDERS[-1] :]).sum(-1).mean((1, 2, 3, 4))
        errors = np.abs(integrals - integrals[..., -1:]).mean((1, 3, 4))
        unsettled = (errors > self.tolerance * scales[:, None, None]).any(0)
        if unsettled[:, -2].any():
            raise Unresolved("it varies too quickly")
        return unsettled

    def _choose_grid(self, t: float, state: State, frame: Frame) -> None:
        unsettled = self._unsettled(t, state, frame)
        needed = np.logical_or.accumulate(unsettled[:, ::-1], 1).sum(1)
        orders = tuple(_ORDERS[index] for index in needed)
        if orders != self._orders:
            most = _LARGEST_PRODUCT / self.views
            points, weights = cubature.product_grid(orders, 1e-4 * self.tolerance, most)
            self._grid = torch.from_numpy(points[None]), torch.from_numpy(weights[None])
            self._orders = orders


class PolynomialAverages(_FixedCloud):
    """Exact for a rule of degree 3 or less in its fields and normals."""

    @staticmethod
    def suits(sampler: Sampler) -> bool:
        return exact_level([sampler], sampler.width, sampler.law.views.count) is not None

    def __init__(self, sampler: Sampler, mesh: Mesh) -> None:
        super().__init__(sampler)
        level = exact_level([sampler], sampler.width, self.views)
        assert level is not None
        grid = cubature.sparse_grid(sampler.width, level)
        self._points, self._weights = (torch.from_numpy(part[None]) for part in grid)


def exact_level(samplers: list[Sampler], width: int, copies: int) -> int | None:
    """Of the sparse grid that is exact for these rules, if there is one and `copies` of it fit."""
    analyses = [sampler.analysis(RANDOM) for sampler in samplers]
    degree = max(np.inf if analysis is None else analysis.degree for analysis in analyses)
    if degree > _HIGHEST_DEGREE:
        return None
    level = max(1, int(degree))
    fits = cubature.sparse_grid_size(width, level) * width * copies <= _LARGEST_GRID
    return level if fits else None
