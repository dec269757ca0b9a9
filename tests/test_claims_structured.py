"""What the experiments on a covariance and on clusters claim."""

import sys
from pathlib import Path

import numpy as np
import pytest
from problems import assert_mean
from test_claims import in_standard_errors

import torchonline as to

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from experiments.beyond import digits, power_law, spike, xor

RUNS = {"replicas": 32, "seed": 0}


@pytest.mark.parametrize("alpha", [2.0, 3.0])
def test_a_power_law_spectrum_gives_the_exponent_one_minus_one_over_alpha(alpha):
    result = power_law.train(alpha, 4000, **RUNS)
    late = result.theory.isel(t=-1)
    assert_mean(power_law.exponent(result.simulation.eps_g, 4000), 1 - 1 / alpha)
    assert power_law.exponent(result.theory.eps_g, 4000) == pytest.approx(1 - 1 / alpha, abs=0.005)
    assert late.eps_g.item() == pytest.approx(
        power_law.late_error(alpha, late.t.item(), 4000), 0.002
    )
    assert "do not concentrate" in result.theory_note


@pytest.mark.usefixtures("without_error_estimate")
def test_digits_are_easier_than_gaussians_with_their_covariance_and_ever_more_so():
    images = digits.centred(digits.load_images())
    teacher, times = to.Teacher(64), [1, 2, 4, 8, 2560, 3072, 3584, 4096]
    gaussian, real = (
        digits.trainer(inputs, teacher, replicas=count, seed=0, test_size=size).fit(
            4096, times=times
        )
        for inputs, count, size in (
            (to.GaussianInputs(np.cov(images.T, bias=True)), 32, 0),
            (images, 64, 5000),
        )
    )
    theory = gaussian.theory.eps_g
    # At N = 64 the Gaussian runs are near their theory, but need not be within its errors.
    assert (gaussian.simulation.eps_g / theory).mean() == pytest.approx(1, abs=0.1)
    ratios = real.simulation.eps_train / theory
    early, late = ratios[:, :4].mean("t"), ratios[:, 4:].mean("t")
    assert in_standard_errors(1 - early) > 4 and in_standard_errors(early - late) > 4


@pytest.mark.parametrize("eta", [0.5, 1.3, 3.0])
@pytest.mark.usefixtures("without_error_estimate")
def test_ojas_rule_finds_the_spike_below_its_critical_rate(eta):
    result = spike.trainer(eta, **RUNS).fit(20, times=5)
    assert_mean(result.simulation.m, result.theory.m)
    assert result.theory.m[-1] == pytest.approx(spike.final_overlap(eta), abs=1e-4)


def test_one_unit_cannot_learn_the_xor_and_two_layers_can():
    linear, one, eight = (
        xor.trainer(name, theory=None, **RUNS).fit(20, times=2).simulation.eps_g[:, -1]
        for name in xor.STUDENTS
    )
    # A linear unit's errors on opposite clusters add up, and a ReLU is 0 on one of each pair.
    assert linear.min() >= 0.5 and one.min() > 0.375 and eight.max() < 0.1


@pytest.mark.parametrize("name", xor.STUDENTS)
def test_runs_on_the_xor_follow_the_theory(name):
    result = xor.trainer(name, **RUNS).fit(5, times=3)
    floor = 1 / xor.N + result.theory.error_estimate
    assert_mean(result.simulation.eps_g, result.theory.eps_g, floor)
