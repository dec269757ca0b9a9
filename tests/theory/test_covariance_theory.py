"""The theory under a covariance, against an ODE for every single mode and against simulations."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import Formula, Margin, assert_mean, linear, single
from scipy.integrate import solve_ivp
from scipy.linalg import expm
from structured_cases import (
    Oracle,
    few_levels,
    power_law,
    rotation,
    set_weights,
    weights_of,
)

import torchonline as to
from torchonline.theory import NoTheory, solve

DOUBLE = {"dtype": torch.float64}


def linear_curve(variances, squares, eta, noise_var, t):
    """eps_g, from the linear ODE of each mode's squared error."""
    gain, floor = eta**2 / len(variances), eta / (2 - eta * variances.mean()) / len(variances)
    rates, axes = np.linalg.eigh(
        gain * np.outer(variances, variances) - np.diag(2 * eta * variances)
    )
    excess = (
        np.exp(np.outer(t, rates)) * ((squares - floor * noise_var) @ axes) @ (variances @ axes)
    )
    return (excess + floor * noise_var * variances.sum()) / 2


@settings(max_examples=6)
@given(st.sampled_from([0.3, 1.0, 3.0]), st.integers(2, 150), st.sampled_from([1e-3, 1, 1e3]))
def test_the_error_estimate_covers_the_bins_of_any_power_law(exponent, levels, scale):
    torch.manual_seed(levels)
    variances = scale * np.r_[power_law(levels, exponent).repeat(150 // levels), 0, 0]
    student, teacher = linear(len(variances), 1, noise_var=0.1 * scale, **DOUBLE)
    squares, times = (weights_of(student) - weights_of(teacher))[0] ** 2, np.geomspace(1e-3, 30, 50)
    rule, inputs = to.GradientRule(0.5 / scale), to.GaussianInputs(variances)
    curve = solve(student, teacher, rule, times, inputs=inputs)
    exact = linear_curve(variances, squares, rule.eta, 0.1 * scale, times)
    assert np.abs(curve.eps_g - exact).max() <= curve.error_estimate < 1e-4 * scale


def test_the_perceptron_rule_follows_the_ode_of_every_mode():
    variances, (student, teacher) = power_law(300, 1.5), single(300, **DOUBLE)
    truth = weights_of(teacher)[0]
    T = truth**2 @ variances

    def overlaps(y):
        return y[:300] * truth @ variances, (y[:300] ** 2 + y[300:]) @ variances

    def rates(t, y):
        R, Q = overlaps(y)
        pull = variances / np.sqrt(2 * np.pi)
        mistakes = np.arccos(R / np.sqrt(Q * T)) / np.pi
        spreading = -2 * pull * y[300:] / Q**0.5 + mistakes * variances / 300
        return np.r_[pull * (truth / T**0.5 - y[:300] / Q**0.5), spreading]

    times, start = [0.01, 1, 10], np.r_[weights_of(student)[0], np.zeros(300)]
    path = solve_ivp(rates, (0, 10), start, "DOP853", times, rtol=1e-10, atol=1e-13).y
    R, Q = np.transpose([overlaps(y) for y in path.T])
    curve = solve(
        student, teacher, to.PerceptronRule(1), times, inputs=to.GaussianInputs(variances)
    )
    errors = np.abs(curve.eps_g - np.arccos(R / np.sqrt(Q * T)) / np.pi)
    assert errors.max() <= curve.error_estimate < 1e-4
    assert curve.Q.values == pytest.approx(Q, 1e-5)


def test_turning_the_covariance_and_all_weights_changes_no_curve():
    shape, variances, axes = {"activation": "erf", "readout": "sum"}, power_law(60), rotation(60)
    modules = to.Student(60, 2, **shape, **DOUBLE), to.Teacher(60, 2, **shape, **DOUBLE)
    rule = to.GradientRule(0.5, readout_eta=0.2)
    first = solve(*modules, rule, [1, 3], inputs=to.GaussianInputs(variances))
    for module in modules:
        set_weights(module, weights_of(module) @ axes.T)
    second = solve(*modules, rule, [1, 3], inputs=to.GaussianInputs(axes * variances @ axes.T))
    for name in first:
        assert second[name].values == pytest.approx(first[name].values, abs=1e-7)


def test_one_variance_is_white_inputs_on_longer_weights():
    """With Σ = 4, the fields are those of 2w, which learns at 4η."""
    student, teacher = single(100, activation="erf", **DOUBLE)
    curve = solve(student, teacher, to.GradientRule(0.2), [3], inputs=to.GaussianInputs([4] * 100))
    longer = (set_weights(module, 2 * weights_of(module)) for module in (student, teacher))
    white = solve(*longer, to.GradientRule(0.8), [3])
    for name in white:
        assert curve[name].values == pytest.approx(white[name].values, abs=1e-8)


N = 4000
LEVELS = np.r_[[3.0] * 800, [0.8] * 2000, [0.1] * 1000, [0.0] * 200]


def two_layers():
    shape = {"activation": "erf", "readout": "sum"}
    return (to.Student(N, 2, **shape), to.Teacher(N, 1, **shape)), to.GradientRule(1, readout_eta=1)


def pupil_and_tutor():
    students = {"tutor": to.Student(N), "pupil": to.Student(N)}
    return (students, to.EnsembleTeachers(to.Teacher(N), 2, 0.8)), to.PerceptronRule(1)


CASES = {
    "oracles on a sphere": (lambda: (single(N, spherical=True), Oracle()), {}),
    "followers": (
        lambda: (linear(N, 1), to.Averaged(to.Momentum(to.GradientRule(0.5), 1 - 2 / N), 1)),
        {"starts": "random"},
    ),
    "two layers in batches": (two_layers, {"batch_size": N // 8}),
    "a group": (pupil_and_tutor, {"learns_from": {"pupil": "tutor"}, "vote": ["tutor", "pupil"]}),
}


@pytest.mark.parametrize("name", CASES)
def test_it_meets_the_simulation(name):
    build, options = CASES[name]
    modules, rule = build()
    options = options | {"inputs": to.GaussianInputs(LEVELS), "replicas": 32, "seed": 1}
    result = to.Trainer(*modules, rule, **options).fit(2, times=3)
    assert result.theory_note is None
    for variable in result.simulation:
        assert_mean(result.simulation[variable], result.theory[variable], 1 / N)


def test_it_runs_on_to_a_new_teacher_from_starts_that_scatter_unevenly():
    """The rule is linear, so each mode has a closed ODE for its mean and its square."""
    variances, (student, first) = power_law(120), linear(120, 1, **DOUBLE)
    second = to.Teacher(120, activation="linear", **DOUBLE)
    starts = np.random.default_rng(0).standard_normal((3, 120)) * variances / 20
    options = {"inputs": to.GaussianInputs(variances), "replicas": 3, "starts": starts}
    options["theory"] = "analytic"
    trainer = to.Trainer(student, first, to.GradientRule(0.5), backend="torch", **options)
    trainer.fit(1, times=2)
    theory = trainer.fit(2, times=2, teacher=second).theory

    truth, change = weights_of(first)[0], (weights_of(first) - weights_of(second))[0]
    rates = 0.25 / 120 * np.outer(variances, variances) - np.diag(variances)
    squares = expm(rates) @ ((starts - truth) ** 2).mean(0)
    squares += 2 * change * np.exp(-0.5 * variances) * (starts - truth).mean(0) + change**2
    assert abs(theory.eps_g[-1] - variances @ expm(rates) @ squares / 2) <= theory.error_estimate
    assert theory.error_estimate < 1e-4


def test_a_teacher_that_was_made_from_the_student_ends_it_and_an_eigenvector_does_not():
    notes = []
    for rows in (lambda student: weights_of(student), lambda student: np.eye(1, 400)):
        student, teacher = single(400)
        inputs = to.GaussianInputs(np.r_[3.0, 3, [0.2] * 398])
        trainer = to.Trainer(student, teacher, to.Hebbian(1), inputs=inputs, replicas=2, seed=1)
        trainer.fit(1, times=2)
        notes.append(trainer.fit(2, times=2, teacher=set_weights(to.Teacher(400), rows(student))))
    assert ["made from the trained student" in (x.theory_note or "") for x in notes] == [
        True,
        False,
    ]


def test_the_note_says_where_a_few_directions_hold_the_variance():
    def note(variances):
        inputs = to.GaussianInputs(variances)
        trainer = to.Trainer(
            *single(1000), to.Hebbian(1), inputs=inputs, backend="torch", theory="analytic"
        )
        trainer.fit(0.01, times=2)
        result = trainer.fit(0.02, times=2)
        curve = solve(*single(1000), to.Hebbian(1), [1], inputs=inputs)
        assert curve.attrs.get("note") == result.theory_note and result.theory is not None
        return result.theory_note

    assert "1 of 1,000 hold half" in note(np.r_[1000.0, np.ones(999)])
    assert "do not concentrate" in note(power_law(1000, 1.5))
    assert note(power_law(1000, 0.5)) is None and note(few_levels(1000)) is None


def test_a_spike_keeps_its_overlap_for_ever_or_the_note_says_that_it_may_not():
    """On the sphere, Oja's rule rests at (w·v)² = (β − η/2)/(β + βη/2), here 1/3."""
    inputs, rule = to.GaussianInputs(np.r_[2.0, np.ones(499)]), Formula(lambda s: s.field)
    student, spike = single(500, activation="linear", spherical=True)
    student.initialize(set_weights(spike, np.eye(1, 500)), R_J=0.5)
    curve = solve(student, spike, rule, [2000], inputs=inputs)
    assert curve.R.item() == pytest.approx(2 / 3**0.5, 2e-3) and "note" not in curve.attrs
    curve = solve(student, to.Teacher(500, activation="linear"), rule, [1, 100], inputs=inputs)
    assert "By t = 100, much of a unit's Q is chance" in curve.note


def test_a_steep_spectrum_is_followed_from_its_first_example():
    variances, teacher = power_law(50_000, 2.5), to.Teacher(50_000, activation="linear", **DOUBLE)
    student = to.Student(50_000, activation="linear", **DOUBLE).initialize(teacher, Q=0)
    inputs, times = to.GaussianInputs(variances), np.geomspace(2e-5, 0.08, 24)
    curve = solve(student, teacher, to.GradientRule(0.3), times, inputs=inputs)
    assert (np.diff(curve.eps_g) < 0).all() and curve.error_estimate < 1e-5


def test_what_it_cannot_follow_is_refused():
    inputs = to.GaussianInputs(few_levels(100))
    with pytest.raises(NoTheory, match="drifts under a covariance"):
        solve(to.Student(100), to.Teacher(100, drift=1), to.Hebbian(1), [1], inputs=inputs)
    with pytest.raises(NoTheory, match="not computed under a covariance"):
        solve(*single(), Margin(1, 0.5), [1], inputs=inputs, fluctuations=True)
    with pytest.raises(NoTheory, match="a data set"):
        solve(*single(), to.Hebbian(1), [1], inputs=torch.randn(5, 100))
