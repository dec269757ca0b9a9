"""Writing a file so that a crash or a full disk leaves the old one."""

import os
import time
import uuid
from collections.abc import Callable
from pathlib import Path

_PAUSES = [0.05] * 10 + [0.5] * 19  # ten seconds in all


def patiently(change: Callable[[], object]) -> None:
    """Replace, rename or delete a file. Windows refuses that while a reader has it open."""
    for pause in _PAUSES:
        try:
            change()
            return
        except PermissionError:
            time.sleep(pause)
    change()


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        patiently(lambda: partial.replace(path))
    except OSError as error:
        raise OSError(
            error.errno,
            f"Could not write {path}: {error.strerror}. Any earlier version of it is unchanged.",
        ) from error
    finally:
        partial.unlink(missing_ok=True)


def remove_partial_files(folder: Path) -> None:
    """Delete the unfinished files of killed writers. The caller must own the folder."""
    for path in folder.glob(".*.partial"):
        path.unlink(missing_ok=True)


def append_bytes(path: Path, content: bytes) -> None:
    try:
        with path.open("ab") as file:
            file.write(content)
    except OSError as error:
        raise OSError(error.errno, f"Could not write {path}: {error.strerror}.") from error
