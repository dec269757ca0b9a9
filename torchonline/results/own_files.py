"""Tells the library's files from a user's, by their content. No other is replaced or deleted."""

import errno
import re
from pathlib import Path

from .._support.files import retry_while_locked

_HEAD = 2**16  # bytes

# How each kind of file begins, in every release.
RESULT = rb"\x89HDF\r\n(?=.*format_version)(?=.*torchonline)"
CHECKPOINT = rb"PK.{,200}format_version.{,20}torchonline"
PICTURE = rb"\x89PNG.{,200}Matplotlib.{,200}pHYs\0\0\x10\xeb"  # at 110 dots per inch
OWNER = rb"[0-9a-f]{32}\Z"
SWEEP = rb'\{"format_version": \d+, "torchonline"'
SIGNATURE = rb'\{"settings": \{"rule"'
ERROR = rb"This point raised an error|.{,200}Traceback \(most recent call last\)"

_EVENTS = re.compile(r"events\.out\.tfevents\.\d+\.\d{9}\.[0-9a-f]{8}")


def is_own(path: Path, pattern: bytes) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return re.match(pattern, file.read(_HEAD), re.DOTALL) is not None


def may_write(path: Path, pattern: bytes) -> bool:
    """Whether nothing of the user's would be lost."""
    return (
        not path.exists() or is_own(path, pattern) or (path.is_file() and not path.stat().st_size)
    )


def refuse_other(path: Path, pattern: bytes, what: str) -> None:
    if not may_write(path, pattern):
        raise FileExistsError(
            errno.EEXIST,
            f"{path} exists and is not {what} of torchonline, so it is not replaced. "
            "Rename or delete it, or write elsewhere.",
        )


def delete(path: Path, pattern: bytes) -> None:
    if is_own(path, pattern):
        retry_while_locked(path.unlink)


def event_files(folder: Path) -> list[Path]:
    """The library's event files. Others have a host in their name, or are links."""
    paths = folder.glob("events.out.tfevents.*")
    return [path for path in paths if _EVENTS.fullmatch(path.name) and not path.is_symlink()]
