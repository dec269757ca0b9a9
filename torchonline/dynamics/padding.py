"""The one join of variables: those of learners, of fits and of a sweep's points."""

from collections.abc import Sequence

import numpy as np

from .variables import Values


def concatenate_padded(parts: Sequence[Values], lengths: Sequence[int]) -> Values:
    """Join the parts along their first axis, on which they have these `lengths`.

    A variable is NaN where a part lacks it, or has fewer entries of it.
    """
    *firsts, total = np.cumsum([0, *lengths]).tolist()
    joined = {}
    for name in dict.fromkeys(name for part in parts for name in part):
        present = [(first, x[name]) for first, x in zip(firsts, parts, strict=True) if name in x]
        axes = max(array.ndim for _, array in present)
        present = [(first, with_axes(array, axes)) for first, array in present]
        shape = map(max, zip(*(array.shape[1:] for _, array in present), strict=True))
        joined[name] = np.full((total, *shape), np.nan)
        for first, array in present:
            joined[name][first:][tuple(map(slice, array.shape))] = array
    return joined


def stack_padded(parts: Sequence[Values]) -> Values:
    """Join the parts along a new first axis, with the padding of `concatenate_padded`."""
    with_first_axis = [{name: np.asarray(x)[None] for name, x in part.items()} for part in parts]
    return concatenate_padded(with_first_axis, [1] * len(parts))


def with_axes(array: np.ndarray, count: int) -> np.ndarray:
    """Add axes of length 1 at the end, up to `count`. Two rules' states need not have as many."""
    return array.reshape(array.shape + (1,) * (count - array.ndim))
