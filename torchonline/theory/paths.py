"""Follows `Equations` from a state: by an ODE solver, or batch by batch."""

from bisect import bisect, insort
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ..dynamics.state import State, scaled
from .averages.base import Accuracy, Visits
from .collocation import CollocationStepper
from .coordinates import LEAST_Q
from .equations import Equations
from .modal.coordinates import ModeCoordinates
from .modal.stiffness import ModalStepper
from .scaled_vector import HELD_BELOW, ScaledVector
from .step import added, multiplied
from .stepping import Stepper, Steps, take_steps

Stop = Callable[[float, State], bool]

_VISITS, _WAYPOINTS = 6, 200
# Many short batches follow an ODE instead of their map, except around the start and around each
# jump of a rule.
_FIRST_BATCHES, _MANY_BATCHES, _SHORT_BATCH, _LOOK_AHEAD = 100, 500, 0.1, 4
# The slope of a curve from its next two or three differences.
_SLOPES = {2: np.array([3, -1]) / 2, 3: np.array([11, -7, 2]) / 6}


class StatePath(NamedTuple):
    """The states that `follow` went through, in the coordinates of the equations."""

    times: np.ndarray
    states: State  # [t, ...], with exponents; NaN after `stopped_at`
    stopped_at: float | None
    visits: Visits  # a few seen states on the way, at which to test the averages
    end: State  # at the last time, or where it stopped; without exponents
    steps: Steps | None = None  # of the ODE solver
    vector: ScaledVector | None = None

    def at(self, t: float) -> State:
        """The state at any time, on the path of an ODE that was followed with `is_dense`."""
        assert self.steps is not None and self.vector is not None
        return self.vector.unpack(self.steps.at(t))


def follow(
    equations: Equations,
    start: State,
    times: Sequence[float] | np.ndarray,
    stop: Stop | None = None,
    *,
    is_dense: bool = False,
    joins_twins: bool = False,
    has_waypoints: bool = False,
    is_check: bool = False,
    is_slow: bool = False,
    is_vectorised: bool = False,
) -> StatePath:
    """The states at `times`, of which the first is that of `start`.

    Args:
        stop: ends the path where it is true. By default, that is where a learner diverges.
        joins_twins: keeps units parallel as `equations.twins` has proved them to stay.
        has_waypoints: adds some times between `times`, so that they cover the whole way.
        is_check: follows batches more crudely, so that it errs more than a solution does.
        is_slow: says that a batch hardly moves the state, so that an ODE serves from the start.
        is_vectorised: says that the averages take many states at once, and do not depend on t.
    """
    follower = _Follower(equations, stop or equations.has_diverged, joins_twins, is_check)
    times = np.asarray(times, float)
    start = follower.joined(times[0], start)
    if not equations.period:
        return follower.by_ode(start, times, is_dense, has_waypoints, is_vectorised)
    with np.errstate(all="ignore"):
        if is_slow:
            return follower.through_batches(start, times, follower.stop, 2, is_dense)
        waypoints = _some_batch_ends(equations.period, times) if has_waypoints else times
        return follower.by_map(start, np.union1d(times, waypoints))


def _some_batch_ends(period: float, times: np.ndarray) -> np.ndarray:
    if (count := (times[-1] - times[0]) // period) < 1:
        return np.empty(0)
    ends = (times[0] // period + np.geomspace(1, count, _WAYPOINTS).round()) * period
    return ends[(ends > times[0]) & (ends < times[-1])]


class _Follower:
    def __init__(self, equations: Equations, stop: Stop, joins_twins: bool, is_check: bool) -> None:
        self._equations, self._coordinates, self.stop = equations, equations.coordinates, stop
        self._twins = equations.twins if joins_twins and equations.twins else None
        self._is_check = is_check

    def joined(self, t: float, state: State) -> State:
        return state if self._twins is None else self._twins.joined(t, state)

    def by_ode(
        self,
        start: State,
        times: np.ndarray,
        is_dense: bool,
        has_waypoints: bool,
        is_vectorised: bool,
    ) -> StatePath:
        equations = self._equations
        vector = self._vector(start, equations.free_rates, equations.accuracy)
        stepper: Callable[..., Stepper | CollocationStepper] = Stepper
        if isinstance(self._coordinates, ModeCoordinates):
            stepper = partial(ModalStepper, self.joined)
        elif is_vectorised and self._twins is None and CollocationStepper.suits(equations):
            stepper = partial(CollocationStepper, self._is_check)
        steps = take_steps(
            vector,
            times,
            lambda t, y: self.stop(t, vector.unpack(y)),
            equations.events,
            equations.events.breaks,
            is_dense,
            stepper,
        )
        return self._path(vector, steps, times, has_waypoints)

    def through_batches(
        self, start: State, times: np.ndarray, stop: Stop, order: int, is_dense: bool = False
    ) -> StatePath:
        """Follows the ODE that passes through the ends of the batches, up to period^order.

        A batch's own length limits how stiff that ODE can be, so modes need no special steps. With
        the order 2 it is stable wherever the map is, however long a batch may be.
        """
        equations = self._equations
        period, pieces = equations.period, equations.pieces(times[0], self._is_check)
        weights = _SLOPES[order] * equations.time_unit / period

        def rates(t: float, state: State) -> State:
            change = equations.batch_change(t, state, pieces)
            slope = multiplied(change, weights[0])
            for k in range(1, order):
                state = added(state, change)
                change = equations.batch_change(t + k * period, state, pieces)
                slope = added(slope, multiplied(change, weights[k]))
            return slope

        accuracy = equations.accuracy
        rounding = max(accuracy.rounding, 1e-15 / period)
        vector = self._vector(start, rates, accuracy._replace(rounding=rounding))
        steps = take_steps(
            vector, times, lambda t, y: stop(t, vector.unpack(y)), equations.events, [], is_dense
        )
        return self._path(vector, steps, times, False)

    def _vector(
        self, start: State, rates: Callable[[float, State], State], accuracy: Accuracy
    ) -> ScaledVector:
        if (twins := self._twins) is None:
            return ScaledVector(self._equations, start, rates, accuracy)
        return ScaledVector(
            self._equations,
            start,
            lambda t, x: twins.joined(t, rates(t, twins.joined(t, x))),
            accuracy,
        )

    def _path(
        self, vector: ScaledVector, steps: Steps, times: np.ndarray, has_waypoints: bool
    ) -> StatePath:
        # Some steps from all over, and some from just after events, where the rule may be another.
        count = len(steps.middles) - (steps.diverged_at is not None)
        spread = [k * (count - 1) // (_VISITS - 1) for k in range(_VISITS)]
        after_events = steps.after_events
        if len(after_events) > 2 * _VISITS:
            shuffled = np.random.default_rng(0).permutation(after_events)
            after_events = shuffled[: 2 * _VISITS].tolist()
        chosen = (steps.middles[i] for i in sorted({*spread, *after_events}) if 0 <= i < count)
        visits = [(t, self._coordinates.seen(self.joined(t, vector.unpack(y)))) for t, y in chosen]

        ends = steps.ends[:: 1 + len(steps.ends) // _WAYPOINTS] if has_waypoints else []
        ends = [(t, y) for t, y in ends if t < times[-1]]
        times, order = np.unique(np.append(times, [t for t, _ in ends]), return_index=True)
        states = vector.with_exponents(np.vstack([steps.vectors, *(y for _, y in ends)])[order])
        states = states if self._twins is None else self._twins.along(times, states)
        # The ODE keeps a sphere's radius only to its tolerance.
        states = self._coordinates.rescaled(states)
        end = replace(states[-1], exponents=None)
        if steps.diverged_at is not None and steps.at_divergence is not None:
            end = self.joined(steps.diverged_at, vector.unpack(steps.at_divergence))
        return StatePath(times, states, steps.diverged_at, visits, end, steps, vector)

    def by_map(self, start: State, times: np.ndarray) -> StatePath:
        equations, model, rows = self._equations, self._equations.model, self._coordinates.rows
        counts = [round(t * model.size) for t in times.tolist()]
        # The weights last changed at these numbers of examples.
        bases = [max(count - count % model.batch_size, counts[0]) for count in counts]
        if start.exponents is None:
            start = replace(start, exponents=np.zeros(rows))
        found, stopped_at, visits, end = self._batch_ends(start, sorted(set(bases)))
        unknown = replace(multiplied(start, np.nan), exponents=np.zeros(rows))
        states = []
        for count, base in zip(counts, bases, strict=True):
            state = found.get(base, unknown)
            # An unfinished batch shows in the teacher's drift, and in the next fit.
            if base in found and count > base and (model.task.drift or count == counts[-1]):
                t, duration = base / model.size, (count - base) / model.size
                later = equations.gathered(t, state, duration, equations.pieces(t, self._is_check))
                state = replace(later, exponents=state.exponents)
            states.append(state)
        end = states[-1] if stopped_at is None else end
        return StatePath(
            times, State.stack(states), stopped_at, visits, replace(end, exponents=None)
        )

    def _batch_ends(
        self, state: State, wanted: list[int]
    ) -> tuple[dict[int, State], float | None, Visits, State]:
        """The states after the `wanted` numbers of examples, of which the first is the start.

        It also gives the time at which it had to stop, some visits, and the last state.
        """
        equations, coordinates = self._equations, self._coordinates
        size, each, period = equations.model.size, equations.model.batch_size, equations.period
        count, last, is_wanted = wanted[0], wanted[-1], set(wanted)
        fewest = fewest_batches_for_ode(equations) * each
        found, breaks = {count: state}, list(equations.events.breaks)
        visits: Visits = []
        while count < last:
            # The ODE looks some batches ahead, and must not see a jump of the rule.
            t, passed = count / size, bisect(breaks, count / size)
            calm_since = max([wanted[0] / size, *breaks[passed - 1 : passed]])
            ahead = (
                int(x * size // each - _LOOK_AHEAD) * each for x in breaks[passed : passed + 1]
            )
            until = min(last, next(ahead, last))
            if t >= calm_since + _FIRST_BATCHES * period and until - count > fewest:
                later = [*(n for n in wanted if count < n < until), until]
                switches: list[float] = []
                times = np.array([count, *later], float) / size
                stop, order = partial(self._must_stop, switches), 2 if self._is_check else 3
                path = self.through_batches(state, times, stop, order)
                if switches:
                    insort(breaks, max(min(switches), t + period))
                    continue
                visits += path.visits
                reached = ((n, path.states[i]) for i, n in enumerate(later, 1))
                found |= {n: x for n, x in reached if np.isfinite(coordinates.euclidean(x).Q).all()}
                if path.stopped_at is not None:
                    return found, path.stopped_at, visits, path.end
                count, state = until, found[until]
                continue
            left = each - count % each
            count += left
            if count >= len(visits) * (last - wanted[0]) / _VISITS + wanted[0]:
                visits.append((t + period / 2, coordinates.seen(state)))
            pieces = equations.pieces(t, self._is_check)
            moved = equations.after_batch(t, state, pieces, left / size)
            state = self.joined(count / size, self._with_exponents(moved, state.exponents))
            if self.stop(count / size, state):
                return found, count / size, visits, state
            if count in is_wanted:
                found[count] = state
        return found, None, visits, state

    def _with_exponents(self, state: State, before: np.ndarray | None) -> State:
        """Keeps a vanishing row at `LEAST_Q`, given the exponents that it had `before` a batch."""
        Q = self._coordinates.longest_Q(state)
        if Q.min() >= HELD_BELOW:
            return State(state.coordinates, state.scatter, state.scalars, None, np.zeros(len(Q)))
        assert before is not None
        exponents = np.where((Q > 0) & (Q < HELD_BELOW), before, 0)
        held = np.minimum(exponents + np.log(np.where(Q > 0, Q, 1) / LEAST_Q) / 2, 0)
        return replace(scaled(state, np.exp(exponents - held)), exponents=held)

    def _must_stop(self, switches: list[float], t: float, state: State) -> bool:
        """`stop`, or whether a rule is about to switch on Q, R or θ. `switches` gets that time."""
        equations = self._equations
        if self.stop(t, state):
            return True
        if not equations.events.depend_on_state:
            return False
        states = [state]
        for k in range(_LOOK_AHEAD):
            states.append(equations.after_batch(t + k * equations.period, states[-1], 1))
        if is_near := equations.events.lie_between(t, self._coordinates.seen(State.stack(states))):
            switches.append(t)
        return is_near


def fewest_batches_for_ode(equations: Equations) -> float:
    """How many batches make an ODE cheaper than their map; infinite if they are too long for it."""
    stride = equations.period * equations.coordinates.pace  # how far a batch may move a student
    return _MANY_BATCHES * max(1, 50 * stride) if stride <= _SHORT_BATCH else np.inf
