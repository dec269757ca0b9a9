"""Arrays of order parameters as labelled datasets."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ..dynamics.observables import Values, extra_dimensions


def to_dataset(values: Values, times: np.ndarray, watched: Sequence[str] = ()) -> xr.Dataset:
    """`values` are `[t, ...]` for a theory, and `[t, replica, ...]` for a simulation."""
    variables: dict[str, Any] = {}
    for name, array in values.items():
        extra = extra_dimensions(name, array.ndim - 2)
        if array.ndim == len(extra) + 1:
            variables[name] = (("t", *extra), array.copy())
        else:
            variables[name] = (("replica", "t", *extra), array.swapaxes(0, 1).copy())
    coordinates: dict[str, Any] = {"t": times.copy()}
    for dimensions, array in variables.values():
        for dimension, size in zip(dimensions, array.shape, strict=True):
            coordinates.setdefault(dimension, np.arange(size))
    if "watched" in coordinates:
        coordinates["watched"] = np.array(watched, dtype=object)
    # Given plain arrays, xarray would import Dask to see whether they are Dask's.
    return xr.Dataset(
        {name: xr.Variable(dims, data, fastpath=True) for name, (dims, data) in variables.items()},
        {name: pd.Index(labels, labels.dtype) for name, labels in coordinates.items()},
    )
