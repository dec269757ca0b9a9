"""Brings checkpoints of formats 1 and 2 up to date."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..dynamics.measures import measure
from ..dynamics.model import Model
from ..dynamics.network import Network, are_classifiers
from ..dynamics.variables import Values
from ..engines import rescaling
from ..engines.base import Engine
from .run import Run


def upgraded(stored: dict[str, Any], version: int) -> dict[str, Any]:
    """The fields of today's `Checkpoint`. The steps below that need the run come later."""
    for migrate in (_from_format_1, _from_format_2)[version - 1 :]:
        stored = migrate(stored)
    return stored


def _from_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had only fixed readouts, so every replica gets the one in the settings."""
    readout, values = stored["settings"]["student.readout"], stored["values"]
    scalars = torch.tensor([readout or []], dtype=torch.float64, device="cpu")
    if readout is not None and values:
        values["readout"] = scalars + 0 * values["Q"][..., None]
    return stored | {
        "rule_numbers": None,
        "basis": None,
        "scalars": scalars,
        "has_held_a_length": False,
    }


def _from_format_2(stored: dict[str, Any]) -> dict[str, Any]:
    """In format 2 a replica diverged as a whole, and the error on data was called eps_test."""
    learners, values = len(stored["settings"].get("learners", [None])), stored["values"]
    if stored["settings"]["inputs"] == "data" and "eps_test" in values:
        values["eps_train"] = values.pop("eps_test")
    del stored["has_held_a_length"]
    diverged_at = stored["diverged_at"][:, None].expand(-1, learners)
    return stored | {"exponents": None, "diverged_at": diverged_at}


def with_present_errors(model: Model, values: Values) -> Values:
    """Convert errors that were stored when only activation="sign" made a classifier."""
    task = model.task
    students = [learner.student for learner in model.learners]
    watched = [network for network, _ in task.watched.values()]
    own = np.array([_error_factor(x, task.teacher) for x in students])
    factors: dict[str, Any] = dict.fromkeys(("eps_g", "eps_average", "eps_test", "eps_train"), own)
    factors["eps_watch"] = np.array([[_error_factor(x, y) for y in watched] for x in students])
    if voters := [students[index] for index in model.voters]:
        was_majority = voters[0].sign_outputs
        factors["eps_mean"] = own[model.voters[0]]
        factors["eps_vote"] = (
            1 if was_majority == are_classifiers(task.teacher, *voters) else np.nan
        )
    return values | {name: values[name] * x for name, x in factors.items() if name in values}


def _error_factor(student: Network, teacher: Network) -> float:
    was_chance = student.sign_outputs and teacher.sign_outputs
    if was_chance == (student.is_classifier and teacher.is_classifier):
        return 1.0
    return np.nan if was_chance else 0.5 / student.outputs


def with_unstored_exponents(engine: Engine, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The rows and exponents for formats 1 and 2, which lost the true length of a short row."""
    Q = rows.square().sum(-1)
    exponents = torch.where(Q == 0, -torch.inf, torch.where(Q < 1e-180, torch.nan, 0.0)).to(Q)
    return rescaling.at_start(engine.rescaling, rows, exponents, engine.form.seen)


def check_unstored_basis(run: Run, path: Path) -> None:
    """Check today's basis against the last point, since format 1 stored no basis."""
    recorded = run.recorded
    cause = (
        "of format 1, which did not store its basis, and two of its teachers depend on each other"
    )
    if not len(recorded) or recorded.times[-1] != run.t:
        raise ValueError(
            f"Cannot resume: {path} is {cause}. It ends between two points, so nothing shows "
            "whether this build of torch finds the same basis. Resume it once with torchonline "
            "0.2 and the build that wrote it, which stores the basis."
        )
    with np.errstate(all="ignore"):
        values = measure(run.model, run.state_now())
    for name in values.keys() & recorded.values.keys():
        stored = recorded.values[name][-1]
        if not (np.isclose(values[name], stored, rtol=1e-4, atol=1e-6) | np.isnan(stored)).all():
            raise ValueError(
                f"Cannot resume: {path} is {cause}. This build of torch finds another basis; "
                "finish the run under the one that wrote it."
            )
