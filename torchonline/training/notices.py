"""Warnings about a fit that runs, but whose numbers may not mean what they seem to."""

from collections.abc import Iterator

import numpy as np
import torch

from .._support.messages import warn
from ..dynamics.divergence import DivergenceWarning
from ..dynamics.state import LEAST_Q
from .fit import MOST_STATE_NUMBERS
from .independence import follows_examples
from .stage import Stage


def teachers_of_one_replica(stage: Stage) -> Iterator[str]:
    rows = torch.cat([stage.process.fixed_rows, stage.handover.added[1:]])
    if stage.fit.engine.start.replicas > 1 and any(
        follows_examples(rows, first.to(rows), last.to(rows)[None])
        for first, last in stage.earlier_paths
    ):
        yield (
            "A teacher of this fit was made from one that has drifted. That module held replica "
            "0's path, which the other replicas have not followed, so their errors are too large. "
            "To keep every path, go on with that teacher as it was left; its drift may be set to 0."
        )


def what_was_lost(stage: Stage) -> Iterator[str]:
    if stage.process.memory_shape is not None and not stage.fit.records_memory:
        yield (
            f"The result has no rule_state, which would take more than {MOST_STATE_NUMBERS:,} "
            "numbers. To record it, lower replicas or times."
        )
    if stage.fit.has_lost_a_direction:
        yield (
            "A unit shrank to nothing within a few examples, so that float64 lost its direction. "
            "From then on eps_g and R_J are those of a zero student. Lower the shrinkage."
        )
    elif stage.fit.has_held_a_length:
        yield (
            f"A unit's Q fell below {LEAST_Q:g}. It is held there so that it keeps its direction, "
            "on which eps_g and R_J depend; from then on Q, l and R are too large."
        )
    if _is_hidden_by_rounding(stage):
        yield (
            "A unit has shrunk to nothing along the directions in which the inputs vary, beside "
            "its weights in the others. This fit is not affected, but rounding hides its direction "
            "in the weights that are written back, and from a later fit. Pass the covariance's "
            "eigenvalues, with the weights in its eigenbasis."
        )
    if stage.left.rescaled is not None:
        yield (
            f"The student's length is beyond what {stage.left.rescaled} can hold, so its weights "
            "are written back with their direction but another length. The results and later fits "
            "are not affected. To keep the length, make the student with dtype=torch.float64."
        )


def _is_hidden_by_rounding(stage: Stage) -> bool:
    spectrum, history = stage.process.inputs.spectrum, stage.fit.history
    if spectrum is None or spectrum.axes is None or not len(history):
        return False
    Q = history.values["Q_matrix"][-1].diagonal(0, -2, -1)
    longest = max(float(weight.double().square().sum(1).max()) for weight in stage.left.weights)
    return bool(((Q > 0) & (1e-24 * float(spectrum.variances.max()) * longest > Q)).any())


def warn_of_divergence(stage: Stage) -> None:
    times, theory_time = stage.fit.diverged_at, stage.prediction.diverged_at
    now = times[np.isfinite(times)]
    if len(now):
        what = f"{len(now)} of {len(times)} replicas diverged, the first by t = {now.min():g}"
    elif theory_time is not None and theory_time <= stage.fit.t and np.isnan(times).all():
        what = f"The theory diverged at t = {theory_time:g}"
    else:
        return
    warn(
        f"{what}; values are NaN from then on. The student's length passed 10⁴ (1 + t) times its "
        "starting scale, or the rule returned NaN. A lower learning rate usually helps.",
        DivergenceWarning,
    )
