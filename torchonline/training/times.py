"""The times at which a fit records its points."""

import math
import numbers
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from .._support import arguments

_ROUNDING = 1e-6  # times may have passed through float32
_SAME_TIME = 1e-12  # a relative difference; earlier releases rounded their times differently
_MOST_EXAMPLES = 2**53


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
