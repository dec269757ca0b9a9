"""Training sets and labelled data: their examples, their orders and their errors."""

import copy
import itertools
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import assert_mean, every_backend, fit, linear, read_events, read_scalars, single
from scipy.stats import chisquare
from torch import nn

import torchonline as to

pytestmark = pytest.mark.usefixtures("without_pictures")

ORDERS = ["random", "shuffled", "cyclic"]
every_order = pytest.mark.parametrize("order", ORDERS)
DOUBLE = {"dtype": torch.float64}


@every_backend
@every_order
def test_hebbian_learning_on_a_set_has_its_closed_form(order, backend):
    n, alpha, t = 100, 2, 6
    options = {"inputs": to.TrainingSet(alpha * n, order=order), "replicas": 48, "theory": "auto"}
    result = fit(single(n), to.Hebbian(1.0), t, [t], backend=backend, **options)
    R = (2 / np.pi) ** 0.5 * t
    Q = 1 + R**2 + t**2 / alpha + t * (order == "random")
    assert_mean(result.simulation.R, R)
    assert_mean(result.simulation.Q, Q)
    assert_mean(result.simulation.eps_g, 0.256916 if order == "random" else 0.235101)
    assert (result.engine, result.backend, result.theory) == ("weights", backend, None)
    assert "used again" in result.theory_note


class Recorder(to.WeightRule):
    """Its state keeps the last inputs and labels."""

    def __init__(self, count):
        self.count = count

    def initial_state(self, weight):
        return torch.zeros(len(weight), self.count, weight.shape[-1] + 1, **DOUBLE)

    def update(self, weight, x, s, state):
        newest = torch.cat([x, s.target[:, :1]], 1)[:, None]
        return torch.zeros_like(weight), torch.cat([state[:, 1:], newest], 1)


def shown(problem, inputs, count, replicas=1):
    """The first examples of each replica, as `[replicas, count, N]` and `[replicas, count]`."""
    options = {"inputs": inputs, "replicas": replicas, "seed": 1, "theory": None}
    trainer = to.Trainer(*copy.deepcopy(problem), Recorder(count), **options)
    trainer.fit(count / problem[0].in_features, times=1)
    seen = trainer._last_run.engine.memory()
    return seen[..., :-1], seen[..., -1]


def noisy_members(n, order):
    truth = to.Teacher(n, orthonormal=True, **DOUBLE)
    teachers = to.EnsembleTeachers(truth, 3, 0.8, order=order, noise_var=0.2, flip_prob=0.2)
    return to.Student(n, **DOUBLE), teachers


@every_backend
@pytest.mark.parametrize("members", ["cyclic", "random"])
def test_eps_train_counts_the_labels_that_are_shown_in_every_epoch(members, backend):
    n, size = 30, 45
    problem = noisy_members(n, members)
    x, y = shown(problem, to.TrainingSet(size, order="cyclic"), 2 * size)
    assert torch.equal(x[:, :size], x[:, size:]) and torch.equal(y[:, :size], y[:, size:])
    x, y, start = x[0, :size], y[0, :size], problem[0].weight.detach().clone()
    options = {"inputs": to.TrainingSet(size, order="shuffled"), "backend": backend}
    result = fit(problem, to.Hebbian(1.0), 2 * size / n, replicas=3, **options)
    assert torch.allclose(problem[0].weight, start + 2 * y @ x / n, atol=1e-5)
    assert result.simulation.eps_train[0, -1] == (problem[0](x)[:, 0] != y).double().mean()


def test_each_replica_has_its_own_white_examples_with_the_teachers_noise():
    problem = linear(2100, 1, noise_var=0.25, **DOUBLE)
    x, y = shown(problem, to.TrainingSet(20, order="cyclic"), 20, replicas=10)
    x, noise = x.flatten(0, 1), (y - problem[1](x)[..., 0]).flatten()
    for power, moment in enumerate([0, 1, 0, 3], 1):
        assert_mean(x.flatten() ** power, moment)
    for products in (x @ x.T / 2100**0.5, x.T @ x / 200**0.5):
        i, j = torch.triu_indices(*products.shape, 1)
        assert_mean(products[i, j] ** 2, 1, floor=0.01)
        assert products[i, j].abs().max() < 7
    assert_mean(noise**2, 0.25)
    options = {"inputs": to.TrainingSet(20, order="cyclic"), "replicas": 10}
    ours, torchs = (
        fit(copy.deepcopy(problem), to.GradientRule(0.5), 0.02, backend=x, **options).simulation
        for x in ("compiled", "torch")
    )
    assert np.allclose(ours.eps_train, torchs.eps_train, 1e-4) and np.allclose(ours.Q, torchs.Q)


@every_backend
def test_noisy_labels_are_fitted_exactly_where_there_are_few(backend):
    options = {"inputs": to.TrainingSet(4), "replicas": 3, "test_size": 2000, "backend": backend}
    found = fit(linear(40, 2, noise_var=0.3), to.GradientRule(1.0), 12, **options).simulation
    assert (found.eps_train[:, -1] < 1e-20).all() and (found.eps_g > 0.5).all()
    assert np.allclose(found.eps_test, found.eps_g, 0.15)


def numbers_shown(size, order, count, replicas, backend="compiled"):
    """Which row of data each replica sees, `[replicas, count]`. Row i adds i to R."""
    teacher = to.Teacher(1, activation="linear", **DOUBLE)
    student = to.Student(1, activation="linear", **DOUBLE).initialize(teacher, Q=0)
    teacher.weight.fill_(1)
    data = to.Data(torch.arange(size)[:, None].double().sqrt(), order=order)
    options = {"inputs": data, "replicas": replicas, "backend": backend}
    R = fit((student, teacher), to.Hebbian(1.0), count, count + 1, **options).simulation.R
    return R.diff("t").values.round().astype(int)


@settings(max_examples=8)
@given(st.integers(1, 70))
def test_each_epoch_shows_every_example_once(size):
    assert (numbers_shown(size, "cyclic", size + 2, 1) == np.arange(size + 2) % size).all()
    epochs = numbers_shown(size, "shuffled", 2 * size, 3)
    assert (np.sort(epochs.reshape(6, size)) == np.arange(size)).all()
    assert (epochs == numbers_shown(size, "shuffled", 2 * size, 3, "torch")).all()


def test_shuffles_are_uniform_and_independent():
    epochs = numbers_shown(5, "shuffled", 10, 6000).reshape(-1, 2, 5)
    orders = {order: i for i, order in enumerate(itertools.permutations(range(5)))}
    counts = np.bincount([orders[tuple(x)] for x in epochs.reshape(-1, 5).tolist()], minlength=120)
    assert chisquare(counts).pvalue > 6e-5
    assert chisquare(np.bincount(5 * epochs[:, 0, 0] + epochs[:, 1, 0])).pvalue > 6e-5
    first, second = numbers_shown(300, "shuffled", 2, 6000).T
    assert chisquare(np.bincount(first)).pvalue > 6e-5
    assert chisquare(np.bincount((first - second) % 300)[1:]).pvalue > 6e-5


class Stop(to.Callback):
    def on_point(self, event):
        if event.t >= 1.3:
            raise KeyboardInterrupt


def labelled(n=20, size=33, **options):
    x = torch.randn(size + 9, n, generator=torch.Generator().manual_seed(0))
    y = to.sgn(x[:, 0] * x[:, 1] + x[:, 2])
    return to.Data(x[:size], y[:size], test=(x[size:], y[size:]), **options)


@every_backend
@pytest.mark.parametrize("kind", ["set", "data"])
def test_a_run_resumes_and_goes_on_in_the_middle_of_an_epoch(kind, backend, tmp_path):
    def trainer(order="shuffled", **options):
        torch.manual_seed(0)
        student, teacher = single(20, flip_prob=0.1)
        if kind == "set":
            options["inputs"] = to.TrainingSet(33, order=order)
        teacher = teacher if kind == "set" else labelled(order=order)
        options |= {"replicas": 3, "seed": 1, "backend": backend}
        return to.Trainer(student, teacher, to.PerceptronRule(1.0), **options)

    whole = trainer().fit(4, times=9).simulation
    with pytest.raises(KeyboardInterrupt):
        trainer(log_dir=tmp_path, callbacks=[Stop()]).fit(4, times=9)
    with pytest.raises(ValueError, match=r"inputs\.order was 'shuffled' and is now 'cyclic'"):
        trainer("cyclic", log_dir=tmp_path, resume=True).fit(4, times=9)
    assert trainer(log_dir=tmp_path, resume=True).fit(4, times=9).simulation.identical(whole)
    (parts := trainer()).fit(1, times=3)
    assert np.allclose(parts.fit(4, times=7).simulation.Q, whole.Q)


@dataclass(frozen=True)
class InThrees(to.EpisodeRule):
    length = 3

    def modulation(self, s):
        return s.target


@every_backend
def test_a_group_in_batches_or_episodes_sees_the_same_stored_labels(backend):
    student, teacher = single(20, flip_prob=0.3, noise_var=0.1)
    options = {"inputs": to.TrainingSet(30, order="shuffled"), "backend": backend, "replicas": 2}
    alone = fit((copy.deepcopy(student), teacher), to.Hebbian(1.0), 3, 3, **options).simulation
    noisy = to.Student(20, noise_var=0.5)  # its own noise comes first among the random numbers
    for rule, size in ((InThrees(), 1), (to.Hebbian(1.0), 5)):
        students = copy.deepcopy({"noisy": noisy, "plain": student})
        rules = {"noisy": to.PerceptronRule(1.0), "plain": rule}
        group = fit((students, teacher), rules, 3, 3, batch_size=size, **options).simulation
        assert np.allclose(group.Q.sel(learner="plain"), alone.Q)
        assert np.array_equal(group.eps_train.sel(learner="plain"), alone.eps_train)


def class_error(output, target):
    return output.argmax(-1) != target.argmax(-1)


@every_backend
@pytest.mark.filterwarnings("ignore:.*much slower torch back end")
def test_a_head_on_data_takes_the_steps_of_sgd_and_its_errors_are_counts(backend):
    n, x = 6, torch.randn(25, 6, **DOUBLE)
    y = nn.functional.one_hot(x[:, :3].argmax(1)).double()
    student = to.Student(n, 4, head=nn.Sequential(nn.Tanh(), nn.Linear(4, 3)).double(), **DOUBLE)
    twin, rule = copy.deepcopy(student), to.GradientRule(0.5, readout_eta=0.5)
    data = to.Data(x[:17], y[:17], test=(x[17:], y[17:]), order="cyclic")
    options = {"errors": {"wrong": class_error}, "replicas": 2, "backend": backend}
    found = fit((student, data), rule, 5, **options).simulation.isel(replica=1, t=-1)
    optimizer = torch.optim.SGD(twin.parameters(), lr=0.5 / n)
    for i in np.arange(5 * n) % 17:
        optimizer.zero_grad()
        (0.5 * (twin(x[i, None]) - y[i]).square().sum()).backward()
        optimizer.step()
    assert torch.allclose(student(x), twin(x))
    for ending, rows in (("train", slice(17)), ("test", slice(17, None))):
        output = student(x[rows]).detach()
        assert np.isclose(found[f"eps_{ending}"], 0.5 * (output - y[rows]).square().sum(1).mean())
        assert found[f"wrong_{ending}"] == class_error(output, y[rows]).double().mean()
    assert not {"eps_g", "R", "R_matrix"} & set(found)


@every_order
def test_errors_on_data_are_direct_counts_with_or_without_labels(order):
    data, (student, teacher) = labelled(order=order), single(20, flip_prob=0.2)
    unlabelled = to.Data(data.x, test=data.test_x, order=order)
    for source, inputs in ((data, "gaussian"), (teacher, unlabelled)):
        found = fit((student, source), to.PerceptronRule(1.0), 3, inputs=inputs).simulation
        for name, x, y in (("eps_train", data.x, data.y), ("eps_test", data.test_x, data.test_y)):
            wrong = student(x) != (y if source is data else teacher(x))
            assert found[name][0, -1] == wrong.double().mean()


@pytest.mark.parametrize("is_data", [True, False])
def test_averaged_weights_are_tested_on_the_examples_of_eps_test(is_data):
    n, rate, x = 6, 1.5, torch.randn(9, 6, **DOUBLE)
    student, teacher = linear(n, **DOUBLE)
    weight = average = student.weight.detach().clone()
    shown, tested = (x[:5], x[5:]) if is_data else (x[:1], x[:1])
    for row in shown[np.arange(2 * n) % len(shown)]:
        average = average + rate / n * (weight - average)
        weight = weight + 0.3 / n * (teacher.weight - weight) @ row[:, None] * row
    data = to.Data(shown, test=tested, order="cyclic")
    inputs = data if is_data else lambda count, _: shown.expand(count, n)
    errors = {"gap": lambda output, target: (output - target).abs().sum(-1)}
    options = {"inputs": inputs, "errors": errors, "test_size": 5, "backend": "torch"}
    result = fit((student, teacher), to.Averaged(to.GradientRule(0.3), rate), 2, 2, **options)
    found, gaps = result.simulation.isel(t=-1), tested @ (average - teacher.weight).T
    assert np.allclose(found.eps_average, 0.5 * gaps.square().sum(1).mean())
    assert np.allclose(found.gap_average, gaps.abs().sum(1).mean())


def test_large_labels_are_no_divergence():
    x = torch.randn(50, 5)
    data = to.Data(x, 1e7 * x[:, 0])
    student = to.Student(5, activation="linear").initialize(data, Q=0)
    found = fit((student, data), to.GradientRule(0.5), 60, observe={"q": lambda o: o.Q[..., 0, 0]})
    assert found.simulation.q[0, -1] == pytest.approx(1e14, rel=1e-4)


def test_a_sweep_over_sizes_and_orders_logs_both_errors_on_one_chart(tmp_path):
    def build(size, order):
        inputs = to.TrainingSet(size, order=order)
        return to.Trainer(*single(20), to.Hebbian(1.0), inputs=inputs, replicas=2)

    result = to.sweep(build, {"size": [10, 40], "order": ORDERS[1:]}, t_max=2, times=3, seed=0)
    assert result.simulation.eps_train.sizes == {"size": 2, "order": 2, "replica": 2, "t": 3}
    logged = fit((to.Student(20), labelled()), to.Hebbian(1.0), log_dir=tmp_path)
    assert {"eps_train", "eps_test"} <= set(read_scalars(logged.log_dir / "simulation"))
    layouts = [str(x) for x in read_events(logged.log_dir / "simulation") if "custom_" in str(x)]
    assert len(layouts) == 1 and "eps_train" in layouts[0] and "eps_test" in layouts[0]
    assert to.load(logged.log_dir).simulation.identical(logged.simulation)


def test_a_replica_has_the_same_set_with_any_threads_points_and_other_replicas():
    problem, threads = single(20, flip_prob=0.1), torch.get_num_threads()

    def run(count, replicas, times):
        torch.set_num_threads(count)
        options = {"inputs": to.TrainingSet(33, order="shuffled"), "replicas": replicas}
        found = fit(copy.deepcopy(problem), to.PerceptronRule(1.0), 2, times, **options).simulation
        return found.isel(replica=slice(3), t=-1)

    try:
        assert run(2, 3, 41).identical(run(1, 5, 1))
    finally:
        torch.set_num_threads(threads)


def test_the_theory_restarts_from_readouts_that_differ_between_the_replicas():
    """Each set is one example, whose label the replica's bias learns. The weights stay 0."""
    teacher = to.Teacher(400, activation="linear", orthonormal=True)
    student = to.Student(400, head=to.Bias(0.0)).initialize(teacher, Q=0)
    rule = to.GradientRule(0.0, readout_eta=1.0)
    trainer = to.Trainer(student, teacher, rule, inputs=to.TrainingSet(1), replicas=4, seed=0)
    biases = trainer.fit(3, times=2).simulation.readout.values[:, -1, 0]
    result = trainer.fit(3.5, times=[3.5], inputs="gaussian")
    assert result.theory.eps_g[-1].item() == pytest.approx(
        (1 + np.mean(biases**2) / np.e) / 2, 1e-3
    )
