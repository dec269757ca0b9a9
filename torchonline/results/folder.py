"""A folder that belongs to one run."""

import itertools
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

_LOCK = ".lock"


def check_log_dir(log_dir: Any) -> Path | None:
    if log_dir is None:
        return None
    if not isinstance(log_dir, str | os.PathLike) or log_dir == "":
        raise TypeError(f"log_dir must be a folder's path or None, got {log_dir!r}.")
    path = Path(log_dir).expanduser().resolve()
    existing = next(part for part in (path, *path.parents) if part.exists())
    if not existing.is_dir():
        raise ValueError(
            f"log_dir must be a folder, but {existing} is a file; choose another name."
        )
    return path


def is_taken(folder: Path) -> bool:
    """Whether it holds anything but hidden files, such as those of a run killed at its start."""
    return folder.is_file() or (folder.is_dir() and any(folder.glob("[!.]*")))


@contextmanager
def locked(folder: Path) -> Iterator[Path]:
    """Own `folder` for a while. The system frees the lock if the process dies."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / _LOCK)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise BlockingIOError(
            f"Another process is training in {folder}; wait for it, or use another log_dir."
        ) from None
    try:
        yield folder
    finally:
        lock.release()


@contextmanager
def claimed(wanted: Path) -> Iterator[Path]:
    """Lock the first free one of `name`, `name-2`, … Put a file in it to keep it afterwards."""
    for number in itertools.count(1):
        folder = wanted if number == 1 else wanted.with_name(f"{wanted.name}-{number}")
        if is_taken(folder):
            continue
        with ExitStack() as held:
            try:
                held.enter_context(locked(folder))
            except BlockingIOError:
                continue
            if not is_taken(folder):
                yield folder
                return
