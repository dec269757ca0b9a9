"""eps_test and eps_train, and the errors of binary inputs, which may have to be counted."""

import contextlib
import copy

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from problems import assert_mean, fit, read_scalars, single

import torchonline as to

pytestmark = pytest.mark.usefixtures("without_pictures")

STILL = to.Hebbian(1e-9)
TORCH = {"backend": "torch"}


def test_the_error_on_data_is_eps_train_and_exact_where_test_size_covers_it(tmp_path):
    (student, teacher), data = single(20), torch.randn(30, 20)
    result = fit((student, teacher), to.Hebbian(1.0), inputs=data, test_size=30, log_dir=tmp_path)
    assert "eps_test" not in result.simulation
    assert result.simulation.eps_train[0, -1] == (student(data) != teacher(data)).double().mean()
    assert "eps_train" in read_scalars(result.log_dir / "simulation")
    assert "train" in result.plot().get_ylabel()


class Called(to.Teacher):
    def forward(self, x):
        return super().forward(x)


@pytest.mark.parametrize("kind", ["binary", "data", "function", "own teacher"])
def test_each_replica_counts_on_its_own_inputs(kind):
    n, size, replicas = 100, 20, 400
    student, teacher = to.Student(n), (Called if kind == "own teacher" else to.Teacher)(n)
    student.weight.data += teacher.weight
    x = torch.randn(50_000, n) if kind == "own teacher" else torch.randn(50_000, n).sign()
    inputs = {
        "data": x,
        "function": lambda count, generator: torch.randn(count, n, generator=generator).sign(),
        "own teacher": "gaussian",
    }.get(kind, kind)
    options = {"inputs": inputs, "test_size": size, "replicas": replicas}
    got = fit((student, teacher), STILL, 0, **TORCH, **options).simulation
    counts = got["eps_train" if kind == "data" else "eps_test"].values[:, 0]
    chance = (student(x) != teacher(x)).double().mean().item()
    assert_mean(counts, chance, (chance / len(x)) ** 0.5)
    assert_mean((counts - chance) ** 2, chance * (1 - chance) / size)


def test_a_table_counts_as_its_array_and_what_is_no_number_is_refused():
    problem, data = single(4), np.random.default_rng(0).normal(size=(9, 4))

    def run(inputs):
        options = {"inputs": inputs, "test_size": 5, **TORCH}
        return fit(copy.deepcopy(problem), to.Hebbian(1.0), **options).simulation

    for table in (
        pd.DataFrame(data, range(5, 14), list("dcba")),
        xr.DataArray(data),
        np.ma.array(data),
    ):
        assert run(table).identical(run(data))
    masked = np.ma.masked_greater(data, 1)
    faults = {
        "no masked entries": masked,
        "returned must have no masked": lambda count, _: np.ma.masked_all((count, 4)),
        "real numbers": data * 1j,
        "numbers only": pd.DataFrame(data).assign(name="x").iloc[:, 1:],
        "NaN": pd.DataFrame(masked),
    }
    for cause, inputs in faults.items():
        with pytest.raises((TypeError, ValueError), match=cause):
            run(inputs)


@pytest.mark.parametrize("name", ["a\0b", "\udc80"])
def test_a_name_that_cannot_be_stored_is_refused_before_training(name):
    student, teacher = single(4)
    for call in (
        lambda: to.Trainer({name: student}, teacher, STILL),
        lambda: to.Trainer(student, teacher, STILL, watch={name: teacher}),
        lambda: to.theory.solve({name: student}, teacher, STILL, [1]),
    ):
        with pytest.raises(ValueError, match="cannot store"):
            call()


def with_weights(network, *parts):
    """The first weights are these, and the rest 0."""
    row = torch.cat([torch.as_tensor(part, dtype=torch.float32).flatten() for part in parts])
    network.weight.data.zero_()[0, : len(row)] = row / row.norm()
    return network


def near(teacher, change):
    student = to.Student(teacher.in_features, activation=teacher.activation)
    student.weight.data = teacher.weight + change
    return student, teacher


def binary(problem, rule=STILL, t_max=0.125, **options):
    return fit(problem, rule, t_max, 2, inputs="binary", theory="auto", **TORCH, **options)


N = 400
NOT_GAUSSIAN = {
    "weights of the teacher": lambda: (to.Student(N), with_weights(to.Teacher(N), [1, 1, 1])),
    "few weights of the teacher": lambda: (
        to.Student(N),
        with_weights(to.Teacher(N), [20], torch.randn(N - 1)),
    ),
    "too few weights": lambda: single(8),
    "weights of the student": lambda: (with_weights(to.Student(N), [1, 2]), to.Teacher(N)),
    "differs from the teacher in too few": lambda: near(to.Teacher(N), 0.1 * torch.eye(N)[0]),
    "on a lattice": lambda: near(with_weights(to.Teacher(N), [1] * 20), 0.01 * torch.randn(N)),
}


@pytest.mark.parametrize("cause", NOT_GAUSSIAN)
def test_binary_inputs_without_gaussian_fields_have_only_eps_test(cause):
    student, teacher = NOT_GAUSSIAN[cause]()
    with pytest.raises(to.theory.NoTheory, match=cause):
        to.theory.solve(student, teacher, STILL, [1], inputs="binary")
    with pytest.warns(UserWarning, match=f"NaN for eps_g where .*{cause}"):
        result = binary((student, teacher), test_size=10)
    assert result.simulation.eps_g.isnull().all() and result.simulation.eps_test.notnull().all()
    assert result.theory is None and cause in result.theory_note
    assert "test" in result.plot().get_ylabel()


@pytest.mark.parametrize("angle", [1.0, 0.25, 0.03])
def test_a_dense_teacher_of_signs_has_eps_g_until_its_lattice_shows(angle):
    teacher = with_weights(to.Teacher(N), torch.randn(N).sign())
    student = to.Student(N).initialize(teacher, np.cos(angle))
    with pytest.warns(match="lattice") if angle < 0.1 else contextlib.nullcontext():
        result = binary((student, teacher), t_max=0, replicas=64, test_size=1000)
    counted, gaussian = result.simulation.eps_test.values[:, 0], angle / np.pi
    assert result.theory.eps_g == pytest.approx(gaussian, rel=1e-3)
    if angle < 0.1:
        assert result.simulation.eps_g.isnull().all() and counted.mean() > 1.5 * gaussian
    else:
        assert_mean(counted, result.simulation.eps_g[0, 0], 0.025 * gaussian / 4)


def test_linear_units_keep_eps_g_and_the_theory_of_a_linear_rule():
    teacher = with_weights(to.Teacher(100, activation="linear"), [1])
    problem = to.Student(100, activation="linear"), teacher
    result = binary(copy.deepcopy(problem), to.GradientRule(0.5), 1, replicas=64, test_size=200)
    assert_mean(result.simulation.eps_test - result.simulation.eps_g, 0)
    assert_mean(result.simulation.eps_g, result.theory.eps_g, 0.5 / 100)
    other = binary(problem, to.PerceptronRule(0.5))
    assert other.simulation.eps_g.notnull().all() and "few weights" in other.theory_note


class KeepsOneWeight(to.WeightRule):
    def update(self, weight, x, s, state):
        return -weight * (torch.arange(weight.shape[-1]) > 0), state


def test_only_the_errors_of_sparse_rows_are_missing():
    sparse = with_weights(to.Teacher(N), [1])
    with pytest.warns(UserWarning, match="NaN for eps_g where too few weights of the student"):
        got = binary(single(N), KeepsOneWeight()).simulation
    assert got.eps_g.isnull().values.tolist() == [[False, True]]

    students = {"dense": to.Student(N), "sparse": with_weights(to.Student(N), [1])}
    options = {"watch": {"dense": to.Teacher(N), "sparse": sparse}, "vote": list(students)}
    with pytest.warns(UserWarning, match="too few weights"):
        got = binary((students, to.Teacher(N)), **options).simulation.isel(replica=0, t=0).isnull()
    assert got.eps_g.values.tolist() == [False, True] and got.eps_vote and got.eps_mean
    assert got.eps_watch.values.tolist() == [[False, True], [True, True]]

    members = to.EnsembleTeachers(to.Teacher(N), 2, 0.7)
    members.weight[1] = sparse.weight
    result = binary((to.Student(N), members))
    assert result.simulation.eps_g.notnull().all() and "a member" in result.theory_note
