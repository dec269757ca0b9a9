"""Ctrl-C and SIGTERM, held back until the replicas all stand at the same example."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def deferred_signals(*numbers: signal.Signals) -> Iterator[list[int]]:
    """Yields the signals that have come, and delivers them at the end or on a second Ctrl-C."""
    pending: list[int] = []
    previous: dict[int, Any] = {}

    def deliver() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)
        previous.clear()
        if pending:
            signal.raise_signal(pending[-1])

    def hold(number: int, frame: Any) -> None:
        pending.append(number)
        if pending.count(signal.SIGINT) > 1:
            deliver()

    if threading.current_thread() is threading.main_thread():
        for number in numbers:
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                previous[number] = signal.signal(number, hold)
    try:
        yield pending
    finally:
        if previous:
            deliver()
