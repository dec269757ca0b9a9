"""Refuses users' code that reads the student's own tensors, which a fit writes only at its end."""

import torch

from ...rules.signals import RuleError
from ..problem import Problem
from ..recording import Recorder

_INSTEAD = {
    "weight": "Read s.field, s.Q or s.R, or write a WeightRule.",
    "readout": "Read s.readout or s.respond.",
    "examples_seen": "Read s.t.",
}
_STALE = (
    "which keeps its starting value until the fit ends. If that value is meant, take a copy with "
    ".clone() beforehand."
)


def refuse_stale_reads(problem: Problem, of_rule: Recorder, trains_readout: bool) -> None:
    def stale_name(recorder: Recorder) -> str | None:
        tensors = problem.student_tensors
        changing = (name for name in tensors if name != "readout" or trains_readout)
        return next((name for name in changing if recorder.has_read(tensors[name])), None)

    if name := stale_name(of_rule):
        raise RuleError(
            f"The rule, or an activation, reads student.{name}, {_STALE} {_INSTEAD[name]}"
        )
    if problem.inputs.sampler is None and problem.custom_teacher is None:
        return
    with Recorder() as of_inputs:
        x = problem.inputs.sample(2, torch.Generator(problem.device).manual_seed(0))
    if name := stale_name(of_inputs):
        raise ValueError(f"The function given as inputs reads student.{name}, {_STALE}")
    if problem.custom_teacher is not None:
        with Recorder(x) as of_teacher:
            problem.custom_labels(x)
        if name := stale_name(of_teacher):
            raise ValueError(f"The teacher's own code reads student.{name}, {_STALE}")
