"""What makes a run repeatable: torch on one thread, seeded generators, and checks of tensors.

The library draws from private generators, and seeds the global ones only around users' code.
"""

import hashlib
import math
import os
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor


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


# Held by whoever seeds or inspects the global generators, which threads share.
GLOBAL_GENERATORS = fork_safe_lock()


def stream_key(*parts: int | str) -> int:
    """A 64-bit hash of `parts`, to seed a random stream with."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def keyed_generator(device: torch.device, *parts: int | str, offset: int = 0) -> torch.Generator:
    """A private generator for `parts`.

    They are hashed first, because torch's CPU generator drops the high 32 bits of a seed.
    """
    return torch.Generator(device).manual_seed((stream_key(*parts) + offset) % 2**64)


@contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """Seed the global generators of torch, NumPy and Python for users' code, then put them back."""
    on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    generators = (torch.default_generator, *on_gpus)
    with GLOBAL_GENERATORS:
        states = [generator.get_state() for generator in generators]
        numpy, python = np.random.get_state(), random.getstate()
        if isinstance(numpy, tuple):  # NumPy takes the key back much faster as a list
            numpy = numpy[0], numpy[1].tolist(), *numpy[2:]
        try:
            for generator in generators:
                generator.manual_seed(seed)
            np.random.seed(seed % 2**32)
            random.seed(seed)
            yield
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)
            np.random.set_state(numpy)
            random.setstate(python)


def next_seed(generator: torch.Generator) -> int:
    """A seed for another generator, drawn from this one."""
    return int(torch.randint(2**62, (), generator=generator, device=generator.device))


def fingerprint(value: Tensor) -> Tensor:
    """A tensor's norm, four projections and size. Unlike a hash, these tolerate rounding."""
    each, at_once = [], 2**18  # in parts, so that a large data set is not copied
    whole = value.detach().flatten()
    for first in range(0, len(whole) or 1, at_once):
        flat = whole[first : first + at_once].double().nan_to_num(0, 0, 0)
        waves = (_kept_waves if len(flat) <= 2**12 else _waves)(first, len(flat), flat.device)
        each.append([torch.linalg.vector_norm(flat).item(), *(waves @ flat).tolist(), len(flat)])
    norms, *others = zip(*each, strict=True)
    return torch.tensor([math.hypot(*norms), *map(sum, others)], dtype=torch.float64, device="cpu")


def _waves(first: int, count: int, device: torch.device) -> Tensor:
    """The four directions of a fingerprint, at `count` entries from the `first`."""
    phases = torch.arange(first, first + count, dtype=torch.float64, device=device)
    return torch.outer(phases.new_tensor([0.0, 0.7, 1.9, 2.9]), phases).add_(1).cos_()


_kept_waves = lru_cache(32)(_waves)


def same_fingerprint(a: Tensor, b: Tensor) -> bool:
    """Whether two fingerprints are of the same tensor, up to another machine's rounding."""
    return bool(a[-1] == b[-1] and ((a - b).abs() <= 1e-6 * a[0]).all())


def same_values(before: Tensor | None, now: Tensor | None) -> bool:
    """Whether two tensors are exactly equal, on any devices. NaN equals NaN."""
    if before is None or now is None:
        return before is now
    now = now.to(before)
    return before.shape == now.shape and (now.equal(before) or now.allclose(before, 0, 0, True))
