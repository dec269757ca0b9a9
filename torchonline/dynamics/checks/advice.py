"""Combinations that run, but are most likely a slip. Each function yields warnings' texts."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ...models import Student
from ...models.activations import activation_slope
from ...models.student import expects_trained_readout
from ...rules import (
    DNP,
    SNP,
    GradientRule,
    Rule,
    Scheduled,
    StatefulRule,
    WeightPerturbation,
    WeightRule,
)
from ...rules.wrappers import Wrapper
from ..law import Law
from ..learner import Learner
from ..problem import FIELDS_TRIED, Network, Problem


def likely_slips(learner: Learner, student: Student) -> Iterator[str]:
    law = learner.law
    yield from _missing_slope(law)
    yield from mismeasured_classifiers(learner.problem)
    if law.moves_scalars:
        return
    rule: Any = law.rule
    while type(rule).readout_change in (Wrapper.readout_change, Scheduled.readout_change):
        rule = rule.rule  # these pass it on
    if any(map(_trains_readout, getattr(rule, "__dict__", {}).values())):
        yield (
            f"{law.name} holds a rule that would train the readout, but does not train it. Pass "
            "that on: `def readout_change(self, s): return self.rule.readout_change(s)`."
        )
    elif expects_trained_readout(student):
        yield (
            f"{learner.label}.readout was given as an nn.Parameter, but {law.name} leaves it "
            "alone. To train it, use GradientRule(eta, readout_eta=...), or give your rule a "
            "readout_change method. To keep it fixed, pass a plain tensor."
        )


def _trains_readout(rule: Any) -> bool:
    if not isinstance(rule, Rule | StatefulRule | WeightRule):
        return False
    method = type(rule).readout_change
    if method is GradientRule.readout_change:
        return bool(getattr(rule, "readout_eta", 0))
    if method in (Rule.readout_change, Wrapper.readout_change, Scheduled.readout_change):
        return any(map(_trains_readout, getattr(rule, "__dict__", {}).values()))
    return True


def _missing_slope(law: Law) -> Iterator[str]:
    if activation_slope(law.problem.student.activation, law.sample.field).any():
        return
    rule = law.rule
    while isinstance(rule, Wrapper):
        rule = rule.rule
    fix = "Give the student and the teacher activation='linear' or 'erf'."
    if isinstance(rule, SNP | DNP | WeightPerturbation):
        yield (
            f"{type(rule).__name__} runs on sign units or steps, which a small perturbation rarely "
            f"changes; the papers' results do not hold there. {fix}"
        )
    elif "slope" in law.reads:
        yield f"{type(rule).__name__} reads s.slope, which is 0 for sign units and steps. {fix}"


def mismeasured_classifiers(problem: Problem) -> Iterator[str]:
    """Only "sign" on both sides makes the error a chance of disagreeing."""
    teachers = [problem.teacher, *(network for network, _ in problem.watched.values())]
    classifiers = [network for network in teachers if _is_classifier(network)]
    if not classifiers or not _is_classifier(problem.student):
        return
    own = [network for network in (problem.student, *classifiers) if callable(network.activation)]
    if own:
        are_signs = all(
            (network.on_arrays(FIELDS_TRIED) == np.sign(FIELDS_TRIED)).all() for network in own
        )
        fix = (
            "Pass activation='sign' to measure that chance." if are_signs else "Halve it for that."
        )
        yield (
            "An activation given as a function answers only ±1, but its error is measured as a "
            "regression's, ½ (teacher − student)². For each output that is twice the chance of "
            f"disagreeing. {fix}"
        )


def _is_classifier(network: Network) -> bool:
    if isinstance(network.activation, str):
        return network.sign_outputs
    return network.readout is None and set(network.on_arrays(FIELDS_TRIED).tolist()) == {-1.0, 1.0}
