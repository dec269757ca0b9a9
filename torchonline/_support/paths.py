"""Text for files that people pass on, without the folders of the machine that wrote it."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

_ROOT = r"(?:/|[A-Za-z]:[\\/]|\\\\)"
_QUOTED = re.compile(rf"""(?<=(['"])){_ROOT}(?:(?!\1).)*[\\/](?=(?:(?!\1).)*\1)""")
_BARE = re.compile(rf"""(?<![^\s'"=(\[,]){_ROOT}[^\s'"]*[\\/]""")


def without_folders(text: str) -> str:
    """`/home/ada/rule.py` becomes `…/rule.py`."""
    if "/" not in text and "\\" not in text:
        return text
    text = _QUOTED.sub("…/", text)
    for own in (Path.cwd, Path.home):  # only here is it known where a name with spaces ends
        with suppress(OSError, RuntimeError):
            if len((folder := own()).parts) > 1:
                text = re.sub(rf"(?<![\w.]){re.escape(str(folder))}(?![\w.-])", "…", text)
    return _BARE.sub("…/", text)


def texts_without_folders(values: Mapping[str, Any]) -> dict[str, Any]:
    """Lists stay as they are: those of a fit's settings hold labels."""
    return {k: without_folders(v) if isinstance(v, str) else v for k, v in values.items()}
