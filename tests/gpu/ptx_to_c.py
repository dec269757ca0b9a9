"""Translates PTX to C, one instruction after another, by NVIDIA's "Parallel Thread Execution ISA".

It knows the instructions that torchonline's kernels and libdevice use, and raises for any other.
A register is a union with a member for each PTX type, so `add.s32` reads and writes `.s32`.
"""

import re

C_TYPES = {"f64": "double", "f32": "float", "pred": "_Bool"} | {
    f"{kind}{bits}": f"{'' if kind == 's' else 'u'}int{bits}_t"
    for kind in "bus"
    for bits in (64, 32, 16, 8)
}
PRELUDE = f"""
#include <math.h>
#include <stdint.h>
typedef union {{ {" ".join(f"{c_type} {name};" for name, c_type in C_TYPES.items())} }} Register;
typedef unsigned __int128 Wide;
void allow(void *, uint64_t);
void *inside(uint64_t, int, void *, uint64_t, const char *);
void *in_global(uint64_t, int, int, const char *);
static double high_half(double x) {{ Register r = {{.f64 = x}}; r.b32 = 0; return r.f64; }}
static int64_t saturated(double x, int bits) {{
    int64_t most = INT64_MAX >> (64 - bits);
    return x != x ? 0 : x >= most ? most : x <= -most - 1 ? -most - 1 : (int64_t)x;
}}
"""
# The approximate instructions are computed exactly, which is within the errors that they may have.
ON_FLOATS = {
    "add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "div": "{0} / {1}", "neg": "-{0}",
    "fma": "fma{f}({0}, {1}, {2})", "abs": "fabs{f}({0})", "copysign": "copysign{f}({1}, {0})",
    "min": "fmin{f}({0}, {1})", "max": "fmax{f}({0}, {1})", "sqrt": "sqrt{f}({0})",
    "rcp": "1 / {0}", "rsqrt": "1 / sqrt{f}({0})", "ex2": "exp2f({0})", "lg2": "log2f({0})",
}  # fmt: skip
ON_INTEGERS = {
    "add": "{0} + {1}", "sub": "{0} - {1}", "div": "{0} / {1}", "rem": "{0} % {1}", "neg": "-{0}",
    "and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}", "not": "~{0}",
    "abs": "{0} < 0 ? -{0} : {0}", "min": "{0} < {1} ? {0} : {1}", "max": "{0} > {1} ? {0} : {1}",
}  # fmt: skip
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
ROUNDINGS = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
MODIFIERS = {*C_TYPES, *ROUNDINGS, "rn", "approx", "ftz", "lo", "hi", "wide", "cc", "uni"}
MODIFIERS |= {"global", "local", "param", "nc", "to", "v2", "l", "r", "wrap"}

FUNCTION = re.compile(
    r"^\.(visible \.entry|func +(?:\(.*?\))?) *(\w+)\(\n([^)]*)\)\n\{\n(.*?)^\}", re.M | re.S
)
DATA = re.compile(r"^\.global \.align (\d+) \.(\w+) ([\w$]+)\[(\d+)\] = (\{.*?\});", re.M)


def translate(ptx):
    """C with `kernel(parameters, block, threads, thread)`, and `allow_data()` for its tables."""
    # Forward declarations end in ";", and would confuse the search for the functions.
    ptx = re.sub(r"^\.func[^;{]*;", "", re.sub(r"//.*", "", ptx), flags=re.M)
    lines, tables = [PRELUDE], DATA.findall(ptx)
    for align, kind, name, count, values in tables:
        # A table gets the alignment that it asks for, and no more.
        members = f"char before[{align}]; {C_TYPES[kind]} values[{count}];"
        lines.append(
            f"static _Alignas(64) struct {{ {members} }} {name}_ = {{.values = {values}}};"
        )
        lines.append(f"#define {name} {name}_.values")
    allowed = "".join(f"allow({name}, sizeof {name});" for _, _, name, _, _ in tables)
    lines.append(f"void allow_data(void) {{ {allowed} }}")
    bodies = []
    for kind, name, parameters, body in FUNCTION.findall(ptx):
        names = re.findall(r"\w+_param_\d+", parameters)
        if "entry" in kind:
            head = "void kernel(void **given, uint32_t ctaid, uint32_t ntid, uint32_t tid)"
            start = "".join(f"void *{own} = given[{index}];" for index, own in enumerate(names))
        else:
            listed = ", ".join(f"void *{own}" for own in ["func_retval0", *names])
            head, start = f"static void {name}({listed})", ""
        function = Function([*names, "func_retval0", *(table[2] for table in tables)])
        lines.append(f"{head};")
        bodies += [f"{head} {{ {start} int carry;", *function.lines(body), "}"]
    return "\n".join(lines + bodies)


class Function:
    """Translates a function's body. `arrays` are the names that stand for an address."""

    def __init__(self, arrays):
        self.arrays, self.local = set(arrays), None

    def lines(self, body):
        # A vector {a, b} becomes a|b, so that the braces that are left open and close scopes.
        body = re.sub(r"\{([%\w\s]+,[%\w\s,]+)\}", lambda x: x[1].replace(",", "|"), body)
        for text in re.findall(r"[{}]|\$\w+:|[^;{}\s][^;{}]*;", body):
            if text[-1] == ";":
                yield self.statement(" ".join(text[:-1].split()))
            else:
                yield text + ";" * (text[-1] == ":")

    def value(self, operand, kind):
        """An operand as a C expression of this PTX type. That of a register can be assigned to."""
        if operand in ("%ctaid.x", "%ntid.x", "%tid.x"):
            return operand[1:-2]
        if operand in self.arrays:
            return f"(uint64_t){operand}"
        if re.fullmatch(r"0[dDfF][0-9A-Fa-f]{8,16}", operand):
            return f"((Register){{.b64 = 0x{operand[2:]}}}).{kind}"
        if re.fullmatch(r"-?(\d+|0x[0-9A-Fa-f]+)U?", operand):
            return f"(({C_TYPES[kind]}){int(operand.rstrip('U'), 0) % 2**64}ULL)"
        return f"{register(operand)}.{kind}"

    def statement(self, text):
        word, _, rest = text.partition(" ")
        if word == ".pragma":
            return ""
        if word == ".reg":
            names = rest.partition(" ")[2].split(",")
            if numbered := re.fullmatch(r"(%\w+)<(\d+)>", names[0]):
                names = [f"{numbered[1]}{index}" for index in range(int(numbered[2]))]
            return f"Register {', '.join(register(name.strip()) for name in names)};"
        if word in (".local", ".param"):
            name, size = re.search(r"(\w+)(?:\[(\d+)\])?$", rest).groups()
            self.arrays.add(name)
            self.local = name if word == ".local" else self.local
            return f"_Alignas(64) char {name}[{size or 8}];"
        if word[0] == "@":
            condition = "!" * ("!" in word) + self.value(word.lstrip("@!"), "pred")
            return f"if ({condition}) {{ {self.statement(rest)} }}"
        name, *modifiers = word.split(".")
        try:
            if not MODIFIERS.issuperset(modifiers[name == "setp" :]):
                raise KeyError(modifiers)
            return self.instruction(name, modifiers, rest, text)
        except KeyError:
            raise NotImplementedError(f"ptx_to_c.py does not know {text!r}") from None

    def instruction(self, name, modifiers, rest, text):
        if name in ("ret", "bra"):
            return f"goto {rest};" if rest else "return;"
        if name == "call":
            result, callee, given = re.fullmatch(r"\((\w+)\), (\w+), \((.*)\)", rest).groups()
            return f"{callee}({result}, {given});"
        target, *sources = operands = [x.replace(" ", "") for x in rest.split(",")]
        kind = modifiers[-1]
        if name in ("ld", "st"):
            place, registers = operands[::-1] if name == "ld" else operands
            return self.access(name == "st", modifiers, place, registers.split("|"), text)
        if name == "mov" and "|" in rest:
            return self.repacked(int(kind[1:]), target.split("|"), sources[0].split("|"))
        if name in ("addc", "subc", "madc") or "cc" in modifiers:
            return self.with_carry(name, modifiers, target, sources)
        if name == "cvt":
            return assignment(
                target, modifiers[-2], converted(modifiers, self.value(*sources, kind))
            )
        if name == "setp":
            return assignment(target, "pred", compared(modifiers[0], *self.values(sources, kind)))
        if name in ("mov", "cvta"):  # all state spaces share the host's addresses
            return assignment(target, kind, self.value(*sources, kind))
        if name == "selp":
            yes, no = self.values(sources[:2], kind)
            return assignment(target, kind, f"{self.value(sources[2], 'pred')} ? {yes} : {no}")
        if kind[0] == "f":
            return assignment(target, kind, on_floats(name, modifiers, self.values(sources, kind)))
        return assignment(target, *self.on_integers(name, modifiers, sources))

    def values(self, operands, kind):
        return [self.value(operand, kind) for operand in operands]

    def access(self, writes, modifiers, place, registers, text):
        kind, (base, offset) = modifiers[-1], re.fullmatch(r"\[(.+?)(\+-?\d+)?\]", place).groups("")
        address, size = self.value(base, "b64") + offset, int(kind[1:]) // 8 * len(registers)
        checked = {
            "param": address,
            "local": f'inside({address}, {size}, {self.local}, sizeof {self.local}, "{text}")',
            "global": f'in_global({address}, {size}, {int(writes)}, "{text}")',
        }[modifiers[0]]
        moves = (
            f"p[{i}] = {self.value(x, kind)};" if writes else assignment(x, kind, f"p[{i}]")
            for i, x in enumerate(registers)
        )
        return f"{{ {C_TYPES[kind]} *p = (void *)({checked}); {' '.join(moves)} }}"

    def repacked(self, bits, targets, sources):
        """A `mov` that joins registers or splits one. The low part comes first."""
        width = bits // len(sources)
        parts = enumerate(self.values(sources, f"b{width}"))
        whole = " | ".join(f"(uint64_t){part} << {width * i}" for i, part in parts)
        width = bits // len(targets)
        moves = (
            assignment(x, f"b{width}", f"whole >> {width * i}")
            for i, x in enumerate(targets)
            if x != "_"
        )
        return f"{{ uint64_t whole = {whole}; {' '.join(moves)} }}"

    def with_carry(self, name, modifiers, target, sources):
        bits, sign = modifiers[-1][1:], "-" if name.startswith("sub") else "+"
        *first, last = self.values(sources, f"u{bits}")
        if name.startswith("mad"):
            first = [product(modifiers, *self.values(sources[:2], modifiers[-1]))]
        total = f"(Wide)(uint{bits}_t)({first[0]}) {sign} {last}"
        total += f" {sign} carry" * name.endswith("c")
        keep = f"carry = total >> {bits} & 1;" * ("cc" in modifiers)
        return f"{{ Wide total = {total}; {assignment(target, modifiers[-1], 'total')} {keep} }}"

    def on_integers(self, name, modifiers, sources):
        """The result's type and its expression."""
        kind = modifiers[-1]
        x = self.values(sources, kind)
        if kind == "pred":
            return kind, f"!{x[0]}" if name == "not" else ON_INTEGERS[name].format(*x)
        bits, count = int(kind[1:]), self.value(sources[-1], "u32")
        if name in ("mul", "mad"):
            kind = f"{kind[0]}{2 * bits}" if "wide" in modifiers else kind
            return kind, " + ".join([product(modifiers, *x[:2]), *self.values(sources[2:], kind)])
        if name in ("shl", "shr"):  # unlike C's, they take any count
            wide = f"({'__int128' if kind[0] == 's' else 'Wide'}){x[0]}"
            return kind, f"{wide} {'<<' if name == 'shl' else '>>'} ({count} < 64 ? {count} : 64)"
        if name == "shf" and "wrap" in modifiers:
            joined = f"((uint64_t){x[1]} << 32 | {x[0]})"
            shift = f"<< {count} % 32 >> 32" if "l" in modifiers else f">> {count} % 32"
            return kind, f"{joined} {shift}"
        if name == "bfe":
            top = f"(uint64_t){x[0]} << (64 - {self.value(sources[1], 'u32')} - {count})"
            return kind, f"({C_TYPES[kind[0] + '64']})({top}) >> (64 - {count})"
        if name == "clz":
            return "u32", f"{x[0]} ? __builtin_clzll({x[0]}) - {64 - bits} : {bits}"
        return kind, ON_INTEGERS[name].format(*x)


def register(name):
    return name.replace("%", "r_") if "%" in name else f"named_{name}"


def assignment(target, kind, expression):
    """An integer is extended, since `ld` and `cvt` may write to a register wider than its type."""
    member = "b64" if kind[0] in "bus" else kind
    return f"{register(target)}.{member} = ({C_TYPES[kind]})({expression});"


def product(modifiers, a, b):
    kind = modifiers[-1]
    whole = f"(({'__int128' if kind[0] == 's' else 'Wide'}){a} * {b})"
    return f"({whole} >> {kind[1:]})" if "hi" in modifiers else whole


def converted(modifiers, x):
    *how, kind, source = modifiers
    x = next((f"{ROUNDINGS[word]}({x})" for word in how if word in ROUNDINGS), x)
    if source[0] == "f" and kind[0] != "f":
        return {"s": f"saturated({x}, {kind[1:]})"}[kind[0]]
    return x


def compared(how, a, b):
    """A comparison with NaN is false, unless its name ends in "u" for "unordered"."""
    has_nan = f"({a} != {a} || {b} != {b})"
    if how in ("nan", "num"):
        return "!" * (how == "num") + has_nan
    test = f"{a} {COMPARISONS[how.removesuffix('u')]} {b}"
    return f"{has_nan} || {test}" if how.endswith("u") else f"!{has_nan} && {test}"


def on_floats(name, modifiers, x):
    if modifiers == ["approx", "ftz", "f64"]:  # these read and write only the high 32 bits
        return f"high_half({ON_FLOATS[name].format(f'high_half({x[0]})', f='')})"
    return ON_FLOATS[name].format(*x, f="f" * (modifiers[-1] == "f32"))
