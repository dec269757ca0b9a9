"""When a fit samples, and how much it does between two looks at the clock."""

import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from .._support import arguments

_ROUNDING = 1e-6  # times may have passed through float32
_MOST_EXAMPLES = 2**53


@dataclass(frozen=True, eq=False)
class Schedule:
    now: float
    t_max: float
    times: np.ndarray  # the points to record


def make_schedule(now: float, t_max: Any, times: Any, size: int, recorded_now: bool) -> Schedule:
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
        arguments.fits_in_memory(f"times={count}", 64 * count, torch.device("cpu"), "lower times")
        points = np.linspace(now, t_max, count) if count > 1 else np.array([t_max])
    else:
        points = arguments.sample_times(times)
        if points[0] < now * (1 - _ROUNDING) or points[-1] > t_max * (1 + _ROUNDING):
            raise ValueError(
                f"times must lie between the trainer's clock, {now:g}, and t_max={t_max:g}; "
                f"got {points[0]:g} to {points[-1]:g}."
            )
    points = np.unique(points.clip(now, t_max))
    return Schedule(now, t_max, points[points > now] if recorded_now else points)


class Pace:
    """Sizes chunks of work to about a quarter of a second.

    Ctrl-C and the logs wait for a chunk, and shorter ones lose time to waking threads.
    """

    _SECONDS = 0.25

    def __init__(self, most_points: int) -> None:
        self.examples, self.points, self._most_points = 1, 1, most_points

    def update(self, examples: int, points: int, seconds: float) -> None:
        room = min(8.0, self._SECONDS / max(seconds, 1e-9))

        def resized(limit: int, done: int) -> int:
            return max(1, int(done * room), limit if room >= 1 else int(limit * room / 2))

        self.examples = resized(self.examples, examples)
        self.points = min(resized(self.points, points), self._most_points)
