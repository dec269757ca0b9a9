"""Arrays of order parameters as labelled datasets."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ..dynamics.variables import LEARNER_DIMENSIONS, Values, extra_dimensions


def named_dimensions(watched: Sequence[str], learners: Sequence[str]) -> dict[str, Sequence[str]]:
    """The dimensions whose labels are names. The others count from 0."""
    return {"watched": watched} | dict.fromkeys(LEARNER_DIMENSIONS, learners)


def to_dataset(
    values: Values, times: np.ndarray, watched: Sequence[str] = (), learners: Sequence[str] = ()
) -> xr.Dataset:
    """Label `values`, which are `[t, ...]` in a theory and `[t, replica, ...]` otherwise."""
    variables: dict[str, Any] = {}
    # Q tells which it is, since a rule's state may have any number of axes.
    leading = values["Q"].ndim - bool(learners) if "Q" in values else 2
    for name, array in values.items():
        extra = extra_dimensions(name, array.ndim - leading, bool(learners))
        if array.ndim == len(extra) + 1:
            variables[name] = (("t", *extra), array.copy())
        else:
            variables[name] = (("replica", "t", *extra), array.swapaxes(0, 1).copy())
    coordinates: dict[str, Any] = {"t": times.copy()}
    for dimensions, array in variables.values():
        for dimension, size in zip(dimensions, array.shape, strict=True):
            coordinates.setdefault(dimension, np.arange(size))
    for dimension, names in named_dimensions(watched, learners).items():
        if dimension in coordinates:
            coordinates[dimension] = np.array(names, dtype=object)
    # Given plain arrays, xarray would import Dask to see whether they are Dask's.
    return xr.Dataset(
        {name: xr.Variable(dims, data, fastpath=True) for name, (dims, data) in variables.items()},
        {name: pd.Index(labels, labels.dtype) for name, labels in coordinates.items()},
    )
