"""What a fit or a sweep returns, and its file."""

import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, cast

import numpy as np
import xarray as xr

from .._support.files import texts_without_folders, without_folders, write_atomically
from .._support.version import __version__
from . import netcdf, own_files, plotting, printing, tables
from .replica_means import ResultVariables, SweepPoints

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

FORMAT_VERSION = 1
_PER_POINT = ("theory_note", "engine", "backend", "failure")
_OTHER_FORMATS = re.compile(
    r"\.(csv|tsv|txt|dat|jsonl?|ya?ml|toml|xml|xlsx?|ods|parquet|feather|arrow|zarr|np[yz]|mat|pth?"
    r"|ckpt|safetensors|pkl|pickle|png|jpe?g|gif|pdf|svg|eps|html?|md|tex|py|ipynb|gz|zip|tar)"
)
_Made = TypeVar("_Made")


class _Deferred(partial):
    """A call that is made when its field is first read."""


def deferred(make: Callable[..., _Made], *arguments: Any) -> _Made:
    """Put off `make(*arguments)` until a result's field is read. The arguments must not change."""
    return cast(_Made, _Deferred(make, *arguments))


class _DeferredField:
    """A descriptor that replaces a `_Deferred` by its value."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        if isinstance(value := vars(instance)[self._name], _Deferred):
            value = vars(instance)[self._name] = value()
        return value

    def __set__(self, instance: Any, value: Any) -> None:
        vars(instance)[self._name] = value


def _deferrable(*names: str) -> Callable[[type[_Made]], type[_Made]]:
    """Lets these fields of a dataclass be `deferred`. Copies and pickles hold the values."""

    def decorate(cls: Any) -> Any:
        for name in names:
            setattr(cls, name, _DeferredField(name))
        cls.__getstate__ = lambda self: {name: getattr(self, name) for name in vars(self)}
        return cls

    return decorate


@_deferrable("simulation", "theory", "settings")  # or each fit would pay for all before it
@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """Simulation and theory on the same times.

    Attributes:
        simulation: the order parameters over `replica` and `t`.
        theory: the same over `t`, or None.
        theory_note: why there is no theory, for all of the run or a part; otherwise None.
        engine: the engine that the last fit used.
        backend: the back end that it used.
        seed: its seed.
        log_dir: its folder. For a loaded result, that is where the file was found.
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
        variable: str | None = None,
        *,
        x: str = "t",
        ax: "Axes | None" = None,
        logx: bool = False,
        logy: bool = False,
        label: str | None = None,
        **style: Any,
    ) -> "Axes":
        """Theory as lines; the replica mean as markers, with its standard error as bars.

        With `fluctuations=True`, a band shows one run's standard deviation around the theory.
        A sweep has a curve and a legend entry for each of its points.

        Args:
            variable: one of the simulation or of the theory. By default it is `eps_g`, or else
                `eps_test`, with `eps_vote`, `eps_mean`, `eps_average` and `eps_train` where they
                exist. For `eps_g_std` the markers are the replicas' standard deviation.
            x: a key of a sweep draws the value at the last time against that key.
            label: names this result in the legend and gives it one colour, to compare it with
                others on the same `ax`.
            style: Matplotlib's, such as `color`, `linestyle` for the theory, and `marker` or
                `capsize` for the simulation.
        """
        return plotting.plot(self._variables(), variable, ax, x, logx, logy, label, style)

    def summary(self) -> "pd.DataFrame":
        """The mean over replicas, with a row for each grid point, time and learner.

        After those labels, each variable has the columns `eps_g`, `eps_g_sem` for its standard
        error, and `eps_g_theory`, where it has a theory. Entries of matrices are `R_matrix[0,1]`.
        A mean is NaN once a replica has diverged.
        """
        errors = {name for settings in self.settings for name in settings.get("errors", ())}
        return tables.summary_table(self._variables(), errors)

    def to_dataframe(self) -> "pd.DataFrame":
        """A row for each grid point, replica, time and learner.

        After those labels, the columns are each variable and its theory, such as `eps_g` and
        `eps_g_theory`. Entries of matrices are `R_matrix[0,1]`. A variable of the whole group, such
        as `eps_vote`, is repeated in each learner's row.
        """
        return tables.replica_table(self._variables())

    def save(self, path: str | os.PathLike) -> None:
        """Write netCDF, with the groups "simulation" and "theory". `load` reads it back.

        The file has checksums, and names no folder of your machine. It replaces an earlier result,
        but no other file. A name that suggests another format, such as `.csv`, is refused. A link
        stays a link, and a file keeps its permissions.
        """
        target = Path(path).expanduser()
        if _OTHER_FORMATS.fullmatch(target.suffix.lower()):
            raise ValueError(
                f"save writes only netCDF, but got the name {target.name}; name it *.nc. For a "
                "table use result.to_dataframe().to_csv(path), and for a picture "
                "result.plot().figure.savefig(path)."
            )
        own_files.refuse_other(target, own_files.RESULT, "a result")
        if target.exists() and not os.access(target, os.W_OK):
            raise PermissionError(f"{target} is write-protected; save under another name.")
        header = {
            "format_version": FORMAT_VERSION,
            "torchonline": __version__,
            "run": json.dumps(self._details()),
        }
        groups = {"simulation": self.simulation}
        if self.theory is not None:
            groups["theory"] = self.theory
        target.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(target, netcdf.to_bytes(header, groups))

    def _variables(self) -> ResultVariables:
        return ResultVariables(self.simulation, self.theory)

    def _details(self) -> dict[str, Any]:
        names = ("theory_note", "engine", "backend", "seed")
        return texts_without_folders({name: getattr(self, name) for name in names}) | {
            "settings": [texts_without_folders(settings) for settings in self.settings],
            "log_dir": None,  # format 1 has this key
        }

    def _own_lines(self) -> tuple[str, printing.Lines]:
        method = None if self.theory is None else self.theory.attrs.get("method")
        return "Result of a fit", {
            **printing.of_settings(self.settings[-1:]),
            **printing.final_errors(self._variables()),
            "theory": "; ".join(filter(None, (method, self.theory_note))),
            "engine": f"{self.engine}, {self.backend}",
        }

    def _shown(self) -> tuple[str, printing.Lines]:
        (title, lines), times = self._own_lines(), self.simulation.t.values
        return title, lines | {
            "t": f"{len(times)} points up to {times.max(initial=0):g}",
            "variables": ", ".join(map(str, self.simulation)),
            "seed": str(self.seed),
            "folder": str(self.log_dir or ""),
        }

    def __repr__(self) -> str:
        return printing.as_text(*self._shown())

    def _repr_html_(self) -> str:
        return printing.as_html(*self._shown())

    if not TYPE_CHECKING:  # or mypy would accept every attribute

        def __getattr__(self, name: str) -> NoReturn:
            is_public = not name.startswith("_") and "simulation" in vars(self)
            is_known = is_public and hasattr(self.simulation, name)
            hint = f" Write result.simulation.{name}, or result.theory.{name}." * is_known
            raise AttributeError(f"A result has no attribute {name!r}.{hint}")


@dataclass(frozen=True, eq=False, repr=False)
class SweepResult(Result):
    """A result with a dimension for each key of a grid. What a point lacks is NaN.

    Attributes:
        theory: None only if no point has any.
        theory_note, engine, backend: text for each point, over the grid's dimensions.
        failure: each point's error or how it diverged, as such text. "" stands for none.
        seed: the sweep's.
        settings: one dict for each point, the last key running fastest; empty if it raised.
    """

    theory_note: xr.DataArray  # type: ignore[assignment]
    engine: xr.DataArray  # type: ignore[assignment]
    backend: xr.DataArray  # type: ignore[assignment]
    failure: xr.DataArray

    def _variables(self) -> ResultVariables:
        counts = [settings.get("replicas", 0) for settings in self.settings]
        replicas = self.failure.copy(data=np.reshape(counts, self.failure.shape))
        return ResultVariables(self.simulation, self.theory, SweepPoints(replicas, self.failure))

    def _details(self) -> dict[str, Any]:
        each = np.frompyfunc(without_folders, 1, 1)
        texts = {name: np.asarray(each(getattr(self, name).values)).tolist() for name in _PER_POINT}
        return super()._details() | texts | {"grid": self.failure.dims}

    def _own_lines(self) -> tuple[str, printing.Lines]:
        failed, noted = (int((table != "").sum()) for table in (self.failure, self.theory_note))
        return "Result of a sweep", {
            "grid": " × ".join(f"{size} of {key}" for key, size in self.failure.sizes.items()),
            "points": f"of {self.failure.size}, {failed} have a failure and {noted} a theory_note",
            **printing.of_settings(self.settings),
        }


def load(path: str | os.PathLike) -> Result:
    """Read a saved result: its file, or the folder of a run or a sweep.

    A file whose checksums do not match is refused.
    """
    source = Path(path).expanduser()
    source = source / "result.nc" if source.is_dir() else source
    content = source.read_bytes()
    try:
        tree = netcdf.from_bytes(content)
        is_plain_dataset = bool(tree.data_vars) and "format_version" not in tree.attrs
        if (
            not is_plain_dataset
            and (version := int(tree.attrs["format_version"])) <= FORMAT_VERSION
        ):
            return _from_tree(tree, source.parent.resolve())
    except Exception as error:  # a damaged file fails in many ways
        raise ValueError(
            f"{source} is damaged, or is not a torchonline result: {error!r}"
        ) from error
    if is_plain_dataset:
        raise ValueError(
            f"{source} is not a torchonline result, but a plain dataset, such as that of a scan. "
            "Read it with xarray.load_dataset."
        )
    raise ValueError(
        f"{source} has the format version {version}, which is newer than this torchonline "
        f"({__version__}, format {FORMAT_VERSION}) reads. Upgrade torchonline."
    )


def _from_tree(tree: xr.DataTree, folder: Path) -> Result:
    details = json.loads(tree.attrs["run"]) | {"log_dir": folder}
    simulation, keys = tree["simulation"].to_dataset(), details.pop("grid", None)
    if keys is not None:
        coordinates = {key: simulation[key] for key in keys}
        for name in _PER_POINT:
            details[name] = xr.DataArray(np.array(details[name], object), coordinates, keys)
    return (Result if keys is None else SweepResult)(
        simulation=simulation,
        theory=tree["theory"].to_dataset() if "theory" in tree else None,
        **details,
    )
