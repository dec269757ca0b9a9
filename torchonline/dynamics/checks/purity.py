"""The one check that a function of the user's is pure, as rules, heads and measures must be.

A pure function answers each row of a batch from that row alone, in torch operations. It draws no
random numbers, changes nothing, and reads no tensor that a fit keeps out of date.
"""

import functools
import math
import numbers
import random
import traceback
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler
from torch.overrides import TorchFunctionMode

from ..._support.arguments import is_finite_tensor
from ..._support.reproducibility import GLOBAL_GENERATORS
from ..._support.torch_internals import DispatchMode, tree_leaves, tree_map, write_count
from ..recording import Recorder

_CONVERSIONS = ("item", "tolist", "numpy", "__array__", "__float__", "__int__", "__index__")
_TESTS = ("__bool__", "is_nonzero", "equal", "allclose", "__contains__")
_REDUCTION_NAMES = (
    "sum mean prod any all max min amax amin argmax argmin median std var logsumexp norm "
    "linalg_norm linalg_vector_norm count_nonzero quantile mse_loss l1_loss huber_loss"
)
_REDUCTIONS = _REDUCTION_NAMES.split()
# Their objects are taken to keep no count, apart from torch's schedulers.
_LIBRARIES = ("torch", "numpy", "builtins", "abc", "_abc", "logging", "typing")
_ARRAYS = (np.ndarray, np.generic)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


@dataclass(frozen=True)
class PurityCheck:
    """Refuses impure `code`, with an error in words that suit its kind."""

    code: Any  # the rule or the function
    who: str  # what messages call it
    reads: str  # what messages call one of its inputs
    error: type[Exception]
    instead_of_drawing: str
    instead_of_counting: str
    mixes_the_batch: str  # the whole message
    # How far two answers may differ, since a batch of another size may be rounded otherwise.
    relative: float = 1e-9
    absolute: float = 0.0

    @contextmanager
    def watching(self, inputs: Any, batch: int) -> Iterator[None]:
        """Refuse random draws, and `inputs` that leave torch or are reduced over the batch."""
        escapes = _EscapeGuard(self, inputs, batch)
        with _RandomnessGuard(self), escapes:
            yield
        if escapes.reduces_over_batch:
            raise self.error(self.mixes_the_batch)

    @contextmanager
    def refusing_writes(self, inputs: Mapping[str, Tensor]) -> Iterator[None]:
        """Refuse code that changes one of the `inputs`, which come by name."""
        before = {name: write_count(tensor) for name, tensor in inputs.items()}
        yield
        for name, tensor in inputs.items():
            if write_count(tensor) != before[name]:
                raise self.error(
                    f"{self.who} changes what it reads: it writes into {name} in place. Work on "
                    f"{name}.clone(), or write `a = a * b` for `a *= b`."
                )

    def check_repeatable(self, call: Callable[[], Any], first: Any = None) -> None:
        """Refuse code that answers differently, or changes something, each time that it runs.

        `first` is the answer of the last call, if one has just been made.
        """

        def surroundings() -> dict[str, Any]:
            return _global_generators() | reachable_values(self.code, "self", {})

        with GLOBAL_GENERATORS:
            first, before = call() if first is None else first, surroundings()
            changed = list(before)
            # Another thread may move a generator once. The code would move it every time.
            for _ in range(4):
                again, after = call(), surroundings()
                changed = [name for name in changed if after.get(name) != before.get(name)]
                before = after
                if not changed:
                    break
        if changed and "random" in changed[0]:
            raise self.error(
                f"{self.who} draws random numbers itself, from {changed[0]}. "
                + self.instead_of_drawing
            )
        if changed or not are_same(first, again, self.relative, self.absolute):
            cause = f"changes {changed[0]}" if changed else "gives another answer"
            raise self.error(
                f"{self.who} is not pure: it {cause} on each call. {self.instead_of_counting}"
            )

    def check_rows_apart(
        self, call: Callable[[Any], Any], inputs: Any, others: Any, answer: Any, batch: int
    ) -> None:
        """Refuse code in which one row's answer depends on the other rows, or on their number.

        `answer` is `call(inputs)`. `others` has other values in the same structure, or None in the
        place of a tensor whose own rows are to serve in reverse.
        """
        is_kept = np.arange(batch) % 3 == 1

        def has_batch(value: Any) -> bool:
            return isinstance(value, Tensor) and value.shape[:1] == (batch,)

        def mixed(ours: Any, theirs: Any) -> Any:
            if not has_batch(ours):
                return ours
            kept = torch.from_numpy(is_kept.reshape(-1, *[1] * (ours.ndim - 1))).to(ours.device)
            return torch.where(kept, ours, ours.flip(0) if theirs is None else theirs)

        def kept_rows(value: Any) -> Any:
            return value[1::3] if has_batch(value) else value

        def tripled(value: Any) -> Any:
            return torch.cat([value] * 3) if has_batch(value) else value

        beside_others = call(tree_map(mixed, inputs, others))
        in_longer_batch = call(tree_map(tripled, inputs))
        for expected, found in (
            tree_map(kept_rows, (answer, beside_others)),
            (tree_map(tripled, answer), in_longer_batch),
        ):
            if not are_same(expected, found, self.relative, self.absolute):
                raise self.error(self.mixes_the_batch)


def _numbers_in(answer: Any) -> list[Any]:
    parts = (part for part in tree_leaves(answer) if part is not None)
    return [part for part in parts if isinstance(part, (float, Tensor, numbers.Real))]


def is_finite(answer: Any) -> bool:
    """Whether every number and tensor in a nested answer is finite."""
    return all(
        is_finite_tensor(x) if isinstance(x, Tensor) else math.isfinite(x)
        for x in _numbers_in(answer)
    )


def are_same(first: Any, second: Any, relative: float = 1e-9, absolute: float = 0.0) -> bool:
    """Whether two nested answers agree, with tolerances as for `torch.allclose`."""

    def agree(a: Any, b: Any) -> bool:
        if type(a) is type(b) and (a.equal(b) if isinstance(a, Tensor) else a == b):
            return True
        a, b = torch.as_tensor(a).double(), torch.as_tensor(b).double()
        return a.shape == b.shape and a.allclose(b, relative, absolute, equal_nan=True)

    ours, theirs = _numbers_in(first), _numbers_in(second)
    return len(ours) == len(theirs) and all(map(agree, ours, theirs))


def first_read(recorder: Recorder, code: Any, tensors: Mapping[str, Tensor]) -> str | None:
    """The name of the first of `tensors` that the recorded `code` reads."""
    # NumPy reads its arrays without a call to torch, so an array that the code can reach counts.
    reached: dict[int, Any] = {}
    reachable_values(code, "", reached)
    arrays = [value for value in reached.values() if isinstance(value, np.ndarray)]
    return next((name for name, part in tensors.items() if recorder.has_read(part, arrays)), None)


class _RandomnessGuard(DispatchMode):
    def __init__(self, check: PurityCheck) -> None:
        super().__init__()
        self._check = check

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise self._check.error(
                f"{self._check.who} draws random numbers itself, with "
                f"torch.{func.overloadpacket.__name__}. {self._check.instead_of_drawing}"
            )
        return func(*args, **(kwargs or {}))


class _EscapeGuard(TorchFunctionMode):
    """Refuses to turn an input, or anything computed from one, into a Python or NumPy value."""

    def __init__(self, check: PurityCheck, inputs: Any, batch: int) -> None:
        super().__init__()
        self._check, self._batch = check, batch
        # It is only noted, because an `if` around the reduction would be the better diagnosis.
        self.reduces_over_batch = False
        self._derived: dict[int, Tensor] = {}  # holding the tensors keeps their ids unique
        self.follow(inputs)

    def follow(self, value: Any) -> None:
        for part in tree_leaves(value):
            if isinstance(part, Tensor):
                self._derived[id(part)] = part

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        derived = bool(args) and id(args[0]) in self._derived
        derived = derived or any(id(x) in self._derived for x in tree_leaves((args, kwargs)))
        who, reads = self._check.who, self._check.reads
        if derived and name in _TESTS and not _is_validating():
            raise self._check.error(
                f"{who} uses {reads} in a Python `if`, `and`, `or`, `min` or `max`, "
                "which would decide once for the whole batch. Write torch.where(condition, a, b), "
                "multiply by the condition, or use clamp."
            )
        if derived and name in _CONVERSIONS:
            raise self._check.error(
                f"{who} turns {reads} into a Python or NumPy value ({name}), as "
                "float(), math.exp and np.exp do. Keep it a tensor, with torch functions such as "
                "torch.exp, and make NumPy constants tensors too."
            )
        result = func(*args, **(kwargs or {}))
        if derived and name in _REDUCTIONS and args and self._batch in args[0].shape:
            is_gone = self._batch not in tree_leaves(result)[0].shape
            self.reduces_over_batch |= is_gone and not _is_validating()
        if derived:
            self.follow(args[0] if name == "__setitem__" else result)
        return result


def _is_validating() -> bool:
    """torch.distributions tests its arguments with an `if`, which decides nothing."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(module == "torch.distributions.distribution" for module in modules)


def _global_generators() -> dict[str, Any]:
    numpy_state: Any = np.random.get_state()
    return {"random": random.getstate(), "np.random": (numpy_state[1].tobytes(), numpy_state[2:])}


def reachable_values(value: Any, path: str, seen: dict[int, Any], depth: int = 0) -> dict[str, Any]:
    """Everything in which `value` could keep a count: its attributes, closures and globals.

    Each is given by its path, with a summary that changes when it does.
    """
    if isinstance(value, Tensor):
        return {path: (id(value), write_count(value))}
    if isinstance(value, _ARRAYS):
        seen[id(value)] = value
        return {path: hash(value.tobytes())}
    if isinstance(value, _GENERATORS):
        return {f"the random generator {path}": repr(value.__reduce__()[2:]) + _bit_state(value)}
    if isinstance(value, (int, float, str)) or type(value).__module__ == "itertools":
        return {path: repr(value)}
    if id(value) in seen or depth > 6:
        return {}
    seen[id(value)] = value  # held, so that its id is not used again
    found = {path: len(value)} if isinstance(value, (list, dict, set, deque)) else {}
    for name, part in _parts(value, path):
        found |= reachable_values(part, name, seen, depth + 1)
    return found


def _bit_state(generator: Any) -> str:
    return repr(generator.bit_generator.state) if hasattr(generator, "bit_generator") else ""


def _is_library_function(value: Any) -> bool:
    if not isinstance(value, types.FunctionType):
        return False
    owner = value.__module__ or ""
    return owner.startswith("torchonline.") or owner.partition(".")[0] in _LIBRARIES


def _parts(value: Any, path: str) -> list[tuple[str, Any]]:
    if isinstance(value, dict):
        return [(f"{path}[{key!r}]", part) for key, part in list(value.items())[:64]]
    if isinstance(value, (list, tuple, deque)):
        return [(f"{path}[{index}]", part) for index, part in enumerate(list(value)[-64:])]
    if isinstance(value, types.MethodType):
        return [(path, value.__func__), (type(value.__self__).__name__, value.__self__)]
    if isinstance(value, functools.partial):
        return [(path, (value.func, value.args, value.keywords))]
    owner = getattr(value, "__module__", None) or ""
    is_library = owner.partition(".")[0] in _LIBRARIES and not isinstance(value, LRScheduler)
    if isinstance(value, types.FunctionType):
        if _is_library_function(value):
            return []
        code, scope = value.__code__, value.__globals__
        cells = zip(code.co_freevars, value.__closure__ or (), strict=True)
        return [
            *((name, cell.cell_contents) for name, cell in cells),
            *((name, scope[name]) for name in code.co_names if name in scope),
            (f"the defaults of {value.__name__}", value.__defaults__),
        ]
    if is_library or isinstance(value, types.ModuleType):
        return []
    slots = [name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ())]
    attributes = {name: getattr(value, name, None) for name in slots}
    attributes.update(getattr(value, "__dict__", {}).items())
    parts = [
        (f"{path}.{name}", part)
        for name, part in attributes.items()
        if not name.startswith("__") and not _is_library_function(part)
    ]
    classes = value.__bases__ if isinstance(value, type) else (type(value),)
    return parts + [(f"the class {cls.__name__}", cls) for cls in classes]
