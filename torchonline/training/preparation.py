"""Everything that a fit checks and builds before it trains. Nothing here changes a trainer."""

import operator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._support import arguments
from ..dynamics.building import build_model, is_unchanged
from ..dynamics.description import working_bytes
from ..dynamics.model import Model
from ..dynamics.starting import Carry
from ..engines import selection
from ..theory.integration import unsupported
from . import checkpoint, notices
from .config import TrainerConfig, check_times
from .loop import FitControl
from .prediction import Prediction, first_state
from .run import Run, recorded_memory
from .signature import Signature, model_signature

_ARRAYS_TO_MEASURE = 8
_COPIES_AT_A_START = 7


def prepare(
    config: TrainerConfig,
    t_max: Any,
    times: Any,
    last_model: Model,
    previous: Run | None,
    control: FitControl,
    held: ExitStack,
) -> Run:
    """The run for one call of `fit`, or `previous` if the call asks for nothing new.

    `last_model` is the one that the trainer has checked last. A folder that the run resumes from
    stays locked until `held` closes.
    """
    carry = Carry(last_model) if previous is None else _carry_from(previous, config)
    is_checked = control.is_model_checked and previous is None
    model = last_model if is_checked else build_model(config, carry)
    if previous is None:
        _refuse_other_shapes(config, last_model, model)
    else:
        notices.refuse_other_size_or_names(last_model, model)
        if _repeats_interrupted(previous, t_max, times) and _is_same_model(previous, model, carry):
            return previous.continued(model)
        config = replace(config, starts="shared")  # or an edit would undo the training

    has_point_now = previous is not None and previous.history.ends_at(carry.t)
    fit_times = check_times(carry.t, t_max, times, model.size, has_point_now)
    if previous is not None and fit_times.end == carry.t:
        if not _is_same_model(previous, model, carry):
            raise notices.nothing_to_train(carry.t)
        if not len(fit_times.points):
            return previous  # a notebook's cell is run again: there is nothing to do, or to store
    kept = previous if carry.keeps_students else None
    if kept is not None:
        notices.refuse_hidden_direction(kept)
    check_feasible(model, config, len(fit_times.points), kept)

    # A student that was reset must not meet the same examples again.
    example = max(carry.example, *(int(x.examples_seen) for x in config.students.values()))
    weight = None if kept else config.starting_weight()
    carry = replace(carry, weight=weight, example=example).into(model)
    start, run = partial(Run, previous=previous, threads=control.threads), None
    if (store := control.store) is not None and store.may_hold_checkpoints:
        held.enter_context(store.held())
        index = previous.index + 1 if previous else 0
        if (saved := store.saved(index)) is not None:
            try:
                run = checkpoint.resumed(saved, start, model, config, carry, fit_times)
            except checkpoint.CheckpointMismatch:
                if not store.set_aside(index, saved):
                    raise
    run = run or start(model, config, carry, fit_times)
    notices.refuse_teacher_of_one_replica(run)
    run.prediction = _predict(run, previous, config, control)
    return run


def _carry_from(previous: Run, config: TrainerConfig) -> Carry:
    """The replicas keep whatever the user has left as the `previous` fit wrote it."""
    now = Signature(exact=previous.module_values(config))
    changed = Signature(exact=previous.written).diff(now)
    has_weights = changed.keys().isdisjoint({"weights", "examples"})
    keeps_readouts = has_weights and "readouts" not in changed
    # One replica's trained readout does not fit the others' weights.
    keeps_students = keeps_readouts if previous.shows_readout else has_weights
    has_drifted = previous.model.teacher_factor is not None
    return Carry(
        earlier=previous.model,
        t=previous.t,
        example=previous.engine.example,
        keeps_students=keeps_students,
        keeps_readouts=keeps_readouts,
        keeps_teacher=keeps_students and has_drifted and "teacher" not in changed,
        readouts_differ=keeps_students and previous.shows_readout and config.replicas > 1,
    )


def _refuse_other_shapes(config: TrainerConfig, before: Model, model: Model) -> None:
    shapes = [[(x.name, x.units, own.size) for x in own.learners] for own in (before, model)]
    if isinstance(config.starts, Tensor) and shapes[0] != shapes[1]:
        raise ValueError("The student no longer has the shape of starts; make a new Trainer.")


def _repeats_interrupted(previous: Run, t_max: Any, times: Any) -> bool:
    """Whether the `previous` fit was interrupted, and had these same arguments."""
    before = previous.times
    if not previous.was_interrupted or not np.array_equal(t_max, before.end):
        return False
    try:
        asked = check_times(before.start, t_max, times, previous.model.size, False).points
    except ValueError:
        return False
    asked, planned = (points[points > before.start] for points in (asked, before.points))
    return asked.shape == planned.shape and np.allclose(asked, planned, 1e-12, 0)


def _is_same_model(previous: Run, model: Model, carry: Carry) -> bool:
    """Whether nothing that affects learning has changed since the `previous` fit."""
    keeps_all = carry.keeps_readouts and (carry.keeps_teacher or model.teacher_factor is None)
    if not keeps_all or model.scalar_places != previous.model.scalar_places:
        return False
    now = model_signature(model, previous.engine.start.scalars[0, model.readout_entries], "shared")
    return not previous.signature.diff(now, ignore={"starts", "the starts"})


def _predict(
    run: Run, previous: Run | None, config: TrainerConfig, control: FitControl
) -> Prediction:
    before = Prediction() if previous is None else previous.prediction.first(len(run.earlier))
    weight = run.carry.weight
    if previous is not None and previous.was_interrupted and weight is None:
        # This was put off at the time, since Ctrl-C must answer at once.
        before = before.ended_at(previous.t, is_unchanged(previous.model))
    is_first = previous is None and config.theory is not None
    return (control.predict if is_first else operator.call)(
        before.extended,
        run.model,
        config.theory,
        replace(run.times, points=run.planned_points),
        run.engine.start,
        run.carry,
        None if weight is None else first_state(run.model, weight, config.starts),
        config.fluctuations,
    )


def check_feasible(
    model: Model, config: TrainerConfig, points: int, kept: Run | None = None
) -> None:
    """Refuse an engine or a theory that cannot work, and a run that cannot fit in memory.

    `kept` is the run whose replicas go on, if any.
    """
    engine, task = selection.choose(model, config.engine, config.backend), model.task
    if config.theory not in (None, "auto") and (reason := unsupported(model, config.theory)):
        raise ValueError(f"theory={config.theory!r} is not available: {reason}. Use theory='auto'.")

    rows, replicas, learners = model.rows, config.replicas, len(model.learners)
    # Replicas that start apart have a few coordinates each, or else N weights for each row.
    has_weights = kept.has_weights if kept else isinstance(config.starts, Tensor)
    start_apart = kept is not None or has_weights or config.starts == "random"
    needs_weights = engine.name == "weights" or model.inputs.spectrum is not None
    copies_weights = start_apart and (has_weights or needs_weights)
    length = model.size if copies_weights else start_apart * (model.span_size + 4 * rows)
    starts = replicas * _COPIES_AT_A_START * 8 * rows * length
    state = starts + engine.bytes_needed(model, replicas)
    state += working_bytes(rows * model.size, model.fixed_rows.numel())
    units = max(learner.units for learner in model.learners)
    each_learner = 6 + units * (units + task.truth_units) + task.members + len(task.watched)
    each_learner += 2 * len(model.errors) * (1 + len(task.watched))
    each_point = learners * (each_learner + learners - 1) + model.scalars + len(model.observables)
    each_point += recorded_memory(model, replicas, points)
    # Measuring a point takes several arrays with a number for each pair of rows.
    pairs = rows * (rows + task.truth_units)
    record = 8 * replicas * (3 * each_point * points + _ARRAYS_TO_MEASURE * pairs)
    what = (
        f"A run with replicas={replicas:,} and units={sum(x.units for x in model.learners):,} at "
        f"in_features={model.size:,}, with {points:,} points,"
    )
    fix = "lower replicas, units, in_features or times"
    if copies_weights:
        fix += ". It starts from every replica's own weights, which takes several copies of them"
    on_cpu = model.device.type == "cpu"
    arguments.fits_in_memory(what, state + record * on_cpu, model.device, fix)
    if not on_cpu:  # the replicas' starts are drawn and factorised on the host
        arguments.fits_in_memory(what, max(record, starts), torch.device("cpu"), fix)
