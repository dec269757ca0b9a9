"""The closed forms for a teacher that answers ±1 with several jumps, such as a reversed wedge."""

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp
from scipy.special import erf
from theory_cases import made

import torchonline as to
from torchonline.theory import solve

N, JUMPS = 200, (-0.3, 0.4, 1.1)


def lopsided(y):
    return to.sgn((y - JUMPS[0]) * (y - JUMPS[1]) * (y - JUMPS[2]))


def pupil_by_hand(rows, jumps, noise_var, eta, times):
    """The Gram matrices of a teacher, perceptrons that learn from it, and one that learns from all.

    The teacher's label changes its sign at the `jumps` of its noisy field, and is −1 below them.
    """
    deviation, count = np.sqrt(rows[0] @ rows[0] + noise_var), len(rows)
    edges, (x, w) = np.r_[-9, np.divide(jumps, deviation), 9], np.polynomial.legendre.leggauss(60)
    halves = np.diff(edges)[:, None] / 2
    z = edges[:-1, None] + halves * (x + 1)
    labels = -((-1.0) ** np.arange(len(z)))[:, None]
    z, weights = z.ravel(), (labels * halves * w * np.exp(-z * z / 2)).ravel() / np.sqrt(2 * np.pi)

    def change(t, flat):
        G = flat.reshape(count, count)
        lengths = np.r_[deviation, np.sqrt(G.diagonal()[1:])]
        cosines = (G / np.outer(lengths, lengths)).clip(-1, 1)
        agree = 2 / np.pi * np.arcsin(cosines)  # the mean product of two rows' answers
        slopes = cosines[0, 1:] / np.sqrt(2 - 2 * cosines[0, 1:] ** 2)
        agree[0, 1:] = agree[1:, 0] = erf(np.outer(slopes, z)) @ weights
        np.fill_diagonal(agree, 1)
        pulls = np.r_[weights @ z, np.full(count - 1, np.sqrt(2 / np.pi))] / lengths
        total = np.zeros_like(G)
        for tutor in range(1, count - 1):
            f = eta / 2 * (np.eye(count)[[0] * (count - 1) + [tutor]] - np.eye(count))
            total += (drift := f * pulls @ G) + drift.T + f @ agree @ f.T
        return total.ravel() / (count - 2)

    span, start = (0, times[-1]), (rows @ rows.T).ravel()
    path = solve_ivp(change, span, start, "DOP853", times, rtol=1e-10, atol=1e-12)
    return path.y.T.reshape(-1, count, count)


def test_a_pupil_of_moving_teachers_follows_the_equations_written_by_hand():
    teacher = to.Teacher(N, activation=lopsided, noise_var=0.2, **made(0))
    students = {name: to.Student(N, **made(i)) for i, name in enumerate("ABJ", 1)}
    rule, times = to.PerceptronRule(0.3), [1.0, 6.0]
    curve = solve(students, teacher, rule, times, learns_from={"J": ["A", "B"]})
    rows = torch.cat([x.weight.detach() for x in (teacher, *students.values())]).numpy()
    G = pupil_by_hand(rows, JUMPS, 0.2, 0.3, times)
    lengths = np.sqrt(G.diagonal(0, 1, 2))[:, 1:]
    assert curve.attrs["method"] == "analytic"
    np.testing.assert_allclose(curve.R, G[:, 0, 1:], atol=1e-8)
    np.testing.assert_allclose(curve.l, lengths, atol=1e-8)
    cosines = G[:, 1:, 1:] / lengths[:, None] / lengths[..., None]
    np.testing.assert_allclose(curve.cosine_between, cosines, atol=1e-8)


@pytest.mark.usefixtures("without_error_estimate")
@pytest.mark.parametrize("rule", [to.Hebbian(0.5), to.PerceptronRule(0.5)])
def test_they_agree_with_the_integral_of_the_rule_for_an_ensemble_with_flips(rule):
    truth = to.Teacher(N, activation=lopsided, flip_prob=0.1, **made(0))
    torch.manual_seed(0)
    modules = to.Student(N, **made(1)), to.EnsembleTeachers(truth, 2, 0.7, 0.5)
    closed, numeric = (solve(*modules, rule, [2], method=x) for x in ("analytic", "numeric"))
    for name in ("eps_g", "R", "Q"):
        np.testing.assert_allclose(closed[name], numeric[name], atol=1e-6)


@pytest.mark.parametrize(
    "activation",
    [
        pytest.param(lambda y: to.sgn(y * (50 - y * y)), id="all but learnable"),
        pytest.param(lambda y: 2 * lopsided(y), id="not signs"),
    ],
)
def test_other_teachers_have_no_closed_form(activation):
    modules = to.Student(N, **made(1)), to.Teacher(N, activation=activation, **made(0))
    with pytest.raises(ValueError, match="analytic averages of Hebbian hold only"):
        solve(*modules, to.Hebbian(1), [1], method="analytic")
