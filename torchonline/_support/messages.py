"""What the user sees during a call: warnings that point at their own line, and progress bars."""

import inspect
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

_OUR_FRAMES = ("torchonline.", "contextlib")  # the second runs our context managers
_Collected = list[tuple[str, type[Warning]]]
_collected: ContextVar[_Collected | None] = ContextVar("collected", default=None)
_has_outer_bar = ContextVar("has_outer_bar", default=False)
_PATIENCE = 1.0  # seconds before a progress bar appears


@contextmanager
def collected_warnings() -> Iterator[_Collected]:
    """Collect this thread's calls of `warn` in a list, and do not show them.

    `warnings.catch_warnings` would do that too, but it is not thread-safe.
    """
    token = _collected.set(collected := _Collected())
    try:
        yield collected
    finally:
        _collected.reset(token)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the user's line, however deep in the package the call is."""
    if (collected := _collected.get()) is not None:
        collected.append((message, category))
        return
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_OUR_FRAMES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """Hide this thread's bars, which would write over that of a sweep or a scan."""
    token = _has_outer_bar.set(True)
    try:
        yield
    finally:
        _has_outer_bar.reset(token)


class ProgressBar:
    """A tqdm bar with these `options`.

    With `shown=None` it appears only in a terminal or a notebook, and only after a second.
    """

    def __init__(self, shown: bool | None, total: float, **options: Any) -> None:
        self._is_shown = (_has_screen() if shown is None else shown) and not _has_outer_bar.get()
        self._due = time.monotonic() + (0 if shown else _PATIENCE)
        self._options = options | {"total": total}
        self._bar: Any = None

    def update(self, done: float) -> None:
        if self._bar is not None:
            self._bar.update(done - self._bar.n)
        elif self._is_shown and time.monotonic() >= self._due:
            from tqdm import tqdm  # as text, which needs no ipywidgets in a notebook

            self._bar = tqdm(initial=done, **self._options)

    def close(self, done: float) -> None:
        if self._bar is not None:
            self._bar.n = done
            self._bar.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()


def time_bar(shown: bool | None, t_max: float) -> ProgressBar:
    """A fit's bar, which counts in t."""
    words = "{l_bar}{bar}| t = {n:.4g} of {total:g} [{elapsed}<{remaining}]"
    return ProgressBar(shown, t_max, bar_format=words)


def _has_screen() -> bool:
    ipython = sys.modules.get("IPython")
    is_notebook = ipython is not None and hasattr(ipython.get_ipython(), "kernel")
    return is_notebook or getattr(sys.stderr, "isatty", bool)()
