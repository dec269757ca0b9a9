"""The analytic averages against published values, closed forms and long-time laws."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from theory_cases import CASES, TIMES, N, committee, ensemble, made, pair

import torchonline as to
from torchonline.theory import solve


@pytest.mark.parametrize("name", CASES)
def test_reference_values(name):
    case = CASES[name]
    curve = solve(*case.modules(), case.rule, TIMES)
    assert curve.attrs["method"] == "analytic"
    assert 0 <= curve.attrs["error_estimate"] < 1e-6
    np.testing.assert_allclose(curve.eps_g, case.eps_g, rtol=0, atol=1e-7)


@settings(derandomize=True, max_examples=8, deadline=None, database=None)
@given(
    count=st.integers(1, 30),
    cosine=st.floats(-0.9, 0.9),
    spread=st.floats(0, 1),
    eta=st.floats(0.01, 5),
)
def test_hebbian_ensembles_follow_eq_50(count, cosine, spread, eta):
    q, t = cosine**2 + spread * (1 - cosine**2), np.array(TIMES)
    curve = solve(*ensemble(count=count, cosine=cosine, mutual=q), to.Hebbian(eta), t)
    mean_q = q + (1 - q) / count
    expected = cosine / np.sqrt(mean_q + np.pi / 2 * (1 / (eta * t) ** 2 + 1 / t))
    np.testing.assert_allclose(curve.R_J, expected, atol=1e-9)


@settings(derandomize=True, max_examples=8, deadline=None, database=None)
@given(units=st.integers(1, 6), gamma=st.floats(0, 2), share=st.floats(0.05, 0.95))
def test_node_perturbation_follows_eq_28(units, gamma, share):
    c, t = units * (1 + gamma) + 2, np.array(TIMES)
    eta, b = share * 2 / c, 0.01 * (units + 2) * (units * (1 - gamma) ** 2 + 4) / 8
    residual = b * eta / (2 - c * eta)
    expected = units * (residual + (1 - residual) * np.exp(-(2 * eta - c * eta**2) * t))
    curve = solve(*pair(units, "linear"), to.DNP(eta, 0.01, gamma), t)
    np.testing.assert_allclose(curve.eps_g, expected, rtol=1e-7)


def test_node_perturbation_cross_terms_follow_eqs_25_and_26():
    student = to.Student(8, 3, activation="linear", **made(1))
    teacher = to.Teacher(8, 3, activation="linear", **made(2))
    W, B, eta, t = student.weight.detach().numpy(), teacher.weight.numpy(), 0.1, 7.0
    T, R, Q = B @ B.T, W @ B.T, W @ W.T
    curve = solve(student, teacher, to.DNP(eta, 0.01), [t]).isel(t=0)
    np.testing.assert_allclose(curve.R_matrix, T - (T - R) * np.exp(-eta * t), atol=1e-9)
    fast = (T - R - R.T + Q) * np.exp(-2 * (eta - eta**2) * t)
    expected, apart = fast - (2 * T - R - R.T) * np.exp(-eta * t) + T, ~np.eye(3, dtype=bool)
    np.testing.assert_allclose(curve.Q_matrix.values[apart], expected[apart], atol=1e-9)


@pytest.mark.parametrize("eta", [0.3, 1.5])
def test_linear_ensemble_steady_state(eta):
    curve = solve(*ensemble("linear", noise_var=0.1), to.GradientRule(eta), [1e6])
    mean_q = 0.49 + 0.51 / 10
    expected = (1 - 1.4 + mean_q + eta * (1.1 - mean_q) / (2 - eta)) / 2
    assert curve.eps_g.item() == pytest.approx(expected, abs=1e-8)


def test_perceptron_dips_and_then_ends_at_its_teachers_cosine():
    curve = solve(*ensemble(), to.PerceptronRule(0.2), [20.85, 1e6])
    np.testing.assert_allclose(curve.eps_g, [0.194574, np.arccos(0.7) / np.pi], atol=1e-6)


@pytest.mark.parametrize(
    ("rule", "power", "constant"),
    [
        (to.Hebbian(1), 1 / 2, 1 / np.sqrt(2 * np.pi)),
        (to.PerceptronRule(1), 1 / 3, 0.278),
        (to.AdaTron(1.5), 1, 1 / (1.5 - 1.5**2 / 3)),
    ],
)
@pytest.mark.usefixtures("without_error_estimate")
def test_long_time_laws(rule, power, constant):
    assert solve(*pair(), rule, [1e6]).eps_g.item() * 1e6**power == pytest.approx(constant, 1e-3)


def test_a_tiny_error_keeps_its_digits():
    t = np.array([10, 30, 57])  # down to 10⁻²⁵
    curve = solve(*pair(1, "linear"), to.GradientRule(1), t)
    np.testing.assert_allclose(curve.eps_g, np.exp(-t), rtol=1e-3)


def test_adatron_keeps_its_direction_while_its_length_vanishes():
    curve = solve(*ensemble(), to.AdaTron(1), [200, 1000, 1e5])
    angle = np.arccos(curve.R_BJ.values[0, 0])
    rate = (angle - np.sin(angle) * np.cos(angle)) / np.pi  # −d log Q/dt at η = 1
    assert np.log(curve.Q[0] / curve.Q[1]).item() == pytest.approx(800 * rate, rel=1e-6)
    assert curve.Q[2] < 1e-100
    np.testing.assert_allclose(curve.eps_g, curve.eps_g[0], atol=1e-7)


@pytest.mark.parametrize("K", [2, 3])
@pytest.mark.usefixtures("without_error_estimate")
def test_committee_plateau(K):
    modules = committee(0.1 + 0.2 * np.eye(K), np.full((K, K), 0.1), noise_var=0)
    plateau = K / 6 - K**2 / np.pi * np.arcsin(1 / (2 * K))
    assert solve(*modules, to.GradientRule(1e-4), [2e6]).eps_g.item() == pytest.approx(
        plateau, 2e-3
    )


@pytest.mark.parametrize(("K", "critical"), [(1, 4.056), (2, 2.307), (3, 1.621)])
@pytest.mark.usefixtures("without_error_estimate")
def test_committee_critical_learning_rate(K, critical):
    modules = committee((1 + 1e-7) * np.eye(K), np.eye(K), noise_var=0)
    below, above = (
        solve(*modules, to.GradientRule(share * critical), [200, 205]).eps_g.values
        for share in (0.998, 1.002)
    )
    assert below[1] < below[0] and above[1] > above[0]


@pytest.mark.parametrize("rule", [to.Hebbian(1), to.PerceptronRule(1)])
def test_cross_terms_of_sign_units_against_real_inputs(rule):
    student = to.Student(4, 3, **made(1))
    teacher = to.Teacher(4, 3, noise_var=0.3, flip_prob=0.1, **made(2))
    source, count = np.random.default_rng(0), 400_000
    x = source.standard_normal((count, 4))
    u, v = x @ student.weight.detach().numpy().T, x @ teacher.weight.numpy().T
    label = np.sign(v + source.normal(0, 0.3**0.5, v.shape)) * np.sign(source.random(v.shape) - 0.1)
    f = label if isinstance(rule, to.Hebbian) else label * (label * u <= 0)
    steps = f[:, :, None] * (u + f)[:, None] + u[:, :, None] * f[:, None]
    rate = np.diff(solve(student, teacher, rule, [0, 1e-5]).Q_matrix, axis=0)[0] / 1e-5
    assert (np.abs(rate - steps.mean(0)) < 4 * steps.std(0) / count**0.5).all()


def test_hundreds_of_teachers():
    truth = to.Teacher(400, orthonormal=True, **made())
    teachers = to.EnsembleTeachers(truth, 300, 0.7, generator=made(1)["generator"])
    student = to.Student(400, **made(2)).initialize(teachers)
    curve = solve(student, teachers, to.PerceptronRule(0.2), [1e4])
    assert curve.R_J.item() == pytest.approx(0.7, abs=1e-7)


def test_a_sign_teachers_length_does_not_matter():
    student, teacher = pair()
    teacher.weight *= 7
    curve = solve(student, teacher, to.PerceptronRule(1), TIMES)
    np.testing.assert_allclose(curve.eps_g, CASES["perceptron, truth"].eps_g, atol=1e-7)


@pytest.mark.parametrize(
    ("modules", "rule", "reason"),
    [
        (pair(1, "linear"), to.Hebbian(1), "sign teacher"),
        (pair(1, "erf"), to.SNP(0.1, 0.01), "linear units"),
        (pair(1, torch.tanh), to.GradientRule(1), "erf units"),
        (pair(2), to.AdaTron(1), "one unit"),
        ((to.Student(N, activation="erf"), to.Teacher(N)), to.GradientRule(1), "both sides"),
        (pair(), to.WeightDecay(to.OptimalRule(), 0.1), "not OptimalRule"),
    ],
)
def test_entries_decline_what_they_were_not_derived_for(modules, rule, reason):
    with pytest.raises(ValueError, match=reason):
        solve(*modules, rule, TIMES, method="analytic")
