"""`rates`, against the closed forms of the textbooks."""

import math

import numpy as np
import pytest
import torch
from theory_cases import committee, made, margin_rule, own_gradient, pair

import torchonline as to
from torchonline.theory import NoTheory, rates


def close(expected):
    return pytest.approx(expected, rel=1e-7)


@pytest.mark.parametrize("rule", [to.PerceptronRule(0.7), margin_rule(0.7, 0)])
@pytest.mark.parametrize("angle", [1.2, 1e-4])
def test_the_perceptron_rule(rule, angle):
    cosine, length, root = math.cos(angle), 1.5, math.sqrt(2 * math.pi)
    found = rates(*pair(R_J=cosine, Q=length**2), rule)
    dR = 0.7 * (1 - cosine) / root
    dQ = 2 * 0.7 * length * (cosine - 1) / root + 0.49 * angle / math.pi
    turning = dR / length - cosine * dQ / (2 * length**2)
    assert pytest.approx([dR, dQ, turning], rel=1e-4) == [found.R, found.Q, found.R_J]
    assert found.eps_g == close(-turning / math.pi / math.sin(angle))
    assert "t" not in found.coords and "note" not in found.attrs and found.error_estimate < 1e-7


def test_a_schedule_a_drift_a_batch_and_an_observable():
    student, teacher = pair(1, "linear", R_J=0.5, noise_var=0.1)
    rule = to.Scheduled(to.GradientRule(2.5), lambda t: 1 / (1 + t))
    observe = {"R2": lambda o: o.R[..., 0, 0] ** 2}
    found = rates(student, teacher, rule, 4, observe=observe)  # η = 0.5, and 2ε_g = 1
    assert [found.R, found.R2, found.eps_g] == close([0.25, 0.25, -0.5 + 0.125 * 1.1])
    in_batches = rates(student, teacher, to.GradientRule(0.5), batch_size=30)
    assert in_batches.eps_g == close(-0.5 + 0.125 * (1.1 + 30 / 60))
    teacher.drift = 0.2
    assert close(0.25 - 0.2 * 0.5) == rates(student, teacher, rule, 4).R


def test_a_covariance_of_many_eigenvalues():
    like = {"activation": "linear"}
    student, teacher = to.Student(300, **like, **made(1)), to.Teacher(300, **like, **made())
    variances = 30 / torch.arange(1.0, 301, dtype=torch.float64)
    found = rates(student, teacher, to.GradientRule(0.5), inputs=to.GaussianInputs(variances))
    squares = (teacher.weight - student.weight).detach()[0] ** 2
    noise = 0.125 * (variances**2).mean() * (variances @ squares)
    assert found.eps_g == close(float(noise - 0.5 * variances**2 @ squares))


def test_clusters_and_a_pupil():
    clusters = to.Clusters(torch.eye(2, 60, dtype=torch.float64), [1.0, -1.0], variances=0.5)
    students = {name: to.Student(60, activation="linear", **made()) for name in "ab"}
    students["a"].weight.data, students["b"].weight.data = 0.4 * torch.eye(2, 60).double()[:, None]
    found = rates(students, clusters, to.GradientRule(1), learns_from={"b": "a"}).R_matrix
    # dw/dt = ⟨(label − w·x) x⟩, where ⟨x xᵀ⟩ is 1 along each mean.
    np.testing.assert_allclose(found.squeeze(), [[0.5 - 0.4, -0.5], [0.4, -0.4]], rtol=1e-7)


def test_the_estimate_covers_sample_points():
    modules = committee(kind="relu")
    exact, sampled = rates(*modules, to.GradientRule(1)), rates(*modules, own_gradient(1))
    assert (exact.method, sampled.method) == ("analytic", "numeric")
    assert abs(exact.eps_g - sampled.eps_g) < sampled.error_estimate < 0.02 * abs(exact.eps_g)


def test_a_variable_without_a_finite_rate_is_nan():
    found = rates(*pair(Q=0), to.Hebbian(2))
    assert close([2 * math.sqrt(2 / math.pi), 4]) == [found.R, found.Q]
    assert np.isnan([found.eps_g, found.R_J, found.l, found.error_estimate]).all()
    assert "eps_g, R_J, l" in found.note


def test_what_has_no_rates():
    with pytest.raises(NoTheory, match=r"No rates can be given: .*WeightRule"):
        rates(*pair(1, "linear"), to.WeightPerturbation(0.1, 0.01))
    with pytest.raises(NoTheory, match="'auto' or 'numeric'"):
        rates(*pair(), margin_rule(1, 0.5), method="analytic")
    with pytest.raises(ValueError, match="t must be at least 0"):
        rates(*pair(), to.Hebbian(1), -1)
