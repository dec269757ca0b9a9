"""Follows a model from its start through the sample times, with given averages."""

import copy
from bisect import bisect, insort
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..dynamics.divergence import diverged_since
from ..dynamics.measures import measure
from ..dynamics.model import Model
from ..dynamics.state import State, scaled
from .averages.base import Accuracy, Averages, Visits
from .averages.probe import probes_of
from .batches import Batches
from .budget import Budget, Doubt
from .chart import Chart
from .events import Events
from .flow import Flow, one_at_a_time
from .proofs import held_row_doubts
from .rounding import Nudge, Route, rounding_of
from .snapshot import TheoryState
from .stepping import Stepper, follow
from .twins import Twins
from .velocity import Rows, Velocity

_VISITS, _WAYPOINTS = 6, 200
_JUDGED = ("eps_g", "eps_average", "eps_vote", "eps_mean", "cosine_between")
# Batches follow their map. Many short ones follow an ODE instead, except around the start and
# around each jump of the law.
_FIRST_BATCHES, _MANY_BATCHES, _SHORT_BATCH, _LOOK_AHEAD = 100, 500, 0.1, 4


@dataclass(frozen=True)
class Trajectory:
    states: State  # [t, ...] in the span of the fixed rows; NaN once diverged
    diverged_at: float | None
    end: TheoryState
    are_gone: np.ndarray | None = None  # which learners have diverged by `diverged_at`
    route: Route | None = None  # at `times` and between them
    doubts: tuple[Doubt, ...] = ()
    curves: np.ndarray = field(default_factory=lambda: np.empty(0))  # [t, count]: to be judged by
    names: tuple[str, ...] = ()  # of the curves
    visits: Visits = field(default_factory=list)  # a few places on the way
    method: str = ""  # "analytic" or "numeric"
    error: float = 0.0  # an estimate of the largest absolute error of the curves
    lengths: np.ndarray = field(default_factory=lambda: np.empty(0))  # [t, learners]
    floor: float = 0.0  # below which they have no digits to be judged by
    ways: tuple[int, ...] = (0,)  # for each lesson, how many ways of averaging did not suit it
    points: int = 0  # the size of any cloud of sample points
    note: str | None = None  # why it has states for the first times only; then `end` is not theirs
    chance: np.ndarray | None = None  # [t, rows]: under a covariance, see `ModalChart.chance`

    def deviation(self, other: "Trajectory") -> np.ndarray:
        """How far the curves differ; 0 once either has diverged."""
        return np.nan_to_num(np.abs(self.curves - other.curves))

    def apart_from(self, checks: "list[Trajectory]") -> np.ndarray:
        """For each time of its route, how far the furthest check is."""
        assert self.route is not None
        return np.max([self.route.apart_from(x.route) for x in checks if x.route], 0)

    def first(self, count: int, note: str) -> "Trajectory":
        states, curves = self.states[:count], self.curves[:count]
        return replace(self, states=states, curves=curves, diverged_at=None, note=note)


class _Path(NamedTuple):
    times: np.ndarray
    states: State  # [t, ...] on the chart
    diverged_at: float | None
    visits: Visits


class ODE:
    """A model with its start and its sample times, to be solved with any averages."""

    _velocity = Velocity
    _stepper: Callable[..., Stepper] = Stepper
    _nudge: Nudge | None = None  # of a check

    def __init__(self, model: Model, start: TheoryState, times: np.ndarray, budget: Budget) -> None:
        self.model, self.times, self.budget, self._snapshot = model, times, budget, start
        self.rounding = rounding_of(model, start)
        self._begin_on(chart := self._chart_for(start), start)
        self.start, self.fixed = self.rows.seen(self._first), chart.fixed
        self.probes = probes_of(model, chart.fixed, self.start, budget)
        self._events = Events(self.probes, times[0], times[-1])
        self._edges = [times[0], *self._events.breaks, times[-1]]
        self._twins = Twins(model, self.rows.whole(self._first), self.rounding, self._edges)
        self._diverged = diverged_since(model, self.start)
        self._checks: dict[int, ODE] = {}

    @property
    def earlier_checks(self) -> int:
        """How many the fit before has left to go on with."""
        return len(self._snapshot.checks)

    def check(self, number: int) -> "ODE":
        """The ODE of a check, from 1 on. It starts where that of the fit before has ended."""
        if number not in self._checks:
            earlier = self._snapshot.checks or (self._snapshot,)
            start = earlier[(number - 1) % len(earlier)]
            if not (start.mean.isfinite().all() and np.isfinite(start.scatter).all()):
                start = self._snapshot  # it has diverged a moment before the solution
            self._checks[number] = other = copy.copy(self)
            other._nudge = nudge = Nudge(self.rounding, number)
            other._begin_on(self._chart_for_check(start), start)
            if number > self.earlier_checks:
                first, model = other._first, self.model
                Q = other.rows.whole(first).Q * (other.rows.owners >= 0)
                trains = np.array([learner.trains_readout for learner in model.learners])
                other._first = nudge.of_start(first, Q, trains[model.scalar_owners])
        return self._checks[number]

    def _chart_for(self, start: TheoryState) -> Any:
        return Chart(self.model, start)

    def _chart_for_check(self, start: TheoryState) -> Any:
        return self._chart if start is self._snapshot else self._chart_for(start)

    def _rows_on(self, chart: Any, start: State) -> Rows:
        return Rows(self.model, chart.fixed, start)

    def _chance(self, states: State) -> np.ndarray | None:
        return None

    def _begin_on(self, chart: Any, start: TheoryState) -> None:
        exponents = np.zeros(0) if start.exponents is None else start.exponents
        exponents = _resized(exponents, len(chart.start.coordinates))
        self._chart, self._first = chart, replace(chart.start, exponents=exponents)
        self.rows = self._rows_on(chart, self._first)

    def _flowing(self, pushes: Averages, accuracy: Accuracy) -> tuple[Averages, Accuracy]:
        """The averages of the chart's own states, and how closely to follow them."""
        return pushes, accuracy

    def solve(self, pushes: Averages, accuracy: Accuracy, beside: Route | None) -> Trajectory:
        """A check has its route at the times of the solution's, which it is `beside`."""
        model, breaks, nudged = self.model, self._events.breaks, pushes
        if self._nudge is not None:
            shape = self.start.coordinates[model.student_rows].shape
            nudged = self._nudge.of_pushes(pushes, shape)
        flowing, accuracy = self._flowing(nudged, accuracy)
        first = self._twins.joined(self.times[0], self._first)
        times = np.union1d(self.times, self._some_batches() if beside is None else beside.times)
        if model.batch_size == 1:
            flow = one_at_a_time(model, flowing, len(self.start.scatter))
            path = self._along(flow, accuracy, first, times, breaks)
        else:
            batches = Batches(self.rows, flowing, breaks, beside is not None)
            with np.errstate(all="ignore"):
                path = self._in_batches(batches, accuracy, first, times)
        asked = path.states[np.searchsorted(path.times, self.times)]
        states, end = self._chart.read(asked)
        exponents = _resized(asked.exponents, model.rows)
        states, end = replace(states, exponents=exponents), replace(end, exponents=exponents[-1])
        values = measure(model, states)
        curves = {
            name: values[name].reshape(len(self.times), -1) for name in _JUDGED if name in values
        }
        names = tuple(name for name, part in curves.items() for _ in part.T)
        error = float(np.nan_to_num(values.get("eps_vote_error", 0.0)).max())
        judged = np.hstack([*curves.values()])
        doubts: list[Doubt] = []
        if beside is None:
            doubts += self._twins.doubts(self.rows, self.probes, pushes, path.times, path.states)
            doubts += held_row_doubts(model, self._edges, path.times, path.states)
        found = Trajectory(
            states,
            path.diverged_at,
            end,
            None if path.diverged_at is None else self._latest_gone,
            Route.through(model, path.times, self.rows.seen(path.states)),
            tuple(doubts),
            judged,
            names,
            path.visits,
            error=error,
            lengths=values["l"].reshape(len(self.times), -1),
        )
        return replace(found, chance=self._chance(asked))

    def _has_diverged(self, t: float, state: State) -> bool:
        if (are_gone := self._diverged(t, self.rows.seen(state))).any():
            self._latest_gone = are_gone
        return bool(are_gone.any())

    def _along(
        self,
        flow: Flow,
        accuracy: Accuracy,
        start: State,
        times: np.ndarray,
        breaks: list[float],
        must_stop: Callable[[float, State], bool] = lambda t, state: False,
    ) -> _Path:
        twins = self._twins
        velocity = self._velocity(
            self.rows, lambda t, x: twins.joined(t, flow(t, twins.joined(t, x))), accuracy, start
        )

        def has_ended(t: float, y: np.ndarray) -> bool:
            state = velocity.unpack(y)
            return self._has_diverged(t, state) or must_stop(t, state)

        steps = follow(velocity, times, has_ended, self._events, breaks, False, self._stepper)
        # Some steps from all over, and some from just after events, where the law may be another.
        count = len(steps.middles) - (steps.diverged_at is not None)
        spread = np.linspace(0, count - 1, _VISITS).astype(int)
        after_events = steps.after_events
        if len(after_events) > 2 * _VISITS:
            after_events = (
                np.random.default_rng(0).permutation(after_events)[: 2 * _VISITS].tolist()
            )
        chosen = (steps.middles[i] for i in sorted({*spread, *after_events}) if 0 <= i < count)
        visits = [(t, self.rows.seen(twins.joined(t, velocity.unpack(y)))) for t, y in chosen]
        points = dict(zip(times.tolist(), steps.vectors, strict=True))
        if self._nudge is None and self.model.batch_size == 1:  # the route for the checks
            ends = steps.ends[:: 1 + len(steps.ends) // _WAYPOINTS]
            points = {t: y for t, y in ends if t < times[-1]} | points
        times = np.array(sorted(points))
        states = velocity.with_exponents(np.stack([points[t] for t in times.tolist()]))
        # The ODE keeps a sphere's radius only to its tolerance.
        states = self.rows.on_spheres(twins.along(times, states))
        return _Path(times, states, steps.diverged_at, visits)

    def _some_batches(self) -> np.ndarray:
        """The times at which they end. They stand in for the ends of the ODE's steps."""
        duration, (begin, end) = self.model.batch_size / self.model.size, self.times[[0, -1]]
        if self.model.batch_size == 1 or (count := (end - begin) // duration) < 1:
            return np.empty(0)
        later = np.geomspace(1, count, _WAYPOINTS).round()
        times = (begin // duration + later) * duration
        return times[(times > begin) & (times < end)]

    def _in_batches(
        self, batches: Batches, accuracy: Accuracy, start: State, times: np.ndarray
    ) -> _Path:
        size, each = self.model.size, self.model.batch_size
        counts = np.rint(times * size).astype(np.int64)
        bases = np.maximum(counts // each * each, counts[0])  # the last change before each point
        ends, diverged_at, visits = self._ends_of_batches(
            batches, accuracy, start, np.unique(bases)
        )
        unknown = replace(
            scaled(start, np.full(len(start.coordinates), np.nan)),
            scalars=np.nan * start.scalars,
            exponents=np.zeros(len(start.coordinates)),
        )
        states = []
        for count, base in zip(counts, bases, strict=True):
            state = ends.get(base, unknown)
            # An unfinished batch shows in the teacher's drift, and in the next fit.
            if base in ends and count > base and (self.model.task.drift or count == counts[-1]):
                begin, end = base / size, count / size
                added = batches.added_up(state, begin, end, batches.pieces(begin))
                state = replace(added, exponents=state.exponents)
            states.append(state)
        return _Path(times, State.stack(states), diverged_at, visits)

    def _ends_of_batches(
        self, batches: Batches, accuracy: Accuracy, start: State, wanted: np.ndarray
    ) -> tuple[dict[int, State], float | None, Visits]:
        """The states after these numbers of examples, of which the first is the start."""
        size, each, duration = self.model.size, self.model.batch_size, batches.duration
        stride = duration * self.rows.pace  # how far a batch may move the student
        count, last, is_wanted = int(wanted[0]), int(wanted[-1]), set(wanted.tolist())
        least = _MANY_BATCHES * max(1, 50 * stride) * each if stride <= _SHORT_BATCH else np.inf
        state, found, breaks = start, {count: start}, list(self._events.breaks)
        visits: Visits = []
        while count < last:
            # The ODE looks some batches ahead, and must not see a jump of the law.
            t, passed = count / size, bisect(breaks, count / size)
            calm_since = max([wanted[0] / size, *breaks[:passed][-1:]])
            ahead = (int(x * size // each - _LOOK_AHEAD) * each for x in breaks[passed:])
            stop = min(last, next(ahead, last))
            if t >= calm_since + _FIRST_BATCHES * duration and stop - count > least:
                later = np.r_[wanted[(wanted > count) & (wanted < stop)], stop]
                smooth = accuracy._replace(rounding=max(accuracy.rounding, 1e-15 / duration))
                flow, times = batches.flow(batches.pieces(t)), np.r_[t, later / size]
                switches: list[float] = []
                nears_switch = partial(self._nears_switch, batches, switches)
                path = self._along(flow, smooth, state, times, [], nears_switch)
                if switches:
                    insort(breaks, max(min(switches), t + duration))
                    continue
                visits += path.visits
                reached = ((n, path.states[i]) for i, n in enumerate(later, 1))
                found |= {n: x for n, x in reached if np.isfinite(self.rows.whole(x).Q).all()}
                if path.diverged_at is not None:
                    return found, path.diverged_at, visits
                count, state = stop, found[stop]
                continue
            count = (count // each + 1) * each
            if count >= len(visits) * (last - wanted[0]) / _VISITS + wanted[0]:
                visits.append((t + duration / 2, self.rows.seen(state)))
            moved = batches.ended(batches.added_up(state, t, count / size, batches.pieces(t)))
            state = self._twins.joined(count / size, batches.held(moved, state.exponents))
            if self._has_diverged(count / size, state):
                return found, count / size, visits
            if count in is_wanted:
                found[count] = state
        return found, None, visits

    def _nears_switch(self, batches: Batches, seen: list[float], t: float, state: State) -> bool:
        """Whether the rule is about to switch on Q, R or θ. If so, `seen` gets the time."""
        events = self._events
        if events.depend_on_state and events.lie_between(
            t, self.rows.seen(batches.ahead(t, state, _LOOK_AHEAD))
        ):
            seen.append(t)
            return True
        return False


def _resized(exponents: Any, count: int) -> np.ndarray:
    """A chart and its model have the learners' rows in common, which come first."""
    return np.concatenate([exponents, np.zeros((*exponents.shape[:-1], count))], -1)[..., :count]
