"""The theory on clusters, against closed forms and simulations."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from problems import Formula, Reinforce, assert_mean
from scipy.special import ndtr
from structured_cases import three_clusters, weights_of

import torchonline as to
from torchonline.theory import NoTheory, solve

PRIORS, VARIANCES, LABELS = np.array([0.5, 0.3, 0.2]), np.array([0.4, 1, 2]), np.array([1, -1, 1])


@pytest.mark.parametrize("method", ["analytic", "numeric"])
def test_hebbian_learning_equals_its_closed_form(method):
    clusters, student, t = three_clusters(50), to.Student(50), np.array([0.5, 3, 100])
    means = clusters.means.numpy()
    mean = weights_of(student) + 0.7 * t[:, None] * (PRIORS * LABELS @ means)
    Q = (mean**2).sum(1) + 0.49 * t * (PRIORS @ VARIANCES)
    errors = ndtr(-LABELS * (mean @ means.T) / np.sqrt(np.outer(Q, VARIANCES))) @ PRIORS
    curve = solve(student, clusters, to.Hebbian(0.7), t, method=method)
    assert curve.R_matrix[:, 0].values == pytest.approx(mean @ means.T, 1e-7)
    assert (curve.Q.values, curve.eps_g.values) == (pytest.approx(Q), pytest.approx(errors))


@pytest.mark.parametrize(
    ("student", "rule"),
    [
        ({}, to.WeightDecay(to.PerceptronRule(1), 0.1)),
        (
            {"units": 2, "activation": "linear", "readout": [1, -0.5], "noise_var": 0.2},
            to.Scheduled(to.GradientRule(0.3, readout_eta=0.2), lambda t: 1 - 0.5 * (t > 1)),
        ),
    ],
)
def test_closed_forms_equal_the_integrals_of_the_rule(student, rule):
    modules = to.Student(50, **student), three_clusters(50)
    closed, numeric = (solve(*modules, rule, [2], method=x) for x in ("analytic", "numeric"))
    for name in closed:
        assert closed[name].values == pytest.approx(numeric[name].values, abs=1e-6)


def test_a_narrow_window_in_one_cluster_is_found():
    """Only the second cluster has the label −1. With R = 0 and Q = 1 its field is standard."""
    clusters = three_clusters(50)
    student = to.Student(50, dtype=torch.float64).initialize(clusters)
    rule = Formula(lambda s: 1.0 * (s.target < 0) * ((s.field - 1.15).abs() < 1e-5))
    means = clusters.means.numpy()
    pull = 0.3 * (ndtr(1.15 + 1e-5) - ndtr(1.15 - 1e-5)) * means @ means[1]
    assert solve(student, clusters, rule, [1]).R_matrix[0, 0].values == pytest.approx(pull, 1e-4)


N = 4000


@dataclass(frozen=True)
class Normalised(to.Rule):
    def modulation(self, s):
        return s.target * (s.target * s.field <= 0.5 * s.Q.sqrt()) * (s.Q < 1.3)


CASES = {
    "the perceptron rule": ({}, to.PerceptronRule(1), {}),
    "a switch on Q": ({}, to.Momentum(Normalised(), 1 - 3 / N), {}),
    "a random rule on a sphere": ({"spherical": True}, Reinforce(2), {"starts": "random"}),
    "two layers in batches": (
        {"units": 2, "activation": "erf", "readout": "mean"},
        to.Averaged(to.GradientRule(1, readout_eta=1), 1),
        {"batch_size": N // 4},
    ),
    "two ReLU layers": (
        {"units": 2, "activation": "relu", "readout": [1, -1]},
        to.GradientRule(0.5, readout_eta=0.5),
        {},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_it_meets_the_simulation_across_a_change_of_task(name):
    student, rule, options = CASES[name]
    first = three_clusters(N)
    second = to.Clusters(first.means.flip(0) + torch.randn(3, N) / N**0.5, LABELS, variances=0.5)
    trainer = to.Trainer(to.Student(N, **student), first, rule, replicas=32, seed=1, **options)
    trainer.fit(1, times=2)
    result = trainer.fit(2, times=2, teacher=second)
    assert result.theory_note is None
    for variable in result.theory:
        floor = 1 / N + result.theory.error_estimate
        assert_mean(result.simulation[variable], result.theory[variable], floor)


def test_what_it_cannot_follow_is_refused_or_noted():
    points = to.Clusters(np.eye(2, 50), [1, -1], variances=[0, 1])
    with pytest.raises(NoTheory, match="has the variance 0"):
        solve(to.Student(50), points, to.PerceptronRule(1), [1])
    assert "note" not in solve(to.Student(50), points, to.Hebbian(1), [1]).attrs
    with pytest.raises(NoTheory, match="not a group"):
        solve({"a": to.Student(50), "b": to.Student(50)}, points, to.Hebbian(1), [1])
    with pytest.raises(NoTheory, match="hold only for one unit"):
        student = to.Student(50, 2, readout="sum")
        solve(student, three_clusters(50), to.PerceptronRule(1), [1], method="analytic")
    long = to.Clusters(np.ones((1, 50)), [1])
    assert "not small beside" in solve(to.Student(50), long, to.Hebbian(1), [1]).attrs["note"]
