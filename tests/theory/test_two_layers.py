"""The theory of a trained readout, against equations written here and against simulation."""

import itertools

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp
from theory_cases import Formula, made

import torchonline as to
from torchonline.theory import solve

TIMES = [0.5, 2.0, 6.0]
ETA, READOUT_ETA, NOISE = 0.4, 0.7, 0.05
RULE = to.GradientRule(ETA, readout_eta=READOUT_ETA)


def two_layers(activation, readout=(0.6, -0.3, 0.9), aim=(1.2, -0.7), size=12):
    """Nothing is symmetric, and both sides have noise: `NOISE` in all."""
    shape = {"activation": activation}
    student = to.Student(size, len(readout), readout=readout, noise_var=0.01, **shape, **made(1))
    return student, to.Teacher(size, len(aim), readout=aim, noise_var=0.04, **shape, **made(2))


class Erf:
    """Saad and Solla's integrals, each over the fields whose covariance is C."""

    def I2(C):
        return 2 / np.pi * np.arcsin(C[0, 1] / np.sqrt((1 + C[0, 0]) * (1 + C[1, 1])))

    def J2(C):
        return 2 / np.pi / np.sqrt((1 + C[0, 0]) * (1 + C[1, 1]) - C[0, 1] ** 2)

    def I3(C):
        return Erf.J2(C[::2, ::2]) * (C[1, 2] - C[0, 1] * C[0, 2] / (1 + C[0, 0]))

    def I4(C):
        a, b, ab = 1 + C[0, 0], 1 + C[1, 1], C[0, 1]
        det = a * b - ab**2

        def narrowed(n, m):
            mixed = ab * (C[0, n] * C[1, m] + C[0, m] * C[1, n])
            return (
                det * (C[n, m] + (n == m)) - a * C[1, n] * C[1, m] - b * C[0, n] * C[0, m] + mixed
            )

        angle = np.arcsin(narrowed(2, 3) / np.sqrt(narrowed(2, 2) * narrowed(3, 3)))
        return 4 / np.pi**2 / np.sqrt(det) * angle


class Linear:
    def I2(C):
        return C[0, 1]

    def J2(C):
        return 1.0

    def I3(C):
        return C[1, 2]

    def I4(C):
        return C[2, 3]


def goldt_curve(
    student, teacher, integrals, times, factor=lambda t: 1, decay=0.0, readout_until=np.inf
):
    """eps_g and v from the equations of Goldt et al., in R, Q and v."""
    W, B = student.weight.detach().numpy(), teacher.weight.numpy()
    (K, M), T, aim = (len(W), len(B)), B @ B.T, teacher.readout.numpy()
    pairs = list(itertools.product(range(K + M), repeat=2))

    def unpack(y):
        R, Q, v = y[: K * M].reshape(K, M), y[K * M : -K].reshape(K, K), y[-K:]
        C = np.block([[Q, R], [R.T, T]])
        return C, v, np.r_[-v, aim], lambda name, *at: getattr(integrals, name)(C[at, :][:, at])

    def velocity(t, y):
        (C, v, c, I), eta = unpack(y), ETA * factor(t)
        pull, noise = np.zeros((K, K + M)), np.zeros((K, K))
        for i, (n, a) in itertools.product(range(K), pairs):
            pull[i, n] += eta * v[i] * c[a] * I("I3", i, n, a)
        for i, k in itertools.combinations_with_replacement(range(K), 2):
            errors = sum(c[a] * c[b] * I("I4", i, k, a, b) for a, b in pairs)
            noise[i, k] = noise[k, i] = eta**2 * v[i] * v[k] * (errors + NOISE * I("J2", i, k))
        pull -= decay * C[:K]
        g = [sum(c[a] * I("I2", i, a) for a in range(K + M)) for i in range(K)]
        dQ = pull[:, :K] + pull[:, :K].T + noise
        return np.r_[
            pull[:, K:].ravel(),
            dQ.ravel(),
            READOUT_ETA * factor(t) * (t < readout_until) * np.array(g),
        ]

    start = np.r_[(W @ B.T).ravel(), (W @ W.T).ravel(), student.readout.numpy()]
    ys = solve_ivp(velocity, (0, times[-1]), start, "DOP853", times, rtol=1e-9, atol=1e-10).y.T
    errors = [
        sum(c[a] * c[b] * I("I2", a, b) for a, b in pairs) / 2 for *_, c, I in map(unpack, ys)
    ]
    return np.array(errors), ys[:, -K:]


@pytest.mark.parametrize(("activation", "integrals"), [("erf", Erf), ("linear", Linear)])
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_closed_forms_follow_the_equations_of_goldt_et_al(activation, integrals, is_wrapped):
    modules, rule, extras = two_layers(activation), RULE, ()
    if is_wrapped:
        extras = (lambda t: 2 / (1 + t), 0.1)
        rule = to.Scheduled(to.WeightDecay(RULE, extras[1]), extras[0])
    curve = solve(*modules, rule, TIMES, method="analytic")
    errors, readouts = goldt_curve(*modules, integrals, TIMES, *extras)
    np.testing.assert_allclose(curve.eps_g, errors, rtol=0, atol=1e-7)
    np.testing.assert_allclose(curve.readout.transpose("t", "unit"), readouts, rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    ("modules", "within"),
    [
        (two_layers("linear"), 1e-7),
        (two_layers("linear", (0.0, 0.0)), 1e-7),
        (two_layers("erf", (0.4,), (1.2,)), 1e-5),
        (two_layers("erf"), 2e-3),
    ],
)
def test_numeric_averages_of_g_agree_with_the_closed_forms(modules, within):
    rule = to.WeightDecay(RULE, 0.1)
    exact, curve = (solve(*modules, rule, TIMES[:2], method=m) for m in ("analytic", "numeric"))
    error = np.abs(curve.eps_g - exact.eps_g).max()
    assert error < within and error < 2 * curve.attrs["error_estimate"] + 1e-9
    np.testing.assert_allclose(curve.readout, exact.readout, rtol=0, atol=5 * within)


def assert_follows(result):
    for name in ("eps_g", "readout"):
        gap = (result.simulation[name] - result.theory[name]).isel(t=slice(1, None))
        error = gap.std("replica", ddof=1) / gap.sizes["replica"] ** 0.5
        assert (abs(gap.mean("replica", skipna=False)) <= 4 * error + 1e-12).all(), name


def sign_of_error(s):
    return to.sgn(s.target - s.output)


SIGN_ERROR = Formula(
    lambda s: 0.4 * sign_of_error(s) * s.slope, g=lambda s: 0.3 * sign_of_error(s) * s.hidden
)


@pytest.mark.parametrize(
    ("activation", "rule"), [("erf", RULE), ("linear", RULE), ("relu", SIGN_ERROR)]
)
def test_simulations_follow_the_theory(activation, rule):
    modules = two_layers(activation, size=4000)
    assert_follows(to.Trainer(*modules, rule, replicas=32, seed=0).fit(1, times=3))


@pytest.mark.parametrize("activation", ["sign", "linear"])
def test_one_unit_with_jumps_in_g(activation):
    student = to.Student(4000, activation="linear", readout=[0.5], **made(1))
    teacher = to.Teacher(4000, activation=activation, **made(2))
    assert_follows(to.Trainer(student, teacher, SIGN_ERROR, replicas=32, seed=0).fit(1, times=3))


def test_a_readout_that_an_earlier_fit_trained_stays_where_the_theory_left_it():
    trainer = to.Trainer(*two_layers("linear"), RULE, replicas=2, seed=0)
    trainer.fit(2, times=[2])
    theory = trainer.fit(4, times=[4], rule=to.GradientRule(ETA)).theory.sel(t=[2, 4])

    errors, readouts = goldt_curve(*two_layers("linear"), Linear, [2, 4], readout_until=2)
    assert (theory.readout[0] == theory.readout[1]).all()
    np.testing.assert_allclose(theory.readout, readouts, atol=1e-6)
    np.testing.assert_allclose(theory.eps_g, errors, atol=1e-6)
    assert "readout" not in solve(*two_layers("erf"), to.GradientRule(ETA), [1])


def test_a_readout_that_blows_up_is_a_divergence():
    rule = Formula(lambda s: torch.zeros_like(s.field), g=lambda s: 10 * s.readout)
    with pytest.warns(to.DivergenceWarning):
        curve = solve(*two_layers("linear"), rule, [0.1, 3])
    np.testing.assert_allclose(curve.readout[0], np.e * np.array([0.6, -0.3, 0.9]), rtol=1e-7)
    assert curve.readout[1].isnull().all() and curve.eps_g[1].isnull()
