"""A network that answers only ±1 is measured by its chance of disagreeing, however it is spelt."""

import copy

import numpy as np
import pytest
import torch
from problems import assert_mean, fit, single

import torchonline as to

STILL = to.Hebbian(1e-9)


def wedge(y):
    return to.sgn(y * (y * y - 0.25))


def masked(u):
    answers = torch.ones_like(u)
    answers[u < 0.3] = -1
    return answers


def at_start(student, teacher, **options):
    return fit((student, teacher), STILL, 0, backend="torch", **options).simulation.isel(t=0)


def mistakes(student, teacher, x):
    with torch.no_grad():
        return (1 - student(x) * teacher(x)).double().mean(1) / 2


SHAPES = {
    "torch.sign": {"activation": torch.sign},
    "where": {"activation": lambda u: torch.where(u > 0, -1.0, 1.0)},
    "two comparisons": {"activation": lambda u: (u > 0).double() - (u <= 0).double()},
    "straight through": {"activation": lambda u: u + (u.sign() - u).detach()},
    "wedge": {"activation": wedge},
    "mask": {"activation": masked},
    "square wave": {"activation": lambda u: torch.sign(torch.sin(5 * u))},
    "readout": {"readout": [-1.0]},
    "one unit of two": {"units": 2, "activation": lambda u: 4.0 * (u > 1) - 2, "readout": [0, 0.5]},
    "two outputs": {"units": 2, "activation": lambda u: torch.sign(u.abs() - 1)},
}


@pytest.mark.parametrize("name", SHAPES)
def test_every_error_is_the_chance_of_disagreeing(name):
    teacher, other, student = (x(5, **SHAPES[name]) for x in (to.Teacher, to.Teacher, to.Student))
    student.weight.data = teacher.weight + 0.3 * student.weight.data
    got = at_start(student, teacher, watch={"other": other}, replicas=40, test_size=500)
    x = torch.randn(100_000, 5)
    assert_mean(mistakes(student, teacher, x), got.eps_g[0])
    assert_mean(mistakes(student, other, x), got.eps_watch[0])
    assert_mean(got.eps_test, got.eps_g[0])

    labels = torch.tensor([[1.0], [-1], [1]]).expand(3, student(x).shape[1])
    clusters = to.Clusters(torch.randn(3, 5), labels)
    x, y = clusters.sample(100_000)
    assert_mean(mistakes(student, lambda _: y, x.float()), at_start(student, clusters).eps_g[0])


@pytest.mark.parametrize(
    "activation",
    [
        lambda u: u.sign() * (u.abs() > 1e-6),
        lambda u: torch.tanh(1e6 * u),
        lambda u: torch.sign(u.abs() - u) + 0.0,
    ],
)
def test_what_only_comes_near_signs_is_a_regression(activation):
    student, teacher = single(5, activation=activation)
    x = torch.randn(100_000, 5)
    squares = (student(x) - teacher(x)).detach().double()[:, 0] ** 2
    assert_mean(squares / 2, at_start(student, teacher).eps_g[0])
    with pytest.raises(ValueError, match="use noise_var"):
        to.Teacher(5, activation=activation, flip_prob=0.1)


@pytest.mark.parametrize(
    "head",
    [
        lambda u: torch.sign(((u + 2) ** 2) ** 0.5 + (u + 2)) * to.sgn(u),
        lambda u: torch.sign(u - u[:, :1]),
    ],
)
def test_a_head_whose_sign_is_0_by_more_than_a_tie_is_a_regression(head):
    student, teacher = single(5, units=2, head=head)
    x = torch.randn(100_000, 5)
    squares = ((student(x) - teacher(x)).detach().double() ** 2).sum(1)
    assert_mean(squares / 2, at_start(student, teacher).eps_g[0])


def test_signs_that_the_trace_cannot_prove_are_refused():
    def hidden(u):
        return torch.from_numpy(np.where(u.detach().numpy() > 0, 1.0, -1.0))

    student = to.Student(5, activation=hidden)
    with pytest.raises(
        ValueError, match=r"student.activation seems to answer only ±1.*factor of 2"
    ):
        to.Trainer(student, to.Teacher(5), STILL)
    assert at_start(student, to.Teacher(5, activation="linear")).eps_g > 0


def test_a_readout_that_is_trained_makes_a_regression():
    student, teacher = single(20, readout=[1.0])
    rule = to.Scheduled(ReadoutOnly(), lambda t: 1 + 0 * t)
    trainer = to.Trainer(student, teacher, rule, replicas=4, backend="torch", theory=None)
    trainer.fit(0.5, times=2)
    got = trainer.fit(1, times=2, rule=STILL).simulation
    np.testing.assert_allclose(got.eps_g, (1 + got.readout[..., 0] ** 2) / 2, atol=1e-6)


class ReadoutOnly(to.Rule):
    def modulation(self, s):
        return 0 * s.field

    def readout_change(self, s):
        return (s.target - s.output) * s.hidden


def test_a_zero_student_with_torch_sign_tosses_a_coin():
    teacher = to.Teacher(5, activation=masked)
    student = to.Student(5, activation=torch.sign).initialize(teacher, Q=0)
    got = at_start(student, teacher, test_size=10)
    assert got.eps_g == pytest.approx(0.5) and got.eps_test == 0.5


def test_torch_sign_takes_noise_as_the_named_sign_does():
    times, noise = [1, 3], {"noise_var": 0.5, "flip_prob": 0.1}
    exact = to.theory.solve(*single(400, **noise), to.PerceptronRule(1.0), times)
    problem = single(400, activation=torch.sign, **noise)
    result = fit(problem, to.PerceptronRule(1.0), 3, times, replicas=64, theory="auto")
    assert_mean(result.simulation.eps_g, exact.eps_g)
    np.testing.assert_allclose(result.theory.eps_g, exact.eps_g, atol=result.theory.error_estimate)


@pytest.mark.parametrize(
    "names",
    [
        ("wedge", "torch.sign", "readout"),
        ("wedge", "torch.sign", "torch.sign", "torch.sign"),
        ("mask", "wedge", "square wave", "where", "one unit of two"),
        ("where", "torch.sign", "readout", "torch.sign"),
    ],
)
def test_the_vote_is_the_majority(names):
    teacher = to.Teacher(6, **SHAPES[names[0]])
    voters = {str(k): to.Student(6, **SHAPES[name]) for k, name in enumerate(names[1:])}
    for voter in voters.values():
        voter.weight.data += teacher.weight
    got = at_start(voters, teacher, vote=list(voters)).isel(replica=0)
    majority = mistakes(
        lambda x: sum(voter(x) for voter in voters.values()).sign(),
        teacher,
        torch.randn(400_000, 6),
    )
    error = float(got.get("eps_vote_error", 0))
    assert_mean(majority, got.eps_vote, 1e-6 + error / 5)
    assert error < 5e-3 and (error > 0) == (names[0] != "where" and len(voters) > 2)


def test_only_voters_that_are_one_function_have_mean_weights():
    def voters(*widths):
        windows = [lambda u, w=w: torch.where((u > 1) & (u < 1 + w), -u, u) for w in widths]
        return {str(k): to.Student(4, activation=x) for k, x in enumerate(windows)}

    teacher, vote = to.Teacher(4, activation="linear"), ["0", "1"]
    assert "eps_mean" in at_start(voters(1e-4, 1e-4), teacher, vote=vote)
    assert "eps_mean" not in at_start(voters(1e-4, 2e-4), teacher, vote=vote)


class Own(to.Teacher):
    def __init__(self, answer, **options):
        super().__init__(20, 3, **options)
        self.answer = answer

    def respond(self, field):
        return self.answer(field)


@pytest.mark.parametrize(
    "answer",
    [
        lambda y: to.sgn(y).prod(-1, keepdim=True),
        lambda y: torch.sign(torch.sign(y).sum(-1, keepdim=True)),
        lambda y: torch.sign(y[:, :1] * y[:, 1:2]),
        lambda y: torch.sign(y.relu().sum(-1, keepdim=True) - 1),
        lambda y: y[:, :1],
    ],
)
def test_a_teacher_with_its_own_code_has_the_outputs_that_it_gives(answer):
    teacher, student, x = Own(answer), to.Student(20), torch.randn(100_000, 20)
    student.weight.data = teacher.weight[:1].clone()
    are_signs = bool((teacher(x).abs() == 1).all())
    errors = (teacher(x) - student(x)).detach().double()[:, 0] ** 2 / (4 if are_signs else 2)
    result = fit((copy.deepcopy(student), teacher), STILL, 0.1, 2, replicas=50, test_size=400)
    assert_mean(result.simulation.eps_test, errors.mean(), errors.std().item() / 100_000**0.5)


def test_a_teachers_own_signs_take_flips_and_hidden_ones_are_not_counted_double():
    parity = Own(lambda y: to.sgn(y.prod(-1, keepdim=True)), activation="linear", flip_prob=0.1)
    assert fit((to.Student(20), parity), STILL, 0.1, 2).simulation.Q.notnull().all()
    with pytest.raises(ValueError, match="use noise_var"):
        to.Trainer(to.Student(20, 3), Own(torch.tanh, activation="linear", flip_prob=0.1), STILL)
    hidden = Own(lambda y: torch.from_numpy(np.sign(y.numpy())), activation="linear")
    with_dead_zone = Own(lambda y: y.sign() * (y.abs() > 0.004))
    for teacher in (hidden, with_dead_zone):
        with pytest.warns(UserWarning, match="factor of 2"):
            assert at_start(to.Student(20, 3), teacher, test_size=20_000).eps_test.isnull().all()
