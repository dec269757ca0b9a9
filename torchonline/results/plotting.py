"""Draws a result's curves. Matplotlib is imported only when something is drawn."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ..dynamics.variables import ERROR_SUFFIX, STD_SUFFIX
from .legends import DrawnCurve, add_legend, name_curves
from .plot_curves import PlotCurve, chosen_variable, curves_of, default_curves, short_labels
from .replica_means import ResultVariables

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_MARKERS = 40
_COLOURS = 10  # in Matplotlib's cycle
_MARKERS = "os^Dv<>ph*"
_USUAL_MARKERS: dict[str, Any] = {
    "linestyle": "none",
    "markersize": 4,
    "markerfacecolor": "none",
    "elinewidth": 1,
}
_OF_ERROR_BARS = ("ecolor", "elinewidth", "capsize", "capthick", "barsabove", "errorevery")
_OF_MARKERS = ("mark", "fillstyle")  # how the names of such properties begin
_OF_THE_LINE = ("linestyle", "linewidth", "dash", "drawstyle", "solid_", "gapcolor")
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
_DERIVED = {STD_SUFFIX: "standard deviation", ERROR_SUFFIX: "numerical error"}


def plot(
    result: ResultVariables,
    variable: str | None,
    ax: "Axes | None",
    x: str,
    logx: bool,
    logy: bool,
    label: str | None,
    style: Mapping[str, Any],
) -> "Axes":
    """`Result.plot`. Bad arguments raise before a figure is made."""
    if not isinstance(x, str) or x not in ("t", *result.keys):
        keys = ", ".join(map(repr, result.keys))
        choices = f"or a key of the sweep ({keys})" if keys else "since this result is no sweep"
        raise ValueError(f"x must be 't', {choices}; got {x!r}.")
    curves, style = chosen_curves(result, variable, x), _checked_style(style)
    owns_figure, ax = ax is None, _axes(ax)
    if logx:
        ax.set_xscale("log")
    draw(ax, curves, label, style)
    if logy:
        ax.set_yscale("log")
    if x != "t":
        (last,) = short_labels(result.labels("t")[-1:])
        ax.set(xlabel=_with_plain_dollars(x), ylabel=f"{ax.get_ylabel()} at $t$ = {last}")
    add_legend(ax, owns_figure)
    return ax


def _axes(given: Any) -> "Axes":
    """The given axes, or for None those of a new figure."""
    from matplotlib.axes import Axes

    if given is None:
        import matplotlib.pyplot as plt

        return plt.subplots(layout="constrained")[1]
    if not isinstance(given, Axes):
        raise TypeError(
            f"ax must be one Matplotlib Axes, such as axes[0]; got a {type(given).__name__}."
        )
    return given


def chosen_curves(result: ResultVariables, variable: str | None, x: str = "t") -> list[PlotCurve]:
    if variable is None:
        return default_curves(result, x)
    return list(curves_of(result, chosen_variable(variable, result), x))


def draw(ax: "Axes", curves: list[PlotCurve], label: str | None, style: Mapping[str, Any]) -> None:
    """Draw and name the curves, and label the axes for curves against time."""
    colour = style.get("color")  # None is the next of the axes' cycle
    has_one_colour = label is not None or colour is not None
    for number, curve in enumerate(curves):
        marker = _MARKERS[(number if has_one_colour else number // _COLOURS) % len(_MARKERS)]
        own = {"marker": marker, **style, "color": colour if has_one_colour else curve.colour}
        colour, *artists = _draw_curve(ax, curve, own)
        words = ", ".join(
            filter(None, ["" if label is None else str(label), _with_plain_dollars(curve.label)])
        )
        DrawnCurve(_symbol(curve.variable), words, label is not None, *artists)
    ax.set(xlabel="$t$ = examples / $N$", ylabel=", ".join(name_curves(ax)))


def _checked_style(style: Mapping[str, Any]) -> dict[str, Any]:
    """The style under Matplotlib's full names, such as `linewidth` for `lw`."""
    from matplotlib.cbook import normalize_kwargs
    from matplotlib.lines import Line2D

    style = normalize_kwargs(dict(style), Line2D)
    of_lines = {name: value for name, value in style.items() if name not in _OF_ERROR_BARS}
    if unknown := [name for name in of_lines if not hasattr(Line2D, f"set_{name}")]:
        raise TypeError(
            f"plot has no argument {unknown[0]!r}. Besides its own it takes the style of a "
            "Matplotlib line or error bar, such as color, linestyle, marker or capsize."
        )
    Line2D([], [], **of_lines)  # which refuses a bad value
    return style


def _symbol(variable: str) -> str:
    for suffix, words in _DERIVED.items():
        if variable.endswith(suffix) and (stem := variable.removesuffix(suffix)) in _SYMBOLS:
            return f"{words} of {_SYMBOLS[stem]}"
    return _SYMBOLS.get(variable, _with_plain_dollars(variable))


def _with_plain_dollars(words: str) -> str:
    """The words, kept from being read as a formula."""
    return words.replace("$", r"\$")


def _draw_curve(ax: "Axes", curve: PlotCurve, style: dict[str, Any]) -> tuple[Any, Any, Any, Any]:
    """Returns the curve's colour, and its markers, line and band. Those that it lacks are None."""

    def style_without(*beginnings: str) -> dict[str, Any]:
        return {name: value for name, value in style.items() if not name.startswith(beginnings)}

    curve, are_names = _in_order(curve, ax.get_xscale() == "log")
    if are_names and len(curve.x) > 1:
        ax.set_xmargin(0.5 / (len(curve.x) - 1))
    markers = line = band = None
    if curve.mean is not None:
        shown = slice(None) if are_names else _spread_out(curve.x, ax.get_xscale() == "log")
        sem = None if curve.sem is None or np.isnan(curve.sem).all() else curve.sem[shown]
        own = _USUAL_MARKERS | (style if curve.theory is None else style_without(*_OF_THE_LINE))
        markers = ax.errorbar(curve.x[shown], curve.mean[shown], sem, **own)
        style = style | {"color": markers[0].get_color()}
    if curve.theory is not None:
        # A value without a neighbour would not show as part of a line, so it gets a dash.
        is_known = np.pad(np.isfinite(curve.theory), 1)
        is_alone = is_known[1:-1] & (are_names | ~(is_known[:-2] | is_known[2:]))
        own = style_without(*_OF_MARKERS, *_OF_ERROR_BARS)
        if is_alone.any():
            own |= {"marker": "_", "markersize": 14, "markevery": is_alone}
        if are_names:
            own["linestyle"] = "none"
        (line,) = ax.plot(curve.x, curve.theory, **own)
        style = style | {"color": line.get_color()}
        if curve.std is not None and np.isfinite(curve.std).any():
            edges = curve.x, curve.theory - curve.std, curve.theory + curve.std
            fill, width = (ax.vlines, 14) if are_names else (ax.fill_between, 0)
            band = fill(*edges, color=style["color"], alpha=0.2, linewidth=width)
    return style["color"], markers, line, band


def _in_order(curve: PlotCurve, is_log: bool) -> tuple[PlotCurve, bool]:
    """The curve along a rising x that the axis can show, and whether its x are names."""
    if curve.x.dtype.kind not in "iuf":
        return curve._replace(
            x=np.array([*map(_with_plain_dollars, short_labels(curve.x))], str)
        ), True
    order = np.argsort(curve.x, kind="stable")
    order = order[np.isfinite(curve.x[order]) & ((curve.x[order] > 0) | (not is_log))]
    return curve.at(order), False


def _spread_out(x: np.ndarray, is_log: bool) -> np.ndarray | slice:
    """The indices of few enough points that their markers do not hide the theory."""
    if len(x) <= 1.5 * _MOST_MARKERS:
        return slice(None)
    position = np.log(x) if is_log else x
    wanted = np.linspace(position[0], position[-1], _MOST_MARKERS + 1)
    return np.unique(np.interp(wanted, position, np.arange(len(x))).round().astype(int))
