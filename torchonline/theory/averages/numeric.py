"""Theory for any rule: picks the best integration that suits it, and measures its error."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ..._support.gaussian.adaptive import Unresolved
from ..budget import NoTheory
from ..trajectory import ODE, Trajectory
from ..velocity import Accuracy
from .base import Averages
from .many_units import PolynomialAverages, ProductAverages, SobolAverages
from .one_unit import LabelAverages, PlaneAverages, noise_width
from .sampler import Mesh, Sampler

# Shares of eps_g. Sampling goes on towards the first while it is cheap; past the second it fails.
_AIM, _LIMIT = 1e-3, 5e-2
_CHEAP_WORK = 3e8
_LARGEST_CLOUD = 2**24  # numbers

Method = Callable[[Sampler, Mesh], Averages]
Attempt = list[tuple[Averages, Accuracy]]  # the run that counts, then cruder ones that check it


def converge(ode: ODE, breaks: list[float]) -> Trajectory:
    """The trajectory, with an estimate of its error."""
    sampler = Sampler(ode.setting)

    def run(attempt: Attempt) -> tuple[Trajectory, np.ndarray]:
        found, *checks = (ode.solve(averages, accuracy, breaks) for averages, accuracy in attempt)
        return found, np.max([found.deviation(check) for check in checks], 0)

    for method, tolerance, kept in _precise_methods(sampler):
        with suppress(Unresolved):
            return _accepted(ode, *run(_precise(sampler, method, tolerance, kept)))

    count = 2**14
    while True:
        before = ode.setting.budget.left
        found, errors = run(_sampled(sampler, count))
        errors = np.maximum(errors, _unseen(ode, found, count))
        share, next_cost = _shares(found, errors).max(), 5 * (before - ode.setting.budget.left)
        count *= 4
        affordable = min(ode.setting.budget.left, np.inf if share > _LIMIT else _CHEAP_WORK)
        if share <= _AIM or next_cost > affordable or count * sampler.width > _LARGEST_CLOUD:
            return _accepted(ode, found, errors)


def _precise_methods(sampler: Sampler) -> Iterator[tuple[Method, float, bool]]:
    """The methods that may suit the rule, best first, each with its tolerance and `Mesh.kept`."""
    rule, problem = sampler.law, sampler.setting.law.problem
    teacher, reads_field = problem.teacher, "teacher_field" in rule.reads
    single = problem.student.units == teacher.units == 1 and sampler.setting.shown.any(2).all()
    # Nested integrals are costly, so they first try to keep the values of a rule that stays the
    # same along the curve. New weights can magnify the errors of those, hence the tolerance.
    fixed = not rule.moves_scalars and not any(name in rule.reads for name in ("t", "Q", "R"))
    nested = [(1e-7, True), (1e-6, False)] if fixed else [(1e-6, False)]
    if single and teacher.sign_outputs and not reads_field and noise_width(sampler) <= 1:
        for tolerance, kept in nested if noise_width(sampler) else [(5e-9, False)]:
            yield LabelAverages, tolerance, kept
    if not rule.uniforms:
        yield PolynomialAverages, 5e-9, False
    if teacher.activation != "sign":
        yield ProductAverages, 1e-6, False
    # Noise on a linear teacher's label only makes its field wider.
    absorbs_noise = not reads_field and teacher.activation == "linear" and teacher.readout is None
    if single and not noise_width(sampler) and (absorbs_noise or not rule.draws):
        for tolerance, kept in nested:
            yield PlaneAverages, tolerance, kept


def _precise(sampler: Sampler, method: Method, tolerance: float, kept: bool) -> Attempt:
    """The check has another mesh and a shorter reach, so that it does not share a blind spot."""
    # From R_J a rule can only take 1 − R_J², and so the angle, with a rounding error of 10⁻¹⁶.
    rounding = 1e-15 * ("R" in sampler.law.reads)
    meshes = (
        Mesh(tolerance, reach=8.5, panel=0.2, kept=kept),
        Mesh(20 * tolerance, reach=7.5, panel=0.27, kept=kept),
    )
    return [
        (
            method(sampler, mesh),
            replace(_accuracy(sampler, mesh.tolerance), noise_rounding=rounding),
        )
        for mesh in meshes
    ]


def _sampled(sampler: Sampler, count: int) -> Attempt:
    """A rule with jumps makes these averages a staircase, which the steps must not resolve."""

    def cloud(points: int, seed: int) -> tuple[Averages, Accuracy]:
        accuracy = replace(_accuracy(sampler, 0.5 / points), smooth=False)
        return SobolAverages(sampler, points, seed), accuracy

    return [cloud(count, count), *(cloud(count // 4, count + seed) for seed in (1, 2, 3))]


def _accuracy(sampler: Sampler, tolerance: float) -> Accuracy:
    return Accuracy(tolerance, rounding=1e-14, least_gap=sampler.setting.distance.resolution)


def _unseen(ode: ODE, found: Trajectory, count: int) -> np.ndarray:
    """Mistakes that are rarer than one point in `count` can escape every cloud alike."""
    if ode.law.problem.teacher.activation != "sign":
        return np.zeros(len(ode.times))
    return ((found.eps_g > ode.setting.distance.least_angle) & (ode.times > ode.times[0])) / count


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
