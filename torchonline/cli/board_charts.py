"""The charts of the board's first tab: which logged curves each has, and how it is drawn."""

import io
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import TABLEAU_COLORS
from matplotlib.figure import Figure

from ..dynamics.variables import BUILT_IN_ERROR, error_name, is_built_in
from ..results.charts import GAP, MAIN_VARIABLES, variable_of
from ..results.plot_curves import PlotCurve
from ..results.plotting import draw

COLOURS = [str(colour) for colour in TABLEAU_COLORS.values()]  # one for each curve of a chart
_MOST_PARTS_FIRST = 4  # of one variable; a large sweep's other parts come after all else
_FLATTENING = 30  # the ratio of two curves' heights at which the lower one would look flat
_BY_CHANCE = 2  # standard errors


class LoggedCurve(NamedTuple):
    """A tag of the run in `folder`, in its simulation and its theory."""

    folder: str
    tag: str


class Chart(NamedTuple):
    """One variable of a run or a sweep, or a part of its curves if they are many."""

    folder: str
    variable: str
    curves: list[LoggedCurve]
    labels: list[str]
    part: int
    parts: int


class CurvePoints(NamedTuple):
    """What is logged for one curve. Each is `[2, points]`: the times, and the values."""

    simulation: np.ndarray
    theory: np.ndarray
    gap: np.ndarray

    @property
    def has_diverged(self) -> bool:
        return not np.isfinite(self.simulation[1, -1:]).all()


def chart_rows(tags: Mapping[str, Iterable[str]]) -> list[list[Chart]]:
    """A row of charts for each variable, errors first. `tags` are by run folder, in their order."""
    found: dict[tuple[str, str], list[LoggedCurve]] = defaultdict(list)
    for folder, own in tags.items():
        path = PurePath(folder)
        shown_as = str(path.parent) if "=" in path.name else folder  # a sweep's points go together
        for tag in own:
            if not tag.startswith(f"{GAP}/"):
                found[shown_as, _chart_variable(tag)].append(LoggedCurve(folder, tag))

    rows = defaultdict(list)
    for (folder, variable), curves in found.items():
        curves.sort(key=_curve_order)
        has_one_tag = all(curve.tag == variable for curve in curves)
        labels = [_label(curve, folder, has_one_tag) for curve in curves]
        starts = range(0, len(curves), len(COLOURS))
        for part, start in enumerate(starts):
            own_part = slice(start, start + len(COLOURS))
            chart = Chart(folder, variable, curves[own_part], labels[own_part], part, len(starts))
            rows[part // _MOST_PARTS_FIRST, *_row_order(variable)].append(chart)
    return [sorted(rows[key], key=lambda chart: chart.part) for key in sorted(rows)]


def _chart_variable(tag: str) -> str:
    """The variable whose chart has this tag. The errors of one function share a chart."""
    name = variable_of(tag)
    stem = re.sub(r"(?<=.)_(test|train|vote|mean|average)$", "", name)
    return error_name(stem) if stem == BUILT_IN_ERROR or not is_built_in(stem) else name


def _row_order(variable: str) -> tuple[int, str]:
    """The order of the rows: eps_g, R_J, Q, R, the users' variables, and the rest."""
    if variable in MAIN_VARIABLES:
        return MAIN_VARIABLES.index(variable), ""
    return len(MAIN_VARIABLES) + is_built_in(variable), variable


def _curve_order(curve: LoggedCurve) -> tuple[object, ...]:
    """Point by point: a group's own errors, then the chart's variable, then the rest."""
    is_beside = variable_of(curve.tag) != _chart_variable(curve.tag)
    return _by_numbers(curve.folder), "/" in curve.tag, is_beside, _by_numbers(curve.tag)


def _by_numbers(text: str) -> list[str | float]:
    """A key that sorts `K=3` before `K=10`."""
    parts = re.split(r"(-?\d+(?:\.\d+)?(?:e[-+]?\d+)?)", text)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]


def _label(curve: LoggedCurve, chart_folder: str, has_one_tag: bool) -> str:
    point = "" if curve.folder == chart_folder else PurePath(curve.folder).name
    return ": ".join(filter(None, [point, "" if has_one_tag else curve.tag]))


def chart_figure(variable: str, curves: Sequence[CurvePoints]) -> Figure:
    """The simulation as markers on the theory's line, above their gap if that is logged."""
    figure, has_gap = Figure(figsize=(4.2, 3.5)), any(curve.gap.size for curve in curves)
    margins = {"left": 0.18, "right": 0.97, "top": 0.93, "bottom": 0.13, "hspace": 0.08}
    heights = [3, 1] if has_gap else [1]
    figure.subplots(len(heights), sharex=True, height_ratios=heights, gridspec_kw=margins)
    ax, lowest = figure.axes[0], figure.axes[-1]

    drawn = []
    for (simulation, theory, gap), colour in zip(curves, COLOURS, strict=False):
        if simulation.size:  # markers are spread over the theory's times, which are all known
            times = np.union1d(simulation[0], theory[0])
            means = np.full(len(times), np.nan)
            means[np.searchsorted(times, simulation[0])] = simulation[1]
            drawn.append(PlotCurve(variable, "", times, means, colour=colour))
        if theory.size:
            line = colour if len(curves) > 1 else "black"
            drawn.append(PlotCurve(variable, "", theory[0], None, theory=theory[1], colour=line))
        if gap.size:
            lowest.plot(*gap, color=colour, linewidth=0.8)
    draw(ax, drawn, None, {"linewidth": 1, "marker": "o", "markersize": 5, "markeredgewidth": 0.8})
    _scale_to_show_all(ax, curves)
    if has_gap:
        lowest.axhspan(-_BY_CHANCE, _BY_CHANCE, color="0.9", zorder=0)
        reach = max(2 * _BY_CHANCE, *map(abs, lowest.get_ylim()))
        lowest.set(xlabel=ax.get_xlabel(), ylabel="gap", ylim=(-reach, reach))
        ax.set_xlabel("")
    ax.set_title(_note(curves), loc="right", size="small", pad=3)
    return figure


def _scale_to_show_all(ax: Axes, curves: Sequence[CurvePoints]) -> None:
    """Keep a high curve from flattening the others: cut it off if it diverged, or take logs."""
    sound: list[np.ndarray] = []
    diverged: list[np.ndarray] = []
    for curve in curves:
        values = np.concatenate([curve.simulation[1], curve.theory[1]])
        if (finite := values[np.isfinite(values)]).any():
            (diverged if curve.has_diverged else sound).append(finite)
    if not sound:
        return
    heights, values = [abs(x).max() for x in sound], np.concatenate(sound)
    if max(heights) > _FLATTENING * min(heights):
        if values.min() > 0:
            ax.set_yscale("log")
        else:
            ax.set_yscale("symlog", linthresh=min(heights))
    if any(abs(x).max() > _FLATTENING * max(heights) for x in diverged):
        ax.dataLim.intervaly = values.min(), values.max()
        ax.autoscale(axis="y")


def _note(curves: Sequence[CurvePoints]) -> str:
    """The words above a chart that say why markers or lines are missing."""
    if any(curve.has_diverged for curve in curves):
        return "a curve has diverged or is undefined"
    if not any(np.isfinite(curve.theory[1]).any() for curve in curves):
        return "no theory"
    for simulation, theory, _ in curves:
        if simulation.size and theory.size and simulation[0, -1] < theory[0, -1]:
            return f"simulated to $t$ = {simulation[0, -1]:g} of {theory[0, -1]:g}"
    return ""


def chart_svg(variable: str, curves: Sequence[CurvePoints]) -> bytes:
    with matplotlib.rc_context({"text.usetex": False}):  # LaTeX may not be installed
        chart_figure(variable, curves).savefig(svg := io.BytesIO(), format="svg")
    return svg.getvalue()
