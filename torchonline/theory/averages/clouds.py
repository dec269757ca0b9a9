"""Averages over a cloud of weighted points, for any number of units and random numbers."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..._support.gaussian import cubature
from ..._support.gaussian.adaptive import Unresolved
from ...dynamics.state import State
from .base import Averages, Moments, QuadratureSpec
from .fields import FieldAxes, FieldMap
from .fused import CloudSums, FusedSums, can_fuse
from .probe import RANDOM, RuleProbe

# The relative roughness of averages: of exact ones, and of sums over a cloud. Where the state moves
# a jump across fixed points, differences need steps that take it across many of them.
ROUNDING, _ROUNDING_OF_SUMS, _STAIRCASE = 1e-15, 1e-14, 1e-5
_HIGHEST_DEGREE = 3
_LARGEST_GRID = 4e6  # numbers
_ORDERS = (2, 3, 4, 5, 6, 8, 10, 12, 14, 17, 20, 24, 29, 35, 42, 51, 64)
_LINES = 12
_CALLS_BETWEEN_CHOICES_OF_ORDER = 12
_LARGEST_PRODUCT = 8e4  # points


def roughness_on_points(probes: Sequence[RuleProbe]) -> float:
    """The relative roughness of these rules' averages over a cloud that `near` has made smooth."""
    return _STAIRCASE if any(probe.has_moving_jumps for probe in probes) else _ROUNDING_OF_SUMS


class Cloud:
    """Turns points into one probe's moments.

    A point's axes are the y and z of a `FieldMap`, then the rule's normals and its uniforms.
    """

    def __init__(self, probe: RuleProbe) -> None:
        self.probe, self.rows = probe, probe.lesson.rows
        self.views, shown_rows, _ = probe.shown.shape
        self.own_axes = slice(shown_rows, shown_rows + self.rows)
        self._axes = FieldAxes(probe.shown, probe.clusters)

    def field_map(self, state: State) -> FieldMap:
        """`state` is the learner's, as `RuleProbe.facing` gives it."""
        probe = self.probe
        axes = FieldAxes(probe.shown, probe.clusters) if probe.has_tutor else self._axes
        return axes.map(state, probe.distance.resolution, probe.distance.least_angle)

    def affine_map(self, state: State, view: int) -> tuple[np.ndarray, np.ndarray]:
        """The matrix and the offset that take a point to the arguments of `RuleProbe.random`."""
        fields, stop = self.field_map(state), self.own_axes.stop
        matrix, offset = np.eye(self.probe.width), np.zeros(self.probe.width)
        matrix[:stop, :stop] = fields.matrix[view]
        if fields.centre is not None:
            offset[:stop] = fields.centre[view]
        return matrix, offset

    def answers(self, t: float, state: State, field_map: FieldMap, points: Tensor) -> Tensor:
        """f, λ and g at `points`, `[views or 1, count, axes]`: `[kinds, views, count, units]`."""
        probe, fields = self.probe, field_map.fields(points)
        noise = points[..., self.own_axes.stop :].expand(self.views, -1, -1)
        views = np.arange(self.views).repeat(fields.shape[1]) if probe.has_cluster_labels else None
        random = probe.random(fields.flatten(0, 1).numpy(), noise.flatten(0, 1).numpy(), views)
        return probe.answers(random | probe.held(t, state)).unflatten(1, (self.views, -1))

    def moments(
        self, field_map: FieldMap, points: Tensor, weights: Tensor, answers: Tensor
    ) -> Moments:
        """The moments of these `answers`. The `weights` add up to 1 in each view."""
        clusters = self.probe.clusters
        chances = 1 / self.views if clusters is None else torch.from_numpy(clusters.priors)[:, None]
        weighted = (answers * (weights * chances)[..., None]).mT
        with_axes = (weighted[0] @ points[..., : self.own_axes.stop]).numpy()
        products, extras = (weighted[0] @ answers[0]).numpy(), weighted[1:].sum(-1).numpy()
        if clusters is None:
            return self._from_sums(field_map, CloudSums(with_axes, products, extras))
        variances = clusters.variances[:, None, None]
        sums = CloudSums(np.sqrt(variances) * with_axes, variances * products, extras)
        moments = self._from_sums(field_map, sums)
        pull = np.einsum("ci,cd->id", weighted[0].sum(-1).numpy(), clusters.means)
        return moments._replace(drift=moments.drift + pull)

    def _from_sums(self, field_map: FieldMap, sums: CloudSums) -> Moments:
        of_f = Moments(*field_map.pulls(sums.with_axes), sums.products.sum(0))
        return self.probe.with_extras(of_f, sums.extras.sum(1))


class FixedCloud(Cloud):
    """A cloud whose points serve every state."""

    def __init__(self, probe: RuleProbe, points: np.ndarray, weights: np.ndarray) -> None:
        super().__init__(probe)
        self._points, self._weights = torch.from_numpy(points), torch.from_numpy(weights)

    def near(self, t: float, state: State) -> tuple[Averages, float]:
        """Averages that can be differenced around this state, and their relative roughness."""
        return self, _ROUNDING_OF_SUMS

    def on_points(self, t: float, state: State) -> Tensor:
        """The answers at the cloud's own points."""
        return self.answers(t, state, self.field_map(state), self._points)

    def __call__(self, t: float, state: State) -> Moments:
        field_map = self.field_map(state)
        answers = self.answers(t, state, field_map, self._points)
        return self.moments(field_map, self._points, self._weights, answers)


class SobolAverages(FixedCloud):
    """Averages of any rule on at least `count` points. The error falls with their number."""

    def __init__(self, probe: RuleProbe, count: int, seed: int) -> None:
        views, shown_rows, _ = probe.shown.shape
        size = cubature.sobol_size(count, views, probe.width)
        # Mirrored in z, ⟨f z⟩ vanishes with the distance from the teacher, as it must.
        mirrored = slice(shown_rows, shown_rows + probe.lesson.rows)
        points = cubature.sobol_blocks(views, size, probe.width, mirrored, seed)
        super().__init__(probe, points, np.full((1, 1), 1 / size))

    @cached_property
    def _fused(self) -> FusedSums | None:
        if self.probe.clusters is not None or not can_fuse(self.probe.lesson):
            return None
        return FusedSums(self.probe.lesson, self._points.numpy())

    def __call__(self, t: float, state: State) -> Moments:
        if self._fused is None:
            return super().__call__(t, state)
        # The price is torch's, so that the size of the cloud does not depend on the compiler.
        self.probe.pay_for(self._points.shape[:2].numel())
        field_map, held = self.field_map(state), self.probe.held(t, state)
        return self._from_sums(field_map, self._fused(field_map.matrix, held))

    def near(self, t: float, state: State) -> tuple[Averages, float]:
        """Fields that moved would cross the rule's jumps. So they stay, and the weights change."""
        probe, here = self.probe, self.field_map(state)
        # Only the student's fields move, unless the labels are a tutor's.
        if probe.is_smooth or not (
            probe.has_tutor or probe.jumps_with_field or probe.has_moving_jumps
        ):
            return super().near(t, state)
        here.refuse_dependent_fields()
        answers = self.answers(t, state, here, self._points)
        is_asked_again = bool(probe.changing or probe.read_state)

        def averages(t: float, state: State) -> Moments:
            points, factors = here.at_same_fields(there := self.field_map(state), self._points)
            asked = self.answers(t, state, here, self._points) if is_asked_again else answers
            return self.moments(there, points, factors / factors.sum(1, keepdim=True), asked)

        return averages, roughness_on_points([probe])


class ProductAverages(Cloud):
    """Gauss–Hermite averages of a smooth rule of a few variables, with an order for each axis."""

    @staticmethod
    def suits(probe: RuleProbe) -> bool:
        fits = 3**probe.width * len(probe.shown) <= _LARGEST_PRODUCT
        return fits and probe.is_smooth

    def __init__(self, probe: RuleProbe, spec: QuadratureSpec) -> None:
        super().__init__(probe)
        width, self.tolerance, self._calls = probe.width, spec.tolerance, 0
        rules = [cubature.gauss_hermite(order) for order in _ORDERS]
        self._nodes, self._weights = map(np.concatenate, zip(*rules, strict=True))
        bases = np.random.default_rng(0).standard_normal((width, _LINES, 1, width))
        lines = np.where(np.eye(width)[:, None, None], self._nodes[:, None], bases)
        self._lines = torch.from_numpy(lines.reshape(1, -1, width))
        self._orders: tuple[int, ...] = ()

    def __call__(self, t: float, state: State) -> Moments:
        field_map = self.field_map(state)
        # The lowest orders may only mean that the rule was at rest.
        if self._calls % _CALLS_BETWEEN_CHOICES_OF_ORDER == 0 or max(self._orders) == _ORDERS[0]:
            self._choose_grid(t, state, field_map)
        self._calls += 1
        points, weights = self._grid
        return self.moments(field_map, points, weights, self.answers(t, state, field_map, points))

    def near(self, t: float, state: State) -> tuple[Averages, float]:
        """One grid for all states nearby. It is chosen a little away, where f is not 0."""
        aside = np.diag(1e-6 * state.Q + 1e-12)
        state = State(state.coordinates, state.scatter + aside, state.scalars)
        self._choose_grid(t, state, self.field_map(state))
        return FixedCloud(self.probe, *(part.numpy() for part in self._grid)).near(t, state)

    def _unsettled(self, t: float, state: State, field_map: FieldMap) -> np.ndarray:
        """Which orders are too low for each axis, by integrals along random lines."""
        answers = self.answers(t, state, field_map, self._lines).numpy()
        shape = (self.views, self.probe.width, _LINES, len(self._nodes), self.rows)
        f, *extras = answers.reshape(-1, *shape).swapaxes(-1, -2)
        terms = np.stack([f * self._nodes, f, f * f, *extras]) * self._weights
        integrals = np.add.reduceat(terms, np.cumsum((0, *_ORDERS[:-1])), -1)
        scales = np.abs(terms[..., -_ORDERS[-1] :]).sum(-1).mean((1, 2, 3, 4))
        errors = np.abs(integrals - integrals[..., -1:]).mean((1, 3, 4))
        unsettled = (errors > self.tolerance * scales[:, None, None]).any(0)
        if unsettled[:, -2].any():
            raise Unresolved("it varies too quickly")
        return unsettled

    def _choose_grid(self, t: float, state: State, field_map: FieldMap) -> None:
        unsettled = self._unsettled(t, state, field_map)
        needed = np.logical_or.accumulate(unsettled[:, ::-1], 1).sum(1)
        orders = tuple(_ORDERS[index] for index in needed)
        if orders != self._orders:
            most = _LARGEST_PRODUCT / self.views
            points, weights = cubature.product_grid(orders, 1e-4 * self.tolerance, most)
            self._grid = torch.from_numpy(points[None]), torch.from_numpy(weights[None])
            self._orders = orders


class PolynomialAverages(FixedCloud):
    """Exact averages of a rule of degree 3 or less in its fields and normals."""

    @staticmethod
    def suits(probe: RuleProbe) -> bool:
        return exact_level([probe], probe.width, len(probe.shown)) is not None

    def __init__(self, probe: RuleProbe, spec: QuadratureSpec) -> None:
        level = exact_level([probe], probe.width, len(probe.shown))
        assert level is not None
        points, weights = cubature.sparse_grid(probe.width, level)
        super().__init__(probe, points[None], weights[None])


def exact_level(probes: Sequence[RuleProbe], width: int, copies: int) -> int | None:
    """The level of a sparse grid that is exact for these rules, if `copies` of it fit in memory."""
    analyses = [probe.analysis(RANDOM) for probe in probes]
    degree = max(np.inf if analysis is None else analysis.degree for analysis in analyses)
    if degree > _HIGHEST_DEGREE:
        return None
    level = max(1, int(degree))
    fits = cubature.sparse_grid_size(width, level) * width * copies <= _LARGEST_GRID
    return level if fits else None
