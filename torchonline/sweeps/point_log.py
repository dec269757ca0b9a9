"""A point's folder while it trains in this process: live curves, and checkpoints if it is long."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .._support.files import write_atomically
from ..results import own_files
from ..results.folder import Signature
from ..training.checkpoint import Checkpoint, checkpoint_path, read_checkpoint
from ..training.run_log import RunLog
from .identity import differences

IDENTITY_FILE = "started.json"


def checkpoints_in(folder: Path) -> list[Path]:
    """Those under the library's names. A user may keep a copy of one beside them."""
    later = (path for path in folder.glob("checkpoint-*.pt") if path.stem[11:].isdecimal())
    return [*folder.glob("checkpoint.pt"), *later]


class PointLog(RunLog):
    """Writes no first or last checkpoint, result or picture: they take longer than a small fit."""

    def __init__(
        self, sweep: Signature, name: str, identity: dict[str, Any], cancelled: threading.Event
    ) -> None:
        super().__init__(sweep.folder / name, resume=True)
        self._signature, self._has_signed = sweep, True
        self._identity, self._cancelled = identity, cancelled
        self.has_begun = False
        self.write_error: OSError | None = None

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.write_error = error
            raise

    @contextmanager
    def held(self) -> Iterator[None]:
        """The sweep holds the folder for all of its points."""
        with self._writing():
            self.folder.mkdir(exist_ok=True)
        self.has_begun = False
        yield

    def has_fit(self, index: int) -> bool:
        """A later fit's checkpoint must not cut one short, whose end is not on disk."""
        return False

    def saved(self, index: int) -> Checkpoint | None:
        path, identity = checkpoint_path(self.folder, index), self.folder / IDENTITY_FILE
        is_known = own_files.is_own(identity, own_files.IDENTITY)
        if is_known and not differences(json.loads(identity.read_bytes()), self._identity):
            return read_checkpoint(path) if own_files.is_own(path, own_files.CHECKPOINT) else None
        for stale in checkpoints_in(self.folder):  # of a point that failed under another build
            own_files.delete(stale, own_files.CHECKPOINT)
        return None

    def write_checkpoint(self, index: int, checkpoint: Checkpoint) -> None:
        # The point's own file is about to replace the checkpoint of a fit that has ended.
        has_ended = checkpoint.written_back is not None and not self._cancelled.is_set()
        if self.has_begun and not has_ended:
            with self._writing():
                self._sign_or_check()
                own_files.refuse_other(self.folder / IDENTITY_FILE, own_files.IDENTITY, "a file")
                write_atomically(self.folder / IDENTITY_FILE, json.dumps(self._identity).encode())
                super().write_checkpoint(index, checkpoint)

    def begin(self, *args: Any, **kwargs: Any) -> None:
        self.has_begun = True
        with self._writing():
            super().begin(*args, **kwargs)

    def write_points(self, *args: Any, **kwargs: Any) -> None:
        with self._writing():
            super().write_points(*args, **kwargs)

    def write_result(self, *args: Any, **kwargs: Any) -> None:
        """The sweep writes one result and one picture for all of its points."""
