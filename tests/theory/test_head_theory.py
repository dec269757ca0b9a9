"""The theory of heads and losses, against closed forms, equations derived by hand, and runs."""

import copy
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from problems import assert_mean
from scipy.integrate import quad, solve_ivp
from scipy.special import ndtr
from torch import nn

import torchonline as to
from torchonline import theory

N, THRESHOLD, ETA, BIAS_ETA = 400, 0.7, 1.0, 0.5


def one_hot(field):
    return (field == field.amax(-1, keepdim=True)).to(field.dtype)


def cross_entropy(logits, target):
    return -(target * logits.log_softmax(-1)).sum(-1)


@dataclass(frozen=True)
class LearnsThreshold(to.Rule):
    def modulation(self, s):
        return ETA * (s.target - s.output) / 2

    def readout_change(self, s):
        return BIAS_ETA * (s.target - s.output) / 2


def with_thresholds(bias=0.0, R_J=0.0, spherical=False, **noise):
    options = {"dtype": torch.float64}
    teacher = to.Teacher(N, head=to.Bias(THRESHOLD, "sign"), orthonormal=True, **options, **noise)
    student = to.Student(N, head=to.Bias(bias, "sign"), spherical=spherical, **options)
    return student.initialize(teacher, R_J=R_J, Q=1.0), teacher


def density(z):
    return np.exp(-z * z / 2) / (2 * np.pi) ** 0.5


def threshold_error(R, Q, bias, noise_var=0.0):
    """The chance that sgn(u + bias) is not sgn(y + noise + threshold), by Plackett's integral."""
    width = (1 + noise_var) ** 0.5
    a, b = THRESHOLD / width, bias / Q**0.5

    def integrand(angle):
        return np.exp(-(a * a - 2 * a * b * np.cos(angle) + b * b) / (2 * np.sin(angle) ** 2))

    both = quad(integrand, 0, np.arccos(R / Q**0.5 / width), epsabs=1e-13, epsrel=1e-13)[0]
    return abs(ndtr(a) - ndtr(b)) + both / np.pi


def threshold_rates(t, y, noise_var=0.0, flip_prob=0.0):
    """d/dt of R, Q and the bias. They follow from ⟨y sgn(y + θ)⟩ = 2 φ(θ)."""
    R, Q, bias = y
    width, length, fidelity = (1 + noise_var) ** 0.5, Q**0.5, 1 - 2 * flip_prob
    pull, push = fidelity * density(THRESHOLD / width) / width, density(bias / length) / length
    mistakes = flip_prob + fidelity * threshold_error(R, Q, bias, noise_var)
    return [
        ETA * (pull - R * push),
        2 * ETA * (R * pull - Q * push) + ETA**2 * mistakes,
        BIAS_ETA * (fidelity * (ndtr(THRESHOLD / width) - 0.5) - (ndtr(bias / length) - 0.5)),
    ]


def test_a_learnt_threshold_follows_the_equations_derived_by_hand():
    times = [0.5, 3.0]
    curve = theory.solve(*with_thresholds(), LearnsThreshold(), times)
    exact = solve_ivp(threshold_rates, (0, 3), [0, 1, 0], t_eval=times, rtol=1e-10, atol=1e-12).y
    np.testing.assert_allclose([curve.R, curve.Q, curve.readout[:, 0]], exact, rtol=0, atol=1e-5)
    errors = [threshold_error(*y) for y in exact.T]
    assert np.abs(curve.eps_g - errors).max() < curve.error_estimate < 1e-5
    assert curve.readout.dims == ("t", "parameter")


def test_the_rates_of_a_threshold_take_noise_and_flips():
    noise, y = {"noise_var": 0.3, "flip_prob": 0.1}, np.array([0.6, 1.0, -0.4])
    rates = theory.rates(*with_thresholds(-0.4, 0.6, **noise), LearnsThreshold())
    exact = np.array(threshold_rates(0, y, **noise))
    np.testing.assert_allclose([rates.R, rates.Q, rates.readout[0]], exact, rtol=0, atol=1e-6)
    slope = (threshold_error(*y + 1e-5 * exact) - threshold_error(*y - 1e-5 * exact)) / 2e-5
    assert abs(rates.eps_g - slope) < rates.error_estimate < 1e-4


def test_a_head_that_restates_an_erf_committee_has_its_theory():
    torch.manual_seed(0)
    teacher = to.Teacher(N, 1, activation="erf", readout=[1.5])
    built_in = to.Student(N, 2, activation="erf", readout=[0.5, -0.25])
    head = nn.Sequential(to.Bias(0.0, "erf").requires_grad_(False), nn.Linear(2, 1, bias=False))
    head[1].weight.data = built_in.readout[None].clone()
    restated = to.Student(N, 2, head=head)
    restated.weight = built_in.weight
    rule = to.GradientRule(0.5, readout_eta=0.5)
    exact, found = (theory.solve(x, teacher, rule, [1, 5]) for x in (built_in, restated))
    assert (exact.method, found.method) == ("analytic", "numeric")
    assert np.abs(found.eps_g - exact.eps_g).max() < found.error_estimate < 0.01
    for name in ("R_matrix", "Q_matrix", "readout"):
        np.testing.assert_allclose(found[name], exact[name], rtol=0, atol=1e-5)


def test_two_layers_with_cross_entropy_meet_the_simulation():
    torch.manual_seed(0)
    teacher = to.Teacher(10_000, 3, head=one_hot, orthonormal=True)
    head = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3))
    student = to.Student(10_000, 3, head=head)
    rule = to.GradientRule(1.0, readout_eta=0.5, loss=cross_entropy)
    result = to.Trainer(student, teacher, rule, replicas=32, seed=1).fit(3, times=[1, 3])
    for name in ("Q", "R", "readout"):
        assert_mean(result.simulation[name], result.theory[name], floor=1e-3)


def test_a_loss_takes_no_closed_form_of_the_squared_one():
    teacher = to.Teacher(N, activation="linear", noise_var=0.1)
    student = to.Student(N, activation="linear")
    doubled = to.GradientRule(0.3, loss=lambda output, target: (output - target).square().sum(-1))
    found, exact = (theory.solve(student, teacher, x, [2]) for x in (doubled, to.GradientRule(0.6)))
    assert found.method == "numeric" and abs(found.eps_g - exact.eps_g) < 1e-7


def test_the_rate_of_a_sampled_class_error_is_that_of_the_angle():
    """With two classes, only the differences of the two rows matter."""

    def angle(o):
        sides = torch.tensor([1.0, -1.0]).to(o.R)
        lengths = ((sides @ o.Q @ sides) * (sides @ o.T @ sides)).sqrt()
        return ((sides @ o.R @ sides) / lengths).arccos() / torch.pi

    teacher = to.Teacher(N, 2, head=one_hot, orthonormal=True)
    student = to.Student(N, 2, activation="linear").initialize(teacher, R_J=0.5)
    rates = theory.rates(
        student,
        teacher,
        to.GradientRule(1.0, loss=cross_entropy),
        observe={"angle": angle},
        errors={"mistakes": lambda output, target: output.argmax(-1) != target.argmax(-1)},
    )
    assert abs(rates.mistakes - rates.angle) < rates.mistakes_error < 0.1 * abs(rates.angle)


def test_softmax_keeps_the_digits_of_an_error_that_vanishes():
    """The rows keep their mean, so they end far from the teacher's. The decay is exponential."""
    torch.manual_seed(0)
    teacher, student = (kind(N, 2, head=nn.Softmax(-1)) for kind in (to.Teacher, to.Student))
    rule = to.GradientRule(2.0, loss=lambda chances, target: -(target * chances.log()).sum(-1))
    errors = theory.solve(student, teacher, rule, [25, 30, 35]).eps_g.values
    assert errors[0] < 1e-6 and errors[0] * errors[2] / errors[1] ** 2 == pytest.approx(1, abs=0.03)


def test_starts_that_runs_would_not_leave_as_the_ode_does_are_refused():
    student, teacher = with_thresholds(THRESHOLD, R_J=1.0)
    with pytest.raises(theory.NoTheory, match="within rounding of making no mistake"):
        theory.solve(student, teacher, LearnsThreshold(), [1])
    group = {"tutor": with_thresholds()[0], "pupil": copy.deepcopy(student)}
    group["tutor"].weight.data.zero_()
    options = {"learns_from": {"pupil": "tutor"}, "batch_size": N}
    with pytest.raises(theory.NoTheory, match="starts at zero"):
        theory.solve(group, teacher, LearnsThreshold(), [1], **options)
