"""Everything that a trainer writes into its folder."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..files import remove_partial_files, write_atomically
from ..monitoring import folder as folders
from ..plotting import overview
from ..result import Result
from .checkpoint import Checkpoint, checkpoint_path, read_checkpoint, write_checkpoint
from .history import History

if TYPE_CHECKING:
    from ..monitoring.events import EventFile


class RunLog:
    def __init__(self, wanted: Path, resume: bool) -> None:
        self.folder, self.resume = wanted, resume
        self.is_held = False
        self._written: tuple[int, int, int] | None = None  # the last checkpoint, as we left it
        self._events: dict[str, EventFile] = {}
        self._logged = {"simulation": 0, "theory": 0}  # points in each run
        self._described = 0  # fits whose settings are in TensorBoard

    def saved(self, index: int) -> Checkpoint | None:
        """The checkpoint that fit number `index` is to resume from."""
        if not self.resume or self._written is not None:
            return None
        if self.has_fit(index):
            return read_checkpoint(checkpoint_path(self.folder, index))
        if index == 0 and folders.is_taken(self.folder):
            raise ValueError(
                f"Cannot resume: {self.folder} holds other files but no checkpoint. "
                "Use resume=False, which takes the next free name, or another log_dir."
            )
        return None

    def has_fit(self, index: int) -> bool:
        return checkpoint_path(self.folder, index).exists()

    @contextmanager
    def held(self) -> Iterator[None]:
        """Own the folder during a fit."""
        is_ours = self.resume or self._written is not None
        with (folders.locked if is_ours else folders.claimed)(self.folder) as self.folder:
            if self._written is not None:
                last, path = self._written[0], checkpoint_path(self.folder, self._written[0])
                if self.has_fit(last + 1) or (path.exists() and self._stamp(last) != self._written):
                    raise RuntimeError(
                        f"Another trainer has resumed the run in {self.folder} since this one's "
                        "last fit. Go on with that one, or make a new trainer with resume=True."
                    )
            self.is_held = True
            try:
                yield
            finally:
                self.is_held = False

    def _stamp(self, index: int) -> tuple[int, int, int]:
        status = checkpoint_path(self.folder, index).stat()
        return index, status.st_ino, status.st_mtime_ns

    def write_checkpoint(self, index: int, checkpoint: Checkpoint) -> None:
        write_checkpoint(checkpoint_path(self.folder, index), checkpoint)
        self._written = self._stamp(index)

    def begin(
        self, simulation: History, theory: History, earlier: int, fits: Sequence[dict[str, Any]]
    ) -> None:
        """Bring TensorBoard up to date, theory first. `earlier` points come from earlier fits."""
        remove_partial_files(self.folder)
        self._watched = fits[-1]["watch"]
        if theory.values:
            self._open("theory", earlier)
            self._append("theory", theory[self._logged["theory"] :])
        is_new = self._open("simulation", len(simulation))
        for fit in fits if is_new else fits[self._described :]:
            before = simulation[self._logged["simulation"] :]
            self.write_points(before[before.times < fit["t_start"]])
            self._events["simulation"].write_settings(fit["t_start"], fit)
        self._described = len(fits)
        self.write_points(simulation[self._logged["simulation"] :])

    def _open(self, name: str, valid_points: int) -> bool:
        """Start the run afresh if it may hold points that a crash or an early stop made void."""
        from ..monitoring.events import EventFile

        is_there = name in self._events and (self.folder / name).is_dir()
        if is_there and self._logged[name] <= valid_points:
            return False
        self._events[name], self._logged[name] = EventFile(self.folder / name), 0
        return True

    def _append(self, name: str, points: History) -> None:
        self._events[name].write_points(points.times, points.values, self._watched)
        self._logged[name] += len(points)

    def write_points(self, points: History) -> None:
        self._append("simulation", points.replica_mean())

    def write_result(self, result: Result, with_picture: bool) -> None:
        result.save(self.folder / "result.nc")
        if with_picture:
            picture = io.BytesIO()
            overview(result.simulation, result.theory).savefig(picture, format="png", dpi=110)
            write_atomically(self.folder / "curves.png", picture.getbuffer())
