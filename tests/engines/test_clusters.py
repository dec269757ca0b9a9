"""Clusters on every engine, against closed forms and plain NumPy weights."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from problems import assert_mean, assert_same_mean, every_pair, fit
from structured_cases import ACTIVATIONS, draw_clusters, set_weights, three_clusters, weights_of

import torchonline as to


@every_pair
def test_hebbian_learning_has_its_exact_moments_at_twenty_inputs(engine, backend):
    clusters, student = three_clusters(20), to.Student(20)
    means, priors, start = clusters.means.numpy(), np.array([0.5, 0.3, 0.2]), weights_of(student)[0]
    pull = (priors * [1, -1, 1]) @ means
    power = priors @ ((means**2).sum(1) + 20 * np.array([0.4, 1, 2]))
    options = {"engine": engine, "backend": backend, "replicas": 3000}
    simulation = fit((student, clusters), to.Hebbian(0.7), 2, 3, **options).simulation
    t = np.arange(3)
    mean = start + 0.7 * t[:, None] * pull
    assert_mean(simulation.R_matrix[:, :, 0], mean @ means.T)
    assert_mean(simulation.Q, (mean**2).sum(1) + 0.49 * t * (power - pull @ pull) / 20)
    assert {"R", "R_J"}.isdisjoint(simulation)


@every_pair
def test_two_relu_layers_in_batches_meet_plain_weights_across_a_change_of_task(engine, backend):
    tasks = three_clusters(24, [1, -0.5, 2]), to.Clusters(np.eye(2, 24), [1, 0], variances=[0, 0.5])
    student = to.Student(24, 2, activation="relu", readout=[0.8, -0.5])
    generator, replicas = np.random.default_rng(0), 1000
    weight, readout = (
        np.tile(weights_of(student), (replicas, 1, 1)),
        np.tile([0.8, -0.5], (1000, 1)),
    )
    for task in (tasks[0],) * 12 + (tasks[1],) * 12:
        x, y = (part.reshape(replicas, 2, -1) for part in draw_clusters(task, 2000, generator))
        hidden = np.maximum(x @ weight.mT, 0)
        error = y - hidden @ readout[..., None]
        weight += 0.5 * (error * (hidden > 0) * readout[:, None]).mT @ x / 24
        readout += 0.3 * (error * hidden).sum(1) / 24
    options = {"engine": engine, "backend": backend, "batch_size": 2, "test_size": 100, "seed": 1}
    rule = to.GradientRule(0.5, readout_eta=0.3)
    trainer = to.Trainer(student, tasks[0], rule, replicas=replicas, theory=None, **options)
    trainer.fit(1, times=2)
    last = trainer.fit(2, times=2, teacher=tasks[1]).simulation.isel(t=-1)
    assert_same_mean(last.R_matrix[..., :2], weight[..., :2])
    assert_same_mean(last.Q_matrix, weight @ weight.mT)
    assert_same_mean(last.readout, readout)
    assert_mean(last.eps_test - last.eps_g, 0)


def _error_at_rest(student, clusters):
    result = fit((student, clusters), to.Hebbian(0), 0, [0], backend="torch")
    return float(result.simulation.eps_g[0, 0])


@pytest.mark.parametrize("readout", [None, [0.7, -1.2, 0.4]])
@pytest.mark.parametrize("activation", list(ACTIVATIONS))
def test_the_error_is_that_of_fresh_inputs(activation, readout):
    labels = [1, -2, 0.5] if readout else [[1, -1, 1], [-1, -1, 1], [1, 1, -1]]
    clusters = three_clusters(5, labels)
    student = to.Student(5, 3, activation=activation, readout=readout)
    x, y = draw_clusters(clusters, 200_000, np.random.default_rng(0))
    hidden = ACTIVATIONS[activation](x @ weights_of(student).T)
    errors = ((y - (hidden @ np.c_[readout] if readout else hidden)) ** 2).sum(1) / 2
    if activation == "sign" and not readout:
        errors = (hidden != y).mean(1)
    assert_mean(errors, _error_at_rest(student, clusters))


FUNCTIONS = {
    "erf": lambda u: torch.erf(u / 2**0.5),
    "relu": lambda u: u.clamp(min=0),
    "sign": lambda u: (u >= 0) * 2.0 - 1 + 0 * u,
}
ENTRIES = st.sampled_from([0.0, 1.0, -1.0, 0.3, 8.0])


@given(st.sampled_from(list(FUNCTIONS)), st.lists(ENTRIES, min_size=6, max_size=6), ENTRIES)
def test_closed_forms_and_quadrature_agree_for_zero_equal_and_opposite_units(name, entries, spread):
    clusters = to.Clusters([[1.0, 0], [0.5, -2]], [0.5, -1], variances=[abs(spread), 1])
    options = {"readout": [1, -0.5, 0.7], "dtype": torch.float64}
    errors = [
        _error_at_rest(set_weights(student, np.reshape(entries, (3, 2))), clusters)
        for student in (to.Student(2, 3, activation=g, **options) for g in (name, FUNCTIONS[name]))
    ]
    assert errors[0] == pytest.approx(errors[1], rel=1e-6, abs=1e-6)


def test_a_zero_student_answers_plus_one_and_an_empty_cluster_is_never_shown():
    clusters = to.Clusters(np.eye(4, 30), [-1, 1, -1, -1], priors=[0, 3, 1, 0], variances=0)
    student = to.Student(30).initialize(clusters, Q=0)
    simulation = fit((student, clusters), to.Hebbian(1), 5, replicas=20).simulation
    assert (simulation.eps_g[:, 0] == 0.25).all() and (simulation.eps_g[:, -1] == 0).all()
    assert (simulation.R_matrix[..., [0, 3]] == 0).all()


def test_a_pupil_takes_its_tutors_labels_on_the_clusters_inputs():
    """The tutor stands still at the clusters' common mean, and labels most inputs +1."""
    clusters = to.Clusters(np.ones((2, 25)) / 5, [-1, -1], variances=[0.5, 2])
    tutor = set_weights(to.Student(25), np.ones((1, 25)) / 5)
    students = {"tutor": tutor, "pupil": to.Student(25).initialize(clusters, Q=0)}
    rules = {"tutor": to.Hebbian(0), "pupil": to.Averaged(to.Hebbian(1), 25)}
    options = {"learns_from": {"pupil": "tutor"}, "replicas": 2000}
    last = fit((students, clusters), rules, 1, 2, **options).simulation.sel(t=1, learner="pupil")
    fields = 1 + np.sqrt([[0.5], [2]]) * np.random.default_rng(0).standard_normal(10**5)
    assert_same_mean(last.R_matrix[:, 0, 0], np.abs(fields).mean(0))
    assert 0.6 < last.eps_average.mean() < 0.9
