"""A record of the torch calls that users' code makes, and of the numbers that it puts into them.

It is taken where the code calls torch, above ATen. What a rule's author wrote looks the same there
in every version of torch, and it needs no operation to be known to the compiler.
"""

import hashlib
import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._support.fingerprints import fingerprint
from .._support.torch_internals import tree_leaves

# These only hand their caller's arguments on.
_PASSING_MODULES = ("torch._tensor", "torch.overrides", "torch.functional", "torch.nn.functional")
# What these put in are the modules' settings, which are compared as such.
_SIGNAL_MODULES = ("torchonline.dynamics.", "torchonline.models.")
_READ_NO_VALUES = ("__get__", "__len__", "size", "dim", "numel", "is_floating_point", "get_device")
_READ_FIRST_ONLY = ("to", "type_as", "expand_as", "view_as", "reshape_as")
_ROUNDING = 1e-14
_MOST_LISTED = 1024  # a larger tensor counts by its fingerprint


@dataclass(frozen=True, eq=False)
class Recording:
    """Two equal `calls` are the same computation. Each number comes with its tolerance."""

    calls: tuple[str, ...]
    own_numbers: list[tuple[float, float]]  # that users' code passed to torch itself
    library_numbers: list[tuple[float, float]]  # that built-in rules and torch's classes passed


class Recorder(TorchFunctionMode):
    """Records what is computed from `given`. Any other tensor comes from outside."""

    def __init__(self, given: Any = ()) -> None:
        super().__init__()
        self._calls: list[str] = []
        self._own: list[Any] = []  # numbers, tensors and arrays
        self._library: list[Any] = []
        self._made: dict[int, tuple[int, Tensor]] = {}  # holding them keeps their ids unique
        self._outside: list[Tensor | np.ndarray] = []
        self.follow(given)

    def follow(self, value: Any) -> None:
        for part in tree_leaves(value):
            if isinstance(part, Tensor):
                self._made.setdefault(id(part), (len(self._made), part))

    def finish(self, answer: Any) -> Recording:
        """Call it after leaving the mode."""
        calls = (*self._calls, self._described(answer, self._own), *map(_digest, self._outside))
        own, library = (
            [x for v in part for x in numbers_of(v)] for part in (self._own, self._library)
        )
        return Recording(calls, own, library)

    def has_read(self, tensor: Tensor) -> bool:
        """Whether any value came from the memory of `tensor`."""
        first, end = _addresses(tensor)
        read = (_addresses(part) for part in self._outside if isinstance(part, Tensor))
        return any(a < end and first < b for a, b in read)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        result = func(*args, **kwargs)
        if name in _READ_NO_VALUES and not (isinstance(result, Tensor) and self._has_made(args[0])):
            return result
        if name.endswith("_like") or name.startswith("new_"):
            args = args[1:]
        elif name in _READ_FIRST_ONLY:
            args = (args[0], *(getattr(value, "dtype", value) for value in args[1:]))
        caller, numbers = _calling_module(), self._own
        if caller.startswith(("torch.", "torchonline.")):
            numbers = [] if caller.startswith(_SIGNAL_MODULES) else self._library
        self._calls.append(name + self._described((args, kwargs), numbers))
        self.follow(result)
        return result

    def _has_made(self, value: Any) -> bool:
        return id(value) in self._made

    def _described(self, value: Any, numbers: list[Any]) -> str:
        """`value` as text. Its numbers are added to `numbers`."""
        if self._has_made(value):
            return f"#{self._made[id(value)][0]}"
        if isinstance(value, slice):
            value = value.start, value.stop, value.step
        if isinstance(value, dict):
            value = list(value.items())
        if isinstance(value, list | tuple):
            return f"({', '.join(self._described(part, numbers) for part in value)})"
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, Tensor | np.ndarray):
            self._outside.append(value)
            numbers.append(value)
            return "outside"
        if isinstance(value, int | float) and not isinstance(value, bool):
            numbers.append(value)
        is_plain = isinstance(value, int | float | str | torch.dtype | torch.device)
        return repr(value) if is_plain else type(value).__name__


def _on_host(value: Tensor | np.ndarray) -> Tensor:
    return value.detach().cpu() if isinstance(value, Tensor) else torch.from_numpy(value.copy())


def _digest(value: Tensor | np.ndarray) -> str:
    tensor = _on_host(value)
    content = hashlib.blake2b(tensor.double().numpy().tobytes(), digest_size=8).hexdigest()
    return f"{tensor.dtype}{list(tensor.shape)}:{content}"


def numbers_of(value: Any) -> list[tuple[float, float]]:
    """Those of a number, a tensor or an array, with tolerances for another machine's rounding."""
    if isinstance(value, int | float):
        return [(float(value), _ROUNDING * abs(value))]
    tensor = _on_host(value)
    if tensor.numel() > _MOST_LISTED:
        marks = fingerprint(tensor).tolist()
        return [(mark, 1e-6 * marks[0]) for mark in marks]
    rounding = 2 * torch.finfo(tensor.dtype).eps if tensor.is_floating_point() else 0.0
    return [(x, max(rounding, _ROUNDING) * abs(x)) for x in tensor.double().flatten().tolist()]


def _calling_module() -> str:
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") in (__name__, *_PASSING_MODULES):
        frame = frame.f_back
    return "" if frame is None else frame.f_globals.get("__name__", "")


def _addresses(tensor: Tensor) -> tuple[int, int]:
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    first = tensor.data_ptr()
    return first, first + (reach + 1) * tensor.element_size() * bool(tensor.numel())
