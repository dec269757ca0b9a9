"""`Student.initialize` from overlaps, judged by the products of the rows that it writes."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchonline as to
from torchonline.models.perceptron import orthonormal_rows

DOUBLE = {"dtype": torch.float64}


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def overlaps(student, teacher):
    rows = student.weight.detach().double()
    return (rows @ teacher.weight.double().T).numpy(), (rows @ rows.T).numpy()


@given(
    seed=st.integers(0, 10**6),
    units=st.integers(1, 4),
    teacher_units=st.integers(1, 4),
    free=st.integers(0, 4),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    repeats_a_row=st.booleans(),
)
def test_the_overlaps_of_any_rows_are_reproduced(
    seed, units, teacher_units, free, dtype, repeats_a_row
):
    random, size = np.random.default_rng(seed), 12
    teacher = to.Teacher(size, teacher_units, generator=seeded(seed), dtype=dtype)
    teacher.weight.mul_(torch.tensor(10 ** random.uniform(-2, 2, (teacher_units, 1))))
    if repeats_a_row:
        teacher.weight[-1] = teacher.weight[0]
    truth = teacher.weight.double().numpy()
    norms = np.linalg.norm(truth, axis=1)
    basis = np.vstack([truth / norms[:, None], random.normal(size=(free, size)) / size**0.5])
    rows = 10 ** random.uniform(-2, 2, (units, 1)) * random.normal(size=(units, len(basis))) @ basis
    R, Q, lengths = rows @ truth.T, rows @ rows.T, np.linalg.norm(rows, axis=1)

    student = to.Student(size, units, generator=seeded(seed + 1), dtype=dtype)
    placed_R, placed_Q = overlaps(student.initialize(teacher, R=R, Q=Q), teacher)
    rounding = 1e-6 if dtype == torch.float32 else 1e-11
    assert abs((placed_R - R) / np.outer(lengths, norms)).max() < rounding
    assert abs((placed_Q - Q) / np.outer(lengths, lengths)).max() < rounding


def test_each_unit_takes_its_own_cosine_and_length():
    teacher = to.Teacher(30, 3, orthonormal=True, **DOUBLE)
    cosines, squares = np.array([0.3, -1.0, 0.0]), np.array([4.0, 0.25, 2.0])
    student = to.Student(30, 3, **DOUBLE).initialize(teacher, list(cosines), torch.tensor(squares))
    R, Q = overlaps(student, teacher)
    assert np.allclose(R, np.diag(cosines * squares**0.5), atol=1e-14)
    assert np.allclose(Q, np.diag(squares), atol=1e-14)


def test_cosines_go_with_a_matrix_Q_and_a_matrix_R_with_lengths():
    teacher, student = to.Teacher(30, 2, orthonormal=True, **DOUBLE), to.Student(30, 2, **DOUBLE)
    R, Q = overlaps(student.initialize(teacher, 0.5, [[4, 0.7], [0.7, 1]]), teacher)
    assert np.allclose(R, [[1, 0], [0, 0.5]]) and np.allclose(Q, [[4, 0.7], [0.7, 1]])
    R, Q = overlaps(student.initialize(teacher, R=[[0.5, 0.1], [0.2, 0.3]], Q=[1, 2]), teacher)
    assert np.allclose(R, [[0.5, 0.1], [0.2, 0.3]])
    assert np.allclose(Q, [[1, 0.13], [0.13, 2]])  # 0.13 is R Rᵀ: the rests are orthogonal


def test_the_rest_is_orthogonal_to_an_ensembles_members():
    truth = to.Teacher(30, **DOUBLE)
    teachers = to.EnsembleTeachers(truth, count=3, cosine=0.7, mutual_cosine=0.49)
    student = to.Student(30, 2, **DOUBLE).initialize(teachers, R=[[0], [0]], Q=[[1, 0.5], [0.5, 1]])
    assert (student.weight @ teachers.weight.flatten(0, 1).T).abs().max() < 1e-14


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_teachers_own_overlaps_give_the_teacher_with_no_room_to_spare(dtype):
    teacher = to.Teacher(3, 3, dtype=dtype)
    T = teacher.weight @ teacher.weight.T
    student = to.Student(3, 3, dtype=dtype).initialize(teacher, R=T, Q=T)
    assert torch.allclose(student.weight, teacher.weight, atol=1e-5)


@pytest.mark.parametrize(("cosine", "square"), [(0, 1), (0.3, 2.5), (-0.7, 1e-3), (1, 3), (0.5, 0)])
def test_single_numbers_draw_the_bits_of_the_first_release(cosine, square):
    teacher, generator = to.Teacher(40, 2, **DOUBLE), seeded(1)
    student = to.Student(40, 2, generator=generator, **DOUBLE)
    twin = torch.Generator().set_state(generator.get_state())
    rows = cosine * torch.nn.functional.normalize(teacher.weight, dim=1)
    if abs(cosine) < 1 and square:
        rows += (1 - cosine**2) ** 0.5 * orthonormal_rows(2, teacher.weight, twin)
    assert torch.equal(student.initialize(teacher, cosine, square).weight, square**0.5 * rows)
    assert torch.equal(generator.get_state(), twin.get_state())


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        ({"R": [[0, 0], [0.8, 0.8]]}, "unit 1 needs a Q of at least 1.28, and has 1"),
        ({"R": [[1.0001, 0], [0, 0]]}, "unit 0 needs a Q of at least 1.0002"),
        ({"Q": [[1, 2], [2, 1]]}, "positive semidefinite, but has the eigenvalue -1"),
        ({"R": [[0.9, 0], [0.9, 0]], "Q": np.eye(2)}, "eigenvalue -0.62"),
        ({"R": [[1e-3, 0], [0, 0]], "Q": [0, 1]}, "unit 0 has Q = 0"),
        ({"Q": [[1, 1e-3], [1e-3, 0]]}, "unit 1 has Q = 0"),
        ({"Q": [[1, 0.1], [0.2, 1]]}, r"symmetric, but Q\[0, 1\] = 0.1"),
        ({"Q": [1, -1]}, r"Q\[1\] must be at least 0"),
        ({"Q": [[1, 0], [0, -1]]}, r"Q\[1, 1\] must be at least 0"),
        ({"Q": [1, 1, 1]}, r"Q must be .* \[2\] or \[2, 2\]; got \[3\]"),
        ({"R_J": [0.5, 1.5]}, r"R_J\[1\] must be between -1 and 1"),
        ({"R_J": np.eye(2)}, r"R_J must be .* got \[2, 2\]"),
        ({"R": [0.1, 0.1]}, r"R must be the matrix .* got \[2\]"),
        ({"R": [[0, 0], [0, np.nan]]}, "R must hold finite numbers"),
        ({"R": np.eye(2), "R_J": 0.5}, "give one"),
    ],
)
def test_impossible_overlaps_are_refused_and_change_nothing(start, cause):
    teacher, student = to.Teacher(10, 2, orthonormal=True, **DOUBLE), to.Student(10, 2, **DOUBLE)
    before = student.weight.clone()
    with pytest.raises(ValueError, match=cause):
        student.initialize(teacher, **start)
    assert torch.equal(student.weight, before)


def test_equal_teacher_rows_cannot_have_different_overlaps():
    teacher = to.Teacher(10, 2)
    teacher.weight[1] = teacher.weight[0]
    with pytest.raises(ValueError, match="linearly dependent"):
        to.Student(10).initialize(teacher, R=[[0.1, 0.2]])


def test_only_the_directions_that_Q_needs_must_fit():
    teacher, student = to.Teacher(2, **DOUBLE), to.Student(2, 3, **DOUBLE)
    assert np.allclose(overlaps(student.initialize(teacher, Q=np.ones((3, 3))), teacher)[1], 1)
    with pytest.raises(ValueError, match="no room for 3 directions"):
        student.initialize(teacher, Q=np.eye(3))
