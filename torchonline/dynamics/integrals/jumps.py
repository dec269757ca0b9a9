"""Tags each example by the branches that its computation takes, so that jumps can be found."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..._support.switches import KINKS, STEPS, Switch, is_polynomial, listed_name, switches_of
from ..._support.torch_internals import (
    DispatchMode,
    named_arguments,
    operation_name,
    reads_no_values,
    storage_key,
    tree_leaves,
)

_PRODUCTS = ("mul", "div", "prod", "pow", "abs", "mse_loss", "linalg_vector_norm")
_SIGMOIDS = ("tanh", "erf", "sigmoid")  # whose own results show their bends, at no cost
_ROUNDING = 1e-12  # a factor may be a difference of equal numbers, whose sign means nothing


def generic_numbers(count: int, first: int = 0) -> Tensor:
    """Numbers between 1 and 2 of which no two sums are equal."""
    numbers = [1.5 + math.sin(k * k + 1) / 2 for k in range(first, first + count)]
    return torch.tensor(numbers, dtype=torch.float64, device="cpu")


def bounded(values: Tensor) -> Tensor:
    """The values pressed into (−1, 1). That makes a step of a steep crossing of 0."""
    pressed = values * (100 + values * values).rsqrt()
    return torch.where(pressed == pressed, pressed, 0.0)  # a NaN would hide the other steps


class JumpReader(DispatchMode):
    """Gives a `tag` for each row of `fields`. Two rows with a jump between them differ in it.

    A product can cross a level twice within a short distance, as output × target does at 0. So
    the signs of its factors count too. With `reads_kinks`, a kink counts as a jump, and so does
    the root of a product that leads to a bend, which may be a narrow peak.

    Attributes:
        bends: with `reads_kinks`, a bounded value for each smooth operation that is no polynomial.
            It makes a step where the operation bends sharply, and otherwise hardly a curve.
    """

    def __init__(self, fields: Tensor, reads_kinks: bool) -> None:
        super().__init__()
        self._fields, self._reads_kinks = fields, reads_kinks
        self._marks: dict[int, Tensor] = {}
        self.bends: list[Tensor] = []
        # For each storage that depends on the fields: a tensor that keeps its address in use, and
        # the signs of the factors that lead to it.
        self._varying: dict[int, tuple[Tensor, dict[int, Tensor]]] = {}
        self._varying[storage_key(fields)] = fields, {}

    @property
    def has_jumps(self) -> bool:
        return bool(self._marks)

    def tag(self) -> Tensor:
        """The tags, `[batch]`. Call it once the mode has been left."""
        return self.generic_sum(self._marks.values())

    def generic_sum(self, parts: Iterable[Tensor], first: int = 0) -> Tensor:
        """A sum of each example's entries in `parts`, in which no two changes cancel."""
        batch, columns = len(self._fields), [self._fields[:, :0]]
        for part in (x for x in parts if batch in x.shape):
            columns.append(part.movedim(part.shape.index(batch), 0).reshape(batch, -1).double())
        entries = torch.cat(columns, 1)
        return (entries * generic_numbers(entries.shape[1], first).to(entries)).sum(1)

    def _varies(self, value: Any) -> bool:
        return isinstance(value, Tensor) and storage_key(value) in self._varying

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = named_arguments(func, args, kwargs or {})
        varying = [x for x in tree_leaves(given) if self._varies(x)]
        if not varying or reads_no_values(func):
            return func(*args, **kwargs or {})
        name = listed_name(operation_name(func), given)
        floats = [x for x in varying if x.is_floating_point()]
        factors = {k: v for x in varying for k, v in self._varying[storage_key(x)][1].items()}
        if name in _PRODUCTS and (name != "mul" or len(varying) > 1):
            factors |= {id(sign): sign for sign in [x > _ROUNDING for x in floats]}
        marks, may_peak = [], False
        if floats and name not in STEPS and (self._reads_kinks or name not in KINKS):
            marks = [_side(switch, name in KINKS) for switch in switches_of(name, given)]
            may_peak = self._reads_kinks and not (marks or is_polynomial(name, given, varying))
        if may_peak and name not in _SIGMOIDS:
            self.bends += map(bounded, floats)
        result = func(*args, **kwargs or {})
        if may_peak and name in _SIGMOIDS:
            self.bends.append(result.clone())
        outputs = [x for x in tree_leaves(result) if isinstance(x, Tensor)]
        if floats:
            marks += [x.clone() for x in outputs if name in STEPS or not x.is_floating_point()]
        if marks or may_peak:
            self._marks |= factors | {id(mark): mark for mark in marks}
        self._varying |= {storage_key(x): (x, factors) for x in outputs if x.numel()}
        return result


def _side(switch: Switch, is_kink: bool) -> Tensor:
    """A value that changes only where the switch is crossed. At a jump, a tie is a third side."""
    gap = torch.as_tensor(switch.value - switch.level)
    if switch.period is not None:
        return (gap / switch.period).floor()
    return gap >= 0 if is_kink else gap.sign()
