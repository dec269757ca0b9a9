"""Everything that a fit checks and builds before it trains. Nothing here changes a trainer."""

import operator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..dynamics.building import build_model, is_unchanged
from ..dynamics.config import Config
from ..dynamics.model import Model
from ..dynamics.starting import Carry, starting_readouts, starting_teacher
from . import refusals, resuming
from .beginning import begin
from .feasibility import check_feasible
from .fit import Fit
from .loop import Control
from .prediction import Prediction
from .run_log import RunLog
from .schedule import make_schedule
from .stage import Beginning, Options, Stage
from .starts import Starts


class Setup(NamedTuple):
    """All that a trainer brings to a fit."""

    given: Config
    starts: Starts
    options: Options
    seed: int
    seed_was_drawn: bool  # then a checkpoint's seed replaces it
    log: RunLog | None
    control: Control
    last_checked: Model  # its checks and traces are kept for rules that have not changed
    is_checked: bool = False  # whether that is of these very modules and rules, as they are now


def prepare(
    setup: Setup, t_max: Any, times: Any, previous: Stage | None, threads: int, held: ExitStack
) -> Stage:
    """The fit, ready to run. A folder that it resumes from is locked until `held` closes."""
    given, options, log = setup.given, setup.options, setup.log
    past, keeps_scalars = _past(setup, previous)
    is_checked, now = setup.is_checked and previous is None, past.t
    model = setup.last_checked if is_checked else build_model(given, past)
    if previous is None:
        _refuse_other_shapes(setup, model)
    else:
        refusals.refuse_other_frame(setup.last_checked, model)
    if (
        previous is not None
        and keeps_scalars
        and _repeats_interrupted(t_max, times, model, past, previous)
    ):
        return _taken_up(model, options, previous)

    has_point_now = previous is not None and previous.history.ends_at(now)
    schedule = make_schedule(now, t_max, times, model.size, has_point_now)
    if previous is not None and schedule.t_max == now:
        if not (keeps_scalars and _is_same_problem(model, past, previous)):
            raise refusals.nothing_to_train(now)
        if not len(schedule.times):
            return previous  # a cell that is run again: there is nothing to do, or to store
    if previous is not None and past.keeps_students and refusals.has_hidden_direction(previous):
        raise ValueError(f"A later fit cannot go on from the last. {refusals.HIDDEN_DIRECTION}")
    starts = setup.starts if previous is None else "shared"  # or an edit would undo the training
    has_weights = (
        previous.has_weights if previous and past.keeps_students else isinstance(starts, Tensor)
    )
    start_apart = past.keeps_students or has_weights or starts == "random"
    check_feasible(model, options, len(schedule.times), start_apart, has_weights)
    seen = [int(student.examples_seen) for student in given.students.values()]
    beginning = Beginning(
        weight=None if past.keeps_students else given.starting_weight(),
        readouts=None if keeps_scalars else starting_readouts(model),
        teacher=None if past.keeps_teacher else starting_teacher(model),
        seed=setup.seed,
        # A student that was reset must not meet the same examples again.
        example=max(*seen, previous.fit.engine.example if previous else 0),
        schedule=schedule,
    )
    start, stage = partial(begin, model, options, starts, previous, threads), None
    if log is not None and log.may_hold_checkpoints:
        held.enter_context(log.held())
        index = previous.index + 1 if previous else 0
        stage = resuming.resumed(log, index, start, beginning, setup.seed_was_drawn)
    stage = stage or start(beginning)
    refusals.refuse_teacher_of_one_replica(stage)
    _add_theory(stage, previous, setup)
    return stage


def _past(setup: Setup, previous: Stage | None) -> tuple[Carry, bool]:
    """What runs on from the fit before, and whether each replica's readouts do."""
    if previous is None:
        return Carry(setup.last_checked), False
    given, left = setup.given, previous.left
    keeps_scalars = left.has_weights_of(given) and left.has_readouts_of(given)
    # One replica's trained readout does not fit the others' weights.
    runs_on = keeps_scalars if previous.shows_readout else left.has_weights_of(given)
    readouts_differ = previous.shows_readout and runs_on and setup.options.replicas > 1
    keeps_teacher = runs_on and left.has_teacher_of(given)
    return Carry(
        previous.model,
        previous.fit.t,
        keeps_students=runs_on,
        readouts_differ=readouts_differ,
        keeps_teacher=keeps_teacher,
    ), keeps_scalars


def _refuse_other_shapes(setup: Setup, model: Model) -> None:
    before = setup.last_checked
    shapes = [[(x.name, x.units, own.size) for x in own.learners] for own in (before, model)]
    if isinstance(setup.starts, Tensor) and shapes[0] != shapes[1]:
        raise ValueError("The student no longer has the shape of starts; make a new Trainer.")


def _repeats_interrupted(
    t_max: Any, times: Any, model: Model, past: Carry, previous: Stage
) -> bool:
    schedule = previous.fit.schedule
    if not previous.was_interrupted or not np.array_equal(t_max, schedule.t_max):
        return False
    try:
        asked = make_schedule(schedule.now, t_max, times, model.size, False).times
    except ValueError:
        return False
    asked, planned = (part[part > schedule.now] for part in (asked, schedule.times))
    same_times = asked.shape == planned.shape and np.allclose(asked, planned, 1e-12, 0)
    return same_times and _is_same_problem(model, past, previous)


def _is_same_problem(model: Model, past: Carry, previous: Stage) -> bool:
    keeps_teacher = model.teacher_factor is None or past.keeps_teacher
    return keeps_teacher and resuming.is_same_problem(model, previous)


def _taken_up(model: Model, options: Options, interrupted: Stage) -> Stage:
    """The interrupted fit itself, so that it ends as if unbroken. A copy, in case it fails."""
    old = interrupted.fit
    engine = type(old.engine)(model, old.engine.start)
    engine.restore(old.engine.example, old.engine.snapshot())
    fit = Fit(engine, old.schedule, options.test_size, old.largest_start, old.diverged_at < 0)
    fit.restore(old.history, old.t, old.diverged_at)
    return replace(interrupted, fit=fit)


def _add_theory(stage: Stage, previous: Stage | None, setup: Setup) -> None:
    fit, options = stage.fit, setup.options
    before = Prediction() if previous is None else previous.prediction.first(len(stage.earlier))
    if previous is not None and previous.was_interrupted and stage.beginning.weight is None:
        # Not done at the time, since Ctrl-C must answer at once.
        before = before.ended_at(previous.fit.t, is_unchanged(previous.model))
    schedule = replace(fit.schedule, times=fit.planned_times)
    is_first = previous is None and options.theory is not None
    stage.prediction = (setup.control.predict if is_first else operator.call)(
        before.extended,
        stage.model,
        options.theory,
        schedule,
        fit.engine.start,
        stage.handover,
        stage.first_snapshot,
        options.fluctuations,
    )
