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

from .._support import arguments
from .._support.files import write_atomically
from .._support.messages import warn
from . import own_files

_LOCK, _CLAIM, _OWNER = ".lock", ".claim", ".owner"
_NO_LOCKS = (errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.ENOSYS)


class FolderKind(NamedTuple):
    """Whether a folder is a run's or a sweep's."""

    name: str  # also the name of the subfolder that it takes among other files
    first_file: str
    pattern: bytes  # how that file begins; see `own_files`


RUN = FolderKind("run", "checkpoint.pt", own_files.CHECKPOINT)
SWEEP = FolderKind("sweep", "sweep.json", own_files.SWEEP)


def folder_for(kind: FolderKind, log_dir: Any, resume: Any) -> "Folder | None":
    """Check the arguments `log_dir` and `resume`. Nothing is written yet."""
    resume = arguments.flag("resume", resume)
    if log_dir is None:
        if resume:
            raise ValueError(f"resume=True needs the log_dir that holds the {kind.name}, got None.")
        return None
    if not isinstance(log_dir, str | os.PathLike) or log_dir == "":
        raise TypeError(f"log_dir must be a folder's path or None, got {log_dir!r}.")
    path = Path(log_dir).expanduser().resolve()
    existing = next(part for part in (path, *path.parents) if part.exists())
    if not existing.is_dir():
        raise ValueError(
            f"log_dir must be a folder, but {existing} is a file; choose another name."
        )
    return Folder(kind, path, resume)


class Folder:
    """The folder of one run or sweep: the `wanted` one, or a free one near it.

    Its owner locks it while it trains, and signs it with a random token before it writes. Locks are
    not enough: some file systems have none, a trainer holds none between its fits, and a folder
    that is deleted takes its lock along.
    """

    def __init__(self, kind: FolderKind, wanted: Path, resume: bool) -> None:
        self._kind, self._wanted, self.resume = kind, wanted, resume
        self.path, self.is_held = wanted, False
        self._announced = wanted
        self._token: bytes | None = None
        self._is_token_new = False  # each hold that writes signs anew

    @property
    def is_signed(self) -> bool:
        """Whether this object has ever written into a folder."""
        return self._token is not None

    @contextmanager
    def held(self) -> Iterator[bool]:
        """Own the folder for a while. Yields True if it was lost, and a new one had to be taken."""
        kind, wanted, was_lost = self._kind, self._wanted, False
        with ExitStack() as locks:
            if self.resume and not self.is_signed:
                self.path = _to_resume(wanted, kind)
                locks.enter_context(locked(self.path))
            elif not self.is_signed:
                self.path = locks.enter_context(claimed(wanted, kind))
            elif was_lost := not self._lock_if_still_ours(locks):
                lost = self.path
                self.path = self._announced = locks.enter_context(claimed(wanted, kind))
                warn(f"Another trainer has taken {lost}, so this run goes on in {self.path}.")
            if self.path not in (self._announced, wanted):
                cause = "holds other files" if self.path.parent == wanted else "is taken"
                warn(f"The log_dir {wanted} {cause}, so this {kind.name} is in {self.path}.")
            self._announced, self.is_held, self._is_token_new = self.path, True, False
            try:
                yield was_lost
            finally:
                self.is_held = False

    def sign_or_check(self) -> None:
        """Call this before each write. It raises once another process has signed the folder."""
        owner = self.path / _OWNER
        if not self._is_token_new:
            token = uuid.uuid4().hex.encode()
            own_files.refuse_other(owner, own_files.OWNER, "a file")
            write_atomically(owner, token)
            self._token, self._is_token_new = token, True
        elif not self._has_our_token() and owner.exists():
            raise BlockingIOError(
                f"Another process has begun to train in {self.path}, so this one stops "
                "and leaves the folder to it. Give each its own log_dir."
            )

    def _has_our_token(self) -> bool:
        with suppress(FileNotFoundError):
            return (self.path / _OWNER).read_bytes() == self._token
        return False

    def _lock_if_still_ours(self, locks: ExitStack) -> bool:
        if is_taken(self.path) and not self._has_our_token():
            return False
        with ExitStack() as attempt, suppress(BlockingIOError):
            attempt.enter_context(locked(self.path))
            if not is_taken(self.path) or self._has_our_token():
                locks.enter_context(attempt.pop_all())
                return True
        return False


def is_taken(folder: Path) -> bool:
    """Whether the folder holds anything but the hidden files of a run killed at its start."""
    if not folder.is_dir():
        return os.path.lexists(folder)
    with suppress(FileNotFoundError):  # another process has just given up its lock
        if (folder / _LOCK).stat().st_size:
            return True
    return any(folder.glob("[!.]*")) or not own_files.may_write(folder / _OWNER, own_files.OWNER)


def _is_earlier_run(folder: Path) -> bool:
    """Whether a run or a sweep wrote it. Users save a `result.nc` anywhere, so that is no sign."""
    return (
        any(own_files.is_own(folder / kind.first_file, kind.pattern) for kind in (RUN, SWEEP))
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


def _choices(wanted: Path, kind: FolderKind) -> Iterator[Path]:
    """Yield `wanted`, and then its siblings if it is another run's, or else its subfolders."""
    yield wanted
    is_a_run = not is_taken(wanted) or _is_earlier_run(wanted)
    if is_a_run and not _holds_working_directory(wanted):
        yield from itertools.islice(_numbered(wanted), 1, None)
    else:
        yield from _numbered(wanted / kind.name)


def _to_resume(wanted: Path, kind: FolderKind) -> Path:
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


@contextmanager
def locked(folder: Path) -> Iterator[Path]:
    """Own `folder` for a while. The system frees the lock if the process dies."""
    with ExitStack() as held:
        _lock(folder, held)
        yield folder


@contextmanager
def claimed(wanted: Path, kind: FolderKind) -> Iterator[Path]:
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


def _lock(folder: Path, held: ExitStack) -> bool:
    """Lock the folder until `held` closes. False if the file system has no locks."""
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
