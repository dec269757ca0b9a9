"""Advice on combinations of a rule and modules that run, but are most likely a mistake."""

from collections.abc import Iterator
from typing import Any

import torch

from ...models import EnsembleTeachers, Student, Teacher
from ...models.perceptron import is_drawn_like
from ...models.student import expects_trained_readout
from ...rules import (
    DNP,
    SNP,
    GradientRule,
    Rule,
    Scheduled,
    StatefulRule,
    TorchOptimizer,
    WeightPerturbation,
    WeightRule,
)
from ...rules.wrappers import WrappedStatefulRule, Wrapper, innermost
from ..config import Config
from ..learner import Learner
from ..lesson import Lesson
from ..variables import student_key

# The methods that only pass on the readout's change of the rule inside.
_PASSING_ON = [kind.readout_change for kind in (Wrapper, Scheduled, WrappedStatefulRule)]


def likely_slips(learner: Learner, student: Student) -> Iterator[str]:
    """The text of a warning for each likely mistake of this learner."""
    lesson = learner.lesson
    yield from _missing_slope(lesson)
    if lesson.trains_readout:
        return
    rule: Any = lesson.rule
    while type(rule).readout_change in _PASSING_ON:
        rule = rule.wrapper if isinstance(rule, WrappedStatefulRule) else rule.rule
    if any(map(_trains_readout, getattr(rule, "__dict__", {}).values())):
        yield (
            f"{lesson.name} holds a rule that would train the readout, but does not train it. Pass "
            "that on: `def readout_change(self, s): return self.rule.readout_change(s)`."
        )
    elif expects_trained_readout(student):
        yield (
            f"{learner.title}.readout was given as an nn.Parameter, but {lesson.name} leaves it "
            "alone. To train it, use GradientRule(eta, readout_eta=...), or give your rule a "
            "readout_change method. To keep it fixed, pass a plain tensor."
        )


def repeated_seeds(config: Config) -> Iterator[str]:
    """The text of a warning for each student that starts along the teacher by accident."""
    truth = config.teacher.truth if isinstance(config.teacher, EnsembleTeachers) else config.teacher
    if not (isinstance(truth, Teacher) and config.starts_from_modules):
        return
    for name, student in config.students.items():
        if is_drawn_like(student, truth):
            yield (
                f"The {student_key(name)} starts along the teacher, since both were drawn right "
                "after the same seed. A sweep or a scan sets its seed, 0 by default, before each "
                "point. Make both inside its function, or draw the teacher with another seed."
            )


def _trains_readout(rule: Any) -> bool:
    if not isinstance(rule, Rule | StatefulRule | WeightRule):
        return False
    method = type(rule).readout_change
    if method is GradientRule.readout_change:
        return bool(getattr(rule, "readout_eta", 0))
    if method in (Rule.readout_change, *_PASSING_ON):
        return any(map(_trains_readout, getattr(rule, "__dict__", {}).values()))
    return True


def _missing_slope(lesson: Lesson) -> Iterator[str]:
    rule, field = innermost(lesson.rule), lesson.sample.field
    is_perturbing = isinstance(rule, SNP | DNP | WeightPerturbation)
    if not is_perturbing and lesson.reads.isdisjoint({"slope", "backward"}):
        return
    student = lesson.student.with_scalars(lesson.sample.scalars)
    # The errors differ between the outputs, since a softmax has no gradient for equal ones.
    errors = field[..., :1] + torch.arange(student.outputs).to(field)
    if student.linearised(field)(errors)[0].any():
        return
    fix = "Give the student and the teacher activation='linear' or 'erf'."
    if student.activation is None:
        fix = f"Give {student.title}.head a slope, as with 'erf' in place of 'sign'."
    if is_perturbing:
        yield (
            f"{type(rule).__name__} runs on sign units or steps, which a small perturbation rarely "
            f"changes; the papers' results do not hold there. {fix}"
        )
    elif "slope" in lesson.reads or isinstance(rule, GradientRule | TorchOptimizer):
        yield f"{type(rule).__name__} reads s.slope, which is 0 for sign units and steps. {fix}"
