"""Progress bars, which appear only once a run has lasted a second."""

import sys
import time
from typing import Any, Self

_PATIENCE = 1.0  # seconds


class Bar:
    """With `shown=None` it appears only in a terminal or a notebook. `options` are tqdm's."""

    def __init__(self, shown: bool | None, total: float, **options: Any) -> None:
        self._is_shown = _has_screen() if shown is None else shown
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


class Progress(Bar):
    """A fit's bar, which counts in t."""

    def __init__(self, shown: bool | None, t_max: float) -> None:
        words = "{l_bar}{bar}| t = {n:.4g} of {total:g} [{elapsed}<{remaining}]"
        super().__init__(shown, t_max, bar_format=words)


def _has_screen() -> bool:
    ipython = sys.modules.get("IPython")
    is_notebook = ipython is not None and hasattr(ipython.get_ipython(), "kernel")
    return is_notebook or getattr(sys.stderr, "isatty", bool)()
