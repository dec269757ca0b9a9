"""Refuses users' code that reads the student's own tensors, which a fit writes only at its end."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ...rules.signals import RuleError
from ..recording import Recorder
from ..task import Task
from . import guards

_INSTEAD = {
    ".weight": "Read s.field, s.Q or s.R, or write a WeightRule.",
    ".readout": "Read s.readout or s.respond.",
    ".examples_seen": "Read s.t.",
}
_STALE = (
    "which keeps its starting value until the fit ends. If that value is meant, take a copy with "
    ".clone() beforehand."
)
_INPUTS, _TEACHER = "The function given as inputs", "The teacher's own code"


def record_sources(task: Task) -> dict[str, Recorder]:
    """The user's code that makes inputs and labels, by the words that name it."""
    if task.inputs.sampler is None and task.custom_teacher is None:
        return {}
    with Recorder() as of_inputs:
        x = task.inputs.sample(2, torch.Generator(task.device).manual_seed(0))
    if task.custom_teacher is None:
        return {_INPUTS: of_inputs}
    with Recorder(x) as of_teacher:
        task.custom_labels(x)
    return {_INPUTS: of_inputs, _TEACHER: of_teacher}


def first_read(recorder: Recorder, code: Any, tensors: Mapping[str, torch.Tensor]) -> str | None:
    """The name of the first of `tensors` that the recorded `code` reads."""
    # NumPy reads its arrays without a call to torch, so one that the code can reach counts.
    reached: dict[int, Any] = {}
    guards.reachable_values(code, "", reached)
    arrays = [value for value in reached.values() if isinstance(value, np.ndarray)]
    return next((name for name, part in tensors.items() if recorder.has_read(part, arrays)), None)


def refuse_stale_reads(
    label: str,
    task: Task,
    moving_tensors: Mapping[str, torch.Tensor],
    rule: Any,
    of_rule: Recorder,
    sources: dict[str, Recorder],
    readout_too: bool,
) -> None:
    may_stay = None if readout_too else f"{label}.readout"
    tensors = {name: x for name, x in moving_tensors.items() if name != may_stay}
    if name := first_read(of_rule, rule, tensors):
        instead = _INSTEAD.get(name.removeprefix(label), "")
        raise RuleError(f"The rule, or an activation, reads {name}, {_STALE} {instead}".rstrip())
    for who, recorder in sources.items():
        if name := first_read(recorder, task.inputs.sampler, tensors):
            raise ValueError(f"{who} reads {name}, {_STALE}")
