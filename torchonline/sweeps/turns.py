"""Lets a sweep's threads set up their points one after another.

A set-up is mostly Python between tiny torch operations, each of which hands over Python's global
lock. Threads that do this side by side take much longer than they do in turn. A point ends its turn
when it is done, goes on to train at length, or waits for a helper process.
"""

import threading
import time

_LONGEST_TURN = 0.05  # seconds. A set-up that takes longer may well be outside Python.


class Turns:
    """A lock that frees itself after `_LONGEST_TURN`. It saves time, and protects nothing."""

    def __init__(self) -> None:
        self._first_in_line, self._is_free = threading.Lock(), threading.Event()
        self._holder, self._ends = 0, 0.0

    def take(self) -> None:
        with self._first_in_line:
            self._is_free.wait(self._ends - time.monotonic())
            self._holder, self._ends = threading.get_ident(), time.monotonic() + _LONGEST_TURN
            self._is_free.clear()

    def give(self) -> None:
        """End this thread's turn, if it still has it."""
        if self._holder == threading.get_ident():
            self._is_free.set()
