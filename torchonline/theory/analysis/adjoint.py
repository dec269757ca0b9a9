"""How the objective at the final time depends on each knot of a schedule.

The equations' rates are F₀ + a F₁ + a² F₂ in the factor a. The adjoint is the gradient of the
objective's logarithm with respect to the state at an earlier time. It follows the transposed
Jacobian backwards, so one trajectory gives the effect of every knot.

The Jacobian is taken only along the few directions in which the state moves. That keeps the cost
low for the many modes of a covariance, and for symmetric models such as ensembles.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from ...dynamics.state import State
from ..averages.base import Averages, Moments
from ..equations import Equations
from ..jacobian import CENTRAL, FORWARD, differences
from ..paths import StatePath, follow
from ..step import added

# Gives the mean and the mean square of the factor, over the examples of one step at the time t.
Factor = Callable[[float], tuple[float, float]]

_SUBSTEPS = 6  # of the adjoint in each cell
_FEWEST_SHORT_BATCHES = 8  # that are worth interpolating between
_FEW_ENTRIES = 4  # up to this size, the Jacobian is taken along every entry
_WEAKEST_DIRECTION = 3e-3  # over the number of cells; a singular value, as a share of the largest
_ROUNDING = 1e-6  # a term below this share of the rates gives no direction of its own
_STEP_OF_A_FACTOR, _STEP_OF_THE_END = 0.05, 1e-4  # relative steps of finite differences
_GAUSS_POINTS, _GAUSS_WEIGHTS = np.polynomial.legendre.leggauss(3)


class Effects(NamedTuple):
    """Multiplying a knot by r adds first (r − 1) + second (r² − 1) to the objective's logarithm."""

    first: np.ndarray
    second: np.ndarray

    @staticmethod
    def measured(up: np.ndarray, down: np.ndarray, step: float) -> "Effects":
        """The effects, given the changes that r = 1 + `step` and r = 1 − `step` make."""
        second = (up + down) / (2 * step * step)
        return Effects((up - down) / (2 * step) - 2 * second, second)

    @property
    def gradient(self) -> np.ndarray:
        """The gradient with respect to the logarithms of the knots."""
        return self.first + 2 * self.second

    def gain(self, most: np.ndarray) -> float:
        """What is left to gain, if each knot takes its best r between ½ and 2, up to `most`."""
        first, second, most = self.first, self.second, np.fmin(most, 2)
        best = np.where(second > 0, -first / np.where(second > 0, 2 * second, 1), 0.5)
        r = np.stack([best.clip(0.5, most), most])
        return float(-(first * (r - 1) + second * (r * r - 1)).min(0).clip(max=0).sum())


class ScheduleProblem:
    """Equations in which a factor multiplies f and g of some learners, and what is to be minimised.

    A schedule is given as `logs`: the logarithms of the values of `Knots`.

    Args:
        are_scheduled: a flag for each learner.
        objective: gives the variable to minimise, for the one state at `t_max`.
        tolerance: the share of the objective to which schedules have to be told apart.
    """

    def __init__(
        self,
        equations: Equations,
        t_max: float,
        are_scheduled: np.ndarray,
        objective: Callable[[State], float],
        tolerance: float,
    ) -> None:
        self.equations, self.t_max, self.objective = equations, t_max, objective
        model, self.are_scheduled = equations.model, are_scheduled
        self._units = are_scheduled[model.row_owners[model.student_rows]]
        self._readouts = np.zeros(model.own_scalars.stop, bool)
        for index in np.flatnonzero(are_scheduled).tolist():
            self._readouts[model.readout_of(index)] = True
        self._is_everyone = bool(are_scheduled.all())
        accuracy = equations.averages.accuracy
        enough = max(accuracy.tolerance, min(tolerance / 3000, 1e-5))
        accuracy = accuracy._replace(tolerance=enough, is_rough=True)
        self._for_trials = equations.using(equations.averages, accuracy)

    def follow(self, logs: np.ndarray, times: np.ndarray) -> StatePath:
        equations = self.scheduled(self._for_trials, self.factor(logs))
        # The proof that twins stay parallel holds only if they all have the same factor.
        return follow(equations, equations.coordinates.start, times, joins_twins=self._is_everyone)

    def state_at(self, t: float, y: np.ndarray) -> State:
        """The state of a vector, with twins joined as they are in `follow`."""
        state = self.equations.coordinates.unpack(y)
        return self.equations.twins.joined(t, state) if self._is_everyone else state

    def passes_switch(self, path: StatePath) -> bool:
        """Whether a rule switches on Q, R or θ alone somewhere on the path."""
        equations = self.equations
        return equations.events.lie_between(self.t_max, equations.coordinates.seen(path.states))

    def places(self, knots: int) -> np.ndarray:
        """ln(1 + t) of each knot."""
        return np.linspace(0, math.log1p(self.t_max), knots)

    def factor(self, logs: np.ndarray) -> Factor:
        """The schedule as a function. With batches it averages over a batch, or a piece of one."""
        places, equations = self.places(len(logs)), self.equations
        times = np.expm1(places)

        def at_one_time(t: float) -> tuple[float, float]:
            return (value := math.exp(np.interp(math.log1p(t), places, logs))), value * value

        def over_a_piece(t: float) -> tuple[float, float]:
            half = equations.period / equations.pieces(t) / 2
            first, last = max(t - half, 0), t + half
            edges = np.array([first, *times[slice(*times.searchsorted((first, last)))], last])
            widths = (edges[1:] - edges[:-1])[:, None] / 2
            points = edges[:-1, None] + widths * (1 + _GAUSS_POINTS)
            values = np.exp(np.interp(np.log1p(points), places, logs))
            weighted = values * widths * (_GAUSS_WEIGHTS / (last - first))
            return weighted.sum(), (weighted * values).sum()

        return over_a_piece if equations.period and len(logs) > 1 else at_one_time

    def scheduled(self, equations: Equations, factor: Factor) -> Equations:
        """A copy of the `equations` with this factor."""
        return equations.adjusted(lambda own: lambda t, x: self._scaled(own(t, x), *factor(t)))

    def _scaled(self, moments: Moments, mean: float, square: float) -> Moments:
        drift, response, noise, g, mixing = moments
        g = np.where(self._readouts, mean * g, g) if g.size else g
        if self._is_everyone:
            return Moments(mean * drift, mean * response, square * noise, g, mixing)
        column = np.where(self._units, mean, 1.0)[:, None]
        products = np.where(self._units & self._units[:, None], square, column * column.T)
        return Moments(column * drift, column * response, products * noise, g, mixing)


class _Node(NamedTuple):
    """A point of the trajectory at which the equations are linearised."""

    t: float
    factor: float  # the largest nearby
    y: np.ndarray
    equations: Equations  # without the factor, and smooth around y
    step: float  # of finite differences, relative to `sizes`
    sizes: np.ndarray  # of each entry; in these units the adjoint changes slowly
    terms: Callable[[np.ndarray], np.ndarray]  # gives F₀, F₁ and F₂ at any y
    here: np.ndarray  # their values at this y


class _Directions(NamedTuple):
    """The directions in which the state moves. Each lies within one part of the vector."""

    directions: np.ndarray  # [count, entries]
    duals: np.ndarray  # [count, entries]: these give a vector's components
    inverse_sizes: np.ndarray  # [count, entries]: infinite outside the direction's part

    def units(self, sizes: np.ndarray) -> np.ndarray:
        """The size of a change along each direction, from that of each entry."""
        return (sizes * self.inverse_sizes).min(1)


class Adjoint:
    """Gives the `Effects` of a schedule from its path through `times`.

    The equations are linearised at the edges of `cells` that are evenly spaced in ln(1 + t), and
    interpolated between them. The first batches may be longer than half a cell. The factor changes
    within those, so they are differentiated one by one.
    """

    def __init__(self, problem: ScheduleProblem, cells: int) -> None:
        self._problem, self.cells, t_max = problem, cells, problem.t_max
        model, period = problem.equations.model, problem.equations.period
        width = math.log1p(t_max) / cells
        # The cells reach from the end of the long batches to the time when the weights last change.
        self._long_batches, begin, self._end = 0, 0.0, t_max
        if period:
            count = round(t_max * model.size) // model.batch_size
            long = max(0, math.ceil(2 / width - 1 / period))
            self._long_batches = long if count - long > _FEWEST_SHORT_BATCHES else count
            begin, self._end = self._long_batches * period, count * period
        first, last = math.log1p(begin), math.log1p(self._end)
        cells = max(round((last - first) / width), 4) if last > first else 0
        edges = np.expm1(np.linspace(first, last, _SUBSTEPS * cells + 1))
        nodes = edges[::_SUBSTEPS].copy()
        nodes[0] = begin or max(nodes[1] / 4, period)  # the start itself may be singular
        nodes = nodes.clip(max=self._end - period if period else t_max * (1 - 1e-12))
        if period:
            nodes, edges = (np.unique(np.rint(x / period)) * period for x in (nodes, edges))
        self._node_times = np.union1d(period * np.arange(self._long_batches), nodes)
        self._edges, self.times = edges, np.union1d(self._node_times, [0, self._end, t_max])

    def effects(self, path: StatePath, logs: np.ndarray) -> Effects:
        nodes = list(self._nodes(path, logs))
        basis, long = self._basis(nodes), self._long_batches
        adjoint, effects = self._at_end(path, basis), np.zeros((2, len(logs)))
        if not adjoint.size:  # the rule does not act
            return Effects(*effects)
        if nodes[long:]:
            adjoint, effects = self._through_cells(adjoint, basis, nodes[long:], logs)
        for node in reversed(nodes[:long]):
            adjoint, own = self._through_batch(adjoint, basis, node, logs)
            effects += own
        return Effects(*effects)

    def _nodes(self, path: StatePath, logs: np.ndarray) -> Iterator[_Node]:
        from scipy.ndimage import maximum_filter1d

        equations, factor = self._problem.equations, self._problem.factor(logs)
        values = [factor(t + equations.period / 2)[0] for t in self._node_times]
        # F₁ and F₂ are interpolated between nodes, so they need digits for the factors nearby.
        nearby = maximum_filter1d(values, 5)
        for t, value, largest in zip(self._node_times, values, nearby, strict=True):
            y, state, gaps = self._point(path, t)
            smooth = equations.near(t, state).adjusted(_remembering)
            # A pupil's gap is a small difference of the scatter that it shares with its tutor.
            rounding = 1e-16 * (equations.coordinates.seen(state).spread / gaps**2).max()
            step = (smooth.roughness + smooth.blur(state) + rounding) ** 0.5
            sizes = equations.coordinates.entry_sizes(gaps, gaps, state)
            terms = self._terms(smooth, t, value, _STEP_OF_A_FACTOR * largest)
            yield _Node(t, largest, y, smooth, step, sizes, terms, terms(y))

    def _point(self, path: StatePath, t: float) -> tuple[np.ndarray, State, np.ndarray]:
        """The vector and the state at one of the `times`, and the gaps of `Coordinates.gaps`.

        The gaps are averaged over each learner's rows.
        """
        coordinates = self._problem.equations.coordinates
        y = coordinates.pack(path.states[path.times.searchsorted(t)])
        state, same = coordinates.unpack(y), coordinates.owners == coordinates.owners[:, None]
        squares = same @ coordinates.gaps(coordinates.seen(state)) ** 2 / same.sum(1)
        return y, state, np.sqrt(squares) + 1e-60

    def _terms(
        self, equations: Equations, t: float, value: float, change: float
    ) -> Callable[[np.ndarray], np.ndarray]:
        """A function of y that gives `[3, entries]`: F₀, F₁ and F₂, from three factors.

        The factors are close to `value`, since a batch on a sphere is not exactly quadratic.
        """
        coordinates, factors = equations.coordinates, value + change * np.array([-1.0, 0, 1])
        each = [self._problem.scheduled(equations, partial(_constant, x)) for x in factors.tolist()]
        to_powers = np.linalg.inv(np.vander(factors / change, increasing=True))
        to_powers /= change ** np.arange(3)[:, None]

        def terms(y: np.ndarray) -> np.ndarray:
            state = self._problem.state_at(t, y)
            return to_powers @ coordinates.pack(State.stack([x.rates(t, state) for x in each]))

        return terms

    def _basis(self, nodes: list[_Node]) -> _Directions:
        """Directions that span the rates at all nodes, in each part that the factor acts on."""
        coordinates = self._problem.equations.coordinates
        ones = np.ones(coordinates.rows)
        sizes = coordinates.entry_sizes(ones, ones, coordinates.start)
        rates = np.array([x.here * x.factor ** np.arange(3)[:, None] for x in nodes]) / sizes
        axes, masks = [], []
        for is_inside in self._parts():
            if coordinates.size <= _FEW_ENTRIES:
                own = np.eye(coordinates.size)[is_inside]
            else:
                own = _main_axes(rates, is_inside, _WEAKEST_DIRECTION / self.cells)
            axes.append(own)
            masks += [is_inside] * len(own)
        vectors = np.concatenate(axes)
        inverse_sizes = np.where(np.reshape(masks, vectors.shape), 1 / sizes, np.inf)
        return _Directions(vectors * sizes, vectors / sizes, inverse_sizes)

    def _parts(self) -> Iterator[np.ndarray]:
        """Masks of the entries that scale alike: a learner's coordinates, a pair's scatter, or θ.

        The factor cannot change a scheduled learner's tutors, so their parts are left out.
        """
        equations = self._problem.equations
        start, owners = equations.coordinates.start, equations.coordinates.owners
        moves = equations.model.depends_on @ self._problem.are_scheduled
        pairs = 2 + len(moves) * (1 + owners[:, None]) + owners
        labels = State(
            np.broadcast_to((moves[owners] * (2 + owners))[:, None], start.coordinates.shape),
            np.broadcast_to((moves[owners] | moves[owners, None]) * pairs, start.scatter.shape),
            moves[equations.model.scalar_owners].astype(int),
        )
        packed = equations.coordinates.pack(labels)
        return (packed == label for label in np.unique(packed[packed > 0]))

    def _at_end(self, path: StatePath, basis: _Directions) -> np.ndarray:
        """The adjoint at the time when the weights last change, along the basis."""
        problem, equations = self._problem, self._problem.equations

        def log_objective(y: np.ndarray) -> np.ndarray:
            state = problem.state_at(self._end, y)
            if equations.model.task.drift:  # in an unfinished batch, only the teacher moves
                state = added(state, equations.step.drifting(state, problem.t_max - self._end))
            return np.log(problem.objective(state))

        y, state, gaps = self._point(path, self._end)
        steps = _STEP_OF_THE_END * basis.units(equations.coordinates.entry_sizes(gaps, gaps, state))
        return differences(log_objective, y, steps[:, None] * basis.directions, CENTRAL) / steps

    def _through_cells(
        self, adjoint: np.ndarray, basis: _Directions, nodes: list[_Node], logs: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The adjoint at the first edge, and the effects of the factor after it."""
        from scipy.interpolate import make_interp_spline

        period, edges, size = self._problem.equations.period, self._edges, len(adjoint)
        units, sampled = np.array([basis.units(node.sizes) for node in nodes]), []
        for node, own in zip(nodes, units, strict=True):
            steps = node.step * own[:, None] * basis.directions
            slopes = differences(node.terms, node.y, steps, FORWARD, node.here) / node.step
            # For each of F₀, F₁ and F₂: its Jacobian, and then itself as a last column.
            columns = np.concatenate([slopes, node.here[None]]) @ basis.duals.T / own
            sampled.append(np.moveaxis(columns, 0, -1))

        def interpolated(values: np.ndarray, times: np.ndarray) -> np.ndarray:
            places = np.log1p([node.t for node in nodes])
            return make_interp_spline(places, values, min(3, len(nodes) - 1))(np.log1p(times))

        middles, lengths = (edges[1:] + edges[:-1]) / 2, np.diff(edges)
        knots = self._problem.places(len(logs))
        hats = np.array([np.interp(np.log1p(middles), knots, row) for row in np.eye(len(logs))])
        weights = np.exp(logs @ hats)[:, None] ** np.arange(3) * lengths[:, None]
        values = interpolated(np.array(sampled), middles - period / 2) * weights[..., None, None]
        log_units = interpolated(np.log(units), edges)
        batches = np.rint(lengths / period).astype(int) if period else None
        propagators = _propagators(values[..., :-1].sum(1), np.diff(log_units, axis=0), batches)

        adjoint, means = adjoint * np.exp(log_units[-1]), []
        for propagator in propagators[::-1]:
            both = adjoint @ propagator
            adjoint = both[:size]
            means.append(both[size:])
        effects = np.einsum("si,ski->ks", means[::-1], values[:, 1:, :, -1])
        return adjoint / np.exp(log_units[0]), effects @ hats.T

    def _through_batch(
        self, adjoint: np.ndarray, basis: _Directions, node: _Node, logs: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The adjoint before one long batch, and the effects of the factor within it."""
        problem, period, h = self._problem, node.equations.period, _STEP_OF_A_FACTOR / 10
        weights, effects = period * adjoint @ basis.duals, np.zeros((2, len(logs)))

        def change(logs: np.ndarray, y: np.ndarray) -> np.ndarray:
            equations = problem.scheduled(node.equations, problem.factor(logs))
            rates = equations.rates(node.t, problem.state_at(node.t, y))
            return weights @ equations.coordinates.pack(rates)

        here = change(logs, node.y)
        first, last = np.log1p([node.t, node.t + period]) / problem.places(len(logs))[1]
        for knot in range(int(first), min(math.ceil(last) + 1, len(logs))):
            shift = np.arange(len(logs)) == knot
            up, down = (change(logs + shift * math.log1p(x), node.y) - here for x in (h, -h))
            effects[:, knot] = Effects.measured(up, down, h)
        if not node.t:  # the start may be singular, and nothing comes before it
            return adjoint, effects
        steps = node.step * basis.units(node.sizes)
        slopes = differences(
            partial(change, logs), node.y, steps[:, None] * basis.directions, FORWARD, here
        )
        return adjoint + slopes / steps, effects


def _constant(value: float, t: float) -> tuple[float, float]:
    return value, value * value


def _remembering(averages: Averages) -> Averages:
    """The same averages, computed only once for a state that is tried with several factors."""
    known: dict[tuple[float | bytes, ...], Moments] = {}

    def remembered(t: float, state: State) -> Moments:
        key = t, state.coordinates.tobytes(), state.scatter.tobytes(), state.scalars.tobytes()
        if key not in known:
            known[key] = averages(t, state)
        return known[key]

    return remembered


def _main_axes(terms: np.ndarray, is_inside: np.ndarray, weakest: float) -> np.ndarray:
    """Orthonormal rows that span the `terms`, `[nodes, 3, entries]`, within the marked entries.

    All terms count alike, except those so small beside their node's largest that they are rounding.
    """
    own = terms[..., is_inside]
    norms = np.linalg.norm(own, axis=-1, keepdims=True)
    own = np.concatenate(own / (norms + _ROUNDING * norms.max(1, keepdims=True) + 1e-300))
    _, strengths, axes = np.linalg.svd(own, full_matrices=False)
    found = np.zeros(((strengths > weakest * strengths[0]).sum(), len(is_inside)))
    found[:, is_inside] = axes[: len(found)]
    return found


def _propagators(
    jacobians: np.ndarray, stretches: np.ndarray, batches: np.ndarray | None
) -> np.ndarray:
    """`[substeps, size, 2 size]`: what multiplies the adjoint over a substep, and its mean there.

    Each Jacobian is multiplied by its substep's length. The logarithms of the units grow by the
    `stretches` meanwhile. A substep of a map has this many `batches`.
    """
    size = stretches.shape[1]
    identity, both = np.eye(size), np.zeros((len(stretches), 2 * size, 2 * size))
    if batches is None:
        both[:, :size, :size] = jacobians - stretches[:, None] * identity
        both[:, :size, size:] = identity
        return torch.from_numpy(both).matrix_exp().numpy()[:, :size]
    counts = batches[:, None, None]
    shrink = np.exp(-stretches[..., None] / counts)
    both[:, :size, :size] = shrink * (identity + jacobians / counts)
    both[:, :size, size:], both[:, size:, size:] = shrink * identity / counts, identity
    return np.array([*map(np.linalg.matrix_power, both, batches)])[:, :size]
