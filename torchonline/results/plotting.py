"""Curves from datasets. Matplotlib is imported only when something is drawn."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import xarray as xr

from .._support import arguments
from ..dynamics.variables import LEARNER_DIMENSIONS, SPREAD_SUFFIX, free_name
from .charts import COUNTED_ERRORS, OTHER_ERRORS

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_MARKERS = 40
_COLOURS = 10  # in Matplotlib's cycle
_MARKERS = "os^Dv<>ph*"
_LEGEND_ROWS = 20
_LONGEST_LABEL = 60
MOST_IN_LEGEND = 12  # entries; more would cover the curves
# Beside eps_g: the words in the legend, and a colour that no learner has.
BESIDE_EPS_G = {
    "eps_vote": ("vote", "black"),
    "eps_mean": ("mean weights", "darkgoldenrod"),
    "eps_average": ("averaged", None),
}
_SYMBOLS = {
    "eps_g": r"$\epsilon_g$",
    "eps_test": r"$\epsilon_\mathrm{test}$",
    "eps_train": r"$\epsilon_\mathrm{train}$",
    "eps_watch": r"$\epsilon_g$ on each watched teacher",
    "eps_vote": r"$\epsilon_g$ of the vote",
    "eps_mean": r"$\epsilon_g$ of the mean weights",
    "eps_average": r"$\epsilon_g$ of the averaged weights",
    "cosine_between": "cosine between learners",
    "R_J": "$R_J$",
    "R_BJ": "$R_{BJ}$",
    "R": "$R$",
    "Q": "$Q$",
    "l": "$l$",
    "R_matrix": "$R_{in}$",
    "Q_matrix": "$Q_{ik}$",
    "readout": "$v$",
}


class SweepPoints(NamedTuple):
    """Each sweep point's count of replicas and its failure.

    A NaN may be a replica that the point lacks or one that diverged, and these tell which.
    """

    replicas: xr.DataArray
    failure: xr.DataArray


def plot(
    simulation: xr.Dataset,
    theory: xr.Dataset | None,
    variable: str | None,
    ax: "Axes | None",
    logx: bool,
    logy: bool,
    points: SweepPoints | None = None,
    label: str | None = None,
) -> "Axes":
    """One curve for each combination of the dimensions other than `replica` and `t`."""
    is_default = variable is None
    variable = chosen_variable(variable, simulation)
    curves = list(curves_of(simulation, theory, variable, points))
    if is_default and variable == "eps_g" and (more := _other_errors(simulation, theory, points)):
        curves = [curve._replace(label=curve.label or "student") for curve in curves] + more
    is_ours = ax is None
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.subplots(layout="constrained")[1]
    colour = None  # the next of the axes' cycle
    for number, curve in enumerate(curves):
        name = _as_text(curve.label)
        if label is None:
            _draw(ax, curve, name, number // _COLOURS, curve.colour, logx)
        else:
            name = f"{label}, {name}" if name else str(label)
            colour = _draw(ax, curve, name, number, colour, logx)
    ax.set(xlabel="$t$ = examples / $N$", ylabel=_SYMBOLS.get(variable, _as_text(variable)))
    if logx:
        ax.set_xscale("log")
    if logy:
        ax.set_yscale("log")
    entries = len(ax.get_legend_handles_labels()[1])
    is_crowded = "learner" in simulation.dims and entries > MOST_IN_LEGEND
    if is_crowded or (points is not None and entries > 6):
        _legend_beside(ax, entries, widen=is_ours)
    elif entries:
        ax.legend(frameon=False, ncols=1 + entries // 13, fontsize="small" if entries > 6 else None)
    return ax


def _as_text(words: str) -> str:
    return words.replace("$", r"\$")


def chosen_variable(variable: str | None, simulation: xr.Dataset) -> str:
    present = [str(name) for name in simulation.data_vars]
    counted = [name for name in COUNTED_ERRORS if name in present]
    if variable is None:
        has_eps_g = "eps_g" in present and simulation["eps_g"].notnull().any()
        variable = counted[0] if counted and not has_eps_g else "eps_g"
    if variable in ("eps_g", *COUNTED_ERRORS) and variable not in present:
        fix = f"plot {counted[0]!r}" if counted else "set the Trainer's test_size"
        raise ValueError(
            f"This result has no {variable}; for an error that is counted on inputs, {fix}. "
            f"Its variables are {', '.join(present)}."
        )
    return arguments.choice("variable", variable, present)


class PlotCurve(NamedTuple):
    """One entry of a legend: the replicas' values, and their theory."""

    label: str
    t: np.ndarray
    values: np.ndarray  # [replica, t]
    theory: np.ndarray | None
    colour: str | None = None
    spread: np.ndarray | None = None  # one run's standard deviation around the theory


def _other_errors(
    simulation: xr.Dataset, theory: xr.Dataset | None, points: SweepPoints | None
) -> list[PlotCurve]:
    keys, found = () if points is None else points.failure.dims, []
    for name in OTHER_ERRORS:
        words, colour = BESIDE_EPS_G[name]
        if (variable := free_name(name, keys)) in simulation.data_vars:
            found += [
                curve._replace(
                    label=f"{curve.label}, {words}" if curve.label else words,
                    colour=None if keys else colour,
                )
                for curve in curves_of(simulation, theory, variable, points)
                if curve.t.size
            ]
    return found


def curves_of(
    simulation: xr.Dataset, theory: xr.Dataset | None, variable: str, points: SweepPoints | None
) -> Iterator[PlotCurve]:
    measured = simulation[variable]
    in_theory = "eps_g" if variable == "eps_test" else variable
    others = [name for name in measured.dims if name not in ("replica", "t")]
    keys = others[: 0 if points is None else points.failure.ndim]
    learner, other_learner = (free_name(name, keys) for name in LEARNER_DIMENSIONS)
    labels = {name: [_worded(value) for value in measured[name].values] for name in others}
    t, simulated = measured["t"].values, measured.transpose(*others, "replica", "t").values

    def predicted(name: str) -> np.ndarray | None:
        if theory is None or name not in theory:
            return None
        values = theory[name]
        if points is not None:  # the theory is narrower if the points with most units have none
            values = values.reindex({name: measured[name] for name in others[len(keys) :]})
        return values.transpose(*others, "t").values

    lines, spread = predicted(in_theory), free_name(variable + SPREAD_SUFFIX, keys)
    bands = None if spread in simulation else predicted(spread)

    def label(place: tuple[int, ...]) -> str:
        parts = {k: labels[k][i] for k, i in zip(others, place, strict=False)}
        if other_learner in parts:
            parts[learner] += f" and {parts.pop(other_learner)}"
        return ", ".join(words if k == learner else f"{k}={words}" for k, words in parts.items())

    for point in np.ndindex(simulated.shape[: len(keys)]):
        count, note = simulated.shape[-2], ""
        if points is not None:
            count = int(points.replicas.values[point])
            note = (" (diverged)" if count else " (failed)") if points.failure.values[point] else ""
        is_blank = True
        for rest in np.ndindex(simulated.shape[len(keys) : -2]):
            if other_learner in others and rest[0] >= rest[1]:
                continue  # each pair once
            values = simulated[point + rest][:count]
            line = None if lines is None else lines[point + rest]
            band = None if bands is None else bands[point + rest]
            if points is None and learner not in others:
                yield PlotCurve(label(rest), t, values, line, spread=band)
                continue
            line = None if line is None or np.isnan(line).all() else line
            is_own = ~np.isnan(values).all(0) | (False if line is None else ~np.isnan(line))
            if is_own.any():  # other points or learners may have more times, units or members
                line, band = (None if part is None else part[is_own] for part in (line, band))
                name, is_blank = label(point + rest) + note, False
                yield PlotCurve(name, t[is_own], values[:, is_own], line, spread=band)
        if points is not None and is_blank:
            yield PlotCurve(
                label(point) + (note or " (not defined)"), t[:0], np.empty((1, 0)), None
            )


def _worded(value: Any) -> str:
    words = f"{value:.12g}" if isinstance(value, float) else str(value)
    return words if len(words) <= _LONGEST_LABEL else f"{words[:35]}…{words[-24:]}"


def _draw(ax: "Axes", curve: PlotCurve, label: str, marker: int, colour: Any, logx: bool) -> Any:
    """Draw one curve, and return its colour."""
    shown = _spread_out(curve.t, logx)
    values = curve.values[:, shown]
    error = values.std(0, ddof=1) / len(values) ** 0.5 if len(values) > 1 else None
    # Matplotlib hides a label that starts with an underscore.
    name = f" {label}" if label.startswith("_") else label or "simulation"
    style: dict[str, Any] = {
        "fmt": _MARKERS[marker % len(_MARKERS)],
        "color": colour,
        "markersize": 4,
        "markerfacecolor": "none",
        "elinewidth": 1,
    }
    colour = ax.errorbar(curve.t[shown], values.mean(0), error, label=name, **style)[0].get_color()
    if curve.theory is not None:
        line = np.where(curve.t > 0, curve.theory, np.nan) if logx else curve.theory
        ax.plot(curve.t, line, color=colour, label=None if label else "theory")
        if curve.spread is not None and np.isfinite(curve.spread).any():
            words = None if label else "one run's standard deviation"
            edges = line - curve.spread, line + curve.spread
            ax.fill_between(curve.t, *edges, color=colour, alpha=0.2, linewidth=0, label=words)
    return colour


def _legend_beside(ax: "Axes", entries: int, widen: bool) -> None:
    """Put a long legend beside the axes. `widen` makes room for it on the figure."""
    legend = ax.legend(
        frameon=False,
        ncols=-(-entries // _LEGEND_ROWS),
        fontsize="small",
        loc="upper left",
        bbox_to_anchor=(1, 1),
    )
    if widen:
        figure: Any = ax.figure
        figure.set_figwidth(figure.get_figwidth() + legend.get_window_extent().width / figure.dpi)


def _spread_out(t: np.ndarray, logx: bool) -> np.ndarray:
    """The indices of few enough points that their markers do not hide the theory."""
    candidates = np.flatnonzero(t > 0) if logx else np.arange(len(t))
    if len(candidates) <= 1.5 * _MOST_MARKERS:
        return candidates
    position = np.log(t[candidates]) if logx else t
    wanted = np.linspace(position[0], position[-1], _MOST_MARKERS + 1)
    return candidates[
        np.unique(np.interp(wanted, position, np.arange(len(position))).round().astype(int))
    ]
