"""A trainer's own theory is the mean of its runs, or is absent."""

import copy
import itertools
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import Formula, assert_mean, linear, single
from structured_cases import power_law, set_weights, weights_of

import torchonline as to
from torchonline.theory import solve

DOUBLE = {"dtype": torch.float64}


def by_quadrature(student, tasks, eta, decay):
    """The mean eps_g and Q after each task, `(means, deviations, priors, targets, examples)`.

    An example is an affine map of the weights. Three Gauss-Hermite points along each axis average
    its square exactly. `targets` maps `[points, N]` and the cluster to the outputs.
    """
    (units, size), found = student.weight.shape, []
    V = np.eye(units) if student.readout is None else student.readout.numpy()[None]
    grid = np.array(list(itertools.product(range(3), repeat=size)))
    normals, weights = (grid - 1) * 3**0.5, np.array([1, 4, 1])[grid].prod(1) / 6**size
    z = np.r_[weights_of(student).ravel(), 1]
    M = np.outer(z, z)
    for means, deviations, priors, targets, examples in tasks:
        x = np.vstack([m + s * normals for m, s in zip(means, deviations, strict=True)])
        p, y = np.kron(priors, weights), targets(x, np.arange(len(x)) // len(grid))
        errors = np.concatenate(
            [-np.einsum("oi,pa->poia", V, x).reshape(*y.shape, -1), y[..., None]], 2
        )
        steps = np.einsum("oi,pa,poz->piaz", V, x, errors).reshape(len(x), -1, len(z))
        maps = np.pad(eta / size * steps, ((0, 0), (0, 1), (0, 0)))
        maps += np.diag([1 - decay / size] * (len(z) - 1) + [1])
        square = np.einsum("p,pab,pcd->acbd", p, maps, maps, optimize=True)
        for _ in range(examples):
            M = np.tensordot(square, M)
        found.append((np.einsum("p,poy,yz,poz", p, errors, M, errors) / 2, M.trace() - 1))
    return np.transpose(found)


@pytest.mark.parametrize(("readout", "decay"), [(None, 0.2), ([0.7, -0.4], 0.0)])
def test_linear_units_on_long_means_have_their_exact_mean_across_fits(readout, decay):
    student = to.Student(5, 2, activation="linear", readout=readout, **DOUBLE)
    first, second = (
        to.Clusters(
            torch.randn(n, 5),
            torch.randn(n, 1 if readout else 2),
            priors=1 + torch.rand(n),
            variances=torch.rand(n),
        )
        for n in (2, 1)
    )
    tasks = [
        (
            x.means.numpy(),
            x.variances.numpy() ** 0.5,
            x.priors.numpy(),
            lambda _, c, x=x: x.labels.numpy()[c],
            n,
        )
        for x, n in ((first, 3), (first, 17), (second, 5), (first, 10))
    ]
    errors, squares = by_quadrature(student, tasks, 0.3, decay)
    trainer = to.Trainer(
        student, first, to.WeightDecay(to.GradientRule(0.3), decay), backend="torch"
    )
    trainer.fit(4, times=[0.6, 4])
    trainer.fit(5, times=[5], teacher=second)
    theory = trainer.fit(7, times=[7], teacher=first).theory
    assert theory.eps_g.values == pytest.approx(errors, 1e-10)
    assert theory.Q.values == pytest.approx(squares / 2, 1e-10)


@settings(max_examples=2)
@given(st.sampled_from([1.0, 1.5, 3.0]), st.sampled_from([0.2, 0.8]), st.sampled_from([1, 7]))
def test_linear_units_under_a_power_law_have_their_exact_mean_across_fits(power, eta, batch):
    """Each mode's mean error and its square have a closed recursion."""
    torch.manual_seed(0)
    variances, (student, first) = power_law(140, power), linear(140, 1, noise_var=0.1, **DOUBLE)
    eta, second = eta / batch, linear(140, 1, noise_var=0.1, **DOUBLE)[1]
    mean, exact = (weights_of(student) - weights_of(first))[0], []
    squares, steps = mean**2, eta * variances / 140
    for count in range(0, 1400, batch):
        if count == 700:
            change = (weights_of(first) - weights_of(second))[0]
            mean, squares = mean + change, squares + 2 * mean * change + change**2
        noise = batch * eta * steps * (variances @ squares + 0.1) / 140
        squares = squares * ((1 - batch * steps) ** 2 + batch * steps**2) + noise
        mean = mean * (1 - batch * steps)
        exact.append(variances @ squares / 2)
    options = {"inputs": to.GaussianInputs(variances), "batch_size": batch, "backend": "torch"}
    trainer = to.Trainer(student, first, to.GradientRule(eta), **options)
    trainer.fit(5, times=[0.05, 0.5, 5])
    theory = trainer.fit(10, times=[5.05, 10], teacher=second).theory
    errors = np.abs(theory.eps_g - np.take(exact, np.rint(theory.t * 140 / batch).astype(int) - 1))
    assert errors.max() <= theory.error_estimate and (errors < 1e-3 * theory.eps_g).all()


def test_a_linear_group_under_a_steep_spectrum_meets_its_runs_and_the_ode_does_not():
    (tutor, teacher), (pupil, _) = (linear(100, 1, noise_var=0.2) for _ in range(2))
    students = {"tutor": tutor, "pupil": pupil}
    pupils = to.Averaged(to.Scheduled(to.GradientRule(1), lambda t: 1 / (1 + t / 10)), 1)
    rules = {"tutor": to.GradientRule(1), "pupil": pupils}
    options = {"inputs": to.GaussianInputs(power_law(100, 1.3)), "learns_from": {"pupil": "tutor"}}
    ode = solve(students, teacher, rules, [1.5], **options)
    result = to.Trainer(students, teacher, rules, replicas=1000, seed=0, **options).fit(
        1.5, times=[1.5]
    )
    for name in ("eps_g", "Q", "R"):
        assert_mean(result.simulation[name], result.theory[name])
    assert (result.theory.eps_g > 1.15 * ode.eps_g).all()


def test_a_linear_learner_keeps_its_exact_mean_beside_one_that_diverges():
    student, teacher = linear(50, 1, noise_var=0.1)
    options = {"inputs": to.GaussianInputs(power_law(50, 1.5)), "backend": "torch"}
    rules, curves = {"calm": to.GradientRule(0.5), "wild": to.GradientRule(30)}, []
    for names in (["calm"], ["calm", "wild"]):
        students = {name: copy.deepcopy(student) for name in names}
        trainer = to.Trainer(students, teacher, {x: rules[x] for x in names}, **options)
        with warnings.catch_warnings(action="ignore", category=to.DivergenceWarning):
            trainer.fit(0.6, times=4)
            curves.append(trainer.fit(1, times=3).theory.eps_g)
    assert curves[1].sel(learner="wild")[1:].isnull().all()
    assert curves[1].sel(learner="calm").values == pytest.approx(curves[0].values.ravel(), 1e-6)


def spike(cosine):
    student, teacher = single(500, activation="linear", spherical=True)
    student.initialize(set_weights(teacher, np.eye(1, 500)), R_J=cosine)
    return student, teacher, Formula(lambda s: 0.3 * s.field), to.GaussianInputs([2.5] + [1] * 499)


def erf_on_a_spike(variance):
    student, teacher = single(300, activation="erf")
    student.initialize(set_weights(teacher, np.eye(1, 300)))
    return student, teacher, to.GradientRule(1), to.GaussianInputs([variance] + [1] * 299)


def perturbed(eta):
    modules = linear(200, 1, noise_var=0.05)
    return *modules, to.SNP(eta, 0.01), to.GaussianInputs(power_law(200, 0.9))


def offset_clusters(length):
    means = length * torch.eye(1, 400) + torch.eye(3, 400)[1:]
    return to.Student(400), to.Clusters(means, [1, -1]), to.PerceptronRule(1), "gaussian"


@pytest.mark.parametrize(
    ("build", "harmless", "harmful"),
    [(spike, 0.3, 0.0), (erf_on_a_spike, 5, 300), (perturbed, 0.1, 0.55), (offset_clusters, 2, 15)],
)
def test_the_curve_ends_where_the_runs_leave_the_ode(build, harmless, harmful):
    for value in (harmless, harmful):
        student, teacher, rule, inputs = build(value)
        ode = solve(student, teacher, rule, [15], inputs=inputs)
        trainer = to.Trainer(student, teacher, rule, inputs=inputs, replicas=256, seed=0)
        result = trainer.fit(15, times=[15])
        runs, errors = (x("replica") for x in (result.simulation.mean, result.simulation.std))
        beyond_chance = (abs(runs - ode) - 4 * errors / 256**0.5) / ode
        gap = max(beyond_chance.eps_g.item(), beyond_chance.Q.item())
        if value == harmless:
            assert result.theory_note is None and result.theory.eps_g == ode.eps_g and gap < 0.02
        else:
            assert result.theory is None and gap > 0.05
            assert f"theory={ode.method!r} gives the ODE's solution" in result.theory_note
            assert trainer.fit(15.01, times=2).theory is None  # and not that of replica 0


def test_many_short_fits_end_where_one_long_fit_does():
    ends = []
    for fits in ([10], range(2, 11, 2)):
        student, teacher, rule, inputs = spike(0.0)
        trainer = to.Trainer(student, teacher, rule, inputs=inputs, replicas=2)
        for first, last in itertools.pairwise([0, *fits]):
            theory = trainer.fit(last, times=np.arange(first, last) + 1).theory
        ends.append(theory.dropna("t").t[-1].item())
    assert 1 < ends[0] == ends[1] < 9


@pytest.mark.parametrize("kind", ["two lengths", "any length", "any overlap"])
def test_unequal_starts_have_the_mean_and_the_spread_of_their_curves(kind):
    (student, first), second, count = single(2000), to.Teacher(2000), 400
    starts, uniform = torch.randn(count, 1, 2000) / 2000**0.5, torch.rand(count, 1, 1)
    if kind == "any overlap":
        starts += (4 * uniform - 2) * first.weight
    else:
        starts *= 0.1 + 3 * (uniform > 0.3) if kind == "two lengths" else 3 * uniform
    options = {"replicas": count, "starts": starts, "fluctuations": kind == "two lengths"}
    trainer = to.Trainer(student, first, to.PerceptronRule(1), seed=0, **options)
    result = trainer.fit(2, times=[1, 2])
    if options["fluctuations"]:
        assert result.theory.eps_g_std.values == pytest.approx(
            result.simulation.eps_g.std("replica"), 0.05
        )
        with pytest.warns(UserWarning, match="teachers stay the same"):
            result = trainer.fit(3, times=[3], teacher=second)
    # The starts are given, so only the runs' own noise, of about 0.01, is chance.
    gaps = np.abs(result.simulation.eps_g.mean("replica") - result.theory.eps_g)
    assert gaps.max() < 4 * 0.012 / count**0.5 + result.theory.error_estimate < 0.006


def test_starts_that_are_draws_of_one_law_keep_the_one_curve():
    starts, curves = torch.rand(50, 1, 300) - 0.5, []
    for theory in ("auto", "analytic"):
        torch.manual_seed(1)
        trainer = to.Trainer(*single(300), to.Hebbian(1), replicas=50, starts=starts, theory=theory)
        curves.append(trainer.fit(1, times=3).theory)
    assert curves[0].identical(curves[1])


def test_check_rule_judges_a_theory_that_ends_early_by_its_early_part():
    student, teacher, rule, inputs = spike(0.0)
    report = to.check_rule(rule, student, teacher, inputs=inputs, t_max=10, replicas=8)
    assert report.standard_errors < 4 and "No theory after" in report.theory_note


def test_a_theory_that_restarts_from_a_vanishing_student_has_its_length():
    class Remembering(to.StatefulRule):
        def initial_state(self, units):
            return 0.0

        def step(self, s, state):
            return -0.5 * s.field * (s.target * s.field <= 0), state

    trainer = to.Trainer(to.Student(30), to.Teacher(30, flip_prob=0.2), Remembering(), seed=1)
    with pytest.warns(UserWarning, match="beyond what torch.float32 can hold"):
        length = trainer.fit(6000, times=[6000]).simulation.l.item()
    theory = trainer.fit(6000.1, times=[6000.1], rule=to.AdaTron(0.5)).theory
    assert length < 1e-200 and theory.l[-1] / length == pytest.approx(1, abs=0.02)


def test_on_clusters_the_errors_of_a_named_learner_have_the_scatter_along_the_means():
    means = torch.tensor([[0.15], [-0.15]]).expand(2, 100)
    errors = {
        "square": lambda output, target: 0.5 * (output - target).square().sum(-1),
        "wrong": lambda output, target: (output * target < 0)[..., 0],
    }
    modules = {"a": to.Student(100, activation="linear")}, to.Clusters(means, [1, -1])
    trainer = to.Trainer(*modules, to.GradientRule(0.5), replicas=500, seed=0, errors=errors)
    result = trainer.fit(10, times=[10])
    assert "the mean of runs" in result.theory_note
    np.testing.assert_allclose(result.theory.square, result.theory.eps_g, rtol=1e-6)
    assert_mean(result.simulation.wrong, result.theory.wrong)


@pytest.mark.parametrize("engine", ["overlap", "weights"])
def test_after_a_fit_without_theory_it_restarts_from_all_replicas(engine):
    """Each replica's first example decides whether it learns the teacher or its opposite."""

    class Stubborn(to.StatefulRule):
        def initial_state(self, units):
            return 0.0

        def step(self, s, state):
            side = torch.where(state == 0, s.target, state)
            return side * s.target, side

    options = {"replicas": 100, "engine": engine, "backend": "torch", "seed": 0}
    trainer = to.Trainer(*single(200), Stubborn(), **options)
    first = trainer.fit(1, times=1)
    assert first.theory is None and first.simulation.R.std() > 0.5
    result = trainer.fit(1.5, times=1, rule=to.Hebbian(1.0))
    # Hebbian learning adds √(2/π) to R in unit time, whatever the weights are.
    R = first.simulation.R.mean().item() + 0.5 * (2 / np.pi) ** 0.5
    assert result.theory.R[-1].item() == pytest.approx(R, 1e-5)
    gaps = result.simulation.eps_g[:, -1] - result.theory.eps_g[-1]
    assert abs(gaps.mean()) < 4 * 0.015 / 100**0.5  # only this fit's examples are chance
