"""ATen's sorting and searching, in terms of comparisons, whose margins the theory can read."""

from typing import Any

import numpy as np
import torch

from .operations import where
from .symbols import Symbol, Symbols

_MOST_COMPARISONS = 4096  # for one example


def order(name: str, given: dict[str, Any], symbol: Symbols) -> list[Symbol]:
    """The operation's results, right but for axes of length 1; none for any other operation."""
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
    """For each entry and each other one: whether the other comes first, and whether it ties."""
    own, other = x[..., None], x[..., None, :]
    low, high = (own, other) if descends else (other, own)
    is_before = where(high != high, low == low, low < high)  # NaN is the largest
    return is_before, (is_before + is_before.moved(-1, -2)) == 0.0


def _ranks(x: Symbol, descends: bool) -> Symbol:
    """Equal entries keep their order."""
    is_before, is_tie = _pairs(x, descends)
    is_earlier = x.build.constant(np.tri(x.slots.shape[-1], k=-1))
    return (is_before + is_tie * is_earlier).fold("add")


def _running_extremes(x: Symbol, is_largest: bool) -> list[Symbol]:
    """The last of equal entries counts, and a NaN is the extreme either way."""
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
