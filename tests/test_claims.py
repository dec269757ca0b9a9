"""What the papers claim in their abstracts and conclusions, on computed values.

The values come from integrating the order-parameter equations, or from simulation. The closed
forms only say where to look, or what to expect.
"""

import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr

import torchonline as to

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from experiments.beyond import two_layers

hara = to.theory.hara
Setting = tuple[to.Student, to.Teacher | to.EnsembleTeachers]

R_B, PERTURBATION_VAR = 0.7, 0.01
ONE_TEACHERS_ERROR = np.arccos(R_B) / np.pi
TIMES = np.append(0, np.geomspace(0.1, 2000, 400))
FOREVER = 1e7
OUTPUT_COUNTS = (1, 3, 5, 8)
pytestmark = pytest.mark.usefixtures("without_error_estimate")


def ensemble(count: int = 10, q: float = 0.49) -> Setting:
    generator = torch.Generator().manual_seed(0)
    truth = to.Teacher(2000, generator=generator, dtype=torch.float64)
    teachers = to.EnsembleTeachers(truth, count, R_B, q, generator=generator)
    return to.Student(2000, generator=generator, dtype=torch.float64).initialize(teachers), teachers


def linear(units: int) -> Setting:
    generator = torch.Generator().manual_seed(0)
    teacher = to.Teacher(1000, units, activation="linear", orthonormal=True, generator=generator)
    student = to.Student(1000, units, activation="linear", generator=generator)
    return student.initialize(teacher), teacher


@cache
def error_curve(rule: to.Rule, count: int = 10, q: float = 0.49) -> np.ndarray:
    return to.theory.solve(*ensemble(count, q), rule, TIMES).eps_g.values


def final_error(setting: Setting, rule: to.Rule, t: float) -> float:
    return to.theory.solve(*setting, rule, [t]).eps_g.item()


@cache
def residual(rule: to.SNP | to.DNP, units: int) -> float:
    return final_error(linear(units), rule, 40 / rule.eta)


def simulate(
    setting: Setting, rule: to.Rule, times: list[float], replicas: int = 32
) -> tuple[xr.DataArray, ...]:
    """The simulated and the predicted ε_g."""
    result = to.Trainer(*setting, rule, replicas=replicas, seed=0).fit(times[-1], times=times)
    return result.simulation.eps_g.sel(t=times), result.theory.eps_g.sel(t=times)


def in_standard_errors(difference: xr.DataArray) -> xr.DataArray:
    error = difference.std("replica", ddof=1, skipna=False) / difference.sizes["replica"] ** 0.5
    return difference.mean("replica", skipna=False) / error


def falls(values: list[float] | np.ndarray) -> bool:
    return bool((np.diff(values) < 0).all())


class TestHebbianLearning:
    @pytest.mark.parametrize("eta", [0.03, 1.0, 3.0])
    @pytest.mark.parametrize(("count", "q"), [(1, 0.49), (10, 0.49), (10, 0.8)])
    def test_the_error_falls_monotonically(self, eta, count, q):
        assert falls(error_curve(to.Hebbian(eta), count, q))

    def test_a_larger_rate_is_ahead_at_every_time(self):
        curves = np.array([error_curve(to.Hebbian(eta))[1:] for eta in (0.03, 1.0, 3.0)])
        assert falls(curves.T)

    @pytest.mark.parametrize("eta", [0.03, 1.0, 3.0])
    def test_the_limit_is_free_of_the_rate(self, eta):
        assert final_error(ensemble(), to.Hebbian(eta), FOREVER) == pytest.approx(0.09934, abs=1e-5)

    def test_more_teachers_end_lower(self):
        assert falls([final_error(ensemble(k), to.Hebbian(1), FOREVER) for k in (1, 2, 5, 10, 30)])

    def test_more_varied_teachers_end_lower(self):
        ensembles = [ensemble(q=q) for q in (1.0, 0.8, 0.6, 0.49)]
        assert falls([final_error(setting, to.Hebbian(1), FOREVER) for setting in ensembles])

    def test_independent_teachers_take_the_error_to_zero_as_one_over_root_k(self):
        error = final_error(ensemble(count=100), to.Hebbian(1), FOREVER)
        assert error * 100**0.5 == pytest.approx((1 - R_B**2) ** 0.5 / R_B / np.pi, rel=0.01)

    def test_a_simulation_falls_along_the_theory(self):
        measured, predicted = simulate(ensemble(), to.Hebbian(1), [1, 10, 50])
        assert (abs(in_standard_errors(measured - predicted)) < 4).all()
        assert (in_standard_errors(measured.diff("t")) < -4).all()


class TestPerceptronLearning:
    @pytest.mark.parametrize("eta", [0.05, 0.2, 0.5])
    def test_the_error_dips_and_rises_at_a_small_rate(self, eta):
        curve = error_curve(to.PerceptronRule(eta))
        assert curve.min() < min(curve[0], curve[-1]) - 0.01

    @pytest.mark.parametrize(("eta", "count", "q"), [(1.0, 10, 0.49), (0.2, 1, 0.49), (0.2, 10, 1)])
    def test_there_is_no_dip_at_a_large_rate_or_with_one_opinion(self, eta, count, q):
        assert np.diff(error_curve(to.PerceptronRule(eta), count, q)).max() < 1e-7

    def test_a_smaller_rate_dips_lower(self):
        minima = [error_curve(to.PerceptronRule(eta)).min() for eta in (0.5, 0.2, 0.1, 0.01)]
        assert minima == pytest.approx([0.238137, 0.194574, 0.164340, 0.112003], abs=1e-4)

    def test_more_teachers_dip_lower(self):
        assert falls([error_curve(to.PerceptronRule(0.2), k).min() for k in (1, 2, 5, 10, 30)])

    def test_more_varied_teachers_dip_lower(self):
        assert falls(
            [error_curve(to.PerceptronRule(0.2), 10, q).min() for q in (1, 0.8, 0.6, 0.49)]
        )

    @pytest.mark.parametrize(("count", "q"), [(2, 0.49), (10, 0.49), (30, 0.49), (10, 0.8)])
    def test_the_steady_state_is_free_of_the_ensemble(self, count, q):
        curve = error_curve(to.PerceptronRule(0.2), count, q)
        assert curve[-1] == pytest.approx(ONE_TEACHERS_ERROR, abs=1e-6)

    def test_a_simulation_dips_and_rises_along_the_theory(self):
        measured, predicted = simulate(ensemble(), to.PerceptronRule(0.2), [5, 21, 100])
        assert (abs(in_standard_errors(measured - predicted)) < 4).all()
        fall, rise = in_standard_errors(measured.diff("t"))
        assert fall < -4 < 4 < rise


class TestTheLinearModel:
    """Unlike either nonlinear rule, it turns its ordering round at η = 1."""

    @staticmethod
    def steady_errors(eta: float) -> np.ndarray:
        """From the poorest ensemble to the richest."""
        generator = torch.Generator().manual_seed(0)
        truth = to.Teacher(200, activation="linear", orthonormal=True, generator=generator)
        student = to.Student(200, activation="linear", generator=generator)
        ensembles = [
            to.EnsembleTeachers(truth, count, R_B, q, noise_var=0.1, generator=generator)
            for count, q in ((1, 0.8), (3, 0.8), (3, 0.49), (10, 0.49))
        ]
        return np.array([final_error((student, e), to.GradientRule(eta), 100) for e in ensembles])

    def test_richer_ensembles_help_below_rate_one_and_hurt_above(self):
        assert falls(self.steady_errors(0.9))
        assert np.ptp(self.steady_errors(1.0)) < 1e-6
        assert falls(-self.steady_errors(1.1))


class TestTwoLayers:
    """Goldt et al.: surplus units hurt if the first layer learns alone, and help if both do."""

    @staticmethod
    def setting(units: int, rule: to.GradientRule) -> Setting:
        shape = {"activation": "erf", "readout": "sum", "orthonormal": True}
        teacher = to.Teacher(two_layers.N, 2, noise_var=two_layers.NOISE_VAR, **shape)
        return two_layers.student_for(teacher, units, rule), teacher

    @pytest.mark.parametrize(("trained", "sign"), [("first layer", 1), ("both layers", -1)])
    def test_the_final_error_against_the_width(self, trained, sign):
        rule = two_layers.RULES[f"{trained} trained"]
        narrow, wide = (simulate(self.setting(units, rule), rule, [400], 8) for units in (2, 4))
        assert sign * (wide[1] - narrow[1]) > 0.3 * narrow[1]
        assert sign * in_standard_errors(wide[0] - narrow[0]) > 4


def dnp(eta: float, gamma: float = 1.0) -> to.DNP:
    return to.DNP(eta, PERTURBATION_VAR, gamma)


def snp(eta: float) -> to.SNP:
    return to.SNP(eta, PERTURBATION_VAR)


class TestNodePerturbation:
    @pytest.mark.parametrize("units", [1, 8])
    def test_the_best_noise_ratio_tends_to_one_with_the_rate(self, units):
        etas = np.array([0.05, 0.01, 0.001])
        best = hara.optimal_gamma(eta=etas, units=units)
        for eta, gamma in zip(etas, best, strict=True):
            beside = [residual(dnp(eta, gamma + step), units) for step in (-0.02, 0.02)]
            assert residual(dnp(eta, gamma), units) < min(beside)
        assert falls(1 - best)
        assert best[-1] == pytest.approx(1, abs=0.002)

    def test_the_residual_vanishes_in_proportion_to_the_rate(self):
        assert residual(dnp(1e-4), 3) / residual(dnp(1e-3), 3) == pytest.approx(0.1, rel=0.01)

    @pytest.mark.parametrize("units", OUTPUT_COUNTS)
    def test_the_optimal_rate_is_the_fastest_but_a_small_one_ends_lower(self, units):
        fastest = hara.optimal_eta(units=units, gamma=1)
        slower, optimal, faster = (
            final_error(linear(units), dnp(fastest * factor), 1 / fastest)
            for factor in (0.9, 1, 1.1)
        )
        assert optimal < min(slower, faster)
        assert residual(dnp(0.01), units) < residual(dnp(fastest), units)

    def test_more_outputs_lower_the_residual_of_each_and_raise_the_total(self):
        units = np.array(OUTPUT_COUNTS)
        gammas = hara.optimal_gamma_at_optimal_eta(units=units)
        rules = map(dnp, hara.optimal_eta(units=units, gamma=gammas), gammas)
        totals = np.array(list(map(residual, rules, OUTPUT_COUNTS)))
        assert falls(totals / units)
        assert falls(-totals)

    @pytest.mark.parametrize(
        ("units", "in_the_paper", "at_the_same_rate"),
        [(1, 81.7, 1.24), (3, 67.2, 1.72), (5, 60.4, 2.19), (8, 54.6, 2.87)],
    )
    def test_a_noisy_baseline_ends_lower(self, units, in_the_paper, at_the_same_rate):
        ratios = [
            residual(snp(eta), units) / residual(dnp(0.01), units)
            for eta in (1 / (units + 2), 0.01)
        ]
        assert ratios == pytest.approx([in_the_paper, at_the_same_rate], rel=0.005)

    def test_simulations_follow_the_theory_and_the_noisy_baseline_ends_lower(self):
        ends = []
        for rule in (snp(0.05), dnp(0.05)):
            measured, predicted = simulate(linear(3), rule, [1, 10, 50, 200])
            assert (abs(in_standard_errors(measured - predicted)) < 4).all()
            ends.append(measured.isel(t=-1))
        assert in_standard_errors(ends[0] - ends[1]) > 4
