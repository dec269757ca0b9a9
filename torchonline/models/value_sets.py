"""Which values a function can give, from the trace of its ATen operations and not from samples."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._support.torch_internals import (
    DispatchMode,
    named_arguments,
    operation_name,
    storage_key,
    tree_leaves,
    writes_in_place,
)

SIGNS = frozenset({-1.0, 1.0})
_MOST_VALUES = 256
_MOST_TIES = 0.1  # of the answers
_ROUNDINGS = ("floor", "ceil", "round", "trunc", "floor_divide", "bucketize", "searchsorted")
_FILLS = {"zeros_like": 0.0, "ones_like": 1.0, "new_zeros": 0.0, "new_ones": 1.0, "zero": 0.0}
# These only choose among the entries of the arguments that are named.
_MOVES = {"copy": ("src",), "fill": ("value",), "cat": ("tensors",), "stack": ("tensors",)}
_MOVES |= dict.fromkeys(("full_like", "new_full"), ("fill_value",))
_MOVES |= dict.fromkeys(
    ("clone", "_to_copy", "index", "index_select", "gather", "take", "flip", "repeat"), ("self",)
)
_MOVES |= dict.fromkeys(("amax", "amin", "median", "mode", "sort"), ("self",))
_ANALYTIC_NAMES = "add sub rsub mul div neg reciprocal exp expm1 sin cos tan tanh sinh cosh erf"
_ANALYTIC_NAMES += " atan asinh sigmoid mm bmm mv addmm sum mean prod clone _to_copy cat stack"
_ANALYTIC = _ANALYTIC_NAMES.split()


class TracedValues(NamedTuple):
    """What one traced call shows of a function."""

    answer: Any
    values: frozenset[float] | None  # all that it gives, but for ties of no probability
    # Equal for two functions that compute the same. None if the trace has lost sight of the input.
    signature: tuple[str, ...] | None


class _ValueFacts(NamedTuple):
    """What is known of every entry of a tensor."""

    values: frozenset[float] | None = None
    is_whole: bool = False
    is_analytic: bool = False  # in the input, so that it is 0 either everywhere or almost nowhere
    name: str = "?"


def trace_values(function: Callable[[Tensor], Any], given: Tensor) -> TracedValues:
    """Trace one call. The length of `given` must be a prime that divides no constant's size."""
    with (tracer := _ValueTracer(given)):
        answer = function(given)
    if not isinstance(answer, Tensor):
        return TracedValues(answer, None, None)
    facts, seen = tracer.facts(answer), answer.detach().cpu().double().flatten().tolist()
    # A function may have written to its tensors through NumPy, so its answers are checked too.
    # A rare tie gives 0. Many zeros come from a function that vanishes, or is rounded to 0.
    ties = {0.0} if seen.count(0.0) <= _MOST_TIES * len(seen) else set()
    is_true = not tracer.is_opaque and (facts.values or set()) >= set(seen) - ties
    signature = (*tracer.calls, facts.name, repr(seen))
    is_lost = tracer.is_opaque or tracer.has_unknown_tensor
    return TracedValues(answer, facts.values if is_true else None, None if is_lost else signature)


def _listed(values: Tensor) -> frozenset[float] | None:
    if values.numel() > _MOST_VALUES**2 or values.is_complex() or values.layout != torch.strided:
        return None
    found = frozenset(values.detach().cpu().double().flatten().tolist())
    return found if len(found) <= _MOST_VALUES else None


class _ValueTracer(DispatchMode):
    """Keeps the facts of each storage, which hold for all of its entries."""

    def __init__(self, given: Tensor) -> None:
        super().__init__()
        self._batch, self._kept = len(given), [given]  # so that no address is used twice
        self._facts = {storage_key(given): _ValueFacts(is_analytic=True, name="input")}
        self.calls: list[str] = []
        self.is_opaque = False  # whether the trace no longer shows all that is done to the input
        self.has_unknown_tensor = False  # whether one cannot be described in a signature

    def facts(self, value: Any) -> _ValueFacts:
        if isinstance(value, int | float):
            return _ValueFacts(frozenset([float(value)]), value % 1 == 0, True, repr(value))
        if storage_key(value) in self._facts:
            return self._facts[storage_key(value)]
        if value.numel() % self._batch == 0:  # it may have been made from the input outside torch
            self.has_unknown_tensor = True
            return _ValueFacts()
        values = _listed(value)
        self.has_unknown_tensor |= value.numel() > _MOST_VALUES**2 or value.layout != torch.strided
        name = "?" if self.has_unknown_tensor else f"{value.dtype}{value.detach().cpu().tolist()}"
        return _ValueFacts(values, not value.is_floating_point(), True, name)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, given = operation_name(func), named_arguments(func, args, kwargs or {})
        leaves = tree_leaves(given)
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        if not is_random and not any(storage_key(x) in self._facts for x in tensors):
            return func(*args, **kwargs or {})
        before = {id(x): self.facts(x) for x in tensors}
        result = func(*args, **kwargs or {})
        words = (before[id(x)].name if isinstance(x, Tensor) else repr(x) for x in leaves)
        self.calls.append(f"{func}({', '.join(words)})")
        outputs = [x for x in tree_leaves(result) if isinstance(x, Tensor)]
        self.is_opaque |= not outputs  # a number in Python, as for an `if`
        self.is_opaque |= func is torch.ops.aten.view.dtype  # its bits, read as other numbers
        if func.is_view or name == "_unsafe_view" or torch.Tag.inplace_view in func.tags:
            return result

        def of(value: Any) -> _ValueFacts:
            return before[id(value)] if isinstance(value, Tensor) else self.facts(value)

        for index, output in enumerate(x for x in outputs if x.numel()):
            values = None if index else _values(func, name, given, of, output)
            is_whole = not output.is_floating_point() or name in _ROUNDINGS
            is_whole |= bool(given.get("rounding_mode"))
            is_whole &= not given.get("decimals")
            if name in ("add", "sub", "rsub", "mul", "neg", "abs", "clone", "_to_copy"):
                is_whole |= all(of(x).is_whole for x in leaves if type(x) in (int, float, Tensor))
            is_analytic = _is_analytic(name, given) and not is_whole
            is_analytic &= all(facts.is_analytic for facts in before.values())
            new = _ValueFacts(values, is_whole, is_analytic, f"#{len(self.calls)}.{index}")
            is_all = output.numel() * output.element_size() >= output.untyped_storage().nbytes()
            if writes_in_place(func) and not is_all:  # the rest of the storage stays as it was
                old = self._facts.get(storage_key(output), _ValueFacts())
                new = _ValueFacts(_union([old, new]), name=new.name)
            self._facts[storage_key(output)] = new
            self._kept.append(output)
        return result


def _is_analytic(name: str, given: dict[str, Any]) -> bool:
    if name != "pow":
        return name in _ANALYTIC
    # A fractional power can have a kink: (u²)^½ is |u|.
    if isinstance(exponent := given["exponent"], Tensor):
        return not isinstance(given["self"], Tensor)
    return exponent % 1 == 0


def _union(parts: list[_ValueFacts]) -> frozenset[float] | None:
    known = [part.values for part in parts if part.values is not None]
    return frozenset().union(*known) if len(known) == len(parts) else None


def _values(
    func: Any, name: str, given: dict[str, Any], of: Callable[[Any], _ValueFacts], output: Tensor
) -> frozenset[float] | None:
    """The values that the operation's first output can have, or None if they are many."""

    def held(values: frozenset[float] | None, dtype: torch.dtype = output.dtype) -> Tensor:
        return torch.tensor(sorted(values or ()), dtype=torch.float64, device="cpu").to(dtype)

    if output.dtype == torch.bool or name == "bernoulli":
        return frozenset({0.0, 1.0})
    if name in _FILLS:
        return frozenset({_FILLS[name]})
    if name == "randint" and given["high"] - given.get("low", 0) <= _MOST_VALUES:
        return frozenset(map(float, range(given.get("low", 0), given["high"])))
    is_write = name == "index_put" and not given["accumulate"]
    if is_write or name in _MOVES or name == "masked_fill":
        keys = _MOVES.get(name, ("self", "values" if is_write else "value"))
        values = _union([of(x) for x in tree_leaves([given[key] for key in keys])])
        return values and _listed(held(values))
    own = (
        of(given["self"]) if isinstance(given.get("self"), Tensor | int | float) else _ValueFacts()
    )
    if own.values is None:
        if name in ("sign", "sgn"):
            return SIGNS if own.is_analytic else SIGNS | {0.0}
        if name == "heaviside" and (at_zero := of(given["values"]).values):
            return frozenset({0.0, 1.0}) | (frozenset() if own.is_analytic else at_zero)
        if name == "remainder" and own.is_whole and given["other"].__class__ in (int, float):
            is_small = given["other"] in range(1, _MOST_VALUES)
            return frozenset(map(float, range(int(given["other"])))) if is_small else None
        return None
    if name == "copysign":
        return own.values | {-x for x in own.values}
    if name == "prod":
        return own.values | SIGNS if own.values <= SIGNS | {0.0} else None
    if name == "sum" and all(x % 1 == 0 for x in own.values):
        sums: frozenset[float] | None = frozenset({0.0})
        for _ in range(given["self"].numel() // output.numel()):
            sums = sums and _listed(held(sums, torch.float64)[:, None] + held(own.values))
        return sums
    if torch.Tag.pointwise not in func.tags or "out" in given:
        return None
    tensors = {key: x for key, x in given.items() if isinstance(x, Tensor)}
    sets = [of(x).values or () for x in tensors.values()]
    if not all(sets) or len(sets) > 3 or (len(sets) == 3 and max(map(len, sets)) > 32):
        return None
    columns = torch.tensor(list(itertools.product(*sets)), dtype=torch.float64, device="cpu").T
    tried = {key: x.to(tensors[key].dtype) for key, x in zip(tensors, columns, strict=True)}
    try:
        return _listed(func(**given | tried).to(output.dtype))
    except RuntimeError:  # for a combination that never occurs, such as a whole number over 0
        return None
