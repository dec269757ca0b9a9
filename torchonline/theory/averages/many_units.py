"""Averages over a fixed cloud of points, for any number of units and random numbers."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._support.gaussian import cubature
from ..._support.gaussian.adaptive import Unresolved
from ...dynamics.state import State, gram, squares
from ..budget import NoTheory
from ..distance import over, square_root
from . import clusters
from .base import Averages, Mesh, Moments
from .fused import FusedSums, Sums, can_fuse
from .sampler import RANDOM, Sampler

_HIGHEST_DEGREE = 3
_LARGEST_GRID = 4e6  # numbers
_ORDERS = (2, 3, 4, 5, 6, 8, 10, 12, 14, 17, 20, 24, 29, 35, 42, 51, 64)
_LINES = 12
_CALLS_BETWEEN_CHOICES_OF_ORDER = 12
_LARGEST_PRODUCT = 8e4  # points
_FLATTEST = 0.01  # a cloud's least width over its largest


class Frame(NamedTuple):
    """For each view, the moving rows' fields as `along y + across z` with standard normals y, z.

    y sets the fields of the view's fixed rows. So a small distance from them keeps its digits.
    """

    along: np.ndarray  # [views, rows, fixed rows]
    across: np.ndarray  # [views, rows, rows]
    inverse: np.ndarray  # the pseudo-inverse of `across`
    aside: np.ndarray  # [views, rows, directions]: the coordinates that `across` stands for
    centre: np.ndarray | None = None  # [views, rows]: the fields' means, where views are clusters


class Cloud:
    """A point's axes are y, then z, then the rule's normals and its uniforms."""

    def __init__(self, sampler: Sampler) -> None:
        self.sampler, shown = sampler, sampler.setting.shown
        self.views, fixed_rows, _ = shown.shape
        self.rows = sampler.lesson.rows
        self.own_axes = slice(fixed_rows, fixed_rows + self.rows)
        self._aim()

    def _aim(self) -> None:
        shown = self.sampler.setting.shown
        _, fixed_rows, directions = shown.shape
        room = ((0, 0), (0, 0), (0, max(0, fixed_rows - directions)))
        basis, triangle = np.linalg.qr(np.pad(shown, room).mT)
        # With one sign for each axis, the cloud follows a tutor without jumps.
        signs = np.where(triangle.diagonal(0, 1, 2) < 0, -1, 1)[..., None]
        self.basis = signs * basis.mT[..., :directions]
        self._fixed_map = np.pad(signs * triangle, ((0, 0), (0, self.rows), (0, 0)))

    def frame(self, state: State) -> Frame:
        if self.sampler.setting.moves:
            self._aim()
        along = gram(state.coordinates, self.basis)
        aside = state.coordinates - np.einsum("kia,kad->kid", along, self.basis)
        setting, Q = self.sampler.setting, state.Q
        # Without a least width, ⟨∂f/∂field⟩ would be rounding divided by a vanishing distance.
        widening = setting.distance.resolution**2 * Q
        lengths = np.sqrt(squares(aside) + state.spread + widening)
        lengths[lengths <= setting.distance.least_angle * np.sqrt(Q)] = 0
        covariance = gram(aside, aside) + state.scatter
        covariance += np.diag(widening + state.spread - state.scatter.diagonal())
        across, inverse = square_root(covariance, lengths)
        if not setting.has_clusters:
            return Frame(along, across, inverse, aside)
        deviations = np.sqrt(setting.clusters.variances)[:, None, None]
        centre = gram(setting.clusters.means, state.coordinates)
        return Frame(along, deviations * across, over(inverse, deviations), aside, centre)

    def _field_map(self, frame: Frame) -> np.ndarray:
        """`[views, y and z, moving and then fixed fields]`."""
        moving = np.concatenate([frame.along, frame.across], 2).mT
        return np.concatenate([moving, self._fixed_map], 2)

    def linear_map(self, state: State) -> np.ndarray:
        """`[views, axes, variables]`: from a point to the variables of `Sampler.random`."""
        whole = np.tile(np.eye(self.sampler.width), (self.views, 1, 1))
        whole[:, : self.own_axes.stop, : self.own_axes.stop] = self._field_map(self.frame(state))
        return whole

    def centres(self, state: State) -> np.ndarray:
        """`[views, variables]`: what is added to a point's image under `linear_map`."""
        whole, centre = np.zeros((self.views, self.sampler.width)), self.frame(state).centre
        if centre is not None:
            whole[:, : self.rows] = centre
        return whole

    def answers(self, t: float, state: State, frame: Frame, points: Tensor) -> Tensor:
        """f, λ and g at `points`, `[views or 1, count, axes]`, by view, point and row."""
        stop, sampler = self.own_axes.stop, self.sampler
        fields = points[..., :stop] @ torch.from_numpy(self._field_map(frame))
        noise = points[..., stop:].expand(self.views, -1, -1)
        views = None
        if frame.centre is not None:
            fields += torch.from_numpy(frame.centre)[:, None]
            views = np.repeat(np.arange(self.views), fields.shape[1])
        random = sampler.random(fields.flatten(0, 1).numpy(), noise.flatten(0, 1).numpy(), views)
        return sampler.answers(random | sampler.held(t, state)).unflatten(1, (self.views, -1))

    def moments(self, frame: Frame, points: Tensor, weights: Tensor, answers: Tensor) -> Moments:
        weighted = (answers * (weights[..., None] / self.views)).mT
        moments = (weighted[0] @ points[..., : self.own_axes.stop]).numpy()
        sums = Sums(moments, (weighted[0] @ answers[0]).numpy(), weighted[1:].sum(-1).numpy())
        if frame.centre is None:
            return self._from_sums(frame, sums)
        setting, means = self.sampler.setting, self.views * weighted.sum(-1).numpy()
        each = self.views * self._responses(frame, sums), self.views * sums.products
        of_f = clusters.joined(setting, frame.aside[0], means[0], *each)
        return self.sampler.with_extras(of_f, setting.clusters.priors @ means[1:])

    def _responses(self, frame: Frame, sums: Sums) -> np.ndarray:
        return np.einsum("kij,kjl->kil", sums.with_axes[..., self.own_axes], frame.inverse)

    def _from_sums(self, frame: Frame, sums: Sums) -> Moments:
        responses = self._responses(frame, sums)
        drift = np.einsum("kia,kad->id", sums.with_axes[..., : self.own_axes.start], self.basis)
        drift += np.einsum("kij,kjd->id", responses, frame.aside)
        of_f = Moments(drift, responses.sum(0), sums.products.sum(0))
        return self.sampler.with_extras(of_f, sums.extras.sum(1))


class FixedCloud(Cloud):
    """The same points serve every state."""

    def __init__(self, sampler: Sampler, points: np.ndarray, weights: np.ndarray) -> None:
        super().__init__(sampler)
        self._points, self._weights = torch.from_numpy(points), torch.from_numpy(weights)

    def near(self, t: float, state: State) -> Averages:
        """Averages that are smooth around this state, so that they can be differenced."""
        return self

    def on_points(self, t: float, state: State) -> Tensor:
        return self.answers(t, state, self.frame(state), self._points)

    def __call__(self, t: float, state: State) -> Moments:
        frame = self.frame(state)
        answers = self.answers(t, state, frame, self._points)
        return self.moments(frame, self._points, self._weights, answers)


def sobol_points(sampler: Sampler, count: int, seed: int) -> np.ndarray:
    """At least `count` in all, `[views, points, axes]`."""
    views, fixed_rows = sampler.lesson.views.count, sampler.lesson.views.width
    size = cubature.sobol_size(count, views, sampler.width)
    # Mirrored in z, ⟨f z⟩ vanishes with the distance from the teacher, as it must.
    mirrored = slice(fixed_rows, fixed_rows + sampler.lesson.rows)
    return cubature.sobol_blocks(views, size, sampler.width, mirrored, seed)


class SobolAverages(FixedCloud):
    """Any rule, with an error that falls with the number of points."""

    def __init__(self, sampler: Sampler, count: int, seed: int) -> None:
        points = sobol_points(sampler, count, seed)
        super().__init__(sampler, points, np.full((1, 1), 1 / points.shape[1]))

    @cached_property
    def _fused(self) -> FusedSums | None:
        if self.sampler.setting.has_clusters or not can_fuse(self.sampler.lesson):
            return None
        return FusedSums(self.sampler.lesson, self._points.numpy())

    def __call__(self, t: float, state: State) -> Moments:
        if self._fused is None:
            return super().__call__(t, state)
        # At the same price, so that the size of the cloud does not depend on the compiler.
        self.sampler.pay_for(self._points.shape[:2].numel())
        frame, held = self.frame(state), self.sampler.held(t, state)
        return self._from_sums(frame, self._fused(self._field_map(frame), held))

    def near(self, t: float, state: State) -> Averages:
        """Points that move would cross the rule's jumps. So their fields stay, and their weights
        follow the state, which makes a difference Price's identity."""
        sampler, here, own = self.sampler, self.frame(state), self.own_axes
        if (analysis := sampler.analysis(RANDOM)) is not None and analysis.is_smooth:
            return self
        widths = np.linalg.svd(here.across, compute_uv=False)
        if not (widths[:, -1] > _FLATTEST * widths[:, 0]).all():
            raise NoTheory(
                "the units' fields are almost linearly dependent, and sample points cannot tell "
                "how the averages of a rule with jumps change there"
            )
        answers = self.answers(t, state, here, self._points)
        y, z = self._points[..., : own.start], self._points[..., own]

        def averages(t: float, state: State) -> Moments:
            frame, points = self.frame(state), self._points.clone()
            shift = torch.from_numpy(frame.inverse @ (here.along - frame.along))
            stretch = torch.from_numpy(frame.inverse @ here.across)
            points[..., own] = moved = y @ shift.mT + z @ stretch.mT
            ratios = stretch.det().abs()[:, None] * ((z * z - moved * moved).sum(-1) / 2).exp()
            # Each sum of weights stays 1, as it does for the true law.
            ratios /= ratios.mean(1, keepdim=True)
            asked = self.answers(t, state, here, self._points) if sampler.changing else answers
            return self.moments(frame, points, self._weights * ratios, asked)

        return averages


class ProductAverages(Cloud):
    """A smooth rule of a few variables. Each axis has the order that the rule needs along it."""

    @staticmethod
    def suits(sampler: Sampler) -> bool:
        analysis = sampler.analysis(RANDOM)
        fits = 3**sampler.width * sampler.lesson.views.count <= _LARGEST_PRODUCT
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

    def near(self, t: float, state: State) -> Averages:
        """One grid for all states nearby. It is chosen a little aside, where f is not 0."""
        aside = np.diag(1e-6 * state.Q + 1e-12)
        state = State(state.coordinates, state.scatter + aside, state.scalars)
        self._choose_grid(t, state, self.frame(state))
        return FixedCloud(self.sampler, *(part.numpy() for part in self._grid))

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


class PolynomialAverages(FixedCloud):
    """Exact for a rule of degree 3 or less in its fields and normals."""

    @staticmethod
    def suits(sampler: Sampler) -> bool:
        return exact_level([sampler], sampler.width, sampler.lesson.views.count) is not None

    def __init__(self, sampler: Sampler, mesh: Mesh) -> None:
        level = exact_level([sampler], sampler.width, sampler.lesson.views.count)
        assert level is not None
        points, weights = cubature.sparse_grid(sampler.width, level)
        super().__init__(sampler, points[None], weights[None])


def exact_level(samplers: list[Sampler], width: int, copies: int) -> int | None:
    """Of the sparse grid that is exact for these rules, if there is one and `copies` of it fit."""
    analyses = [sampler.analysis(RANDOM) for sampler in samplers]
    degree = max(np.inf if analysis is None else analysis.degree for analysis in analyses)
    if degree > _HIGHEST_DEGREE:
        return None
    level = max(1, int(degree))
    fits = cubature.sparse_grid_size(width, level) * width * copies <= _LARGEST_GRID
    return level if fits else None
