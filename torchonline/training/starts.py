"""The trainer's `starts`: whether replicas begin alike, at random, or from given weights."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._support import arguments
from ..dynamics.description import check_start
from ..dynamics.model import Model
from ..engines.population import Key, Population, random_starts
from ..theory.snapshot import TheoryState

Starts = str | Tensor  # "shared", "random", or float64 [replicas, all learners' units, N]
_KINDS = "'shared', 'random' or a [replicas, units, N] tensor"


def check_starts(starts: Any, model: Model, replicas: int) -> Starts:
    """A dict has a tensor for each learner. Tensors are copied."""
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
    for learner, rows in zip(learners, _of_each(model, weight), strict=True):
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


def _of_each(model: Model, weight: Tensor) -> list[Tensor]:
    return list(weight.split([learner.units for learner in model.learners], -2))


def first_students(
    starts: Starts, model: Model, weight: Tensor, replicas: int, key: Key
) -> tuple[Population, TheoryState]:
    """For the simulation and for the theory, where the modules have `weight`."""
    if isinstance(starts, Tensor):
        return Population(starts.to(weight)), TheoryState.of(
            starts.to(weight), model.inputs.spectrum
        )
    if starts == "shared":
        return Population(weight[None]), TheoryState.of(weight[None])
    each = _of_each(model, weight)
    scatter = torch.block_diag(*(rows @ rows.T for rows in each)).cpu().numpy()
    return random_starts(each, replicas, key), TheoryState(torch.zeros_like(weight), scatter)
