"""Warnings that point at the user's line, however deep in the package they arise."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_OUR_FRAMES = ("torchonline.", "contextlib")  # the second runs our context managers
_Collected = list[tuple[str, type[Warning]]]
_collected: ContextVar[_Collected | None] = ContextVar("collected", default=None)


@contextmanager
def collected_warnings() -> Iterator[_Collected]:
    """Hold back what `warn` says in this thread. `warnings.catch_warnings` is not thread-safe."""
    token = _collected.set(collected := _Collected())
    try:
        yield collected
    finally:
        _collected.reset(token)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    if (collected := _collected.get()) is not None:
        collected.append((message, category))
        return
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_OUR_FRAMES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
