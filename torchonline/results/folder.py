"""A folder that belongs to one run or sweep: choosing it, finding it again, and holding it."""

import errno
import itertools
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from .._support.files import write_atomically
from .._support.messages import warn
from . import own_files

_LOCK, _CLAIM, _OWNER = ".lock", ".claim", ".owner"
_NO_LOCKS = (errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.ENOSYS)


class Kind(NamedTuple):
    name: str  # also of the subfolder that it takes among other files
    first_file: str
    content: bytes  # of that file; see `own_files`


RUN = Kind("run", "checkpoint.pt", own_files.CHECKPOINT)
SWEEP = Kind("sweep", "sweep.json", own_files.SWEEP)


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
    """Hidden files count only if a run needs their names: one killed at its start leaves those."""
    if not folder.is_dir():
        return os.path.lexists(folder)
    with suppress(FileNotFoundError):  # another process has just given up its lock
        if (folder / _LOCK).stat().st_size:
            return True
    return any(folder.glob("[!.]*")) or not own_files.may_write(folder / _OWNER, own_files.OWNER)


def _is_earlier_run(folder: Path) -> bool:
    """Or a sweep. A `result.nc` proves nothing, since users save those anywhere."""
    return (
        any(own_files.is_own(folder / kind.first_file, kind.content) for kind in (RUN, SWEEP))
        or bool(own_files.event_files(folder / "simulation"))
        or any(folder.glob("*=*/point.npz"))
    )


def _numbered(first: Path) -> Iterator[Path]:
    yield first
    yield from (first.with_name(f"{first.name}-{number}") for number in itertools.count(2))


def _holds_working_directory(folder: Path) -> bool:
    with suppress(OSError):
        return Path.cwd().is_relative_to(folder)
    return False


def _choices(wanted: Path, kind: Kind) -> Iterator[Path]:
    """`wanted`, and then its siblings if it is another run's, or else its subfolders."""
    yield wanted
    is_a_run = not is_taken(wanted) or _is_earlier_run(wanted)
    if is_a_run and not _holds_working_directory(wanted):
        yield from itertools.islice(_numbered(wanted), 1, None)
    else:
        yield from _numbered(wanted / kind.name)


def to_resume(wanted: Path, kind: Kind) -> Path:
    """Where an earlier call with this `log_dir` went, or where a first one goes."""
    if not is_taken(wanted) or _is_earlier_run(wanted):
        return wanted
    subfolders = wanted.glob(f"{kind.name}*")
    named = (path for path in subfolders if re.fullmatch(rf"{kind.name}(-\d+)?", path.name))
    found = sorted(filter(_is_earlier_run, named))
    if len(found) > 1:
        raise ValueError(
            f"Cannot resume: {wanted} holds several {kind.name}s, "
            f"{', '.join(path.name for path in found)}. Pass one of those folders as log_dir."
        )
    if not found and (wanted / kind.first_file).exists():
        return wanted  # reading that file will say what is wrong with it
    return found[0] if found else next(x for x in _numbered(wanted / kind.name) if not is_taken(x))


def announce(wanted: Path, folder: Path, kind: Kind) -> None:
    if folder != wanted:
        cause = "holds other files" if folder.parent == wanted else "is taken"
        warn(f"The log_dir {wanted} {cause}, so this {kind.name} is in {folder}.")


@contextmanager
def locked(folder: Path) -> Iterator[Path]:
    """Own `folder` for a while. The system frees the lock if the process dies."""
    with ExitStack() as held:
        _lock(folder, held)
        yield folder


@contextmanager
def claimed(wanted: Path, kind: Kind) -> Iterator[Path]:
    """Lock the first free folder for this `log_dir`. Put a file in it to keep it afterwards."""
    for folder in _choices(wanted, kind):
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


class Signature:
    """A random token in a folder, which shows who began to write there last.

    Locks are not enough: some file systems have none, a trainer holds none between its fits, and
    a folder that is deleted takes its lock along.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._path, self._token = folder / _OWNER, uuid.uuid4().hex.encode()
        own_files.refuse_other(self._path, own_files.OWNER, "a file")
        write_atomically(self._path, self._token)

    @property
    def is_there(self) -> bool:
        with suppress(FileNotFoundError):
            return self._path.read_bytes() == self._token
        return False

    def check(self) -> None:
        if not self.is_there and self._path.exists():
            raise BlockingIOError(
                f"Another process has begun to train in {self.folder}, so this one stops "
                "and leaves the folder to it. Give each its own log_dir."
            )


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
