"""Between a fit and its checkpoint."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._support.fingerprints import fingerprint, same_fingerprint
from .._support.messages import warn
from .._support.torch_internals import tree_map_only
from ..dynamics.model import Model
from ..dynamics.variables import student_key
from ..engines.base import EngineState
from ..engines.selection import CannotRun
from . import old_formats
from .checkpoint import Checkpoint, OtherFit, check_same_fit, checkpoint_path, refusal
from .history import History
from .modules import Left
from .run_log import RunLog
from .schedule import Schedule, with_stored_times
from .settings import changed_settings, describe_model, fingerprints, rule_numbers
from .stage import Beginning, Stage


def take_checkpoint(stage: Stage, has_ended: bool) -> Checkpoint:
    fit, history = stage.fit, stage.fit.history
    left = stage.left if has_ended else Left()
    written = [weight.double() for weight in left.weights]
    snapshot = fit.engine.snapshot()
    earlier = snapshot.block_start
    return Checkpoint(
        settings=stage.settings[-1],
        fingerprints=stage.fingerprints,
        rule_numbers=rule_numbers(stage.model),
        planned_times=torch.tensor(fit.schedule.times),
        first_example=fit.engine.start.example,
        first_weight=stage.beginning.weight,
        first_teacher=stage.beginning.teacher,
        written_back=fingerprint(torch.cat(written)) if written else None,
        teacher_written_back=None if left.teacher is None else fingerprint(left.teacher),
        was_stopped=stage.was_stopped,
        example=fit.engine.example,
        t=fit.t,
        students=snapshot.rows,
        basis=fit.engine.form.basis(snapshot.rows),
        scalars=snapshot.scalars,
        rule_state=snapshot.memory,
        block_start=None if earlier is None else [earlier[0], *earlier[1][:4]],
        exponents=snapshot.exponents,
        diverged_at=torch.tensor(fit.diverged_at),
        times=torch.tensor(history.times),
        values={name: torch.tensor(value) for name, value in history.values.items()},
    )


def resumed(
    log: RunLog,
    index: int,
    start: Callable[[Beginning], Stage],
    beginning: Beginning,
    takes_saved_seed: bool,
) -> Stage | None:
    """Fit number `index` as its checkpoint has it, or None if it is to start afresh."""
    if (saved := log.saved(index)) is None:
        return None
    path, is_replay = checkpoint_path(log.folder, index), log.has_fit(index + 1)
    try:
        seed = saved.settings["seed"] if takes_saved_seed else beginning.seed
        schedule = _with_saved_times(beginning.schedule, saved.planned_times.numpy())
        modules = _saved_start(path, saved, beginning)
        beginning = Beginning(*modules, seed, saved.first_example, schedule)
        try:  # "auto" may find a faster engine than the version that wrote it
            ran_on = saved.settings["engine"], saved.settings["backend"]
            stage = start(beginning._replace(saved_with=ran_on))
        except CannotRun:  # the settings will name what has changed
            stage = start(beginning)
        _restore(stage, path, saved, may_extend=not is_replay)
    except OtherFit:
        trained_nothing = index > 0 and saved.example == saved.first_example and not is_replay
        if not (trained_nothing or log.wrote(index)):
            raise
        log.set_aside(index)  # the trainer's own failed call, which this one corrects
        return None
    stage.is_replay = is_replay
    if is_replay and not stage.fit.is_done and not stage.was_stopped:
        stage.was_interrupted = True
        warn(
            f"The fit in {path} was interrupted at t = {saved.t:g}, and another fit went on from "
            f"there. So this call ends there too, short of t_max={stage.fit.schedule.t_max:g}."
        )
    return stage


def _with_saved_times(schedule: Schedule, saved: np.ndarray) -> Schedule:
    """Times that differ from saved ones only by rounding are those."""
    times = with_stored_times(schedule.times, saved).clip(schedule.now, schedule.t_max)
    return replace(schedule, times=times if (np.diff(times) > 0).all() else schedule.times)


def _saved_start(
    path: Path, saved: Checkpoint, beginning: Beginning
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """What to start from. The modules may be as the saved fit found them, or as it left them."""
    weight, readouts, teacher = beginning[:3]

    def first(whose: str, now: Tensor | None, found: Tensor | None, left: Tensor | None) -> Any:
        if now is None and found is None:
            return None
        if (
            now is not None
            and found is not None
            and (_has(now, left) or _has(now, fingerprint(found)))
        ):
            return found.to(now)
        raise refusal(
            path,
            f"it has other settings: {whose} weights differ (torch.manual_seed makes them repeat)",
        )

    is_as_left = weight is not None and _has(weight, saved.written_back)
    if (
        is_as_left
        and readouts is not None
        and _has(readouts, fingerprint(saved.scalars[0, : len(readouts)]))
    ):
        keys = map(student_key, saved.settings.get("learners", [None]))
        found = [x for key in keys for x in saved.settings[f"{key}.readout"] or []]
        readouts = readouts.new_tensor(found) if len(found) == len(readouts) else readouts
    weight = first("the student's", weight, saved.first_weight, saved.written_back)
    # Where only one of the two teachers drifts, the settings will name that difference.
    drifted = "teacher.drift" in saved.settings
    has_begun_to, has_ceased_to = teacher is not None and not drifted, teacher is None and drifted
    if (has_begun_to and saved.first_teacher is None) or (has_ceased_to and weight is not None):
        return weight, readouts, teacher
    teacher = first("the teacher's", teacher, saved.first_teacher, saved.teacher_written_back)
    return weight, readouts, teacher


def _has(values: Tensor, mark: Tensor | None) -> bool:
    return mark is not None and same_fingerprint(mark, fingerprint(values))


def _restore(stage: Stage, path: Path, saved: Checkpoint, may_extend: bool) -> None:
    fit, marks = stage.fit, (stage.fingerprints, rule_numbers(stage.model))
    check_same_fit(path, saved, stage.settings[-1], *marks, fit.schedule.times, may_extend)

    def placed(part: Tensor) -> Tensor:  # an optimiser keeps its step count on the host
        return part.to(fit.model.device) if part.ndim else part

    def ours(rows: Tensor, scalars: Tensor, memory: Any, exponents: Any = None) -> EngineState:
        if saved.basis is not None:
            rows = fit.engine.from_basis(rows, saved.basis)
        if exponents is None:
            rows, exponents = old_formats.with_unstored_exponents(fit.engine, placed(rows))
        return EngineState(*tree_map_only(Tensor, placed, (rows, scalars, memory, exponents)))

    snapshot = ours(saved.students, saved.scalars, saved.rule_state, saved.exponents)
    if saved.block_start is not None:
        example, *parts = saved.block_start
        snapshot = snapshot._replace(block_start=(example, ours(*parts)))
    fit.engine.restore(saved.example, snapshot)
    values = {name: value.numpy() for name, value in saved.values.items()}
    if saved.exponents is None:
        values = old_formats.with_present_errors(fit.model, values)
    recorded = History(saved.times.numpy(), values)
    fit.restore(recorded, saved.t, saved.diverged_at.numpy())
    stage.was_stopped = saved.was_stopped
    if saved.basis is None and fit.engine.form.is_left_to_rounding():
        old_formats.check_unstored_basis(fit, path, recorded)


def is_same_problem(model: Model, stage: Stage) -> bool:
    """Whether `model`, which is of the modules that `stage` left, goes on with the same fit."""
    old, scalars = stage.model, stage.fit.engine.start.scalars[0]
    if model.scalar_places != old.scalar_places:
        return False
    now, before = fingerprints(model), stage.fingerprints
    words = [describe_model(own, scalars, "shared") for own in (old, model)]
    return (
        not changed_settings(*words)
        and words[1]["rule"] == stage.settings[-1]["rule"]
        and [x.recording.calls for x in model.lessons] == [x.recording.calls for x in old.lessons]
        and now.keys() == before.keys() - {"the starts"}
        and all(same_fingerprint(now[name], before[name]) for name in now)
    )
