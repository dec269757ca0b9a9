"""A point's folder while it trains in this process: live curves, and checkpoints if it is long."""

import json
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from .._support.files import write_atomically
from .._support.messages import collected_warnings
from ..training.checkpoint import Checkpoint, checkpoint_path, read_checkpoint
from ..training.run_log import RunLog
from .identity import differences

IDENTITY_FILE = "started.json"


class PointLog(RunLog):
    """Writes no first or last checkpoint, result or picture: they take longer than a small fit."""

    def __init__(self, folder: Path, identity: dict[str, Any], cancelled: threading.Event) -> None:
        super().__init__(folder, resume=True)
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
        with ExitStack() as stack:
            with self._writing(), collected_warnings():  # the sweep has warned of missing locks
                stack.enter_context(super().held())
            yield

    def saved(self, index: int) -> Checkpoint | None:
        path, identity = checkpoint_path(self.folder, index), self.folder / IDENTITY_FILE
        if not path.exists():
            return None
        if identity.exists() and not differences(json.loads(identity.read_bytes()), self._identity):
            return read_checkpoint(path)
        path.unlink()  # of a point that failed, and whose build has since been changed
        return None

    def write_checkpoint(self, index: int, checkpoint: Checkpoint) -> None:
        # The point's own file is about to replace the checkpoint of a fit that has ended.
        has_ended = checkpoint.written_back is not None and not self._cancelled.is_set()
        if self.has_begun and not has_ended:
            with self._writing():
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
