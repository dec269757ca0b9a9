"""Random streams that a seed fixes: private generators, and the global ones for users' code."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from .threads import fork_safe_lock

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
