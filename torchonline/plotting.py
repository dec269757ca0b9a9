"""Curves from datasets. Matplotlib is imported only when something is drawn."""

import itertools
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from . import arguments

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_MARKERS = 40
_SYMBOLS = {
    "eps_g": r"$\epsilon_g$",
    "eps_test": r"$\epsilon_\mathrm{test}$",
    "eps_watch": r"$\epsilon_g$ on each watched teacher",
    "R_J": "$R_J$",
    "R_BJ": "$R_{BJ}$",
    "R": "$R$",
    "Q": "$Q$",
    "l": "$l$",
    "R_matrix": "$R_{in}$",
    "Q_matrix": "$Q_{ik}$",
}


def plot(
    simulation: xr.Dataset,
    theory: xr.Dataset | None,
    variable: str,
    ax: "Axes | None",
    logx: bool,
    logy: bool,
) -> "Axes":
    """One curve for each combination of the dimensions other than `replica` and `t`."""
    arguments.choice("variable", variable, [str(name) for name in simulation.data_vars])
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.subplots(layout="constrained")[1]
    measured = simulation[variable]
    predicted = (
        None if theory is None else theory.get("eps_g" if variable == "eps_test" else variable)
    )
    others = [name for name in measured.dims if name not in ("replica", "t")]
    for place in itertools.product(*(range(measured.sizes[name]) for name in others)):
        index = dict(zip(others, place, strict=True))
        label = ", ".join(f"{name}={measured[name].values[i]}" for name, i in index.items())
        line = None if predicted is None else predicted.isel(index)
        _draw(ax, measured.isel(index), line, label.replace("$", r"\$"), logx)
    ax.set(xlabel="$t$ = examples / $N$", ylabel=_SYMBOLS.get(variable, variable))
    if logx:
        ax.set_xscale("log")
    if logy:
        ax.set_yscale("log")
    entries = len(ax.get_legend_handles_labels()[1])
    ax.legend(frameon=False, ncols=1 + entries // 13, fontsize="small" if entries > 6 else None)
    return ax


def _draw(
    ax: "Axes", measured: xr.DataArray, line: xr.DataArray | None, label: str, logx: bool
) -> None:
    t, values = measured.t.values, measured.transpose("replica", "t").values
    shown = _spread_out(t, logx)
    values = values[:, shown]
    error = values.std(0, ddof=1) / len(values) ** 0.5 if len(values) > 1 else None
    # Matplotlib hides a label that starts with an underscore.
    name = f" {label}" if label.startswith("_") else label or "simulation"
    style: dict[str, Any] = {
        "fmt": "o",
        "markersize": 4,
        "markerfacecolor": "none",
        "elinewidth": 1,
    }
    points = ax.errorbar(t[shown], values.mean(0), error, label=name, **style)
    if line is not None:
        line = line.where(line.t > 0) if logx else line
        ax.plot(t, line.values, color=points[0].get_color(), label=None if label else "theory")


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


def overview(simulation: xr.Dataset, theory: xr.Dataset | None) -> "Figure":
    """The main variables side by side, on a figure that pyplot does not know of."""
    from matplotlib.figure import Figure

    names = [
        name for name in ("eps_g", "R_J", "Q", "R", "eps_test", "eps_watch") if name in simulation
    ]
    columns = min(len(names), 2 if len(names) <= 4 else 3) or 1
    rows = max(1, -(-len(names) // columns))
    figure = Figure(figsize=(4.6 * columns, 3.4 * rows))
    grid = figure.add_gridspec(
        rows,
        columns,
        left=0.17 / columns,
        right=0.98,
        top=0.96,
        bottom=0.16 / rows,
        wspace=0.27,
        hspace=0.27,
    )
    for index, name in enumerate(names):
        plot(simulation, theory, name, figure.add_subplot(grid[index]), False, False)
    return figure
