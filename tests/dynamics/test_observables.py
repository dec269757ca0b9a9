import itertools
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from problems import assert_mean, fit, single
from scipy import special

import torchonline as to
from torchonline.dynamics.building import build_model
from torchonline.dynamics.config import Config
from torchonline.dynamics.description import describe_student, describe_task
from torchonline.dynamics.errors import generalisation_error
from torchonline.dynamics.measures import measure
from torchonline.dynamics.state import State
from torchonline.models.activations import activate

NAMED = ["sign", "linear", "erf", "relu"]


def at_start(student, teacher, **options):
    still = to.Hebbian(0.0)
    return fit((student, teacher), still, 0, backend="torch", **options).simulation.isel(
        replica=0, t=0
    )


@pytest.mark.parametrize(
    ("ours", "theirs"), list(itertools.product([*NAMED, torch.tanh], repeat=2))
)
def test_a_committees_error_against_sampled_inputs(ours, theirs):
    teacher = to.Teacher(6, 2, activation=theirs, readout=[1.0, -0.5])
    student = to.Student(6, 3, activation=ours, readout="mean")
    x = torch.randn(200_000, 6)
    errors = 0.5 * (teacher(x) - student(x)).detach().square()[:, 0]
    assert_mean(errors.double(), at_start(student, teacher).eps_g)


@pytest.mark.parametrize(
    ("ours", "theirs"), [("sign", "sign"), ("linear", "sign"), ("relu", "erf")]
)
def test_several_outputs_against_sampled_inputs(ours, theirs):
    teacher, student = to.Teacher(6, 3, activation=theirs), to.Student(6, 3, activation=ours)
    x = torch.randn(200_000, 6)
    gap = (teacher(x) - student(x)).detach().double()
    errors = (gap != 0).double().mean(1) if ours == theirs else 0.5 * gap.square().sum(1)
    assert_mean(errors, at_start(student, teacher).eps_g)


@given(
    st.sampled_from(NAMED),
    st.sampled_from(NAMED),
    st.sampled_from([0, 0.3, 4]),
    st.floats(-0.999, 0.999),
)
def test_closed_forms_equal_quadrature(g, h, Q, cosine):
    def error(spelt):
        teacher = to.Teacher(3, activation=spelt(h), dtype=torch.float64)
        student = to.Student(3, activation=spelt(g), dtype=torch.float64)
        task = describe_task({"student": student.initialize(teacher, cosine, Q)}, teacher)
        state = State(*task.span.split(student.weight.detach()[None]), np.empty((1, 0)))
        return generalisation_error(
            describe_student(student), state, task.teacher, task.teacher_coordinates
        )

    seed = torch.get_rng_state()
    expected = error(str)
    torch.set_rng_state(seed)
    assert error(lambda name: partial(activate, name)) == pytest.approx(expected, rel=1e-8)


def test_overlaps_equal_plain_dot_products():
    truth = to.Teacher(30, 2, dtype=torch.float64)
    teachers, student = to.EnsembleTeachers(truth, 3, [0.9, 0.5, 0.1]), to.Student(30, 2).double()
    weight = student.weight.detach().clone()
    got, cosine = at_start(student, teachers), torch.nn.functional.cosine_similarity
    assert np.allclose(got.R_matrix, (weight @ truth.weight.T).numpy())
    assert np.allclose(got.Q_matrix, (weight @ weight.T).numpy())
    assert np.allclose(got.R_BJ, cosine(weight, teachers.weight, -1).mean(1).numpy())
    assert np.isclose(got.R_J, cosine(weight, truth.weight).mean().item())
    assert np.isclose(got.l, weight.norm(dim=1).mean().item())


@pytest.mark.parametrize(("activation", "expected"), [("sign", 1e-12 / np.pi), ("linear", 0.5e-24)])
def test_tiny_errors_keep_their_digits(activation, expected):
    teacher = to.Teacher(9, activation=activation, dtype=torch.float64)
    student = to.Student(9, activation=activation, dtype=torch.float64)
    teacher.weight.copy_(torch.eye(9)[0])
    student.weight.data = teacher.weight + 1e-12 * torch.eye(9).double()[1]
    assert at_start(student, teacher).eps_g == pytest.approx(expected, rel=1e-6, abs=0)


@pytest.mark.parametrize("activation", [*NAMED, torch.tanh])
@pytest.mark.parametrize("readout", [None, "sum"])
def test_a_student_equal_to_its_teacher_has_no_error(activation, readout):
    teacher, student = (
        kind(20, 3, activation=activation, readout=readout) for kind in (to.Teacher, to.Student)
    )
    student.weight.data = teacher.weight.clone()
    assert 0 <= at_start(student, teacher).eps_g < 1e-7


@pytest.mark.parametrize("activation", [*NAMED, torch.tanh, torch.nn.Hardtanh()])
@pytest.mark.parametrize("units", [1, 9])
def test_a_value_does_not_depend_on_its_batch(activation, units):
    teachers = to.EnsembleTeachers(to.Teacher(90, units, activation=activation), 3, 0.7)
    student = to.Student(90, units, activation=activation)
    model = build_model(Config(student, teachers, to.Hebbian(0)))
    state = State(*model.span.split(torch.randn(11, 1, units, 90) / 9), np.empty((11, 1, 0)))
    together = measure(model, state)
    for part in (slice(0, 1), slice(10, 11), slice(3, 10)):
        for name, value in measure(model, state[part]).items():
            assert np.array_equal(value, together[name][part]), name


@pytest.mark.parametrize("cosine", [-0.9, 0, 0.5, 0.999, 0.999999])
def test_a_jump_away_from_zero(cosine):
    student, teacher = single(9, activation=lambda u: (u > 0.5).double(), dtype=torch.float64)
    exact = 2 * special.owens_t(0.5, ((1 - cosine) / (1 + cosine)) ** 0.5)
    assert at_start(student.initialize(teacher, cosine), teacher).eps_g == pytest.approx(
        exact, rel=1e-5
    )


@pytest.mark.parametrize(
    "activation",
    [torch.nn.Hardtanh(), torch.nn.PReLU(), torch.nn.Softshrink(0.3), lambda u: (u**3 > u) * 1.0],
)
@pytest.mark.parametrize(("cosine", "Q"), [(0.5, 2), (0.9999, 1), (0, 0)])
def test_kinks_anywhere_against_sampled_inputs(activation, cosine, Q):
    student, teacher = single(2, activation=activation)
    student.initialize(teacher, cosine, Q)
    x = torch.randn(1_000_000, 2)
    errors = 0.5 * (teacher(x) - student(x)).detach().double().square()[:, 0]
    assert_mean(errors, at_start(student, teacher).eps_g, floor=1e-9)
