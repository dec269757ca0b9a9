"""Joins the points' outcomes into one result, padded with NaN."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from ..dynamics.variables import (
    Values,
    extra_dimensions,
    free_name,
    is_built_in,
    is_per_learner,
    student_key,
)
from ..results.datasets import named_dimensions
from ..results.result import SweepResult
from ..training.history import with_axes
from .grid import Grid, Point
from .outcome import Outcome

_UNFINISHED = Outcome(failure="The sweep was interrupted before this point ended.")
_LONE_LEARNER = "student"  # the label of a student without a name, where other points have names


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
            "error_estimate": float(np.max([part["error_estimate"] for part in theories])),
        }
        if errors := [x["std_error_estimate"] for x in theories if "std_error_estimate" in x]:
            theory.attrs["std_error_estimate"] = float(np.max(errors))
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


def _learners(outcome: Outcome) -> list[str]:
    return outcome.settings.get("learners", [_LONE_LEARNER] if outcome.settings else [])


def _in_order(lists: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(name for names in lists for name in names))


def _aligned(outcomes: dict[Point, Outcome], group: str, has_learners: bool) -> dict[Point, Values]:
    """Each point's variables, with as many axes as at any point and with a fixed readout too."""
    each = {point: dict(getattr(outcome, group)) for point, outcome in outcomes.items()}
    any_trains_readout = any("readout" in values for values in each.values())
    for point, values in each.items():
        settings = outcomes[point].settings
        if any_trains_readout and values:
            _add_fixed_readouts(values, settings)
        if has_learners and "learners" not in settings:
            for name in filter(is_per_learner, values):
                values[name] = np.expand_dims(values[name], 2 if group == "simulation" else 1)
    with_state = [values for values in each.values() if "rule_state" in values]
    axes = max((values["rule_state"].ndim for values in with_state), default=0)
    for values in with_state:
        values["rule_state"] = with_axes(values["rule_state"], axes)
    return each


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
    grid: Grid, outcomes: dict[Point, Outcome], group: str, coordinates: dict[str, Any]
) -> xr.Dataset:
    """Times, learners and watched teachers line up by their labels; the rest by position."""
    times = np.unique(np.concatenate([outcome.times for outcome in outcomes.values()]))
    has_learners = any("learners" in outcome.settings for outcome in outcomes.values())
    named = named_dimensions(
        _in_order(outcome.settings.get("watch", ()) for outcome in outcomes.values()),
        _in_order(map(_learners, outcomes.values())),
    )
    leading = ("replica", "t") if group == "simulation" else ("t",)

    dimensions: dict[str, tuple[str, ...]] = {}
    sizes = {"t": len(times)} | {dimension: len(names) for dimension, names in named.items()}
    each = _aligned(outcomes, group, has_learners)
    for values in each.values():
        for name, array in values.items():
            extra = extra_dimensions(name, array.ndim - len(leading), has_learners)
            dimensions[name] = (*leading, *extra)
            for dimension, size in zip(dimensions[name], array.shape, strict=True):
                sizes[dimension] = max(sizes.get(dimension, 0), size)

    arrays = {
        name: np.full((*grid.shape, *(sizes[dimension] for dimension in own)), np.nan)
        for name, own in dimensions.items()
    }
    for point, outcome in outcomes.items():
        present = named_dimensions(outcome.settings.get("watch", ()), _learners(outcome))
        by_label: dict[str, Any] = {"t": np.searchsorted(times, outcome.times)}
        by_label |= {k: [named[k].index(name) for name in names] for k, names in present.items()}
        for name, array in each[point].items():
            own = zip(dimensions[name], array.shape, strict=True)
            index: list[Any] = [by_label.get(dimension, range(size)) for dimension, size in own]
            arrays[name][point.place][np.ix_(*index)] = array

    labels: dict[str, Any] = {"t": times}
    for dimension in _in_order(dimensions.values()):
        names = named.get(dimension)
        labels.setdefault(
            dimension, np.arange(sizes[dimension]) if names is None else np.array(names, object)
        )
    new = _new_names(coordinates, [*labels, *dimensions], outcomes)
    variables = {
        new[name]: ((*coordinates, *(new[dimension] for dimension in own)), arrays[name])
        for name, own in dimensions.items()
    }
    return xr.Dataset(variables, coordinates | {new[name]: labels[name] for name in labels})


def _new_names(
    keys: Mapping[str, Any], names: list[str], outcomes: dict[Point, Outcome]
) -> dict[str, str]:
    """A key such as "readout" is older than the variable of that name, and keeps it.

    An observable gives way to both, in the same way in simulation and theory.
    """
    new = {name: free_name(name, keys) for name in names if is_built_in(name)}
    recorded = _in_order(outcome.simulation | outcome.theory for outcome in outcomes.values())
    taken = {*keys, *(free_name(key, keys) for key in keys if is_built_in(key))}
    for name in sorted(recorded, key=taken.__contains__):
        if not is_built_in(name):
            new[name] = free_name(name, taken)
            taken.add(new[name])
    return new
