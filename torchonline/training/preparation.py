"""Everything that a fit checks and builds before it trains. Nothing here changes a trainer."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._support import arguments
from .._support.torch_internals import tree_map_only
from ..dynamics import checks
from ..dynamics.checks import CheckedRule
from ..dynamics.checks.checked_rule import initial_state
from ..dynamics.problem import describe, starting_weight
from ..engines import selection
from ..engines.base import Engine, Start
from ..models import EnsembleTeachers, Student, Teacher
from ..rules.base import AnyRule
from ..theory import curve
from . import resuming
from .fit import Fit
from .history import History
from .prediction import Prediction
from .run_log import RunLog
from .schedule import Schedule, make_schedule
from .settings import describe_problem, fingerprints, in_words
from .stage import Options, Stage


class Request(NamedTuple):
    """One call of `fit`."""

    student: Student
    teacher: Teacher | EnsembleTeachers
    rule: AnyRule
    inputs: Any
    watch: Mapping[str, Teacher]
    t_max: Any
    times: Any
    seed: int
    seed_was_drawn: bool  # then a checkpoint's seed replaces it
    threads: int


def prepare(
    request: Request, options: Options, previous: Stage | None, log: RunLog | None, held: ExitStack
) -> Stage:
    """The fit, ready to run. A folder that it resumes from is locked until `held` closes."""
    student, now = request.student, 0.0 if previous is None else previous.fit.t
    problem = describe(student, request.teacher, request.inputs, request.watch)
    if previous is not None and previous.fit.problem.size != problem.size:
        raise ValueError(
            f"The trainer's clock counts in units of in_features={previous.fit.problem.size}, "
            f"and the modules now have {problem.size}; make a new Trainer."
        )
    runs_on = previous is not None and previous.left(student)
    weight = None if runs_on else starting_weight(student)
    rule = checks.check(
        problem, request.rule, student.weight.double() if weight is None else weight, now
    )
    if previous is not None and runs_on and _repeats_interrupted_call(request, rule, previous):
        return _taken_up(rule, options, previous)

    has_point_now = previous is not None and now in previous.history.times[-1:]
    schedule = make_schedule(now, request.t_max, request.times, problem.size, has_point_now)
    if previous is not None and runs_on and schedule.t_max == now and not len(schedule.times):
        return previous  # a cell that is run again: there is nothing to do, or to store
    check_feasible(rule, options, len(schedule.times), lifts=runs_on)
    # A student that was reset must not meet the same examples again.
    example = max(int(student.examples_seen), previous.fit.engine.example if previous else 0)

    def start(weight: Tensor | None, seed: int, example: int) -> Stage:
        return _start(rule, options, schedule, previous, weight, seed, example, request.threads)

    stage = None
    if log is not None and log.may_hold_checkpoints:
        held.enter_context(log.held())
        seed = None if request.seed_was_drawn else request.seed
        stage = resuming.resumed(log, previous.index + 1 if previous else 0, start, weight, seed)
    stage = stage or start(weight, request.seed, example)
    _add_theory(stage, previous, options.theory)
    return stage


def check_feasible(rule: CheckedRule, options: Options, points: int, lifts: bool = False) -> None:
    """Refuse a choice of engine or theory that cannot work, and a run that cannot fit in memory."""
    engine, problem = selection.choose(rule, options.engine, options.backend), rule.problem
    if options.theory not in (None, "auto") and (reason := curve.unsupported(rule, options.theory)):
        raise ValueError(
            f"theory={options.theory!r} is not available: {reason}. Use theory='auto'."
        )

    units, replicas = problem.student.units, options.replicas
    weight_bytes = 8 * units * problem.size
    state = replicas * (engine.bytes_per_replica(rule) + 7 * weight_bytes * lifts)
    state += 7 * weight_bytes + 8 * problem.teacher_rows.numel()
    each_point = (
        6 + units * (units + problem.teacher.units) + problem.members + len(problem.watched)
    )
    record = 3 * 8 * each_point * points * replicas
    what = (
        f"A run of {replicas:,} replicas at in_features={problem.size:,}, with {points:,} points,"
    )
    fix = "lower replicas, in_features or times"
    if lifts:
        fix += ", or train in one fit, since a later fit holds every replica's weights"
    on_cpu = problem.device.type == "cpu"
    arguments.fits_in_memory(what, state + record * on_cpu, problem.device, fix)
    if not on_cpu:
        arguments.fits_in_memory(what, record, torch.device("cpu"), fix)


def _repeats_interrupted_call(request: Request, rule: CheckedRule, previous: Stage) -> bool:
    schedule = previous.fit.schedule
    if not previous.was_interrupted or not np.array_equal(request.t_max, schedule.t_max):
        return False
    try:
        times = make_schedule(
            schedule.now, request.t_max, request.times, rule.problem.size, False
        ).times
    except ValueError:
        return False
    same_times = np.array_equal(
        times[times > schedule.now], schedule.times[schedule.times > schedule.now]
    )
    return same_times and resuming.is_same_problem(rule, previous)


def _taken_up(rule: CheckedRule, options: Options, interrupted: Stage) -> Stage:
    """The interrupted fit itself, so that it ends as if unbroken. A copy, in case it fails."""
    old = interrupted.fit
    engine = type(old.engine)(rule, old.engine.start)
    engine.restore(old.engine.example, old.engine.students(), old.engine.rule_state())
    fit = Fit(engine, old.schedule, options.test_size, old.largest_start, old.diverged_at < 0)
    fit.restore(old.history, old.t, old.diverged_at)
    return replace(interrupted, fit=fit)


def _start(
    rule: CheckedRule,
    options: Options,
    schedule: Schedule,
    previous: Stage | None,
    weight: Tensor | None,
    seed: int,
    example: int,
    threads: int,
) -> Stage:
    """Start every replica from `weight`, or each from its own student if that is None."""
    problem, replicas = rule.problem, options.replicas
    same_rule = previous is not None and previous.settings[-1]["rule"] == in_words(rule.rule)
    if weight is None:
        assert previous is not None
        weights = previous.weights(replicas).to(problem.device)
        largest = previous.fit.largest_start  # or many short fits would let the bound creep up
    else:
        weights, largest = weight[None], float(weight.square().sum(-1).max())
    if weight is None and previous is not None and _keeps_state(previous.fit.engine.rule, rule):
        state = tree_map_only(Tensor, _mover(weights, previous), previous.fit.engine.rule_state())
    else:
        state = initial_state(rule.rule, weights.expand(replicas, -1, -1))

    origin = example - round(schedule.now * problem.size)
    start = Start(weights, state, replicas, seed, example, origin, threads)
    engine = selection.start_engine(rule, options.engine, options.backend, start, quiet=same_rule)
    dead = weights[:, 0, 0].isnan().expand(replicas).cpu().numpy()
    earlier_settings = [] if previous is None else previous.settings
    return Stage(
        fit=Fit(engine, schedule, options.test_size, largest, dead),
        index=len(earlier_settings),
        earlier=History() if previous is None else previous.history,
        settings=[*earlier_settings, _settings(engine, options, schedule)],
        first_weight=weight,
        fingerprints=fingerprints(rule),
        prediction=Prediction(),
    )


def _add_theory(stage: Stage, previous: Stage | None, method: str | None) -> None:
    fit = stage.fit
    before = Prediction() if previous is None else previous.prediction.first(len(stage.earlier))
    if previous is not None and previous.was_interrupted and stage.first_weight is None:
        # Not done at the time, since Ctrl-C must answer at once.
        before = before.ended_at(
            previous.fit.t, resuming.is_same_problem(previous.fit.engine.rule, previous)
        )
    schedule = replace(fit.schedule, times=fit.planned_times)
    stage.prediction = before.extended(
        fit.engine.rule, method, schedule, fit.engine.start.weight[0], stage.first_weight is None
    )


def _keeps_state(old: CheckedRule, new: CheckedRule) -> bool:
    """The same object does, even with a parameter changed in place; a new one starts afresh."""
    shapes = (getattr(rule.sample_state, "shape", ())[1:] for rule in (old, new))
    return old.rule is new.rule and len(set(shapes)) == 1


def _mover(weights: Tensor, previous: Stage) -> Any:
    """Follows a student that has moved. State that was never on its device stays where it is."""
    old = previous.fit.problem.device
    return lambda part: part.to(weights.device) if part.device == old else part


def _settings(engine: Engine, options: Options, schedule: Schedule) -> dict[str, Any]:
    return describe_problem(engine.rule) | {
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
