"""Writing files safely, and keeping the writer's folder names out of them."""

import os
import re
import stat
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

_PAUSES = [0.05] * 10 + [0.5] * 19  # between retries; ten seconds in all
# The folders of an absolute path, in quotes and without them.
_ROOT = r"(?:/|[A-Za-z]:[\\/]|\\\\)"
_QUOTED = re.compile(rf"""(?<=(['"])){_ROOT}(?:(?!\1).)*[\\/](?=(?:(?!\1).)*\1)""")
_BARE = re.compile(rf"""(?<![^\s'"=(\[,]){_ROOT}[^\s'"]*[\\/]""")


def retry_while_locked(change: Callable[[], object]) -> None:
    """Call `change`, which replaces, renames or deletes a file, and retry while it is refused.

    Windows refuses such a change while a reader has the file open.
    """
    for pause in _PAUSES:
        try:
            change()
            return
        except PermissionError:
            time.sleep(pause)
    change()


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    """Write a file so that a crash or a full disk leaves the old version.

    A link stays a link, and a file keeps its permissions.
    """
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with _opened_like(partial, target) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        retry_while_locked(lambda: partial.replace(target))
    except OSError as error:
        raise OSError(
            error.errno,
            f"Could not write {path}: {error.strerror}. Any earlier version of it is unchanged.",
        ) from error
    finally:
        partial.unlink(missing_ok=True)


def _opened_like(new: Path, old: Path) -> BinaryIO:
    """Open `new` with the owner and permissions of `old`, and never with wider ones."""
    if not old.exists():
        return new.open("wb")
    status = old.stat()
    file = open(new, "wb", opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
    for owner in (-1, status.st_uid):  # only root may give a file away
        with suppress(OSError, AttributeError):  # Windows has no owners
            os.chown(new, owner, status.st_gid)
    with suppress(OSError):  # some file systems have no modes
        new.chmod(stat.S_IMODE(status.st_mode))
    return file


def remove_partial_files(folder: Path) -> None:
    """Delete the unfinished files of killed writers. The caller must own the folder."""
    for path in folder.glob(f".{'[0-9a-f]' * 32}.partial"):
        path.unlink(missing_ok=True)


def append_bytes(path: Path, content: bytes) -> None:
    try:
        with path.open("ab") as file:
            file.write(content)
    except OSError as error:
        raise OSError(error.errno, f"Could not write {path}: {error.strerror}.") from error


def without_folders(text: str) -> str:
    """`text` without the folders of absolute paths: `/home/ada/rule.py` becomes `…/rule.py`.

    People pass their result files on, and those should not show the writer's folders.
    """
    if "/" not in text and "\\" not in text:
        return text
    text = _QUOTED.sub("…/", text)
    for own in (Path.cwd, Path.home):  # these are known in full, so they may hold spaces
        with suppress(OSError, RuntimeError):
            if len((folder := own()).parts) > 1:
                text = re.sub(rf"(?<![\w.]){re.escape(str(folder))}(?![\w.-])", "…", text)
    return _BARE.sub("…/", text)


def texts_without_folders(values: Mapping[str, Any]) -> dict[str, Any]:
    """`without_folders` for each text among `values`. Lists hold labels, and stay as they are."""
    return {k: without_folders(v) if isinstance(v, str) else v for k, v in values.items()}
