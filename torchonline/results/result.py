"""What a fit or a sweep returns, and its file."""

import json
import os
import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from .._support.files import write_atomically
from .._support.version import __version__
from . import plotting

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FORMAT_VERSION = 1
_PER_POINT = ("theory_note", "engine", "backend", "failure")


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """Simulation and theory on the same times.

    Attributes:
        simulation: the order parameters over `replica` and `t`.
        theory: the same over `t`, or None.
        theory_note: why there is no theory, for all of the run or a part; otherwise None.
        engine, backend, seed, log_dir: what was used; after several fits, by the last.
        settings: one dict for each fit.
    """

    simulation: xr.Dataset
    theory: xr.Dataset | None
    theory_note: str | None
    engine: str
    backend: str
    seed: int
    log_dir: Path | None
    settings: list[dict[str, Any]]

    def plot(
        self,
        variable: str = "eps_g",
        *,
        ax: "Axes | None" = None,
        logx: bool = False,
        logy: bool = False,
    ) -> "Axes":
        """Theory as lines; the replica mean as points, with its standard error as bars."""
        return plotting.plot(self.simulation, self.theory, variable, ax, logx, logy)

    def save(self, path: str | os.PathLike) -> None:
        """Write netCDF, with the groups "simulation" and "theory". `load` reads it back."""
        header = {
            "format_version": FORMAT_VERSION,
            "torchonline": __version__,
            "run": json.dumps(self._details()),
        }
        groups = {"/": xr.Dataset(attrs=header), "simulation": self.simulation}
        if self.theory is not None:
            groups["theory"] = self.theory
        target = Path(path).expanduser()
        target.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(target, netcdf_bytes(groups))

    def _details(self) -> dict[str, Any]:
        return {
            name: getattr(self, name)
            for name in ("theory_note", "engine", "backend", "seed", "settings")
        } | {"log_dir": None if self.log_dir is None else str(self.log_dir)}

    def __repr__(self) -> str:
        sizes = ", ".join(f"{name}: {size}" for name, size in self.simulation.sizes.items())
        theory = (
            self.theory_note if self.theory is None else f"Theory: {self.theory.attrs['method']}."
        )
        return (
            f"<Result ({sizes}) from the {self.engine} engine, {self.backend} back end, "
            f"seed {self.seed}\n Variables: {', '.join(map(str, self.simulation))}.\n {theory}>"
        )


@dataclass(frozen=True, eq=False, repr=False)
class SweepResult(Result):
    """A result with a dimension for each key of a grid. What a point lacks is NaN.

    Attributes:
        theory: None only if no point has any.
        theory_note, engine, backend: text for each point, over the grid's dimensions.
        failure: likewise, a point's error or how it diverged. "" stands for none.
        seed: the sweep's.
        settings: one dict for each point, the last key running fastest; empty if it raised.
    """

    theory_note: xr.DataArray  # type: ignore[assignment]
    engine: xr.DataArray  # type: ignore[assignment]
    backend: xr.DataArray  # type: ignore[assignment]
    failure: xr.DataArray

    def plot(
        self,
        variable: str = "eps_g",
        *,
        ax: "Axes | None" = None,
        logx: bool = False,
        logy: bool = False,
    ) -> "Axes":
        """A curve and a legend entry for each point: theory as a line, simulation as markers."""
        counts = [settings.get("replicas", 0) for settings in self.settings]
        replicas = self.failure.copy(data=np.reshape(counts, self.failure.shape))
        points = plotting.Points(replicas, self.failure)
        return plotting.plot(self.simulation, self.theory, variable, ax, logx, logy, points)

    def _details(self) -> dict[str, Any]:
        tables = {name: getattr(self, name).values.tolist() for name in _PER_POINT}
        return super()._details() | tables | {"grid": self.failure.dims}

    def __repr__(self) -> str:
        sizes = ", ".join(f"{name}: {size}" for name, size in self.simulation.sizes.items())
        failed, noted = (int((table != "").sum()) for table in (self.failure, self.theory_note))
        return (
            f"<Result of a sweep ({sizes}), seed {self.seed}\n"
            f" Variables: {', '.join(map(str, self.simulation))}.\n"
            f" Of {self.failure.size} points, {failed} have a failure and {noted} a theory_note.>"
        )


def _without_dask() -> AbstractContextManager:
    """While a Dask client is open, xarray would take its write lock there, which can fail."""
    dask = sys.modules.get("dask")
    return nullcontext() if dask is None else dask.config.set(scheduler="synchronous")


def netcdf_bytes(groups: dict[str, xr.Dataset]) -> memoryview:
    with _without_dask():
        return xr.DataTree.from_dict(groups).to_netcdf(engine="h5netcdf")


def load(path: str | os.PathLike) -> Result:
    """Read a saved result: its file, or the folder of a run or a sweep."""
    source = Path(path).expanduser()
    source = source / "result.nc" if source.is_dir() else source
    content = source.read_bytes()
    try:
        with xr.open_datatree(content, engine="h5netcdf") as opened:
            tree = opened.load()
        version, details = int(tree.attrs["format_version"]), tree.attrs["run"]
    except Exception as error:  # a damaged file fails in many ways
        raise ValueError(
            f"{source} is damaged, or is not a torchonline result: {error!r}"
        ) from error
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{source} has the format version {version}, which is newer than this torchonline "
            f"({__version__}, format {FORMAT_VERSION}) reads. Upgrade torchonline."
        )
    details = json.loads(details)
    log_dir = details.pop("log_dir")
    simulation, keys = tree["simulation"].to_dataset(), details.pop("grid", None)
    if keys is not None:
        coordinates = {key: simulation[key] for key in keys}
        for name in _PER_POINT:
            details[name] = xr.DataArray(np.array(details[name], object), coordinates, keys)
    return (Result if keys is None else SweepResult)(
        simulation=simulation,
        theory=tree["theory"].to_dataset() if "theory" in tree else None,
        log_dir=None if log_dir is None else Path(log_dir),
        **details,
    )
