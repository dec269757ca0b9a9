"""What a sweep says at its end about the points that went wrong."""

from collections.abc import Mapping

from .._support.messages import warn
from ..dynamics.divergence import DivergenceWarning
from .grid import Point
from .outcome import Outcome

_MOST_LISTED = 10


def raise_if_all_failed(outcomes: Mapping[Point, Outcome]) -> None:
    if all(outcome.raised for outcome in outcomes.values()):
        error = RuntimeError(f"Every point of the sweep failed:{_listed(outcomes)}")
        error.add_note(f"\nThe first of them:\n{next(iter(outcomes.values())).traceback}")
        raise error


def warn_once(outcomes: Mapping[Point, Outcome]) -> None:
    for message in dict.fromkeys(m for outcome in outcomes.values() for m in outcome.warnings):
        warn(message)
    if bad := {point: outcome for point, outcome in outcomes.items() if outcome.failure}:
        # Silencing divergences must not hide errors.
        has_errors = any(outcome.raised for outcome in bad.values())
        warn(
            f"{len(bad)} of {len(outcomes)} points {'failed' if has_errors else 'diverged'}; "
            f"result.failure has each cause:{_listed(bad)}",
            RuntimeWarning if has_errors else DivergenceWarning,
        )


def _listed(outcomes: Mapping[Point, Outcome]) -> str:
    errors_first = sorted(outcomes.items(), key=lambda item: not item[1].raised)
    lines = [f"\n  {point.name}: {outcome.failure}" for point, outcome in errors_first]
    rest = len(lines) - _MOST_LISTED
    return "".join(lines[:_MOST_LISTED]) + (f"\n  and {rest} more." if rest > 0 else "")
