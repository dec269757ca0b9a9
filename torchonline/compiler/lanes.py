"""The values and arrays that a kernel computes with. Each operation on them writes LLVM IR.

A value has a *lane* for each of several replicas, so kernels read like scalar code and become
vector instructions at any width.

No fast-math flag is set and each fused multiply-add is explicit. So NaN stays NaN, and a replica's
bits do not depend on the width.
"""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from .code import Code

F64, F32, I64, I32, BOOL = "double", "float", "i64", "i32", "i1"
SUFFIXES = {F64: "f64", F32: "f32", I64: "i64", I32: "i32"}


def type_of(kind: str, width: int) -> str:
    return kind if width == 1 else f"<{width} x {kind}>"


def _operator(on_floats: str, on_integers: str, reflected: bool = False) -> Callable[..., "Lanes"]:
    def apply(self: "Lanes", other: Any) -> "Lanes":
        a, b = matched(other, self) if reflected else matched(self, other)
        return a.like(f"{on_floats if a.is_float else on_integers} {a}, {b.name}")

    return apply


def _comparison(on_floats: str, on_integers: str) -> Any:
    def apply(self: "Lanes", other: Any) -> "Lanes":
        a, b = matched(self, other)
        test = f"fcmp {on_floats}" if a.is_float else f"icmp {on_integers}"
        return a.like(f"{test} {a}, {b.name}", BOOL)

    return apply


class Lanes:
    """A kernel's value: `width` numbers of one `kind`, such as F64.

    Computing with it writes an instruction. Truth values count as 0 and 1 in arithmetic.
    """

    __array_ufunc__ = None  # so that NumPy's scalars leave arithmetic to this class

    def __init__(self, code: "Code", name: str, kind: str, width: int = 1) -> None:
        self.code, self.name, self.kind, self.width = code, name, kind, width
        self.type, self.is_float = type_of(kind, width), kind in (F64, F32)
        code.types[name] = self.type

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("A kernel's values are not known yet; use where or Code.when.")

    def like(self, instruction: str, kind: str | None = None) -> "Lanes":
        """The result of an instruction, with this width and, unless given, this kind."""
        return Lanes(self.code, self.code.emit(instruction), kind or self.kind, self.width)

    def to(self, kind: str) -> "Lanes":
        """The same number in another kind. Integers are signed, and may lose their high bits."""
        if kind == self.kind:
            return self
        if self.kind == BOOL:
            return where(self, constant(self.code, 1, kind), 0)
        if self.is_float:
            how = {F64: "fpext", F32: "fptrunc"}.get(kind, "fptosi")
        else:
            how = {I64: "sext", I32: "trunc"}.get(kind, "sitofp")
        return self.like(f"{how} {self} to {type_of(kind, self.width)}", kind)

    def bits_as(self, kind: str) -> "Lanes":
        """The same bits, read as another kind. A lane of 64 bits makes two of 32."""
        width = self.width * int(SUFFIXES[self.kind][1:]) // int(SUFFIXES[kind][1:])
        name = self.code.emit(f"bitcast {self} to {type_of(kind, width)}")
        return Lanes(self.code, name, kind, width)

    def lane(self, index: int) -> "Lanes":
        if self.width == 1:
            return self
        return Lanes(self.code, self.code.emit(f"extractelement {self}, i32 {index}"), self.kind)

    def part(self, index: int, width: int) -> "Lanes":
        """Part `index` of `width` lanes. A value that is no wider stands for every part."""
        if width == 1 or self.width <= width:
            return self.lane(index) if width == 1 else self
        return self.shuffled(range(index * width, (index + 1) * width))

    def shuffled(self, lanes: Sequence[int], other: "Lanes | None" = None) -> "Lanes":
        """A value made of these lanes. Those of `other` are numbered after this value's own."""
        mask = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        name = self.code.emit(f"shufflevector {self}, {self if other is None else other}, {mask}")
        return Lanes(self.code, name, self.kind, len(lanes))

    def sum(self) -> "Lanes":
        """The sum over the lanes, taken pairwise and in a fixed order."""
        total = self
        while half := total.width // 2:
            total = total.part(0, half) + total.part(1, half)
        return total

    def any(self) -> "Lanes":
        """Whether any lane of a truth value is true."""
        packed = self.code.emit(f"bitcast {self} to i{self.width}")
        return Lanes(self.code, self.code.emit(f"icmp ne i{self.width} {packed}, 0"), BOOL)

    def __neg__(self) -> "Lanes":
        (x,) = matched(self)
        return x.like(f"fneg {x}") if x.is_float else 0 - x

    def __floordiv__(self, other: Any) -> "Lanes":
        """Integers must not be negative, here and in `%`."""
        a, b = matched(self, other)
        return intrinsic("floor", a / b) if a.is_float else a.like(f"udiv {a}, {b.name}")

    def __rshift__(self, other: Any) -> "Lanes":
        """An int32 keeps its sign. An int64 counts as unsigned, so zeros are shifted in."""
        a, b = matched(self, other)
        return a.like(f"{'ashr' if a.kind == I32 else 'lshr'} {a}, {b.name}")

    __add__, __radd__ = _operator("fadd", "add"), _operator("fadd", "add", True)
    __sub__, __rsub__ = _operator("fsub", "sub"), _operator("fsub", "sub", True)
    __mul__, __rmul__ = _operator("fmul", "mul"), _operator("fmul", "mul", True)
    __truediv__, __rtruediv__ = _operator("fdiv", ""), _operator("fdiv", "", True)
    __mod__, __lshift__ = _operator("", "urem"), _operator("", "shl")
    __and__, __or__, __xor__ = _operator("", "and"), _operator("", "or"), _operator("", "xor")
    __lt__, __le__ = _comparison("olt", "slt"), _comparison("ole", "sle")
    __gt__, __ge__ = _comparison("ogt", "sgt"), _comparison("oge", "sge")
    __eq__, __ne__ = _comparison("oeq", "eq"), _comparison("une", "ne")


def constant(code: "Code", value: Any, kind: str, width: int = 1) -> Lanes:
    if kind in (F64, F32):
        number = float(np.float32(value) if kind == F32 else value)
        text = f"0x{struct.pack('>d', number).hex()}"
    else:
        half = 2 ** (int(kind[1:]) - 1)
        text = str((int(value) + half) % (2 * half) - half)
    return Lanes(code, text if width == 1 else f"splat ({kind} {text})", kind, width)


def converted(code: "Code", value: Any, kind: str, width: int) -> Lanes:
    """A Python number or a value, as `width` lanes of `kind`. Fewer lanes are repeated."""
    if not isinstance(value, Lanes):
        return constant(code, value, kind, width)
    value = value.to(kind)
    if value.width == width:
        return value
    if value.width > 1:
        return value.shuffled([lane % value.width for lane in range(width)])
    vector = type_of(kind, width)
    first = code.emit(f"insertelement {vector} poison, {value}, i32 0")
    spread = f"shufflevector {vector} {first}, {vector} poison, <{width} x i32> zeroinitializer"
    return Lanes(code, code.emit(spread), kind, width)


def matched(*values: Any) -> list[Lanes]:
    """The values, converted to their greatest width and to the first kind of F64, F32, I64, I32."""
    known = [value for value in values if isinstance(value, Lanes)]
    kinds = {value.kind for value in known}
    kind = next((kind for kind in (F64, F32, I64, I32) if kind in kinds), F64)
    width = max(value.width for value in known)
    return [converted(known[0].code, value, kind, width) for value in values]


def where(condition: Lanes, yes: Any, no: Any) -> Lanes:
    """`yes` in the lanes where `condition` holds, and `no` in the others."""
    code = condition.code
    truth = condition if condition.kind == BOOL else condition != 0
    if not isinstance(yes, Lanes) and not isinstance(no, Lanes):
        yes = constant(code, yes, F64)
    a, b = matched(yes, no)
    width = max(a.width, truth.width)
    a, b = (converted(code, x, x.kind, width) for x in (a, b))
    truth = truth if truth.width == 1 else converted(code, truth, BOOL, width)
    return a.like(f"select {truth}, {a}, {b}")


def intrinsic(name: str, *values: Any) -> Lanes:
    """One of LLVM's own elementwise functions."""
    first, *_ = operands = matched(*values)
    suffix = ("" if first.width == 1 else f"v{first.width}") + SUFFIXES[first.kind]
    return first.code.call(f"llvm.{name}.{suffix}", operands, first.kind, first.width)


def library(name: str, *values: Any) -> Lanes:
    """A function of C's maths library, for one lane after another."""
    first, *_ = operands = matched(*values)
    code = first.code
    results = [
        code.call(code.maths_prefix + name, [x.lane(lane) for x in operands], F64)
        for lane in range(first.width)
    ]
    return side_by_side(results)


def side_by_side(values: list[Lanes], width: int = 1) -> Lanes:
    """One wide value whose parts are `values`, each of this width."""
    code, kind = values[0].code, matched(*values)[0].kind
    parts, total = [converted(code, value, kind, width) for value in values], len(values) * width
    if len(parts) == 1:
        return parts[0]
    whole = Lanes(code, "poison", kind, total)
    for index, part in enumerate(parts):
        if width == 1:
            whole = whole.like(f"insertelement {whole}, {part}, i32 {index}")
        else:
            lanes = [k + total * (k // width == index) for k in range(total)]
            whole = whole.shuffled(lanes, converted(code, part, kind, total))
    return whole


def fma(a: Any, b: Any, c: Any) -> Lanes:
    """a · b + c, in one instruction where the processor has it."""
    return intrinsic("fmuladd", a, b, c)


def sqrt(x: Lanes) -> Lanes:
    return intrinsic("sqrt", x)


Index = int | Lanes


def smaller(a: Lanes, b: Index) -> Lanes:
    return where(a < b, a, b)


@dataclass(frozen=True)
class Array:
    """Memory in a kernel. `array[i]` is the `width` numbers that start `i * stride` numbers in."""

    code: "Code"
    address: str
    kind: str = F64
    width: int = 1
    stride: Index = 1

    def __str__(self) -> str:
        return f"ptr {self.address}"

    @staticmethod
    def at(place: Lanes, kind: str) -> "Array":
        """The array that starts at the address `place`."""
        return Array(place.code, place.name, kind)

    @property
    def place(self) -> Lanes:
        """The address as a value, which a `LoopVariable` can hold."""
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
        """A value whose lanes each come from their own index, in an array of single float64."""
        code, width = self.code, indices.width
        arguments = [
            Lanes(code, self._address(indices), "ptr", width),
            constant(code, 8, I32),
            constant(code, 1, BOOL, width),
            Lanes(code, "poison", F64, width),
        ]
        return code.call(f"llvm.masked.gather.v{width}f64.v{width}p0", arguments, F64, width)
