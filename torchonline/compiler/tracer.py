"""Runs a model or a lesson once, and writes down its basic (ATen) operations as a program.

Each tensor storage that depends on a signal has a *shadow*: an integer array with the slot of every
element. Views and in-place writes then need no code, and an operation that only moves elements is
traced by running it on the shadows.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from .._support.torch_internals import (
    DispatchMode,
    named_arguments,
    operation_name,
    storage_key,
    tree_leaves,
    tree_map_only,
    writes_in_place,
)
from .forms import FreeNumber, form_of, has_free_number
from .layers import LAYERS
from .operations import OPERATIONS
from .program import INPUT_PARTS, CannotCompile, Program, ProgramFrame, consecutive
from .reductions import add_at, look_up, reduce
from .symbols import IntegerBuilder, ProgramBuilder, Symbol, is_integer, where

_MOVES = {"cat", "stack", "flip", "roll", "repeat", "index", "index_select", "gather", "index_put"}
_MOVES |= {"diagonal_scatter", "select_scatter", "slice_scatter"}
_FILLING_MOVES = {"tril", "triu", "diag_embed", "constant_pad_nd"}  # a constant fills the rest
_FILLING_MOVES |= {"select_backward", "slice_backward", "diagonal_backward"}
_LOOK_UPS = ("index", "gather", "index_select", "take")
_MOVED_ARGUMENTS = ("self", "tensors", "values", "src", "grad_output")
_COPIES = {"clone": "self", "_to_copy": "self", "copy": "src", "fill": "value"}
_SHAPE_ONLY = {"zero", "new_empty_strided"} | {
    pattern.format(fill)
    for pattern in ("{}_like", "new_{}")
    for fill in ("zeros", "ones", "full", "empty")
}
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_DTYPES = {torch.float64, torch.float32, torch.bool, torch.uint8}
_DTYPES |= {torch.int8, torch.int16, torch.int32, torch.int64}

Traceable = Any  # a `Lesson` or a `Model`. Their package uses this one, so they cannot be imported.

_programs: WeakKeyDictionary[Any, Program] = WeakKeyDictionary()
_MOST_FRAMES, _MOST_FORMS = 32, 32


def trace(lesson: Traceable) -> Program:
    """The program from fields to update, with the activation and the noise. It is cached.

    The program may hold operations that cannot be compiled. Raises `CannotCompile` if there is no
    program at all.
    """
    if lesson.why_needs_inputs is not None:
        raise CannotCompile(lesson.why_needs_inputs)
    if lesson.recording not in _programs:
        try:
            _programs[lesson.recording] = _trace(lesson)
        except Exception as error:  # torch has more kinds of tensor than are known here
            raise CannotCompile(f"tracing it failed with {error!r}") from error
    return _programs[lesson.recording]


def given_parts(lesson: Traceable) -> dict[str, Tensor]:
    """The sample examples of `lesson` as the inputs of its program, each `[batch, ...]`."""
    sample = vars(lesson.sample) | {"memory": lesson.sample_memory}
    nothing = lesson.sample.field[:, :0]
    return {name: nothing if sample[name] is None else sample[name] for name in INPUT_PARTS}


def _own_copy(part: Tensor) -> Tensor:
    return part.clone(memory_format=torch.contiguous_format)


@lru_cache(_MOST_FRAMES)
def _traced_forms(frame: ProgramFrame) -> dict[Hashable, Program | None]:
    """The programs with this frame, by their forms. A trace that cannot be shared leaves None."""
    return {}


def _trace(lesson: Traceable) -> Program:
    """The lesson's program. Lessons of one form share a trace; see `forms.py`."""
    frame = _frame_of(lesson, given := _own_parts(lesson))
    forms, form, numbers = _traced_forms(frame), None, list[float]()
    if forms:  # a lone fit would gain nothing from its form
        form, numbers = form_of(partial(_answer, lesson, given), given.values())
    if (known := forms.get(form)) is not None:
        return known.with_free_numbers(numbers)
    program = _traced_anew(lesson, frame)
    if len(forms) >= _MOST_FORMS:
        forms.clear()
    # A free number has no slot where the tracer knows the other operand, as of `ones_like`.
    forms[form] = program if form is not None and program.free_numbers == numbers else None
    return program


def _own_parts(lesson: Traceable) -> dict[str, Tensor]:
    return {name: _own_copy(part) for name, part in given_parts(lesson).items()}


def _answer(lesson: Traceable, given: dict[str, Tensor]) -> Any:
    parts = {name: part for name, part in given.items() if name != "memory"}
    memory = None if lesson.sample_memory is None else given["memory"]
    return lesson(replace(lesson.sample, **parts), memory)


def _frame_of(lesson: Traceable, given: dict[str, Tensor]) -> ProgramFrame:
    widths = [math.prod(part.shape[1:]) for part in given.values()]
    widths += [
        math.prod(lesson.sample_update.change.shape[1:]),
        lesson.rows * lesson.shrinks,
        widths[-1],
        lesson.scalars * lesson.moves_scalars,
    ]
    shares = lesson.sample_update.shares
    return ProgramFrame(*consecutive([*widths, 0 if shares is None else shares.shape[1]]))


def _traced_anew(lesson: Traceable, frame: ProgramFrame) -> Program:
    given = _own_parts(lesson)
    tracer = _ProgramTracer(ProgramBuilder(frame), len(lesson.sample.field))
    for slots, part in zip(frame, given.values(), strict=False):
        tracer.assign(part, np.array(slots, int).reshape(part.shape[1:]))
    with tracer:
        update = _answer(lesson, given)

    memory = given["memory"]
    batch = len(memory)
    shapes = [lesson.sample_update.change.shape, (batch, lesson.rows), memory.shape]
    shapes += [(batch, lesson.scalars), (batch, len(frame.shares))]
    results = {
        slots: np.broadcast_to(tracer.symbol(part).slots, shape)[0].ravel()
        for slots, part, shape in zip(frame[-len(update) :], update, shapes, strict=True)
        if slots
    }
    return replace(tracer.build.finish(results), free_slots=tuple(tracer.free_slots))


def trace_function(
    function: Callable[..., Tensor], given: dict[str, Tensor], outputs: int
) -> Program:
    """The program of `function(*given.values())`, whose answer is the frame's `change`.

    `given` has some of the frame's inputs by name. All tensors are `[batch, width]`.
    """
    given = {name: _own_copy(part) for name, part in given.items()}
    widths = [given[name].shape[1] if name in given else 0 for name in INPUT_PARTS]
    frame = ProgramFrame(*consecutive([*widths, outputs, 0, 0, 0, 0]))
    tracer = _ProgramTracer(ProgramBuilder(frame), len(next(iter(given.values()))))
    try:
        for name, part in given.items():
            tracer.assign(part, np.array(getattr(frame, name), int))
        with tracer:
            answer = function(*given.values())
        return tracer.build.finish({frame.change: tracer.symbol(answer).slots[0]})
    except Exception as error:  # torch has more kinds of tensor than are known here
        raise CannotCompile(f"tracing it failed with {error!r}") from error


class _ProgramTracer(DispatchMode):
    """Sees each operation that torch runs, and adds its primitives to `build`."""

    def __init__(self, build: ProgramBuilder, batch: int) -> None:
        super().__init__()
        self.build, self._batch = build, batch
        self._integers = IntegerBuilder(build)
        self._shadows: dict[int, np.ndarray] = {}
        self.free_slots: list[int] = []
        self._keep_alive: list[Tensor] = []  # so that no storage's address is used twice

    def is_traced(self, value: Any) -> bool:
        return isinstance(value, Tensor) and storage_key(value) in self._shadows

    def symbol(self, value: Any) -> Symbol:
        if self.is_traced(value):
            return Symbol(self.build, self._shadow(value).copy())
        if isinstance(value, FreeNumber):  # without a `literal`, so no formula depends on it
            self.free_slots.append(int(slot := self.build.constant(value).slots))
            return Symbol(self.build, slot)
        if not isinstance(value, Tensor):
            return self.build.constant(float(value))
        is_whole = is_integer(value.dtype)
        numbers = value.detach().to("cpu", torch.int64 if is_whole else torch.float64).numpy()
        constant = self._integers.constant if is_whole else self.build.constant
        if numbers.size % self._batch:
            return Symbol(self.build, constant(numbers).slots)
        # This constant may have a batch axis, and all examples must use the same slots.
        distinct, places = np.unique(numbers.ravel().view(np.int64), return_inverse=True)
        slots = constant(distinct.view(numbers.dtype)).slots
        return Symbol(self.build, slots[places.reshape(numbers.shape)])

    def symbol_in(self, dtype: torch.dtype, value: Any) -> Symbol:
        """The symbol of a tensor or a number, converted to `dtype`. Integers then stay exact."""
        if isinstance(value, Tensor):
            return self._integers.cast(self.symbol(value), value.dtype, dtype)
        if is_integer(dtype):
            return self._integers.constant(torch.tensor(value, device="cpu").to(dtype).item())
        return self.symbol(np.float32(value) if dtype == torch.float32 else value)

    def assign(self, value: Tensor, slots: np.ndarray) -> None:
        """Note that the elements of the tensor `value` are in these slots."""
        if not value.numel():
            return
        if not self.is_traced(value):
            storage = value.untyped_storage()
            size = storage.nbytes() // value.element_size()
            if size == value.numel():
                shadow = np.empty(size, np.int64)
            else:  # the rest of its storage holds constants
                shadow = self.symbol(value.detach().as_strided((size,), (1,), 0)).slots
            self._shadows[storage.data_ptr()] = shadow
            self._keep_alive.append(value)
        self._shadow(value)[...] = slots

    def _shadow(self, value: Tensor) -> np.ndarray:
        shadow = self._shadows[storage_key(value)]
        start, *strides = (8 * x for x in (value.storage_offset(), *value.stride()))
        return np.ndarray(value.shape, np.int64, shadow, start * bool(value.numel()), strides)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = operation_name(func)
        traced = [value for value in tree_leaves((args, kwargs)) if self.is_traced(value)]
        is_view = func.is_view or torch.Tag.inplace_view in func.tags or name == "_unsafe_view"
        if traced and func is torch.ops.aten.view.dtype:
            raise NotImplementedError("a view of a tensor's bits")
        if is_view or not traced:
            return func(*args, **kwargs)
        given, self.build.source = named_arguments(func, args, kwargs), f"aten.{name}"

        if has_free_number(func, args):
            given["other"] = FreeNumber(args[1])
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
        """The symbols of the operation's first results, as many as can be written in primitives."""
        if dtype not in _DTYPES:
            self.build.source += f" in {dtype}"
            return [self._replayed(func, given, dtype)] if name == "_to_copy" else []
        if name in _COPIES:
            return [self.symbol_in(dtype, given[_COPIES[name]])]
        source = given.get("dtype") or getattr(given.get("self"), "dtype", dtype)

        def symbol(value: Any) -> Symbol:
            """An operand's symbol. `self` takes the dtype `source`, and makes integers of all."""
            if is_integer(source):
                return self.symbol_in(source if value is given.get("self") else torch.int64, value)
            return (
                self.symbol_in(source, value) if value is given.get("self") else self.symbol(value)
            )

        is_computed = any(map(self.is_traced, given.get("indices") or [given.get("index")]))
        if name in ("scatter", "scatter_add") or (name in _LOOK_UPS and is_computed):
            return look_up(name, given, symbol)
        if (given.get("accumulate") or name == "index_add") and not is_computed:
            return [self._held_in(dtype, add_at(given, symbol))]
        if name in _MOVES:
            return self._move(func, given)
        if name in _FILLING_MOVES:
            filler = self.symbol_in(dtype, given.get("value", 0))
            zeroed = given | {"value": 0} if "value" in given else given
            return self._move(func, zeroed, int(filler.slots))
        if name in ("max", "min") and "other" in given:
            name += "imum"
        if name in OPERATIONS and (result := self._elementwise(name, given, dtype)) is not None:
            return [result]
        if torch.Tag.pointwise in func.tags and not writes_in_place(func):
            return [self._replayed(func, given, dtype)]
        if name in LAYERS:
            named = {key: given[key] for key in _parameters(LAYERS[name])}
            results = LAYERS[name](**tree_map_only(Tensor, symbol, named))
        else:
            results = reduce(name, given, symbol)
        return [self._held_in(dtype, result) for result in results[:1]] + results[1:]

    def _elementwise(self, name: str, given: dict[str, Any], dtype: torch.dtype) -> Symbol | None:
        if given.get("reduction"):
            return None
        working = dtype
        if name in _COMPARISONS or (is_integer(dtype) and "other" in given):
            working = torch.result_type(given["self"], given["other"])

        def operand(value: Any) -> Any:
            if not isinstance(value, Tensor | int | float):
                return value
            # An in-place operation computes in the wider dtype.
            is_kept = isinstance(value, Tensor) and value.is_floating_point() and value.ndim
            if working == torch.bool or (is_kept and working.is_floating_point):
                return self.symbol(value)
            return self.symbol_in(working, value)

        operation, available = OPERATIONS[name], given | {"dtype": dtype}
        names = _parameters(operation)
        result = operation(**{key: operand(available[key]) for key in names if key in available})
        return None if result is None else self._held_in(dtype, result)

    def _held_in(self, dtype: torch.dtype, result: Symbol) -> Symbol:
        """`result`, rounded or wrapped as a tensor of `dtype` would hold it."""
        exact = torch.int64 if is_integer(dtype) else torch.float64
        return result if dtype == torch.bool else self._integers.cast(result, exact, dtype)

    def _replayed(self, func: Any, given: dict[str, Any], dtype: torch.dtype) -> Symbol:
        """The symbol of an elementwise operation without a primitive, which torch computes."""
        tensors = {key: value for key, value in given.items() if isinstance(value, Tensor)}
        replay = _replay(
            func, given | dict.fromkeys(tensors), {k: v.dtype for k, v in tensors.items()}
        )
        operands = (
            self._integers.bits(self.symbol(x)) if x.dtype == torch.int64 else self.symbol(x)
            for x in tensors.values()
        )
        result = self.build.apply(None, *operands, replay=replay)
        return self._integers.from_bits(result) if dtype == torch.int64 else result

    def _move(self, func: Any, given: dict[str, Any], filler: int = 0) -> list[Symbol]:
        """Trace an operation that only moves elements, by running it on their slot numbers.

        The numbers are counted from the slot `filler`, which so stands wherever it writes a 0.
        """
        others = {key: value for key, value in given.items() if key not in _MOVED_ARGUMENTS}
        if (
            given.get("accumulate")
            or "out" in given
            or any(map(self.is_traced, tree_leaves(others)))
        ):
            return []
        shadows = tree_map_only(
            Tensor,
            lambda value: torch.tensor(self.symbol(value).slots - filler, device="cpu"),
            {key: value for key, value in given.items() if key in _MOVED_ARGUMENTS},
        )
        arguments = given | tree_map_only(Tensor, Tensor.cpu, others) | shadows
        return [Symbol(self.build, func(**arguments).numpy() + filler)]

    def _with_mask(
        self, func: Any, name: str, given: dict[str, Any], traced: list[Tensor]
    ) -> Tensor:
        """Trace a boolean index: `a[mask]` selects everything, and `a[mask] = b` is a `where`."""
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
            mask = self.symbol_in(target.dtype, masks[0])  # its arithmetic is that of the result
            new = where(mask[(..., *[None] * after)], new, old)
        self.assign(result := func(*widened.values()), new.slots)
        return result


def _parameters(formula: Callable) -> tuple[str, ...]:
    return formula.__code__.co_varnames[: formula.__code__.co_argcount]


def _replay(func: Any, others: dict[str, Any], dtypes: dict[str, torch.dtype]) -> Callable:
    """`func` as a function of slots' values. An int64 is passed and returned as its bits."""

    def replay(*values: np.ndarray) -> np.ndarray:
        tensors = {}
        for (key, dtype), value in zip(dtypes.items(), values, strict=True):
            tensor = torch.tensor(value, device="cpu")
            tensors[key] = tensor.view(dtype) if dtype == torch.int64 else tensor.to(dtype)
        result = func(**others | tensors).cpu()
        is_bits = result.dtype == torch.int64
        return (result.view(torch.float64) if is_bits else result.double()).numpy()

    return replay
