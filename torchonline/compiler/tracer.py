"""Runs a rule once and records it. This is the only file that reads PyTorch's dispatcher.

Each storage that depends on a signal has a shadow: an integer array with the slot of every
element. Views and in-place writes then need no code, and an operation that only moves elements
is traced by running it on the shadows.
"""

import string
from dataclasses import replace
from itertools import accumulate
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from .._support.torch_internals import (
    DispatchMode,
    named_arguments,
    tree_leaves,
    tree_map_only,
    writes_in_place,
)
from ..dynamics.checks import CheckedRule
from . import elementwise
from .program import Builder, Frame, Program
from .reductions import look_up, lower_reduction, position_of

_INPUTS = ("field", "teacher_field", "t", "Q", "R", "normals", "uniforms")
_MOVES = ("cat", "stack", "flip", "roll", "repeat", "index", "index_select", "gather", "index_put")
_MOVED_ARGUMENTS = ("self", "tensors", "values")
_COPIES = {"clone": "self", "_to_copy": "self", "copy": "src", "fill": "value"}
_SHAPE_ONLY = {"zero", "new_empty_strided"} | {
    pattern.format(fill)
    for pattern in ("{}_like", "new_{}")
    for fill in ("zeros", "ones", "full", "empty")
}


_programs: WeakKeyDictionary[CheckedRule, Program] = WeakKeyDictionary()


def lower(rule: CheckedRule) -> Program:
    """The rule with its activation and noise, from fields to f. Raises `CannotLower`."""
    if rule not in _programs:
        _programs[rule] = _trace(rule)
    return _programs[rule]


def _trace(rule: CheckedRule) -> Program:
    inputs = {name: getattr(rule.sample, name).contiguous().clone() for name in _INPUTS}
    batch, units = inputs["field"].shape
    has_state = rule.sample_state is not None
    state = rule.sample_state.contiguous().clone() if has_state else torch.empty(batch, 0)
    widths = [value[0].numel() for value in (*inputs.values(), state)]
    frame = Frame(*accumulate([*widths, units, units], initial=0))

    tracer = _Tracer(Builder(frame), batch)
    for start, value in zip(frame, (*inputs.values(), state), strict=False):
        tracer.assign(value, start + np.arange(value[0].numel()).reshape(value.shape[1:]))
    with tracer:
        update = rule(replace(rule.sample, **inputs), state if has_state else None)

    results = {frame.f: tracer.slots(update.change)[0]}
    if rule.shrinks:
        results[frame.shrinkage] = np.broadcast_to(tracer.slots(update.shrinkage), (batch, units))[
            0
        ]
    if has_state:  # through a copy, since the new state may be a permutation of the old
        results[frame.state] = tracer.build.apply("{0}", tracer.slots(update.state))[0].ravel()
    return tracer.build.finish(results)


class _Tracer(DispatchMode):
    def __init__(self, build: Builder, batch: int) -> None:
        super().__init__()
        self.build, self._batch = build, batch
        self._shadows: dict[int, np.ndarray] = {}
        self._keep_alive: list[Tensor] = []  # so that no storage's address is used twice

    def is_traced(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.untyped_storage().data_ptr() in self._shadows

    def slots(self, value: Any) -> np.ndarray:
        if self.is_traced(value):
            return self._shadow(value).copy()
        if not isinstance(value, Tensor):
            return self.build.constants(np.array(float(value)))
        numbers = value.detach().cpu().double().numpy()
        if numbers.size % self._batch:
            return self.build.constants(numbers)
        # It was made in a signal's shape, so its rows must share their slots as a signal's do.
        distinct, places = np.unique(numbers, return_inverse=True)
        return self.build.constants(distinct)[places].reshape(numbers.shape)

    def assign(self, value: Tensor, slots: np.ndarray) -> None:
        if not value.numel():
            return
        if not self.is_traced(value):
            storage = value.untyped_storage()
            size = storage.nbytes() // value.element_size()
            whole = value.detach().as_strided((size,), (1,), 0)
            shadow = np.empty(size, dtype=np.int64) if size == value.numel() else self.slots(whole)
            self._shadows[storage.data_ptr()] = shadow
            self._keep_alive.append(value)
        self._shadow(value)[...] = slots

    def _shadow(self, value: Tensor) -> np.ndarray:
        shadow = self._shadows[value.untyped_storage().data_ptr()][value.storage_offset() :]
        strides = [stride * shadow.itemsize for stride in value.stride()]
        return np.lib.stride_tricks.as_strided(shadow, tuple(value.shape), strides)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__.removesuffix("_")
        is_view = func.is_view or torch.Tag.inplace_view in func.tags or name == "_unsafe_view"
        if is_view or not any(map(self.is_traced, tree_leaves((args, kwargs)))):
            return func(*args, **kwargs)
        given = named_arguments(func, args, kwargs)

        masks = [index for index in given.get("indices") or () if self.is_traced(index)]
        if name in ("index", "index_put") and masks and masks[0].dtype == torch.bool:
            return self._with_mask(func, name, given)
        # An in-place operation overwrites its first argument, whose values may be constants.
        before = dict(given)
        if writes_in_place(func) and "self" in given and not self.is_traced(given["self"]):
            before["self"] = given["self"].clone()
        result = func(*args, **kwargs)
        outputs = [value for value in tree_leaves(result) if isinstance(value, Tensor)]
        if name in _SHAPE_ONLY:
            if self.is_traced(result):
                self.assign(result, self.slots(0.0))
            return result
        lowered = self._lower(func, name, before, outputs[0]) if outputs else []
        for index, output in enumerate(outputs):
            if index < len(lowered):
                slots = lowered[index]
                fits = slots.size == output.numel()
                self.assign(output, slots.reshape(output.shape) if fits else slots)
            else:
                self.assign(output, self.build.missing(f"aten.{name}", tuple(output.shape)))
        return result

    def _lower(
        self, func: Any, name: str, given: dict[str, Any], output: Tensor
    ) -> list[np.ndarray]:
        if name in _COPIES:
            return [self._cast(given[_COPIES[name]], output.dtype)]
        is_computed = any(map(self.is_traced, given.get("indices") or [given.get("index")]))
        if name == "scatter" or (name in ("index", "gather") and is_computed):
            found = look_up(self.build, name, given, self.slots)
            return [] if found is None else [found]
        if name in _MOVES:
            return self._move(func, given)
        if template := elementwise.template(name, given, output.dtype == torch.bool):
            fields = (part[1] for part in string.Formatter().parse(template) if part[1])
            names = list(dict.fromkeys(fields))
            numbered = template.format(**{key: f"{{{i}}}" for i, key in enumerate(names)})
            return [self.build.apply(numbered, *(self.slots(given[key]) for key in names))]
        reduced = lower_reduction(self.build, name, given, self.slots)
        if reduced is not None and name in ("max", "min") and "dim" in given:
            values = np.moveaxis(self.slots(given["self"]), given["dim"], -1)
            return [reduced, position_of(self.build, values, reduced)]
        return [] if reduced is None else [reduced]

    def _cast(self, value: Any, dtype: torch.dtype) -> np.ndarray:
        slots, source = self.slots(value), torch.as_tensor(value).dtype
        if dtype == torch.bool and source != torch.bool:
            return self.build.apply("{0} != 0.0", slots)
        if source.is_floating_point and not dtype.is_floating_point:
            return self.build.apply("truncate({0})", slots)
        return slots

    def _move(self, func: Any, given: dict[str, Any]) -> list[np.ndarray]:
        others = {key: value for key, value in given.items() if key not in _MOVED_ARGUMENTS}
        if (
            given.get("accumulate")
            or "out" in given
            or any(map(self.is_traced, tree_leaves(others)))
        ):
            return []
        shadows = tree_map_only(
            Tensor,
            lambda value: torch.from_numpy(self.slots(value)),
            {key: value for key, value in given.items() if key in _MOVED_ARGUMENTS},
        )
        arguments = given | tree_map_only(Tensor, Tensor.cpu, others) | shadows
        return [func(*arguments.values()).numpy()]

    def _with_mask(self, func: Any, name: str, given: dict[str, Any]) -> Tensor:
        """`a[mask]` selects everything here, and `a[mask] = b` then becomes a `where`."""
        target, indices = given["self"], given["indices"]
        masks = [index for index in indices if index is not None]
        everything = [None if index is None else torch.ones_like(index) for index in indices]
        widened = given | {"indices": everything}
        is_simple = len(masks) == 1 and not given.get("accumulate")
        if not is_simple:
            result = func(*given.values())
            self.assign(result, self.build.missing(f"aten.{name}", tuple(result.shape)))
            return result
        old, (slots,) = self.slots(target), self._move(func, widened)
        if name == "index_put":
            leading = next(axis for axis, index in enumerate(indices) if index is not None)
            after = target.ndim - leading - masks[0].ndim
            mask = self.slots(masks[0]).reshape(*masks[0].shape, *[1] * after)
            slots = self.build.apply("where({0}, {1}, {2})", mask, slots, old)
        result = func(*widened.values())
        self.assign(result, slots)
        return result
