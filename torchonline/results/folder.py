"""A folder that belongs to one run."""

import errno
import itertools
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from .._support.messages import warn

_LOCK, _CLAIM = ".lock", ".claim"
_NO_LOCKS = (errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.ENOSYS)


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
    """Hidden files do not count: a run that is killed at its start leaves only those."""
    return folder.is_file() or (folder.is_dir() and any(folder.glob("[!.]*")))


@contextmanager
def locked(folder: Path) -> Iterator[Path]:
    """Own `folder` for a while. The system frees the lock if the process dies."""
    with ExitStack() as held:
        if not _lock(folder, held):
            warn(
                f"The file system of {folder} has no locks, so a second process training there "
                "would go unnoticed. Run only one at a time, or use a log_dir on another disk."
            )
        yield folder


@contextmanager
def claimed(wanted: Path) -> Iterator[Path]:
    """Lock the first free one of `name`, `name-2`, … Put a file in it to keep it afterwards."""
    for number in itertools.count(1):
        folder = wanted if number == 1 else wanted.with_name(f"{wanted.name}-{number}")
        if is_taken(folder):
            continue
        with ExitStack() as held:
            try:
                if not _lock(folder, held):
                    # Only one process can create this. If it is killed, a name is merely skipped.
                    (folder / _CLAIM).mkdir()
                    held.callback(shutil.rmtree, folder / _CLAIM, ignore_errors=True)
            except (BlockingIOError, FileExistsError):
                continue
            if not is_taken(folder):
                yield folder
                return


def _lock(folder: Path, held: ExitStack) -> bool:
    """Lock it until `held` closes. False on a file system without locks, as some clusters have."""
    folder.mkdir(parents=True, exist_ok=True)
    if _acquire(folder / _LOCK, held):
        return True
    # Some versions of filelock report a refused lock as a busy one. A new file cannot be busy.
    with ExitStack() as trial:
        unused = folder / f".{uuid.uuid4().hex}{_LOCK}"
        trial.callback(unused.unlink, missing_ok=True)
        if not _acquire(unused, trial):
            return False
    raise BlockingIOError(
        f"Another process is training in {folder}; wait for it, or use another log_dir."
    )


def _acquire(path: Path, held: ExitStack) -> bool:
    try:
        held.enter_context(FileLock(path).acquire(blocking=False))
    except (Timeout, NotImplementedError):  # the second is how older versions report ENOSYS
        return False
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        return False
    return True
