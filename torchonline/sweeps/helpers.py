"""Takes the theories of a sweep's threads to other processes, past Python's global lock.

`build`, callbacks and training stay where they are. A theory depends on its arguments alone, so
whenever a helper cannot give it, the thread that asked computes it itself.
"""

import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

import torch

from .._support.memory import free_memory
from .._support.messages import warn
from ..dynamics.model import Model
from ..theory.budget import NoTheory
from .helper import DECLINED
from .transit import packed, unpacked

# CPU seconds: that show a pace; of a theory worth sending; of all that is left, to repay the start.
_ENOUGH_TO_JUDGE, _WORTH_SENDING, _WORTH_STARTING = 0.3, 0.04, 3.0
_BYTES_FOR_A_HELPER = 2**29
_POLL_SECONDS, _SECONDS_TO_END = 0.05, 5.0
_START = (
    "import sys; sys.path[:] = {path!a}; "
    "from torchonline.sweeps.helper import main; main({descriptors})"
)


class Helpers:
    """Up to `count` processes for the theories of `points` points. None starts until it pays."""

    def __init__(self, count: int, points: int) -> None:
        self._count, self._points = count, points
        self._may_start = count > 1 and sys.platform == "linux" and not hasattr(sys, "frozen")
        self._lock, self._in_turn = threading.Lock(), threading.Lock()
        self._begun, self._seconds = 0, 0.0  # of the theories that were computed here
        self._running: dict[int, float] = {}  # each thread's CPU clock, and what it read at first
        self._leader: subprocess.Popen | None = None
        self._connections: list[Connection] = []
        self._starting: list[Connection] = []
        self._idle: queue.SimpleQueue[Connection] = queue.SimpleQueue()
        self._declined: set[str] = set()  # rules, by name
        self._is_closed = False

    def predict(self, function: Callable[..., Any], model: Model, *arguments: Any) -> Any:
        """`function(model, *arguments)`, from a helper if one is idle. Points call it."""
        if self._may_start:
            return self._timed(function, model, *arguments)
        # Threads that fight over Python's lock would also take the core that the helpers load on.
        with self._in_turn:
            if self._starting:
                return function(model, *arguments)
        can_travel = model.device.type == "cpu" and model.name not in self._declined
        if not (can_travel and (reply := self._ask(function, model, arguments))):
            return function(model, *arguments)
        found, warnings = unpacked(reply, known=model)
        for message, category in warnings:
            warn(message, category)
        if isinstance(found, NoTheory):
            raise found
        return found

    def _timed(self, function: Callable[..., Any], *arguments: Any) -> Any:
        import scipy.integrate  # noqa: F401  (or the first theory would seem slow)

        clock = time.pthread_getcpuclockid(threading.get_ident())
        try:
            with self._lock:
                self._begun, self._running[clock] = self._begun + 1, time.clock_gettime(clock)
            return function(*arguments)
        finally:
            with self._lock:
                now = time.clock_gettime(clock)
                self._seconds += now - self._running.pop(clock, now)

    def _ask(self, function: Callable[..., Any], model: Model, arguments: tuple) -> bytes:
        try:
            connection = self._idle.get_nowait()
        except queue.Empty:
            return DECLINED
        try:
            question = packed((torch.get_default_dtype(), function, model, arguments))
        except Exception:  # anything's __reduce__ may raise anything
            reply = DECLINED
        else:
            try:
                connection.send_bytes(question)
                while not connection.poll(_POLL_SECONDS):  # in between, it can be interrupted
                    pass
                reply = connection.recv_bytes()
            except (OSError, EOFError):  # the helper has died, and is not asked again
                if self._is_closed:
                    raise KeyboardInterrupt from None
                return DECLINED
        if reply == DECLINED:
            self._declined.add(model.name)
        self._idle.put(connection)
        return reply

    def look_after(self) -> None:
        """Start the helpers if that pays, and hand out those that are ready. Call it often."""
        if self._may_start and self._would_pay():
            self._may_start = False
            with suppress(OSError):  # no more processes or files are allowed, say
                self._start()
        for connection in [x for x in self._starting if wait([x], 0)]:
            self._starting.remove(connection)
            with suppress(OSError, EOFError):
                connection.recv_bytes()
                self._idle.put(connection)

    def _would_pay(self) -> bool:
        seconds = self._seconds
        with self._lock, suppress(OSError):  # an interrupted thread may have left its clock here
            seconds += sum(time.clock_gettime(x) - first for x, first in self._running.items())
        each, waiting = seconds / max(1, self._begun), self._points - self._begun
        is_slow = each >= _WORTH_SENDING and each * waiting >= _WORTH_STARTING
        return seconds >= _ENOUGH_TO_JUDGE and is_slow and waiting > 0

    def _start(self) -> None:
        affordable = free_memory()[0] // _BYTES_FOR_A_HELPER - 1
        count = min(self._count, self._points - self._begun, affordable)
        if count < 1 or not sys.executable:
            return
        ours, theirs = zip(*(Pipe() for _ in range(count)), strict=True)
        descriptors = [connection.fileno() for connection in theirs]
        path = [entry for entry in sys.path if isinstance(entry, str)]
        self._connections += ours
        try:
            # Not by multiprocessing, which would run the user's script again. In a session of its
            # own, so that Ctrl-C reaches only the sweep.
            self._leader = subprocess.Popen(
                [sys.executable, "-c", _START.format(path=path, descriptors=descriptors)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,
            )
            self._starting += ours
        finally:
            for connection in theirs:
                connection.close()

    def close(self) -> None:
        """End the helpers, even in the middle of a theory."""
        self._is_closed, self._may_start = True, False
        if (leader := self._leader) is not None:
            self._leader = None
            leader.terminate()  # which it heeds only while it is still importing
            try:
                leader.communicate(b"\n", _SECONDS_TO_END)
            except subprocess.TimeoutExpired:
                os.killpg(leader.pid, signal.SIGKILL)
                leader.wait()
        for connection in self._connections:
            connection.close()
