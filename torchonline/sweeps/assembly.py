"""Joins the points' outcomes into one result, padded with NaN."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from ..dynamics.observables import Values, extra_dimensions
from ..results.result import SweepResult
from ..training.history import with_axes
from .grid import Grid, Point
from .outcome import Outcome

_UNFINISHED = Outcome(failure="The sweep was interrupted before this point ended.")


def assemble(
    grid: Grid, outcomes: Mapping[Point, Outcome], seed: int, log_dir: Path | None
) -> SweepResult:
    ordered = {point: outcomes.get(point, _UNFINISHED) for point in grid.points}
    coordinates = {key: np.array(labels) for key, labels in grid.labels.items()}

    def each(read: Callable[[Outcome], str]) -> xr.DataArray:
        table = np.array([read(outcome) for outcome in ordered.values()], object)
        return xr.DataArray(table.reshape(grid.shape), coordinates, list(coordinates))

    theories = [outcome.theory_attributes for outcome in ordered.values() if outcome.theory]
    simulation, theory = _joined(grid, ordered, "simulation", coordinates), None
    if theories:
        theory = _joined(grid, ordered, "theory", coordinates)
        theory.attrs = {
            "method": ", ".join(dict.fromkeys(part["method"] for part in theories)),
            "error_estimate": max(part["error_estimate"] for part in theories),
        }
    return SweepResult(
        simulation=simulation,
        theory=theory,
        theory_note=each(lambda outcome: outcome.theory_note),
        engine=each(lambda outcome: outcome.settings.get("engine", "")),
        backend=each(lambda outcome: outcome.settings.get("backend", "")),
        seed=seed,
        log_dir=log_dir,
        settings=[outcome.settings for outcome in ordered.values()],
        failure=each(lambda outcome: outcome.failure),
    )


def _aligned(outcomes: dict[Point, Outcome], group: str) -> dict[Point, Values]:
    """Each point's variables, with as many axes as at any point and with a fixed readout too."""
    each = {point: dict(getattr(outcome, group)) for point, outcome in outcomes.items()}
    axes = max(
        (values["rule_state"].ndim for values in each.values() if "rule_state" in values), default=0
    )
    any_trains_readout = any("readout" in values for values in each.values())
    for point, values in each.items():
        if "rule_state" in values:
            values["rule_state"] = with_axes(values["rule_state"], axes)
        fixed = outcomes[point].settings.get("student.readout")
        if any_trains_readout and values and fixed is not None:
            values.setdefault("readout", 0 * values["Q"][..., None] + fixed)
    return each


def _joined(
    grid: Grid, outcomes: dict[Point, Outcome], group: str, coordinates: dict[str, Any]
) -> xr.Dataset:
    """Times and watched teachers line up by their labels; the other dimensions by position."""
    times = np.unique(np.concatenate([outcome.times for outcome in outcomes.values()]))
    names = (name for outcome in outcomes.values() for name in outcome.settings.get("watch", ()))
    watched = list(dict.fromkeys(names))
    leading = ("replica", "t") if group == "simulation" else ("t",)

    dimensions: dict[str, tuple[str, ...]] = {}
    sizes = {"t": len(times), "watched": len(watched)}
    each = _aligned(outcomes, group)
    for values in each.values():
        for name, array in values.items():
            dimensions[name] = (*leading, *extra_dimensions(name, array.ndim - len(leading)))
            for dimension, size in zip(dimensions[name], array.shape, strict=True):
                sizes[dimension] = max(sizes.get(dimension, 0), size)

    arrays = {
        name: np.full((*grid.shape, *(sizes[dimension] for dimension in own)), np.nan)
        for name, own in dimensions.items()
    }
    for point, outcome in outcomes.items():
        by_label = {
            "t": np.searchsorted(times, outcome.times),
            "watched": [watched.index(name) for name in outcome.settings.get("watch", ())],
        }
        for name, array in each[point].items():
            own = zip(dimensions[name], array.shape, strict=True)
            index: list[Any] = [by_label.get(dimension, range(size)) for dimension, size in own]
            arrays[name][point.place][np.ix_(*index)] = array

    labels: dict[str, Any] = {"t": times}
    for dimension in (dimension for own in dimensions.values() for dimension in own):
        labels.setdefault(dimension, np.arange(sizes[dimension]))
    if "watched" in labels:
        labels["watched"] = np.array(watched, object)
    # A key such as "readout" is older than the variable of that name, and keeps it.
    variables = {
        name + "_" * (name in coordinates): ((*coordinates, *own), arrays[name])
        for name, own in dimensions.items()
    }
    return xr.Dataset(variables, coordinates | labels)
