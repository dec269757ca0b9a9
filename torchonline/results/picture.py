"""`curves.png`, the picture in the folder of a run or a sweep."""

import io
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xarray as xr

from .._support.files import write_atomically
from .._support.messages import warn
from ..dynamics.variables import COUNTED_ERRORS, ERROR_SUFFIX, LEARNER_DIMENSIONS, is_built_in
from . import own_files
from .charts import MAIN_VARIABLES
from .legends import add_legend
from .plot_curves import BESIDE_EPS_G, chosen_variable, curves_of
from .plotting import chosen_curves, draw
from .replica_means import ResultVariables

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_DPI = 110  # `own_files` knows the picture by it
_QUICKLY = {"compress_level": 3}
_ALSO_IN_OVERVIEW = (*COUNTED_ERRORS, "eps_watch", "readout", "cosine_between")
# The most entries along each dimension of these variables. Five learners make ten pairs.
_MOST_IN_OVERVIEW = {"cosine_between": 5, "readout": 30}
_MOST_IN_LEGEND = 12  # entries; more would not fit a panel
_kept = threading.local()  # making axes and ticks is slow, so each thread keeps its last figure


def write_picture(
    folder: Path, make: Callable[[], "Figure"], show: Callable[[bytes], None], **options: Any
) -> None:
    """Save `make()` as a PNG, and pass its bytes to `show`. `options` are those of `savefig`.

    The training is done by now, so a failure here is only a warning.
    """
    path, png = folder / "curves.png", io.BytesIO()
    try:
        import matplotlib

        with matplotlib.rc_context({"text.usetex": False}):  # LaTeX may not be installed
            make().savefig(png, format="png", dpi=_DPI, pil_kwargs=_QUICKLY, **options)
        show(png.getvalue())
        if own_files.may_write(path, own_files.PICTURE):
            write_atomically(path, png.getvalue())
            return
        cause, fix = "it is a file of yours", "Rename that file."
    except Exception as error:  # the user's Matplotlib settings can make it fail in many ways
        with suppress(OSError):  # an earlier fit's picture would pass for this one's
            own_files.delete(path, own_files.PICTURE)
        cause = f"{type(error).__name__}: {error}"
        fix = "If Matplotlib is the cause, check MPLBACKEND and your matplotlibrc."
    warn(f"Could not draw {path} ({cause}). The result is complete and saved. {fix}")


def overview(simulation: xr.Dataset, theory: xr.Dataset | None) -> "Figure":
    """The main variables side by side. This thread's next overview may draw on the same figure."""
    names = [name for name in (*MAIN_VARIABLES, *_ALSO_IN_OVERVIEW) if name in simulation]
    names += [name for name in map(str, simulation.data_vars) if not is_built_in(name)]
    names = [name for name in names if name not in (x + ERROR_SUFFIX for x in names)]
    whole = ResultVariables(simulation, theory)
    if "cosine_between" in names and not any(curves_of(whole, "cosine_between")):
        names.remove("cosine_between")
    figure = _empty_panels(len(names))
    for ax, name in zip(figure.axes, names, strict=True):
        shown, last = whole, simulation.variables[name].dims[-1]
        if (count := simulation.sizes[last]) > (most := _MOST_IN_OVERVIEW.get(name, count)):
            first = dict.fromkeys(
                LEARNER_DIMENSIONS if name == "cosine_between" else [last], slice(most)
            )
            predicted = None if theory is None else theory.isel(first, missing_dims="ignore")
            shown = ResultVariables(simulation.isel(first), predicted)
            ax.set_title(f"the first {most} of {count}", size="small", pad=2)
        is_default = name == "eps_g" and chosen_variable(None, whole) == name
        draw(ax, curves := chosen_curves(shown, None if is_default else name), None, {})
        of_group = [words for words, colour in BESIDE_EPS_G.values() if colour]
        # A legend of only "theory" and "simulation" is not repeated, since each takes time.
        if ax is figure.axes[0] or len(curves) > 1 or "learner" in simulation.dims:
            add_legend(ax, only=of_group if len(curves) > _MOST_IN_LEGEND else None)
    return figure


def _empty_panels(count: int) -> "Figure":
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
    """Whether `_remove_curves` leaves the axes as new. It undoes no title and no layout."""
    return not ax.get_title() and ax.figure.get_layout_engine() is None


def _remove_curves(ax: "Axes") -> None:
    """Empty the axes. `ax.clear()` would also make new ticks, which is slow."""
    for artist in (*ax.lines, *ax.collections, ax.get_legend()):
        if artist is not None:
            artist.remove()
    ax.containers.clear()
    ax.set_prop_cycle(None)
    ax.relim()
    ax.set_xlim(0, 1, auto=True)
    ax.set_ylim(0, 1, auto=True)
