"""A plot's legend: what it calls each curve, and where it covers none of them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.legend import Legend

_MOST_IN_LARGE_TYPE, _MOST_INSIDE, _ROWS_BESIDE = 4, 24, 20  # entries
_MOST_INSIDE_OWN_FIGURE = 6  # which can be widened instead
_MOST_COLUMNS_INSIDE = 4
_TALLEST = 0.45  # the share of the axes that the curves may have to give up
_CLEARANCE = 2  # points between a legend and a curve
# "best" follows later changes of the axes, but it overlooks error bars.
_PLACES: Any = ("best", "upper right", "upper left", "lower left", "lower right", "center right")
_HIDDEN = "_nolegend_"


@dataclass(eq=False)
class DrawnCurve:
    """A curve's artists. The first of them keeps this, so that a later plot can rename it."""

    symbol: str  # of its variable
    words: str
    has_users_label: bool
    markers: Any
    line: Any
    band: Any
    name: str | None = None  # in the legend, as it was last set here

    def __post_init__(self) -> None:
        self.first.torchonline_curve = self

    @property
    def first(self) -> Any:
        return self.line if self.markers is None else self.markers

    def rename(self, name: str) -> None:
        """Give the curve one entry. Without a name, each of its parts says what it is."""
        if self.name not in (None, self.first.get_label()):
            return  # the user has renamed it
        parts = {
            "simulation": self.markers,
            "theory": self.line,
            "one run's standard deviation": self.band,
        }
        for usual, artist in parts.items():
            if artist is not None:
                artist.set_label(_HIDDEN if name else usual)
        if name:  # Matplotlib hides a label that starts with an underscore
            self.first.set_label(f" {name}" if name.startswith("_") else name)
        self.name = self.first.get_label()


def name_curves(ax: "Axes") -> list[str]:
    """Label the axes' curves, with their variables if those differ. Returns the variables."""
    artists = (*ax.containers, *ax.lines)
    curves = [x.torchonline_curve for x in artists if hasattr(x, "torchonline_curve")]
    symbols = list(dict.fromkeys(curve.symbol for curve in curves))
    symbols_of: dict[str, set[str]] = {}
    for curve in curves:
        symbols_of.setdefault(curve.words, set()).add(curve.symbol)
    for curve in curves:
        is_unclear = len(symbols_of[curve.words] if curve.has_users_label else symbols) > 1
        curve.rename(", ".join(filter(None, [curve.symbol * is_unclear, curve.words])))
    return symbols


def add_legend(ax: "Axes", owns_figure: bool = False, only: list[str] | None = None) -> None:
    """Put the legend where it covers no curve: inside, above the curves, or beside the axes.

    Args:
        owns_figure: whether the figure may be widened for a long legend.
        only: the entries to show, if not all.
    """
    entries = zip(*ax.get_legend_handles_labels(), strict=True)
    shown = [(_with_line(handle), name) for handle, name in entries if only is None or name in only]
    count = len(shown)

    def legend_with(**options: Any) -> "Legend":
        size = "small" if count > _MOST_IN_LARGE_TYPE else None
        handles, names = [x[0] for x in shown], [x[1] for x in shown]
        return ax.legend(handles, names, frameon=False, fontsize=size, **options)

    if count <= (_MOST_INSIDE_OWN_FIGURE if owns_figure else _MOST_INSIDE):
        for columns in range(1, _MOST_COLUMNS_INSIDE + 1):
            legend = legend_with(ncols=columns, loc="best")
            box = legend.get_window_extent()
            width, height = box.width / ax.bbox.width, box.height / ax.bbox.height
            if width > 1:
                break
            if height < 1 and _moved_to_free_place(ax, legend):
                return
            if height <= _TALLEST and ax.get_autoscaley_on():
                _make_room_above(ax, legend)
                return
    legend = legend_with(ncols=-(-count // _ROWS_BESIDE), loc="upper left", bbox_to_anchor=(1, 1))
    if owns_figure:
        figure: Any = ax.figure
        figure.set_figwidth(figure.get_figwidth() + legend.get_window_extent().width / figure.dpi)


def _with_line(handle: Any) -> Any:
    """The handle of a curve whose one entry stands for its markers and its line."""
    curve = getattr(handle, "torchonline_curve", None)
    has_line = curve is not None and curve.line is not None and curve.line.get_label() == _HIDDEN
    return (curve.line, handle) if has_line else handle  # type: ignore[union-attr]


def _moved_to_free_place(ax: "Axes", legend: "Legend") -> bool:
    for place in _PLACES:
        legend.set_loc(place)
        if not _covers_a_curve(ax, legend.get_window_extent()):
            return True
    legend.set_loc("best")
    return False


def _covers_a_curve(ax: "Axes", legend_box: Any) -> bool:
    from matplotlib.collections import LineCollection, PolyCollection

    box = legend_box.padded(_CLEARANCE * ax.figure.dpi / 72)
    ax.get_ylim()  # which brings the limits, and so `transData`, up to date
    for line in ax.lines:
        if line.get_transform() is ax.transData:  # a line across the axes cannot be avoided
            path = ax.transData.transform_path(line.get_path())
            is_joined = line.get_linestyle() != "None"
            if path.intersects_bbox(box, False) if is_joined else box.count_contains(path.vertices):
                return True
    for bars in ax.collections:
        is_band = isinstance(bars, PolyCollection)
        if (is_band or isinstance(bars, LineCollection)) and bars.get_transform() is ax.transData:
            paths = map(ax.transData.transform_path, bars.get_paths())
            if any(path.intersects_bbox(box, filled=is_band) for path in paths):
                return True
    return False


def _make_room_above(ax: "Axes", legend: "Legend") -> None:
    """Raise the top of the axes in steps. As a data limit, it outlasts later drawing."""
    for _ in range(10):
        top = (ax.transAxes + ax.transData.inverted()).transform([(0.5, 1.05)])
        if not np.isfinite(top).all():
            return
        ax.update_datalim(top, updatex=False)
        ax.autoscale_view(scalex=False)
        if _moved_to_free_place(ax, legend):
            return
