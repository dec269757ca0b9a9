"""What the experiments on a covariance and on clusters claim."""

import sys
from pathlib import Path

import pytest
from problems import assert_mean

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from experiments.beyond import power_law, spike, xor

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
