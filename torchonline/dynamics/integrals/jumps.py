"""Tags each example by the branches that its computation takes, so that jumps can be found."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..._support.torch_internals import DispatchMode, named_arguments, tree_leaves
from ...models.value_sets import operation_name

_STEPS = ("sign", "sgn", "floor", "ceil", "round", "trunc", "heaviside", "floor_divide")
# These return their argument on one side of a jump or a kink, and something else on the other.
_SWITCHES = ("threshold", "hardshrink", "copysign")
_KINKS = "relu leaky_relu elu _prelu_kernel abs clamp clamp_min clamp_max hardtanh maximum minimum"
_PRODUCTS = ("mul", "div", "prod", "pow", "abs", "mse_loss", "linalg_vector_norm")
_BUMPS = ("exp", "reciprocal")  # which may turn the root of a product into a narrow peak
_ROUNDING = 1e-12  # a factor may be a difference of equal numbers, whose sign means nothing


def generic_numbers(count: int, first: int = 0) -> Tensor:
    """Numbers between 1 and 2 of which no two sums are equal."""
    numbers = [1.5 + math.sin(k * k + 1) / 2 for k in range(first, first + count)]
    return torch.tensor(numbers, dtype=torch.float64, device="cpu")


class JumpReader(DispatchMode):
    """Gives a `tag` for each row of `fields`. Two rows with a jump between them differ in it.

    A product can cross a level twice within a short distance, as output × target does at 0. So
    the signs of its factors count too. With `reads_kinks`, a kink counts as a jump.
    """

    def __init__(self, fields: Tensor, reads_kinks: bool) -> None:
        super().__init__()
        self._fields, self._reads_kinks = fields, reads_kinks
        self._marks: dict[int, Tensor] = {}
        # For each storage that depends on the fields: a tensor that keeps its address in use, and
        # the signs of the factors that lead to it.
        self._varying: dict[int, tuple[Tensor, dict[int, Tensor]]] = {_place(fields): (fields, {})}

    @property
    def has_jumps(self) -> bool:
        return bool(self._marks)

    def tag(self) -> Tensor:
        """The tags, `[batch]`. Call it once the mode has been left."""
        batch, columns = len(self._fields), [self._fields[:, :0]]
        for mark in (x for x in self._marks.values() if batch in x.shape):
            columns.append(mark.movedim(mark.shape.index(batch), 0).reshape(batch, -1).double())
        marks = torch.cat(columns, 1)
        return (marks * generic_numbers(marks.shape[1]).to(marks)).sum(1)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, given = operation_name(func), named_arguments(func, args, kwargs or {})
        varying = [x for x in tree_leaves(given) if isinstance(x, Tensor)]
        varying = [x for x in varying if _place(x) in self._varying]
        if not varying or func.is_view or name.endswith("_like") or name.startswith("new_"):
            return func(*args, **kwargs or {})
        floats = [x for x in varying if x.is_floating_point()]
        factors = {k: v for x in varying for k, v in self._varying[_place(x)][1].items()}
        if name in _PRODUCTS and (name != "mul" or len(varying) > 1):
            factors |= {id(sign): sign for sign in [x > _ROUNDING for x in floats]}
        if isinstance(given.get("self"), Tensor):
            given["self"] = given["self"].clone()  # the operation may work in place
        result = func(*args, **kwargs or {})
        outputs = [x for x in tree_leaves(result) if isinstance(x, Tensor)]
        marks = [*self._marks_of(name, given, outputs)] if floats else []
        if marks or (self._reads_kinks and name in _BUMPS):
            self._marks |= factors | {id(mark): mark for mark in marks}
        self._varying |= {_place(x): (x, factors) for x in outputs if x.numel()}
        return result

    def _marks_of(
        self, name: str, given: dict[str, Any], outputs: list[Tensor]
    ) -> Iterator[Tensor]:
        """Tensors that change only where this operation on real numbers jumps."""
        is_step = name in _STEPS or given.get("rounding_mode")
        yield from (x.clone() for x in outputs if is_step or not x.is_floating_point())
        if name in ("remainder", "fmod", "frac"):
            yield ((given["self"] - outputs[0]) / given.get("other", 1.0)).round()
        if name in _SWITCHES or (self._reads_kinks and name in _KINKS.split()):
            yield (outputs[0] - given["self"]).sign()


def _place(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
