"""Runs a program in NumPy, on many examples at once."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from .program import Instruction

_RENAMED = {"sub": "subtract", "mul": "multiply", "truediv": "divide", "neg": "negative"}
_RENAMED |= {"lt": "less", "le": "less_equal", "eq": "equal", "ne": "not_equal", "pow": "power"}
_RENAMED |= {name: "arc" + name[1:] for name in ("asin", "acos", "atan", "atan2", "atanh")}


@cache
def _function(primitive: str) -> Callable:
    if primitive in ("erf", "erfc", "erfcx", "log_ndtr"):
        special = getattr(torch.special, primitive)
        return lambda x: special(torch.from_numpy(x)).numpy()
    if primitive == "single":
        return lambda x: x.astype(np.float32)
    if primitive == "to_bits":
        return lambda x: np.where(abs(x) < 2.0**63, x, -(2.0**63)).astype(np.int64).view(float)
    if primitive == "from_bits":
        return lambda x: x.view(np.int64)
    if primitive == "int_truediv":
        return lambda a, b: np.where(b == 0, -(2**63), (a - np.fmod(a, b)) // b)
    primitive = primitive.removeprefix("int_")
    return getattr(np, _RENAMED.get(primitive, primitive))


def evaluate(instructions: Sequence[Instruction], slots: np.ndarray) -> None:
    """Fill the results in `slots`, `[slots, examples]`. What cannot be computed becomes NaN."""
    with np.errstate(all="ignore"):
        for step in instructions:
            operands = [x if isinstance(x, float) else slots[x] for x in step.operands]
            if on_bits := str(step.primitive).startswith("int_"):
                operands = [np.asarray(x).view(np.int64) for x in operands]
            if step.primitive is None:
                result: Any = np.nan if step.replay is None else step.replay(*operands)
            elif step.is_fold:
                result = _function(step.primitive).reduce(operands[0], 1)  # type: ignore[attr-defined]
            else:
                result = _function(step.primitive)(*operands)
            if on_bits and result.dtype == np.int64:
                result = result.view(float)
            slots[step.results.start : step.results.stop] = result
