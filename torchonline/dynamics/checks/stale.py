"""Refuses users' code that reads the student's own tensors, which a fit writes only at its end."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ...rules.signals import RuleError
from ..problem import Problem
from ..recording import Recorder
from . import guards

_INSTEAD = {
    "weight": "Read s.field, s.Q or s.R, or write a WeightRule.",
    "readout": "Read s.readout or s.respond.",
    "examples_seen": "Read s.t.",
}
_STALE = (
    "which keeps its starting value until the fit ends. If that value is meant, take a copy with "
    ".clone() beforehand."
)
_INPUTS, _TEACHER = "The function given as inputs", "The teacher's own code"


def record_sources(problem: Problem) -> dict[str, Recorder]:
    """The user's code that makes inputs and labels, by the words that name it."""
    if problem.inputs.sampler is None and problem.custom_teacher is None:
        return {}
    with Recorder() as of_inputs:
        x = problem.inputs.sample(2, torch.Generator(problem.device).manual_seed(0))
    if problem.custom_teacher is None:
        return {_INPUTS: of_inputs}
    with Recorder(x) as of_teacher:
        problem.custom_labels(x)
    return {_INPUTS: of_inputs, _TEACHER: of_teacher}


def first_read(recorder: Recorder, code: Any, tensors: Mapping[str, torch.Tensor]) -> str | None:
    """The name of the first of `tensors` that the recorded `code` reads."""
    # NumPy reads its arrays without a call to torch, so one that the code can reach counts.
    reached: dict[int, Any] = {}
    guards.reachable_values(code, "", reached)
    arrays = [value for value in reached.values() if isinstance(value, np.ndarray)]
    return next((name for name, part in tensors.items() if recorder.has_read(part, arrays)), None)


def refuse_stale_reads(
    problem: Problem, rule: Any, of_rule: Recorder, sources: dict[str, Recorder], readout_too: bool
) -> None:
    tensors = {k: v for k, v in problem.student_tensors.items() if k != "readout" or readout_too}
    if name := first_read(of_rule, rule, tensors):
        raise RuleError(
            f"The rule, or an activation, reads student.{name}, {_STALE} {_INSTEAD[name]}"
        )
    for who, recorder in sources.items():
        if name := first_read(recorder, problem.inputs.sampler, tensors):
            raise ValueError(f"{who} reads student.{name}, {_STALE}")
