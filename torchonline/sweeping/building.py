"""Calling the user's `build`, so that no point depends on the points before it or beside it."""

import copy
import os
import random
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ..probe import CheckedRule
from ..probe.guards import global_generators
from ..reproducible import GLOBAL_GENERATORS, stream_key
from ..trainer import Trainer
from ..training.settings import fingerprints
from .outcome import Misuse

# The memory of the students that points have trained, by its address.
_trained: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()

if hasattr(os, "register_at_fork"):  # the thread that held the lock is not in a forked worker
    os.register_at_fork(after_in_child=GLOBAL_GENERATORS._at_fork_reinit)  # type: ignore[attr-defined]


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Own the global generators of torch, NumPy and Python, and put them back afterwards."""
    if seed >= 2**32:  # torch's CPU generator would drop the high bits
        seed = stream_key(seed) % 2**32
    with GLOBAL_GENERATORS:
        cpu, numpy, python = torch.get_rng_state(), np.random.get_state(), random.getstate()
        cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else None
        try:
            torch.default_generator.manual_seed(seed)
            torch.cuda.manual_seed_all(seed)
            np.random.seed(seed)
            random.seed(seed)
            yield
        finally:
            torch.set_rng_state(cpu)
            np.random.set_state(numpy)
            random.setstate(python)
            if cuda is None:  # asking for its state would have started CUDA
                torch.cuda.manual_seed_all(torch.initial_seed())
            else:
                torch.cuda.set_rng_state_all(cuda)


def check_built(trainer: object) -> Trainer:
    if not isinstance(trainer, Trainer):
        raise TypeError(f"build must return a Trainer, got {trainer!r}; the sweep calls its fit.")
    if trainer._log is not None:
        raise Misuse(
            f"build returned a Trainer with log_dir={str(trainer._log.folder)!r}. Pass log_dir to "
            "sweep instead, which gives each point a folder in it."
        )
    return trainer


def _refuse_global_draws(rule: CheckedRule) -> None:
    """Such draws would take numbers away from the `build` of another point."""

    def states() -> tuple[bytes, dict[str, Any]]:
        return torch.get_rng_state().numpy().tobytes(), global_generators()

    for _ in range(4):  # another thread may move a generator once, but not every time
        before = states()
        fingerprints(rule)  # calls the teacher and the input function
        if states() == before:
            return
    raise Misuse(
        "The teacher or the input function draws from a global generator, so the points could "
        "not be reproduced. Use the teacher's noise_var or flip_prob, and the generator that "
        "inputs(count, generator) is given."
    )


def isolate(trainer: Trainer, rule: CheckedRule) -> None:
    """Refuse a student that another point trains, and copy teachers that a `build` may alter."""
    _refuse_global_draws(rule)
    weight = trainer.student.weight
    if weight.data_ptr() in _trained:
        raise Misuse(
            "build returned a student that another point has trained, so one curve would start "
            "where the other ends. Make the Student inside build, or pass copy.deepcopy(student)."
        )
    _trained[weight.data_ptr()] = weight.untyped_storage()
    trainer._watch = copy.deepcopy(trainer._watch)
    if rule.problem.custom_teacher is None:  # a copy would cut its hooks off from their owners
        trainer.teacher = copy.deepcopy(trainer.teacher)
