"""What the user gave to a trainer and to its `fit`, and the checks of those arguments."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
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
_ROUNDING = 1e-6  # times may have passed through float32
_SAME_TIME = 1e-12  # a relative difference; earlier releases rounded their times differently
_MOST_EXAMPLES = 2**53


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

    @property
    def starts_from_modules(self) -> bool:
        return isinstance(self.starts, str) and self.starts == "shared"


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
    learners, like = model.learners, model.task.teacher_weights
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


@dataclass(frozen=True, eq=False)
class FitTimes:
    """The trainer's clock at the `start` and `end` of one fit, and the `points` to record."""

    start: float
    end: float
    points: np.ndarray


@dataclass(frozen=True, eq=False)
class ResumedTimes:
    """A value for `times` under which those that are already `stored` keep their exact bits."""

    given: Any
    stored: np.ndarray


def check_times(now: float, t_max: Any, times: Any, size: int, recorded_now: bool) -> FitTimes:
    """Check `fit`'s arguments. If an earlier fit has `recorded_now`, that point is left out."""
    times, stored = (times.given, times.stored) if isinstance(times, ResumedTimes) else (times, ())
    t_max = arguments.number("t_max", t_max, 0)
    if t_max < now * (1 - _ROUNDING):
        raise ValueError(
            f"t_max={t_max:g} lies before the trainer's clock, which reads {now:g}. It is the time "
            f"to stop at, not a duration: pass t_max={now + t_max:g} to train for {t_max:g} more."
        )
    if t_max * size > _MOST_EXAMPLES:
        raise ValueError(f"t_max={t_max:g} means {t_max * size:.3g} examples; the limit is 2**53.")
    t_max = max(t_max, now)
    if isinstance(times, numbers.Number) or getattr(times, "ndim", None) == 0:
        count = arguments.integer("times (a count of points; pass a list for the times)", times)
        arguments.times_fit_in_memory(count)
        points = _evenly_spaced(now, t_max, count)
    else:
        points = arguments.sample_times(times)
        if points[0] < now * (1 - _ROUNDING) or points[-1] > t_max * (1 + _ROUNDING):
            raise ValueError(
                f"times must lie between the trainer's clock, {now:g}, and t_max={t_max:g}; "
                f"got {points[0]:g} to {points[-1]:g}."
            )
    points = np.unique(with_stored_times(points, np.asarray(stored)).clip(now, t_max))
    return FitTimes(now, t_max, points[points > now] if recorded_now else points)


def with_stored_times(times: np.ndarray, stored: np.ndarray) -> np.ndarray:
    """Replace each time by the nearest of the sorted `stored`, if only rounding differs."""
    if not len(stored):
        return times
    after = np.searchsorted(stored, times).clip(max=len(stored) - 1)
    above, below = stored[after], stored[(after - 1).clip(0)]
    nearest = np.where(abs(above - times) <= abs(below - times), above, below)
    return np.where(np.isclose(nearest, times, _SAME_TIME, 0), nearest, times)


@lru_cache(4)  # the points of a sweep ask for the same times
def _evenly_spaced(first: float, last: float, count: int) -> np.ndarray:
    """Like `np.linspace`, but each time is rounded only once, so that 0.3 is the float 0.3."""
    if count == 1:
        return np.array([last])
    start = _as_fraction(first)
    step = (_as_fraction(last) - start) / (count - 1)
    scale = math.lcm(start.denominator, step.denominator)
    fits_float = scale < 2**53 and scale * (start + step * count) < 2**53
    index = np.arange(count, dtype=np.float64 if fits_float else object)
    times = ((int(start * scale) + int(step * scale) * index) / scale).astype(np.float64)
    times[[0, -1]] = first, last
    return times


def _as_fraction(t: float) -> Fraction:
    """The number that `t` stands for: 3/10 for 0.3 or 3 * 0.1, and 10/3 for 10 / 3."""
    for simple in (Fraction(f"{t:.12g}"), Fraction(t).limit_denominator(1000)):
        if abs(simple - Fraction(t)) <= 2 * math.ulp(t):
            return simple
    return Fraction(repr(t))
