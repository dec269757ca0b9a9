"""The one join of variables: those of learners, of fits and of a sweep's points."""

from collections.abc import Sequence
from functools import cache
from itertools import zip_longest

import numpy as np

from .variables import STD_SUFFIX, Values, is_built_in


def concatenate_padded(parts: Sequence[Values], lengths: Sequence[int]) -> Values:
    """Join the parts along their first axis, on which they have these `lengths`.

    A variable is NaN where a part lacks it, or has fewer entries of it.
    """
    *firsts, total = np.cumsum([0, *lengths]).tolist()
    shapes: dict[str, list[int]] = {}  # a standard deviation shares its variable's dimensions
    for name, array in (pair for part in parts for pair in part.items()):
        stem, own = _stem(name), array.shape[1:]
        shapes[stem] = [*map(max, zip_longest(shapes.get(stem, own), own, fillvalue=1))]
    joined: Values = {}
    for first, part in zip(firsts, parts, strict=True):
        for name, array in part.items():
            if name not in joined:
                joined[name] = np.full((total, *shapes[_stem(name)]), np.nan)
            array = with_axes(array, joined[name].ndim)
            joined[name][first:][tuple(map(slice, array.shape))] = array
    return joined


@cache
def _stem(name: str) -> str:
    return name.removesuffix(STD_SUFFIX) if is_built_in(name) else name


def stack_padded(parts: Sequence[Values]) -> Values:
    """Join the parts along a new first axis, with the padding of `concatenate_padded`."""
    with_first_axis = [{name: np.asarray(x)[None] for name, x in part.items()} for part in parts]
    return concatenate_padded(with_first_axis, [1] * len(parts))


def with_axes(array: np.ndarray, count: int) -> np.ndarray:
    """Add axes of length 1 at the end, up to `count`. Two rules' states need not have as many."""
    return array.reshape(array.shape + (1,) * (count - array.ndim))


def with_zeros(array: np.ndarray, *counts: int) -> np.ndarray:
    """A copy with so many zeros added on each of the last axes. `np.pad` takes ten times longer."""
    first = array.ndim - len(counts)
    sizes = [size + count for size, count in zip(array.shape[first:], counts, strict=True)]
    padded = np.zeros((*array.shape[:first], *sizes), array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded


def taken(array: np.ndarray, index: np.ndarray, axis: int = -1, fill: float = np.nan) -> np.ndarray:
    """`array.take`, where the index −1 gives `fill`."""
    return np.insert(array, array.shape[axis], fill, axis).take(index, axis)
