"""A sweep's folder: its settings, and a folder for each point."""

import io
import json
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .._support.files import remove_partial_files, without_folders, write_atomically
from .._support.version import __version__
from ..dynamics.variables import Values
from ..results import charts, own_files
from ..results import folder as folders
from ..results.picture import write_picture
from ..results.result import SweepResult
from ..training.checkpoint import read_checkpoint
from ..training.schedule import with_stored_times
from .grid import Grid, Point
from .outcome import Outcome
from .point_log import IDENTITY_FILE, checkpoints_in

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT_VERSION = 2
_HEADER = {"format_version": FORMAT_VERSION, "torchonline": __version__}
_SETTINGS_FILE, _POINT_FILE, _ERROR_FILE = folders.SWEEP.first_file, "point.npz", "error.txt"
_MOST_CURVES_DRAWN = 30
_DRAWN = ("eps_g", "eps_test", "eps_train", "Q")  # the first of these that it has


@contextmanager
def opened(
    wanted: Path, resume: bool, grid: Grid, t_max: float, times: np.ndarray, seed: int
) -> Iterator["Store"]:
    """Own a folder for this sweep."""
    settings = {"grid": grid.labels, "seed": seed, "t_max": t_max, "times": times.tolist()}
    with (
        folders.locked(folders.to_resume(wanted, folders.SWEEP))
        if resume
        else folders.claimed(wanted, folders.SWEEP)
    ) as folder:
        folders.announce(wanted, folder, folders.SWEEP)
        store, path = Store(folder, times), folder / _SETTINGS_FILE
        if path.exists():
            store.check_settings(settings)
        elif folders.is_taken(folder):
            raise ValueError(
                f"Cannot resume: {folder} holds other files but no {_SETTINGS_FILE}. "
                "Use resume=False, which takes the next free name, or another log_dir."
            )
        else:
            write_atomically(path, json.dumps(_HEADER | settings).encode())
        yield store


class Store:
    """`times` are the sweep's; after `check_settings`, exactly as its folder has them."""

    def __init__(self, folder: Path, times: np.ndarray) -> None:
        self.folder, self.times = folder, times

    @cached_property
    def signature(self) -> folders.Signature:
        """Written when it is first needed, since a sweep that is refused changes no file."""
        remove_partial_files(self.folder)
        return folders.Signature(self.folder)

    def refusal(self, cause: str) -> ValueError:
        return ValueError(
            f"Cannot resume the sweep in {self.folder}: {cause}. Repeat the original settings, "
            "or start another sweep with resume=False or a new log_dir."
        )

    def check_settings(self, now: dict[str, Any]) -> None:
        path = self.folder / _SETTINGS_FILE
        with _reading(path, "Restore it from a copy, or start another sweep with resume=False."):
            saved = json.loads(path.read_bytes())
            _check_version(path, saved)
            before = {name: saved[name] for name in now}
            old, new = np.array(before.pop("times"), float), self.times
        changes = [
            f"{name} was {value!r} and is now {now[name]!r}"
            for name, value in before.items()
            if json.dumps(value) != json.dumps(now[name])  # the order counts, and NaN equals NaN
        ]
        if not changes and not np.array_equal(old, with_stored_times(new, old)):
            changes.append(f"the sampled times differ ({old.size} before, and {new.size} now)")
        if changes:
            raise self.refusal("it has other settings: " + "; ".join(changes))
        self.times = old

    def finished(self, point: Point) -> Outcome | None:
        path = self.folder / point.name / _POINT_FILE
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
            return Outcome.from_arrays(stored, details)

    def started(self, point: Point) -> dict[str, Any] | None:
        """The identity of a point that has a checkpoint, and that `build` must still make."""
        path = self.folder / point.name / IDENTITY_FILE
        if not path.exists():
            return None
        for checkpoint in checkpoints_in(path.parent):
            read_checkpoint(checkpoint)  # refuse a damaged one before anything is written
        with _reading(path, "Delete it to run that point again."):
            identity = json.loads(path.read_bytes())
            identity |= {name: dict(identity[name]) for name in ("settings", "fingerprints")}
        # A point that raised is not compared, since the user may have mended `build` for it.
        return None if own_files.is_own(path.with_name(_ERROR_FILE), own_files.ERROR) else identity

    def keep(self, point: Point, outcome: Outcome, has_curves: bool) -> None:
        """The point's file comes last, so that a point which has one is complete."""
        from ..results.hparams import write_hparams

        self.signature.check()
        folder = self.folder / point.name
        folder.mkdir(exist_ok=True)
        if not has_curves:
            _write_curves(folder, outcome)
        status = "failed" if outcome.raised else "diverged" if outcome.failure else "finished"
        final = charts.final_values(_by_time(outcome), outcome.settings)
        write_hparams(folder, point.labels, status, outcome.times.max(initial=0), final)
        if outcome.raised:
            if own_files.may_write(folder / _ERROR_FILE, own_files.ERROR):
                text = f"This point raised an error.\n{without_folders(outcome.traceback)}"
                write_atomically(folder / _ERROR_FILE, text.encode(errors="replace"))
            return
        write_atomically(folder / _POINT_FILE, outcome.to_bytes(_HEADER | {"point": point.place}))
        for path in checkpoints_in(folder):
            own_files.delete(path, own_files.CHECKPOINT)
        own_files.delete(folder / IDENTITY_FILE, own_files.IDENTITY)
        own_files.delete(folder / _ERROR_FILE, own_files.ERROR)
        remove_partial_files(folder)

    def write_result(self, result: SweepResult) -> None:
        from ..results.events import EventFile

        self.signature.check()
        result.save(self.folder / "result.nc")
        variable = next((v for v in _DRAWN if v in result.simulation), None)
        curves = sum(len(settings.get("learners", ())) or 1 for settings in result.settings)
        if variable is not None and curves <= _MOST_CURVES_DRAWN:
            write_picture(
                self.folder,
                lambda: _figure(result, variable),
                lambda png: EventFile(self.folder).write_picture(png),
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


def _write_curves(folder: Path, outcome: Outcome) -> None:
    from ..results.events import EventFile

    if outcome.raised:
        return
    times, theory, settings = outcome.times, outcome.theory, outcome.settings
    if theory:
        EventFile(folder / "theory").write_points(times, charts.theory_curves(theory, settings))
    events = EventFile(folder / "simulation")
    events.write_settings(0, settings)
    events.write_points(times, charts.simulation_curves(_by_time(outcome), theory, settings))


def _by_time(outcome: Outcome) -> Values:
    return {name: value.swapaxes(0, 1) for name, value in outcome.simulation.items()}


class _NewerFormat(ValueError):
    pass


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
