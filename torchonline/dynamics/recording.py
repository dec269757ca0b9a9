"""A record of the torch calls that users' code makes, and of the numbers that it puts into them.

It is taken where the code calls torch, above ATen. What a rule's author wrote looks the same there
in every version of torch, and it needs no operation to be known to the compiler.
"""

import hashlib
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._support.reproducibility import fingerprint
from .._support.torch_internals import tree_leaves

# These only hand their caller's arguments on.
_PASSING_MODULES = ("torch._tensor", "torch.overrides", "torch.functional", "torch.nn.functional")
# What these put in are the modules' settings, which are compared as such.
_SIGNAL_MODULES = ("torchonline.dynamics.", "torchonline.models.")
_READ_NO_VALUES = ("__get__", "__len__", "size", "dim", "numel", "is_floating_point", "get_device")
_READ_FIRST_ONLY = ("to", "type_as", "expand_as", "view_as", "reshape_as")
_PLAIN = (int, float, str, torch.dtype, torch.device)
_ROUNDING = 1e-14
_MOST_LISTED = 1024  # a larger tensor counts by its fingerprint


@dataclass(frozen=True, eq=False)
class Recording:
    """What some code computed. Equal `calls` mean the same computation.

    Each number comes with its tolerance.
    """

    calls: tuple[str, ...]
    # The calls without their numbers, which another machine may round otherwise.
    own_formula: tuple[str, ...]  # of users' code alone, so that the library may change
    whole_formula: tuple[str, ...]
    own_numbers: list[tuple[float, float]]  # that users' code passed to torch itself
    library_numbers: list[tuple[float, float]]  # that built-in rules and torch's classes passed


class _Call(NamedTuple):
    name: str
    arguments: list[Any]
    result: Any
    is_own: bool


class Recorder(TorchFunctionMode):
    """Records what is computed from `given`. Any other tensor comes from outside."""

    def __init__(self, given: Any = ()) -> None:
        super().__init__()
        self._calls: list[str] = []
        self._steps: list[_Call] = []
        self._own: list[Any] = []  # numbers, tensors and arrays
        self._library: list[Any] = []
        self._made: dict[int, tuple[int, Tensor]] = {}  # holding them keeps their ids unique
        self._outside: list[Tensor | np.ndarray] = []
        self.follow(given)

    def follow(self, value: Any) -> None:
        for part in tree_leaves(value):
            if isinstance(part, Tensor):
                part = _unwrapped(part)
                self._made.setdefault(id(part), (len(self._made), part))

    def calls(self, answer: Any) -> tuple[str, ...]:
        """The `calls` of the recording, once the mode has been left. Ask only once."""
        return (*self._calls, self._described(answer, self._own), *map(_digest, self._outside))

    def finish(self, answer: Any, names: Mapping[str, Any] | None = None) -> Recording:
        """The recording, once the mode has been left. `names` has what the code was given."""
        calls = self.calls(answer)
        own, library = (
            [x for v in part for x in numbers_of(v)] for part in (self._own, self._library)
        )
        steps = [step for step in self._steps if step.is_own], self._steps
        own_formula, whole_formula = (_formula(x, answer, names or {}) for x in steps)
        return Recording(calls, own_formula, whole_formula, own, library)

    def has_missed_calls(self, batch: int) -> bool:
        """Whether a value from outside has the batch's axis, as the result of scripted code has."""
        return any(batch in part.shape for part in self._outside)

    def has_read(self, tensor: Tensor, others: list[np.ndarray]) -> bool:
        """Whether any value from outside, or one of `others`, lies in the memory of `tensor`."""
        return any(_share_memory(part, tensor) for part in (*self._outside, *others))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        result = func(*args, **kwargs)
        if name in _READ_NO_VALUES and not (isinstance(result, Tensor) and self._has_made(args[0])):
            return result
        if not (args and id(args[0]) in self._made) and self._is_outside_view(
            result, (args, kwargs)
        ):
            return result  # it counts once its values are used
        if name.endswith("_like") or name.startswith("new_"):
            args = args[1:]
        elif name in _READ_FIRST_ONLY:
            args = (args[0], *(getattr(value, "dtype", value) for value in args[1:]))
        caller, numbers = _calling_module(), self._own
        if caller.startswith(("torch.", "torchonline.")):
            numbers = [] if caller.startswith(_SIGNAL_MODULES) else self._library
        step = _Call(name, [*args, *kwargs.items()], result, numbers is self._own)
        self._steps.append(step)
        self._calls.append(name + self._described(step.arguments, numbers))
        self.follow(result)
        return result

    def _has_made(self, value: Any) -> bool:
        return id(_unwrapped(value)) in self._made

    def _is_outside_view(self, result: Any, arguments: Any) -> bool:
        given = tree_leaves(arguments)
        if not isinstance(result, Tensor) or any(map(self._has_made, given)):
            return False
        return any(isinstance(part, Tensor) and _share_memory(part, result) for part in given)

    def _described(self, value: Any, numbers: list[Any]) -> str:
        """`value` as text. Its numbers are added to `numbers`."""
        if (made := self._made.get(id(value))) is not None:
            return f"#{made[0]}"
        if isinstance(value, slice):
            value = value.start, value.stop, value.step
        elif isinstance(value, dict):
            value = list(value.items())
        if isinstance(value, (list, tuple)):
            return f"({', '.join([self._described(part, numbers) for part in value])})"
        if value is None or value is ...:
            return type(value).__name__
        if (inner := _unwrapped(value)) is not value:
            return self._described(inner, numbers)
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, (Tensor, np.ndarray)):
            self._outside.append(value)
            numbers.append(value)
            return "outside"
        if isinstance(value, (int, float)) and not isinstance(value, bool):
            numbers.append(value)
        return repr(value) if isinstance(value, _PLAIN) else type(value).__name__


def _formula(steps: list[_Call], answer: Any, names: Mapping[str, Any]) -> tuple[str, ...]:
    """A line such as "lt(#0, _)" for each step. Numbers and other tensors are written as "_"."""
    known = {id(value): name for name, value in names.items() if isinstance(value, Tensor)}

    def words(value: Any) -> str:
        if id(value) in known:
            return known[id(value)]
        if isinstance(value, slice):
            value = value.start, value.stop, value.step
        if isinstance(value, (list, tuple)):
            return f"({', '.join(map(words, value))})"
        if value is None or isinstance(value, (str, bool, torch.dtype)):
            return str(value)
        return known.get(id(_unwrapped(value)), "_")

    lines = []
    for number, step in enumerate(steps):
        lines.append(step.name.strip("_") + words(step.arguments))
        for place, part in enumerate(tree_leaves(step.result)):
            if isinstance(part, Tensor):
                known[id(_unwrapped(part))] = f"#{number}" + f".{place}" * bool(place)
    return (*lines, *(f"return({known[id(x)]})" for x in tree_leaves(answer) if id(x) in known))


def _unwrapped(value: Any) -> Any:
    """The tensor that has the values. Inside `vmap` and `grad`, `value` only wraps it."""
    return torch.func.debug_unwrap(value) if isinstance(value, Tensor) else value


def _on_host(value: Tensor | np.ndarray) -> Tensor:
    if not isinstance(value, Tensor):
        return torch.from_numpy(value.copy())
    stored = value if value.layout == torch.strided else value.to_sparse().coalesce().values()
    return stored.detach().cpu()


def _digest(value: Tensor | np.ndarray) -> str:
    tensor = _on_host(value)
    content = hashlib.blake2b(tensor.double().numpy().tobytes(), digest_size=8).hexdigest()
    return f"{tensor.dtype}{list(tensor.shape)}:{content}"


def numbers_of(value: Any) -> list[tuple[float, float]]:
    """The numbers in a scalar, tensor or array, with tolerances for another machine's rounding."""
    if isinstance(value, int | float):
        return [(float(value), _ROUNDING * abs(value))]
    tensor = _on_host(value)
    if tensor.numel() > _MOST_LISTED:
        # asinh too, so that large entries do not hide a change in a small one.
        prints = (fingerprint(part).tolist() for part in (tensor, tensor.double().asinh()))
        return [(mark, 1e-6 * marks[0]) for marks in prints for mark in marks]
    rounding = 2 * torch.finfo(tensor.dtype).eps if tensor.is_floating_point() else 0.0
    return [(x, max(rounding, _ROUNDING) * abs(x)) for x in tensor.double().flatten().tolist()]


def _calling_module() -> str:
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") in (__name__, *_PASSING_MODULES):
        frame = frame.f_back
    return "" if frame is None else frame.f_globals.get("__name__", "")


def _share_memory(one: Tensor | np.ndarray, other: Tensor) -> bool:
    (a, a_end), (b, b_end) = _addresses(_unwrapped(one)), _addresses(_unwrapped(other))
    return a < b_end and b < a_end


def _addresses(value: Tensor | np.ndarray) -> tuple[int, int]:
    if isinstance(value, np.ndarray):
        return np.lib.array_utils.byte_bounds(value)
    if value.layout != torch.strided or not value.numel():
        return 0, 0
    reach = sum((size - 1) * step for size, step in zip(value.shape, value.stride(), strict=True))
    return value.data_ptr(), value.data_ptr() + (reach + 1) * value.element_size()
