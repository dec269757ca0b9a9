"""Sends the theories of a sweep's threads to helper processes, past Python's global lock.

`build`, callbacks and training stay where they are. A theory depends on its arguments alone, so
whenever a helper cannot give it, the thread that asked computes it itself.

A pool such as loky's cannot do this job: its workers outlive a sweep that is killed, and each
of them imports torch again. Here one process imports it, and forks the others.
"""

import ctypes
import io
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout, suppress
from multiprocessing.connection import Connection, Pipe, wait
from types import FunctionType
from typing import Any, NoReturn

import cloudpickle
import numpy as np
import torch

from .._support.memory import free_memory
from .._support.messages import collected_warnings, warn
from .._support.reproducibility import fork_safe_lock, plain_torch
from ..dynamics.building import is_unchanged
from ..dynamics.model import Model
from ..theory.budget import NoTheory

DECLINED = b""  # the reply to a question that the sweep's own process has to work out

# These three are seconds of CPU time.
_ENOUGH_TO_JUDGE = 0.3  # spent on theories so far, before their mean time is trusted
_WORTH_SENDING = 0.04  # for one theory
_WORTH_STARTING = 3.0  # for all the theories that are left
_BYTES_FOR_A_HELPER = 2**29
_POLL_SECONDS, _SECONDS_TO_END = 0.05, 5.0
_START = (
    "import sys; sys.path[:] = {path!a}; "
    "from torchonline.sweeps.helpers import main; main({descriptors})"
)
_LIBRARIES = {"torchonline", "torch", "numpy", "scipy", "llvmlite", "cloudpickle"}
_LIBRARIES |= sys.stdlib_module_names
_REGISTRY_LOCK = fork_safe_lock()


class HelperPool:
    """Up to `count` processes for the theories of `points` points. None starts until it pays.

    A thread calls `on_wait` when it begins to wait for one of them.
    """

    def __init__(self, count: int, points: int, on_wait: Callable[[], object]) -> None:
        self._count, self._points, self._on_wait = count, points, on_wait
        self._may_start = count > 1 and sys.platform == "linux" and not hasattr(sys, "frozen")
        self._lock, self._in_turn = threading.Lock(), threading.Lock()
        self._begun, self._seconds = 0, 0.0  # of the theories that were computed here
        self._running: dict[int, float] = {}  # each thread's CPU clock, and its first reading
        self._leader: subprocess.Popen | None = None
        self._connections: list[Connection] = []
        self._starting: list[Connection] = []
        self._idle: queue.SimpleQueue[Connection] = queue.SimpleQueue()
        self._declined: set[str] = set()  # the names of rules that helpers cannot run
        self._is_closed = False

    def predict(self, function: Callable[..., Any], model: Model, *arguments: Any) -> Any:
        """Return `function(model, *arguments)`, from a helper if one is idle. Points call it."""
        if self._may_start:
            return self._timed(function, model, *arguments)
        # Threads that fight over Python's lock would also take the core that the helpers load on.
        with self._in_turn:
            if self._starting:
                return function(model, *arguments)
        can_travel = model.device.type == "cpu" and model.name not in self._declined
        if not (can_travel and (reply := self._ask(function, model, arguments))):
            return function(model, *arguments)
        found, messages = unpacked(reply, known=model)
        for message, category in messages:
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
                self._on_wait()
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

    def poll(self) -> None:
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


# What follows runs in the helpers.


def main(descriptors: list[int]) -> NoReturn:
    """Fork a helper for each socket, and end them once the sweep closes stdin or dies.

    Unlike the user's process, this one is safe to fork: no other thread is at work in it.
    """
    import scipy.integrate  # noqa: F401  (once for all helpers)

    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # from now on it has others to end first
    children = []
    try:
        while descriptors:
            own = descriptors.pop()
            if not (child := os.fork()):
                _serve(own, descriptors)
            children.append(child)
            os.close(own)
        os.read(0, 1)
    finally:
        for child in children:
            os.kill(child, signal.SIGKILL)
        for child in children:
            os.waitpid(child, 0)
        os._exit(0)


class _OnlyLibraries:
    """An import hook that refuses users' modules, which may start a sweep when they are run."""

    def __init__(self) -> None:
        self._allowed = _LIBRARIES | {name.partition(".")[0] for name in sys.modules}
        self.has_refused = False

    def find_spec(self, name: str, *_: Any) -> None:
        if name.partition(".")[0] not in self._allowed:
            self.has_refused = True
            raise ModuleNotFoundError(name)


def _serve(descriptor: int, of_others: list[int]) -> NoReturn:
    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for other in of_others:
            os.close(other)
        connection = Connection(descriptor)
        sys.meta_path.insert(0, imports := _OnlyLibraries())
        connection.send_bytes(b"ready")
        while True:
            question, imports.has_refused = connection.recv_bytes(), False
            reply = answer(question)
            connection.send_bytes(DECLINED if imports.has_refused else reply)
    finally:
        os._exit(0)


def answer(question: bytes) -> bytes:
    """Compute one theory. Decline if it raises, prints or warns, which the user must see."""
    try:
        with (
            redirect_stdout(printed := io.StringIO()),
            redirect_stderr(printed),
            warnings.catch_warnings(record=True, action="always") as foreign_warnings,
            collected_warnings() as own_warnings,
            plain_torch(),
        ):
            dtype, predict, model, arguments = unpacked(question)
            torch.set_default_dtype(dtype)
            if not is_unchanged(model):  # the rule reads something that has not come along
                return DECLINED
            try:
                found = predict(model, *arguments)
            except NoTheory as refusal:
                found = refusal
        if foreign_warnings or printed.getvalue():
            return DECLINED
        return packed((found, own_warnings), known=model)
    except Exception:
        return DECLINED


# These pickles must give the same bits in a helper, and import no user's module there.


def packed(content: Any, known: Any = None) -> bytes:
    """Pickle `content`, leaving out `known`, which the other side has and gives to `unpacked`."""
    buffer = io.BytesIO()
    pickler = _Pickler(buffer) if known is None else _ReplyPickler(buffer, known)
    pickler.dump(content)
    return buffer.getvalue()


def unpacked(content: bytes, known: Any = None) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, _: Any) -> Any:
            return known

    return Unpickler(io.BytesIO(content)).load()


class _Pickler(cloudpickle.Pickler):
    """Keeps the strides of arrays, and sends users' classes and functions with their code."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and not (value.flags.forc or value.dtype.hasobject):
            # Pickle would close the gaps, and NumPy adds contiguous numbers in another order.
            first, end = np.lib.array_utils.byte_bounds(value)
            memory = bytearray(ctypes.string_at(first, end - first))
            offset = value.ctypes.data - first
            return np.ndarray, (value.shape, value.dtype, memory, offset, value.strides)
        module = value.__module__ if isinstance(value, type | FunctionType) else ""
        if module in sys.modules and module.partition(".")[0] not in _LIBRARIES:
            return self._with_its_code(value)
        return super().reducer_override(value)

    def _with_its_code(self, value: Any) -> Any:
        """Pickle a user's class or function by value. An import would miss later changes."""
        module = sys.modules[value.__module__]
        with _REGISTRY_LOCK:
            if module.__name__ in cloudpickle.list_registry_pickle_by_value():
                return super().reducer_override(value)
            cloudpickle.register_pickle_by_value(module)
            try:
                return super().reducer_override(value)
            finally:
                cloudpickle.unregister_pickle_by_value(module)


class _ReplyPickler(_Pickler):
    """Also writes a mere reference in place of one known object."""

    def __init__(self, buffer: io.BytesIO, known: Any) -> None:
        super().__init__(buffer)
        self._known = known

    def persistent_id(self, value: Any) -> str | None:
        return "known" if value is self._known else None
