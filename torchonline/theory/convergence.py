"""Solves with the best averages that suit each lesson, and measures the error."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from .averages.method import FIRST_POINTS, AveragingMethod, ModelAverages
from .budget import Doubt, EndsEarly
from .trajectory import ODE, Trajectory

# Shares of eps_g. Sampling goes on towards the first while it is cheap; past the second it fails.
_AIM, _LIMIT = 1e-3, 5e-2
# How far a check's route may be from the solution's: before more are tried, and at most.
_SENSITIVE, _PARTED, _PARTED_BY_SAMPLES = 3e-4, 0.02, 0.15
_AIM_OF_OVERLAPS = 1e-2
_CHECKS = 3
# Below these an error has lost its digits. Closed forms take it from terms of order 1.
_LEAST_ERROR, _LEAST_CLOSED_ERROR = 1e-12, 1e-7
_UNSTABLE = (
    ", as it does from a start on an unstable state, such as a committee's with R = 0. A run "
    "leaves such a state by chance, the later the larger N is; start from overlaps that break the "
    "symmetry, or try a shorter time"
)
_CHEAP_WORK = 3e8
_LARGEST_CLOUD, _LARGEST_CLOUD_FOR_RARE_EXAMPLES = 2**24, 2**21  # numbers


def converge(ode: ODE, method: str) -> Trajectory:
    """The trajectory, with its method and an estimate of its error."""
    averaging = AveragingMethod(ode.model, ode.probes, ode.fixed, method)
    found, errors = averaging.run(lambda: _Attempt(ode, averaging).solve())
    if doubts := [*found.doubts, *_unsure(ode, found, errors)]:
        count = int(np.searchsorted(ode.times, min(doubt.t for doubt in doubts), "right"))
        # The first doubt names the cause, of which the others are effects.
        found, errors = found.first(count, doubts[0].cause), errors[:count]
    error, method = (
        found.error + float(errors.max(initial=0)),
        "analytic" if averaging.is_analytic else "numeric",
    )
    return replace(found, method=method, error=error, ways=averaging.skipped)


class _Attempt:
    """With one method of averaging for each lesson."""

    def __init__(self, ode: ODE, averaging: AveragingMethod) -> None:
        self._ode, self._averaging, self._widths = ode, averaging, averaging.sampled_widths
        is_analytic = averaging.is_analytic
        self._floor = _LEAST_CLOSED_ERROR if is_analytic else _LEAST_ERROR
        if ode.rows.is_angle.any():  # which changes by the rounding itself, not by its square
            self._floor = max(self._floor, ode.rounding)
        self._is_closed = is_analytic and not self._widths

    def solve(self) -> tuple[Trajectory, np.ndarray]:
        """The errors come from checks. Sample points are added until those are small."""
        ode, count = self._ode, FIRST_POINTS
        duration = ode.times[-1] - ode.times[0]
        visits = [(ode.times[0], ode.start)] if ode.times[-1] > ode.times[0] else []
        while True:
            built, before = self._averaging.build(count), ode.budget.left
            # Testing a cloud where the last one went saves solving with one that is too small.
            if (unseen := built.unseen(visits, duration, with_products=False)).max() <= _LIMIT:
                found = replace(ode.solve(built, built.accuracy, None), floor=self._floor)
                visits = found.visits
                unseen = built.unseen(visits, duration)
            if unseen.max() > _LIMIT:
                count *= 4
                if count * max(self._widths) > _LARGEST_CLOUD_FOR_RARE_EXAMPLES:
                    t = visits[(unseen > _LIMIT).argmax()][0]
                    raise EndsEarly(
                        f"near t = {t:.3g} the update comes from examples "
                        f"that are too rare for {count // 4} sample points, as with a narrow "
                        "window or very few mistakes",
                        t,
                    )
                continue
            built.refuse_narrow_bumps(visits)
            checks = self._checks(found, count)
            errors = self._errors(found, checks, built, unseen.max())
            trusted = ode.times <= min((doubt.t for doubt in found.doubts), default=np.inf)
            overlaps = self._overlap_errors(found, checks) * trusted
            share = max(
                _shares(found, errors)[trusted].max(), overlaps.max() * _AIM / _AIM_OF_OVERLAPS
            )
            next_cost = 5 * (before - ode.budget.left)
            doubts = [*self._parting(found, checks), *_unsure_overlaps(ode, overlaps)]
            if doubts := [doubt for doubt in doubts if doubt.t < ode.times[trusted][-1]]:
                found, share = replace(found, doubts=(*found.doubts, *doubts)), np.inf
            found = replace(found, end=replace(found.end, checks=tuple(x.end for x in checks)))
            error = found.error + built.accuracy.least_error
            found, count = replace(found, points=count, error=error), 4 * count
            affordable = min(ode.budget.left, np.inf if share > _LIMIT else _CHEAP_WORK)
            is_done = not self._widths or share <= _AIM or next_cost > affordable
            if is_done or count * max(self._widths) > _LARGEST_CLOUD:
                return found, errors

    def _checks(self, found: Trajectory, count: int) -> list[Trajectory]:
        """One is enough, unless the curve is so sensitive that it may have agreed by chance."""
        ode = self._ode

        def check(number: int) -> Trajectory:
            built = self._averaging.build(count, number)
            return ode.check(number).solve(built, built.accuracy, found.route)

        checks = [check(1)]
        apart = found.apart_from(checks).max()
        number = _CHECKS if self._widths or apart > _SENSITIVE else ode.earlier_checks
        checks += map(check, range(2, number + 1))
        # With closed forms the others take finer steps, whose own errors break a symmetry less.
        is_crude = self._is_closed and apart > _SENSITIVE and ode.earlier_checks < _CHECKS
        return checks[1:] if is_crude else checks

    def _parting(self, found: Trajectory, checks: list[Trajectory]) -> Iterator[Doubt]:
        """The curves alone would not show it if all have come to rest again by the next time."""
        assert found.route is not None
        most = _PARTED_BY_SAMPLES if self._widths else _PARTED
        for at in np.flatnonzero(found.apart_from(checks) > most)[:1]:
            t = found.route.times[max(at - 1, 0)]
            what = "the error of the sample points" if self._widths else "rounding"
            yield Doubt(t, f"{what} decides the curve by t = {t:.3g}{_UNSTABLE}")

    def _overlap_errors(self, found: Trajectory, checks: list[Trajectory]) -> np.ndarray:
        """For each time, how far sample points leave the cosines, the readouts and Q uncertain.

        They may be far less certain than eps_g, which need not depend on them. A Q that has changed
        by many decades is judged by its logarithm.
        """
        if not self._widths:
            return np.zeros(len(self._ode.times))
        assert found.route is not None
        apart = found.apart_from(checks)[np.searchsorted(found.route.times, self._ode.times)]
        with np.errstate(all="ignore"):
            own, *others = (2 * np.log(x.lengths) for x in (found, *checks))
            shares = np.abs(np.array(others) - own) / np.maximum(np.abs(own) / 10, 1)
        return np.maximum(apart, np.nan_to_num(shares, posinf=0).max((0, 2)))

    def _errors(
        self, found: Trajectory, checks: list[Trajectory], built: ModelAverages, unseen: float
    ) -> np.ndarray:
        errors = np.max([found.deviation(check) for check in checks], 0)
        sizes = np.abs(np.nan_to_num(found.curves[1:]))
        # Two solutions that take the same steps agree far better than either is known to be right.
        errors[1:] = np.fmax(errors[1:], built.accuracy.tolerance * sizes) + unseen * sizes
        return errors


def _shares(found: Trajectory, errors: np.ndarray) -> np.ndarray:
    """The errors as shares of eps_g, down to where that has lost its digits anyway."""
    is_cosine = np.array(found.names) == "cosine_between"
    return errors / np.where(is_cosine, 1, np.nan_to_num(found.curves) + found.floor)


def _unsure(ode: ODE, found: Trajectory, errors: np.ndarray) -> Iterator[Doubt]:
    for at, curve in np.argwhere(_shares(found, errors) > _LIMIT)[:1]:
        cause = (
            f"the solution does not converge: at t = {ode.times[at]:.6g}, "
            f"{found.names[curve]} = {found.curves[at, curve]:.3g} is uncertain by "
            f"{errors[at, curve]:.2g}; try a shorter time"
        )
        yield Doubt(ode.times[max(at - 1, 0)], cause)


def _unsure_overlaps(ode: ODE, shares: np.ndarray) -> Iterator[Doubt]:
    for at in np.flatnonzero(shares > _LIMIT)[:1]:
        cause = (
            f"the sample points leave R, Q or the readout uncertain by {shares[at]:.0%} at "
            f"t = {ode.times[at]:.6g}; try a shorter time"
        )
        yield Doubt(ode.times[max(at - 1, 0)], cause)
