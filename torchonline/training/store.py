"""The files of one trainer, or of one point of a sweep: checkpoints, curves and the result."""

import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._support.files import remove_partial_files, retry_while_locked, write_atomically
from ..results import charts, own_files
from ..results.datasets import History
from ..results.folder import Folder, is_taken
from ..results.picture import overview, write_picture
from ..results.result import Result
from .checkpoint import SavedFit, checkpoint_path, read_checkpoint, write_checkpoint
from .run import Run
from .signature import Signature

if TYPE_CHECKING:
    from ..results.events import EventFile

SIGNATURE_FILE = "started.json"


@cache
def _load_writers() -> None:
    """Import the writers before training, so that saving after a Ctrl-C does not wait for that."""
    import h5py  # noqa: F401

    from ..results import events  # noqa: F401


class _FitVariables(NamedTuple):
    """Which variables one fit has recorded. A history of several fits pads them."""

    end: int  # the number of points up to the end of the fit
    shapes: dict[str, tuple[int, ...]]  # at one time, `[replica, ...]`


class RunStore:
    """Writes into a trainer's `folder`, or into the subfolder `point` of a sweep's.

    A point gets no result, no picture, and checkpoints only while it is unfinished: those files
    take longer than a small fit. Its `signature`, which describes what `build` made, is stored
    beside the checkpoints.

    Attributes:
        is_training: whether a fit may be writing now, and so must not be interrupted by force.
        write_error: the last failure to write, which a sweep tells from an error of the user's.
    """

    def __init__(
        self, folder: Folder, point: str | None = None, signature: Signature | None = None
    ) -> None:
        self._folder, self._point, self._signature = folder, point, signature
        self.is_training = False
        self.write_error: OSError | None = None
        self._last_written: int | None = None  # the index of a checkpoint
        self._events: dict[str, EventFile] = {}
        self._logged = {"simulation": 0, "theory": 0}  # the points in each TensorBoard run
        self._described = 0  # the fits whose settings are in TensorBoard
        self._variables: dict[int, _FitVariables] = {}
        self._theory_tags: set[str] = set()

    @property
    def path(self) -> Path:
        return self._folder.path if self._point is None else self._folder.path / self._point

    @contextmanager
    def held(self) -> Iterator[None]:
        """Own the folder during a fit. A sweep already holds it for all of its points."""
        if self._folder.is_held:
            yield
            return
        _load_writers()
        with self._folder.held() as was_lost:
            if was_lost:
                self._events, self._last_written = {}, None
            yield

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.write_error = error
            raise

    @property
    def may_hold_checkpoints(self) -> bool:
        return self._folder.resume or self._folder.is_signed

    def saved(self, index: int) -> SavedFit | None:
        """The checkpoint for fit number `index`: of an earlier process, or of a failed call."""
        path = checkpoint_path(self.path, index)
        if self._point is not None:
            # It is never a replay: the end of a point's earlier fit is not on disk.
            is_there = self._keep_only_own_checkpoints() and own_files.is_own(
                path, own_files.CHECKPOINT
            )
            return SavedFit(path, read_checkpoint(path), is_replay=False) if is_there else None
        if self._folder.is_signed and self._last_written != index:
            return None
        if path.exists():
            is_replay = checkpoint_path(self.path, index + 1).exists()
            return SavedFit(path, read_checkpoint(path), is_replay)
        if index == 0 and not self._folder.is_signed and is_taken(self.path):
            raise ValueError(
                f"Cannot resume: {self.path} holds other files but no checkpoint of a first fit. "
                "Use resume=False, which takes the next free name, or another log_dir."
            )
        return None

    def _keep_only_own_checkpoints(self) -> bool:
        """Delete a point's checkpoints if another `build` made them. Returns whether they stay."""
        assert self._signature is not None
        is_known = own_files.is_own(self.path / SIGNATURE_FILE, own_files.SIGNATURE)
        if is_known and not self.stored_signature().diff(self._signature, ignore={"fluctuations"}):
            return True
        for path in self.checkpoints():
            own_files.delete(path, own_files.CHECKPOINT)
        return False

    def stored_signature(self) -> Signature:
        """The signature of the point that wrote the checkpoints."""
        return Signature.from_json(json.loads((self.path / SIGNATURE_FILE).read_bytes()))

    def checkpoints(self) -> list[Path]:
        """The files that have a checkpoint's name. A user may keep a copy under another."""
        later = (x for x in self.path.glob("checkpoint-*.pt") if x.stem[11:].isdecimal())
        return [*self.path.glob("checkpoint.pt"), *later]

    def delete_checkpoints(self) -> None:
        for path in self.checkpoints():
            own_files.delete(path, own_files.CHECKPOINT)
        own_files.delete(self.path / SIGNATURE_FILE, own_files.SIGNATURE)

    def set_aside(self, index: int, saved: SavedFit) -> bool:
        """Rename the checkpoint of a call that failed or trained nothing. False for any other."""
        path, checkpoint, is_replay = saved
        trained_nothing = index > 0 and checkpoint.example == checkpoint.first_example
        if self._last_written != index and (is_replay or not trained_nothing):
            return False
        aside = path.with_name(f"abandoned-{uuid.uuid4().hex[:8]}-{path.name}")
        retry_while_locked(lambda: path.rename(aside))
        return True

    def write_checkpoint(self, run: Run, has_ended: bool) -> None:
        path = checkpoint_path(self.path, run.index)
        with self._writing():
            own_files.refuse_other(path, own_files.CHECKPOINT, "a checkpoint")
            self._folder.sign_or_check()
            if self._signature is not None:
                beside = self.path / SIGNATURE_FILE
                own_files.refuse_other(beside, own_files.SIGNATURE, "a file")
                write_atomically(beside, json.dumps(self._signature.to_json()).encode())
            write_checkpoint(path, run, has_ended)
        self._last_written = run.index

    def begin(self, run: Run) -> None:
        """Write a first checkpoint, and bring TensorBoard up to date, with the theory first."""
        self.is_training = True
        if self._point is None:
            self.write_checkpoint(run, has_ended=False)
        with self._writing():
            self.path.mkdir(exist_ok=True)
            remove_partial_files(self.path)
            self._theory = run.shown(run.prediction.history)
            if self._theory.values:
                self._catch_up_theory(run)
            self._catch_up_simulation(run)

    def note_variables(self, run: Run) -> None:
        """Remember the variables of a fit that has ended, so that it keeps its own charts."""
        values = run.shown(run.recorded).values
        shapes = {name: value.shape[1:] for name, value in values.items()}
        self._variables[run.index] = _FitVariables(len(run.history), shapes)

    def end(self, run: Run, result: Result, was_cancelled: bool) -> None:
        if self._point is None or was_cancelled:
            self.write_checkpoint(run, has_ended=True)
        if self._point is None:
            self._folder.sign_or_check()
            result.save(self.path / "result.nc")
            if not run.was_interrupted:  # Ctrl-C should not wait most of a second for a picture
                draw = partial(overview, result.simulation, result.theory)
                write_picture(self.path, draw, self._events["simulation"].write_picture)
        self.is_training = False

    def write_points(self, points: History) -> None:
        """Append the simulation's next points to TensorBoard."""
        first = self._logged["simulation"]  # the theory has the same times as the simulation
        theory = self._theory[first : first + len(points)].values
        curves = charts.simulation_curves(points.values, theory, self._settings)
        with self._writing():
            if len(points):
                self._folder.sign_or_check()
            self._append("simulation", points, curves)

    def write_curves(self, simulation: History, theory: History, settings: dict[str, Any]) -> None:
        """Write all the curves of a point that has run elsewhere."""
        self._theory, self._settings = theory, settings
        if theory.values:
            self._open("theory", 0)
            self._append("theory", theory, charts.theory_curves(theory.values, settings))
        self._open("simulation", 0)
        self._events["simulation"].write_settings(0, settings)
        self.write_points(simulation)

    def _catch_up_simulation(self, run: Run) -> None:
        if self._open("simulation", len(run.history)):
            self._described = 0
        first = min(self._described, self._first_unlogged("simulation", run))
        for index, settings in enumerate(run.settings[first:], first):
            self._settings, logged = settings, self._logged["simulation"]
            if index >= self._described:
                self._events["simulation"].write_settings(settings["t_start"], settings)
            if index == run.index:
                self.write_points(run.shown(run.recorded)[logged - len(run.earlier) :])
            elif noted := self._variables.get(index):
                self.write_points(run.earlier[logged : noted.end].within(noted.shapes))
            else:
                self.write_points(run.shown(run.earlier)[logged:])
        self._described = len(run.settings)

    def _first_unlogged(self, name: str, run: Run) -> int:
        """The number of a fit before which the TensorBoard run `name` lacks nothing."""
        return run.index if self._logged[name] >= len(run.earlier) else 0

    def _catch_up_theory(self, run: Run) -> None:
        if self._open("theory", len(run.earlier)):
            self._theory_tags = set()
        for index in range(self._first_unlogged("theory", run), run.index + 1):
            noted = self._variables.get(index) if index < run.index else None
            points = self._theory[self._logged["theory"] : noted.end if noted else None]
            if noted and "readout" not in noted.shapes:  # no fit had trained it yet
                points = points.without("readout")
            curves = charts.theory_curves(points.values, run.settings[index])
            # A curve begins with the first fit that has it. After that, NaN shows a gap.
            self._theory_tags.update(tag for tag, x in curves.items() if np.isfinite(x).any())
            begun = {tag: curve for tag, curve in curves.items() if tag in self._theory_tags}
            self._append("theory", points, begun)

    def _open(self, name: str, valid_points: int) -> bool:
        """Start a TensorBoard run afresh if it may hold more than its first `valid_points`."""
        from ..results.events import EventFile

        is_there = name in self._events and (self.path / name).is_dir()
        if is_there and self._logged[name] <= valid_points:
            return False
        self._events[name], self._logged[name] = EventFile(self.path / name), 0
        return True

    def _append(self, name: str, points: History, curves: charts.Curves) -> None:
        self._events[name].write_points(points.times, curves)
        self._logged[name] += len(points)
