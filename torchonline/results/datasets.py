"""Recorded variables: as a `History` of plain arrays, and as a labelled dataset."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ..dynamics.padding import concatenate_padded
from ..dynamics.variables import LEARNER_DIMENSIONS, Values, extra_dimensions


@dataclass(frozen=True, eq=False)
class History:
    """Variables at some times. `+` appends a later history."""

    times: np.ndarray = field(default_factory=lambda: np.empty(0))
    values: Values = field(default_factory=dict)  # each [t, ...]

    @property
    def _pieces(self) -> "tuple[History, ...]":
        return (self,) if len(self) or self.values else ()

    def __len__(self) -> int:
        return len(self.times)

    def __getitem__(self, index: slice | np.ndarray) -> "History":
        return History(self.times[index], {name: v[index] for name, v in self.values.items()})

    def __add__(self, later: "History") -> "History":
        """Append `later`. A variable is NaN where one side lacks it, or has fewer entries."""
        pieces = [*self._pieces, *later._pieces]
        # Each piece stays over twice as long as the next, so they are few and seldom copied.
        while len(pieces) > 1 and len(pieces[-2]) <= 2 * len(pieces[-1]):
            pieces[-2:] = [History(_times_of(pieces[-2:]), _values_of(pieces[-2:]))]
        return _InPieces(pieces) if len(pieces) > 1 else pieces[0] if pieces else later

    def ends_at(self, t: float) -> bool:
        return [piece.times[-1] for piece in self._pieces if len(piece)][-1:] == [t]

    def within(self, shapes: Mapping[str, tuple[int, ...]]) -> "History":
        """Undo the padding of `+`: keep only these variables, with these shapes at each time."""
        kept = (name for name in shapes if name in self.values)
        return History(self.times, {x: self.values[x][:, *map(slice, shapes[x])] for x in kept})

    def without(self, name: str) -> "History":
        return History(self.times, {key: v for key, v in self.values.items() if key != name})


class _InPieces(History):
    """A history that is joined only when read, so that a fit does not pay for earlier ones."""

    def __init__(self, pieces: Sequence[History]) -> None:
        self._kept = tuple(pieces)

    @property
    def _pieces(self) -> tuple[History, ...]:
        return self._kept

    @cached_property
    def times(self) -> np.ndarray:
        return _times_of(self._kept)

    @cached_property
    def values(self) -> Values:
        return _values_of(self._kept)

    def __len__(self) -> int:
        return sum(map(len, self._kept))

    def __getitem__(self, index: slice | np.ndarray) -> History:
        is_whole = isinstance(index, slice) and range(len(self))[index] == range(len(self))
        return self if is_whole else super().__getitem__(index)

    def without(self, name: str) -> History:
        return _InPieces([piece.without(name) for piece in self._kept])


def _times_of(pieces: Sequence[History]) -> np.ndarray:
    return np.concatenate([piece.times for piece in pieces])


def _values_of(pieces: Sequence[History]) -> Values:
    return concatenate_padded([piece.values for piece in pieces], [*map(len, pieces)])


def named_dimensions(watched: Sequence[str], learners: Sequence[str]) -> dict[str, Sequence[str]]:
    """The dimensions whose labels are names. The others count from 0."""
    return {"watched": watched} | dict.fromkeys(LEARNER_DIMENSIONS, learners)


def to_dataset(
    values: Values,
    times: np.ndarray,
    watched: Sequence[str] = (),
    learners: Sequence[str] = (),
    has_head: bool = False,
) -> xr.Dataset:
    """Label `values`, which are `[t, ...]` in a theory and `[t, replica, ...]` otherwise."""
    variables: dict[str, Any] = {}
    # Q tells which it is, since a rule's state may have any number of axes.
    leading = values["Q"].ndim - bool(learners) if "Q" in values else 2
    for name, array in values.items():
        extra = extra_dimensions(name, array.ndim - leading, bool(learners), has_head)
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
