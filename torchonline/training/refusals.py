"""Later fits that could not do what they were asked, or would give wrong numbers."""

import torch

from ..dynamics.model import Model
from .independence import follows_examples
from .stage import Stage

HIDDEN_DIRECTION = (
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


def refuse_other_frame(before: Model, model: Model) -> None:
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


def refuse_teacher_of_one_replica(stage: Stage) -> None:
    rows = torch.cat([stage.model.fixed_rows, stage.handover.added[1:]])
    if stage.fit.engine.start.replicas > 1 and any(
        follows_examples(rows, first.to(rows), last.to(rows)[None])
        for first, last in stage.earlier_paths
    ):
        raise ValueError(
            "A teacher of this fit was made from one that has drifted. That module holds replica "
            "0's path, which the other replicas have not followed. To keep every path, go on with "
            "that teacher's weights as they were left; its drift may be set to 0. Otherwise start "
            "a new Trainer from the modules."
        )


def has_hidden_direction(stage: Stage) -> bool:
    """Whether a singular matrix leaves a unit too little of its length to survive rounding."""
    spectrum = stage.model.inputs.spectrum
    if spectrum is None or spectrum.axes is None:
        return False
    rows = stage.model.student_rows
    seen, lengths = stage.last_state.Q[:, rows], stage.fit.engine.squared_lengths()[:, rows]
    return bool(((seen > 0) & (seen < 1e-24 * float(spectrum.variances.max()) * lengths)).any())
