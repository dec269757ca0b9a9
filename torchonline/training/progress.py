"""A progress bar that short runs never see."""

import time
from typing import Any

_PATIENCE = 1.0  # seconds


class Progress:
    """With `shown=None` it appears in a terminal or a notebook, once the run has proved long."""

    def __init__(self, shown: bool | None, t_max: float) -> None:
        self._shown, self._t_max = shown, t_max
        self._due = time.monotonic() + (0 if shown else _PATIENCE)
        self._bar: Any = None

    def update(self, t: float) -> None:
        if self._bar is not None:
            self._bar.update(t - self._bar.n)
        elif self._shown is not False and time.monotonic() >= self._due:
            from tqdm.auto import tqdm

            self._bar = tqdm(
                total=self._t_max,
                initial=t,
                disable=None if self._shown is None else False,
                bar_format="{l_bar}{bar}| t = {n:.4g} of {total:g} [{elapsed}<{remaining}]",
            )

    def close(self, t: float) -> None:
        if self._bar is not None:
            self._bar.n = t
            self._bar.close()
