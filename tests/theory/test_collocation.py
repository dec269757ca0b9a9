"""The long steps that one learner's closed forms take, and the error that is stated for them."""

import numpy as np
import pytest
from scipy.integrate import solve_ivp
from theory_cases import committee, ensemble, pair

import torchonline as to
from torchonline.theory import solve
from torchonline.theory.collocation import CollocationStepper
from torchonline.theory.stepping import Stepper


def assert_within_its_error(curve, expected):
    np.testing.assert_array_less(abs(curve.eps_g - expected), curve.eps_g_error)


@pytest.mark.parametrize(
    ("eta", "flips", "R_J", "end"),
    [(0.04, 0.0, 0.0, 50), (1, 0.1, 0.0, 2), (1, 0.0, -0.999, 1e4), (3, 0.2, 0.999999, 30)],
)
def test_a_perceptron_follows_its_angle_and_length(eta, flips, R_J, end):
    def rates(t, y):
        angle, length = y
        gain, fidelity = eta / np.sqrt(2 * np.pi), 1 - 2 * flips
        noise = eta**2 * (flips + fidelity * angle / np.pi) / (2 * length)
        turning = noise / np.tan(angle) - gain * fidelity * np.sin(angle)
        return turning / length, gain * (fidelity * np.cos(angle) - 1) + noise

    times = np.append(0, np.geomspace(1e-4 * end, end, 300))
    exact = solve_ivp(rates, (0, end), [np.arccos(R_J), 1], "DOP853", times, rtol=1e-13, atol=1e-16)
    curve = solve(*pair(R_J=R_J, flip_prob=flips), to.PerceptronRule(eta), times)
    assert_within_its_error(curve, exact.y[0] / np.pi)


@pytest.mark.parametrize(
    ("eta", "Q", "end"), [(1, 0, 55), (0.01, 1, 1e4), (2.1, 1, 60), (1.2, 1e4, 1e6)]
)
def test_a_linear_unit_decays_or_grows_exponentially(eta, Q, end):
    times = np.linspace(0, end, 200)
    curve = solve(*pair(1, "linear", Q=Q), to.GradientRule(eta), times)
    assert_within_its_error(curve, (1 + Q) / 2 * np.exp(eta * (eta - 2) * times))


@pytest.mark.parametrize(
    ("modules", "rule"),
    [
        (ensemble, to.PerceptronRule(0.2)),
        (lambda: pair(2, noise_var=0.1, student={"spherical": True}), to.PerceptronRule(0.5)),
        (lambda: ensemble(count=3), to.Averaged(to.AdaTron(0.3), 0.5)),
        (lambda: pair(2, "linear", drift=0.01), to.WeightDecay(to.DNP(0.1, 0.01), 0.1)),
        (lambda: pair(1, "linear"), to.Momentum(to.GradientRule(0.1), 0.5)),
        (lambda: committee(kind="linear"), to.GradientRule(0.2, readout_eta=0.2)),
        (committee, to.GradientRule(0.5, readout_eta=0.5)),
    ],
)
def test_it_gives_the_curve_of_explicit_steps_without_them(modules, rule, monkeypatch):
    times = np.linspace(0, 5, 11)
    with monkeypatch.context() as patch:
        patch.delattr(Stepper, "step")
        long = solve(*modules(), rule, times)
    monkeypatch.setattr(CollocationStepper, "suits", lambda equations: False)
    short = solve(*modules(), rule, times)
    for name in short.keys() & {"eps_g", "R", "Q", "readout"}:
        np.testing.assert_allclose(long[name], short[name], rtol=0, atol=1e-8)
