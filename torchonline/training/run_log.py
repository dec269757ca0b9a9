"""Everything that a trainer writes into its folder."""

import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .._support.files import patiently, remove_partial_files
from .._support.messages import warn
from ..results import charts, own_files
from ..results import folder as folders
from ..results.picture import write_picture
from ..results.plotting import overview
from ..results.result import Result
from .checkpoint import Checkpoint, checkpoint_path, read_checkpoint, write_checkpoint
from .history import History
from .stage import Stage

if TYPE_CHECKING:
    from ..results.events import EventFile


@cache
def _load_writers() -> None:
    """Import them before training, so that saving after a Ctrl-C does not wait for that."""
    import h5py  # noqa: F401

    from ..results import events  # noqa: F401


class _Noted(NamedTuple):
    """What one fit has recorded."""

    end: int  # the number of points up to its end
    shapes: dict[str, tuple[int, ...]]  # of its variables at one time, `[replica, ...]`


class RunLog:
    def __init__(self, wanted: Path, resume: bool) -> None:
        self.folder, self._wanted, self._resume = wanted, wanted, resume
        self.is_held = False
        self._signature: folders.Signature | None = None  # renewed by each fit that writes
        self._has_signed = False  # during this fit
        self._announced = wanted
        self._last_written: int | None = None  # the index of a checkpoint
        self._events: dict[str, EventFile] = {}
        self._logged = {"simulation": 0, "theory": 0}  # points in each run
        self._described = 0  # fits whose settings are in TensorBoard
        self._noted: dict[int, _Noted] = {}
        self._theory_tags: set[str] = set()

    @property
    def may_hold_checkpoints(self) -> bool:
        return self._resume or self._signature is not None

    def saved(self, index: int) -> Checkpoint | None:
        """The checkpoint for fit number `index`: of an earlier process, or of a failed call."""
        if self._signature is not None and not self.wrote(index):
            return None
        if self.has_fit(index):
            return read_checkpoint(checkpoint_path(self.folder, index))
        if index == 0 and self._signature is None and folders.is_taken(self.folder):
            raise ValueError(
                f"Cannot resume: {self.folder} holds other files but no checkpoint of a first fit. "
                "Use resume=False, which takes the next free name, or another log_dir."
            )
        return None

    def has_fit(self, index: int) -> bool:
        return checkpoint_path(self.folder, index).exists()

    def wrote(self, index: int) -> bool:
        return self._last_written == index

    def set_aside(self, index: int) -> None:
        path = checkpoint_path(self.folder, index)
        aside = path.with_name(f"abandoned-{uuid.uuid4().hex[:8]}-{path.name}")
        patiently(lambda: path.rename(aside))

    @contextmanager
    def held(self) -> Iterator[None]:
        """Own the folder during a fit."""
        _load_writers()
        with ExitStack() as locks:
            if self._signature is None and self._resume:
                self.folder = folders.to_resume(self._wanted, folders.RUN)
                locks.enter_context(folders.locked(self.folder))
            elif self._signature is None:
                self.folder = locks.enter_context(folders.claimed(self._wanted, folders.RUN))
            elif not self._lock_if_still_ours(self._signature, locks):
                lost = self.folder
                self.folder = locks.enter_context(folders.claimed(self._wanted, folders.RUN))
                self._events, self._last_written, self._announced = {}, None, self.folder
                warn(f"Another trainer has taken {lost}, so this run goes on in {self.folder}.")
            if self.folder != self._announced:
                self._announced = self.folder
                folders.announce(self._wanted, self.folder, folders.RUN)
            self.is_held, self._has_signed = True, False
            try:
                yield
            finally:
                self.is_held = False

    def _lock_if_still_ours(self, signature: folders.Signature, locks: ExitStack) -> bool:
        if folders.is_taken(self.folder) and not signature.is_there:
            return False
        with ExitStack() as attempt, suppress(BlockingIOError):
            attempt.enter_context(folders.locked(self.folder))
            if not folders.is_taken(self.folder) or signature.is_there:
                locks.enter_context(attempt.pop_all())
                return True
        return False

    def _sign_or_check(self) -> None:
        """Before anything is written."""
        if self._signature is not None and self._has_signed:
            self._signature.check()
        else:
            self._signature, self._has_signed = folders.Signature(self.folder), True

    def write_checkpoint(self, index: int, checkpoint: Checkpoint) -> None:
        path = checkpoint_path(self.folder, index)
        own_files.refuse_other(path, own_files.CHECKPOINT, "a checkpoint")
        self._sign_or_check()
        write_checkpoint(path, checkpoint)
        self._last_written = index

    def note(self, stage: Stage) -> None:
        """Remember which variables a fit that has ended has, since the history pads them."""
        values = stage.shown(stage.fit.history).values
        shapes = {name: value.shape[1:] for name, value in values.items()}
        self._noted[stage.index] = _Noted(len(stage.history), shapes)

    def begin(self, stage: Stage) -> None:
        """Bring TensorBoard up to date, theory first. Each fit has its own charts."""
        remove_partial_files(self.folder)
        self._theory = stage.shown(stage.prediction.history)
        if self._theory.values:
            self._catch_up_theory(stage)
        if self._open("simulation", len(stage.history)):
            self._described = 0
        first = min(self._described, self._first_unlogged("simulation", stage))
        for index, settings in enumerate(stage.settings[first:], first):
            self._settings, logged = settings, self._logged["simulation"]
            if index >= self._described:
                self._events["simulation"].write_settings(settings["t_start"], settings)
            if index == stage.index:
                self.write_points(stage.shown(stage.fit.history)[logged - len(stage.earlier) :])
            elif noted := self._noted.get(index):
                self.write_points(stage.earlier[logged : noted.end].within(noted.shapes))
            else:
                self.write_points(stage.shown(stage.earlier)[logged:])
        self._described = len(stage.settings)

    def _first_unlogged(self, run: str, stage: Stage) -> int:
        """The number of a fit before which `run` lacks nothing."""
        return stage.index if self._logged[run] >= len(stage.earlier) else 0

    def _catch_up_theory(self, stage: Stage) -> None:
        if self._open("theory", len(stage.earlier)):
            self._theory_tags = set()
        for index in range(self._first_unlogged("theory", stage), stage.index + 1):
            noted = self._noted.get(index) if index < stage.index else None
            points = self._theory[self._logged["theory"] : noted.end if noted else None]
            if noted and "readout" not in noted.shapes:  # no fit had trained it yet
                points = points.without("readout")
            curves = charts.theory_curves(points.values, stage.settings[index])
            # A curve begins with the first fit that has it. After that, NaN shows a gap.
            self._theory_tags.update(tag for tag, x in curves.items() if np.isfinite(x).any())
            begun = {tag: curve for tag, curve in curves.items() if tag in self._theory_tags}
            self._append("theory", points, begun)

    def _open(self, name: str, valid_points: int) -> bool:
        """Start the run afresh if it may hold points beyond the first `valid_points`."""
        from ..results.events import EventFile

        is_there = name in self._events and (self.folder / name).is_dir()
        if is_there and self._logged[name] <= valid_points:
            return False
        self._events[name], self._logged[name] = EventFile(self.folder / name), 0
        return True

    def _append(self, name: str, points: History, curves: charts.Curves) -> None:
        self._events[name].write_points(points.times, curves)
        self._logged[name] += len(points)

    def write_points(self, points: History) -> None:
        if len(points):
            self._sign_or_check()
        first = self._logged["simulation"]  # the theory has the same times as the simulation
        theory = self._theory[first : first + len(points)].values
        curves = charts.simulation_curves(points.values, theory, self._settings)
        self._append("simulation", points, curves)

    def write_result(self, result: Result, with_picture: bool) -> None:
        self._sign_or_check()
        result.save(self.folder / "result.nc")
        if with_picture:
            draw = partial(overview, result.simulation, result.theory)
            write_picture(self.folder, draw, self._events["simulation"].write_picture)
