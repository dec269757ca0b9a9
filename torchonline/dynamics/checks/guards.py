"""Watchers that catch a rule leaving PyTorch, drawing its own noise or keeping a count."""

import functools
import random
import traceback
import types
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._support.seeds import GLOBAL_GENERATORS
from ..._support.torch_internals import DispatchMode, tree_leaves, write_count
from ...rules.signals import RuleError

USE_OWN_RANDOMNESS = "Draw with s.randn(width) or s.rand(width), which follow the trainer's seed."


class RandomnessGuard(DispatchMode):
    def __init__(self, who: str = "The rule", fix: str = USE_OWN_RANDOMNESS) -> None:
        super().__init__()
        self._who, self._fix = who, fix

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise RuleError(
                f"{self._who} draws random numbers itself, with "
                f"torch.{func.overloadpacket.__name__}. {self._fix}"
            )
        return func(*args, **(kwargs or {}))


class EscapeGuard(TorchFunctionMode):
    """Refuses to turn a signal, or anything computed from one, into a Python or NumPy value."""

    _CONVERSIONS = frozenset(
        ("item", "tolist", "numpy", "__array__", "__float__", "__int__", "__index__")
    )
    _TESTS = frozenset(("__bool__", "is_nonzero", "equal", "allclose", "__contains__"))

    _REDUCTIONS = frozenset(
        [
            "sum",
            "mean",
            "prod",
            "any",
            "all",
            "max",
            "min",
            "amax",
            "amin",
            "argmax",
            "argmin",
            "median",
            "std",
            "var",
            "logsumexp",
            "norm",
            "linalg_norm",
            "linalg_vector_norm",
            "count_nonzero",
            "quantile",
            "mse_loss",
            "l1_loss",
            "huber_loss",
        ]
    )

    def __init__(self, batch: int, who: str = "The rule", what: str = "a signal") -> None:
        super().__init__()
        self._batch, self._who, self._what = batch, who, what
        self.reduces_over_batch = False  # a note, since an `if` around it is the better diagnosis
        self._derived: dict[int, Tensor] = {}  # holding the tensors keeps their ids unique

    def follow(self, value: Any) -> None:
        self._derived.update((id(t), t) for t in tree_leaves(value) if isinstance(t, Tensor))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        derived = any(id(value) in self._derived for value in tree_leaves((args, kwargs)))
        if derived and name in self._TESTS and not _is_validating():
            raise RuleError(
                f"{self._who} uses {self._what} in a Python `if`, `and`, `or`, `min` or `max`, "
                "which would decide once for the whole batch. Write torch.where(condition, a, b), "
                "multiply by the condition, or use clamp."
            )
        if derived and name in self._CONVERSIONS:
            raise RuleError(
                f"{self._who} turns {self._what} into a Python or NumPy value ({name}), as "
                "float(), math.exp and np.exp do. Keep it a tensor, with torch functions such as "
                "torch.exp, and make NumPy constants tensors too."
            )
        result = func(*args, **(kwargs or {}))
        if derived and name in self._REDUCTIONS and args and self._batch in args[0].shape:
            is_gone = self._batch not in tree_leaves(result)[0].shape
            self.reduces_over_batch |= is_gone and not _is_validating()
        if derived:
            self.follow(args[0] if name == "__setitem__" else result)
        return result


def _is_validating() -> bool:
    """torch.distributions tests its arguments with an `if`, which decides nothing."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(module == "torch.distributions.distribution" for module in modules)


def global_generators() -> dict[str, Any]:
    numpy_state: Any = np.random.get_state()
    return {"random": random.getstate(), "np.random": (numpy_state[1].tobytes(), numpy_state[2:])}


def repeated(call: Callable[[], Any], code: Any, path: str) -> tuple[Any, Any, str | None]:
    """Two answers of `call`, and the name of a generator or a part of `code` that it changes."""

    def surroundings() -> dict[str, Any]:
        return global_generators() | reachable_values(code, path, {})

    with GLOBAL_GENERATORS:
        first, before = call(), surroundings()
        moved = list(before)
        # Another thread may move a generator once; the code would move it every time.
        for _ in range(4):
            again, after = call(), surroundings()
            moved = [name for name in moved if after.get(name) != before.get(name)]
            before = after
            if not moved:
                break
    return first, again, next(iter(moved), None)


def reachable_values(value: Any, path: str, seen: dict[int, Any], depth: int = 0) -> dict[str, Any]:
    """What a rule could count in: its attributes, and its functions' closures and globals."""
    if isinstance(value, Tensor):
        return {path: (id(value), write_count(value))}
    if isinstance(value, np.ndarray | np.generic):
        seen[id(value)] = value
        return {path: hash(value.tobytes())}
    if isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
        return {f"the random generator {path}": repr(value.__reduce__()[2:]) + _bit_state(value)}
    if isinstance(value, int | float | str) or type(value).__module__ == "itertools":
        return {path: repr(value)}
    if id(value) in seen or depth > 6:
        return {}
    seen[id(value)] = value  # held, so that its id is not used again
    found: dict[str, Any] = (
        {path: len(value)} if isinstance(value, list | dict | set | deque) else {}
    )
    for name, part in _parts(value, path):
        found |= reachable_values(part, name, seen, depth + 1)
    return found


def _bit_state(generator: Any) -> str:
    return repr(generator.bit_generator.state) if hasattr(generator, "bit_generator") else ""


def _parts(value: Any, path: str) -> list[tuple[str, Any]]:
    if isinstance(value, dict):
        return [(f"{path}[{key!r}]", part) for key, part in list(value.items())[:64]]
    if isinstance(value, list | tuple | deque):
        return [(f"{path}[{index}]", part) for index, part in enumerate(list(value)[-64:])]
    if isinstance(value, types.MethodType):
        return [(path, value.__func__), (type(value.__self__).__name__, value.__self__)]
    if isinstance(value, functools.partial):
        return [(path, (value.func, value.args, value.keywords))]
    owner = getattr(value, "__module__", None) or ""
    is_library = owner.split(".")[0] in ("torch", "numpy", "builtins", "abc", "logging", "typing")
    is_library &= not isinstance(value, torch.optim.lr_scheduler.LRScheduler)  # which counts
    if isinstance(value, types.FunctionType):
        if is_library or owner.startswith("torchonline."):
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
    slots = (name for cls in type(value).__mro__ for name in getattr(cls, "__slots__", ()))
    attributes = {name: getattr(value, name, None) for name in slots} | dict(
        getattr(value, "__dict__", {})
    )
    parts = [(f"{path}.{k}", part) for k, part in attributes.items() if not k.startswith("__")]
    classes = value.__bases__ if isinstance(value, type) else (type(value),)
    return parts + [(f"the class {cls.__name__}", cls) for cls in classes]
