"""A sweep's files: its settings, each finished point, and the result."""

import io
import json
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .._support.files import (
    remove_partial_files,
    retry_while_locked,
    without_folders,
    write_atomically,
)
from .._support.version import __version__
from ..results import charts, own_files
from ..results.datasets import History
from ..results.folder import SWEEP, Folder, is_taken
from ..results.picture import write_picture
from ..results.result import SweepResult
from ..training.checkpoint import read_checkpoint
from ..training.config import FitTimes, with_stored_times
from ..training.signature import Signature
from ..training.store import SIGNATURE_FILE, RunStore
from .grid import Grid, GridPoint
from .point_result import PointResult

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT_VERSION = 2
_HEADER = {"format_version": FORMAT_VERSION, "torchonline": __version__}
_POINT_FILE, _ERROR_FILE = "point.npz", "error.txt"
_MOST_CURVES_DRAWN = 30
_DRAWN = ("eps_g", "eps_test", "eps_train", "Q")  # the picture shows the first that the result has


class SweepStore:
    """The sweep in a `folder` that is held. Each point's curves and checkpoints are a `RunStore`.

    Attributes:
        times: the sweep's, exactly as the folder has them.
    """

    def __init__(self, folder: Folder, grid: Grid, times: FitTimes, seed: int) -> None:
        self.folder, self.path, self.times = folder, folder.path, times.points
        settings = {"grid": grid.labels, "seed": seed, "t_max": times.end}
        if (path := self.path / SWEEP.first_file).exists():
            self._check_settings(path, settings)
        elif is_taken(self.path):
            raise ValueError(
                f"Cannot resume: {self.path} holds other files but no {path.name}. "
                "Use resume=False, which takes the next free name, or another log_dir."
            )
        else:
            content = _HEADER | settings | {"times": self.times.tolist()}
            write_atomically(path, json.dumps(content).encode())

    def refusal(self, cause: str) -> ValueError:
        return ValueError(
            f"Cannot resume the sweep in {self.path}: {cause}. Repeat the original settings, "
            "or start another sweep with resume=False or a new log_dir."
        )

    def _check_settings(self, path: Path, settings: dict[str, Any]) -> None:
        with _reading(path, "Restore it from a copy, or start another sweep with resume=False."):
            saved = json.loads(path.read_bytes())
            _check_version(path, saved)
            old, times = {name: saved[name] for name in settings}, np.array(saved["times"], float)
        name, asked = "the sampled times", with_stored_times(self.times, times)
        before = Signature(old, exact={name: times.tobytes()})
        if changes := before.diff(Signature(settings, exact={name: asked.tobytes()})):
            raise self.refusal("it has other settings: " + "; ".join(changes.values()))
        self.times = times

    def begin(self) -> None:
        """Sign the folder. Call it once nothing can be refused, since a refusal changes no file."""
        remove_partial_files(self.path)
        self.folder.sign_or_check()

    def finished(self, point: GridPoint) -> PointResult | None:
        path = self.path / point.name / _POINT_FILE
        if not path.exists():
            return None
        with _reading(path, "Delete it to run that point again."):
            content = io.BytesIO(path.read_bytes())
            if zipfile.ZipFile(content).testzip() is not None:
                raise zipfile.BadZipFile("a checksum does not match")
            content.seek(0)
            stored = dict(np.load(content, allow_pickle=False))
            details = json.loads(stored["details"].tobytes())
            _check_version(path, details)
            if tuple(details["point"]) != point.place:
                raise ValueError("it belongs to another point")
            return PointResult.from_arrays(stored, details)

    def started(self, point: GridPoint) -> Signature | None:
        """The signature of a point that has a checkpoint, and that `build` must still make."""
        store = RunStore(self.folder, point.name)
        if not (path := store.path / SIGNATURE_FILE).exists():
            return None
        for checkpoint in store.checkpoints():
            read_checkpoint(checkpoint)  # refuse a damaged one before anything is written
        with _reading(path, "Delete it to run that point again."):
            signature = store.stored_signature()
        # A point that raised is not compared, since the user may have mended `build` for it.
        return None if own_files.is_own(store.path / _ERROR_FILE, own_files.ERROR) else signature

    def keep(self, point: GridPoint, result: PointResult, has_curves: bool) -> None:
        """Store a point that has ended. Its own file comes last, to show that it is complete."""
        from ..results.events import write_hparams

        self.folder.sign_or_check()
        store, history = RunStore(self.folder, point.name), result.history
        store.path.mkdir(exist_ok=True)
        if not (has_curves or result.raised):
            store.write_curves(history, History(result.times, result.theory), result.settings)
        status = "failed" if result.raised else "diverged" if result.failure else "finished"
        final = charts.final_values(history.values, result.settings)
        write_hparams(store.path, point.labels, status, result.times.max(initial=0), final)
        error_file = store.path / _ERROR_FILE
        if result.raised:
            if own_files.may_write(error_file, own_files.ERROR):
                text = f"This point raised an error.\n{without_folders(result.traceback)}"
                write_atomically(error_file, text.encode(errors="replace"))
            return
        content = result.to_bytes(_HEADER | {"point": point.place})
        write_atomically(store.path / _POINT_FILE, content)
        store.delete_checkpoints()
        own_files.delete(error_file, own_files.ERROR)
        remove_partial_files(store.path)

    def discard(self, point: GridPoint) -> None:
        """Make a finished point unfinished."""
        retry_while_locked((self.path / point.name / _POINT_FILE).unlink)

    def write_result(self, result: SweepResult) -> None:
        from ..results.events import EventFile

        self.folder.sign_or_check()
        result.save(self.path / "result.nc")
        variable = next((v for v in _DRAWN if v in result.simulation), None)
        curves = sum(len(settings.get("learners", ())) or 1 for settings in result.settings)
        if variable is not None and curves <= _MOST_CURVES_DRAWN:
            write_picture(
                self.path,
                lambda: _figure(result, variable),
                lambda png: EventFile(self.path).write_picture(png),
                bbox_inches="tight",
            )


def _figure(result: SweepResult, variable: str) -> "Figure":
    from matplotlib.figure import Figure

    figure = Figure()
    # A point on its way to infinity would flatten the others.
    has_diverged = bool(((result.failure != "") & (result.engine != "")).any())
    result.plot(
        None if variable == "eps_g" else variable, ax=figure.add_subplot(), logy=has_diverged
    )
    return figure


class _NewerFormat(ValueError):
    """A file is not damaged, but was written by a later version."""


def _check_version(path: Path, header: dict[str, Any]) -> None:
    if header["format_version"] > FORMAT_VERSION:
        raise _NewerFormat(
            f"Cannot resume: {path} has the format version {header['format_version']}, which is "
            f"newer than this torchonline ({__version__}, format {FORMAT_VERSION}) reads. "
            "Upgrade torchonline."
        )


@contextmanager
def _reading(path: Path, fix: str) -> Iterator[None]:
    try:
        yield
    except _NewerFormat as error:
        raise ValueError(*error.args) from None
    except PermissionError:
        raise
    except Exception as error:  # a damaged file fails in many ways
        raise ValueError(f"Cannot resume: {path} is damaged ({error!r}). {fix}") from error
