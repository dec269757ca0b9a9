"""Solvable problems with reference values of eps_g at t = 1, 10 and 50."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.integrate import solve_ivp

import torchonline as to

TIMES = [1.0, 10.0, 50.0]
N = 60


def made(seed: int = 0) -> dict[str, Any]:
    return {"generator": torch.Generator().manual_seed(seed), "dtype": torch.float64}


def pair(units=1, activation="sign", R_J=0.0, Q=1.0, student=None, n=N, **teacher):
    truth = to.Teacher(n, units, activation=activation, orthonormal=True, **teacher, **made())
    learner = to.Student(n, units, activation=activation, **(student or {}), **made(1))
    return learner.initialize(truth, R_J=R_J, Q=Q), truth


def ensemble(activation="sign", count=10, cosine=0.7, mutual=0.49, units=1, n=N, **noise):
    student, truth = pair(units, activation, n=n)
    generator = torch.Generator().manual_seed(2)
    teachers = to.EnsembleTeachers(truth, count, cosine, mutual, generator=generator, **noise)
    return student.initialize(teachers), teachers


def committee(
    Q=((0.5, 0.1), (0.1, 0.3)), R=((0.2, 0.05), (0, 0.1)), noise_var=0.01, kind="erf", n=N
):
    """Summed units with the overlaps Q and R to an orthonormal teacher."""
    Q, R = np.array(Q), np.array(R)
    units, teacher_units = R.shape
    shape = {"activation": kind, "readout": "sum", **made()}
    teacher = to.Teacher(n, teacher_units, noise_var=noise_var, **shape)
    student = to.Student(n, units, **shape)
    values, vectors = np.linalg.eigh(Q - R @ R.T)
    rows = np.concatenate([R, vectors * np.sqrt(values.clip(0))], 1)
    teacher.weight.copy_(torch.eye(teacher_units, n))
    student.weight.data = torch.from_numpy(np.pad(rows, ((0, 0), (0, n - rows.shape[1]))))
    return student, teacher


class Case(NamedTuple):
    modules: Callable[[], tuple[Any, Any]]
    rule: to.Rule
    eps_g: list[float]


CASES = {
    "hebbian": Case(ensemble, to.Hebbian(1), [0.38114702, 0.18917187, 0.12431025]),
    "perceptron": Case(ensemble, to.PerceptronRule(0.2), [0.48169397, 0.29168074, 0.24944075]),
    "perceptron, truth": Case(pair, to.PerceptronRule(1), [0.38373379, 0.12528785, 0.074673737]),
    "adatron": Case(ensemble, to.AdaTron(1), [0.43710604, 0.23263965, 0.20860971]),
    "linear": Case(
        lambda: ensemble("linear", noise_var=0.1),
        to.GradientRule(0.3),
        [0.67067691, 0.13213650, 0.11982358],
    ),
    "dnp": Case(lambda: pair(8, "linear"), to.DNP(0.1, 0.01), [7.8455497, 6.5860999, 3.0694596]),
    "snp": Case(lambda: pair(3, "linear"), to.SNP(0.1, 0.01), [2.5833427, 0.67618809, 0.010404414]),
    "committee": Case(committee, to.GradientRule(1), [0.1837334, 0.02422322, 0.008080306]),
}


class Formula(to.Rule):
    """A rule given as functions of the signals, for which there is no analytic entry."""

    def __init__(self, f, rate=lambda s: 0.0, g=lambda s: 0.0):
        self.f, self.rate, self.g = f, rate, g

    def modulation(self, s):
        return self.f(s)

    def shrinkage(self, s):
        return self.rate(s)

    def readout_change(self, s):
        return self.g(s)


def margin_rule(eta, kappa):
    return Formula(lambda s: eta * s.target * (s.target * s.field <= kappa))


def own_gradient(eta):
    return Formula(lambda s: eta * (s.target - s.output) * s.slope)


def own_adatron(eta):
    return Formula(lambda s: -eta * s.field * (s.target * s.field <= 0))


def reinforce(s):
    """Answer +1 with the chance sigmoid(u), for a reward of ±1."""
    chance = torch.sigmoid(s.field)
    action = (s.rand(chance.shape[-1]) < chance).to(chance)
    return (2 * action - 1) * s.target * (action - chance)


def textbook_curve(averages, times, R=0.0, Q=1.0):
    """R and Q from `averages(t, R, Q)`, which gives ⟨f y⟩, ⟨f u⟩ and ⟨f²⟩ for one unit."""

    def velocity(t, state):
        fy, fu, ff = averages(t, *state)
        return fy, 2 * fu + ff

    return solve_ivp(velocity, (0, times[-1]), (R, Q), t_eval=times, rtol=1e-11, atol=1e-13).y


def sign_error(R, Q):
    return np.arccos(R / np.sqrt(Q)) / np.pi


def density(z):
    return np.exp(-z * z / 2) / np.sqrt(2 * np.pi)


def assert_close_and_honest(curve, expected, within):
    """The error is below `within`, and not far above the curve's own estimate."""
    error = np.abs(curve.eps_g.values - expected).max()
    assert curve.attrs["method"] == "numeric"
    assert error < within
    assert error < 2 * curve.attrs["error_estimate"] + 1e-9
