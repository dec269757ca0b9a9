"""Between a fit and its checkpoint."""

from pathlib import Path

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..probe import CheckedRule
from .checkpoint import Checkpoint, check_same_fit, refusal
from .history import History
from .settings import describe_problem, fingerprint, fingerprints, same_fingerprint
from .stage import Stage


def take_checkpoint(stage: Stage, has_ended: bool) -> Checkpoint:
    fit, history = stage.fit, stage.fit.history
    written = stage.written_back if has_ended else None
    return Checkpoint(
        settings=stage.settings[-1],
        fingerprints=fingerprints(fit.engine.rule),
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


def saved_start(path: Path, saved: Checkpoint, weight: Tensor | None) -> Tensor | None:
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


def restore(stage: Stage, path: Path, saved: Checkpoint, may_extend: bool) -> None:
    fit, settings = stage.fit, stage.settings[-1]
    check_same_fit(
        path, saved, settings, fingerprints(fit.engine.rule), fit.schedule.times, may_extend
    )

    def placed(part: Tensor) -> Tensor:  # an optimiser keeps its step count on the host
        return part.to(fit.problem.device) if part.ndim else part

    fit.engine.restore(
        saved.example, placed(saved.students), tree_map_only(Tensor, placed, saved.rule_state)
    )
    recorded = History(saved.times.numpy(), {name: v.numpy() for name, v in saved.values.items()})
    fit.restore(recorded, saved.t, saved.diverged_at.numpy())
    stage.was_stopped = saved.was_stopped


def is_same_problem(rule: CheckedRule, stage: Stage) -> bool:
    now, before = fingerprints(rule), fingerprints(stage.fit.engine.rule)
    same_words = describe_problem(rule).items() <= stage.settings[-1].items()
    return same_words and all(same_fingerprint(now[name], before[name]) for name in before)
