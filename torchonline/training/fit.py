"""One fit in progress: an engine, the points still to sample, and those recorded."""

import math
import time

import numpy as np

from ..dynamics.divergence import divergence_test
from ..dynamics.measures import by_learner, measure
from ..dynamics.observables import Values
from ..dynamics.process import Process
from ..dynamics.state import State
from ..engines.base import Engine
from . import measurement
from .history import History
from .schedule import Pace, Schedule

_NUMBERS_IN_CHUNK = 2**21
MOST_STATE_NUMBERS = 2**24
_UNDERFLOWS = 1e-285


def recorded_memory(process: Process, replicas: int, points: int) -> int:
    """How many numbers of a rule's state each point records: all, or none if they are too many."""
    size = 0 if process.memory_shape is None else math.prod(process.memory_shape)
    return size if size * replicas * points <= MOST_STATE_NUMBERS else 0


class Fit:
    def __init__(
        self,
        engine: Engine,
        schedule: Schedule,
        test_size: int,
        largest_start: float,
        dead: np.ndarray,
    ) -> None:
        self.engine, self.schedule, self.process = engine, schedule, engine.process
        self.t = schedule.now
        self.diverged_at = np.where(dead, -np.inf, np.nan)  # for each replica
        self._test_size = test_size
        self.largest_start = largest_start  # a `largest_square`
        self.records_memory = bool(recorded_memory(self.process, len(dead), len(schedule.times)))
        self._plan(schedule.times)
        self._count, self._had_held = 0, False
        self._values: Values = {}

    def _plan(self, times: np.ndarray) -> None:
        self._times, self._stops = times, self._example_at(times)
        self.last_example = int(self._example_at(np.array(self.schedule.t_max)))

    def _example_at(self, t: np.ndarray) -> np.ndarray:
        return self.engine.start.origin + np.rint(t * self.process.size).astype(np.int64)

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
        """For each replica, whether it has diverged."""
        return ~np.isnan(self.diverged_at)

    @property
    def has_held_a_length(self) -> bool:
        return self._had_held or self.engine.has_held_a_length

    @property
    def has_lost_a_direction(self) -> bool:
        """Whether a row fell so fast that it passed LEAST_Q, and underflowed, between two looks."""
        if not self._count:
            return False
        lengths = self._values["Q_matrix"][: self._count].diagonal(0, -2, -1)
        process, form = self.process, self.engine.form
        first = form.seen(form.starting_rows).norm(dim=-1).cpu().numpy()
        each = [{"l": first[:, process.rows_of(i)]} for i in range(len(process.learners))]
        had_one = by_learner(process, each, 1)["l"] > 0
        return bool(((lengths < _UNDERFLOWS) & had_one).any())

    def restore(self, recorded: History, t: float, diverged_at: np.ndarray, had_held: bool) -> None:
        """Go on after `recorded`. The engine is restored apart."""
        ahead = self._times[self._times > recorded.times[-1]] if len(recorded) else self._times
        self._plan(
            np.concatenate([recorded.times, ahead[self._example_at(ahead) >= self.engine.example]])
        )
        self.t, self.diverged_at, self._had_held = t, diverged_at.copy(), had_held
        self._record(recorded.values, len(recorded))

    def pace(self, point_by_point: bool) -> Pace:
        process, rows = self.process, self.process.rows
        each = rows * (process.span.size + 2 * rows) + math.prod(process.memory_shape or ())
        if self.engine.name == "overlap" and process.inputs.spectrum is not None:
            each += self.engine.form.starting_rows[0].numel()  # it records every eigenspace
        numbers = self.engine.start.replicas * each
        one_by_one = point_by_point or (
            self._test_size and measurement.needs_weights(process.problem)
        )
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
            self.t = max(self.t, (limit - self.engine.start.origin) / self.process.size)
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
        """Which replicas have diverged by each of the times."""
        test = divergence_test(self.process, np.array(self.largest_start))
        with np.errstate(all="ignore"):
            is_past = test(times[:, None], state).any(-1)
        first = np.where(is_past.any(0), times[is_past.argmax(0)], np.nan)
        self.diverged_at = np.fmin(self.diverged_at, first)
        return times[:, None] >= self.diverged_at

    def _observe(self, state: State, times: np.ndarray, stops: list[int]) -> Values:
        dead = self._note_divergence(state, times)
        with np.errstate(all="ignore"):
            values = measure(self.process, state)
        if not self.records_memory:
            values.pop("rule_state", None)
        if self._test_size:
            values["eps_test"] = np.stack([
                measurement.measure_error(self.engine, state[index], stop, self._test_size)
                for index, stop in enumerate(stops)
            ])  # fmt: skip
        for value in values.values():
            value[dead] = np.nan
        return values

    def _record(self, values: Values, count: int) -> None:
        for name, value in values.items():
            if name not in self._values:
                self._values[name] = np.full((len(self._times), *value.shape[1:]), np.nan)
            self._values[name][self._count : self._count + count] = value
        self._count += count
