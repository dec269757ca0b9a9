"""Combinations that run, but are most likely a slip."""

from ..._support.messages import warn
from ...rules import DNP, SNP, WeightPerturbation
from ...rules.wrappers import Wrapper
from .checked_rule import CheckedRule


def warn_of_likely_slips(checked: CheckedRule) -> None:
    if checked.problem.student.slope(checked.sample.field).any():
        return
    rule = checked.rule
    while isinstance(rule, Wrapper):
        rule = rule.rule
    fix = "Give the student and the teacher activation='linear' or 'erf'."
    if isinstance(rule, SNP | DNP | WeightPerturbation):
        warn(
            f"{type(rule).__name__} runs on sign units or steps, which a small perturbation rarely "
            f"changes; the papers' results do not hold there. {fix}"
        )
    elif "slope" in checked.reads:
        warn(f"{type(rule).__name__} reads s.slope, which is 0 for sign units and steps. {fix}")
