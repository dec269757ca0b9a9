"""Between a fit and its checkpoint."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .._support.fingerprints import fingerprint, same_fingerprint
from .._support.messages import warn
from .._support.torch_internals import tree_map_only
from ..dynamics.law import Law
from ..dynamics.observables import order_parameters
from ..engines.base import Snapshot
from .checkpoint import Checkpoint, OtherFit, check_same_fit, checkpoint_path, refusal
from .history import History
from .run_log import RunLog
from .schedule import Schedule, with_stored_times
from .settings import describe_problem, fingerprints, rule_numbers
from .stage import Beginning, Stage


def take_checkpoint(stage: Stage, has_ended: bool) -> Checkpoint:
    fit, history = stage.fit, stage.fit.history
    written = stage.written_back if has_ended else None
    snapshot = fit.engine.snapshot()
    return Checkpoint(
        settings=stage.settings[-1],
        fingerprints=stage.fingerprints,
        rule_numbers=rule_numbers(stage.law),
        planned_times=torch.tensor(fit.schedule.times),
        first_example=fit.engine.start.example,
        first_weight=stage.first_weight,
        written_back=None if written is None else fingerprint(written),
        was_stopped=stage.was_stopped,
        example=fit.engine.example,
        t=fit.t,
        students=snapshot.rows,
        basis=fit.engine.form.basis(),
        scalars=snapshot.scalars,
        rule_state=snapshot.memory,
        has_held_a_length=fit.has_held_a_length,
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
        weight, scalars = _saved_start(path, saved, beginning.weight, beginning.scalars)
        stage = start(Beginning(weight, scalars, seed, saved.first_example, schedule))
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
    path: Path, saved: Checkpoint, weight: Tensor | None, scalars: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """What to start from. The student may be as the saved fit found it, or as it left it."""
    if weight is None and saved.first_weight is None:
        return None, scalars
    if weight is not None and scalars is not None and saved.first_weight is not None:
        mark = fingerprint(weight)
        is_as_left = saved.written_back is not None and same_fingerprint(saved.written_back, mark)
        if is_as_left and same_fingerprint(fingerprint(saved.scalars[0]), fingerprint(scalars)):
            scalars = scalars.new_tensor(saved.settings["student.readout"] or [])
        if is_as_left or same_fingerprint(fingerprint(saved.first_weight), mark):
            return saved.first_weight.to(weight), scalars
    raise refusal(
        path,
        "it has other settings: the student's weights differ (torch.manual_seed makes them repeat)",
    )


def _restore(stage: Stage, path: Path, saved: Checkpoint, may_extend: bool) -> None:
    fit, marks = stage.fit, (stage.fingerprints, rule_numbers(stage.law))
    check_same_fit(path, saved, stage.settings[-1], *marks, fit.schedule.times, may_extend)

    def placed(part: Tensor) -> Tensor:  # an optimiser keeps its step count on the host
        return part.to(fit.problem.device) if part.ndim else part

    rows = saved.students
    if saved.basis is not None:
        rows = fit.engine.form.from_basis(rows, saved.basis)
    snapshot = Snapshot(*tree_map_only(Tensor, placed, (rows, saved.scalars, saved.rule_state)))
    fit.engine.restore(saved.example, snapshot)
    recorded = History(saved.times.numpy(), {name: v.numpy() for name, v in saved.values.items()})
    fit.restore(recorded, saved.t, saved.diverged_at.numpy(), saved.has_held_a_length)
    stage.was_stopped = saved.was_stopped
    if saved.basis is None and fit.engine.form.is_left_to_rounding():
        _check_unstored_basis(stage, path, recorded)


def _check_unstored_basis(stage: Stage, path: Path, recorded: History) -> None:
    """Format 1 stored no basis. If it ends at a point, that point shows whether ours fits."""
    fit = stage.fit
    cause = (
        "of format 1, which did not store its basis, and two of its teachers depend on each other"
    )
    if not len(recorded) or recorded.times[-1] != fit.t:
        warn(
            f"{path} is {cause}. It goes on correctly only under the build of torch that wrote it."
        )
        return
    with np.errstate(all="ignore"):
        values = order_parameters(fit.problem, fit.engine.advance([fit.engine.example])[0])
    for name in values.keys() & recorded.values.keys():
        stored = recorded.values[name][-1]
        if not (np.isclose(values[name], stored, rtol=1e-4, atol=1e-6) | np.isnan(stored)).all():
            raise ValueError(
                f"Cannot resume: {path} is {cause}. This build of torch finds another basis; "
                "finish the run under the one that wrote it."
            )


def is_same_problem(law: Law, stage: Stage) -> bool:
    """Whether `law`, which is of the student that `stage` left, goes on with the same fit."""
    now, before = fingerprints(law), stage.fingerprints
    words = describe_problem(law, stage.fit.engine.start.scalars[0])
    return (
        words.items() <= stage.settings[-1].items()
        and law.recording.calls == stage.law.recording.calls
        and now.keys() == before.keys()
        and all(same_fingerprint(now[name], before[name]) for name in before)
    )
