"""`errors=` in fits, theories, logs, files and sweeps, and the error of each point of a theory."""

import copy
import functools

import numpy as np
import pytest
import torch
from problems import StopAt, assert_mean, linear, read_scalars, single
from torch.nn import functional

import torchonline as to
from torchonline import theory

RULE = to.GradientRule(0.5)


def half_square(output, target):
    return 0.5 * (output - target).square().sum(-1)


def wrong(output, target):
    return (output != target).double().mean(-1)


def assert_equals_built_in(dataset, name, endings):
    """The error function `name` restates the built-in one."""
    for ending in endings:
        built_in = dataset["eps" + (ending or "_g")]
        own, error = dataset[name + ending], dataset[f"{name}{ending}_error"]
        assert own.dims == error.dims == built_in.dims
        assert (abs(own - built_in) <= error + 1e-7).all() and (error <= 0.0101 * own).all()


def test_the_absolute_error_of_a_linear_unit_in_simulation_and_theory():
    errors = {"absolute": lambda o, t: functional.l1_loss(o, t, reduction="none")[..., 0]}
    options = {"errors": errors, "replicas": 16, "seed": 1, "test_size": 200, "backend": "torch"}
    result = to.Trainer(*linear(200, 1, noise_var=0.1), RULE, **options).fit(1, times=3)
    for dataset in (result.simulation, result.theory):
        exact = np.sqrt(4 * dataset.eps_g / np.pi)
        assert (abs(dataset.absolute - exact) <= dataset.absolute_error).all()
        assert dataset.absolute_error.max() < 1e-5
    assert_mean(result.simulation.absolute_test - result.simulation.absolute, 0)


def test_every_analysis_has_the_absolute_error_of_a_linear_unit():
    """It is √(4 eps_g/π), so it changes by half the share that eps_g does."""
    modules = linear(10_000, 1, noise_var=0.1)
    options = {"errors": {"absolute": lambda o, t: (o - t).abs()[..., 0]}}
    point = theory.fixed_point(*modules, RULE, **options)
    assert abs(point.absolute - np.sqrt(4 / 60 / np.pi)) < point.absolute_error < 1e-5
    rates = theory.rates(*modules, RULE, **options)
    assert rates.absolute == pytest.approx(rates.eps_g.item() / np.pi**0.5, rel=1e-4)
    curve = theory.solve(*modules, RULE, [0.2], fluctuations=True, **options).isel(t=0)
    shares = curve.absolute_std / curve.absolute, curve.eps_g_std / curve.eps_g
    assert shares[0] == pytest.approx(shares[1].item() / 2, rel=1e-3)
    own, built_in = (
        theory.optimal_schedule(*modules, RULE, 2, max_factor=4, knots=1, objective=x, **options)
        for x in ("absolute", "eps_g")
    )
    assert own.factor(torch.ones(1)) == pytest.approx(built_in.factor(torch.ones(1)), rel=1e-6)


def test_groups_tied_votes_averages_and_watched_teachers():
    teacher = to.Teacher(60)
    students = {name: to.Student(60).initialize(teacher, 0.5) for name in "ab"}
    options = {"vote": ["a", "b"], "watch": {"other": to.Teacher(60)}, "backend": "torch"}
    rule = to.Averaged(to.Hebbian(1.0), 2.0)
    result = to.Trainer(students, teacher, rule, errors={"own": wrong}, **options).fit(0.2, times=1)
    for dataset in (result.simulation, result.theory):
        assert_equals_built_in(dataset, "own", ["", "_vote", "_mean", "_average", "_watch"])


def test_a_head_that_restates_sign_units_has_their_errors_in_a_group():
    def group(**shape):
        torch.manual_seed(0)
        students = {name: to.Student(40, **shape) for name in "abc"} | {"plain": to.Student(40)}
        options = {"vote": list("abc"), "watch": {"other": to.Teacher(40, **shape)}}
        rule = to.Averaged(to.Hebbian(1.0), 2.0)
        trainer = to.Trainer(
            students, to.Teacher(40), rule, theory=None, backend="torch", seed=1, **options
        )
        return trainer.fit(0.5, times=1).simulation

    found, exact = group(head=to.sgn), group()
    for name in ("eps_g", "eps_vote", "eps_mean", "eps_average", "eps_watch"):
        assert (abs(found[name] - exact[name]) <= found[name + "_error"] + 1e-7).all()
    assert not found.eps_g_error.sel(learner="plain").any()


def test_covariances_clusters_and_drift():
    student, teacher = single(80, activation="erf")
    drifting = to.Teacher(80, activation="erf", drift=0.3)
    clusters = to.Clusters(torch.randn(2, 80) / 12, [1.0, -0.5], variances=[0.5, 1.0])
    uneven = {"inputs": to.GaussianInputs(np.repeat([0.5, 1.5], 40))}
    for task, options in [(teacher, uneven), (clusters, {}), (drifting, {})]:
        options |= {"errors": {"own": half_square}, "backend": "torch", "theory": "numeric"}
        result = to.Trainer(copy.deepcopy(student), task, RULE, **options).fit(0.3, times=1)
        for dataset in (result.simulation, result.theory):
            assert_equals_built_in(dataset, "own", [""])


def test_a_learner_that_diverges_takes_only_its_own_errors_along():
    student, teacher = linear(50, 1)
    students = {"wild": copy.deepcopy(student), "tame": student}
    rules = {"wild": to.GradientRule(9.0), "tame": RULE}
    with pytest.warns(to.DivergenceWarning):
        curve = theory.solve(students, teacher, rules, [0.01, 2], errors={"own": half_square})
    assert_equals_built_in(curve.sel(learner="tame"), "own", [""])
    for name in ("own", "own_error", "eps_g_error"):
        assert curve[name].sel(learner="wild").notnull().values.tolist() == [True, False]
    exact = np.exp(-0.75 * curve.t) * curve.eps_g.sel(learner="tame")[0] / np.exp(-0.0075)
    assert (abs(curve.eps_g - exact) < curve.eps_g_error).sel(learner="tame").all()


@pytest.mark.filterwarnings("ignore:The student's length")
def test_a_student_too_short_for_float64_keeps_the_errors_that_need_no_direction():
    errors = {"own": half_square, "opposite": lambda o, t: (o * t < 0)[:, 0]}
    rule = to.WeightDecay(to.GradientRule(0), 5.0)
    found = to.Trainer(*linear(20, 1), rule, errors=errors, theory=None).fit(100, times=[20, 100])
    assert_equals_built_in(found.simulation, "own", [""])
    for name in ("opposite", "opposite_error"):
        assert found.simulation[name].notnull().values.tolist() == [[True, False]]


def test_binary_inputs_leave_a_sparse_teacher_only_the_error_that_needs_no_gaussian():
    student, teacher = linear(100, 1)
    teacher.weight.copy_(torch.eye(100)[:1])
    options = {"inputs": "binary", "errors": {"own": wrong}, "backend": "torch"}
    with pytest.warns(UserWarning, match="NaN for own, own_error where too few weights"):
        result = to.Trainer(student, teacher, RULE, **options).fit(0.1, times=1)
    assert result.simulation.own.isnull().all() and result.simulation.eps_g.notnull().all()
    assert "too few weights" in result.theory_note


def trainer(names=("a", "b"), level=0.5, **options):
    torch.manual_seed(0)
    student, teacher = linear(20, 1)
    students = {name: copy.deepcopy(student) for name in names} or student
    errors = {"far": lambda o, t: (o - t).abs()[..., 0] > level}
    return to.Trainer(
        students, teacher, RULE, errors=errors, replicas=2, backend="torch", **options
    )


def test_logs_files_and_resuming(tmp_path):
    logged = functools.partial(trainer, seed=1, log_dir=tmp_path, resume=True)
    logged(callbacks=[StopAt(0.5)]).fit(1, times=3)
    with pytest.raises(ValueError, match=r"was 0\.5 and is now 0\.6"):
        logged(level=0.6).fit(1, times=3)
    logged().fit(1, times=3)
    found, whole = to.load(tmp_path), trainer(seed=1).fit(1, times=3)
    assert found.simulation.equals(whole.simulation) and found.theory.equals(whole.theory)
    for run in ("simulation", "theory"):
        curves = read_scalars(tmp_path / run)
        assert not [tag for tag in curves if "_error/" in tag]
        expected = getattr(whole, run).far.sel(learner="b")
        assert curves["far/b"][:, 1] == pytest.approx(np.atleast_2d(expected).mean(0), 1e-6)


def test_a_sweep_joins_a_lone_student_and_a_group():
    found = to.sweep(lambda count: trainer("ab"[:count]), {"count": [0, 2]}, t_max=0.2, times=2)
    far = found.theory.far.isel(t=0)
    assert far.sel(count=0, learner="student") == far.sel(count=2, learner="b") > 0
    assert found.simulation.far_error.dims == ("count", "replica", "t", "learner")
    assert {"far", "far_sem", "far_theory", "eps_g_error_theory"} <= set(found.summary())


STUDENT, TEACHER = linear(20, 2)
calls = []


@pytest.mark.parametrize(
    ("errors", "cause"),
    [
        (half_square, "must be a dict"),
        ({"own": 3}, "must map names to functions"),
        ({"own": lambda o, t: o - t}, r"shape \[...\], here \[41\].*got \[41, 2\]"),
        ({"own": lambda o, t: 0.5}, "got float"),
        ({"own": torch.nn.MSELoss()}, "mixes the batch.*reduction='none'"),
        ({"own": lambda o, t: (o - t.flip(0)).sum(-1)}, "mixes the batch"),
        ({"own": lambda o: o.sum(-1)}, r"called as f\(output, target\)"),
        ({"own": lambda o, t: (o + torch.randn_like(o)).sum(-1)}, "draws random numbers"),
        ({"own": lambda o, t: o.sub_(t).sum(-1)}, "writes into output"),
        ({"own": lambda o, t: calls.append(0) or o.sum(-1)}, "changes calls"),
        ({"own": lambda o, t: torch.tensor(o.numpy()).sum(-1)}, "NumPy value"),
        ({"own": lambda o, t: o.sum(-1) + STUDENT.weight.sum()}, "reads student.weight"),
        ({"Q": half_square}, "a variable or dimension of the result has it"),
        ({"eps": half_square}, "also gives the variable 'eps_g'"),
        ({"m": half_square}, "the observable 'm' has it"),
        ({"a": half_square, "a_error": half_square}, r"a variable of errors\['a'\] has it"),
        ({"a/b": half_square}, "netCDF cannot store"),
    ],
)
def test_bad_errors_are_refused_before_anything_is_logged(errors, cause, tmp_path):
    options = {"errors": errors, "observe": {"m": lambda o: o.R[..., 0, 0]}}
    with pytest.raises((TypeError, ValueError), match=cause):
        to.Trainer(STUDENT, TEACHER, RULE, log_dir=tmp_path / "run", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("method", ["analytic", "numeric"])
def test_each_point_of_a_theory_has_its_own_error(method):
    """The curve falls through 20 decades, so one number could be quoted only for its start."""
    times, modules = np.linspace(0, 60, 31), linear(100, 1, dtype=torch.float64)
    curve = theory.solve(*modules, RULE, times, method=method)
    exact = np.exp(-0.75 * times)
    assert (abs(curve.eps_g - exact) <= curve.eps_g_error).all()
    assert (curve.eps_g_error < 1e-2 * exact).all()
    assert curve.eps_g_error.max() == pytest.approx(curve.error_estimate)


def test_sample_points_stay_within_the_error_of_each_point():
    modules, times = single(100, 2, activation="relu", readout="sum"), np.linspace(0, 4, 21)
    exact, sampled = (
        theory.solve(*modules, RULE, times, method=x) for x in ("analytic", "numeric")
    )
    gaps = abs(sampled.eps_g - exact.eps_g)
    assert (gaps <= sampled.eps_g_error).all() and (sampled.eps_g_error < 0.01 * exact.eps_g).all()
    assert gaps.max() > 0.01 * sampled.eps_g_error.max()


def test_a_point_that_has_lost_its_digits_says_so():
    curve = theory.solve(*single(100, activation="erf"), to.GradientRule(1.0), [10, 300, 350, 400])
    assert (curve.eps_g <= curve.eps_g_error).values.tolist() == [False, True, True, True]
    assert curve.eps_g_error[1:].max() < 1e-10


def test_beside_a_drifting_teacher_no_watched_error_has_a_standard_deviation():
    """The fluctuations do not follow a watched teacher there, so one would be wrong."""
    student, teacher = linear(400, 1)
    teacher.drift = 0.1
    options = {"errors": {"absolute": lambda o, t: (o - t).abs()[..., 0]}, "fluctuations": True}
    watch = {"other": to.Teacher(400, activation="linear")}
    curve = to.Trainer(student, teacher, RULE, watch=watch, **options).fit(0.1, times=2).theory
    assert {"absolute_std", "absolute_watch"} <= set(curve)
    assert not {"eps_watch_std", "absolute_watch_std"} & set(curve)
