"""Between a fit and its checkpoint."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from .._support.messages import warn
from .._support.torch_internals import tree_map_only
from ..dynamics.checks import CheckedRule
from .checkpoint import Checkpoint, OtherFit, check_same_fit, checkpoint_path, refusal
from .history import History
from .run_log import RunLog
from .settings import describe_problem, fingerprint, fingerprints, same_fingerprint
from .stage import Stage


def take_checkpoint(stage: Stage, has_ended: bool) -> Checkpoint:
    fit, history = stage.fit, stage.fit.history
    written = stage.written_back if has_ended else None
    return Checkpoint(
        settings=stage.settings[-1],
        fingerprints=stage.fingerprints,
        planned_times=torch.tensor(fit.schedule.times),
        first_example=fit.engine.start.example,
        first_weight=stage.first_weight,
        written_back=None if written is None else fingerprint(written),
        was_stopped=stage.was_stopped,
        example=fit.engine.example,
        t=fit.t,
        students=fit.engine.students(),
        rule_state=fit.engine.rule_state(),
        diverged_at=torch.tensor(fit.diverged_at),
        times=torch.tensor(history.times),
        values={name: torch.tensor(value) for name, value in history.values.items()},
    )


def resumed(
    log: RunLog,
    index: int,
    start: Callable[[Tensor | None, int, int], Stage],
    weight: Tensor | None,
    seed: int | None,
) -> Stage | None:
    """Fit number `index` as its checkpoint has it, or None if it is to start afresh."""
    if (saved := log.saved(index)) is None:
        return None
    path, is_replay = checkpoint_path(log.folder, index), log.has_fit(index + 1)
    try:
        seed = saved.settings["seed"] if seed is None else seed
        stage = start(_saved_start(path, saved, weight), seed, saved.first_example)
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


def _saved_start(path: Path, saved: Checkpoint, weight: Tensor | None) -> Tensor | None:
    """The weight to start from. The student may be as the saved fit found it, or as it left it."""
    if weight is None and saved.first_weight is None:
        return None
    if weight is not None and saved.first_weight is not None:
        known = (fingerprint(saved.first_weight), saved.written_back)
        if any(mark is not None and same_fingerprint(mark, fingerprint(weight)) for mark in known):
            return saved.first_weight.to(weight)
    raise refusal(
        path,
        "it has other settings: the student's weights differ (torch.manual_seed makes them repeat)",
    )


def _restore(stage: Stage, path: Path, saved: Checkpoint, may_extend: bool) -> None:
    fit, settings = stage.fit, stage.settings[-1]
    check_same_fit(path, saved, settings, stage.fingerprints, fit.schedule.times, may_extend)

    def placed(part: Tensor) -> Tensor:  # an optimiser keeps its step count on the host
        return part.to(fit.problem.device) if part.ndim else part

    fit.engine.restore(
        saved.example, placed(saved.students), tree_map_only(Tensor, placed, saved.rule_state)
    )
    recorded = History(saved.times.numpy(), {name: v.numpy() for name, v in saved.values.items()})
    fit.restore(recorded, saved.t, saved.diverged_at.numpy())
    stage.was_stopped = saved.was_stopped


def is_same_problem(rule: CheckedRule, stage: Stage) -> bool:
    now, before = fingerprints(rule), stage.fingerprints
    same_words = describe_problem(rule).items() <= stage.settings[-1].items()
    return (
        same_words
        and now.keys() == before.keys()
        and all(same_fingerprint(now[name], before[name]) for name in before)
    )
