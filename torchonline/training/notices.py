"""Warnings that say what a fit has not done, or why some of its values are absent."""

from collections.abc import Iterator

import numpy as np

from .._support.messages import warn
from ..dynamics.divergence import DivergenceWarning
from .fit import MOST_STATE_NUMBERS
from .refusals import HIDDEN_DIRECTION, has_hidden_direction
from .stage import Stage


def warn_of_repeated_call(t_max: float) -> None:
    warn(
        f"No update takes place in this fit: the trainer's clock already reads t_max={t_max:g}, "
        "which is the time to stop at, not a duration."
    )


def warn_of_no_update(stage: Stage) -> None:
    """`fit(0)` asks for none: it measures the start."""
    fit, size, each = stage.fit, stage.model.size, stage.model.batch_size
    first, last = (
        x - fit.engine.start.origin for x in (fit.engine.start.example, fit.last_example)
    )
    if first // each == last // each and fit.schedule.t_max:
        cause = f"{last - first} example{'s' * (last - first != 1)} at in_features={size}"
        if last > first:
            cause += f", which do not complete a batch of {each}"
        warn(
            f"No update takes place in this fit: from t = {fit.schedule.now:g} to "
            f"{fit.schedule.t_max:g} there are {cause}. The first would come at "
            f"t_max={(first // each + 1) * each / size:.10g}."
        )


def what_was_lost(stage: Stage) -> Iterator[str]:
    if stage.model.memory_shape is not None and not stage.fit.records_memory:
        yield (
            f"The result has no rule_state, which would take more than {MOST_STATE_NUMBERS:,} "
            "numbers. To record it, lower replicas or times."
        )
    if stage.fit.vanished(stage.last_state).any():
        yield (
            "A unit has shrunk until float64 lost its direction, so R_J and the other cosines are "
            "NaN from then on. If its activation jumps at 0, as a sign does, so is every value of "
            "that learner and its pupils. Lower the shrinkage, or stop earlier."
        )
    if stage.fit.has_missed_a_point:
        yield (
            "A unit that started from zero was at first too short for float64 to hold its "
            "direction, so its learner is NaN at those points."
        )
    if has_hidden_direction(stage):
        yield f"{HIDDEN_DIRECTION} This fit is not affected, but no later one can go on from it."
    if stage.left.rescaled is not None:
        yield (
            f"The student's length is beyond what {stage.left.rescaled} can hold, so its weights "
            "are written back with their direction but another length. The results and later fits "
            "are not affected."
        )


def warn_of_divergence(stage: Stage) -> None:
    fit, theory_time = stage.fit, stage.prediction.diverged_at
    is_new = np.isfinite(fit.diverged_at)
    if is_new.any():
        is_new &= ~fit.without_answers(stage.last_state)
    if is_new.any():
        names = [repr(x) for x, own in zip(stage.model.names, is_new.T, strict=False) if own.any()]
        what = (
            f"{is_new.any(1).sum()} of {len(is_new)} replicas{' of ' * bool(names)}"
            f"{', '.join(names)} diverged, the first by t = {fit.diverged_at[is_new].min():g}"
        )
    elif theory_time is not None and theory_time <= fit.t and not fit.is_dead.any():
        what = f"The theory diverged at t = {theory_time:g}"
    else:
        return
    warn(
        f"{what}; values are NaN from then on. The student's length passed 10⁴ (1 + t) times its "
        "starting scale, or the rule returned NaN. A lower learning rate usually helps.",
        DivergenceWarning,
    )
