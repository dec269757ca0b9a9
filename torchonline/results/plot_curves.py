"""Which curves a plot has, with their numbers and the words for the legend."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from .._support import arguments
from ..dynamics.variables import (
    COUNTED_ERRORS,
    LEARNER_DIMENSIONS,
    STD_SUFFIX,
    error_name,
    free_name,
)
from .replica_means import ResultVariables

_LONGEST_LABEL = 60
# Beside eps_g: the words in the legend, and a colour that no learner has.
BESIDE_EPS_G = {
    "eps_vote": ("vote", "black"),
    "eps_mean": ("mean weights", "darkgoldenrod"),
    "eps_average": ("averaged", None),
}


class PlotCurve(NamedTuple):
    """One entry of a legend: the replicas' mean, and its theory."""

    variable: str
    label: str
    x: np.ndarray
    mean: np.ndarray | None
    sem: np.ndarray | None = None
    theory: np.ndarray | None = None
    std: np.ndarray | None = None  # one run's standard deviation around the theory
    colour: str | None = None

    def at(self, index: np.ndarray) -> "PlotCurve":
        """The curve at some of its x."""
        return PlotCurve._make(x[index] if isinstance(x, np.ndarray) else x for x in self)


def chosen_variable(variable: str | None, result: ResultVariables) -> str:
    present = result.names()
    counted = [name for name in COUNTED_ERRORS if name in present]
    if variable is None:
        has_eps_g = "eps_g" in present and result.simulation["eps_g"].notnull().any()
        variable = counted[0] if counted and not has_eps_g else "eps_g"
    if variable in ("eps_g", *COUNTED_ERRORS) and variable not in present:
        fix = f"plot {counted[0]!r}" if counted else "set the Trainer's test_size"
        raise ValueError(
            f"This result has no {variable}; for an error that is counted on inputs, {fix}. "
            f"Its variables are {', '.join(present)}."
        )
    if variable not in present and str(variable).removesuffix(STD_SUFFIX) in present:
        raise ValueError(f"This result has no {variable}, which needs fluctuations=True.")
    return arguments.choice("variable", variable, present)


def default_curves(result: ResultVariables, x: str) -> list[PlotCurve]:
    """The main error, and the other errors that are to be compared with it."""

    def defined(name: str) -> list[PlotCurve]:
        own = free_name(name, result.keys)
        if own not in result.simulation.data_vars or result.simulation[own].isnull().all():
            return []
        return [curve for curve in curves_of(result, own, x) if curve.x.size]

    variable = chosen_variable(None, result)
    curves = list(curves_of(result, variable, x))
    others = [
        curve._replace(
            variable=variable,
            label=f"{curve.label}, {words}" if curve.label else words,
            colour=None if {*result.keys} - {x} else colour,
        )
        for name, (words, colour) in (BESIDE_EPS_G.items() if variable != "eps_train" else ())
        for curve in defined(name)
    ]
    if others:
        curves = [curve._replace(label=curve.label or "student") for curve in curves] + others
    return curves if variable == "eps_train" else curves + defined("eps_train")


def curves_of(result: ResultVariables, variable: str, x: str = "t") -> Iterator[PlotCurve]:
    """A curve for each combination of the other dimensions. Against a key, t is the last time."""
    mean, sem, is_recorded = result.measured(variable) or (None, None, None)
    theory = result.predicted(variable)
    if theory is None:  # an error that is counted on test inputs estimates the exact one
        theory = result.predicted(error_name(variable.removesuffix("_test")))
    spread = free_name(variable + STD_SUFFIX, result.keys)
    band = None if spread in result.simulation else result.predicted(spread)
    first = theory if mean is None else mean
    if first is None:
        raise ValueError(f"{variable} cannot be drawn, since it does not hold numbers.")

    keys = [key for key in result.keys if key != x]
    others = [*keys, *(str(name) for name in first.dims if name not in (*result.keys, "t"))]
    learner, other_learner = (free_name(name, result.keys) for name in LEARNER_DIMENSIONS)
    words = {name: short_labels(result.labels(name)) for name in others}
    along, shape = result.labels(x), [first.sizes[name] for name in others]

    def arranged(values: xr.Variable | None) -> np.ndarray | None:
        if values is None:
            return None
        return (values if x == "t" else values.isel(t=-1)).transpose(*others, x).values

    def label(place: tuple[int, ...]) -> str:
        parts = {k: words[k][i] for k, i in zip(others, place, strict=False)}
        if other_learner in parts:
            parts[learner] += f" and {parts.pop(other_learner)}"
        return ", ".join(text if k == learner else f"{k}={text}" for k, text in parts.items())

    arrays, recorded = [arranged(part) for part in (mean, sem, theory, band)], arranged(is_recorded)
    for point in np.ndindex(*shape[: len(keys)]):
        note, is_blank = _failure_note(result, dict(zip(keys, point, strict=True))), True
        for rest in np.ndindex(*shape[len(keys) :]):
            if other_learner in others and rest[0] >= rest[1]:
                continue  # each pair once
            place = point + rest
            own: list[Any] = [None if array is None else array[place] for array in arrays]
            curve = PlotCurve(variable, label(place) + note, along, *own)
            if result.points is not None or learner in others:
                curve = _without_padding(curve, False if recorded is None else recorded[place], x)
            if curve.x.size:
                is_blank = False
                yield curve
        if result.points is not None and is_blank:
            name = (label(point) + (note or " (not defined)")).lstrip()
            yield PlotCurve(variable, name, along[:0], np.empty(0))


def _failure_note(result: ResultVariables, place: dict[str, int]) -> str:
    """The end of a curve's label, if all of the sweep's points at this `place` have a failure."""
    if result.points is None:
        return ""
    replicas, failure = (table.variable.isel(place).values for table in result.points)
    if not np.all(failure != ""):
        return ""
    return " (diverged)" if replicas.any() else " (failed)"


def _without_padding(curve: PlotCurve, is_recorded: np.ndarray | bool, x: str) -> PlotCurve:
    """Leave out the times, units and members that only other points or learners have."""
    is_predicted = np.zeros(len(curve.x), bool) if curve.theory is None else ~np.isnan(curve.theory)
    if not is_predicted.any():
        curve = curve._replace(theory=None, std=None)
    is_own = is_recorded | is_predicted
    if x != "t":  # a point without a number leaves a gap in the line
        is_own[:] = is_own.any()
    return curve.at(is_own)


def short_labels(labels: np.ndarray) -> list[str]:
    """Labels as short text. Numbers get three digits, or as many as tell them apart."""
    if labels.dtype.kind == "f":
        return [_rounded(value, labels) for value in labels]
    return [x if len(x) <= _LONGEST_LABEL else f"{x[:35]}…{x[-24:]}" for x in map(str, labels)]


def _rounded(value: float, among: np.ndarray) -> str:
    if not np.isfinite(value):
        return str(value)
    allowed = 0.1 * np.abs(among[np.isfinite(among) & (among != value)] - value).min(initial=np.inf)
    exact = float(f"{value:.12g}")
    was_typed = exact == float(f"{value:.5g}") or exact.is_integer()  # such as 0.03125 or 131072
    choices = (float(f"{value:.{digits}g}") for digits in range(12 if was_typed else 3, 18))
    rounded = next(choice for choice in choices if abs(choice - value) <= allowed)
    return repr(rounded).removesuffix(".0")
