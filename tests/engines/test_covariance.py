"""Inputs with a covariance on every engine, against recursions and plain NumPy weights."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import assert_mean, assert_same_mean, every_backend, every_pair, fit, linear, single
from structured_cases import (
    Oracle,
    few_levels,
    linear_recursion,
    power_law,
    rotation,
    turned,
    weights_of,
)

import torchonline as to


@every_pair
def test_a_linear_unit_at_twenty_inputs_follows_the_exact_recursion(engine, backend):
    variances, (student, teacher) = few_levels(20), linear(20, 1, noise_var=0.3)
    error = (weights_of(student) - weights_of(teacher))[0] @ rotation(20)
    options = {"engine": engine, "backend": backend, "inputs": to.GaussianInputs(turned(variances))}
    result = fit((student, teacher), to.GradientRule(0.8), 3, 4, replicas=4000, **options)
    assert_mean(result.simulation.eps_g, linear_recursion(variances, error, 0.8, 0.3, 60)[::20])


def test_distinct_variances_run_compiled_on_weights_and_follow_the_recursion():
    variances, (student, teacher) = power_law(20), linear(20, 1)
    error, inputs = (weights_of(student) - weights_of(teacher))[0], to.GaussianInputs(variances)
    with pytest.raises(ValueError, match="at most 16 distinct eigenvalues"):
        fit((student, teacher), to.GradientRule(0.8), inputs=inputs, engine="overlap")
    result = fit((student, teacher), to.GradientRule(0.8), 3, 4, replicas=4000, inputs=inputs)
    assert (result.engine, result.backend) == ("weights", "compiled")
    assert_mean(result.simulation.eps_g, linear_recursion(variances, error, 0.8, 0, 60)[::20])


@pytest.mark.parametrize("identity", [np.ones(100), torch.eye(100)])
def test_the_identity_gives_the_plain_process(identity):
    runs = []
    for inputs in ("gaussian", to.GaussianInputs(identity)):
        torch.manual_seed(0)
        runs.append(fit(single(), to.PerceptronRule(1), replicas=3, inputs=inputs, theory="auto"))
    assert runs[0].simulation.equals(runs[1].simulation) and runs[0].theory.equals(runs[1].theory)


def _plain_oracle(weight, truth, covariance, steps, replicas):
    """`Oracle` with Momentum(0.5) on spherical rows."""
    generator, n = np.random.default_rng(0), len(covariance)
    radii, T = np.linalg.norm(weight, axis=1)[:, None], np.diag(truth @ covariance @ truth.T)
    weight = np.tile(weight, (replicas, 1, 1))
    velocity = np.zeros_like(weight)
    for _ in range(steps):
        x = generator.multivariate_normal(np.zeros(n), covariance, replicas, method="eigh")
        Q, R = ((weight @ covariance * other).sum(-1) for other in (weight, truth))
        u = (weight @ x[..., None])[..., 0]
        f = x @ truth.T * (1 - R / np.sqrt(Q * T)) - 0.5 * u * Q / (1 + Q) + 0.3 * np.tanh(R)
        velocity = 0.5 * velocity + f[..., None] * x[:, None] / n
        weight = weight + 0.5 * velocity
        weight *= radii / np.linalg.norm(weight, axis=-1, keepdims=True)
    return weight


@every_pair
def test_overlaps_in_signals_and_in_results_are_the_fields_covariances(engine, backend):
    """Across two fits, for several rows, with momentum and a Euclidean sphere."""
    covariance, (student, teacher) = turned(few_levels(30)), single(30, 2, spherical=True)
    truth = weights_of(teacher)
    weight = _plain_oracle(weights_of(student), truth, covariance, 30, 1000)
    options = {"engine": engine, "backend": backend, "inputs": to.GaussianInputs(covariance)}
    rule = to.Momentum(Oracle(), 0.5)
    trainer = to.Trainer(student, teacher, rule, replicas=1000, seed=1, theory=None, **options)
    trainer.fit(0.5, times=2)
    last = trainer.fit(1, times=2).simulation.isel(t=-1)
    assert_same_mean(last.R_matrix, weight @ covariance @ truth.T)
    assert_same_mean(last.Q_matrix, weight @ covariance @ weight.mT)
    assert_same_mean(
        last.Q**2, np.trace(weight @ covariance @ weight.mT / 2, axis1=1, axis2=2) ** 2
    )
    left = weights_of(student)
    assert left @ covariance @ left.T == pytest.approx(last.Q_matrix[0].values, abs=1e-5)
    assert np.linalg.norm(left, axis=1) == pytest.approx(1, 1e-6)


@dataclass(frozen=True)
class OracleOnWeights(to.WeightRule):
    def update(self, weight, x, s, state):
        return Oracle().modulation(s)[..., None] * x[:, None] / x.shape[-1], state


def test_a_weight_rule_sees_weights_and_inputs_as_they_were_given():
    @dataclass(frozen=True)
    class FirstWeightOnly(to.WeightRule):
        def update(self, weight, x, s, state):
            change = torch.zeros_like(weight)
            change[..., 0] = s.target * x[:, :1] / 20
            return change, state

    covariance, (student, teacher) = turned(power_law(20)), linear(20, 1)
    before, truth, inputs = weights_of(student), weights_of(teacher), to.GaussianInputs(covariance)
    result = fit((student, teacher), FirstWeightOnly(), 2, 2, replicas=500, inputs=inputs)
    assert (weights_of(student)[0, 1:] == before[0, 1:]).all()
    pull = (covariance @ truth.T)[0, 0]
    assert_mean(result.simulation.R[:, -1], before @ covariance @ truth.T + 2 * pull**2)
    runs = [
        fit((to.Student(20).initialize(teacher, R_J=1), teacher), rule, replicas=500, inputs=inputs)
        for rule in (OracleOnWeights(), Oracle())
    ]
    assert_same_mean(*(run.simulation.Q[:, -1] for run in runs))


@every_backend
def test_a_teacher_drifts_on_the_euclidean_sphere(backend):
    """Each of its weights forgets its start, so the variance of its field relaxes to the mean."""
    variances, teacher = power_law(20), to.Teacher(20, 2, orthonormal=True, drift=1.0)
    teacher.weight.copy_(torch.eye(2, 20) * torch.tensor([[1], [2]]))
    student = to.Student(20, 2).initialize(teacher, R_J=1)
    options = {"inputs": to.GaussianInputs(variances), "backend": backend, "test_size": 200}
    observe = {"T": lambda o: o.T[..., 1, 1]}
    result = fit((student, teacher), to.Hebbian(0), 1, 2, replicas=500, observe=observe, **options)
    last, squares = result.simulation.isel(t=-1), np.eye(2, 20)
    for _ in range(20):  # a new direction avoids both rows
        squares = 0.95**2 * squares + (1 - 0.95**2) * (1 - squares.sum(0)) / 18
    assert_mean(last["T"], 4 * squares[1] @ variances)
    assert_mean(last.R_matrix[:, 1, 1], 2 * variances[1] * 0.95**20)
    assert_mean(last.eps_test - last.eps_g, 0)
    truth, weight = weights_of(teacher), weights_of(student)
    assert (truth**2).sum(1) == pytest.approx([1, 4], 1e-6)
    assert last["T"][0] == pytest.approx(truth[1] ** 2 @ variances, 1e-5)
    cosines = weight * truth @ variances / np.sqrt(weight**2 @ variances * (truth**2 @ variances))
    assert last.eps_g[0] == pytest.approx(np.arccos(cosines).mean() / np.pi, 1e-5)


@settings(max_examples=12)
@given(
    st.lists(st.tuples(st.sampled_from([0, 1e-3, 0.5, 1, 4]), st.integers(1, 14)), max_size=4),
    st.booleans(),
    st.integers(0, 100),
)
def test_any_spectrum_gives_the_overlaps_of_the_weights_that_are_written_back(groups, turn, seed):
    torch.manual_seed(seed)
    variances = np.concatenate([[2.0] * 12, *([value] * count for value, count in groups)])
    covariance, n = turned(variances, seed) if turn else np.diag(variances), len(variances)
    teachers = to.EnsembleTeachers(to.Teacher(n, dtype=torch.float64), 2, 1.0, 1.0, order="random")
    student, inputs = to.Student(n, dtype=torch.float64), to.GaussianInputs(covariance)
    before = weights_of(student)
    result = fit((student, teachers), to.PerceptronRule(1), inputs=inputs, backend="torch")
    last, w, truth = (
        result.simulation.isel(t=-1, replica=0),
        *map(weights_of, (student, teachers.truth)),
    )
    (Q, R), (_, T) = np.r_[w, truth] @ covariance @ np.r_[w, truth].T
    assert pytest.approx([Q, R], abs=1e-9) == [last.Q, last.R]
    assert last.eps_g == pytest.approx(np.arccos(R / np.sqrt(Q * T)) / np.pi, abs=1e-9)
    null = (rotation(n, seed) if turn else np.eye(n))[:, variances == 0]
    assert (w - before) @ null == pytest.approx(0, abs=1e-9)


def test_large_variances_are_no_divergence():
    inputs = to.GaussianInputs(1e12 * few_levels(100))
    assert fit(single(), to.Hebbian(1), 5, inputs=inputs).simulation.eps_g[0, -1] < 0.3
