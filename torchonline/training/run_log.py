"""Everything that a trainer writes into its folder."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._support.files import patiently, remove_partial_files, write_atomically
from .._support.messages import warn
from ..results import charts
from ..results import folder as folders
from ..results.picture import write_picture
from ..results.plotting import overview
from ..results.result import Result
from .checkpoint import Checkpoint, checkpoint_path, read_checkpoint, write_checkpoint
from .history import History

if TYPE_CHECKING:
    from ..results.events import EventFile

_OWNER_FILE = ".owner"


@cache
def _load_writers() -> None:
    """Import them before training, so that saving after a Ctrl-C does not wait for that."""
    import h5py  # noqa: F401

    from ..results import events  # noqa: F401


class RunLog:
    def __init__(self, wanted: Path, resume: bool) -> None:
        self.folder, self._wanted, self._resume = wanted, wanted, resume
        self.is_held = False
        # Each fit writes a random token into the folder. If the next fit finds another one there,
        # another trainer has taken the folder in between.
        self._token: bytes | None = None
        self._has_new_token = False
        self._last_written: int | None = None  # the index of a checkpoint
        self._events: dict[str, EventFile] = {}
        self._logged = {"simulation": 0, "theory": 0}  # points in each run
        self._described = 0  # fits whose settings are in TensorBoard

    @property
    def may_hold_checkpoints(self) -> bool:
        return self._resume or self._token is not None

    def saved(self, index: int) -> Checkpoint | None:
        """The checkpoint for fit number `index`: of an earlier process, or of a failed call."""
        if self._token is not None and not self.wrote(index):
            return None
        if self.has_fit(index):
            return read_checkpoint(checkpoint_path(self.folder, index))
        if index == 0 and self._token is None and folders.is_taken(self.folder):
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
            if self._token is None and self._resume:
                locks.enter_context(folders.locked(self.folder))
            elif self._token is None:
                self.folder = locks.enter_context(folders.claimed(self._wanted))
            elif not self._lock_if_still_ours(locks):
                lost, self.folder = self.folder, locks.enter_context(folders.claimed(self._wanted))
                self._events, self._last_written = {}, None
                warn(f"Another trainer has taken {lost}, so this run goes on in {self.folder}.")
            self.is_held, self._has_new_token = True, False
            try:
                yield
            finally:
                self.is_held = False

    def _lock_if_still_ours(self, locks: ExitStack) -> bool:
        with ExitStack() as attempt, suppress(BlockingIOError):
            attempt.enter_context(folders.locked(self.folder))
            owner = self.folder / _OWNER_FILE
            if not folders.is_taken(self.folder) or (
                owner.exists() and owner.read_bytes() == self._token
            ):
                locks.enter_context(attempt.pop_all())
                return True
        return False

    def write_checkpoint(self, index: int, checkpoint: Checkpoint) -> None:
        if not self._has_new_token:
            write_atomically(self.folder / _OWNER_FILE, token := uuid.uuid4().hex.encode())
            self._token, self._has_new_token = token, True
        write_checkpoint(checkpoint_path(self.folder, index), checkpoint)
        self._last_written = index

    def begin(
        self, simulation: History, theory: History, earlier: int, fits: Sequence[dict[str, Any]]
    ) -> None:
        """Bring TensorBoard up to date, theory first. `earlier` points come from earlier fits."""
        remove_partial_files(self.folder)
        self._settings, self._theory = fits[-1], theory
        if theory.values:
            self._open("theory", earlier)
            new = theory[self._logged["theory"] :]
            self._append("theory", new, charts.theory_curves(new.values, self._settings))
        is_new = self._open("simulation", len(simulation))
        for fit in fits if is_new else fits[self._described :]:
            before = simulation[self._logged["simulation"] :]
            self.write_points(before[before.times < fit["t_start"]])
            self._events["simulation"].write_settings(fit["t_start"], fit)
        self._described = len(fits)
        self.write_points(simulation[self._logged["simulation"] :])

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
        first = self._logged["simulation"]  # the theory has the same times as the simulation
        theory = self._theory[first : first + len(points)].values
        curves = charts.simulation_curves(points.values, theory, self._settings)
        self._append("simulation", points, curves)

    def write_result(self, result: Result, with_picture: bool) -> None:
        result.save(self.folder / "result.nc")
        if with_picture:
            draw = partial(overview, result.simulation, result.theory)
            write_picture(self.folder, draw, self._events["simulation"].write_picture)
