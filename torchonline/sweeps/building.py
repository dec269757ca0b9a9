"""Calling the user's `build`, so that no point depends on the points before it or beside it."""

import copy
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .._support.seeds import GLOBAL_GENERATORS, seeded_globals, stream_key
from ..dynamics.model import Model
from ..training.preparation import Setup
from ..training.trainer import Trainer, setup_of
from .outcome import Misuse

# The memory of the students that points have trained, by its address.
_trained: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """`seeded_globals`, also for a CUDA that `build` is the first to use."""
    if seed >= 2**32:  # torch's CPU generator would drop the high bits
        seed = stream_key(seed) % 2**32
    with GLOBAL_GENERATORS:
        had_cuda = torch.cuda.is_initialized()
        try:
            with seeded_globals(seed):
                torch.cuda.manual_seed_all(seed)
                yield
        finally:
            if not had_cuda:  # asking for its state would have started CUDA
                torch.cuda.manual_seed_all(torch.initial_seed())


def check_built(trainer: object) -> Trainer:
    if not isinstance(trainer, Trainer):
        raise TypeError(f"build must return a Trainer, got {trainer!r}; the sweep calls its fit.")
    if (log := setup_of(trainer).log) is not None:
        raise Misuse(
            f"build returned a Trainer with log_dir={str(log.folder)!r}. Pass log_dir to "
            "sweep instead, which gives each point a folder in it."
        )
    return trainer


def refuse_trained_students(setup: Setup) -> None:
    for weight in (student.weight for student in setup.given.students.values()):
        if weight.data_ptr() in _trained:
            raise Misuse(
                "build returned a student that another point has trained, so one curve would start "
                "where the other ends. Make the Student inside build, or pass "
                "copy.deepcopy(student)."
            )
        _trained[weight.data_ptr()] = weight.untyped_storage()


def isolated(setup: Setup, model: Model) -> Setup:
    """With copies of the teachers, which another point's `build` may alter."""
    given = setup.given
    # A copy of a teacher with hooks would cut them off from their owners.
    is_called = model.task.custom_teacher is not None
    teacher = given.teacher if is_called else copy.deepcopy(given.teacher)
    return setup._replace(given=given._replace(teacher=teacher, watch=copy.deepcopy(given.watch)))
