"""Runs a law once, and writes down its ATen operations as a program.

Each storage that depends on a signal has a shadow: an integer array with the slot of every
element. Views and in-place writes then need no code, and an operation that only moves elements
is traced by running it on the shadows.
"""

from collections.abc import Callable
from dataclasses import replace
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
from ..dynamics.law import Law
from ..dynamics.process import Process
from .operations import OPERATIONS, cast, where
from .program import CannotCompile, Frame, Program, consecutive
from .reductions import look_up, reduce
from .symbols import Builder, Symbol

_MOVES = ("cat", "stack", "flip", "roll", "repeat", "index", "index_select", "gather", "index_put")
_MOVED_ARGUMENTS = ("self", "tensors", "values")
_COPIES = {"clone": "self", "_to_copy": "self", "copy": "src", "fill": "value"}
_SHAPE_ONLY = {"zero", "new_empty_strided"} | {
    pattern.format(fill)
    for pattern in ("{}_like", "new_{}")
    for fill in ("zeros", "ones", "full", "empty")
}
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_DTYPES = {torch.float64, torch.float32, torch.bool, torch.uint8}
_DTYPES |= {torch.int8, torch.int16, torch.int32, torch.int64}
# Of an integer constant. Larger ones, as in a hash, soon give more digits than a float64 holds.
_LARGEST_INTEGER, _LARGEST_FACTOR = 2**32, 2**20

_programs: WeakKeyDictionary[Any, Program] = WeakKeyDictionary()


def trace(law: Law | Process) -> Program:
    """The law from fields to update, with its activation and noise. It is traced only once.

    The program may hold operations that cannot be compiled. Raises `CannotCompile` if there is no
    program at all.
    """
    if law.why_needs_inputs is not None:
        raise CannotCompile(law.why_needs_inputs)
    if law.recording not in _programs:
        try:
            _programs[law.recording] = _trace(law)
        except Exception as error:  # torch has more kinds of tensor than are known here
            raise CannotCompile(f"tracing it failed with {error!r}") from error
    return _programs[law.recording]


def given_parts(law: Law | Process) -> dict[str, Tensor]:
    """The law's sample as the parts of a frame that are read, each `[batch, ...]`."""
    sample = vars(law.sample) | {"memory": law.sample_memory}
    names = Frame._fields[: Frame._fields.index("change")]
    nothing = law.sample.field[:, :0]
    return {name: nothing if sample[name] is None else sample[name] for name in names}


def _trace(law: Law | Process) -> Program:
    given = {name: part.contiguous().clone() for name, part in given_parts(law).items()}
    widths = [part[0].numel() for part in given.values()]
    widths += [law.rows, law.rows * law.shrinks, widths[-1], law.scalars * law.moves_scalars]
    shares = law.sample_update.shares
    frame = Frame(*consecutive([*widths, 0 if shares is None else shares.shape[1]]))

    tracer = _Tracer(Builder(frame), len(law.sample.field))
    for slots, part in zip(frame, given.values(), strict=False):
        tracer.assign(part, np.array(slots, int).reshape(part.shape[1:]))
    memory = given.pop("memory")
    with tracer:
        update = law(replace(law.sample, **given), None if law.sample_memory is None else memory)

    shapes = [given["field"].shape] * 2 + [memory.shape, given["scalars"].shape]
    shapes.append(torch.Size([len(memory), len(frame.shares)]))
    results = {
        slots: np.broadcast_to(tracer.symbol(part).slots, shape)[0].ravel()
        for slots, part, shape in zip(frame[-len(update) :], update, shapes, strict=True)
        if slots
    }
    return tracer.build.finish(results)


class _Tracer(DispatchMode):
    def __init__(self, build: Builder, batch: int) -> None:
        super().__init__()
        self.build, self._batch = build, batch
        self._shadows: dict[int, np.ndarray] = {}
        self._keep_alive: list[Tensor] = []  # so that no storage's address is used twice

    def is_traced(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.untyped_storage().data_ptr() in self._shadows

    def symbol(self, value: Any) -> Symbol:
        if self.is_traced(value):
            return Symbol(self.build, self._shadow(value).copy())
        if not isinstance(value, Tensor):
            return self.build.constant(float(value))
        numbers = value.detach().cpu().double().numpy()
        if numbers.size % self._batch:
            return self.build.constant(numbers)
        # It was made in a signal's shape, so its rows must share their slots as a signal's do.
        distinct, places = np.unique(numbers.ravel().view(np.int64), return_inverse=True)
        return self.build.constant(distinct.view(np.float64))[places.reshape(numbers.shape)]

    def assign(self, value: Tensor, slots: np.ndarray) -> None:
        if not value.numel():
            return
        if not self.is_traced(value):
            storage = value.untyped_storage()
            size = storage.nbytes() // value.element_size()
            whole = value.detach().as_strided((size,), (1,), 0)
            shadow = np.empty(size, np.int64) if size == value.numel() else self.symbol(whole).slots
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
        traced = [value for value in tree_leaves((args, kwargs)) if self.is_traced(value)]
        is_view = func.is_view or torch.Tag.inplace_view in func.tags or name == "_unsafe_view"
        if traced and func is torch.ops.aten.view.dtype:
            raise NotImplementedError("a view of a tensor's bits")
        if is_view or not traced:
            return func(*args, **kwargs)
        given, self.build.source = named_arguments(func, args, kwargs), f"aten.{name}"

        masks = [index for index in given.get("indices") or () if self.is_traced(index)]
        if name in ("index", "index_put") and masks and masks[0].dtype == torch.bool:
            return self._with_mask(func, name, given, traced)
        # An in-place operation overwrites its first argument, whose values may be constants.
        before = dict(given)
        if writes_in_place(func) and "self" in given and not self.is_traced(given["self"]):
            before["self"] = given["self"].clone()
        result = func(*args, **kwargs)
        outputs = [value for value in tree_leaves(result) if isinstance(value, Tensor)]
        if outputs and not any(output.numel() for output in outputs):
            return result
        if name in _SHAPE_ONLY:
            if self.is_traced(result):
                self.assign(result, self.symbol(0.0).slots)
            return result
        symbols = self._lower(func, name, before, outputs[0].dtype) if outputs else []
        if len(symbols) < len(outputs):
            symbols += [self.build.unknown(*map(self.symbol, traced))] * len(outputs)
        for output, symbol in zip(outputs, symbols, strict=False):
            fits = symbol.slots.size == output.numel()
            self.assign(output, symbol.slots.reshape(output.shape) if fits else symbol.slots)
        return result

    def _lower(
        self, func: Any, name: str, given: dict[str, Any], dtype: torch.dtype
    ) -> list[Symbol]:
        """The operation's first results, as far as they are known."""
        if dtype not in _DTYPES:
            self.build.source += f" in {dtype}"
            return [self._replayed(func, given)] if name == "_to_copy" else []
        if name in _COPIES:
            value = given[_COPIES[name]]
            return [cast(self.symbol(value), getattr(value, "dtype", torch.float64), dtype)]
        is_computed = any(map(self.is_traced, given.get("indices") or [given.get("index")]))
        if name == "scatter" or (name in ("index", "gather") and is_computed):
            return look_up(name, given, self.symbol)
        if name in _MOVES:
            return self._move(func, given)
        if name in ("max", "min") and "other" in given:
            name += "imum"
        if name in OPERATIONS and (result := self._elementwise(name, given, dtype)) is not None:
            return [result]
        if torch.Tag.pointwise in func.tags and not writes_in_place(func):
            return [self._replayed(func, given)]
        results = reduce(name, given, self.symbol)
        return [_held_in(dtype, result) for result in results[:1]] + results[1:]

    def _elementwise(self, name: str, given: dict[str, Any], dtype: torch.dtype) -> Symbol | None:
        working = (
            torch.result_type(given["self"], given["other"]) if name in _COMPARISONS else dtype
        )
        is_whole = not working.is_floating_point and working != torch.bool

        def operand(value: Any) -> Any:
            if not isinstance(value, Tensor | int | float):
                return value
            if isinstance(value, Tensor):  # an in-place operation computes in the wider dtype
                is_narrowed = working == torch.float32 and not (
                    value.is_floating_point() and value.ndim
                )
                return cast(
                    self.symbol(value), value.dtype, working if is_narrowed else value.dtype
                )
            return self.symbol(np.float32(value) if working == torch.float32 else value)

        constants = (
            v for v in given.values() if isinstance(v, Tensor | int) and not self.is_traced(v)
        )
        largest = _LARGEST_FACTOR if name == "mul" else _LARGEST_INTEGER
        if is_whole and any((torch.as_tensor(v).double().abs() > largest).any() for v in constants):
            return None
        operation = OPERATIONS[name]
        names = operation.__code__.co_varnames[: operation.__code__.co_argcount]
        available = given | {"dtype": dtype}
        result = operation(**{key: operand(available[key]) for key in names if key in available})
        return None if result is None else _held_in(dtype, result)

    def _replayed(self, func: Any, given: dict[str, Any]) -> Symbol:
        """An elementwise operation that cannot be compiled, but torch can do for the theory."""
        tensors = {key: value for key, value in given.items() if isinstance(value, Tensor)}
        replay = _replay(
            func, given | dict.fromkeys(tensors), {k: v.dtype for k, v in tensors.items()}
        )
        return self.build.apply(None, *map(self.symbol, tensors.values()), replay=replay)

    def _move(self, func: Any, given: dict[str, Any]) -> list[Symbol]:
        others = {key: value for key, value in given.items() if key not in _MOVED_ARGUMENTS}
        if (
            given.get("accumulate")
            or "out" in given
            or any(map(self.is_traced, tree_leaves(others)))
        ):
            return []
        shadows = tree_map_only(
            Tensor,
            lambda value: torch.tensor(self.symbol(value).slots, device="cpu"),
            {key: value for key, value in given.items() if key in _MOVED_ARGUMENTS},
        )
        arguments = given | tree_map_only(Tensor, Tensor.cpu, others) | shadows
        return [Symbol(self.build, func(*arguments.values()).numpy())]

    def _with_mask(
        self, func: Any, name: str, given: dict[str, Any], traced: list[Tensor]
    ) -> Tensor:
        """`a[mask]` selects everything here, and `a[mask] = b` then becomes a `where`."""
        target, indices = given["self"], given["indices"]
        masks = [index for index in indices if index is not None]
        if len(masks) > 1 or given.get("accumulate"):
            unknown = self.build.unknown(*map(self.symbol, traced))
            self.assign(result := func(*given.values()), unknown.slots)
            return result
        everything = [None if index is None else torch.ones_like(index) for index in indices]
        widened = given | {"indices": everything}
        old, (new,) = self.symbol(target), self._move(func, widened)
        if name == "index_put":
            leading = next(axis for axis, index in enumerate(indices) if index is not None)
            after = target.ndim - leading - masks[0].ndim
            new = where(self.symbol(masks[0])[(..., *[None] * after)], new, old)
        self.assign(result := func(*widened.values()), new.slots)
        return result


def _held_in(dtype: torch.dtype, result: Symbol) -> Symbol:
    """Rounded or wrapped as `dtype` would."""
    exact = torch.float64 if dtype.is_floating_point else torch.uint64
    return result if dtype == torch.bool else cast(result, exact, dtype)


def _replay(func: Any, others: dict[str, Any], dtypes: dict[str, torch.dtype]) -> Callable:
    def replay(*values: np.ndarray) -> np.ndarray:
        pairs = zip(dtypes.items(), values, strict=True)
        tensors = {
            key: torch.tensor(value, device="cpu").to(dtype) for (key, dtype), value in pairs
        }
        return func(**others | tensors).double().cpu().numpy()

    return replay
