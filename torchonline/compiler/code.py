"""The loops, branches and functions of a kernel, written as LLVM IR.

A kernel is an ordinary Python function. It is run once on the values of `lanes.py`, and the
instructions that it leaves in its `Code` are compiled.
"""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from typing import Any, TypeVar

import numpy as np

from .lanes import BOOL, F64, I64, Array, Index, Lanes, converted, type_of

ENTRY = "torchonline_kernel"  # the name of a kernel's function in the machine code
KERNELS_KEPT = 256  # in each cache of compiled kernels
LONGEST_UNROLLED = 1500  # instructions; so many take about half a second to compile
_LONGEST_PART = 1000  # lines of IR; see `Code.in_parts`

Item = TypeVar("Item")


class LoopVariable:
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
        types: the type of each `Lanes`, by its name.
    """

    def __init__(self, unrolls: bool, maths_prefix: str = "") -> None:
        self.unrolls, self.maths_prefix = unrolls, maths_prefix
        self.types: dict[str, str] = {}
        self._numbers = count()
        self._parts: dict[str, str] = {}  # the declaration of each function of `in_parts`
        self._globals: dict[str, str] = {}
        self._lines: list[str] = []
        self._private: list[str] = []

    def __str__(self) -> str:
        return "\n".join(self._globals.values())

    def modules(self) -> Iterator[str]:
        """The IR in modules that are each quick to compile. None calls a later one."""
        for name in (*self._parts, ENTRY):
            text = self._globals[name]
            used = dict.fromkeys(re.findall(r"@([\w.]+)", text))
            for shared in [x for x in used if x not in self._parts]:
                used |= dict.fromkeys(re.findall(r"@([\w.]+)", self._globals[shared]))
            others = (self._parts.get(x, self._globals[x]) for x in used if x != name)
            yield "\n".join([*others, text])

    def write(self, line: str) -> None:
        self._lines.append(line)

    def emit(self, instruction: str) -> str:
        """Write an instruction, and return the name of its result."""
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def private(self, length: int, kind: str = F64, width: int = 1) -> Array:
        """Memory on the stack. It ends up in registers where every index is a constant."""
        name = f"%v{next(self._numbers)}"
        self._private.append(f"{name} = alloca [{length * width} x {kind}], align 64")
        return Array(self, name, kind, width, width)

    def table(self, values: np.ndarray) -> Array:
        """An array of integers that are compiled into the code."""
        name = f"table{next(self._numbers)}"
        listed = ", ".join(f"i64 {value}" for value in values.ravel().tolist())
        # On a GPU, LLVM loads two entries at once, and may not raise the alignment that this needs.
        self._globals[name] = (
            f"@{name} = private constant [{values.size} x i64] [{listed}], align 16"
        )
        return Array(self, f"@{name}", I64)

    def loop(self, first: Index, stop: Index | None = None) -> Iterator[Any]:
        """A kernel's `range`. Python repeats the body if it `unrolls` and the ends are known."""
        first, stop = (0, first) if stop is None else (first, stop)
        if isinstance(first, int) and isinstance(stop, int) and (self.unrolls or stop - first < 2):
            return iter(range(first, stop))
        return self.rolled(first, stop)

    def in_parts(self, items: Iterable[Item]) -> Iterator[Item]:
        """A Python loop that may write long code. Its rounds pass values on only through memory.

        LLVM's time grows as the square of a function's length, and Ctrl-C has to wait for it. So
        past a certain length the rounds are written to functions of their own.
        """
        left, longest = list(items)[::-1], len(self._lines) + _LONGEST_PART
        while left and (self.unrolls or len(self._lines) < longest):
            yield left.pop()
        while left:
            first = next(self._numbers)
            with self._function(f"void @part{first}") as parameters:
                while left and len(self._lines) < _LONGEST_PART:
                    yield left.pop()
                used = dict.fromkeys(re.findall(r"%v\d+", "\n".join(self._lines)))
                outer = (name for name in used if int(name[2:]) < first)
                parameters += (f"{self.types.get(name, 'ptr')} {name}" for name in outer)
            call = f"void @part{first}({', '.join(parameters)})"
            self._parts[f"part{first}"] = f"declare {call}"
            self.write(f"call {call}")

    @contextmanager
    def unrolling(self, unrolls: bool) -> Iterator[None]:
        """Set `unrolls` for a part of the kernel. That part must not use `Registers`."""
        self.unrolls, before = unrolls, self.unrolls
        yield
        self.unrolls = before

    def rolled(self, first: Index, stop: Index, step: int = 1) -> Iterator[Lanes]:
        """A loop in the machine code, whose body Python runs once."""
        counter = LoopVariable(converted(self, first, I64, 1))
        with self.repeat_while(lambda: counter.value < stop):
            yield (index := counter.value)
            counter.value = index + step

    @contextmanager
    def repeat_while(self, condition: Callable[[], Lanes]) -> Iterator[None]:
        """A kernel's `while`."""
        label = f"loop{next(self._numbers)}"
        self.write(f"br label %{label}\n{label}:")
        with self.when(condition(), then=label):
            yield

    @contextmanager
    def when(self, condition: Lanes, then: str | None = None) -> Iterator[None]:
        """A kernel's `if`, on one number or truth value. `then` is a label to jump to after it."""
        truth = condition if condition.kind == BOOL else condition != 0
        body, end = (f"{part}{next(self._numbers)}" for part in ("body", "end"))
        self.write(f"br {truth}, label %{body}, label %{end}\n{body}:")
        yield
        self.write(f"br label %{then or end}\n{end}:")

    def once_if(self, condition: Lanes | bool) -> Iterator[None]:
        """`when` as a loop of one round or none, so that the condition may be a Python bool too."""
        if isinstance(condition, Lanes):
            with self.when(condition):
                yield None
        elif condition:
            yield None

    def call(self, name: str, arguments: Sequence[Lanes], kind: str, width: int = 1) -> Lanes:
        """Call a function that is defined elsewhere."""
        result, types = type_of(kind, width), ", ".join(value.type for value in arguments)
        self._globals[name] = f"declare {result} @{name}({types})"
        listed = ", ".join(map(str, arguments))
        return Lanes(self, self.emit(f"call {result} @{name}({listed})"), kind, width)

    def call_kernel(self, kernel: Array, *arguments: Array | Index) -> None:
        """Call another compiled kernel, by its address."""
        listed = (f"i64 {value}" if isinstance(value, int) else str(value) for value in arguments)
        self.write(f"call void {kernel.address}({', '.join(listed)})")

    def share(self, function: Callable[..., None], *arguments: Array | Lanes) -> None:
        """Call `function`, which is compiled once for all callers with these kinds of argument."""
        name = "_".join([function.__name__, *(type(x).__name__ + x.kind for x in arguments)])
        if name not in self._globals:
            self._define(f"internal void @{name}", function, arguments)
        self.write(f"call void @{name}({', '.join(map(str, arguments))})")

    def define_entry(self, kernel: Callable[..., None], convention: str = "") -> None:
        """Write `kernel(code, ...)` as the function that is called from outside.

        It takes an address for each `Array` parameter, and an int64 for each `Lanes`.
        """
        _, *parameters = inspect.signature(kernel).parameters.values()
        templates = [
            Array(self, "") if p.annotation is Array else Lanes(self, "", I64) for p in parameters
        ]
        self._define(f"{convention} void @{ENTRY}", lambda *given: kernel(self, *given), templates)

    def _define(
        self, head: str, body: Callable[..., None], templates: Sequence[Array | Lanes]
    ) -> None:
        with self._function(head) as parameters:
            names = [f"%v{next(self._numbers)}" for _ in templates]
            given = [
                replace(x, address=name) if isinstance(x, Array) else Lanes(self, name, x.kind)
                for name, x in zip(names, templates, strict=True)
            ]
            parameters += map(str, given)
            body(*given)

    @contextmanager
    def _function(self, head: str) -> Iterator[list[str]]:
        """Write to a new function. The caller adds its parameters to the list that it is given."""
        outer, self._lines, self._private = (self._lines, self._private), [], []
        parameters: list[str] = []
        yield parameters
        # Without the attribute, LLVM would split vectors for AVX-512 in halves.
        signature = f'{head}({", ".join(parameters)}) nounwind "min-legal-vector-width"="512"'
        lines = [*self._private, *self._lines, "ret void"]
        self._globals[head.partition("@")[2]] = "\n".join([f"define {signature} {{", *lines, "}"])
        self._lines, self._private = outer

    def accumulate(
        self, totals: list[Lanes], rounds: Index, step: Callable[..., list[Lanes]]
    ) -> list[Lanes]:
        """The totals after `totals = step(index, *totals)` for each index of `loop(rounds)`."""
        if self.unrolls and isinstance(rounds, int):
            for index in range(rounds):
                totals = step(index, *totals)
            return totals
        variables = [LoopVariable(total) for total in totals]
        for index in self.loop(rounds):
            new = step(index, *(variable.value for variable in variables))
            for variable, total in zip(variables, new, strict=True):
                variable.value = total
        return [variable.value for variable in variables]
