"""The form of a computation: all that its trace depends on, apart from its free numbers.

A *free number* is a Python float that arithmetic or a comparison combines with a float64 signal, as
a learning rate is. A program only holds it in a slot, so code of one form needs one trace, whatever
these numbers are. The form is taken by running the code and listing torch's basic (ATen)
operations. So it shows what the code does now, whatever it reads, and even if it is scripted.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from .._support.torch_internals import DispatchMode, storage_key, tree_leaves

_TAKE_FREE_NUMBERS = {
    getattr(torch.ops.aten, name)
    for name in ("add", "sub", "rsub", "mul", "div", "lt", "le", "gt", "ge", "eq", "ne")
}
# The results of these operations, or their shapes, do not follow from the form.
_UNFORESEEN = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_PLAIN = (bool, int, float, str, torch.dtype, torch.device, torch.layout, torch.memory_format)
_LARGEST_CONSTANT = 4096  # entries


class FreeNumber(float):
    """A float that the tracer knows to be a free number."""


def has_free_number(func: Any, args: Any) -> bool:
    """Whether the second argument of this ATen operation on a signal is a free number."""
    return (
        func.overloadpacket in _TAKE_FREE_NUMBERS
        and type(args[1]) is float
        and getattr(args[0], "dtype", None) is torch.float64
    )


def form_of(call: Callable[[], Any], given: Iterable[Tensor]) -> tuple[Hashable, list[float]]:
    """The form of `call`, which computes from `given`, or None if it has none; and its numbers."""
    with _FormReader(given) as reader:
        answer = call()
    form = (torch.get_default_dtype(), *reader.steps, reader.described(answer))
    return form if reader.is_complete else None, reader.numbers


class _FormReader(DispatchMode):
    """Lists the operations on signals. Any other tensor counts by its entries when it is used."""

    def __init__(self, given: Iterable[Tensor]) -> None:
        super().__init__()
        self.numbers: list[float] = []
        self.is_complete = True
        self._signals: dict[int, tuple[int, Tensor]] = {}  # holding them keeps their ids unique
        self._addresses: set[int] = set()  # of the signals' memory
        self.steps: list[Hashable] = []
        for part in given:
            self._add(part)
            self.steps.append((part.dtype, part.shape))

    def _add(self, value: Tensor) -> None:
        self._signals.setdefault(id(value), (len(self._signals), value))
        if self._check(value.layout is torch.strided) and value.numel():
            self._addresses.add(storage_key(value))

    def _check(self, is_describable: bool) -> bool:
        self.is_complete &= is_describable
        return self.is_complete

    def _is_constant(self, value: Tensor) -> bool:
        """Whether the code has written no signal into the memory of this tensor."""
        is_dense = value.layout is torch.strided
        return is_dense and storage_key(value) not in self._addresses

    def described(self, value: Any) -> Hashable:
        if (known := self._signals.get(id(value))) is not None:
            return known[0]
        if isinstance(value, list | tuple):
            return tuple(map(self.described, value))
        if not isinstance(value, Tensor):
            return self._check(value is None or isinstance(value, _PLAIN)) and repr(value)
        is_listed = self._check(value.numel() <= _LARGEST_CONSTANT and self._is_constant(value))
        return is_listed and (value.dtype, value.shape, repr(value.tolist()))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operands = (x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor))
        if not self.is_complete or all(map(self._is_constant, operands)):
            return func(*args, **kwargs)
        self._check(_UNFORESEEN.isdisjoint(func.tags))
        shown = args
        if has_free_number(func, args):
            self.numbers.append(args[1])
            shown = (args[0], "free", *args[2:])
        self.steps.append((func, self.described((*shown, *kwargs.items()))))
        result = func(*args, **kwargs)
        for part in tree_leaves(result):
            if isinstance(part, Tensor):
                self._add(part)
        return result
