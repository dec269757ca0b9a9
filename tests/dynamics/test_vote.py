"""The majority's error against exact geometry, one-dimensional integrals and counted votes."""

import numpy as np
import pytest
import torch
from scipy import integrate, special

import torchonline as to
from torchonline.dynamics.majority import majority_error


def of_gram(gram):
    """The teacher is row 0."""
    return majority_error(gram[..., 1:, 1:], gram[..., 0, 0], gram[..., 0, 1:])


def of_rows(rows):
    return of_gram(rows @ rows.mT)


def wrong(signs):
    return (1 - signs[:, 0] * np.sign(signs[:, 1:].sum(1))) / 2


def in_a_plane(angles):
    """The rows cut the circle of inputs into arcs, on each of which every sign is fixed."""
    cuts = np.sort(np.r_[angles + np.pi / 2, angles - np.pi / 2] % (2 * np.pi))
    arcs = np.diff(cuts, append=cuts[0] + 2 * np.pi)
    return arcs @ wrong(np.sign(np.cos((cuts + arcs / 2)[:, None] - angles))) / (2 * np.pi)


def with_a_shared_field(loadings):
    """Given the one field z that the rows share, their signs are independent."""

    def given(z):
        teacher, *voters = special.ndtr(loadings * z / np.sqrt(1 - loadings**2))
        counts = np.ones(1)
        for voter in voters:
            counts = np.convolve(counts, [1 - voter, voter])
        up = counts @ (1 + np.sign(2 * np.arange(len(counts)) - len(voters))) / 2
        return (up * (1 - teacher) + (1 - up) * teacher) * np.exp(-z * z / 2)

    gram = np.outer(loadings, loadings)
    np.fill_diagonal(gram, 1)
    half = integrate.quad(given, 0, 9, points=[1e-3, 1e-2, 0.1, 1], epsabs=1e-11, limit=200)[0]
    return gram, half * (2 / np.pi) ** 0.5


def assert_within_stated_error(gram, exact):
    value, error = of_gram(gram)
    assert abs(value - exact) <= error <= (1e-5 if len(gram) <= 5 else 0.05)


@pytest.mark.parametrize("voters", [1, 2, 3, 4, 5, 6, 11])
def test_rows_in_a_plane_from_nearly_parallel_to_opposed(voters):
    random = np.random.default_rng(voters)
    for spread in np.geomspace(1e-6, 3, 20):
        angles = spread * random.normal(size=1 + voters)
        assert_within_stated_error(np.cos(angles[:, None] - angles), in_a_plane(angles))


@pytest.mark.parametrize("voters", [3, 4, 5, 8])
def test_rows_that_share_one_field(voters):
    random = np.random.default_rng(voters)
    for spread in (0.003, 0.3, 1, 3):
        loadings = np.cos(spread * random.uniform(0.2, 1, 1 + voters))
        assert_within_stated_error(*with_a_shared_field(loadings))


@pytest.mark.parametrize("voters", [5, 6, 21])
def test_many_voters_are_exact_if_alike_and_close_if_nearly_so(voters):
    loadings = np.r_[0.9, np.full(voters, 0.8)]
    gram, exact = with_a_shared_field(loadings)
    value, error = of_gram(gram)
    assert abs(value - exact) <= error < 1e-6
    gram, exact = with_a_shared_field(loadings + np.linspace(-0.02, 0.02, 1 + voters))
    value, error = of_gram(gram)
    assert abs(value - exact) <= error < 2e-3


@pytest.mark.parametrize("voters", [2, 3, 4, 7])
def test_rows_of_any_length_against_counted_votes(voters):
    random = np.random.default_rng(voters)
    rows = (random.normal(size=(1 + voters, 9)) + 0.7) * random.lognormal(0, 3, (1 + voters, 1))
    counted = wrong(np.sign(random.normal(size=(10**6, 9)) @ rows.T))
    value, error = of_rows(rows)
    assert abs(value - counted.mean()) < 4 * counted.std() / 1000 + error


@pytest.mark.parametrize(
    ("rows", "exact"),
    [
        ([[1, 0], [1, 0], [2, 0], [3, 0]], 0),
        ([[1, 0], [-1, 0], [-2, 0], [-3, 0]], 1),
        ([[1, 0], [1, 0], [1, 0], [0, 1]], 0),  # two perfect voters outvote the third
        ([[1, 0], [0, 1], [0, -1], [1, 1]], 0.25),  # two cancel
        ([[1, 0], [1, 0], [-1, 0]], 0.5),  # always a tie
        ([[1, 0], [0, 0], [0, 0], [0, 0]], 0.5),  # a zero row answers +1
        ([[1, 0], [0, 0], [0, 0], [1, 0]], 0.5),
        ([[1, 0], [0, 0], [1, 0], [1, 0]], 0),
        ([[0, 0], [0, 0], [1, 0], [0, 1]], 0.25),
        ([[1, 0]] + [[1, 1]] * 5, 0.25),
        ([[1, 0]] + [[1, 0]] * 6, 0),
        ([[1, 0]] + [[-1, 0]] * 5, 1),
        ([[1, 0]] + [[0, 0]] * 5, 0.5),
        ([[1, 0]] + [[1, 0], [-1, 0]] * 3, 0.5),
    ],
)
def test_degenerate_rows(rows, exact):
    rows = np.array(rows, float)
    assert_within_stated_error(rows @ rows.T, exact)


@pytest.mark.parametrize("voters", [3, 5])
def test_a_value_depends_on_neither_its_batch_nor_any_generator(voters):
    rows = np.random.default_rng(0).normal(size=(3, 7, 1 + voters, 8)) + 1
    gram = rows @ rows.mT
    gram[1, 2, 1, 1], gram[2, 0, 0, 1] = np.inf, np.nan
    before = torch.get_rng_state()
    together = of_gram(gram)[0]
    alone = [[of_gram(one)[0] for one in row] for row in gram]
    assert np.array_equal(together, alone, equal_nan=True)
    assert np.argwhere(np.isnan(together)).tolist() == [[1, 2], [2, 0]]
    assert torch.equal(torch.get_rng_state(), before)


def test_a_large_vote_states_its_error(tmp_path):
    teacher, students = to.Teacher(6), {name: to.Student(6) for name in "abcde"}
    trainer = to.Trainer(students, teacher, to.Hebbian(1), vote=list(students), log_dir=tmp_path)
    rows = torch.cat([x.weight.detach() for x in (teacher, *students.values())]).double().numpy()
    counted = wrong(np.sign(np.random.default_rng(0).normal(size=(10**6, 6)) @ rows.T))
    result = trainer.fit(1, times=2)
    for curves in (result.simulation.isel(replica=0), result.theory):
        start = curves.isel(t=0)
        assert 1e-6 < start.eps_vote_error < 0.02
        assert (
            abs(start.eps_vote - counted.mean()) < start.eps_vote_error + 4 * counted.std() / 1000
        )
    assert result.theory.error_estimate >= result.theory.eps_vote_error.max()
