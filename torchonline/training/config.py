"""What the user gave to a trainer, and the checks of the arguments that only a trainer has."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._support import arguments
from ..dynamics.config import Config
from ..dynamics.description import check_start
from ..dynamics.model import Model
from .callbacks import Callback

Starts = str | Tensor  # "shared", "random", or float64 [replicas, all learners' units, N]
_KINDS = "'shared', 'random' or a [replicas, units, N] tensor"
_MOST_TEST_INPUTS = 10**9


@dataclass(frozen=True, eq=False, kw_only=True)
class TrainerConfig(Config):
    """A model's `Config`, and how to run it. `fit` may replace fields, and later fits keep them."""

    replicas: int
    engine: str
    backend: str
    theory: str | None
    fluctuations: bool
    test_size: int
    starts: Starts
    seed: int
    seed_was_drawn: bool  # then a checkpoint's seed replaces it
    callbacks: tuple[Callback, ...]
    progress: bool | None


def check_callbacks(callbacks: Any) -> tuple[Callback, ...]:
    listed = tuple(callbacks) if isinstance(callbacks, list | tuple) else (callbacks,)
    for callback in listed:
        if not isinstance(callback, Callback):
            raise TypeError(
                f"callbacks must be instances of a subclass of Callback, got {callback!r}."
            )
    return listed


def check_test_size(test_size: Any) -> int:
    size = arguments.integer("test_size", test_size, 0)
    if size > _MOST_TEST_INPUTS:
        raise ValueError(
            f"test_size={size:,} is past the limit of {_MOST_TEST_INPUTS:,}. Each point measures "
            "every replica on that many inputs, and 10⁶ already give three digits."
        )
    return size


def check_starts(starts: Any, model: Model, replicas: int) -> Starts:
    """Returns the word, or one copy of all the weights. A dict has a tensor for each learner."""
    if isinstance(starts, str):
        if starts not in ("shared", "random"):
            raise ValueError(f"starts must be {_KINDS}, got {starts!r}.")
        most = max(learner.units for learner in model.learners)
        if starts == "random" and most > model.size:
            raise ValueError(
                f"starts='random' turns the units together, which needs in_features of at least "
                f"{most}; got {model.size}."
            )
        return starts
    learners, like = model.learners, model.task.teacher_rows
    if isinstance(starts, Mapping):
        if set(starts) != set(model.names) or not starts:
            raise ValueError(
                f"starts has the names {list(starts)}, but the learners are {model.names}."
            )
        parts = [
            _tensor(f"starts[{x.name!r}]", starts[x.name], (replicas, x.units, model.size), like)
            for x in learners
        ]
        weight = torch.cat(parts, 1)
    else:
        shape = (replicas, sum(learner.units for learner in learners), model.size)
        weight = _tensor("starts", starts, shape, like)
    for learner, rows in zip(learners, weight.split([x.units for x in learners], 1), strict=True):
        check_start("starts", rows, learner.student.spherical)
    return weight


def _tensor(name: str, value: Any, shape: tuple[int, int, int], like: Tensor) -> Tensor:
    if isinstance(value, list | tuple) and value and all(isinstance(x, Tensor) for x in value):
        value = torch.stack(list(value))
    if not isinstance(value, Tensor | np.ndarray):
        raise TypeError(f"{name} must be {_KINDS}, got {type(value).__name__}.")
    if shape[1] == 1 and value.ndim == 2:
        value = value[:, None]
    if tuple(value.shape) != shape:
        raise ValueError(
            f"{name} must have the shape [replicas, units, in_features] = {list(shape)}, got "
            f"{list(value.shape)}. Pass replicas= to match it."
        )
    return torch.tensor(arguments.array(name, value), dtype=like.dtype, device=like.device)
