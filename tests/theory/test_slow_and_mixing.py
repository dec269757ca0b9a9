"""Slow variables, `s.Q_matrix` and the mixing in the theory, against equations written here."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp

import torchonline as to
from torchonline.theory import solve

TIMES = [0.5, 2.0, 6.0]
LINEAR = {"activation": "linear", "dtype": torch.float64}


def written(**methods):
    """A rule with these methods, which are functions of the signals or of the number of units."""
    return type("Written", (to.Rule,), {k: staticmethod(v) for k, v in methods.items()})()


def error(s):
    return s.target - s.output


def linear_pair(size=400, units=1, noise_var=0.25):
    """One unit starts at R = 0 and Q = 1. Several start at random."""
    teacher = to.Teacher(size, units, orthonormal=True, noise_var=noise_var, **LINEAR)
    student = to.Student(size, units, **LINEAR)
    return student.initialize(teacher, R_J=0.0, Q=1.0) if units == 1 else student, teacher


def integrated(rates, start, times=TIMES):
    return solve_ivp(rates, (0, times[-1]), start, "DOP853", times, rtol=1e-11, atol=1e-13).y


@dataclass(frozen=True)
class AdaGrad(to.Rule):
    eta: float = 1.0

    def initial_state(self, units):
        return torch.ones(1)

    def modulation(self, s):
        return self.eta * error(s) / s.state.sqrt()

    def state_change(self, s):
        return error(s) ** 2


def test_adagrad_meets_its_equations():
    def rates(t, y):
        D, b = y
        return -2 * D / b**0.5 + (D + 0.25) / b, D + 0.25

    D, b = integrated(rates, [2, 1], [1, 10])
    curve = solve(*linear_pair(), AdaGrad(), [1, 10])
    assert curve.eps_g[-1] == pytest.approx(0.032709, abs=1e-6)
    np.testing.assert_allclose([curve.eps_g, curve.rule_state.squeeze()], [D / 2, b], 1e-7)
    assert "readout" not in curve


def overlaps(student, teacher):
    W, B = student.weight.detach().numpy(), teacher.weight.numpy()
    return np.r_[(W @ B.T).ravel(), (W @ W.T).ravel()]


SHEAR = torch.tensor([[0.0, 0.3], [-0.1, 0.0]], dtype=torch.float64)
DECORRELATING = written(
    modulation=lambda s: 0.5 * error(s),
    mixing=lambda s: (
        0.4 * (torch.eye(2) - s.Q_matrix)
        + SHEAR
        - 0.2 * s.field[..., None] * s.target[..., None, :]
    ),
    shrinkage=lambda s: 0.1,
)


def decorrelating(t, y, factor=1.0):
    """The rates of R and Q under that rule, for orthonormal teachers with the noise 0.25."""
    (R, Q), one, eta = y.reshape(2, 2, 2), np.eye(2), 0.5 * factor
    A = 0.4 * (one - Q) + SHEAR.numpy() - 0.2 * R - 0.1 * one
    half = eta * (R.T - Q) + A @ Q
    noise = eta**2 * (1.25 * one - R - R.T + Q)
    return np.r_[(eta * (one - R) + A @ R).ravel(), (half + half.T + noise).ravel()]


def flat(curve):
    return np.hstack([x.values.reshape(-1, 4) for x in (curve.R_matrix, curve.Q_matrix)])


def test_a_mixing_that_reads_the_overlaps_meets_its_equations():
    pair = linear_pair(12, 2)
    expected = integrated(decorrelating, overlaps(*pair)).T
    np.testing.assert_allclose(flat(solve(*pair, DECORRELATING, TIMES)), expected, atol=1e-7)
