"""What `GaussianInputs` and `Clusters` take, and what they refuse."""

import copy
import pickle

import numpy as np
import pytest
import torch
from problems import Formula, assert_mean, fit, single
from structured_cases import three_clusters, turned, weights_of

import torchonline as to

MEANS = np.eye(2, 20)


@pytest.mark.parametrize(
    ("covariance", "cause"),
    [
        (np.ones((5, 3)), r"shape \[5, 3\].*numpy.cov"),
        (np.ones((2, 2, 2)), r"shape \[2, 2, 2\]"),
        (2.0, r"\[v\] \* N"),
        ([], "N variances"),
        ([[1, 0.5], [0.2, 1]], r"symmetric, but has 0.5 at \[0, 1\]"),
        ([[1e8, 0, 0], [0, 1, 0.5], [0, 0.2, 1]], "symmetric"),
        ([1, np.nan], "finite"),
        (torch.tensor([[1, np.inf], [np.inf, 1]]), "finite"),
        ([1, -0.001], r"negative variance -0.001 at \[1\]"),
        (np.diag([1e6, -0.1]), r"negative variance -0.1 at \[1, 1\]"),
        ([[1, 1.001], [1.001, 1]], "negative eigenvalue -0.001"),
        (np.zeros(3), "largest entry"),
        (np.eye(2) * 1j, "real numbers"),
        ("identity", "array of numbers"),
        (torch.ones(1).expand(10**6, 10**6), "size 1,000,000, past the limit of 4096"),
    ],
)
def test_a_bad_covariance_is_refused_with_its_cause(covariance, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        to.GaussianInputs(covariance)


def test_a_covariance_must_have_the_students_size():
    with pytest.raises(ValueError, match=r"size 7.*in_features=100"):
        to.Trainer(*single(), to.Hebbian(1), inputs=to.GaussianInputs(np.ones(7)))


@pytest.mark.parametrize("form", [np.asarray, torch.tensor, np.ndarray.tolist])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_estimate_from_fewer_examples_than_features_works(form, dtype):
    data = (np.random.default_rng(0).standard_normal((12, 30)) + 1).astype(dtype)
    data[:, 4] = 0.1
    centred = data - data.mean(0)
    estimate = (centred.T / 7) @ (centred * 7 / 12)
    assert (estimate != estimate.T).any() and np.linalg.eigvalsh(estimate.astype(float))[0] < 0
    student, teacher = single(30, activation="linear")
    error = (weights_of(student) - weights_of(teacher))[0]
    result = fit((student, teacher), to.GradientRule(0.1), inputs=to.GaussianInputs(form(estimate)))
    assert result.simulation.eps_g[0, 0] == pytest.approx(np.mean((centred @ error) ** 2) / 2, 1e-5)
    assert result.backend == "compiled"


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_equal_eigenvalues_are_found_through_the_rounding_of_a_matrix(dtype):
    inputs = to.GaussianInputs(turned(np.r_[5.0, np.ones(99)]).astype(dtype))
    assert inputs.variances.unique().tolist() == pytest.approx([1, 5], 1e-6)
    close = 1 + 1e-6 * np.arange(100)  # each is within rounding of the next, but not of all
    inputs = to.GaussianInputs(turned(close).astype(dtype))
    assert inputs.variances.numpy() == pytest.approx(close, abs=3e-7)


def test_both_copy_their_arguments_and_can_be_pickled():
    variances, means = np.array([1.0, 2.0]), MEANS.copy()
    inputs, clusters = to.GaussianInputs(variances), to.Clusters(means, [1, -1], priors=[3, 1])
    variances[0] = means[0, 0] = inputs.variances[1] = 9
    for again in (copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))):
        assert again(inputs).variances.tolist() == [1, 2]
        assert (again(clusters).means.numpy() == MEANS).all()
        assert again(clusters).priors.tolist() == [0.75, 0.25]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"means": np.ones(20)}, r"\[clusters, in_features\]"),
        ({"means": MEANS * np.nan}, "finite"),
        ({"labels": [1, -1, 1]}, "each of the 2 clusters"),
        ({"labels": ["cat", "dog"]}, "array of numbers"),
        ({"priors": [1.5, -0.5]}, "priors must not be negative, got -0.5 for cluster 1"),
        ({"priors": [0, 0]}, "all 0"),
        ({"priors": [1]}, "each of the 2 clusters"),
        ({"variances": -1}, "variances must be at least 0"),
        ({"variances": [1, -1]}, "variances must not be negative"),
        ({"variances": np.ones(20)}, "each of the 2 clusters"),
    ],
)
def test_bad_clusters_are_refused_with_their_cause(arguments, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        to.Clusters(**{"means": MEANS, "labels": [1, -1]} | arguments)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"teacher": to.Clusters(MEANS, [0, 1])}, r"must be \+1 or −1; got 0.*never class numbers"),
        ({"student": to.Student(20, 2, activation="linear")}, "1 outputs, but the student has 2"),
        ({"teacher": to.Clusters(MEANS, np.eye(2))}, "2 outputs, but the student has 1"),
        ({"student": to.Student(30)}, "in_features=20, but the student has in_features=30"),
        ({"inputs": "binary"}, "inputs= cannot be given"),
        ({"inputs": to.GaussianInputs(np.ones(20))}, "inputs= cannot be given"),
        ({"teacher": to.Teacher(20), "inputs": to.Clusters(MEANS, [1, -1])}, "as teacher"),
        ({"watch": {"other": to.Teacher(20)}}, "not known for the inputs of Clusters"),
        ({"student": {"a": to.Student(20)}, "vote": ["a"]}, "vote has no formula"),
        ({"rule": to.OptimalRule()}, "s.R_J, but Clusters have no teacher"),
        ({"rule": Formula(lambda s: s.teacher_field)}, "s.teacher_field, but Clusters have no"),
    ],
)
def test_what_does_not_fit_clusters_is_refused(changes, cause):
    given = {
        "student": to.Student(20),
        "teacher": to.Clusters(MEANS, [1, -1]),
        "rule": to.Hebbian(1),
    }
    with pytest.raises((ValueError, TypeError), match=cause):
        to.Trainer(**given | changes)


def test_clusters_that_were_edited_are_checked_again():
    clusters = to.Clusters([torch.ones(20), -torch.ones(20)], [1, -1])
    clusters.priors[0] = -1
    with pytest.raises(ValueError, match="priors must not be negative"):
        to.Trainer(to.Student(20), clusters, to.Hebbian(1))


def test_clusters_sample_their_mixture():
    clusters = three_clusters(6, labels=[0, 1, 2])
    x, labels = (part.numpy() for part in clusters.sample(20_000))
    assert_mean(labels == np.arange(3), [0.5, 0.3, 0.2])
    for c, variance in enumerate([0.4, 1.0, 2.0]):
        noise = x[labels[:, 0] == c] - clusters.means[c].numpy()
        assert_mean(np.c_[noise, noise**2], [0] * 6 + [variance] * 6)


def test_a_student_can_be_placed_beside_clusters():
    clusters = to.Clusters(np.r_[MEANS, -MEANS], [1, -1, 1, -1])
    student = to.Student(20).initialize(clusters, Q=2, R=[[0.5, -0.2, -0.5, 0.2]])
    weight = weights_of(student)[0]
    assert [*weight[:2], weight @ weight] == pytest.approx([0.5, -0.2, 2], 1e-6)
    assert weights_of(student.initialize(clusters))[0, :2] == pytest.approx(0, abs=1e-7)
    with pytest.raises(ValueError, match="does not exist for Clusters"):
        student.initialize(clusters, R_J=0.5)


def test_the_cosine_to_a_teacher_that_drifts_under_a_covariance_is_refused():
    inputs = to.GaussianInputs(np.arange(1, 21))
    with pytest.raises(ValueError, match=r"s\.R_J.*changes as the teacher drifts"):
        to.Trainer(to.Student(20), to.Teacher(20, drift=1), to.OptimalRule(), inputs=inputs)
