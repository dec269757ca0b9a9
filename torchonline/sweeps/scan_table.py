"""What a scanned function returns at one point, and the dataset that joins all points."""

import math
import numbers
import reprlib
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
import xarray as xr

from .._support import arguments
from ..dynamics.variables import free_name
from .grid import Grid, GridPoint, for_netcdf
from .point_result import PointResult

_VALUE, _FAILURE = "value", "failure"
_UNFINISHED = "The scan was interrupted before this point ended."


@dataclass(eq=False)
class ScanPoint(PointResult):
    """A function's answer, as variables that hold numbers or text."""

    variables: dict[str, xr.Variable] = field(default_factory=dict)
    labels: dict[str, pd.Index] = field(default_factory=dict)  # of the dimensions that have any
    kind: str = "a number"
    fault: str = ""  # what it returned, if that cannot be used

    @classmethod
    def of_answer(cls, answer: Any) -> Self:
        if isinstance(answer, torch.Tensor) and answer.ndim == 0:
            answer = answer.item()
        if isinstance(answer, xr.Dataset):
            point = cls._of_dataset(answer)
            point.kind = "a Dataset"
            return point
        if isinstance(answer, xr.DataArray):
            return cls._of_dataset(answer.to_dataset(name=free_name(_VALUE, answer.coords)))
        if (variable := _scalar(answer)) is None or variable.dtype == object:
            return cls(fault=f"the {type(answer).__name__} {reprlib.repr(answer)}")
        return cls(variables={_VALUE: variable})

    @classmethod
    def _of_dataset(cls, dataset: xr.Dataset) -> Self:
        point = cls()
        for name, variable in dataset.variables.items():
            if name in dataset.sizes and name in dataset.indexes:
                point.labels[str(name)] = labels = dataset.indexes[name]
                if not labels.is_unique:
                    return cls(fault=f"a Dataset whose {name} has a label twice")
            elif (data := _numbers_or_text(variable.values)) is not None:
                point.variables[str(name)] = variable.to_base_variable().copy(data=data)
            else:
                return cls(fault=f"a Dataset whose {name} holds neither numbers nor text")
        for name, value in dataset.attrs.items():  # they differ from point to point
            if (scalar := _scalar(value)) is not None:
                point.variables[free_name(str(name), {*dataset.variables, *dataset.sizes})] = scalar
        return point


def _scalar(value: Any) -> xr.Variable | None:
    if not isinstance(value, numbers.Number | str) and getattr(value, "shape", None) != ():
        return None
    data = _numbers_or_text(np.ma.filled(value, np.nan))
    return None if data is None else xr.Variable((), data, fastpath=True)


def _numbers_or_text(array: np.ndarray) -> np.ndarray | None:
    """A copy that can be padded: floats or complex numbers with NaN, and text with ""."""
    if array.dtype.kind in "biufc":
        return array.astype(np.result_type(array, float))
    return array.astype(object) if all(isinstance(x, str) for x in array.flat) else None


class ScanTable:
    """Collects the points of a scan. Dimensions line up by their labels, or else by position."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._answers: dict[GridPoint, ScanPoint] = {}
        self._failures = np.full(grid.shape, _UNFINISHED, object)
        self._forms: dict[str | None, tuple[str, GridPoint]] = {}  # as each name first came

    @property
    def is_empty(self) -> bool:
        return not self._answers

    def add(self, point: GridPoint, result: PointResult) -> None:
        """Take a point. Raises if its answer cannot be used, or does not fit the earlier ones."""
        if isinstance(result, ScanPoint):
            if result.fault:
                raise TypeError(
                    f"function must return a number or an xarray.Dataset, but at {point.name} it "
                    f"returned {result.fault}."
                )
            for name, form in _forms_of(result):
                earlier, where = self._forms.setdefault(name, (form, point))
                if form != earlier:
                    raise ValueError(
                        f"function's answers do not fit together: {name or 'it'} is {earlier} at "
                        f"{where.name}, but {form} at {point.name}."
                    )
            self._answers[point] = result
        self._failures[point.place] = for_netcdf(result.failure)

    def to_dataset(self) -> xr.Dataset:
        grid, keys = self._grid, tuple(self._grid.labels)
        answers = {point: self._answers[point] for point in grid.points if point in self._answers}
        parts: dict[str, dict[GridPoint, xr.Variable]] = {}
        own_labels: dict[str, dict[GridPoint, pd.Index]] = {}
        for point, answer in answers.items():
            for name, variable in answer.variables.items():
                parts.setdefault(name, {})[point] = variable
                for dimension, size in zip(map(str, variable.dims), variable.shape, strict=True):
                    own = answer.labels.get(dimension, pd.RangeIndex(size))
                    own_labels.setdefault(dimension, {})[point] = own
        labels = {name: _union([*each.values()]) for name, each in own_labels.items()}

        failure = free_name(_FAILURE, keys)
        new, taken = dict[str, str](), {*keys, failure}
        for name in sorted([*labels, *(parts or [_VALUE])], key=taken.__contains__):
            taken.add(new.setdefault(name, free_name(name, taken)))

        variables = {} if parts else {new[_VALUE]: xr.Variable(keys, np.full(grid.shape, np.nan))}
        for name, each in parts.items():
            first = next(iter(each.values()))
            dimensions = [str(dimension) for dimension in first.dims]
            shape = (*grid.shape, *(len(labels[dimension]) for dimension in dimensions))
            arguments.fits_in_memory(
                f"The scan's {name}, of the shape {shape},",
                16 * math.prod(shape),
                torch.device("cpu"),
                "return less, or the same labels at every point",
            )
            dtype = np.result_type(*{variable.dtype for variable in each.values()})
            data = np.full(shape, "" if dtype.kind == "O" else np.nan, dtype)
            for point, variable in each.items():
                places = [labels[x].get_indexer(own_labels[x][point]) for x in dimensions]
                index: Any = (*point.place, *np.ix_(*places))
                data[index] = variable.transpose(*first.dims).values[()]
            variables[new[name]] = xr.Variable(
                (*keys, *(new[dimension] for dimension in dimensions)), data, first.attrs
            )
        variables[failure] = xr.Variable(keys, self._failures.copy())
        coordinates = {key: np.array(values) for key, values in grid.labels.items()}
        return xr.Dataset(variables, coordinates | {new[k]: v.values for k, v in labels.items()})


def _forms_of(answer: ScanPoint) -> list[tuple[str | None, str]]:
    """What must be the same at all points, in words: for each name, and for the whole answer."""
    forms: list[tuple[str | None, str]] = [(None, answer.kind)]
    for name, variable in answer.variables.items():
        content = "text" if variable.dtype == object else "numeric"
        over = ", ".join(dimensions := sorted(map(str, variable.dims)))
        forms.append((name, f"{content} over ({over})" if over else f"{content} and scalar"))
        for dimension in dimensions:
            is_numeric = (
                dimension not in answer.labels or answer.labels[dimension].dtype.kind != "O"
            )
            forms.append((dimension, f"a dimension of {'numbers' if is_numeric else 'names'}"))
    return forms


def _union(indexes: list[pd.Index]) -> pd.Index:
    """All labels, in the order that they come. Numbers that differ between points are sorted."""
    labels = indexes[0].append(indexes[1:]).unique()
    is_new_order = len(labels) > len(indexes[0]) and labels.dtype.kind != "O"
    return labels.sort_values() if is_new_order else labels
