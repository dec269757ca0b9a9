"""The ways to average a lesson, best first."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..budget import NoTheory
from ..pupil import Pupil
from ..velocity import Accuracy
from . import analytic
from .base import Averages, Mesh
from .clusters import LineAverages, refuse_jumps_at_points
from .many_units import PolynomialAverages, ProductAverages, SobolAverages
from .one_unit import LabelAverages, PlaneAverages, noise_width
from .sampler import RANDOM, Sampler

FIRST_POINTS = 2**14
_CLOSED_TOLERANCES = 1e-10, 1e-8, 5e-10, 3e-10  # of the solution, and of each check


class Trial(NamedTuple):
    """A solution, or one of the coarser checks that its error is estimated from."""

    size: int  # the solution's number of sample points
    check: int = 0  # from 1 on

    @property
    def points(self) -> int:
        return self.size // 4 if self.check else self.size

    @property
    def seed(self) -> int:
        return self.size + self.check


class Way(NamedTuple):
    kind: str  # "analytic", "precise" or "sampled"
    build: Callable[[Trial], tuple[Averages, Accuracy]]


def ways_for(pupil: Pupil, method: str, is_fine: bool = False) -> Iterator[Way]:
    """Only the last one cannot turn out to be unsuitable. `is_fine` suits a few calls only."""
    sampler = pupil.sampler
    refuse_jumps_at_points(sampler)
    entry = analytic.entry_for(pupil.lesson, method)
    varying = sampler.changing if entry else (*RANDOM, *sampler.changing)
    if (not entry or "t" in varying) and (reason := sampler.why_jumps_hide(varying)):
        raise NoTheory(
            f"the jumps of {pupil.lesson.name} cannot be located, since {reason}, and a narrow "
            "window would be missed; write it with comparisons, torch.where and the other "
            "operations that compile"
        )
    if entry:

        def closed(trial: Trial) -> tuple[Averages, Accuracy]:
            accuracy = Accuracy(
                _CLOSED_TOLERANCES[trial.check],
                noise_rounding=entry.noise_rounding,
                least_error=entry.least_error,
                # These steps are of order 8. A rule that reads t may have features to be found.
                first_step=0.05 if sampler.changing else 0.7 if trial.check else 0.3,
            )
            return analytic.averages(entry, pupil.setting, pupil.start.scalars), accuracy

        yield Way("analytic", closed)
        return
    # Nested integrals are costly, so they first try to keep the values of a rule that stays the
    # same along the curve. New weights can magnify the errors of those, hence the tolerance.
    changes = sampler.changing or pupil.setting.moves
    nested = [(1e-6, False)] if changes else [(1e-7, True), (1e-6, False)]
    if LineAverages.suits(sampler):
        yield _precise(sampler, LineAverages, 5e-9, False)
    if LabelAverages.suits(sampler):
        for tolerance, kept in nested if noise_width(sampler) else [(5e-9, False)]:
            yield _precise(sampler, LabelAverages, tolerance, kept)
    if PolynomialAverages.suits(sampler):
        yield _precise(sampler, PolynomialAverages, 5e-9, False)
    if ProductAverages.suits(sampler):
        for tolerance in [3e-9] * is_fine + [1e-6]:
            yield _precise(sampler, ProductAverages, tolerance, False)
    if PlaneAverages.suits(sampler):
        for tolerance, kept in nested:
            yield _precise(sampler, PlaneAverages, tolerance, kept)

    def sampled(trial: Trial) -> tuple[Averages, Accuracy]:
        # A rule with jumps makes these averages a staircase, which the steps must not resolve.
        accuracy = _accuracy(sampler, 0.5 / trial.points)._replace(is_rough=True)
        return SobolAverages(sampler, trial.points, trial.seed), accuracy

    yield Way("sampled", sampled)


def _precise(
    sampler: Sampler, method: Callable[[Sampler, Mesh], Averages], tolerance: float, kept: bool
) -> Way:
    def build(trial: Trial) -> tuple[Averages, Accuracy]:
        """A check has another mesh, with a shorter reach."""
        mesh = (
            Mesh(20 * tolerance, 7.5, 0.27, kept)
            if trial.check
            else Mesh(tolerance, 8.5, 0.2, kept)
        )
        # From R_J a rule can only take 1 − R_J², and so the angle, with a rounding error of 10⁻¹⁶.
        rounding = 1e-15 * ("R" in sampler.lesson.reads)
        return method(sampler, mesh), _accuracy(sampler, mesh.tolerance)._replace(
            noise_rounding=rounding
        )

    return Way("precise", build)


def _accuracy(sampler: Sampler, tolerance: float) -> Accuracy:
    return Accuracy(tolerance, rounding=1e-14, least_gap=sampler.setting.distance.resolution)
