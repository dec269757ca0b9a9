"""ATen's reductions, products, computed indices, sorting and searching, written in primitives.

Indexing and sorting become comparisons, so that the theory can find where their answers jump.
"""

import math
from typing import Any

import numpy as np
import torch

from .operations import exp, log, power, sqrt
from .symbols import Symbol, Symbols, where

_FOLDS = {"sum": "add", "prod": "mul"} | {
    name: name[-3:] + "imum" for name in ("max", "min", "amax", "amin")
}
_COUNTS = {"count_nonzero": "add", "any": "maximum", "all": "minimum"}
_ALONG_AXIS = ("_softmax", "_log_softmax", "cumsum", "cumprod")
_OTHERS = ("mean", "var", "std", "logsumexp", "linalg_vector_norm", "argmax", "argmin")
_PRODUCTS = {"mm": "mat2", "bmm": "mat2", "mv": "vec", "dot": "tensor"}
_MOST_COMPARISONS = 4096  # for one example


def reduce(name: str, given: dict[str, Any], symbol: Symbols) -> list[Symbol]:
    """The results of the operation `name`, up to axes of length 1, or [] if it is not covered."""
    if name in _PRODUCTS:
        return [product(symbol(given["self"]), symbol(given[_PRODUCTS[name]]))]
    if name in _ALONG_AXIS:
        x = symbol(given["self"]).moved(given["dim"], -1)
        return [_along_last_axis(name, x).moved(-1, given["dim"])]
    if name == "aminmax":
        return [*reduce("amin", given, symbol), *reduce("amax", given, symbol)]
    if name not in (*_FOLDS, *_COUNTS, *_OTHERS):
        return _sort_or_search(name, given, symbol)
    x, axes = symbol(given["self"]), given.get("dim")
    axes = range(x.slots.ndim) if axes is None or axes == [] else np.atleast_1d(axes).tolist()
    slots = x.moved(axes, range(-len(axes), 0)).slots
    x = Symbol(x.build, slots.reshape(*slots.shape[: slots.ndim - len(axes)], -1))
    reduced = _over_last_axis(name, x, given)
    return [reduced, _position_of(x, reduced)] if name in ("max", "min") else [reduced]


def look_up(name: str, given: dict[str, Any], symbol: Symbols) -> list[Symbol]:
    """Read or write at a computed index, by comparing that index with every position."""
    table, axis = symbol(given["self"]), given.get("dim", -1)
    if name in ("index", "take", "index_select"):
        index = given["indices"][0] if name == "index" else given["index"]
        return [entry_at(table, symbol(index))] if table.slots.ndim == 1 else []
    table, index = table.moved(axis, -1), symbol(given["index"]).moved(axis, -1)
    used = tuple(map(slice, index.slots.shape[:-1]))  # an index may be shorter along other axes
    if name == "gather":
        return [entry_at(table[used][..., None, :], index).moved(-1, axis)]
    if given.get("reduce"):
        return []
    part, positions = table[used], table.build.constant(np.arange(table.slots.shape[-1]))
    source = (
        symbol(given["src"]).moved(axis, -1)[used] if "src" in given else symbol(given["value"])
    )
    for j in range(index.slots.shape[-1]):
        value = source[..., j : j + 1] if "src" in given else source
        value = part + value if name == "scatter_add" else value
        part = where(index[..., j : j + 1] == positions, value, part)
    slots = table.slots.copy()
    slots[used] = part.slots
    return [Symbol(part.build, slots).moved(-1, axis)]


def add_at(given: dict[str, Any], symbol: Symbols) -> Symbol:
    """`index_add` or an accumulating `index_put`, at constant indices, which may repeat."""
    table = symbol(given["self"])
    positions = torch.arange(table.slots.size, device="cpu").reshape(table.slots.shape)
    if "indices" in given:
        index = tuple(slice(None) if x is None else x.cpu() for x in given["indices"])
        chosen, added = positions[index], symbol(given["values"])
    else:
        chosen = positions.index_select(given["dim"], given["index"].cpu())
        added = symbol(given["alpha"]) * symbol(given["source"])
    order = np.argsort(places := chosen.numpy().ravel(), kind="stable")
    places, terms = places[order], np.broadcast_to(added.slots, chosen.shape).ravel()[order]
    turns = np.arange(len(places)) - np.searchsorted(places, places)  # earlier terms at that place
    sums = np.full((table.slots.size, 2 + turns.max(initial=0)), table.build.constant(-0.0).slots)
    sums[:, 0], sums[places, 1 + turns] = table.slots.ravel(), terms
    return Symbol(table.build, sums).fold("add")


def entry_at(options: Symbol, index: Symbol) -> Symbol:
    """The entry of the last axis of `options` at each `index`."""
    count = options.slots.shape[-1]
    positions = options.build.constant(np.arange(count))
    index = where(index < 0.0, index + count, index)
    found = where(index[..., None] == positions, options, -0.0).fold("add")
    # A kernel cannot raise as torch does for an index out of range, so it gives NaN.
    return where((index >= 0.0) * (index < count), found, math.nan)


def _position_of(x: Symbol, extreme: Symbol) -> Symbol:
    """The first index along the last axis at which `x` equals `extreme`, or is NaN."""
    is_there = (x == extreme[..., None]) + (x != x)
    return where(is_there, x.build.constant(np.arange(x.slots.shape[-1])), 1e9).fold("minimum")


def product(left: Symbol, right: Symbol) -> Symbol:
    """The matrix product."""
    if right.slots.ndim == 1:
        return (left * right).fold("add")
    return (left[..., None, :] * right.moved(-1, -2)[..., None, :, :]).fold("add")


def _over_last_axis(name: str, x: Symbol, given: dict[str, Any]) -> Symbol:
    count = x.slots.shape[-1]
    if name in _FOLDS:
        return x.fold(_FOLDS[name])
    if name in _COUNTS:
        return (x != 0.0).fold(_COUNTS[name])
    if name in ("argmax", "argmin"):
        return _position_of(x, x.fold(_FOLDS[name[3:]]))
    if name == "logsumexp":
        top = x.fold("maximum")
        top = where(abs(top) == math.inf, 0.0, top)
        return top + log(exp(x - top[..., None]).fold("add"))
    if name == "linalg_vector_norm":
        return _norm(x, given["ord"])
    mean = x.fold("add") / count
    if name == "mean":
        return mean
    deviations = x - mean[..., None]
    correction = 1 if given.get("correction") is None else given["correction"]
    variance = (deviations * deviations).fold("add") / max(0, count - correction)
    return sqrt(variance) if name == "std" else variance


def _norm(x: Symbol, order: float) -> Symbol:
    if order == 2:
        return sqrt((x * x).fold("add"))
    if order in (0, 1):
        return (abs(x) if order else x != 0.0).fold("add")
    if math.isinf(order):
        return abs(x).fold("maximum" if order > 0 else "minimum")
    exponent = x.build.constant(order)
    return power(power(abs(x), exponent).fold("add"), 1.0 / exponent)


def _along_last_axis(name: str, x: Symbol) -> Symbol:
    if name in ("cumsum", "cumprod"):
        fold, neutral = ("add", 0.0) if name == "cumsum" else ("mul", 1.0)
        included = np.tri(x.slots.shape[-1], dtype=bool)
        terms = np.where(included, x.slots[..., None, :], x.build.constant(neutral).slots)
        return Symbol(x.build, terms).fold(fold)
    shifted = x - x.fold("maximum")[..., None]
    weights = exp(shifted)
    total = weights.fold("add")[..., None]
    return weights / total if name == "_softmax" else shifted - log(total)


def _sort_or_search(name: str, given: dict[str, Any], symbol: Symbols) -> list[Symbol]:
    """`reduce` for the operations that sort or search."""
    if name in ("bucketize", "searchsorted") and given.get("sorter") is None:
        table = given["boundaries" if name == "bucketize" else "sorted_sequence"]
        is_mixed = (
            table.is_floating_point() and not torch.as_tensor(given["self"]).is_floating_point()
        )
        if table.shape[-1] > _MOST_COMPARISONS or is_mixed:
            return []
        x, edges = symbol(given["self"])[..., None], symbol(table)[..., None, :]
        is_right = given["right"] or given.get("side") == "right"
        is_ahead = edges > x if is_right else edges >= x
        return [(is_ahead == 0.0).fold("add")]
    if name not in ("sort", "topk", "kthvalue", "median", "cummax", "cummin") or "dim" not in given:
        return []
    x = symbol(given["self"]).moved(given["dim"], -1)
    count = x.slots.shape[-1]
    if count**2 > _MOST_COMPARISONS:
        return []
    if name in ("cummax", "cummin"):
        results = _running_extremes(x, name == "cummax")
    else:
        ranks = _ranks(x, given.get("descending") or given.get("largest", False))
        wanted = np.arange(count)[: given.get("k")]
        if name in ("kthvalue", "median"):
            wanted = wanted[-1:] if name == "kthvalue" else wanted[[(count - 1) // 2]]
        places = x.build.constant(wanted[:, None])
        if name == "median":  # which is the first NaN, if there is one
            nans = (x != x).fold("add")[..., None, None]
            places = where(nans, count - nans, places)
        results = _chosen(x, ranks[..., None, :] == places)
    return [result.moved(-1, given["dim"]) for result in results]


def _pairs(x: Symbol, descends: bool) -> tuple[Symbol, Symbol]:
    """Whether entry j comes before entry i, and whether they are equal, each as `[..., i, j]`."""
    own, other = x[..., None], x[..., None, :]
    low, high = (own, other) if descends else (other, own)
    is_before = where(high != high, low == low, low < high)  # NaN is the largest
    return is_before, (is_before + is_before.moved(-1, -2)) == 0.0


def _ranks(x: Symbol, descends: bool) -> Symbol:
    """Each entry's place after sorting. Equal entries keep their order."""
    is_before, is_tie = _pairs(x, descends)
    is_earlier = x.build.constant(np.tri(x.slots.shape[-1], k=-1))
    return (is_before + is_tie * is_earlier).fold("add")


def _running_extremes(x: Symbol, is_largest: bool) -> list[Symbol]:
    """The values and indices of cummax or cummin. NaN wins, and so does the last of equals."""
    values, indices = [x[..., 0]], [where(x[..., 0], 0.0, 0.0)]
    for place in range(1, x.slots.shape[-1]):
        new, old = x[..., place], values[-1]
        replaces = where(new != new, 1.0, new >= old if is_largest else new <= old)
        values.append(where(replaces, new, old))
        indices.append(where(replaces, float(place), indices[-1]))
    return [Symbol(x.build, np.stack([y.slots for y in part], -1)) for part in (values, indices)]


def _chosen(x: Symbol, is_chosen: Symbol) -> list[Symbol]:
    """The value and the index of the one entry that each row of `is_chosen` marks."""
    positions = x.build.constant(np.arange(x.slots.shape[-1]))
    values = where(is_chosen, x[..., None, :], -0.0).fold("add")
    return [values, where(is_chosen, positions, 0.0).fold("add")]
