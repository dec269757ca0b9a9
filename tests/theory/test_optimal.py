"""The best schedule and the best rule. The experiments' tests hold the ensemble's values."""

import math
import pickle

import numpy as np
import pytest
import torch
from problems import assert_mean
from scipy.integrate import solve_ivp
from scipy.special import wrightomega
from theory_cases import Formula, ensemble, margin_rule, own_gradient, pair

import torchonline as to
from torchonline.theory import NoTheory, optimal_schedule, solve
from torchonline.theory.analysis import schedule


def final_error(modules, rule, t):
    return solve(*modules, rule, [t]).eps_g.item()


@pytest.mark.usefixtures("without_error_estimate")
def test_a_linear_units_schedule_has_its_closed_form_and_compiles_and_pickles():
    modules, beta = pair(1, "linear", noise_var=0.1, n=500), 0.05
    best = pickle.loads(
        pickle.dumps(optimal_schedule(*modules, to.GradientRule(1), 10, max_factor=50))
    )
    times = np.array([0, 2, 5, 10.0])
    errors = beta / wrightomega(np.log(beta) + beta + times)

    # The error hardly depends on the factor near its best, so the error is what is compared.
    def slope(t, error):
        eta = best.factor(t).item()
        return -2 * eta * error + eta**2 * (error + beta)

    reached = solve_ivp(slope, (0, 10), [1.0], t_eval=times, rtol=1e-9, atol=1e-12).y[0]
    np.testing.assert_allclose(reached, errors, rtol=1e-4)
    assert best.factor(100) == best.factor(10)
    result = to.Trainer(*modules, best, replicas=64, seed=0, backend="compiled").fit(
        10, times=times
    )
    assert result.theory.eps_g[-1].item() == pytest.approx(reached[-1], rel=1e-6)
    assert_mean(result.simulation.eps_g[:, -1], errors[-1], floor=errors[-1] / 500)


@pytest.mark.parametrize(
    ("modules", "rule", "t_max", "rate", "error"),
    [
        (lambda: pair(1, "linear", noise_var=0.1), to.GradientRule(1), 10, 0.3555, 0.0136684),
        (lambda: pair(1, "erf", noise_var=0.1), to.GradientRule(1), 10, 0.8288, 0.0131177),
        (lambda: pair(3, "linear"), to.DNP(1, 0.01), 100, 0.05517, 0.00320709),
    ],
    ids=["linear", "erf", "dnp"],
)
@pytest.mark.usefixtures("without_error_estimate")
def test_one_knot_gives_the_best_constant(modules, rule, t_max, rate, error):
    best = optimal_schedule(*modules(), rule, t_max, max_factor=6, knots=1)
    np.testing.assert_allclose(best.factor([0, 3, 10]), rate, rtol=1e-3)
    assert final_error(modules(), best, t_max) == pytest.approx(error, rel=1e-4)


def test_the_best_constant_is_found_far_below_the_cap():
    modules = pair(flip_prob=0.1)  # at large rates, this error does not depend on the rate
    best = optimal_schedule(*modules, to.PerceptronRule(1), 200, max_factor=10, knots=1)
    others = [final_error(modules, to.PerceptronRule(eta), 200) for eta in (0.01, 0.02, 0.04)]
    assert final_error(modules, best, 200) < min(others)
    modules = pair(1, "linear", noise_var=0.1)
    best = optimal_schedule(*modules, to.GradientRule(1), 10, max_factor=1e9, knots=1)
    assert best.factor(0) == pytest.approx(0.3555, rel=1e-3)


@pytest.mark.usefixtures("without_error_estimate")
def test_for_an_erf_unit_the_best_schedule_is_not_the_greedy_one():
    modules = pair(1, "erf", noise_var=0.1)
    best = optimal_schedule(*modules, to.GradientRule(1), 10, max_factor=6, knots=16)
    assert final_error(modules, best, 10) == pytest.approx(0.0108484, rel=1e-3)
    np.testing.assert_allclose(best.factor([0, 5, 10]), [1.27, 0.961, 0.465], rtol=0.06)


def test_a_hand_written_rule_with_a_jump_and_a_cap_that_binds():
    best = optimal_schedule(*ensemble(), margin_rule(1, 0), 10, max_factor=1, knots=8)
    factors = best.factor(np.linspace(0, 10, 101))
    assert factors.max() == factors[0] == 1
    same = to.Scheduled(to.PerceptronRule(1), best.factor)
    assert final_error(ensemble(), same, 10) == pytest.approx(0.20455, rel=0.005)


def best_dnp_error(start, t):
    """With three outputs, dε/dt = −2ηε + 8η²(ε + k), and the best η minimises that rate."""
    k = 3 * 20 * 0.01 / 64
    return k / wrightomega(np.log(k / start) + k / start + t / 8)


def own_dnp(s):
    xi, zeta = 0.1 * s.randn(3), 0.1 * s.randn(3)
    first, second = ((s.target - s.field - z).square().sum(-1, keepdim=True) for z in (xi, zeta))
    return -(first - second) / 2 * xi / 0.01


@pytest.mark.parametrize(
    ("modules", "rule", "t_max", "cap", "expected"),
    [
        (lambda: pair(1, "erf", noise_var=0.1), own_gradient(1), 10, 6, 0.0108484),
        (lambda: pair(3, "linear", R_J=0.99), Formula(own_dnp), 20, 0.2, best_dnp_error(0.03, 20)),
    ],
    ids=["erf", "dnp"],
)
def test_hand_written_smooth_rules_reach_the_best_error(modules, rule, t_max, cap, expected):
    best = optimal_schedule(*modules(), rule, t_max, max_factor=cap, knots=5)
    assert final_error(modules(), best, t_max) == pytest.approx(expected, rel=0.005)


def test_what_has_no_best_schedule(monkeypatch):
    modules, rule = pair(1, "linear", noise_var=0.1), to.GradientRule(1)
    with pytest.raises(TypeError, match="max_factor"):
        optimal_schedule(*modules, rule, 10)
    for cap in (math.inf, math.nan, None, 0):
        with pytest.raises(ValueError, match="max_factor must be"):
            optimal_schedule(*modules, rule, 10, max_factor=cap)
    for knots in (0, 10**6):
        with pytest.raises(ValueError, match="knots must be"):
            optimal_schedule(*modules, rule, 10, max_factor=1, knots=knots)
    with pytest.raises(NoTheory, match="too few digits"):
        optimal_schedule(*pair(1, "linear"), rule, 100, max_factor=1)
    monkeypatch.setattr(schedule, "_ROUNDS", 1)
    monkeypatch.setattr(schedule, "_ITERATIONS", 1)
    with pytest.raises(NoTheory, match="does not converge"):
        optimal_schedule(*modules, rule, 10, max_factor=1)


@pytest.mark.parametrize(
    ("noise_var", "expected"), [(0, [0.271147, 0.119605]), (0.25, [0.294009, 0.152069])]
)
@pytest.mark.usefixtures("without_error_estimate")
def test_the_best_rule_from_a_zero_student(noise_var, expected):
    student, teacher = pair(Q=0, noise_var=noise_var)
    teacher.weight *= 2  # only the noise's share of the field counts
    teacher.noise_var *= 4
    curve = solve(student, teacher, to.OptimalRule(teacher=teacher), [1, 5])
    np.testing.assert_allclose(curve.eps_g, expected, rtol=1e-5)
    np.testing.assert_allclose(curve.l, curve.R_J, rtol=1e-6)


def test_with_flips_it_follows_the_posterior_mean():
    """dρ/dt = ⟨E[y − ρu | u, label]²⟩/2ρ, with that mean summed over a grid of y."""
    cosine, flips = 0.6, 0.15
    student, teacher = pair(R_J=cosine, Q=2.0, flip_prob=flips)
    u, y = np.meshgrid(*[np.arange(-6.995, 7, 0.01)] * 2, indexing="ij")
    joint = np.exp(-(u * u + y * y - 2 * cosine * u * y) / (2 - 2 * cosine**2))
    seen = joint / joint.sum() * np.where(y > 0, 1 - flips, flips)
    rate = ((seen * (y - cosine * u)).sum(1) ** 2 / seen.sum(1)).sum() / cosine
    found = solve(student, teacher, to.OptimalRule(teacher=teacher), [1e-4]).R_J.item()
    assert (found - cosine) / 1e-4 == pytest.approx(rate, rel=2e-4)


def test_for_a_clean_teacher_it_is_the_rule_without_one():
    teacher = pair()[1]
    curves = [
        to.Trainer(pair(R_J=0.3)[0], teacher, rule, seed=0, theory=None).fit(3).simulation.eps_g
        for rule in (to.OptimalRule(), to.OptimalRule(teacher=teacher))
    ]
    np.testing.assert_allclose(*curves, rtol=1e-6)


def test_teachers_that_have_no_best_rule():
    with pytest.raises(ValueError, match="equal members"):
        to.OptimalRule(teacher=ensemble(count=3, cosine=[0.9, 0.7, 0.1], mutual=None)[1])
    for modules in (pair(2), pair(1, "erf")):
        with pytest.raises(ValueError, match="one sign unit"):
            to.OptimalRule(teacher=modules[1])
    for other in (pair()[0], torch.ones(3), 0.1):
        with pytest.raises(TypeError, match="must be a Teacher"):
            to.OptimalRule(teacher=other)
    to.OptimalRule(teacher=to.EnsembleTeachers(to.Teacher(2000), 10, 0.7, construction="sign_flip"))
