"""Locks that survive a fork, and running torch on one thread."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


def fork_safe_lock() -> Any:
    """A lock that is free in a forked child, where the thread that held it does not exist."""
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]
    return lock


class _TorchThreads:
    """The count of open `one_torch_thread` blocks, so that they restore the user's setting."""

    lock = fork_safe_lock()
    sections = 0
    setting = 1
    inside = threading.local()


@contextmanager
def one_torch_thread() -> Iterator[int]:
    """Run torch on one thread, since its sums round differently for each thread count.

    A forked child needs it too: there torch would wait for its parent's threads, and hang.

    Yields the count that the user had set, for work that can be split without that effect.
    """
    if getattr(_TorchThreads.inside, "active", False):
        yield _TorchThreads.setting
        return
    with _TorchThreads.lock:
        current = torch.get_num_threads()
        if not _TorchThreads.sections:
            _TorchThreads.setting = current
        _TorchThreads.sections += 1
        _TorchThreads.inside.active = True
        torch.set_num_threads(1)
    try:
        yield _TorchThreads.setting
    finally:
        with _TorchThreads.lock:
            _TorchThreads.sections -= 1
            _TorchThreads.inside.active = False
            torch.set_num_threads(_TorchThreads.setting)


@contextmanager
def plain_torch() -> Iterator[int]:
    """`one_torch_thread` without gradients, whatever gradient mode the caller is in."""
    with torch.inference_mode(False), torch.no_grad(), one_torch_thread() as threads:
        yield threads
