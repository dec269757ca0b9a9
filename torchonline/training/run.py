"""One fit: its engine, the points that it records, and what it leaves in the user's modules."""

import copy
import math
import time
import zlib
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._support.reproducibility import same_fingerprint, stream_key
from .._support.torch_internals import tree_map_only
from ..dynamics.config import Config
from ..dynamics.divergence import divergence_test
from ..dynamics.groups import with_learners_at, without_learners
from ..dynamics.measures import measure, with_exponent, without_exponents
from ..dynamics.model import Model
from ..dynamics.starting import Carry
from ..dynamics.state import State
from ..dynamics.variables import Values
from ..engines import selection
from ..engines.base import Engine, EngineStart
from ..engines.population import Key, Population, random_starts
from ..models import Student
from ..models.heads import Head, ModuleHead
from ..models.perceptron import out_of_range
from ..models.student import readout_tensors
from ..results.datasets import History
from . import counted_errors
from .config import FitTimes, TrainerConfig
from .prediction import Prediction
from .signature import Signature, model_signature

MOST_STATE_NUMBERS = 2**24
_ORDINARY = 1e-20  # weights between this and its inverse fit every dtype that a student may have
_NUMBERS_IN_CHUNK = 2**21
_MOST_GROWTH = 256  # of a chunk over the one before
_LIGHT = 1000  # overlaps in all replicas
_SECONDS_FOR_CHUNK = 0.25  # Ctrl-C and the logs wait for a chunk; shorter ones lose time to threads


def recorded_memory(model: Model, replicas: int, points: int) -> int:
    """How many numbers of a rule's state each point records: all, or none if they are too many."""
    size = sum(learner.state_size for learner in model.learners)
    return size if size * replicas * points <= MOST_STATE_NUMBERS else 0


class Run:
    """One call of `fit`, with the results of the calls before it.

    Making a run starts its engine, `advance` trains it, and `write_back` ends it.

    Attributes:
        t: the trainer's clock.
        earlier: the points of the fits before.
        settings: those of every fit so far, with this one's last.
        signature: the model's, taken at the call, since a rule may be changed in place later.
        diverged_at: `[replicas, learners]`. NaN for those that have not, and −inf for those that
            diverged in an earlier fit.
        written: copies of what `write_back` left in the modules; see `module_values`.
    """

    def __init__(
        self,
        model: Model,
        config: TrainerConfig,
        carry: Carry,
        times: FitTimes,
        previous: "Run | None",
        threads: int,
    ) -> None:
        self.model, self.carry, self.times, self.t = model, carry, times, times.start
        kept = previous if carry.keeps_students else None
        start = _engine_start(model, config, carry, times, kept, threads)
        self.signature: Signature = model_signature(
            model, start.scalars[0, model.readout_entries], config.starts
        )
        if kept is not None and self._goes_on_in_epoch(kept, start.seed):
            start = replace(start, epoch_origin=kept.engine.start.epoch_origin)
        has_warned = (  # that this rule does not compile
            previous is not None
            and previous.engine.backend == "torch"
            and previous.settings[-1]["rule"] == self.signature.settings["rule"]
        )
        self.engine: Engine = selection.start_engine(
            model, config.engine, config.backend, start, has_warned, previous is None
        )

        self.earlier: History = previous.history if previous else History()
        self.settings: list[dict[str, Any]] = [
            *(previous.settings if previous else ()),
            self._own_settings(config),
        ]
        self.prediction = Prediction()
        # A readout that no fit has trained is a setting, not a variable.
        self.shows_readout: bool = model.trains_readout or bool(previous and previous.shows_readout)
        self.records_memory = bool(recorded_memory(model, config.replicas, len(times.points)))
        self.earlier_paths: list[tuple[Tensor, Tensor]] = kept.teacher_paths if kept else []

        self.diverged_at = np.full((config.replicas, len(model.learners)), np.nan)
        if kept is not None:  # through `depends_on`, since a pupil may have a new tutor
            self.diverged_at[kept.is_dead @ model.depends_on.T] = -np.inf
        self._scales: np.ndarray = self._starting_scales(kept)
        self._test_size, self._count = config.test_size, 0
        self._values: Values = {}
        self._reached: tuple[int, State] | None = None  # the last recorded example, and its state
        self._plan(times.points)

        self.written: dict[str, Any] = {}
        self.rescaled_dtype: torch.dtype | None = None  # of a student too short or long to be held
        self.has_missed_a_point = False  # because a row was too short to be measured
        self.was_interrupted = False
        self.was_stopped = False  # by a callback
        self.is_replay = False  # restored from a checkpoint that a later fit's checkpoint follows

    def _goes_on_in_epoch(self, kept: "Run", seed: int) -> bool:
        """Whether this fit shows the same finite set as the run `kept`, in the same order."""
        old, new = kept.model.inputs, self.model.inputs
        if (old.kind, old.set_size, old.order) != (new.kind, new.set_size, new.order):
            return False
        if new.order != "cyclic" and seed != kept.engine.start.seed:
            return False
        # Data may have been changed in place, and then only its fingerprint tells what it was.
        marks = (run.signature.fingerprints["the inputs"] for run in (kept, self))
        return not new.has_given_rows or same_fingerprint(*marks)

    def _own_settings(self, config: TrainerConfig) -> dict[str, Any]:
        return self.signature.settings | {
            "t_start": self.times.start,
            "t_max": self.times.end,
            "times": len(self.times.points),
            "replicas": config.replicas,
            "seed": config.seed,
            "engine": self.engine.name,
            "backend": self.engine.backend,
            "theory": config.theory,
            "test_size": config.test_size,
            "fluctuations": config.fluctuations,
        }

    def _starting_scales(self, kept: "Run | None") -> np.ndarray:
        """Each learner's largest squared length or readout, from which divergence is judged."""
        model = self.model
        if kept is None:
            students = self.engine.start.rows.weight[:, model.student_rows]
            Q = model.inputs.seen(students).square().sum(-1).amax(0)
            scales = np.array([float(x.max()) for x in Q.split([x.units for x in model.learners])])
        else:  # not measured again, or many short fits would let the bound creep up
            scales = kept._scales.copy()
        if (readouts := self.carry.readouts) is not None:
            np.fmax.at(
                scales, model.scalar_owners[model.readout_entries], readouts.square().cpu().numpy()
            )
        return scales

    def _plan(self, points: np.ndarray) -> None:
        self.planned_points, self._stops = points, self._example_at(points)
        self.last_example = int(self._example_at(np.array(self.times.end)))

    def _example_at(self, t: np.ndarray) -> np.ndarray:
        return self.engine.start.origin + np.rint(t * self.model.size).astype(np.int64)

    def restore(self, recorded: History, t: float, diverged_at: np.ndarray) -> None:
        """Go on after the `recorded` points. Restore the engine first."""
        ahead = self.times.points
        ahead = ahead[ahead > recorded.times[-1]] if len(recorded) else ahead
        ahead = ahead[self._example_at(ahead) >= self.engine.example]
        self._plan(np.concatenate([recorded.times, ahead]))
        self.t, self.diverged_at, self._values, self._count = t, diverged_at.copy(), {}, 0
        self._reached = None
        self._record(recorded.values, len(recorded))

    def continued(self, model: Model) -> "Run":
        """A copy of this interrupted run that goes on with an equal `model`, as if unbroken."""
        run = copy.copy(self)
        vars(run).pop("last_state", None)
        run.model, run.engine = model, type(self.engine)(model, self.engine.start)
        run.engine.restore(self.engine.example, self.engine.snapshot())
        run.restore(self.recorded, self.t, self.diverged_at)
        return run

    @property
    def index(self) -> int:
        """How many fits came before."""
        return len(self.settings) - 1

    @property
    def recorded(self) -> History:
        """The points of this fit."""
        return History(self.planned_points, self._values)[: self._count]

    @property
    def history(self) -> History:
        """The points of all fits so far."""
        return self.earlier + self.recorded

    def shown(self, history: History) -> History:
        """The variables of `history` that a result shows."""
        return history if self.shows_readout else history.without("readout")

    @property
    def is_done(self) -> bool:
        return self._count == len(self.planned_points) and self.t == self.times.end

    @property
    def is_dead(self) -> np.ndarray:
        """Whether a learner has diverged or lost its direction, `[replicas, learners]`."""
        return ~np.isnan(self.diverged_at)

    def state_now(self) -> State:
        """The state of every replica."""
        if self._reached is not None and self._reached[0] == self.engine.example:
            return self._reached[1]
        return self.engine.advance([self.engine.example])[0]

    @cached_property
    def last_state(self) -> State:
        """The state at the end. Read it only once the fit has ended."""
        return self.state_now()

    def vanished(self, state: State) -> np.ndarray:
        """Whether a unit has shrunk until float64 lost its direction, `[..., learners]`."""
        return with_exponent(self.model, state, -np.inf)

    def without_answers(self, state: State) -> np.ndarray:
        """The learners whose answers a `vanished` unit leaves unknown, and their pupils."""
        needs_direction = np.array([x.needs_direction for x in self.model.learners])
        return (self.vanished(state) & needs_direction) @ self.model.depends_on.T

    def first_chunk(self, point_by_point: bool) -> "ChunkSize":
        model, rows = self.model, self.model.rows
        each = rows * (model.span.size + 2 * rows) + math.prod(model.memory_shape or ())
        if self.engine.name == "overlap" and model.inputs.spectrum is not None:
            each += self.engine.form.starting_rows[0].numel()  # it records every eigenspace
        numbers = self.engine.start.replicas * each
        points = max(1, _NUMBERS_IN_CHUNK // numbers)
        if counted_errors.reads_weights(model.task, self._test_size):
            points = min(points, counted_errors.points_at_once(self.engine))
        most = 1 if point_by_point else points
        return ChunkSize(most, _MOST_GROWTH if self._is_light() else 1)

    def _is_light(self) -> bool:
        """Whether an example and a point are known to take well under a millisecond."""
        model, engine = self.model, self.engine
        # Named activations have closed forms, apart from votes and some errors on clusters.
        has_formulas = all(isinstance(x.activation, str) for x in model.networks)
        adds_work = model.errors or model.observables or model.voters or self._test_size
        return (
            (engine.name, engine.backend, model.inputs.kind) == ("overlap", "compiled", "gaussian")
            and has_formulas
            and not adds_work
            and engine.start.replicas * model.rows * (model.rows + model.span.size) <= _LIGHT
        )

    def advance(self, chunk: "ChunkSize") -> History:
        """Do one chunk of work, and resize the next. Returns the points that it recorded."""
        began, first, first_example = time.perf_counter(), self._count, self.engine.example
        limit = min(first_example + chunk.examples, self.last_example)
        last = min(first + chunk.points, int(np.searchsorted(self._stops, limit, "right")))
        if last > first:
            stops, times = self._stops[first:last].tolist(), self.planned_points[first:last]
            reached = counted_errors.advance(self.engine, stops, self._test_size)
            trained = time.perf_counter()
            self._reached = stops[-1], reached[0][[-1]][0]  # a copy, which frees the other points
            self._record(self._measure(*reached, times, stops), len(stops))
            if self.model.inputs.has_generated_set:
                # The set is made once for each chunk, so shorter chunks would only add work.
                began += time.perf_counter() - trained
            self.t = float(times[-1])
        elif limit == self.last_example:
            self.t = self.times.end
            self._note_divergence(self.engine.advance([limit]), np.array([self.t]))
        else:
            self.engine.train(limit)
            self.t = max(self.t, (limit - self.engine.start.origin) / self.model.size)
        chunk.resize(self.engine.example - first_example, last - first, time.perf_counter() - began)
        return self.recorded[first:]

    def current_values(self) -> Values:
        """The variables now, for each replica, without recording them."""
        if self._count and self.planned_points[self._count - 1] == self.t:
            return {name: value[self._count - 1] for name, value in self._values.items()}
        stops, kept = [self.engine.example], self.diverged_at.copy()
        reached = counted_errors.advance(self.engine, stops, self._test_size)
        values = self._measure(*reached, np.array([self.t]), stops)
        self.diverged_at = kept
        return {name: value[0] for name, value in values.items()}

    def _note_divergence(self, state: State, times: np.ndarray) -> np.ndarray:
        """Which learners are dead by each of the times, `[time, replica, learner]`."""
        has_diverged = divergence_test(self.model, self._scales)
        with np.errstate(all="ignore"):
            is_past = has_diverged(times[:, None], state) | self.without_answers(state)
        first = np.where(is_past.any(0), times[is_past.argmax(0)], np.nan)
        self.diverged_at = np.fmin(self.diverged_at, first)
        return times[:, None, None] >= self.diverged_at

    def _measure(
        self, state: State, weights: list[Tensor], times: np.ndarray, stops: list[int]
    ) -> Values:
        model, dead = self.model, self._note_divergence(state, times)
        if (is_too_short := with_exponent(model, state, np.inf)).any():
            self.has_missed_a_point, dead = True, dead | is_too_short @ model.depends_on.T
        if is_any_dead := dead.any():
            state = with_learners_at(model, state, dead, np.nan)
        with np.errstate(all="ignore"):
            values, state = measure(model, state), without_exponents(model, state)
        if not self.records_memory:
            values.pop("rule_state", None)
        if not model.task.truth_units:  # labelled data has no rows to overlap with
            del values["R_matrix"]
        if is_any_dead:
            state = with_learners_at(model, state, dead, 0.0)
        engine, test_size = self.engine, self._test_size
        values = counted_errors.with_counted_errors(
            engine, state, weights, stops, test_size, values
        )
        return without_learners(model, values, dead) if is_any_dead else values

    def _record(self, values: Values, count: int) -> None:
        for name, value in values.items():
            if name not in self._values:
                self._values[name] = np.full((len(self.planned_points), *value.shape[1:]), np.nan)
            self._values[name][self._count : self._count + count] = value
        self._count += count

    def population(self, count: int) -> Population:
        """The rows of the first `count` replicas, with NaN for learners that have diverged."""
        population, dead = self.engine.population(count), self.is_dead[:count]
        if not dead.any():
            return population
        dead = np.pad(dead, ((0, 0), (0, 1)))[:, self.model.row_owners]
        return population.without(torch.from_numpy(dead).to(self.model.device))

    @property
    def has_weights(self) -> bool:
        """Whether `population` takes N numbers for each row of every replica."""
        return self.engine.name == "weights" or len(self.engine.start.rows.weight) > 1

    def write_back(self, config: Config) -> None:
        """Leave replica 0 in the user's modules."""
        model, engine, rows = self.model, self.engine, self.population(1).weight[0]
        exponents, self.rescaled_dtype = engine.exponents()[0], None
        for index, student in enumerate(config.students.values()):
            own = model.rows_of(index)
            if not _write_weight(student, rows[own], exponents[own]):
                self.rescaled_dtype = student.weight.dtype
            _write(student.examples_seen, torch.tensor(engine.example))
            if model.learners[index].trains_readout:  # NaN rows make it NaN too
                readout = engine.scalars()[0, model.readout_of(index)] + 0 * rows[own, 0].sum()
                _write_readout(student, model.learners[index].student.head, readout)
        if model.teacher_factor is not None:
            _write(config.drifting_weight, model.true_weights(rows))
        self.written = tree_map_only(Tensor, torch.clone, self.module_values(config))

    def module_values(self, config: Config) -> dict[str, Any]:
        """The parts of the modules that `write_back` writes, as they are now."""
        students = [x for x in config.students.values() if isinstance(x, Student)]
        drifts = self.model.teacher_factor is not None
        return {
            "weights": [x.weight for x in students],
            "examples": [int(x.examples_seen) for x in students],
            "readouts": [[*readout_tensors(x).values()] for x in students],
            "teacher": getattr(config.teacher, "weight", None) if drifts else None,
        }

    @property
    def teacher_paths(self) -> list[tuple[Tensor, Tensor]]:
        """The first and last weights of each teacher that has drifted beside replica 0."""
        paths, first = self.earlier_paths, self.carry.teacher
        if (last := self.written.get("teacher")) is None:
            return paths
        if first is None:  # the last path has gone on
            paths, first = paths[:-1], paths[-1][0]
        return [*paths, (first, last.double())]


class ChunkSize:
    """How many examples and points the next chunk of work may take, for its time to be right."""

    def __init__(self, most_points: int, first: int) -> None:
        self.examples, self.points, self._most_points = first, min(first, most_points), most_points

    def resize(self, examples: int, points: int, seconds: float) -> None:
        """Adapt to a chunk that did this much work in this time."""
        room = min(_MOST_GROWTH, _SECONDS_FOR_CHUNK / max(seconds, 1e-9))

        def resized(limit: int, done: int) -> int:
            return max(1, int(done * room), limit if room >= 1 else int(limit * room / 2))

        self.examples = resized(self.examples, examples)
        self.points = min(resized(self.points, points), self._most_points)


def _engine_start(
    model: Model,
    config: TrainerConfig,
    carry: Carry,
    times: FitTimes,
    kept: Run | None,
    threads: int,
) -> EngineStart:
    """The replicas' first state: as the run `kept` left them, or else from the modules."""
    seed, example = config.seed, carry.example
    if carry.teacher is not None:
        # A teacher that one trainer has moved must not take the same random steps under another.
        seed = stream_key(seed, zlib.crc32(carry.teacher.cpu().numpy().tobytes()))
    elif kept is not None and model.teacher_factor is not None:
        seed = kept.engine.start.seed
    key = seed, "students", example
    if kept is None:
        assert carry.weight is not None
        students = _first_students(model, config, carry.weight, key)
        scalars, exponents = carry.weight.new_empty(1, 0), None
    else:
        students = kept.population(config.replicas).to(model.device)
        scalars = kept.engine.scalars().to(model.device)
        exponents = carry.exponents(kept.engine.exponents().to(model.device))
    origin = example - round(times.start * model.size)
    rows, scalars = students.handed_over(carry, key), carry.scalars(scalars)
    start = EngineStart(
        rows, scalars, None, config.replicas, seed, example, origin, threads, exponents, example
    )
    return replace(start, memory=_first_memory(model, carry, start, kept))


def _first_students(model: Model, config: TrainerConfig, weight: Tensor, key: Key) -> Population:
    if isinstance(config.starts, Tensor):
        return Population(config.starts.to(weight))
    if config.starts == "shared":
        return Population(weight[None])
    return random_starts([*weight.split([x.units for x in model.learners])], config.replicas, key)


def _first_memory(model: Model, carry: Carry, start: EngineStart, kept: Run | None) -> Any:
    """The rules' state. A rule that is the same object keeps its own, and a new one starts anew."""
    same, old = carry.kept_memories(model), []
    if kept is not None and same:

        def moved(part: Tensor) -> Tensor:  # state that was not on the student's device stays
            return part.to(model.device) if part.device == kept.model.device else part

        old = kept.model.split_memory(tree_map_only(Tensor, moved, kept.engine.memory()))
    needs_weights = model.changes_weights and not same
    rows = start.rows.weights(start.key) if needs_weights else start.rows.weight[:1]
    rows = rows.expand(start.replicas, -1, -1)
    indices = range(len(model.learners))
    return model.join_memory(
        [old[i] if i in same else model.initial_memory(i, rows) for i in indices]
    )


def _write_weight(student: Student, rows: Tensor, exponents: Tensor) -> bool:
    """Write exp(`exponents`) times the `rows`. False if the dtype could hold only a direction."""
    real = rows * exponents[:, None].nan_to_num(-torch.inf, 0, 0).exp()
    if _ORDINARY < float(real.abs().mean(-1).min()) <= float(real.abs().max()) < 1 / _ORDINARY:
        _write(student.weight, real)
        return True
    typical = rows.abs().mean(-1, keepdim=True)
    is_lost = out_of_range(real, student.weight.dtype) | (~real.any(-1) & rows.any(-1))
    rescaled = rows * (typical.clamp(1e-15, 1e15) / typical)
    _write(student.weight, torch.where(is_lost[:, None], rescaled, real))
    return not is_lost.any()


def _write_readout(student: Student, head: Head, values: Tensor) -> None:
    if isinstance(head, ModuleHead):
        # By name, since a callback may have frozen a parameter or replaced a layer.
        trained = {f"head.{name}": x for name, x in head.parameters_in(values).items()}
        for name, tensor in student.named_parameters():
            if name in trained and trained[name].shape == tensor.shape:
                _write(tensor, trained[name])
    elif isinstance(student.readout, torch.nn.Parameter):
        _write(student.readout, values)
    else:  # not in place, since the user may have given the teacher the same tensor
        student.readout = values.to(student.weight.dtype)


def _write(tensor: Tensor, values: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(values)
