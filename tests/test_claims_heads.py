"""What the experiments on heads and losses claim."""

import sys
from pathlib import Path

import numpy as np
import pytest
from problems import assert_mean, standard_error
from scipy.stats import norm

import torchonline as to

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from experiments.beyond import perturbed_layers, softmax, staircase, threshold

RUNS = {"replicas": 16, "seed": 0, "theory": None}


def is_below(first, second):
    """Whether the first mean is lower by 4 standard errors."""
    first, second = np.asarray(first), np.asarray(second)
    return second.mean() - first.mean() > 4 * np.hypot(*map(standard_error, (first, second)))


def test_only_a_learnt_threshold_passes_the_least_error_of_a_fixed_one():
    learnt, fixed = (
        threshold.train(rule, points=2, **RUNS).simulation.isel(t=-1)
        for rule in threshold.RULES.values()
    )
    least = norm.cdf(-threshold.BIAS) - 0.5  # of the inputs that lie between the two thresholds
    assert learnt.eps_g.max() < least / 3 and fixed.eps_g.min() > least
    # The solution of `threshold_rates` in theory/test_head_theory.py, on its way to the teacher's.
    assert_mean(learnt.readout[:, 0] / learnt.l, -0.78329)


def test_cross_entropy_learns_the_classes_sooner_and_the_squared_loss_catches_up():
    cross, squared = (
        softmax.train(loss, times=[0, 5, 100], **RUNS).simulation.class_error
        for loss in softmax.LOSSES.values()
    )
    np.testing.assert_allclose(cross[:, 0], 2 / 3, 0.01)
    assert is_below(1.5 * cross[:, 1], squared[:, 1])
    assert is_below(squared[:, 2], 1.1 * cross[:, 2])


def test_node_perturbation_has_the_gradients_mean_but_more_error_and_longer_weights():
    descent, perturbed = (
        to.Trainer(*perturbed_layers.modules(), rule, **RUNS).fit(100, times=[1, 100]).simulation
        for rule in perturbed_layers.RULES.values()
    )
    for name in ("R_matrix", "readout"):
        assert_mean((perturbed[name] - descent[name])[:, 0], 0)
    assert is_below(3 * descent.eps_g[:, 1], perturbed.eps_g[:, 1])
    assert is_below(descent.Q[:, 0], perturbed.Q[:, 0])


def test_the_second_direction_is_learnt_only_after_the_first():
    eta = staircase.ETA
    start = to.theory.rates(*staircase.modules(staircase.staircase), to.GradientRule(eta))
    assert start.R_matrix.values == pytest.approx(np.diag([eta, 0]), abs=1e-6)
    steps, alone = (
        staircase.train(head, times=[5, 100], **RUNS).simulation.R_matrix
        for head in (staircase.staircase, staircase.product)
    )
    assert is_below(5 * steps[:, 0, 1, 1], steps[:, 0, 0, 0]) and steps[:, 1, 1, 1].min() > 0.9
    assert abs(alone[:, 1]).max() < 0.1
