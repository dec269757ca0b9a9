"""Everything that a fit checks and builds before it trains. Nothing here changes a trainer."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._support import arguments
from .._support.torch_internals import tree_map_only
from ..dynamics import checks
from ..dynamics.law import Law, initial_memory
from ..dynamics.problem import describe, starting_scalars, starting_weight, working_bytes
from ..engines import selection
from ..engines.base import Engine, Start
from ..models import EnsembleTeachers, Student, Teacher
from ..rules.base import AnyRule
from ..theory.methods import unsupported
from . import resuming
from .fit import Fit, recorded_memory
from .history import History
from .loop import Control
from .prediction import Prediction
from .run_log import RunLog
from .schedule import Schedule, make_schedule
from .settings import describe_problem, fingerprints, in_words
from .stage import Beginning, Options, Stage

_ARRAYS_TO_MEASURE = 8


class Setup(NamedTuple):
    """All that a trainer brings to a fit."""

    student: Student
    teacher: Teacher | EnsembleTeachers
    rule: AnyRule
    inputs: Any
    watch: Mapping[str, Teacher] | None
    options: Options
    seed: int
    seed_was_drawn: bool  # then a checkpoint's seed replaces it
    log: RunLog | None
    control: Control
    last_checked: Law | None = None  # its checks and trace are kept if the rule has not changed

    def law(self, t: float, runs_on: bool = False, readouts_differ: bool = False) -> Law:
        """For the modules and the rule as they are now. A student that `runs_on` may be NaN."""
        problem = describe(self.student, self.teacher, self.inputs, self.watch)
        if not runs_on:
            starting_scalars(problem)
        weight = self.student.weight.double() if runs_on else starting_weight(self.student)
        return checks.check(problem, self.rule, weight, t, self.last_checked, readouts_differ)


def prepare(
    setup: Setup, t_max: Any, times: Any, previous: Stage | None, threads: int, held: ExitStack
) -> Stage:
    """The fit, ready to run. A folder that it resumes from is locked until `held` closes."""
    student, options, log = setup.student, setup.options, setup.log
    now = 0.0 if previous is None else previous.fit.t
    runs_on = previous is not None and previous.left(student)
    keeps_scalars = previous is not None and runs_on and previous.left_readout(student)
    was_trained = previous is not None and previous.shows_readout
    if was_trained and not keeps_scalars:  # one replica's readout does not fit the others' weights
        runs_on = False
    law = setup.law(now, runs_on, readouts_differ=was_trained and runs_on and options.replicas > 1)
    if previous is not None and previous.law.size != law.size:
        raise ValueError(
            f"The trainer's clock counts in units of in_features={previous.law.size}, "
            f"and the modules now have {law.size}; make a new Trainer."
        )
    if previous is not None and keeps_scalars and _repeats_interrupted(t_max, times, law, previous):
        return _taken_up(law, options, previous)

    has_point_now = previous is not None and now in previous.history.times[-1:]
    schedule = make_schedule(now, t_max, times, law.size, has_point_now)
    if previous is not None and keeps_scalars and schedule.t_max == now and not len(schedule.times):
        return previous  # a cell that is run again: there is nothing to do, or to store
    check_feasible(law, options, len(schedule.times), lifts=runs_on)
    beginning = Beginning(
        weight=None if runs_on else starting_weight(student),
        scalars=None if keeps_scalars else starting_scalars(law.problem),
        seed=setup.seed,
        # A student that was reset must not meet the same examples again.
        example=max(int(student.examples_seen), previous.fit.engine.example if previous else 0),
        schedule=schedule,
    )
    start, stage = partial(_start, law, options, previous, threads), None
    if log is not None and log.may_hold_checkpoints:
        held.enter_context(log.held())
        index = previous.index + 1 if previous else 0
        stage = resuming.resumed(log, index, start, beginning, setup.seed_was_drawn)
    stage = stage or start(beginning)
    _add_theory(stage, previous, options.theory)
    return stage


def check_feasible(law: Law, options: Options, points: int, lifts: bool = False) -> None:
    """Refuse a choice of engine or theory that cannot work, and a run that cannot fit in memory."""
    engine, problem = selection.choose(law, options.engine, options.backend), law.problem
    if options.theory not in (None, "auto") and (reason := unsupported(law, options.theory)):
        raise ValueError(
            f"theory={options.theory!r} is not available: {reason}. Use theory='auto'."
        )

    units, replicas = law.rows, options.replicas
    memory = recorded_memory(law, replicas, points)
    weight_bytes, pairs = 8 * units * law.size, units * (units + problem.teacher.units)
    state = replicas * (engine.bytes_per_replica(law) + 7 * weight_bytes * lifts)
    state += working_bytes(units * law.size, law.fixed_rows.numel())
    each_point = 6 + pairs + problem.members + len(problem.watched) + law.scalars + memory
    # Measuring a point takes several arrays with a number for each pair of units.
    record = 8 * replicas * (3 * each_point * points + _ARRAYS_TO_MEASURE * pairs)
    what = (
        f"A run with replicas={replicas:,} and units={units:,} at in_features={law.size:,}, "
        f"with {points:,} points,"
    )
    fix = "lower replicas, units, in_features or times"
    if lifts:
        fix += ", or train in one fit, since a later fit holds every replica's weights"
    on_cpu = law.device.type == "cpu"
    arguments.fits_in_memory(what, state + record * on_cpu, law.device, fix)
    if not on_cpu:
        arguments.fits_in_memory(what, record, torch.device("cpu"), fix)


def _repeats_interrupted(t_max: Any, times: Any, law: Law, previous: Stage) -> bool:
    schedule = previous.fit.schedule
    if not previous.was_interrupted or not np.array_equal(t_max, schedule.t_max):
        return False
    try:
        asked = make_schedule(schedule.now, t_max, times, law.size, False).times
    except ValueError:
        return False
    asked, planned = (part[part > schedule.now] for part in (asked, schedule.times))
    same_times = asked.shape == planned.shape and np.allclose(asked, planned, 1e-12, 0)
    return same_times and resuming.is_same_problem(law, previous)


def _taken_up(law: Law, options: Options, interrupted: Stage) -> Stage:
    """The interrupted fit itself, so that it ends as if unbroken. A copy, in case it fails."""
    old = interrupted.fit
    engine = type(old.engine)(law, old.engine.start)
    engine.restore(old.engine.example, old.engine.snapshot())
    fit = Fit(engine, old.schedule, options.test_size, old.largest_start, old.diverged_at < 0)
    fit.restore(old.history, old.t, old.diverged_at, old.has_held_a_length)
    return replace(interrupted, fit=fit)


def _start(
    law: Law, options: Options, previous: Stage | None, threads: int, beginning: Beginning
) -> Stage:
    weight, scalars, seed, example, schedule = beginning
    replicas = options.replicas
    if weight is None:
        assert previous is not None
        weights = previous.weights(replicas).to(law.device)
        largest = previous.fit.largest_start  # or many short fits would let the bound creep up
    else:
        weights, largest = weight[None], float(weight.square().sum(-1).max())
    if scalars is None:
        assert previous is not None
        each_scalars = previous.fit.engine.scalars().to(law.device)
    else:
        each_scalars, largest = scalars[None], max([largest, *scalars.square().tolist()])
    if weight is None and previous is not None and _keeps_memory(previous.law, law):
        memory = tree_map_only(Tensor, _mover(weights, previous), previous.fit.engine.memory())
    else:
        memory = initial_memory(law.rule, weights.expand(replicas, -1, -1))

    origin = example - round(schedule.now * law.size)
    start = Start(weights, each_scalars, memory, replicas, seed, example, origin, threads)
    same_rule = previous is not None and previous.settings[-1]["rule"] == in_words(law.rule)
    was_warned = same_rule and previous is not None and previous.fit.engine.backend == "torch"
    engine = selection.start_engine(law, options.engine, options.backend, start, quiet=was_warned)
    dead = weights[:, 0, 0].isnan().expand(replicas).cpu().numpy()
    earlier_settings = [] if previous is None else previous.settings
    return Stage(
        fit=Fit(engine, schedule, options.test_size, largest, dead),
        index=len(earlier_settings),
        earlier=History() if previous is None else previous.history,
        settings=[*earlier_settings, _settings(engine, options, schedule)],
        first_weight=weight,
        keeps_scalars=scalars is None,
        shows_readout=law.moves_scalars or (previous is not None and previous.shows_readout),
        fingerprints=fingerprints(law),
        prediction=Prediction(),
    )


def _add_theory(stage: Stage, previous: Stage | None, method: str | None) -> None:
    fit, runs_on = stage.fit, stage.first_weight is None
    before = Prediction() if previous is None else previous.prediction.first(len(stage.earlier))
    if previous is not None and previous.was_interrupted and runs_on:
        # Not done at the time, since Ctrl-C must answer at once.
        before = before.ended_at(previous.fit.t, checks.is_unchanged(previous.law))
    schedule = replace(fit.schedule, times=fit.planned_times)
    stage.prediction = before.extended(
        stage.law, method, schedule, fit.engine.start, runs_on, stage.keeps_scalars
    )


def _keeps_memory(old: Law, new: Law) -> bool:
    """The same object does, even with a parameter changed in place; a new one starts afresh."""
    return old.rule is new.rule and old.memory_shape == new.memory_shape


def _mover(weights: Tensor, previous: Stage) -> Any:
    """Follows a student that has moved. State that was never on its device stays where it is."""
    old = previous.fit.problem.device
    return lambda part: part.to(weights.device) if part.device == old else part


def _settings(engine: Engine, options: Options, schedule: Schedule) -> dict[str, Any]:
    return describe_problem(engine.law, engine.start.scalars[0]) | {
        "t_start": schedule.now,
        "t_max": schedule.t_max,
        "times": len(schedule.times),
        "replicas": options.replicas,
        "seed": engine.start.seed,
        "engine": engine.name,
        "backend": engine.backend,
        "theory": options.theory,
        "test_size": options.test_size,
    }
