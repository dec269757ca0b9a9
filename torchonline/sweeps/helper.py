"""What runs in the processes that compute theories for a sweep. `helpers.py` starts them."""

import io
import os
import signal
import sys
import warnings
from contextlib import redirect_stderr, redirect_stdout
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch

from .._support.messages import collected_warnings
from .._support.threads import plain_torch
from ..dynamics.building import is_unchanged
from ..theory.budget import NoTheory
from .transit import LIBRARIES, packed, unpacked

DECLINED = b""  # the answer to a question that the sweep's own process has to work out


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
    """Refuses to import anything else: a user's module may well start a sweep when it is run."""

    def __init__(self) -> None:
        self._allowed = LIBRARIES | {name.partition(".")[0] for name in sys.modules}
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
    """Declined if anything happens that the user should see where it happens, such as an error."""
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
