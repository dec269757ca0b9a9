"""One run's standard deviation: against tables, a closed form, and many simulated runs."""

import copy

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import StopAt, assert_mean, read_scalars
from structured_cases import three_clusters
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
        (noisy, own_gradient(0.5), LINEAR),
        (lambda: ensemble(count=3, n=N), margin_rule(0.5, 0), ENSEMBLE),
        (lambda: ensemble(count=3, n=N, order="random"), to.PerceptronRule(0.5), ENSEMBLE),
    ],
)
def test_the_tabulated_variances(modules, rule, table):
    np.testing.assert_allclose(variances(modules(), rule), table, rtol=0.005)


def test_independent_learners_have_their_own_tabulated_variances():
    student, teacher = pair(n=N)
    other = to.Student(N, dtype=torch.float64).initialize(teacher, R_J=0.0, Q=1.0)
    rules = {"a": to.Hebbian(1), "b": to.PerceptronRule(1)}
    found = variances(({"a": student, "b": other}, teacher), rules)
    np.testing.assert_allclose(found, np.stack([HEBBIAN, PERCEPTRON], -1), rtol=0.005)


def test_hebbian_learning_on_clusters_has_its_closed_form():
    """The overlap with a mean m is a sum of independent terms η label x·m/N."""
    clusters = three_clusters(N)
    overlaps = (clusters.means @ clusters.means.T).numpy()
    labels, priors, noise = (
        x.numpy() for x in (clusters.labels, clusters.priors, clusters.variances)
    )
    between = priors @ overlaps**2 - (priors @ (labels * overlaps)) ** 2
    expected = 0.7**2 * 3 * (between + priors @ noise * overlaps.diagonal())
    found = variances((to.Student(N), clusters), to.Hebbian(0.7), [3], ["R_matrix"])
    np.testing.assert_allclose(found.ravel(), expected, rtol=1e-3)


def test_the_tabulated_variances_on_a_sphere_of_a_member_and_of_a_committee():
    found = variances(pair(n=N, student={"spherical": True}), to.PerceptronRule(1), [20])
    np.testing.assert_allclose(found, [[0.00623993, 0.00884707, 0]], rtol=0.005)
    for order, expected in (("cyclic", 0.160661), ("random", 0.171721)):
        modules = ensemble(count=3, n=N, order=order)
        found = variances(modules, to.PerceptronRule(0.5), [20], ["R_BJ"])
        np.testing.assert_allclose(found, expected, rtol=0.005)
    modules = committee(0.5 * np.eye(2), 0.2 * np.eye(2), noise_var=0, n=N)
    assert variances(modules, to.GradientRule(0.5), [5])[0, 0] == pytest.approx(0.001201, rel=0.005)


@settings(max_examples=4)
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


@pytest.fixture
def fewer_points(monkeypatch):
    """Simulations resolve a standard deviation to some percent, so 2% is enough for the theory."""
    monkeypatch.setattr("torchonline.theory.analysis.fluctuations._AIM", 0.02)


def assert_spread(result, *names):
    for name in names:
        values = result.simulation[name].fillna(0).values  # a narrower learner has no such entry
        squares = (values - values.mean(0)) ** 2
        assert_mean(squares, result.theory[f"{name}_std"].fillna(0) ** 2, floor=1e-12)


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
    "clusters": (
        lambda: (to.Student(500, spherical=True), three_clusters(500)),
        to.PerceptronRule(1),
        "eps_g",
        "R_matrix",
    ),
}


@pytest.mark.parametrize("case", UNTESTED)
def test_simulated_runs_have_the_predicted_variance(case, fewer_points):
    modules, rule, *names = UNTESTED[case]
    result = runs(modules(), rule).fit(2.5, times=[1, 2.5])
    assert result.theory_note is None
    assert_spread(result, *names)


def students(names, **options):
    return {name: to.Student(500, **options) for name in names}


LINEAR_UNITS, PUPIL = {"activation": "linear"}, {"learns_from": {"b": "a"}}
GROUPS = {
    "independent learners that vote": (
        lambda: (students("abc"), to.Teacher(500)),
        {"a": to.Hebbian(1), "b": to.PerceptronRule(1), "c": to.PerceptronRule(0.5)},
        {"vote": ["a", "b", "c"], "starts": "random"},
    ),
    "a tutor with two layers and its pupil": (
        lambda: (
            students("a", units=2, readout="sum", **LINEAR_UNITS) | students("b", **LINEAR_UNITS),
            to.Teacher(500, noise_var=0.2, **LINEAR_UNITS),
        ),
        {
            "a": to.GradientRule(0.3, readout_eta=0.2),
            "b": to.WeightDecay(to.GradientRule(0.5), 0.1),
        },
        PUPIL,
    ),
    "tutors in turn": (
        lambda: (students("abc"), to.Teacher(500)),
        to.PerceptronRule(1),
        {"learns_from": {"c": ["a", "b"]}},
    ),
    "a tutor and its pupil on clusters": (
        lambda: (students("ab"), three_clusters(500)),
        to.PerceptronRule(1),
        PUPIL,
    ),
    "twins": (
        lambda: ({"a": (a := to.Student(500)), "b": copy.deepcopy(a)}, to.Teacher(500)),
        to.PerceptronRule(1),
        {},
    ),
}


@pytest.mark.parametrize("case", GROUPS)
def test_simulated_groups_have_the_predicted_variance(case, fewer_points):
    modules, rule, options = GROUPS[case]
    result = runs(modules(), rule, **options).fit(1, times=[1])
    assert result.theory_note is None
    assert_spread(result, *(name for name in result.simulation if name in result.theory))


def test_the_cosine_of_learners_that_grow_alike_keeps_its_digits(fewer_points):
    """Their squared distance d follows its own equation, with Var ln d = 2t/N at η = 1."""
    modules = students("ab", **LINEAR_UNITS), to.Teacher(500, noise_var=0.2, **LINEAR_UNITS)
    curve = solve(*modules, to.GradientRule(1), [10, 12], fluctuations=True)
    shares = (curve.cosine_between_std / (1 - curve.cosine_between))[:, 0, 1]
    np.testing.assert_allclose(shares, np.sqrt(2 * shares.t / 500), rtol=0.04)


def test_one_run_from_random_starts_has_independent_rotations():
    """Two random directions have a cosine with the variance 1/N."""
    trainer = runs((students("ab"), to.Teacher(500)), to.Hebbian(0), starts="random", replicas=1)
    theory = trainer.fit(0.01, times=2).theory
    np.testing.assert_allclose(theory.cosine_between_std[:, 0, 1], 500**-0.5, rtol=1e-3)


@pytest.mark.parametrize(
    ("variance", "cause"), [(0.01, "means have the length"), (0, "differ too much")]
)
def test_they_end_where_the_clusters_means_outweigh_the_noise(variance, cause):
    clusters = to.Clusters(np.eye(3, 500), [1, -1, 1], variances=variance)
    student = to.Student(500, **LINEAR_UNITS).initialize(clusters)
    with pytest.warns(UserWarning, match=cause):
        curve = solve(student, clusters, to.GradientRule(0.5), [1], fluctuations=True)
    assert curve.eps_g.notnull().all() and curve.eps_g_std.isnull().all()


@pytest.mark.parametrize("starts", ["random", "given"])
def test_runs_that_start_apart(starts):
    starts = torch.randn(2000, 1, 500) / 500**0.5 if starts == "given" else starts
    observe = {"m": lambda o: o.R[..., 0, 0] + o.Q[..., 0, 0]}
    result = runs(sign(), to.PerceptronRule(1), starts=starts, observe=observe).fit(2, times=3)
    assert_spread(result, "eps_g", "m")


def test_later_fits_carry_them_on_until_the_teacher_changes(fewer_points):
    trainer = runs(sign(), to.PerceptronRule(1), callbacks=[StopAt(1)])
    trainer.fit(2, times=3)
    assert trainer.t == 1
    assert_spread(trainer.fit(1.5, times=2, rule=to.Hebbian(0.3)), "eps_g", "Q")
    with pytest.warns(UserWarning, match="only while the teachers stay the same"):
        result = trainer.fit(3, times=[3], teacher=to.Teacher(500, dtype=torch.float64))
    assert np.isnan(result.theory.eps_g_std[-1]) and np.isfinite(result.theory.eps_g[-1])


def test_on_a_plateau_they_end_before_they_go_wrong(fewer_points):
    modules = committee(0.5 * np.eye(2), 0.02 * np.eye(2), noise_var=0, n=300)
    with pytest.warns(UserWarning, match="end at t = .* plateau"):
        result = runs(modules, to.GradientRule(1), replicas=300).fit(
            60, times=np.arange(10, 61, 10)
        )
    kept = result.theory.eps_g_std.dropna("t")
    assert 20 <= kept.t[-1] < 60 and "plateau" in result.theory_note
    errors = result.simulation.eps_g.sel(t=kept.t).values
    assert_mean((errors - errors.mean(0)) ** 2, kept**2, floor=1e-12)


def test_they_end_where_the_rule_switches_on_the_state(fewer_points):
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


def test_a_sweep_has_them_for_a_group_on_clusters(tmp_path, without_pictures):
    def build(eta):
        return runs((students("ab"), three_clusters(500)), to.Hebbian(eta), replicas=2)

    result = to.sweep(build, {"eta": [1, 2]}, t_max=0.2, times=2, log_dir=tmp_path)
    spreads = result.theory.R_matrix_std.isel(t=-1)
    assert spreads.dims == ("eta", "learner", "unit", "teacher_unit") and (spreads > 0).all()
    np.testing.assert_allclose(spreads[1], 2 * spreads[0], rtol=1e-3)
    assert result.theory.cosine_between_std.dims[-2:] == ("learner", "other_learner")
    assert len(result.plot().collections) == 8  # bars and a band for each point and learner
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
    modules = (kind(200, 26, activation="erf", readout="sum") for kind in (to.Student, to.Teacher))
    with pytest.warns(
        UserWarning, match="end at t = 0: following the covariance of 1,027 overlaps"
    ):
        curve = to.theory.solve(*modules, to.GradientRule(0.5), [0.01], fluctuations=True)
    assert curve.eps_g.notnull().all() and curve.eps_g_std.isnull().all()
    with pytest.raises(NoTheory, match="there are 1,890 overlaps"):
        solve(
            to.Student(200, 60, readout="sum"),
            to.Teacher(200),
            to.Hebbian(1),
            [1],
            fluctuations=True,
        )
