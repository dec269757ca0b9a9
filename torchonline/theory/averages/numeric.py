"""Theory for any rule: picks the best integration that suits it, and measures its error."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ..._support.gaussian.adaptive import Unresolved
from ..budget import NoTheory
from ..trajectory import ODE, Trajectory
from ..velocity import Accuracy
from .base import Averages, Mesh
from .many_units import PolynomialAverages, ProductAverages, SobolAverages
from .one_unit import LabelAverages, PlaneAverages, noise_width
from .probing import refuse_narrow_bumps, unseen_shares
from .sampler import Sampler

# Shares of eps_g. Sampling goes on towards the first while it is cheap; past the second it fails.
_AIM, _LIMIT = 1e-3, 5e-2
_CHEAP_WORK = 3e8
_FIRST_COUNT = 2**14  # points
_LARGEST_CLOUD, _LARGEST_CLOUD_FOR_RARE_EXAMPLES = 2**24, 2**21  # numbers

Method = Callable[[Sampler, Mesh], Averages]


def converge(ode: ODE) -> Trajectory:
    """The trajectory, with an estimate of its error."""
    for method, tolerance, kept in _precise_methods(ode.sampler):
        with suppress(Unresolved):
            return _accepted(ode, *_precise(ode, method, tolerance, kept))
    try:
        return _accepted(ode, *_sampled(ode))
    except Unresolved as error:
        raise NoTheory(f"the rule cannot be averaged, since {error}") from None


def _precise_methods(sampler: Sampler) -> Iterator[tuple[Method, float, bool]]:
    """The methods that may suit the rule, best first, each with its tolerance and `Mesh.kept`."""
    # Nested integrals are costly, so they first try to keep the values of a rule that stays the
    # same along the curve. New weights can magnify the errors of those, hence the tolerance.
    nested = [(1e-6, False)] if sampler.changing else [(1e-7, True), (1e-6, False)]
    if LabelAverages.suits(sampler):
        for tolerance, kept in nested if noise_width(sampler) else [(5e-9, False)]:
            yield LabelAverages, tolerance, kept
    if PolynomialAverages.suits(sampler):
        yield PolynomialAverages, 5e-9, False
    if ProductAverages.suits(sampler):
        yield ProductAverages, 1e-6, False
    if PlaneAverages.suits(sampler):
        for tolerance, kept in nested:
            yield PlaneAverages, tolerance, kept


def _precise(
    ode: ODE, method: Method, tolerance: float, kept: bool
) -> tuple[Trajectory, np.ndarray]:
    """The errors come from a second solution, on another mesh and with a shorter reach."""
    # From R_J a rule can only take 1 − R_J², and so the angle, with a rounding error of 10⁻¹⁶.
    rounding = 1e-15 * ("R" in ode.law.reads)

    def solve(averages: Averages, tolerance: float) -> Trajectory:
        return ode.solve(averages, replace(_accuracy(ode, tolerance), noise_rounding=rounding))

    fine = method(ode.sampler, Mesh(tolerance, reach=8.5, panel=0.2, kept=kept))
    found = solve(fine, tolerance)
    if isinstance(fine, ProductAverages) and found.visits:
        refuse_narrow_bumps(fine, found.visits, tolerance)
    coarse = method(ode.sampler, Mesh(20 * tolerance, reach=7.5, panel=0.27, kept=kept))
    errors = found.deviation(solve(coarse, 20 * tolerance))
    # Two solutions that take the same steps agree far better than either is known to be right.
    errors[1:] = np.fmax(errors, tolerance * found.eps_g)[1:]
    return found, errors


def _sampled(ode: ODE) -> tuple[Trajectory, np.ndarray]:
    """Ever more Sobol points. The errors come from three more solutions, on smaller clouds."""
    sampler, budget, count = ode.sampler, ode.setting.budget, _FIRST_COUNT
    duration = ode.times[-1] - ode.times[0]

    def solve(cloud: SobolAverages, points: int) -> Trajectory:
        # A rule with jumps makes these averages a staircase, which the steps must not resolve.
        return ode.solve(cloud, replace(_accuracy(ode, 0.5 / points), smooth=False))

    visits = [(ode.times[0], ode.start)] if duration else []
    while True:
        cloud, before = SobolAverages(sampler, count, count), budget.left
        # Testing the cloud where the last one went saves solving with one that is too small.
        unseen = unseen_shares(cloud, visits, duration) if visits else np.zeros(1)
        if unseen.max() <= _LIMIT:
            found = solve(cloud, count)
            if visits := found.visits:
                unseen = unseen_shares(cloud, visits, duration)
        if unseen.max() > _LIMIT:
            count *= 4
            if count * sampler.width > _LARGEST_CLOUD_FOR_RARE_EXAMPLES:
                raise NoTheory(
                    f"near t = {visits[unseen.argmax()][0]:.3g} the update comes from examples "
                    f"that are too rare for {count // 4} sample points, as with a narrow window "
                    "or very few mistakes"
                )
            continue
        smaller = (SobolAverages(sampler, count // 4, count + seed) for seed in (1, 2, 3))
        errors = np.max([found.deviation(solve(other, count // 4)) for other in smaller], 0)
        errors[1:] += unseen.max() * np.nan_to_num(found.eps_g[1:])
        share, next_cost = _shares(found, errors).max(), 5 * (before - budget.left)
        count *= 4
        affordable = min(budget.left, np.inf if share > _LIMIT else _CHEAP_WORK)
        if share <= _AIM or next_cost > affordable or count * sampler.width > _LARGEST_CLOUD:
            return found, errors


def _accuracy(ode: ODE, tolerance: float) -> Accuracy:
    return Accuracy(tolerance, rounding=1e-14, least_gap=ode.setting.distance.resolution)


def _shares(found: Trajectory, errors: np.ndarray) -> np.ndarray:
    """The errors as shares of eps_g, down to where that has lost its digits anyway."""
    return errors / (np.nan_to_num(found.eps_g) + 1e-12)


def _accepted(ode: ODE, found: Trajectory, errors: np.ndarray) -> Trajectory:
    unsure = _shares(found, errors) > _LIMIT
    if unsure.any():
        at = int(unsure.argmax())
        raise NoTheory(
            f"the numeric averages do not converge: at t = {ode.times[at]:.6g}, eps_g = "
            f"{found.eps_g[at]:.3g} is uncertain by {errors[at]:.2g}; try a shorter time"
        )
    return replace(found, error=float(errors.max()))
