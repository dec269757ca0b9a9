"""One run's standard deviation: against tables, a closed form, and many simulated runs."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import StopAt, assert_mean, read_scalars
from theory_cases import Formula, committee, ensemble, margin_rule, own_gradient, pair

import torchonline as to
from torchonline.theory import NoTheory, solve

N = 1000
# N Var of eps_g, R and Q at t = 1, 5 and 20, from the linear-noise equations in R and Q.
HEBBIAN = [
    [0.0175514, 0.36338, 6.92534],
    [0.0120925, 1.8169, 185.668],
    [0.00376093, 7.2676, 8282.72],
]
PERCEPTRON = [
    [0.0263599, 0.178309, 0.36338],
    [0.0167476, 0.136276, 0.43852],
    [0.00434524, 0.108194, 0.730897],
]
LINEAR = [
    [0.259494, 0.318532, 0.536386],
    [0.00506897, 0.0745314, 0.240079],
    [0.000555576, 0.0333339, 0.135546],
]
ENSEMBLE = [
    [0.0110857, 0.0792745, 0.159162],
    [0.032706, 0.108839, 0.150464],
    [0.0267721, 0.0799926, 0.0679738],
]


def noisy(**options):
    return pair(1, "linear", noise_var=0.1, n=N, **options)


def variances(modules, rule, times=(1, 5, 20), names=("eps_g", "R", "Q")):
    curve = solve(*modules, rule, times, fluctuations=True)
    assert curve.std_error_estimate < 0.005
    return N * np.stack([curve[f"{name}_std"] for name in names], 1) ** 2


@pytest.mark.parametrize(
    ("modules", "rule", "table"),
    [
        (lambda: pair(n=N), to.Hebbian(1), HEBBIAN),
        (lambda: pair(n=N), Formula(lambda s: 1.0 * s.target), HEBBIAN),
        (lambda: pair(n=N), to.PerceptronRule(1), PERCEPTRON),
        (lambda: pair(n=N), margin_rule(1, 0), PERCEPTRON),
        (noisy, to.GradientRule(0.5), LINEAR),
        (noisy, own_gradient(0.5), LINEAR),
        (lambda: ensemble(count=3, n=N), to.PerceptronRule(0.5), ENSEMBLE),
        (lambda: ensemble(count=3, n=N), margin_rule(0.5, 0), ENSEMBLE),
        (lambda: ensemble(count=3, n=N, order="random"), to.PerceptronRule(0.5), ENSEMBLE),
    ],
)
def test_the_tabulated_variances(modules, rule, table):
    np.testing.assert_allclose(variances(modules(), rule), table, rtol=0.005)


def test_the_tabulated_variances_on_a_sphere_of_a_member_and_of_a_committee():
    found = variances(pair(n=N, student={"spherical": True}), to.PerceptronRule(1), [20])
    np.testing.assert_allclose(found, [[0.00623993, 0.00884707, 0]], rtol=0.005)
    for order, expected in (("cyclic", 0.160661), ("random", 0.171721)):
        modules = ensemble(count=3, n=N, order=order)
        found = variances(modules, to.PerceptronRule(0.5), [20], ["R_BJ"])
        np.testing.assert_allclose(found, expected, rtol=0.005)
    modules = committee(0.5 * np.eye(2), 0.2 * np.eye(2), noise_var=0, n=N)
    assert variances(modules, to.GradientRule(0.5), [5])[0, 0] == pytest.approx(0.001201, rel=0.005)


@settings(max_examples=6)
@given(st.floats(0.05, 1.5), st.floats(0, 1), st.floats(0.1, 3), st.floats(0.01, 300))
def test_a_linear_unit_has_its_closed_form(eta, s, Q, t):
    s += 0.01
    kappa, last = eta * (2 - eta), eta * s / (2 - eta)
    a2, a1, a0 = 2 * kappa**2, 4 * (eta * (1 - eta)) ** 2 * s, 2 * eta**4 * s**2
    x, delta = np.exp(-kappa * t), 1 + Q - last
    expected = (a2 * last**2 + a1 * last + a0) * (1 - x * x) / (2 * kappa) + a2 * (
        delta * x
    ) ** 2 * t
    expected += (2 * a2 * last + a1) * delta * x * (1 - x) / kappa
    found = variances(pair(1, "linear", Q=Q, noise_var=s, n=N), to.GradientRule(eta), [t])
    assert 4 * found[0, 0] == pytest.approx(expected, rel=0.005)


def assert_spread(result, *names):
    for name in names:
        values = result.simulation[name].values
        squares = (values - values.mean(0)) ** 2
        assert_mean(squares, result.theory[f"{name}_std"] ** 2, floor=1e-12)


def runs(modules, rule, **options):
    return to.Trainer(
        *modules, rule, **{"replicas": 2000, "seed": 0, "fluctuations": True} | options
    )


def sign():
    return pair(n=500)


UNTESTED = {
    "decay": (sign, to.WeightDecay(to.PerceptronRule(1), 0.2), "eps_g", "Q"),
    "schedule": (noisy, to.Scheduled(to.GradientRule(1), lambda t: 0.2 + (t < 2)), "eps_g", "R"),
    "a jump and a shrinkage that read Q and the field": (
        sign,
        Formula(
            lambda s: s.target * (s.target * s.field <= 0.5 * s.Q.sqrt()) / s.Q,
            lambda s: 0.2 * s.field**2,
        ),
        "eps_g",
        "Q",
    ),
    "drift": (lambda: noisy(drift=0.2), to.GradientRule(0.5), "eps_g", "R"),
    "followers": (
        noisy,
        to.Averaged(to.Momentum(to.GradientRule(0.5), 1 - 2 / N), 0.5),
        "eps_g",
        "eps_average",
    ),
    "readout": (lambda: committee(n=500), to.GradientRule(1, readout_eta=1), "Q_matrix", "readout"),
    "node perturbation": (lambda: pair(1, "linear", n=N), to.DNP(0.1, 0.01), "eps_g", "Q"),
    "jumps on sample points": (lambda: pair(2, n=500), margin_rule(1, 0.5), "eps_g", "Q_matrix"),
}


@pytest.mark.parametrize("case", UNTESTED)
def test_simulated_runs_have_the_predicted_variance(case):
    modules, rule, *names = UNTESTED[case]
    result = runs(modules(), rule).fit(3, times=[1, 3])
    assert result.theory_note is None
    assert_spread(result, *names)


@pytest.mark.parametrize("starts", ["random", "given"])
def test_runs_that_start_apart(starts):
    starts = torch.randn(2000, 1, 500) / 500**0.5 if starts == "given" else starts
    observe = {"m": lambda o: o.R[..., 0, 0] + o.Q[..., 0, 0]}
    result = runs(sign(), to.PerceptronRule(1), starts=starts, observe=observe).fit(2, times=3)
    assert_spread(result, "eps_g", "m")


def test_later_fits_carry_them_on_until_the_teacher_changes():
    trainer = runs(sign(), to.PerceptronRule(1), callbacks=[StopAt(1)])
    trainer.fit(2, times=3)
    assert trainer.t == 1
    assert_spread(trainer.fit(1.5, times=2, rule=to.Hebbian(0.3)), "eps_g", "Q")
    with pytest.warns(UserWarning, match="only while the teachers stay the same"):
        result = trainer.fit(3, times=[3], teacher=to.Teacher(500, dtype=torch.float64))
    assert np.isnan(result.theory.eps_g_std[-1]) and np.isfinite(result.theory.eps_g[-1])


def test_on_a_plateau_they_end_before_they_go_wrong():
    modules = committee(0.5 * np.eye(2), 0.02 * np.eye(2), noise_var=0, n=300)
    with pytest.warns(UserWarning, match="end at t = .* plateau"):
        result = runs(modules, to.GradientRule(1), replicas=300).fit(
            60, times=np.arange(10, 61, 10)
        )
    kept = result.theory.eps_g_std.dropna("t")
    assert 20 <= kept.t[-1] < 60 and "plateau" in result.theory_note
    errors = result.simulation.eps_g.sel(t=kept.t).values
    assert_mean((errors - errors.mean(0)) ** 2, kept**2, floor=1e-12)


def test_they_end_where_the_rule_switches_on_the_state():
    with pytest.warns(UserWarning, match="switches on Q"):
        curve = solve(*sign(), Formula(lambda s: s.target * (s.Q < 4)), [1, 2], fluctuations=True)
    assert np.isfinite(curve.eps_g_std.values).tolist() == [True, False] and "1.52" in curve.note


def test_the_band_the_charts_the_table_and_the_file(tmp_path, without_pictures):
    result = runs(sign(), to.Hebbian(1), replicas=8, log_dir=tmp_path).fit(2, times=3)
    predicted, measured = result.theory.eps_g_std, result.simulation.eps_g.std("replica", ddof=1)
    for run, expected in (("theory", predicted), ("simulation", measured)):
        np.testing.assert_allclose(
            read_scalars(tmp_path / run)["eps_g_std"][:, 1], expected, 1e-6, 1e-12
        )
    edge = result.plot().collections[-1].get_paths()[0].vertices
    plt.close("all")
    assert np.ptp(edge[edge[:, 0] == 2, 1]) == pytest.approx(2 * predicted[-1].item())
    np.testing.assert_array_equal(result.to_dataframe().eps_g_std_theory[:3], predicted)
    assert to.load(tmp_path).theory.identical(result.theory)


def test_a_sweep_has_them_for_each_point():
    def build(n):
        return runs(pair(n=n), to.Hebbian(1), replicas=2)

    result = to.sweep(build, {"n": [100, 400]}, t_max=1, times=2)
    np.testing.assert_allclose(result.theory.eps_g_std[:, -1] ** 2 * [100, 400], 0.0175514, 0.005)
    assert result.theory.R_matrix_std.dims == ("n", "t", "unit", "teacher_unit")
    assert len(result.plot().collections) == 4  # bars and a band for each
    plt.close("all")


def test_what_is_refused():
    student, teacher = sign()
    rule = to.Hebbian(1)
    with pytest.raises(NoTheory, match="not for batches"):
        solve(student, teacher, rule, [1], batch_size=2, fluctuations=True)
    with pytest.raises(NoTheory, match="under a covariance"):
        inputs = to.GaussianInputs(np.linspace(0.5, 1.5, 500))
        solve(student, teacher, rule, [1], inputs=inputs, fluctuations=True)
    with pytest.warns(UserWarning, match="not for batches"):
        result = runs(sign(), rule, replicas=1, batch_size=50).fit(1, times=2)
    assert "eps_g" in result.theory and "eps_g_std" not in result.theory
    with pytest.raises(ValueError, match="theory=None"):
        runs(sign(), rule, theory=None)
    with pytest.raises(TypeError, match="True or False"):
        runs(sign(), rule, fluctuations="yes")
    with pytest.raises(ValueError, match="another name"):
        runs(sign(), rule, observe=dict.fromkeys(("m", "m_std"), lambda o: o.R[..., 0, 0]))


def test_those_of_too_many_units_end_at_once():
    modules = (kind(200, 20, activation="erf", readout="sum") for kind in (to.Student, to.Teacher))
    with pytest.warns(UserWarning, match="end at t = 0: following the covariance of 610 overlaps"):
        curve = to.theory.solve(*modules, to.GradientRule(0.5), [0.4], fluctuations=True)
    assert curve.eps_g.notnull().all() and curve.eps_g_std.isnull().all()
