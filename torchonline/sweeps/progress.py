"""A sweep's one progress bar."""

import time
from typing import Any, Self

_PATIENCE = 1.0  # seconds


class PointCount:
    """If `is_wanted`, it appears in a terminal or a notebook once the sweep has proved long."""

    def __init__(self, total: int, is_wanted: bool) -> None:
        self._total, self._is_wanted = total, is_wanted
        self._due = time.monotonic() + _PATIENCE
        self._bar: Any = None

    def __enter__(self) -> Self:
        return self

    def show(self, done: int) -> None:
        if self._bar is not None:
            self._bar.update(done - self._bar.n)
        elif self._is_wanted and time.monotonic() >= self._due:
            from tqdm.auto import tqdm

            # miniters=0 keeps the clock going through a long point.
            self._bar = tqdm(
                total=self._total, initial=done, unit="point", disable=None, miniters=0, smoothing=0
            )

    def __exit__(self, *error: object) -> None:
        if self._bar is not None:
            self._bar.close()
