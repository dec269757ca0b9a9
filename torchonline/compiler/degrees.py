"""Proves from a program how its results scale with its inputs.

A slot has the degree d if multiplying the inputs by powers of any c > 0 multiplies it by c^d.
"""

from collections.abc import Mapping
from functools import reduce

import numpy as np

from .program import Instruction, Program

ANY = np.inf  # the degree of a slot that is always 0
_ALIKE = ("add", "sub", "maximum", "minimum", "hypot", "fmod", "neg", "fabs", "copy")
_COMPARISONS = ("lt", "le", "eq", "ne", "atan2")


def degrees(program: Program, given: Mapping[int, float]) -> np.ndarray:
    """Each slot's degree, or NaN where none is proved. Inputs that are not `given` have 0."""
    found = np.where(program.constants == 0, ANY, 0.0)
    values = program.constants.copy()  # NaN where a slot is no constant
    found[: program.frame.change.start], values[: program.frame.change.start] = 0, np.nan
    found[list(given)] = list(given.values())
    with np.errstate(invalid="ignore"):
        for step in program.instructions:
            found[step.results] = _of_results(step, found, values)
            values[step.results] = np.nan
    return found


def has_degree(found: np.ndarray, degree: np.ndarray | float) -> bool:
    return bool(((found == degree) | (found == ANY)).all())


def _of_results(step: Instruction, found: np.ndarray, values: np.ndarray) -> np.ndarray:
    name = step.primitive
    if name is None and step.replay is None:  # its one operand lists all that it reads
        return np.array(0.0 if has_degree(found[np.asarray(step.operands[0])], 0) else np.nan)
    operands = [
        np.array(0.0 if x else ANY) if isinstance(x, float) else found[x] for x in step.operands
    ]
    if step.is_fold:
        operands = list(operands[0].T)
    first, last = operands[0], operands[-1]
    if name in _ALIKE:
        return reduce(_common, operands)
    if name in _COMPARISONS:
        return np.where(np.isnan(_common(first, last)), np.nan, 0.0)
    if name == "mul":
        return reduce(np.add, operands)
    if name == "truediv":
        return np.where(last == ANY, np.nan, first - last)
    if name == "sqrt":
        return first / 2
    if name == "where":
        return np.where(np.isnan(first), np.nan, _common(operands[1], last))
    if name == "copysign":
        return np.where(np.isnan(last), np.nan, first)
    is_fixed = reduce(np.logical_and, ((x == 0) | (x == ANY) for x in operands))
    if name == "pow" and isinstance(exponent := step.operands[1], np.ndarray):
        return np.where(is_fixed, 0.0, first * values[exponent])
    return np.where(is_fixed, 0.0, np.nan)


def _common(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.where(a == ANY, b, np.where((b == ANY) | (a == b), a, np.nan))
