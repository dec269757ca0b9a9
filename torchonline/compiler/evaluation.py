"""Runs a program in NumPy, on many examples at once."""

from collections.abc import Callable, Sequence
from functools import cache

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
    return getattr(np, _RENAMED.get(primitive, primitive))


def evaluate(instructions: Sequence[Instruction], slots: np.ndarray) -> None:
    """Fill the results in `slots`, `[slots, examples]`. What cannot be computed becomes NaN."""
    with np.errstate(all="ignore"):
        for step in instructions:
            operands = [x if isinstance(x, float) else slots[x] for x in step.operands]
            if step.primitive is None:
                result = np.nan if step.replay is None else step.replay(*operands)
            elif step.is_fold:
                result = _function(step.primitive).reduce(operands[0], 1)  # type: ignore[attr-defined]
            else:
                result = _function(step.primitive)(*operands)
            slots[step.results.start : step.results.stop] = result
