"""One fit in progress: an engine, the points still to sample, and those recorded."""

import math
import time

import numpy as np

from ..dynamics.divergence import divergence_test
from ..dynamics.groups import with_learners_at, without_learners
from ..dynamics.measures import as_answering, measure, with_exponent
from ..dynamics.model import Model
from ..dynamics.state import State
from ..dynamics.variables import Values
from ..engines.base import Engine
from . import measurement
from .history import History
from .schedule import Pace, Schedule

_NUMBERS_IN_CHUNK = 2**21
MOST_STATE_NUMBERS = 2**24


def recorded_memory(model: Model, replicas: int, points: int) -> int:
    """How many numbers of a rule's state each point records: all, or none if they are too many."""
    size = 0 if model.memory_shape is None else math.prod(model.memory_shape)
    return size if size * replicas * points <= MOST_STATE_NUMBERS else 0


class Fit:
    def __init__(
        self,
        engine: Engine,
        schedule: Schedule,
        test_size: int,
        largest_start: np.ndarray,
        dead: np.ndarray,
    ) -> None:
        self.engine, self.schedule, self.model = engine, schedule, engine.model
        self.t = schedule.now
        self.diverged_at = np.where(dead, -np.inf, np.nan)  # [replicas, learners]
        self._test_size = test_size
        self.largest_start = largest_start  # the learners' `largest_squares`
        self.records_memory = bool(recorded_memory(self.model, len(dead), len(schedule.times)))
        self._plan(schedule.times)
        self._count, self.has_missed_a_point = 0, False
        self._values: Values = {}

    def _plan(self, times: np.ndarray) -> None:
        self._times, self._stops = times, self._example_at(times)
        self.last_example = int(self._example_at(np.array(self.schedule.t_max)))

    def _example_at(self, t: np.ndarray) -> np.ndarray:
        return self.engine.start.origin + np.rint(t * self.model.size).astype(np.int64)

    @property
    def history(self) -> History:
        return History(self._times, self._values)[: self._count]

    @property
    def planned_times(self) -> np.ndarray:
        return self._times

    @property
    def is_done(self) -> bool:
        return self._count == len(self._times) and self.t == self.schedule.t_max

    @property
    def is_dead(self) -> np.ndarray:
        """For each replica and learner, whether it has diverged or lost its direction."""
        return ~np.isnan(self.diverged_at)

    def state_now(self) -> State:
        """Over the replicas."""
        return self.engine.advance([self.engine.example])[0]

    def vanished(self, state: State) -> np.ndarray:
        """`[..., learners]`: whether a unit has shrunk until float64 lost its direction."""
        return with_exponent(self.model, state, -np.inf)

    def without_answers(self, state: State) -> np.ndarray:
        """The learners whose answers a `vanished` unit leaves unknown, and their pupils."""
        needs_direction = np.array([x.needs_direction for x in self.model.learners])
        return (self.vanished(state) & needs_direction) @ self.model.depends_on.T

    def restore(self, recorded: History, t: float, diverged_at: np.ndarray) -> None:
        """Go on after `recorded`. The engine is restored apart."""
        ahead = self._times[self._times > recorded.times[-1]] if len(recorded) else self._times
        self._plan(
            np.concatenate([recorded.times, ahead[self._example_at(ahead) >= self.engine.example]])
        )
        self.t, self.diverged_at = t, diverged_at.copy()
        self._record(recorded.values, len(recorded))

    def pace(self, point_by_point: bool) -> Pace:
        model, rows = self.model, self.model.rows
        each = rows * (model.span.size + 2 * rows) + math.prod(model.memory_shape or ())
        if self.engine.name == "overlap" and model.inputs.spectrum is not None:
            each += self.engine.form.starting_rows[0].numel()  # it records every eigenspace
        numbers = self.engine.start.replicas * each
        one_by_one = point_by_point or measurement.reads_weights(model.task, self._test_size)
        return Pace(1 if one_by_one else max(1, _NUMBERS_IN_CHUNK // numbers))

    def advance(self, pace: Pace) -> History:
        """Do one chunk of work. Returns the points that it recorded."""
        began, first, first_example = time.perf_counter(), self._count, self.engine.example
        limit = min(first_example + pace.examples, self.last_example)
        last = min(first + pace.points, int(np.searchsorted(self._stops, limit, "right")))
        if last > first:
            stops, times = self._stops[first:last].tolist(), self._times[first:last]
            self._record(self._observe(self.engine.advance(stops), times, stops), len(stops))
            self.t = float(times[-1])
        elif limit == self.last_example:
            self.t = self.schedule.t_max
            self._note_divergence(self.engine.advance([limit]), np.array([self.t]))
        else:
            self.engine.train(limit)
            self.t = max(self.t, (limit - self.engine.start.origin) / self.model.size)
        pace.update(self.engine.example - first_example, last - first, time.perf_counter() - began)
        return self.history[first:]

    def current_values(self) -> Values:
        """The variables now, for each replica, without recording them."""
        if self._count and self._times[self._count - 1] == self.t:
            return {name: value[self._count - 1] for name, value in self._values.items()}
        stops, kept = [self.engine.example], self.diverged_at.copy()
        values = self._observe(self.engine.advance(stops), np.array([self.t]), stops)
        self.diverged_at = kept
        return {name: value[0] for name, value in values.items()}

    def _note_divergence(self, state: State, times: np.ndarray) -> np.ndarray:
        """Which learners are dead by each of the times, `[time, replica, learner]`."""
        has_diverged = divergence_test(self.model, self.largest_start)
        with np.errstate(all="ignore"):
            is_past = has_diverged(times[:, None], state) | self.without_answers(state)
        first = np.where(is_past.any(0), times[is_past.argmax(0)], np.nan)
        self.diverged_at = np.fmin(self.diverged_at, first)
        return times[:, None, None] >= self.diverged_at

    def _observe(self, state: State, times: np.ndarray, stops: list[int]) -> Values:
        model, dead = self.model, self._note_divergence(state, times)
        if (is_too_short := with_exponent(model, state, np.inf)).any():
            self.has_missed_a_point, dead = True, dead | is_too_short @ model.depends_on.T
        if is_any_dead := dead.any():
            state = with_learners_at(model, state, dead, np.nan)
        with np.errstate(all="ignore"):
            values, state = measure(model, state), as_answering(model, state)
        if not self.records_memory:
            values.pop("rule_state", None)
        if is_any_dead:
            state = with_learners_at(model, state, dead, 0.0)
        values = measurement.with_counted_errors(self.engine, state, stops, self._test_size, values)
        return without_learners(model, values, dead) if is_any_dead else values

    def _record(self, values: Values, count: int) -> None:
        for name, value in values.items():
            if name not in self._values:
                self._values[name] = np.full((len(self._times), *value.shape[1:]), np.nan)
            self._values[name][self._count : self._count + count] = value
        self._count += count
