"""The theory on clusters, against closed forms and simulations."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from problems import Formula, Reinforce, assert_mean
from scipy.integrate import solve_ivp
from scipy.special import ndtr
from structured_cases import set_weights, three_clusters, weights_of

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


@pytest.mark.parametrize("method", ["analytic", "numeric"])
def test_a_linear_tutor_and_its_pupil_follow_equations_derived_by_hand(method):
    """The rows are their mean W, plus a scatter S. The errors are `labels + mixing` W x."""
    clusters, rates = three_clusters(8), np.diag([0.4, 0.7])
    students = {name: to.Student(8, activation="linear") for name in ("tutor", "pupil")}
    means, mixing = clusters.means.numpy(), np.array([[-1, 0], [1, -1]])

    def velocity(t, y):
        W, S = y[:16].reshape(2, 8), y[16:].reshape(2, 2)
        dW, dS = np.zeros_like(W), np.zeros_like(S)
        for p, variance, label, m in zip(PRIORS, VARIANCES, LABELS, means, strict=True):
            mean, pull = [label, 0] + mixing @ W @ m, variance * rates @ mixing
            squares = np.outer(mean, mean) + variance * mixing @ (W @ W.T + S) @ mixing.T
            dW += p * (np.outer(rates @ mean, m) + pull @ W)
            dS += p * (pull @ S + S @ pull.T + variance * rates @ squares @ rates)
        return np.r_[dW.ravel(), dS.ravel()]

    first = np.r_[np.ravel([weights_of(x) for x in students.values()]), np.zeros(4)]
    last = solve_ivp(velocity, (0, 3), first, rtol=1e-11, atol=1e-13).y[:, -1]
    W = last[:16].reshape(2, 8)
    Q = W @ W.T + last[16:].reshape(2, 2)
    errors = ((LABELS - W @ means.T) ** 2 + np.outer(Q.diagonal(), VARIANCES)) @ PRIORS / 2
    rules = {"tutor": to.GradientRule(0.4), "pupil": to.GradientRule(0.7)}
    end = solve(students, clusters, rules, [3], method=method, learns_from={"pupil": "tutor"})
    assert end.eps_g.values[0] == pytest.approx(errors, 1e-6)
    assert end.cosine_between[0, 0, 1] == pytest.approx(Q[0, 1] / np.sqrt(Q[0, 0] * Q[1, 1]), 1e-6)


def test_the_pupil_of_a_zero_tutor_learns_the_label_plus_one():
    clusters, students = three_clusters(50), {"tutor": to.Student(50), "pupil": to.Student(50)}
    set_weights(students["tutor"], 0.0)
    rules, means = {"tutor": to.Hebbian(0), "pupil": to.Hebbian(1)}, clusters.means.numpy()
    end = solve(students, clusters, rules, [2], learns_from={"pupil": "tutor"})
    expected = (weights_of(students["pupil"]) + 2 * PRIORS @ means) @ means.T
    assert end.R_matrix.sel(learner="pupil", t=2).values == pytest.approx(expected, 1e-6)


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
    for variable in result.simulation:
        floor = 1 / N + result.theory.error_estimate
        assert_mean(result.simulation[variable], result.theory[variable], floor)


ERF = {"units": 2, "activation": "erf", "readout": "mean"}
GROUPS = {
    "a pupil of a noisy sign tutor and another in turn": (
        {"a": {"noise_var": 0.2}, "b": {}, "c": {"spherical": True}},
        {"a": to.PerceptronRule(1), "b": to.Hebbian(1), "c": to.AdaTron(1)},
        {"learns_from": {"c": ["a", "b"]}},
    ),
    "a pupil that reads its tutor's field, in batches": (
        {"a": {}, "b": {}},
        {
            "a": to.PerceptronRule(1),
            "b": Formula(lambda s: s.teacher_field * (s.target * s.field <= 0)),
        },
        {"learns_from": {"b": "a"}, "batch_size": N // 4},
    ),
    "a pupil of a tutor that trains two layers": (
        {"a": ERF, "b": {"activation": "erf"}},
        {"a": to.GradientRule(1, readout_eta=1), "b": to.GradientRule(1)},
        {"learns_from": {"b": "a"}, "batch_size": N // 4},
    ),
}


@pytest.mark.parametrize("name", GROUPS)
def test_a_group_meets_the_simulation(name):
    shapes, rules, options = GROUPS[name]
    students = {name: to.Student(N, **shape) for name, shape in shapes.items()}
    trainer = to.Trainer(students, three_clusters(N), rules, replicas=64, seed=1, **options)
    result = trainer.fit(1.5, times=2)
    assert result.theory_note is None
    for variable in (name for name in result.theory if not name.endswith("_error")):
        expected, floor = result.theory[variable], 1 / N + result.theory.error_estimate
        assert_mean(result.simulation[variable].fillna(0), expected.fillna(0), floor)


def test_what_it_cannot_follow_is_refused_or_noted():
    points = to.Clusters(np.eye(2, 50), [1, -1], variances=[0, 1])
    with pytest.raises(NoTheory, match="has the variance 0"):
        solve(to.Student(50), points, to.PerceptronRule(1), [1])
    assert "note" not in solve(to.Student(50), points, to.Hebbian(1), [1]).attrs
    with pytest.raises(NoTheory, match="hold only for one unit"):
        student = to.Student(50, 2, readout="sum")
        solve(student, three_clusters(50), to.PerceptronRule(1), [1], method="analytic")
    long = to.Clusters(np.ones((1, 50)), [1])
    assert "not small beside" in solve(to.Student(50), long, to.Hebbian(1), [1]).attrs["note"]
