"""What a fit tells the user: why it is refused, what it has not done, or why values are absent."""

from collections.abc import Iterator

import numpy as np
import torch

from .._support.messages import warn
from ..dynamics.divergence import DivergenceWarning
from ..dynamics.model import Model
from .independence import follows_examples
from .run import MOST_STATE_NUMBERS, Run

_HIDDEN_DIRECTION = (
    "A unit has shrunk to nothing along the directions in which the inputs vary, so that in its "
    "weights the rounding of the other directions hides it. Pass the covariance's eigenvalues, "
    "with the weights in its eigenbasis."
)


def nothing_to_train(t_max: float) -> ValueError:
    return ValueError(
        f"The trainer's clock already reads t_max={t_max:g}, so the changes since the last fit "
        f"would have no effect. t_max is the time to stop at, not a duration: pass "
        f"t_max={2 * t_max or 1:g} to train for {t_max or 1:g} more."
    )


def refuse_other_size_or_names(before: Model, model: Model) -> None:
    if before.size != model.size:
        raise ValueError(
            f"The trainer's clock counts in units of in_features={before.size}, "
            f"and the modules now have {model.size}; make a new Trainer."
        )
    if before.names != model.names:
        raise ValueError(
            f"The trainer's result is over the learners {before.names}, and they are now "
            f"{model.names}; make a new Trainer."
        )


def refuse_teacher_of_one_replica(run: Run) -> None:
    rows = torch.cat([run.model.fixed_rows, run.carry.added[1:]])
    if run.engine.start.replicas > 1 and any(
        follows_examples(rows, first.to(rows), last.to(rows)[None])
        for first, last in run.earlier_paths
    ):
        raise ValueError(
            "A teacher of this fit was made from one that has drifted. That module holds replica "
            "0's path, which the other replicas have not followed. To keep every path, go on with "
            "that teacher's weights as they were left; its drift may be set to 0. Otherwise start "
            "a new Trainer from the modules."
        )


def refuse_hidden_direction(previous: Run) -> None:
    if _has_hidden_direction(previous):
        raise ValueError(f"A later fit cannot go on from the last. {_HIDDEN_DIRECTION}")


def _has_hidden_direction(run: Run) -> bool:
    """Whether a singular matrix leaves a unit too little of its length to survive rounding."""
    spectrum = run.model.inputs.spectrum
    if spectrum is None or spectrum.axes is None:
        return False
    rows = run.model.student_rows
    seen, lengths = run.last_state.Q[:, rows], run.engine.squared_lengths()[:, rows]
    return bool(((seen > 0) & (seen < 1e-24 * float(spectrum.variances.max()) * lengths)).any())


def warn_of_repeated_call(t_max: float) -> None:
    warn(
        f"No update takes place in this fit: the trainer's clock already reads t_max={t_max:g}, "
        "which is the time to stop at, not a duration."
    )


def warn_of_no_update(run: Run) -> None:
    """Warn of a fit that is too short for one update, unless it is `fit(0)`."""
    size, each = run.model.size, run.model.batch_size
    first, last = (
        x - run.engine.start.origin for x in (run.engine.start.example, run.last_example)
    )
    if first // each == last // each and run.times.end:
        cause = f"{last - first} example{'s' * (last - first != 1)} at in_features={size}"
        if last > first:
            cause += f", which do not complete a batch of {each}"
        warn(
            f"No update takes place in this fit: from t = {run.times.start:g} to "
            f"{run.times.end:g} there are {cause}. The first would come at "
            f"t_max={(first // each + 1) * each / size:.10g}."
        )


def what_was_lost(run: Run) -> Iterator[str]:
    if any(learner.state_size for learner in run.model.learners) and not run.records_memory:
        yield (
            f"The result has no rule_state, which would take more than {MOST_STATE_NUMBERS:,} "
            "numbers. To record it, lower replicas or times."
        )
    if run.vanished(run.last_state).any():
        yield (
            "A unit has shrunk until float64 lost its direction, so R_J and the other cosines are "
            "NaN from then on. If its activation jumps at 0, as a sign does, so is every value of "
            "that learner and its pupils. Lower the shrinkage, or stop earlier."
        )
    if run.has_missed_a_point:
        yield (
            "A unit that started from zero was at first too short for float64 to hold its "
            "direction, so its learner is NaN at those points."
        )
    if _has_hidden_direction(run):
        yield f"{_HIDDEN_DIRECTION} This fit is not affected, but no later one can go on from it."
    if run.rescaled_dtype is not None:
        yield (
            f"The student's length is beyond what {run.rescaled_dtype} can hold, so its weights "
            "are written back with their direction but another length. The results and later fits "
            "are not affected."
        )


def warn_of_divergence(run: Run) -> None:
    theory_time = run.prediction.diverged_at
    is_new = np.isfinite(run.diverged_at)
    if is_new.any():
        is_new &= ~run.without_answers(run.last_state)
    if is_new.any():
        names = [repr(x) for x, own in zip(run.model.names, is_new.T, strict=False) if own.any()]
        what = (
            f"{is_new.any(1).sum()} of {len(is_new)} replicas{' of ' * bool(names)}"
            f"{', '.join(names)} diverged, the first by t = {run.diverged_at[is_new].min():g}"
        )
    elif theory_time is not None and theory_time <= run.t and not run.is_dead.any():
        what = f"The theory diverged at t = {theory_time:g}"
    else:
        return
    warn(
        f"{what}; values are NaN from then on. The student's length passed 10⁴ (1 + t) times its "
        "starting scale, or the rule returned NaN. A lower learning rate usually helps.",
        DivergenceWarning,
    )
