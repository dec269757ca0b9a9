"""Numeric theory against reference values, the analytic table, and averages derived here."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import erf, expit, ndtr, owens_t
from theory_cases import (
    CASES,
    TIMES,
    Formula,
    assert_close_and_honest,
    committee,
    density,
    ensemble,
    made,
    margin_rule,
    pair,
    reinforce,
    sign_error,
    textbook_curve,
)

import torchonline as to
from torchonline.theory import integration, solve

SHORT = [0.5, 2.5]


@pytest.mark.parametrize("name", CASES)
def test_reference_values(name):
    case, count = CASES[name], {"dnp": 1, "committee": 2}.get(name, 3)  # those two have large grids
    curve = solve(*case.modules(), case.rule, TIMES[:count], method="numeric")
    within = 1e-5 if name == "committee" else 1e-6
    np.testing.assert_allclose(curve.eps_g, case.eps_g[:count], atol=within)
    exact = solve(*case.modules(), case.rule, TIMES[:count])
    assert_close_and_honest(curve, exact.eps_g.values, 1e-5)


def margin_averages(eta, kappa):
    """σu/l is skew normal."""

    def averages(t, R, Q):
        k, cosine = kappa / np.sqrt(Q), R / np.sqrt(Q)
        sine = np.sqrt(1 - cosine**2)
        wall, edge = np.sqrt(2 / np.pi) * ndtr(k / sine), 2 * density(k) * ndtr(k * cosine / sine)
        chance = ndtr(k) - 2 * owens_t(k, cosine / sine)
        return eta * (wall - cosine * edge), eta * (R * wall - np.sqrt(Q) * edge), eta**2 * chance

    return averages


@settings(derandomize=True, max_examples=3, deadline=None, database=None)
@given(eta=st.floats(0.2, 2), kappa=st.floats(0.01, 2), R_J=st.floats(-0.9, 0.9))
def test_margin_rule(eta, kappa, R_J):
    expected = sign_error(*textbook_curve(margin_averages(eta, kappa), TIMES, R_J))
    assert_close_and_honest(solve(*pair(R_J=R_J), margin_rule(eta, kappa), TIMES), expected, 1e-7)


def test_margin_rule_that_reads_the_teachers_field():
    def f(s):
        label = to.sgn(s.teacher_field)
        return label * (label * s.field <= 0.37)

    expected = sign_error(*textbook_curve(margin_averages(1, 0.37), SHORT))
    assert_close_and_honest(solve(*pair(), Formula(f), SHORT), expected, 1e-5)


def test_a_jump_that_moves_with_the_length_and_a_rate_that_reads_the_cosine():
    rule = Formula(lambda s: (1 - s.R_J) * s.target * (s.target * s.field <= 0.3 * s.Q))

    def averages(t, R, Q):
        return margin_averages(1 - R / np.sqrt(Q), 0.3 * Q)(t, R, Q)

    expected = sign_error(*textbook_curve(averages, SHORT))
    assert_close_and_honest(solve(*pair(), rule, SHORT), expected, 1e-7)


def test_a_narrow_window():
    def averages(t, R, Q):
        return np.subtract(*(margin_averages(20, kappa)(t, R, Q) for kappa in (0.614, 0.612)))

    rule = Formula(lambda s: 20 * s.target * ((s.target * s.field - 0.613).abs() < 0.001))
    expected = sign_error(*textbook_curve(averages, SHORT))
    assert_close_and_honest(solve(*pair(), rule, SHORT), expected, 1e-7)


def test_a_narrow_window_in_a_rule_with_a_random_number():
    def averages(t, R, Q):
        return 0.7 * np.subtract(*(margin_averages(20, kappa)(t, R, Q) for kappa in (0.616, 0.61)))

    def f(s):
        return 20 * s.target * ((s.target * s.field - 0.613).abs() < 0.003) * (s.rand(1) < 0.7)

    expected = sign_error(*textbook_curve(averages, SHORT))
    assert_close_and_honest(solve(*pair(), Formula(f), SHORT), expected, 1e-7)


def test_a_narrow_window_in_a_rule_that_reads_the_teachers_field():
    def f(s):
        label = to.sgn(s.teacher_field)
        return 20 * label * ((label * s.field - 0.613).abs() < 0.001)

    def averages(t, R, Q):
        return np.subtract(*(margin_averages(20, kappa)(t, R, Q) for kappa in (0.614, 0.612)))

    expected = sign_error(*textbook_curve(averages, SHORT))
    assert_close_and_honest(solve(*pair(), Formula(f), SHORT), expected, 1e-6)


@pytest.mark.parametrize("rate", [lambda s: 0.3, lambda s: 0.3 + 0 * s.t])
def test_sign_error_rule_with_kept_and_with_fresh_values(rate):
    def averages(t, R, Q):
        pull = 0.3 * np.sqrt(2 / np.pi / (1 - 2 * R + Q))
        return pull * (1 - R), pull * (R - Q), 0.09

    R, Q = textbook_curve(averages, TIMES[:2])
    rule = Formula(lambda s: rate(s) * to.sgn(s.target - s.output))
    assert_close_and_honest(solve(*pair(1, "linear"), rule, TIMES[:2]), (1 - 2 * R + Q) / 2, 1e-6)


@pytest.mark.parametrize(
    ("modules", "f"),
    [
        (ensemble(flip_prob=0.1), reinforce),
        (pair(Q=0.0), reinforce),
        (ensemble("linear", 3, noise_var=0.1), lambda s: (s.target - s.output).clamp(-0.5, 0.5)),
    ],
)
@pytest.mark.usefixtures("without_error_estimate")
def test_kept_values_give_the_curve_of_fresh_ones(modules, f):
    kept, fresh = (
        solve(*modules, Formula(f, rate), [1]) for rate in (lambda s: 0.1, lambda s: 0.1 + 0 * s.t)
    )
    np.testing.assert_allclose([kept.R, kept.Q], [fresh.R, fresh.Q], rtol=1e-5)


def test_a_kink_across_both_fields_with_label_noise():
    def averages(t, R, Q):
        k = 0.5 / np.sqrt(variance := 1.1 - 2 * R + Q)
        inside = erf(k / np.sqrt(2))
        power = variance * (inside - 2 * k * density(k)) + 0.25 * (1 - inside)
        return inside * (1 - R), inside * (R - Q), power

    R, Q = textbook_curve(averages, SHORT)
    huber = Formula(lambda s: (s.target - s.output).clamp(-0.5, 0.5))
    curve = solve(*pair(1, "linear", noise_var=0.1), huber, SHORT)
    assert_close_and_honest(curve, (1 - 2 * R + Q) / 2, 1e-5)


@pytest.mark.parametrize(("units", "within"), [(1, 1e-6), (3, 1e-3)])
def test_reinforce(units, within):
    z = np.linspace(-9, 9, 1801)

    def averages(t, R, Q):
        """Over the action, f has the mean 2σ p (1 − p) and the mean square p (1 − p)."""
        u, cosine = np.sqrt(Q) * z, R / np.sqrt(Q)
        sine, mass = np.sqrt(1 - cosine**2), expit(u) * expit(-u) * density(z) * (z[1] - z[0])
        label = erf(cosine * z / sine / np.sqrt(2))
        size = cosine * z * label + 2 * sine * density(cosine * z / sine)
        return 2 * mass @ size, 2 * mass @ (label * u), mass.sum()

    expected = sign_error(*textbook_curve(averages, SHORT))
    assert_close_and_honest(solve(*pair(units), Formula(reinforce), SHORT), expected, within)


def test_noise_on_the_students_own_answer():
    def averages(t, R, Q):
        width = np.sqrt(Q + 0.5)
        return (1 - R / width) * density(0), (R - Q / width) * density(0), sign_error(R, Q + 0.5)

    rule = Formula(lambda s: (s.target - s.output) / 2)
    curve = solve(*pair(student={"noise_var": 0.5}), rule, SHORT)
    assert_close_and_honest(curve, sign_error(*textbook_curve(averages, SHORT)), 1e-5)


def uneven(units, activation, teacher_units=None, readouts=(None, None), count=3, **noise):
    """Nothing is symmetric: a small N, unequal members, and teachers that are not unit vectors."""
    shape = {"activation": activation}
    truth = to.Teacher(24, teacher_units or units, readout=readouts[1], **shape, **made(3))
    truth.weight *= 1.3
    cosines, generator = np.linspace(0.5, 0.9, count), made(4)["generator"]
    teachers = to.EnsembleTeachers(truth, count, cosines, generator=generator, **noise)
    own_noise = 0.0 if activation == "sign" else 0.05
    return to.Student(
        24, units, readout=readouts[0], noise_var=own_noise, **shape, **made(5)
    ), teachers


LABEL_NOISE = {"noise_var": 0.3, "flip_prob": 0.1}
READOUTS = ([0.7, -1.1], [0.9])


@pytest.mark.parametrize(
    ("modules", "rule", "within"),
    [
        (uneven(1, "sign", **LABEL_NOISE), to.Hebbian(0.7), 1e-6),
        (uneven(1, "sign", count=20, **LABEL_NOISE), to.PerceptronRule(0.7), 1e-6),
        (uneven(1, "sign", **LABEL_NOISE), to.AdaTron(0.7), 1e-6),
        (uneven(2, "sign", **LABEL_NOISE), to.Hebbian(0.7), 4e-3),
        (uneven(3, "sign", **LABEL_NOISE), to.PerceptronRule(0.7), 2e-3),
        (pair(3), to.PerceptronRule(1), 1e-3),
        (uneven(2, "linear", 1, READOUTS, noise_var=0.2), to.GradientRule(0.3), 1e-6),
        (uneven(2, "linear", 1, READOUTS, noise_var=0.2), to.DNP(0.03, 0.5, 0.4), 1e-6),
        (uneven(2, "linear", noise_var=0.2), to.SNP(0.1, 0.5), 1e-6),
        (uneven(2, "erf", 1, READOUTS, noise_var=0.2), to.GradientRule(0.8), 1e-3),
        (uneven(2, "erf"), to.GradientRule(0.8), 2e-3),
    ],
)
def test_analytic_and_numeric_agree_on_every_overlap(modules, rule, within):
    exact = solve(*modules, rule, SHORT, method="analytic")
    curve = solve(*modules, rule, SHORT, method="numeric")
    assert_close_and_honest(curve, exact.eps_g.values, within)
    for name in ("R_matrix", "Q_matrix"):
        np.testing.assert_allclose(curve[name], exact[name], atol=5 * within, rtol=5 * within)


def test_relu_unit():
    def averages(t, R, Q):
        """From the moments of the fields over the wedge where both are positive."""
        l, rest = np.sqrt(Q), np.pi - np.arccos(R / np.sqrt(Q))
        cosine, sine = -np.cos(rest), np.sin(rest)
        yy, uy = (rest + sine * cosine) / (2 * np.pi), l * (sine + rest * cosine) / (2 * np.pi)
        return yy - R / 2, uy - Q / 2, yy - 2 * uy + Q / 2

    curve = solve(*pair(1, "relu"), to.GradientRule(1), SHORT)
    np.testing.assert_allclose([curve.R, curve.Q], textbook_curve(averages, SHORT), atol=1e-5)


def test_callable_activation_in_a_committee_of_another_width():
    shape = ((0.4, 0.1, 0), (0.1, 0.3, 0), (0, 0, 0.5)), ((0.2, 0), (0, 0.1), (0.1, 0.1))
    exact = solve(*committee(*shape), to.GradientRule(1), [2])
    modules = committee(*shape, kind=lambda u: torch.erf(u / 2**0.5))
    assert_close_and_honest(solve(*modules, to.GradientRule(1), [2]), exact.eps_g.values, 1e-3)


@pytest.mark.usefixtures("without_error_estimate")
def test_committee_plateau_and_critical_learning_rate():
    modules = committee(0.1 + 0.2 * np.eye(2), np.full((2, 2), 0.1), noise_var=0)
    curve = solve(*modules, to.GradientRule(1e-3), [1e5], method="numeric")
    assert curve.eps_g.item() == pytest.approx(1 / 3 - 4 / np.pi * np.arcsin(1 / 4), rel=5e-3)
    modules = committee((1 + 1e-7) * np.eye(2), np.eye(2), noise_var=0)
    numeric, closed = (
        solve(*modules, to.GradientRule(2.307), [8], method=method).eps_g.item()
        for method in ("numeric", "analytic")
    )
    assert numeric == pytest.approx(closed, rel=1e-3)  # 1% of the rate changes it by far more


@pytest.mark.parametrize(
    ("rule", "constant"),
    [
        (to.AdaTron(1), 1.5),
        (to.OptimalRule(), 0.883),
    ],
)
def test_long_time_laws(rule, constant):
    """1/ε_g grows linearly. These rules come closest to the teacher, to an angle of 5 × 10⁻⁵."""
    curve = solve(*pair(R_J=1 - 2e-9), rule, [0, 2e4], method="numeric")
    assert 2e4 / np.diff(1 / curve.eps_g).item() == pytest.approx(constant, rel=2e-3)


def test_a_subclass_is_integrated_not_looked_up():
    class Annealed(to.PerceptronRule):
        def modulation(self, s):
            return super().modulation(s) / (1 + s.t)

    expected = textbook_curve(lambda t, R, Q: margin_averages(1 / (1 + t), 0)(t, R, Q), TIMES)
    assert_close_and_honest(solve(*pair(), Annealed(1), TIMES), sign_error(*expected), 1e-7)


@pytest.mark.parametrize(
    ("factor", "total", "power"),
    [
        (lambda t: torch.where(t < 7.3, 1.0, 0.25), 7.3 + 42.7 / 4, 7.3 + 42.7 / 16),
        (lambda t: ((t > 31) & (t < 31.1)).to(t), 0.1, 0.1),
    ],
)
@pytest.mark.parametrize("method", ["analytic", "numeric"])
def test_no_step_passes_over_a_jump_or_a_pulse_in_time(factor, total, power, method):
    curve = solve(*pair(), to.Scheduled(to.Hebbian(1), factor), [50], method=method)
    R = np.sqrt(2 / np.pi) * total
    np.testing.assert_allclose([curve.R.item(), curve.Q.item()], [R, 1 + R**2 + power], rtol=1e-7)


@pytest.mark.parametrize(("units", "within"), [(1, 1e-7), (2, 2e-3)])
@pytest.mark.parametrize("rate", [lambda s: 0.3, lambda s: 0.3 * s.teacher_field**2])
def test_only_the_mean_shrinkage_enters(rate, units, within):
    t = np.array(SHORT)
    R = np.sqrt(2 / np.pi) * (1 - np.exp(-0.3 * t)) / 0.3
    Q = R**2 + np.exp(-0.6 * t) + (1 - np.exp(-0.6 * t)) / 0.6
    curve = solve(*pair(units), Formula(lambda s: s.target, rate), t)
    np.testing.assert_allclose([curve.R, curve.Q], [R, Q], rtol=max(within, 1e-5))


@pytest.mark.parametrize("method", ["analytic", "numeric"])
def test_a_spherical_student_keeps_its_starting_length(method):
    def averages(t, R, Q):
        rate = (2 * np.sqrt(2 / np.pi) * R + 1) / (2 * Q)
        return np.sqrt(2 / np.pi) - rate * R, 0, 0

    curve = solve(*pair(Q=4, student={"spherical": True}), to.Hebbian(1), TIMES, method=method)
    np.testing.assert_allclose([curve.R, curve.Q], textbook_curve(averages, TIMES, Q=4), atol=1e-7)


def test_a_student_grows_back_from_almost_nothing():
    rule = to.WeightDecay(to.Scheduled(to.Hebbian(1), lambda t: (t > 100).to(t)), 1)
    R = np.sqrt(2 / np.pi) * (1 - np.exp(-2))
    expected = [np.exp(-198), R**2 + (1 - np.exp(-4)) / 2]
    np.testing.assert_allclose(solve(*pair(), rule, [99, 102]).Q, expected, rtol=1e-6)


def test_a_clipped_polynomial_is_not_taken_for_a_polynomial():
    """The clip is out of reach at first, and takes hold only as the student grows."""
    rule = Formula(lambda s: s.field.clamp(-60, 60) / 2)

    def averages(t, R, Q):
        k = 60 / np.sqrt(Q)
        inside = erf(k / np.sqrt(2))
        return (
            R * inside / 2,
            Q * inside / 2,
            (Q * (inside - 2 * k * density(k)) + 3600 * (1 - inside)) / 4,
        )

    curve = solve(*pair(1, "linear"), rule, [8])
    np.testing.assert_allclose(curve.Q, textbook_curve(averages, [8])[1], rtol=1e-4)


def test_mistakes_too_rare_for_the_points_give_no_curve():
    with pytest.raises(ValueError, match="too rare"):
        solve(*pair(2, R_J=1 - 1e-13), to.PerceptronRule(1), [1], method="numeric")


def test_a_rule_that_never_settles_meets_the_cap_on_work(monkeypatch):
    monkeypatch.setattr(integration, "WORK", 2e7)
    chatter = Formula(lambda s: s.target * to.sgn(0.5 - s.R_J))
    with pytest.raises(ValueError, match="cap on work at t = "):
        solve(*ensemble(), chatter, TIMES)


def test_a_rule_that_turns_nan_gives_no_curve():
    with pytest.raises(ValueError, match=r"past t = 3\b.*not finite"):
        solve(*pair(), to.Scheduled(to.Hebbian(1), lambda t: (3 - t).sqrt()), TIMES)
