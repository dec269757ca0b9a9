"""The empty figure of an overview. Making axes and ticks is slow, so each thread keeps its last."""

import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_kept = threading.local()


def empty_panels(count: int) -> "Figure":
    """A figure that pyplot does not know of, with `count` axes."""
    import matplotlib

    # As a plain dict, since asking rcParams for the back end would choose one.
    wanted = count, repr(list(dict.items(matplotlib.rcParams)))
    if getattr(_kept, "made_for", None) != wanted or not all(map(_is_plain, _kept.figure.axes)):
        _kept.figure, _kept.made_for = _new_figure(count), wanted
    for ax in _kept.figure.axes:
        _remove_curves(ax)
    return _kept.figure


def _new_figure(count: int) -> "Figure":
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    columns = min(count, 2 if count <= 4 else 3) or 1
    rows = max(1, -(-count // columns))
    figure = Figure(figsize=(4.6 * columns, 3.4 * rows))
    FigureCanvasAgg(figure)  # a lasting canvas remembers the sizes of texts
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
    for index in range(count):
        figure.add_subplot(grid[index])
    return figure


def _is_plain(ax: "Axes") -> bool:
    """Whether `_remove_curves` leaves it as new. A layout engine has moved it."""
    return not ax.get_title() and ax.figure.get_layout_engine() is None


def _remove_curves(ax: "Axes") -> None:
    """`ax.clear()` would make new ticks."""
    for artist in (*ax.lines, *ax.collections, ax.get_legend()):
        if artist is not None:
            artist.remove()
    ax.containers.clear()
    ax.set_prop_cycle(None)
    ax.relim()
    ax.set_xlim(0, 1, auto=True)
    ax.set_ylim(0, 1, auto=True)
