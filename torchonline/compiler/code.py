"""What a kernel is written with besides arithmetic: memory, loops, branches and calls."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import numpy as np

from .lanes import BOOL, F32, F64, I32, I64, Lanes, constant, converted, type_of, where

ENTRY = "torchonline_kernel"
Index = int | Lanes


@dataclass(frozen=True)
class Array:
    """Memory. `array[i]` is the `width` numbers that start `i * stride` numbers in."""

    code: "Code"
    address: str
    kind: str = F64
    width: int = 1
    stride: Index = 1

    def __str__(self) -> str:
        return f"ptr {self.address}"

    @staticmethod
    def at(place: Lanes, kind: str) -> "Array":
        return Array(place.code, place.name, kind)

    @property
    def place(self) -> Lanes:
        """The address as a value, which a `Variable` can hold."""
        return Lanes(self.code, self.address, "ptr")

    def of(self, kind: str, width: int = 1, stride: Index | None = None) -> "Array":
        """The same address, read in another way. By default the elements follow one another."""
        return replace(self, kind=kind, width=width, stride=width if stride is None else stride)

    def __add__(self, index: Index) -> "Array":
        """The array that starts at element `index`."""
        offset = index if isinstance(self.stride, int) and self.stride == 1 else index * self.stride
        return replace(self, address=self._address(offset))

    def _address(self, offset: Index) -> str:
        place = offset if isinstance(offset, Lanes) else f"i64 {offset}"
        return self.code.emit(f"getelementptr {self.kind}, {self}, {place}")

    def __getitem__(self, index: Index) -> Lanes:
        if isinstance(index, Lanes) and index.width > 1:
            return self._gather(index)
        load = f"load {type_of(self.kind, self.width)}, {self + index}, align {self._alignment}"
        return Lanes(self.code, self.code.emit(load), self.kind, self.width)

    def __setitem__(self, index: Index, value: Any) -> None:
        stored = converted(self.code, value, self.kind, self.width)
        self.code.write(f"store {stored}, {self + index}, align {self._alignment}")

    @property
    def _alignment(self) -> int:
        return 4 if self.kind in (F32, I32) else 8

    def _gather(self, indices: Lanes) -> Lanes:
        """Each lane from its own place, in an array of single float64."""
        code, width = self.code, indices.width
        arguments = [
            Lanes(code, self._address(indices), "ptr", width),
            constant(code, 8, I32),
            constant(code, 1, BOOL, width),
            Lanes(code, "poison", F64, width),
        ]
        return code.call(f"llvm.masked.gather.v{width}f64.v{width}p0", arguments, F64, width)


class Variable:
    """A value that changes from one round of a loop to the next."""

    def __init__(self, first: Lanes) -> None:
        self._place = first.code.private(1, first.kind, first.width)
        self.value = first

    @property
    def value(self) -> Lanes:
        return self._place[0]

    @value.setter
    def value(self, value: Any) -> None:
        self._place[0] = value


class Code:
    """The LLVM IR of one kernel.

    Attributes:
        unrolls: whether `loop` repeats its body in Python. That is faster to run, since indices
            are constants, but the time to compile grows with the sizes.
        maths_prefix: what the maths library puts before the names of its functions.
    """

    def __init__(self, unrolls: bool, maths_prefix: str = "") -> None:
        self.unrolls, self.maths_prefix = unrolls, maths_prefix
        self._numbers = count()
        self._globals: dict[str, str] = {}
        self._lines: list[str] = []
        self._private: list[str] = []

    def __str__(self) -> str:
        return "\n".join(self._globals.values())

    def write(self, line: str) -> None:
        self._lines.append(line)

    def emit(self, instruction: str) -> str:
        """Returns the name of the instruction's result."""
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def private(self, length: int, kind: str = F64, width: int = 1) -> Array:
        """Memory on the stack. It ends up in registers where every index is a constant."""
        name = f"%v{next(self._numbers)}"
        self._private.append(f"{name} = alloca [{length * width} x {kind}], align 64")
        return Array(self, name, kind, width, width)

    def table(self, values: np.ndarray) -> Array:
        """Integers that are part of the code."""
        name = f"@table{next(self._numbers)}"
        listed = ", ".join(f"i64 {value}" for value in values.ravel().tolist())
        self._globals[name] = f"{name} = private constant [{values.size} x i64] [{listed}]"
        return Array(self, name, I64)

    def loop(self, first: Index, stop: Index | None = None) -> Iterator[Any]:
        """Like `range`. It unrolls where the code does and the ends are constants."""
        first, stop = (0, first) if stop is None else (first, stop)
        if isinstance(first, int) and isinstance(stop, int) and (self.unrolls or stop - first < 2):
            return iter(range(first, stop))
        return self.rolled(first, stop)

    @contextmanager
    def unrolling(self, unrolls: bool) -> Iterator[None]:
        """For a part that uses no `Registers`."""
        self.unrolls, before = unrolls, self.unrolls
        yield
        self.unrolls = before

    def rolled(self, first: Index, stop: Index, step: int = 1) -> Iterator[Lanes]:
        """A loop in the machine code, whose body Python runs once."""
        counter = Variable(converted(self, first, I64, 1))
        with self.repeat_while(lambda: counter.value < stop):
            yield (index := counter.value)
            counter.value = index + step

    @contextmanager
    def repeat_while(self, condition: Callable[[], Lanes]) -> Iterator[None]:
        label = f"loop{next(self._numbers)}"
        self.write(f"br label %{label}\n{label}:")
        with self.when(condition(), then=label):
            yield

    @contextmanager
    def when(self, condition: Lanes, then: str | None = None) -> Iterator[None]:
        """Like `if`, for a single number or truth value. `then` is a label to go on at."""
        truth = condition if condition.kind == BOOL else condition != 0
        body, end = (f"{part}{next(self._numbers)}" for part in ("body", "end"))
        self.write(f"br {truth}, label %{body}, label %{end}\n{body}:")
        yield
        self.write(f"br label %{then or end}\n{end}:")

    def once_if(self, condition: Lanes | bool) -> Iterator[None]:
        """`when`, for a condition that may be known already."""
        if isinstance(condition, Lanes):
            with self.when(condition):
                yield None
        elif condition:
            yield None

    def call(self, name: str, arguments: Sequence[Lanes], kind: str, width: int = 1) -> Lanes:
        """A function that is defined elsewhere."""
        result, types = type_of(kind, width), ", ".join(value.type for value in arguments)
        self._globals[name] = f"declare {result} @{name}({types})"
        listed = ", ".join(map(str, arguments))
        return Lanes(self, self.emit(f"call {result} @{name}({listed})"), kind, width)

    def call_kernel(self, kernel: Array, *arguments: Array | Index) -> None:
        """Another compiled kernel, by its address."""
        listed = (f"i64 {value}" if isinstance(value, int) else str(value) for value in arguments)
        self.write(f"call void {kernel.address}({', '.join(listed)})")

    def share(self, function: Callable[..., None], *arguments: Array | Lanes) -> None:
        """`function(*arguments)`, compiled once for all its callers with these kinds."""
        name = "_".join([function.__name__, *(type(x).__name__ + x.kind for x in arguments)])
        if name not in self._globals:
            self._define(f"internal void @{name}", function, arguments)
        self.write(f"call void @{name}({', '.join(map(str, arguments))})")

    def define_entry(self, kernel: Callable[..., None], convention: str = "") -> None:
        """`kernel(code, ...)` takes an address for each `Array`, and an int64 for each `Lanes`."""
        _, *parameters = inspect.signature(kernel).parameters.values()
        models = [
            Array(self, "") if p.annotation is Array else Lanes(self, "", I64) for p in parameters
        ]
        self._define(f"{convention} void @{ENTRY}", lambda *given: kernel(self, *given), models)

    def _define(
        self, head: str, body: Callable[..., None], models: Sequence[Array | Lanes]
    ) -> None:
        outer, self._lines, self._private = (self._lines, self._private), [], []
        parameters = [
            replace(model, address=f"%a{place}")
            if isinstance(model, Array)
            else Lanes(self, f"%a{place}", model.kind)
            for place, model in enumerate(models)
        ]
        body(*parameters)
        # Without the attribute, LLVM would split vectors for AVX-512 in halves.
        signature = (
            f'{head}({", ".join(map(str, parameters))}) nounwind "min-legal-vector-width"="512"'
        )
        lines = [*self._private, *self._lines, "ret void"]
        self._globals[head.partition("@")[2]] = "\n".join([f"define {signature} {{", *lines, "}"])
        self._lines, self._private = outer

    def accumulate(
        self, totals: list[Lanes], rounds: Index, step: Callable[..., list[Lanes]]
    ) -> list[Lanes]:
        """`totals = step(index, *totals)`, for each index of a `loop`."""
        if self.unrolls and isinstance(rounds, int):
            for index in range(rounds):
                totals = step(index, *totals)
            return totals
        variables = [Variable(total) for total in totals]
        for index in self.loop(rounds):
            new = step(index, *(variable.value for variable in variables))
            for variable, total in zip(variables, new, strict=True):
                variable.value = total
        return [variable.value for variable in variables]


def smaller(a: Lanes, b: Index) -> Lanes:
    return where(a < b, a, b)
