"""What the experiments on best schedules, the best rule and fluctuations claim."""

import sys
from pathlib import Path

import numpy as np
import pytest
from problems import assert_mean
from scipy.special import wrightomega

import torchonline as to

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from experiments.beyond import best_learning, best_perturbation, spread


@pytest.mark.usefixtures("without_error_estimate")
def test_under_an_ensemble_the_best_rule_beats_hebbian_learning_and_that_every_schedule():
    finals = []
    for student, teachers, rule in best_learning.contenders().values():
        result = to.Trainer(student, teachers, rule, replicas=64, seed=0).fit(10, times=2)
        finals.append(result.theory.eps_g[-1].item())
        assert result.backend == "compiled"
        assert_mean(result.simulation.eps_g[:, -1], finals[-1], floor=1 / best_learning.N)
    np.testing.assert_allclose(finals[1:], [0.232552, 0.201082, 0.189172, 0.170827], rtol=2e-4)
    assert finals == sorted(finals, reverse=True)


@pytest.mark.usefixtures("without_error_estimate")
def test_with_their_best_schedules_snp_leads_at_first_and_dnp_in_the_end():
    curves = {}
    for name, c, beta in (("SNP", 5, 3 * 35 * 0.01 / 8), ("DNP", 8, 3 * 20 * 0.01 / 8)):
        rule = best_perturbation.RULES[name]
        result = best_perturbation.with_best_schedule(rule, 3, 100, replicas=32, seed=0)
        curves[name], k = result.theory.eps_g, beta / c
        best = k / wrightomega(np.log(k / 3) + k / 3 + 100 / c)
        assert curves[name][-1].item() == pytest.approx(best, rel=1e-3)
        assert_mean(result.simulation.eps_g[:, -1], best, floor=best / best_perturbation.N)
    ratio = curves["SNP"] / curves["DNP"]
    assert ratio.sel(t=20) < 0.5 and ratio.sel(t=100) > 1


@pytest.mark.parametrize("model", [spread.ensemble, spread.perturbation])
def test_the_measured_spread_is_the_predicted_one(model):
    trainer = to.Trainer(*model(500), replicas=1000, seed=0, fluctuations=True)
    result = trainer.fit(6, times=[2, 6])
    assert_mean(spread.measured_spreads(result).T ** 2, result.theory.eps_g_std**2, floor=1e-12)
