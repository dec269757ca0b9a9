"""Joins the points' results into one result, padded with NaN."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from ..dynamics.padding import stack_padded, taken
from ..dynamics.variables import (
    HEAD_DIMENSION,
    Values,
    any_student_has_head,
    extra_dimensions,
    free_name,
    is_built_in,
    is_per_learner,
    student_key,
)
from ..results.datasets import named_dimensions
from ..results.result import SweepResult
from .grid import Grid, GridPoint
from .point_result import PointResult

_UNFINISHED = PointResult(failure="The sweep was interrupted before this point ended.")
_LONE_LEARNER = "student"  # the label of a student without a name, where other points have names


def assemble(
    grid: Grid, results: Mapping[GridPoint, PointResult], seed: int, log_dir: Path | None
) -> SweepResult:
    ordered = {point: results.get(point, _UNFINISHED) for point in grid.points}
    coordinates = {key: np.array(labels) for key, labels in grid.labels.items()}

    def each(read: Callable[[PointResult], str]) -> xr.DataArray:
        table = np.array([read(result) for result in ordered.values()], object)
        return xr.DataArray(table.reshape(grid.shape), coordinates, list(coordinates))

    theories = [result.theory_attributes for result in ordered.values() if result.theory]
    simulation, theory = _joined(grid, ordered, "simulation", coordinates), None
    if theories:
        theory = _joined(grid, ordered, "theory", coordinates)
        theory.attrs = {
            "method": ", ".join(dict.fromkeys(part["method"] for part in theories)),
            "error_estimate": float(np.max([part["error_estimate"] for part in theories])),
        }
        if errors := [x["std_error_estimate"] for x in theories if "std_error_estimate" in x]:
            theory.attrs["std_error_estimate"] = float(np.max(errors))
    return SweepResult(
        simulation=simulation,
        theory=theory,
        theory_note=each(lambda result: result.theory_note),
        engine=each(lambda result: result.settings.get("engine", "")),
        backend=each(lambda result: result.settings.get("backend", "")),
        seed=seed,
        log_dir=log_dir,
        settings=[result.settings for result in ordered.values()],
        failure=each(lambda result: result.failure),
    )


def _learners(result: PointResult) -> list[str]:
    return result.settings.get("learners", [_LONE_LEARNER] if result.settings else [])


def _in_order(lists: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(name for names in lists for name in names))


def _completed(values: Values, result: PointResult, has_readout: bool, axis: int | None) -> Values:
    """One point's variables, with what other points have: a readout, and an `axis` of learners."""
    values = dict(values)
    if has_readout and values:
        _add_fixed_readouts(values, result.settings)
    if axis is not None and "learners" not in result.settings:
        for name in [x for x in values if is_per_learner(x, result.settings.get("errors", ()))]:
            values[name] = np.expand_dims(values[name], axis)
    return values


def _add_fixed_readouts(values: Values, settings: Mapping[str, Any]) -> None:
    for index, learner in enumerate(settings.get("learners", [None])):
        fixed = settings.get(f"{student_key(learner)}.readout")
        if fixed is None:
            continue
        own: Any = ... if learner is None else (..., index, slice(None))
        Q = values["Q"][..., None]
        readout = values.get("readout", Q[..., :0])
        if np.isnan(readout[own]).all():
            missing = max(0, len(fixed) - readout.shape[-1])
            readout = np.concatenate([readout, np.full((*Q.shape[:-1], missing), np.nan)], -1)
            readout[own][..., : len(fixed)] = 0 * Q[own] + fixed
            values["readout"] = readout


def _joined(
    grid: Grid, results: dict[GridPoint, PointResult], group: str, coordinates: dict[str, Any]
) -> xr.Dataset:
    """Join the points' simulations or theories, as `group` says.

    Times, learners and watched teachers line up by their labels, and the rest by position.
    `xr.concat` with an outer join does the same, but takes 4 ms for each point.
    """
    has_learners = any("learners" in result.settings for result in results.values())
    has_head = any(any_student_has_head(result.settings) for result in results.values())
    has_readout = any("readout" in getattr(result, group) for result in results.values())
    leading = ("replica", "t") if group == "simulation" else ("t",)
    times = np.unique(np.concatenate([result.times for result in results.values()]))
    named = named_dimensions(
        _in_order(result.settings.get("watch", ()) for result in results.values()),
        _in_order(map(_learners, results.values())),
    )
    labels: dict[str, Any] = {"t": times} | {k: np.array(v, object) for k, v in named.items()}

    def dimensions_of(name: str, axes: int) -> tuple[str, ...]:
        return (*leading, *extra_dimensions(name, axes - len(leading), has_learners, has_head))

    def aligned(result: PointResult) -> Values:
        axis = len(leading) if has_learners else None
        values = _completed(getattr(result, group), result, has_readout, axis)
        own = named_dimensions(result.settings.get("watch", ()), _learners(result))
        for dimension, present in {"t": result.times, **own}.items():
            if values and len(present) and not np.array_equal(np.array(present), labels[dimension]):
                index = {label: place for place, label in enumerate(present)}
                places = [index.get(label, -1) for label in labels[dimension]]
                for name, array in values.items():
                    if dimension in (dimensions := dimensions_of(name, array.ndim)):
                        values[name] = taken(array, np.array(places), dimensions.index(dimension))
        return values

    arrays = stack_padded([*map(aligned, results.values())])
    dimensions = {name: dimensions_of(name, array.ndim - 1) for name, array in arrays.items()}
    sizes = {"t": len(times)}
    for name, array in arrays.items():
        for dimension, size in zip(dimensions[name], array.shape[1:], strict=True):
            sizes[dimension] = max(sizes.get(dimension, 0), size)
    new, variables = _new_names(coordinates, [*sizes, *arrays], results), {}
    for name, array in arrays.items():
        shape = tuple(sizes[dimension] for dimension in dimensions[name])
        if shape != array.shape[1:]:  # a point that lacks this variable has more units, say
            missing = np.subtract((len(array), *shape), array.shape)
            array = np.pad(array, [(0, count) for count in missing], constant_values=np.nan)
        own = (*coordinates, *(new[dimension] for dimension in dimensions[name]))
        variables[new[name]] = own, array.reshape(*grid.shape, *shape)
    return xr.Dataset(
        variables, coordinates | {new[k]: labels.get(k, np.arange(n)) for k, n in sizes.items()}
    )


def _new_names(
    keys: Mapping[str, Any], names: list[str], results: dict[GridPoint, PointResult]
) -> dict[str, str]:
    """Rename the variables and dimensions that clash with one of the grid's `keys`.

    An observable is also renamed if it clashes with such a new name.
    The simulation and the theory get the same names.
    """
    new = {
        name: free_name(name, keys) for name in names if is_built_in(name) or name == HEAD_DIMENSION
    }
    recorded = _in_order(result.simulation | result.theory for result in results.values())
    in_use = {*keys, *(free_name(key, keys) for key in keys if is_built_in(key))}
    for name in sorted(recorded, key=in_use.__contains__):
        if not is_built_in(name):
            new[name] = free_name(name, in_use)
            in_use.add(new[name])
    return new
