import math
import os
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from problems import run_python
from torch.nn.functional import normalize

import torchonline as to


def cosines(teachers):
    members = normalize(teachers.weight.double(), dim=-1).transpose(0, 1)
    truth = normalize(teachers.truth.weight.double(), dim=-1)
    return (members * truth[:, None]).sum(-1).numpy(), (members @ members.mT).numpy()


def test_sgn_is_positive_at_zero():
    assert to.sgn(torch.tensor([-2.0, -0.0, 0.0, 3.0])).tolist() == [-1, 1, 1, 1]


def test_weights_are_a_buffer_in_a_teacher_and_a_parameter_in_a_student():
    teacher, student = to.Teacher(20_000, 3), to.Student(20_000, 3)
    assert not list(teacher.parameters())
    assert list(dict(student.named_parameters())) == ["weight"]
    assert set(student.state_dict()) == {"weight", "examples_seen"}
    assert teacher.weight.square().sum(1).tolist() == pytest.approx(
        [1] * 3, abs=4 * (2 / 2e4) ** 0.5
    )
    assert student.double().weight.dtype == torch.float64


@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        ("sign", [1, -1]),
        ("linear", [0.5, -2]),
        ("relu", [0.5, 0]),
        ("erf", [math.erf(0.5 / 2**0.5), math.erf(-(2**0.5))]),
        (torch.tanh, [math.tanh(0.5), math.tanh(-2)]),
    ],
)
@pytest.mark.parametrize(
    ("readout", "mix"),
    [(None, np.eye(2)), ("sum", [[1, 1]]), ("mean", [[0.5, 0.5]]), ([2, -1], [[2, -1]])],
)
def test_forward_is_free_of_noise(activation, expected, readout, mix):
    teacher = to.Teacher(2, 2, activation=activation, readout=readout, noise_var=9.0)
    teacher.weight.copy_(torch.eye(2))
    assert teacher(torch.tensor([0.5, -2.0])).tolist() == pytest.approx(
        np.dot(mix, expected), abs=1e-6
    )


@pytest.mark.parametrize("size", [2e3, np.int64(2000), np.float32(2000), torch.tensor(2000)])
def test_sizes_as_people_write_them(size):
    assert to.Student(size, np.int32(2)).weight.shape == (2, 2000)


def test_a_generator_decides_alone():
    before = torch.get_rng_state()
    first, second = (to.Teacher(9, generator=torch.Generator().manual_seed(4)) for _ in range(2))
    assert torch.equal(first.weight, second.weight)
    assert torch.equal(before, torch.get_rng_state())


@given(st.floats(-1, 1), st.floats(0, 9), st.integers(1, 3))
def test_initialize_sets_exact_overlaps(cosine, Q, units):
    truth = to.Teacher(40, units, dtype=torch.float64)
    teachers = to.EnsembleTeachers(truth, 3, 0.7)
    weight = (
        to.Student(40, units, dtype=torch.float64).initialize(teachers, cosine, Q).weight.detach()
    )
    along = cosine * Q**0.5 * normalize(truth.weight, dim=1)
    rest = weight - along
    assert (rest @ rest.T).numpy() == pytest.approx(Q * (1 - cosine**2) * np.eye(units), abs=1e-9)
    assert (rest @ torch.cat([truth.weight, *teachers.weight]).T).abs().max() < 1e-12


def test_initialize_draws_an_unbiased_direction():
    teacher = to.Teacher(3)
    firsts = [to.Student(3).initialize(teacher).weight[0, 1].item() > 0 for _ in range(400)]
    assert abs(np.mean(firsts) - 0.5) < 4 * 0.5 / 20


@given(st.integers(1, 12), st.floats(-1, 1), st.sampled_from([0, 0.3, 0.8, 1]), st.integers(1, 2))
def test_exact_members_anywhere_in_the_feasible_region(count, cosine, position, units):
    lowest = (count * cosine**2 - 1) / (count - 1) if count > 1 else 0
    q = lowest + position * (1 - lowest)
    truth = to.Teacher(14, units, dtype=torch.float64)
    teachers = to.EnsembleTeachers(truth, count, cosine, q)
    to_truth, mutual = cosines(teachers)
    assert to_truth == pytest.approx(cosine, abs=1e-7)
    assert np.allclose(mutual, np.where(np.eye(count), 1, q), atol=1e-7)
    assert torch.allclose(teachers.weight.norm(dim=-1), truth.weight.norm(dim=-1))
    assert teachers(torch.zeros(5, 14).double()).shape == (5, count, units)


def test_non_uniform_members():
    truth, q = to.Teacher(50), [[1, 0.5, 0.3], [0.5, 1, 0.2], [0.3, 0.2, 1]]
    to_truth, mutual = cosines(to.EnsembleTeachers(truth, 3, [0.9, 0.6, 0.3], q))
    assert np.allclose(to_truth, [0.9, 0.6, 0.3], atol=1e-6)
    assert np.allclose(mutual, q, atol=1e-6)
    assert cosines(to.EnsembleTeachers(truth, 2, [0.9, 0.5]))[1][0, 0, 1] == pytest.approx(0.45)


@pytest.mark.parametrize("q", [None, 0.49, 0.8, 1.0])
def test_sign_flips(q):
    n, truth = 200_000, to.Teacher(200_000)
    teachers = to.EnsembleTeachers(truth, 3, 0.7, q, construction="sign_flip")
    assert torch.equal(teachers.weight.abs(), truth.weight.abs().expand(3, -1, -1))
    to_truth, mutual = cosines(teachers)
    assert to_truth == pytest.approx(0.7, abs=4 * (3 * 0.51 / n) ** 0.5)
    assert mutual[0, 0, 1:] == pytest.approx(q or 0.49, abs=4 * (3 / n) ** 0.5)


def test_the_named_range_is_the_feasible_one():
    truth, cosine = to.Teacher(30), [0.9, 0.7, 0.5]
    with pytest.raises(ValueError, match="feasible range") as refusal:
        to.EnsembleTeachers(truth, 3, cosine, 0.99)
    low, high = map(
        float, re.search(r"is (\S+) ≤ mutual_cosine ≤ (\S+)\.$", str(refusal.value)).groups()
    )
    for inside, outside in ((low + 1e-4, low - 1e-3), (high - 1e-4, high + 1e-3)):
        to.EnsembleTeachers(truth, 3, cosine, inside)
        with pytest.raises(ValueError, match="feasible range"):
            to.EnsembleTeachers(truth, 3, cosine, outside)


def members(*arguments, n=30, **options):
    return to.EnsembleTeachers(to.Teacher(n), *arguments, **options)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: members(10, 0.7, 0.1), r"mutual_cosine=0.1.*0.433333 ≤ mutual_cosine ≤ 1"),
        (lambda: members(3, 0.7, 1.2), "feasible range"),
        (lambda: members(10, 0.7, 0.45, construction="sign_flip"), "0.49 ≤.*construction='exact'"),
        (lambda: members(2, 0.9, [[1, -0.9], [-0.9, 1]]), "positive semidefinite"),
        (lambda: members(2, 0.5, [[1, 0.2], [0.3, 1]]), "symmetric"),
        (lambda: members(3, [0.5, 0.5]), "one for each of the 3 members"),
        (lambda: members(3, 1.5), "cosine must be between -1 and 1, got 1.5"),
        (lambda: members(3, float("nan")), "cosine must hold finite"),
        (lambda: members(0, 0.7), "count must be a whole number of at least 1, got 0"),
        (lambda: members(9, 0.7, n=5), "in_features of at least 10"),
        (
            lambda: members(3, 0.7, order="randm"),
            "'cyclic', 'random'; got 'randm'. Did you mean 'random'",
        ),
        (lambda: to.Teacher(10.5), "in_features must be a whole number"),
        (lambda: to.Teacher("10"), "in_features must be a whole number, got '10'"),
        (lambda: to.Teacher(9, activation="sgn"), "'sign', 'linear', 'erf', 'relu'"),
        (lambda: to.Teacher(9, activation=lambda u: u.softmax(-1)), "elementwise"),
        (lambda: to.Teacher(9, activation=torch.nn.Tanh), r"pass Tanh\(\)"),
        (lambda: to.Teacher(9, noise_var=-0.1), "noise_var must be at least 0, got -0.1"),
        (lambda: to.Teacher(9, flip_prob=1.5), "flip_prob must be between 0 and 1"),
        (lambda: to.Teacher(9, activation="linear", flip_prob=0.1), "use noise_var"),
        (lambda: to.Teacher(2, 3, orthonormal=True), "units ≤ in_features"),
        (lambda: to.Teacher(9, dtype=torch.float16), "torch.float32 or torch.float64"),
        (lambda: to.Teacher(9, device="gpu"), "'cpu', 'cuda'"),
        (lambda: to.Teacher(1e13), "GiB"),
        (lambda: to.Student(9, 3, readout=[1, 2]), "each of the 3 units"),
        (lambda: to.Student(9, 3, readout="avg"), "'sum', 'mean'"),
        (lambda: to.Student(9).initialize(to.Teacher(8)), "in_features=8"),
        (lambda: to.Student(9).initialize(to.Teacher(9), Q=-1), "Q must be at least 0"),
        (lambda: to.Student(9, 2).initialize(to.Teacher(9), R_J=0.5), "use R_J=0"),
        (lambda: to.Student(3, 2).initialize(to.Teacher(3, 2)), "at least 4"),
        (lambda: to.Hebbian(float("nan")), "eta must be a finite number, got nan"),
        (lambda: to.SNP(0.1, -0.01), "perturbation_var must be greater than 0, got -0.01"),
        (lambda: to.DNP(0.1, 0.01, gamma=-1), "gamma must be at least 0"),
        (lambda: to.WeightDecay(0.1, to.Hebbian(1)), "wraps an instance of Rule"),
        (lambda: to.Scheduled(to.Hebbian(1), 0.5), "function of time"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        build()


FORKED = """
import os, signal, torch, torchonline as to
torch.set_num_threads(2)
torch.randn(10**6).exp().sum()  # starts the threads that a child lacks
if (child := os.fork()) == 0:
    signal.alarm(30)
    teachers = to.EnsembleTeachers(to.Teacher(10_000, 4), 2, 0.7)
    student = to.Student(10_000, 4).initialize(teachers)
    to.Trainer(student, teachers, to.Hebbian(1.0), backend="torch").fit(0.001)
    os._exit(0)
print(os.waitpid(child, 0)[1])
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")
def test_a_forked_child_builds_and_trains_large_modules():
    assert run_python(FORKED) == "0\n"


def test_apples_gpu_is_named_before_a_readout_is_copied_there_in_float64():
    class OnMps(torch.Tensor):
        device = torch.device("mps")

    student, teacher = to.Student(9, 2, readout="sum"), to.Teacher(9, 2, readout="sum")
    student.weight = torch.nn.Parameter(student.weight.detach().as_subclass(OnMps))
    with pytest.raises(ValueError, match="device mps, which cannot compute in float64"):
        to.Trainer(student, teacher, to.Hebbian(1.0))
