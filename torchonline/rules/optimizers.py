"""One step of a `torch.optim` optimiser as a pure function, for all replicas at once.

Each step makes a new optimiser, and gives it the state that the last one ended with. Its one
parameter has the units of every replica as rows.
"""

import copy
import inspect
import logging
import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from .._support.torch_internals import (
    DispatchMode,
    named_arguments,
    operation_name,
    storage_key,
    tree_leaves,
    tree_map,
)
from .signals import RuleError

_PLAIN = (bool, int, float, str, type(None))
_ELSEWHERE = "(elsewhere)"  # the key for all that is not in the parameter's own state
_MOVES = {"clone", "copy", "_to_copy", "fill", "zero", "_unsafe_view", "masked_fill", "stack"}


def step(
    kind: type[Optimizer], options: dict[str, Any], weight: Tensor, gradient: Tensor, state: Any
) -> tuple[Tensor, dict[Any, Any]]:
    """The weights after the step, and the next state."""
    is_torchs = kind.__module__.startswith("torch.optim.")  # those keep all state in `state[p]`
    parameter, axes = weight.flatten(0, -2).clone(), weight.shape[:-1]
    parameter.grad = gradient.flatten(0, -2)

    def as_rows(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return copy.copy(value)
        return (value.flatten(0, -2) if value.shape[:-1] == axes else value).clone()

    def by_replica(value: Any) -> Any:
        has_rows = isinstance(value, Tensor) and value.shape[:-1] == parameter.shape[:-1]
        return value.unflatten(0, axes) if has_rows else value

    optimizer = kind([parameter], **options)
    extras = None if is_torchs else _OptimizerExtras(optimizer, parameter, options)
    if state is not None:
        own = tree_map(as_rows, state)
        if extras is not None:
            extras.restore(own.pop(_ELSEWHERE, {}))
        optimizer.state[parameter] = own
    if extras is None:
        optimizer.step()
        state = dict(optimizer.state[parameter])
    else:
        with _RowMixingGuard(kind.__name__, parameter):
            optimizer.step()
        state = extras.with_own_state()
    return by_replica(parameter), tree_map(by_replica, state)


class _OptimizerExtras:
    """Saves and restores what an optimiser keeps outside `state[p]`, such as its attributes."""

    def __init__(self, optimizer: Optimizer, parameter: Tensor, options: dict[str, Any]) -> None:
        self._optimizer, self._parameter = optimizer, parameter
        # The options need no saving, since the rule's checks refuse a change of them.
        self._seen = {id(x) for x in (*options.values(), *tree_leaves(options))}
        self._dicts = dict(self._dicts_in("self", optimizer))
        self._dicts["the parameter"] = vars(parameter)
        self._fresh = {name: self._digest(value) for name, value in self._entries()}

    def _dicts_in(self, name: str, value: Any) -> Iterator[tuple[str, dict[Any, Any]]]:
        """Every dict that a new optimiser has, also those of the objects in it."""
        if isinstance(value, (*_PLAIN, Tensor)) or self._is_fixed(value):
            return
        if isinstance(value, list | tuple):
            for index, part in enumerate(value):
                yield from self._dicts_in(f"{name}[{index}]", part)
        elif isinstance(value, dict) or hasattr(value, "__dict__"):
            self._seen.add(id(value))
            yield name, (place := value if isinstance(value, dict) else vars(value))
            for key, part in self._items(place):
                yield from self._dicts_in(f"{name}.{key}", part)

    def _items(self, place: dict[Any, Any]) -> Iterator[tuple[Any, Any]]:
        """The entries of a dict. The parameter is new at each step, so as a key it gets a name."""
        names = {id(self._parameter): "(its id)"}
        for key, value in place.items():
            if key is not self._parameter:
                yield names.get(key, key), value
            elif place is not self._optimizer.state:
                yield "(parameter)", value

    def _entries(self) -> Iterator[tuple[tuple[str, Any], Any]]:
        for name, place in self._dicts.items():
            yield from (((name, key), value) for key, value in self._items(place))

    def _is_fixed(self, value: Any) -> bool:
        """Whether `value` needs no saving: it never changes, or it is saved in another place."""
        if isinstance(value, Tensor) and self._is_parameter(value):
            return True
        is_code = inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value)
        return is_code or id(value) in self._seen or isinstance(value, logging.Logger)

    def _is_parameter(self, value: Tensor) -> bool:
        return storage_key(value) == storage_key(self._parameter)

    def _digest(self, value: Any) -> Any:
        """A stand-in for `value`. If it equals that in a new optimiser, nothing needs saving."""
        if isinstance(value, _PLAIN):
            return repr(value)
        if self._is_fixed(value):
            return id(value)
        if isinstance(value, list | tuple):
            return [self._digest(part) for part in value]
        try:  # a tensor is always saved, since a new optimiser may make it from later weights
            return object() if isinstance(value, Tensor) else pickle.dumps(value)
        except Exception:  # anything's __reduce__ may raise anything
            return object()

    def restore(self, changes: dict[str, dict[Any, Any]]) -> None:
        keys = {"(parameter)": self._parameter, "(its id)": id(self._parameter)}
        for name, entries in changes.items():
            for key, held in entries.items():
                if held:
                    self._dicts[name][keys.get(key, key)] = held[0]
                else:
                    del self._dicts[name][keys.get(key, key)]

    def with_own_state(self) -> dict[Any, Any]:
        """`state[p]`, with every other entry that differs from a new optimiser's.

        Each of those is in a list, which is empty if the entry has been deleted.
        """
        now = dict(self._entries())
        changes: dict[str, dict[Any, Any]] = {}
        for name, key in self._fresh | now:
            if (name, key) not in now:
                changes.setdefault(name, {})[key] = []
            elif self._digest(value := now[name, key]) != self._fresh.get((name, key)):
                changes.setdefault(name, {})[key] = [self._storable(f"{name}.{key}", value)]
        own = self._storable("its state", self._optimizer.state[self._parameter])
        return own | ({_ELSEWHERE: changes} if changes else {})

    def _storable(self, name: str, value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if type(value) in (list, tuple):
            return type(value)(self._storable(name, part) for part in value)
        if type(value) is dict and all(
            isinstance(key, _PLAIN) and key != id(self._parameter) for key in value
        ):
            return {key: self._storable(name, part) for key, part in value.items()}
        if isinstance(value, _PLAIN) or (
            isinstance(value, Tensor) and not self._is_parameter(value)
        ):
            return value
        raise RuleError(
            f"{type(self._optimizer).__name__} changes {name}, which holds a "
            f"{type(value).__name__} that TorchOptimizer cannot carry to the next example. Keep "
            "numbers and copies of tensors, alone or in lists and dicts, in self.state[p]."
        )


class _RowMixingGuard(DispatchMode):
    """Refuses an operation across the parameter's rows, which would mix the replicas.

    It watches every step, since an optimiser may begin to clip or normalise only after many.
    """

    def __init__(self, name: str, parameter: Tensor) -> None:
        super().__init__()
        self._name, self._rows = name, len(parameter)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.pointwise not in func.tags and self._may_mix(func, args, kwargs):
            raise RuleError(
                f"{self._name} calls {func.overloadpacket.__name__} across the parameter's rows, "
                "which would mix the replicas. Work on each weight, or along dim=-1, or write a "
                "WeightRule."
            )
        return func(*args, **kwargs)

    def _may_mix(self, func: Any, args: Any, kwargs: Any) -> bool:
        name = operation_name(func)
        if name.startswith("_foreach_"):
            return name.removeprefix("_foreach_") in ("norm", "max", "powsum")
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        with_rows = [x for x in tensors if x.numel() > 1 and x.numel() % self._rows == 0]
        if not with_rows or name in _MOVES or name.startswith("new_") or name.endswith("_like"):
            return False
        first, axes = with_rows[0], named_arguments(func, args, kwargs).get("dim")
        if func.is_view and name not in ("select", "slice"):
            return False
        if first.ndim < 2 or first.shape[-2] != self._rows or axes in (None, []):
            return True
        return bool((np.atleast_1d(axes) % first.ndim == first.ndim - 2).any())
