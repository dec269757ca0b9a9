"""What the experiments on rules with a state, coupled units and episodes claim."""

import sys
from pathlib import Path

import numpy as np
import pytest
from problems import assert_mean
from scipy.optimize import brentq
from test_claims import in_standard_errors

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from experiments.beyond import adaptive_rate, baseline, episodes, two_spikes

RUNS = {"replicas": 32, "seed": 0}


def test_a_slow_baseline_leaves_less_error_than_a_fast_one_and_than_snp_and_dnp():
    def steady(alpha, eta=baseline.ETA, variance=baseline.VARIANCE):
        def rate(D):
            V = D + variance
            return -2 * D + eta * (2 * V + V**2 / (variance * (2 - alpha)))

        return brentq(rate, 0, 1) / 2

    slow, fast = (baseline.late_errors(baseline.RunningBaseline(x), **RUNS) for x in (0.1, 1.0))
    assert_mean(slow, steady(0.1))
    assert_mean(fast, steady(1.0))
    assert baseline.steady_error(baseline.RunningBaseline(0.5)) == pytest.approx(steady(0.5), 0.01)
    snp, dnp = map(baseline.steady_error, baseline.OTHERS.values())
    assert steady(0.1) < dnp < snp and dnp == pytest.approx(steady(1.0), 0.02)


@pytest.mark.usefixtures("without_error_estimate")
def test_an_adaptive_rate_reaches_one_over_t():
    rule = adaptive_rate.AdaptiveRate()
    result = adaptive_rate.train(rule, points=3, **RUNS)
    late, (k, c) = result.theory.isel(t=-1), adaptive_rate.late_law(rule)
    assert_mean(result.simulation.eps_g, result.theory.eps_g)
    assert (late.t * late.eps_g).item() == pytest.approx(k, 0.02)
    assert (late.t * late.rule_state).item() == pytest.approx(c, 0.02)


@pytest.mark.usefixtures("without_error_estimate")
def test_sangers_rule_finds_the_stronger_spike_first_and_with_its_first_unit():
    result = two_spikes.trainer(**RUNS).fit(two_spikes.T_MAX, times=[0, 6, 40])
    for name in two_spikes.OVERLAPS:
        assert_mean(result.simulation[name], result.theory[name])
    theory = np.abs([result.theory[name] for name in two_spikes.OVERLAPS]).T.reshape(3, 2, 2)
    # Each unit ends as Oja's rule does on a lone spike.
    ends = np.sqrt(1 - two_spikes.ETA / (2 * (np.array(two_spikes.VARIANCES) - 1)))
    np.testing.assert_allclose(theory[-1], np.diag(ends), atol=1e-4)
    assert theory[1, 0, 0] > 0.9 > 0.6 > theory[1, 1, 1]


def test_longer_episodes_learn_more_slowly_and_queries_need_fewer_labels():
    def final_errors(rule, t):
        return episodes.trainer(rule, theory=None, **RUNS).fit(t, times=2).simulation.eps_g[:, -1]

    short, long = (final_errors(episodes.Rewarded(length), 20) for length in (1, 3))
    random, chosen = (final_errors(episodes.Query(count), 5 * count) for count in (1, 2))
    assert in_standard_errors(long - short) > 4 and in_standard_errors(random - chosen) > 4


@pytest.mark.parametrize("rule", [episodes.Rewarded(3), episodes.Query(3)], ids=repr)
def test_runs_of_episodes_follow_the_theory(rule):
    result = episodes.trainer(rule, **RUNS).fit(2, times=2)
    for name in ("eps_g", "Q"):
        assert_mean(result.simulation[name], result.theory[name])
