"""What every script shares: its flags, its folder, the plot style and saving."""

import argparse
import csv
import inspect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import matplotlib as mpl
import matplotlib.figure
import numpy as np
import torch
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from numpy.typing import ArrayLike

import torchonline as to

TIME, ERROR = "time $t$ = examples / $N$", r"generalisation error $\epsilon_g$"

# Okabe and Ito's colours. Markers differ too, so that the figures survive greyscale.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
_MARKERS = "os^Dv<"
_MARKERS_PER_CURVE = 20
_STYLE: Any = {
    "font.size": 10,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "lines.linewidth": 1.3,
    "lines.markersize": 4.5,
    "lines.markerfacecolor": "none",
    "pdf.fonttype": 42,
    "savefig.dpi": 160,
}


@dataclass
class Panel:
    """Axes that draw theory as lines and simulation as points, and remember what they drew.

    A line and points with the same label share a colour and a legend entry.
    """

    ax: Axes
    rows: list[tuple[str, str, float, float, float | None]] = field(default_factory=list)
    legend: dict[str, Line2D] = field(default_factory=dict)
    _series: dict[str, int] = field(default_factory=dict)

    def theory(self, label: str, x: ArrayLike, y: ArrayLike) -> None:
        colour = _COLOURS[self._index(label)]
        self.ax.plot(x, y, color=colour)
        self._record(label, "theory", x, y).set(color=colour, linestyle="-")

    def guide(self, label: str, x: ArrayLike, y: ArrayLike, linestyle: str = "--") -> None:
        """A limit or an asymptote."""
        x, y = np.broadcast_arrays(x, y)
        style: Any = {"color": "0.35", "linestyle": linestyle, "linewidth": 0.9}
        self.ax.plot(x, y, zorder=1, **style)
        self._record(label, "guide", x, y).set(**style)

    def simulation(self, label: str, x: ArrayLike, samples: ArrayLike) -> None:
        """The mean and standard error of `samples`, which is `[point, replica]`."""
        samples, index = np.asarray(samples), self._index(label)
        mean, error = samples.mean(1), samples.std(1, ddof=1) / samples.shape[1] ** 0.5
        style: Any = {"color": _COLOURS[index], "marker": _MARKERS[index]}
        self.ax.errorbar(x, mean, error, linestyle="none", elinewidth=0.9, **style)
        self._record(label, "simulation", x, mean, error).set(**style)

    def curve(
        self,
        label: str,
        result: to.Result,
        variable: str = "eps_g",
        **where: Any,
    ) -> None:
        """A run against time. `where` selects from the variable's other dimensions."""
        measured = self._visible(result.simulation[variable].sel(where))
        stride = max(1, round(len(measured.t) / _MARKERS_PER_CURVE))
        shown = measured.transpose("t", "replica")[::stride]
        self.simulation(label, shown.t, shown)
        if result.theory is not None:
            predicted = result.theory["eps_g" if variable == "eps_test" else variable]
            predicted = self._visible(predicted.sel(where))
            self.theory(label, predicted.t, predicted)

    def _visible(self, values: xr.DataArray) -> xr.DataArray:
        return values.sel(t=values.t > 0) if self.ax.get_xscale() == "log" else values

    def _index(self, label: str) -> int:
        return self._series.setdefault(label, len(self._series))

    def _record(self, label: str, kind: str, x: Any, y: Any, error: Any = None) -> Line2D:
        errors = [None] * len(x) if error is None else error.tolist()
        points = zip(np.asarray(x).tolist(), np.asarray(y).tolist(), errors, strict=True)
        self.rows += [(label, kind, *point) for point in points]
        return self.legend.setdefault(label, Line2D([], [], linestyle="none"))


@dataclass
class Figure:
    """One run of a script: the device to train on, and a new folder for all that it writes."""

    device: torch.device
    folder: Path
    _panels: list[Panel] = field(default_factory=list)

    def panel(self, xlabel: str, ylabel: str, **settings: Any) -> Panel:
        """The only panel. `settings` go to `Axes.set`."""
        return self.panels((xlabel, ylabel), **settings)[0]

    def panels(self, *axis_labels: tuple[str, str], **settings: Any) -> list[Panel]:
        """A panel for each pair of labels, two to a row."""
        rows, columns = (len(axis_labels) + 1) // 2, min(len(axis_labels), 2)
        size = (5.2, 3.7) if columns == 1 else (8.4, 3.3 * rows)
        canvas = matplotlib.figure.Figure(figsize=size, layout="constrained")
        for place, (xlabel, ylabel) in enumerate(axis_labels, start=1):
            ax = canvas.add_subplot(rows, columns, place, xlabel=xlabel, ylabel=ylabel)
            ax.set(**settings)
            if columns > 1:
                ax.set_title(f"({chr(ord('a') + place - 1)})", loc="left")
            self._panels.append(Panel(ax))
        return self._panels

    def save(self) -> None:
        with (self.folder / "data.csv").open("w", newline="", encoding="utf-8") as file:
            table = csv.writer(file)
            table.writerow(["panel", "series", "kind", "x", "y", "standard_error"])
            for letter, panel in zip("abcdefgh", self._panels, strict=False):
                table.writerows((letter, *row) for row in panel.rows)
        for panel in self._panels:
            if len(panel.legend) > 1:
                panel.ax.legend(panel.legend.values(), panel.legend)
        canvas: Any = self._panels[0].ax.figure
        for name in ("figure.png", "figure.pdf"):
            canvas.savefig(self.folder / name)


Draw = Callable[[Figure], None]


def name_of(draw: Draw) -> str:
    """`utsumi-fig2` for the function in `utsumi/fig2.py`."""
    script = Path(inspect.getfile(draw)).resolve()
    return f"{script.parent.name}-{script.stem}"


def make(draw: Draw, log_dir: Path, device: torch.device) -> Path:
    """Run a script in a new folder under `log_dir`, and return that folder."""
    figure = Figure(device, _new_folder(log_dir, name_of(draw)))
    # Modules and trainers draw from this, so a figure is the same alone and among the others.
    torch.manual_seed(0)
    with mpl.rc_context(_STYLE):
        draw(figure)
        figure.save()
    print(figure.folder / "figure.png", flush=True)
    return figure.folder


def flags(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", type=_device, default="cpu", help="cpu (default), cuda, ...")
    parser.add_argument(
        "--log-dir",
        type=lambda text: Path(text).expanduser(),
        default="runs/figures",
        help="each figure gets a new folder in here (default: %(default)s)",
    )
    return parser


def main(draw: Draw, argv: Sequence[str] | None = None) -> None:
    options = flags(draw.__globals__["__doc__"]).parse_args(argv)
    make(draw, options.log_dir, options.device)


def _device(name: str) -> torch.device:
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError) as error:  # a build without CUDA raises the second
        raise argparse.ArgumentTypeError(f"cannot use {name!r} here: {error}") from None


def _new_folder(parent: Path, name: str) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        folder = parent / (name if number == 1 else f"{name}-{number}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        break
    return folder
