"""Follows a process from its start through the sample times, with given averages."""

from bisect import bisect, insort
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..dynamics.divergence import diverged_since
from ..dynamics.measures import measure
from ..dynamics.process import Process
from ..dynamics.state import State
from .averages.base import Averages
from .averages.probing import Visits
from .batches import Batches
from .budget import Budget
from .chart import Chart
from .events import Events
from .flow import Flow, one_at_a_time
from .pupil import pupils_of
from .snapshot import Snapshot
from .stepping import Stepper, follow
from .twins import Twins
from .velocity import Accuracy, Rows, Velocity

_VISITS = 6
_JUDGED = ("eps_g", "eps_average", "eps_vote", "eps_mean", "cosine_between")
# Batches follow their map. Many short ones follow an ODE instead, except around the start and
# around each jump of the law.
_FIRST_BATCHES, _MANY_BATCHES, _SHORT_BATCH, _LOOK_AHEAD = 100, 500, 0.1, 4


@dataclass(frozen=True)
class Trajectory:
    states: State  # [t, ...] in the span of the fixed rows; NaN once diverged
    diverged_at: float | None
    end: Snapshot
    curves: np.ndarray = field(default_factory=lambda: np.empty(0))  # [t, count]: to be judged by
    names: tuple[str, ...] = ()  # of the curves
    visits: Visits = field(default_factory=list)  # a few places on the way
    method: str = ""  # "analytic" or "numeric"
    error: float = 0.0  # an estimate of the largest absolute error of the curves
    ways: tuple[int, ...] = (0,)  # for each lesson, how many ways of averaging did not suit it
    points: int = 0  # the size of any cloud of sample points
    note: str | None = None  # why it has states for the first times only; then `end` is not theirs
    chance: np.ndarray | None = None  # [t, rows]: under a covariance, see `ModalChart.chance`

    def deviation(self, other: "Trajectory") -> np.ndarray:
        """How far the curves differ; 0 once either has diverged."""
        return np.nan_to_num(np.abs(self.curves - other.curves))


class _Path(NamedTuple):
    states: State  # [t, ...] on the chart
    diverged_at: float | None
    visits: Visits


class ODE:
    """A process with its start and its sample times, to be solved with any averages."""

    _velocity = Velocity
    _stepper: Callable[..., Stepper] = Stepper

    def __init__(
        self, process: Process, start: Snapshot, times: np.ndarray, budget: Budget
    ) -> None:
        self.process, self.times, self.budget = process, times, budget
        chart = self._chart_for(start)
        self._twins = Twins(process, self._rows_on(chart, chart.start).whole(chart.start))
        self._begin_on(chart)
        self.start, self.fixed = self.rows.seen(self._first), chart.fixed
        self.pupils = pupils_of(process, chart.fixed, self.start, budget)
        self._events = Events(self.pupils, times[0], times[-1])
        self._diverged = diverged_since(process, self.start)

    def _chart_for(self, start: Snapshot) -> Any:
        return Chart(self.process, start)

    def _rows_on(self, chart: Any, start: State) -> Rows:
        return Rows(self.process, chart.fixed, start)

    def _chance(self, states: State) -> np.ndarray | None:
        return None

    def _begin_on(self, chart: Any) -> None:
        self._chart, self._first = chart, self._twins.joined(chart.start)
        self.rows = self._rows_on(chart, self._first)

    def solve(self, pushes: Averages, accuracy: Accuracy, is_check: bool) -> Trajectory:
        process, breaks = self.process, self._events.breaks
        if process.batch_size == 1:
            flow = one_at_a_time(process, pushes, len(self.start.scatter))
            path = self._along(flow, accuracy, self._first, self.times, breaks)
        else:
            with np.errstate(all="ignore"):
                path = self._in_batches(Batches(self.rows, pushes, breaks, is_check), accuracy)
        states, end = self._chart.read(path.states)
        values = measure(process, states)
        curves = {
            name: values[name].reshape(len(self.times), -1) for name in _JUDGED if name in values
        }
        names = tuple(name for name, part in curves.items() for _ in part.T)
        error = float(np.nan_to_num(values.get("eps_vote_error", 0.0)).max())
        judged = np.hstack([*curves.values()])
        found = Trajectory(states, path.diverged_at, end, judged, names, path.visits, error=error)
        return replace(found, chance=self._chance(path.states))

    def _has_diverged(self, t: float, state: State) -> bool:
        return bool(self._diverged(t, self.rows.seen(state)).any())

    def _along(
        self,
        flow: Flow,
        accuracy: Accuracy,
        start: State,
        times: np.ndarray,
        breaks: list[float],
        must_stop: Callable[[float, State], bool] = lambda t, state: False,
    ) -> _Path:
        joined = self._twins.joined
        velocity = self._velocity(
            self.rows, lambda t, state: flow(t, joined(state)), accuracy, start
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
        visits = [(t, self.rows.seen(joined(velocity.unpack(y)))) for t, y in chosen]
        # The ODE keeps a sphere's radius only to its tolerance.
        states = self.rows.on_spheres(joined(velocity.unpack(steps.vectors)))
        return _Path(states, steps.diverged_at, visits)

    def _in_batches(self, batches: Batches, accuracy: Accuracy) -> _Path:
        size, each = self.process.size, self.process.batch_size
        counts = np.rint(self.times * size).astype(np.int64)
        bases = np.maximum(counts // each * each, counts[0])  # the last change before each point
        ends, diverged_at, visits = self._ends_of_batches(batches, accuracy, np.unique(bases))
        unknown = State(
            *(np.full_like(part, np.nan) for part in list(vars(self._first).values())[:3])
        )
        states = []
        for count, base in zip(counts, bases, strict=True):
            state = ends.get(base, unknown)
            # An unfinished batch shows in the teacher's drift, and in the next fit.
            if (
                base in ends
                and count > base
                and (self.process.problem.drift or count == counts[-1])
            ):
                state = batches.added_up(
                    state, base / size, count / size, batches.pieces(base / size)
                )
            states.append(state)
        return _Path(State.stack(states), diverged_at, visits)

    def _ends_of_batches(
        self, batches: Batches, accuracy: Accuracy, wanted: np.ndarray
    ) -> tuple[dict[int, State], float | None, Visits]:
        """The states after these numbers of examples, of which the first is the start."""
        size, each, duration = self.process.size, self.process.batch_size, batches.duration
        stride = duration * self.rows.pace  # how far a batch may move the student
        count, last, is_wanted = int(wanted[0]), int(wanted[-1]), set(wanted.tolist())
        least = _MANY_BATCHES * max(1, 50 * stride) * each if stride <= _SHORT_BATCH else np.inf
        state, found, breaks = self._first, {count: self._first}, list(self._events.breaks)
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
            state = batches.added_up(state, t, count / size, batches.pieces(t))
            state = self._twins.joined(batches.held(batches.ended(state)))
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
