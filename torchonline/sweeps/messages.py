"""What a sweep or a scan tells its user: about bad arguments, and about points that failed."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

from .._support.messages import warn
from .._support.reproducibility import GLOBAL_GENERATORS
from ..dynamics.divergence import DivergenceWarning
from .grid import GridPoint
from .job_base import BUILD_OR_GPU_FIT
from .point_result import PointResult

_MOST_LISTED = 10


def check_function(
    name: str, function: Any, keys: Iterable[str], returns: str, whose: str = "grid's"
) -> None:
    """Refuse a `function` that cannot be called with these keys, or not from here."""
    if not callable(function):
        raise TypeError(f"{name} must be a function that returns {returns}, got {function!r}.")
    if GLOBAL_GENERATORS._is_owned():
        raise RuntimeError(
            "A sweep or a scan cannot run inside another's build or function; join their grids "
            "instead."
        )
    if BUILD_OR_GPU_FIT._is_owned():
        raise RuntimeError("A sweep cannot run inside another's fit on a GPU; run it afterwards.")
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except ValueError:  # not every callable has one
        return
    given = dict.fromkeys(keys)
    try:
        signature.bind_partial(**given)  # first, since a misspelt key also leaves one missing
        signature.bind(**given)
    except TypeError as error:
        raise TypeError(
            f"{name}{signature} cannot be called with {whose} keys, {list(given)}: {error}. "
            "Each key must name one of its arguments, and the others need defaults."
        ) from None


def all_failed(what: str, results: Mapping[GridPoint, PointResult]) -> RuntimeError:
    error = RuntimeError(f"Every point of the {what} failed:{_listed(results)}")
    first = next(result for result in results.values() if result.raised)
    error.add_note(f"\nThe first of them:\n{first.traceback}")
    return error


def warn_once(results: Mapping[GridPoint, PointResult], bad: Iterable[GridPoint]) -> None:
    """Give each of the points' own warnings once, and list the `bad` points in one more."""
    for message in dict.fromkeys(m for result in results.values() for m in result.warnings):
        warn(message)
    if listed := {point: results[point] for point in bad}:
        # Silencing divergences must not hide errors.
        has_errors = any(result.raised for result in listed.values())
        warn(
            f"{len(listed)} of {len(results)} points {'failed' if has_errors else 'diverged'}; "
            f"result.failure has each cause:{_listed(listed)}",
            RuntimeWarning if has_errors else DivergenceWarning,
        )


def _listed(results: Mapping[GridPoint, PointResult]) -> str:
    errors_first = sorted(results.items(), key=lambda item: not item[1].raised)
    lines = [f"\n  {point.name}: {result.failure}" for point, result in errors_first]
    rest = len(lines) - _MOST_LISTED
    return "".join(lines[:_MOST_LISTED]) + (f"\n  and {rest} more." if rest > 0 else "")
