"""Every engine samples the same finite-N process."""

import copy

import numpy as np
import pytest
import torch
from problems import (
    Formula,
    assert_mean,
    assert_same_mean,
    ensemble,
    every_pair,
    fit,
    linear,
    standard_error,
)
from scipy import stats

import torchonline as to
from torchonline.compiler import cpu
from torchonline.engines.compiled import weights

FOUR_SIGMA = 2 * stats.norm.sf(4)


def assert_same_law(first, second):
    assert stats.ks_2samp(first, second).pvalue > FOUR_SIGMA


def plain_dnp(weight, teacher, examples, generator, eta=0.05):
    """Hara et al.'s eq. 7 on real vectors, [replica, unit, N], with nothing from the package."""
    weight, (replicas, units, n) = weight.copy(), weight.shape
    for _ in range(examples):
        x = generator.standard_normal((replicas, n))
        error = x @ teacher.T - np.einsum("rmn,rn->rm", weight, x)
        xi, zeta = 0.1 * generator.standard_normal((2, replicas, units))
        change = 0.5 * ((error - xi) ** 2 - (error - zeta) ** 2).sum(1, keepdims=True)
        weight -= eta / (n * 0.01) * (change * xi)[:, :, None] * x[:, None, :]
    return weight


def rows(module):
    return module.weight.detach().double().numpy().copy()


@every_pair
def test_the_exact_finite_size_mean_of_dnp(engine, backend):
    result = fit(
        linear(20), to.DNP(0.05, 0.01), 10, [1, 10], replicas=8000, engine=engine, backend=backend
    )
    errors, exact = result.simulation.eps_g.values, [2.7746509, 1.3744261]
    assert (result.engine, result.backend) == (engine, backend)
    assert_mean(errors, exact)
    # The test is sharp enough to tell N = 20 from the large-N theory.
    large_n = to.theory.hara.error(10, eta=0.05, units=3, perturbation_var=0.01)
    assert abs(large_n - exact[1]) > 8 * standard_error(errors)[1]


@every_pair
@pytest.mark.parametrize("n", [10, 11, 20])  # 1, 2 and 11 dimensions outside the engine's basis
def test_the_law_of_dnp_is_that_of_plain_weights(n, engine, backend):
    student, teacher = linear(n)
    plain = plain_dnp(
        np.tile(rows(student), (3000, 1, 1)), rows(teacher), 4 * n, np.random.default_rng(0)
    )
    result = fit(
        (student, teacher), to.DNP(0.05, 0.01), 4, 2, replicas=3000, engine=engine, backend=backend
    )
    end = result.simulation.isel(t=-1)
    assert_same_law(end.eps_g, 0.5 * ((plain - rows(teacher)) ** 2).sum((1, 2)))
    assert_same_law(end.Q_matrix[:, 0, 2], (plain[:, 0] * plain[:, 2]).sum(1))
    assert_same_law(end.Q_matrix[:, 2, 2], (plain[:, 2] ** 2).sum(1))
    assert_same_law(end.R_matrix[:, 1, 0], plain[:, 1] @ rows(teacher)[0])


@every_pair
@pytest.mark.parametrize("order", ["cyclic", "random"])
def test_the_law_of_the_perceptron_is_that_of_plain_weights(order, engine, backend):
    truth, generator = to.Teacher(12), np.random.default_rng(0)
    noise = {"noise_var": 0.2, "flip_prob": 0.1}
    teachers = to.EnsembleTeachers(truth, 3, [0.9, 0.5, -0.4], order=order, **noise)
    student = to.Student(12)
    plain, members = np.tile(rows(student), (4000, 1)), rows(teachers)[:, 0]
    for example in range(25):
        x = generator.standard_normal(plain.shape)
        shown = members[generator.integers(3, size=4000) if order == "random" else example % 3]
        label = np.sign((shown * x).sum(1) + 0.2**0.5 * generator.standard_normal(4000))
        label *= np.where(generator.random(4000) < 0.1, -1, 1)
        plain += (2 / 12 * label * (label * (plain * x).sum(1) <= 0))[:, None] * x
    options = {"replicas": 4000, "engine": engine, "backend": backend}
    end = fit((student, teachers), to.PerceptronRule(2), 25 / 12, 2, **options).simulation.isel(
        t=-1
    )
    assert_same_law(end.R, plain @ rows(truth)[0])
    assert_same_law(end.Q, (plain**2).sum(1))
    for member, row in enumerate(members):
        assert_same_law(
            end.R_BJ[:, member], plain @ row / np.linalg.norm(plain, axis=1) / np.linalg.norm(row)
        )


@pytest.fixture(scope="module")
def two_tasks():
    torch.manual_seed(0)
    student, first = linear(16, 2)
    second, generator = to.Teacher(16, 2, activation="linear"), np.random.default_rng(0)
    middle = plain_dnp(np.tile(rows(student), (4000, 1, 1)), rows(first), 48, generator, 0.15)
    return student, first, second, middle, plain_dnp(middle, rows(second), 32, generator, 0.15)


def test_written_back_weights_have_the_law_of_plain_weights(two_tasks):
    """One trainer after another, with one seed: the random directions must not repeat.

    Both overlap engines make their weights with the same code, and the weights engines have them.
    """
    start, first, second, plain_middle, plain_end = two_tasks
    middle, end = [], []
    for seed in range(120):
        student = copy.deepcopy(start)
        for teacher, t_max, kept in ((first, 3, middle), (second, 2, end)):
            fit((student, teacher), to.DNP(0.15, 0.01), t_max, 1, engine="overlap", seed=seed)
            kept.append(rows(student))
    middle, end = np.array(middle), np.array(end)
    for ours, plain in (
        (middle * rows(start), plain_middle * rows(start)),
        (end * rows(first), plain_end * rows(first)),
        (end * middle, plain_end * plain_middle),
        (end * np.eye(2, 16), plain_end * np.eye(2, 16)),
    ):
        assert_same_law(ours.sum((1, 2)), plain.sum((1, 2)))
        assert_same_mean(ours.sum((1, 2)), plain.sum((1, 2)))


@every_pair
def test_a_second_trainer_with_the_same_seed_gets_new_examples(engine, backend):
    """With f = the teacher's field v, each fit adds Σ v²/N to R."""
    problem, rule = linear(16, 1), Formula(lambda s: s.teacher_field)
    options = {"replicas": 2000, "engine": engine, "backend": backend}
    gains = [fit(problem, rule, 1, 2, **options).simulation.R.diff("t")[:, 0] for _ in range(2)]
    assert_mean(np.transpose(gains), 1)
    assert_mean((gains[0] - 1) * (gains[1] - 1), 0)


@every_pair
@pytest.mark.filterwarnings("ignore:No update takes place")
def test_every_replica_remembers_an_earlier_teacher_and_its_own_start(two_tasks, engine, backend):
    student, first, second, _, plain = two_tasks
    options = {"replicas": 4000, "engine": engine, "backend": backend, "theory": None, "seed": 1}
    trainer = to.Trainer(copy.deepcopy(student), first, to.DNP(0.15, 0.01), **options)
    trainer.fit(3, times=2)
    trainer.fit(5, times=2, teacher=second)
    # Back under the first teacher, and too soon for another example.
    end = trainer.fit(5.01, times=1, teacher=first).simulation.isel(t=-1)
    assert_same_law(end.R, (plain * rows(first)).sum(2).mean(1))
    assert_same_law(end.eps_g, 0.5 * ((plain - rows(first)) ** 2).sum((1, 2)))
    for t, weight in ((5.02, student.weight), (5.03, torch.eye(2, 16))):
        probe = copy.deepcopy(first)
        probe.weight.copy_(weight.detach())
        end = trainer.fit(t, times=1, teacher=probe).simulation.isel(t=-1)
        assert_same_law(end.R, (plain * rows(probe)).sum(2).mean(1))


@every_pair
def test_the_student_holds_replica_zero(engine, backend):
    student, teacher = linear(dtype=torch.float64)
    result = fit((student, teacher), to.DNP(0.05, 0.01), replicas=4, engine=engine, backend=backend)
    end = result.simulation.isel(replica=0, t=-1)
    assert np.allclose(rows(student) @ rows(student).T, end.Q_matrix, atol=1e-12)
    assert np.allclose(rows(student) @ rows(teacher).T, end.R_matrix, atol=1e-12)
    assert student.examples_seen == 100


def test_the_distance_to_theory_falls_as_one_over_root_n():
    sizes, distances = 10 ** np.arange(2, 7), []
    for n in sizes:
        result = fit(ensemble(n, 2), to.PerceptronRule(1.0), 1, 2, replicas=64, theory="auto")
        distances.append(np.abs(result.simulation.eps_g - result.theory.eps_g).values[:, -1])
    scaled = np.array(distances).T * sizes**0.5
    assert_mean(scaled, scaled.mean())
    slope = np.polyfit(np.log(sizes), np.log(np.mean(distances, 1)), 1)[0]
    error = 0.76 / 64**0.5 / (np.log(sizes).std() * len(sizes) ** 0.5)  # |normal| scatters by 76%
    assert abs(slope + 0.5) < 4 * error


@every_pair
def test_tiny_errors_follow_the_exact_mean(engine, backend):
    problem = linear(40, 2, dtype=torch.float64)
    errors = fit(
        problem, to.GradientRule(0.5), 75, [60, 75], replicas=256, engine=engine, backend=backend
    )
    exact = 2 * (1 - 1 / 40 + 0.25 * 42 / 40**2) ** (40 * np.array([60, 75]))
    assert exact[-1] < 1e-23
    assert_mean(errors.simulation.eps_g.values / exact, 1)


@every_pair
def test_shrinkage_alone_is_exact(engine, backend):
    rule = to.WeightDecay(to.Hebbian(0.0), 0.7)
    result = fit(linear(), rule, 2, [1, 2], engine=engine, backend=backend)
    assert result.simulation.l.values[0] == pytest.approx(
        (1 - 0.007) ** np.array([100, 200]), rel=1e-6
    )


@every_pair
def test_a_spherical_student_keeps_its_lengths(engine, backend):
    teacher, student = to.Teacher(50, 2), to.Student(50, 2, spherical=True)
    student.weight.data[1] *= 2
    result = fit((student, teacher), to.Hebbian(3.0), 5, engine=engine, backend=backend)
    assert np.allclose(np.diagonal(result.simulation.Q_matrix, 0, 2, 3), [1, 4], atol=1e-6)
    assert result.simulation.R_J[0, -1] > result.simulation.R_J[0, 0]


@every_pair
def test_oracle_signals_and_time_reach_the_rule(engine, backend):
    class Recorder(to.Rule):
        def modulation(self, s):
            return 0 * s.field

        def shrinkage(self, s):
            return s.t + s.Q * s.R_J + 2 * s.R

    teacher = to.Teacher(30, 2, dtype=torch.float64)
    student = to.Student(30, 2, dtype=torch.float64).initialize(teacher, R_J=0.6, Q=2.0)
    lengths, truth = np.full(2, 2**0.5), np.linalg.norm(rows(teacher), axis=1)
    for example in range(30):
        lengths *= 1 - (example / 30 + 0.6 * lengths**2 + 1.2 * lengths * truth) / 30
    student.examples_seen += 77
    fit((student, teacher), Recorder(), engine=engine, backend=backend)
    assert np.linalg.norm(rows(student), axis=1) == pytest.approx(lengths, rel=1e-10)


@every_pair
def test_the_students_noise_reaches_its_output(engine, backend):
    teacher = to.Teacher(20, activation="linear", noise_var=0.3, orthonormal=True)
    student = to.Student(20, activation="linear", noise_var=0.2).initialize(teacher)
    result = fit(
        (student, teacher),
        to.GradientRule(0.8),
        5,
        [1, 5],
        replicas=4000,
        engine=engine,
        backend=backend,
    )
    exact = to.theory.hara.finite_size_gradient_error(
        [1, 5], in_features=20, eta=0.8, noise_var=0.5
    )
    assert_mean(result.simulation.eps_g, exact)


@every_pair
def test_a_seed_fixes_the_run_whatever_the_times_threads_and_logging(
    engine, backend, tmp_path, without_pictures
):
    def run(threads, times, t_max=0.25, **options):
        torch.manual_seed(0)
        torch.set_num_threads(threads)
        student, teacher = linear(3000, 3, dtype=torch.float64)
        options = {"replicas": 8, "engine": engine, "backend": backend, "test_size": 50} | options
        result = fit((student, teacher), to.DNP(0.05, 0.01), t_max, times, **options)
        return result.simulation.sel(t=[t_max / 2, t_max]), student.weight

    before = torch.get_num_threads()
    try:
        (first, weight), (second, same) = run(1, 3), run(2, 33, log_dir=tmp_path)
        assert first.identical(second) and torch.equal(weight, same)
        errors = [
            run(1, [0.005, 0.01], 0.01, seed=seed)[0].eps_g for seed in (1, 2, 1 + 2**32, 1 + 2**63)
        ]
        assert len(np.unique(errors)) == np.size(errors)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("engine", ["overlap", "weights"])
@pytest.mark.parametrize(
    ("problem", "rule"),
    [(lambda: ensemble(order="random"), to.PerceptronRule(1.0)), (linear, to.DNP(0.05, 0.01))],
)
def test_a_compiled_replica_is_the_same_among_any_number(engine, problem, rule):
    def run(replicas):
        torch.manual_seed(0)
        return fit(problem(), rule, replicas=replicas, engine=engine).simulation.eps_g.values

    most = run(1003)
    for replicas in (1, 3, 17, 45):
        np.testing.assert_allclose(run(replicas), most[:replicas], rtol=1e-13)


@pytest.mark.parametrize("inputs", ["gaussian", "binary", "data"])
@pytest.mark.parametrize("spherical", [False, True])
@pytest.mark.parametrize("decay", [0.0, 0.3])
@pytest.mark.filterwarnings("ignore:The result has NaN for eps_g")
def test_a_pending_update_is_the_same_as_one_made_at_once(inputs, spherical, decay):
    """A point after every example leaves the compiled weights loop no update to put off."""

    def weight(times):
        torch.manual_seed(0)
        student = to.Student(37, 2, spherical=spherical, dtype=torch.float64)
        rule = to.WeightDecay(to.PerceptronRule(1.0), decay) if decay else to.PerceptronRule(1.0)
        given = torch.randn(20, 37) if inputs == "data" else inputs
        start = rows(student)
        fit((student, to.Teacher(37, 2, dtype=torch.float64)), rule, 2, times, inputs=given,
            engine="weights", backend="compiled")  # fmt: skip
        assert (rows(student) != start).all()
        return student.weight

    assert torch.equal(weight(2), weight(75))


@pytest.mark.parametrize("lanes", [4, 8])
@pytest.mark.parametrize(
    ("units", "teachers", "n"), [(1, 6, 3), (3, 2, 21), (9, 6, 39), (8, 8, 48)]
)
def test_rows_that_share_a_pass_learn_as_plain_weights(units, teachers, n, lanes, monkeypatch):
    """A single input leaves nothing to chance. Wide vectors take several rows at once."""
    monkeypatch.setattr(cpu, "vector_lanes", lambda: lanes)
    monkeypatch.setattr(weights, "_weights_kernel", weights._weights_kernel.__wrapped__)
    shape = {"activation": "relu", "readout": "sum", "dtype": torch.float64}
    student, teacher = (
        to.Student(n, units, spherical=True, **shape),
        to.Teacher(n, teachers, **shape),
    )
    x, weight = torch.randn(n, dtype=torch.float64).numpy(), rows(student)
    label, lengths = (rows(teacher) @ x).clip(0).sum(), np.linalg.norm(weight, axis=1)[:, None]
    for _ in range(7):
        u = weight @ x
        weight = weight + 0.1 * (label - u.clip(0).sum()) * np.outer(u > 0, x) / n
        weight *= lengths / np.linalg.norm(weight, axis=1)[:, None]
    fit((student, teacher), to.GradientRule(0.1), 7 / n, 2, inputs=torch.tensor(x)[None],
        engine="weights", backend="compiled")  # fmt: skip
    np.testing.assert_allclose(rows(student), weight, atol=1e-13)
