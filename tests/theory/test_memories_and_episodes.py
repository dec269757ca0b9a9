"""The theory of a StatefulRule with a short memory, and of an EpisodeRule."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from problems import assert_mean
from scipy.optimize import brentq
from theory_cases import Formula, made, pair

import torchonline as to
from torchonline.theory import NoTheory, fixed_point, rates, solve

N = 400


class Memory(to.StatefulRule):
    def __init__(self, step, start=(0.0,)):
        self.function, self.start = step, start

    def initial_state(self, units):
        return torch.tensor(self.start)

    def step(self, s, state):
        return self.function(s, state)


class Episode(Formula, to.EpisodeRule):
    def __init__(self, length, *functions):
        super().__init__(*functions)
        self.length = length


@dataclass(frozen=True)
class Baseline(to.StatefulRule):
    """Node perturbation against a running mean of the error, with σ² = 0.5."""

    alpha: float

    def initial_state(self, units):
        return torch.zeros(1)

    def step(self, s, baseline):
        noise = 0.5**0.5 * s.randn(1)
        excess = 0.5 * (s.target - s.respond(s.field + noise)).square() - baseline
        return -0.1 * excess * noise / 0.5, baseline + self.alpha * excess


def is_right(s):
    return (s.target * s.field > 0).double()


def rewarded(s):
    return s.target * is_right(s).prod(-2, keepdim=True)


def error(s):
    return s.target - s.output


# Both learn from an example only if the one before it was answered correctly.
AFTER_A_SUCCESS = Memory(lambda s, last: (s.target * last, is_right(s)))
SECOND_OF_TWO = Episode(2, lambda s: s.target * (is_right(s).cumsum(-2) - is_right(s)))


def fitted(modules, rule, t, **options):
    return to.Trainer(*modules, rule, replicas=32, seed=1, **options).fit(t, times=[t])


def assert_follows(result, *names):
    for name in names:
        assert_mean(result.simulation[name], result.theory[name])


@pytest.mark.parametrize(("alpha", "expected"), [(1.0, 0.294899), (0.1, 0.236572)])
def test_a_running_baseline_has_its_closed_form(alpha, expected):
    result = fitted(pair(activation="linear", n=N), Baseline(alpha), 10)
    theory = result.theory.isel(t=-1)
    assert abs(theory.eps_g - expected) < theory.attrs["error_estimate"] < 0.01 * expected
    assert theory.rule_state.item() == pytest.approx(theory.eps_g.item() + 0.25, rel=1e-3)
    assert_follows(result, "eps_g", "Q", "rule_state")


def test_a_reward_for_a_whole_episode_has_its_closed_form():
    result = fitted(pair(n=N), Episode(4, rewarded), 30)
    assert abs(result.theory.eps_g[-1] - 0.231769) < result.theory.attrs["error_estimate"] < 1e-3
    assert_follows(result, "eps_g", "Q")


def test_an_episode_of_one_example_has_the_plain_theory():
    ours, plain = (solve(*pair(), x, [1]) for x in (Episode(1, error), Formula(error)))
    assert ours.identical(plain)


def two_members(order, n=N):
    student, truth = pair(n=n)
    generator = made(2)["generator"]
    teachers = to.EnsembleTeachers(truth, 2, [0.95, -0.3], order=order, generator=generator)
    return student.initialize(teachers, R_J=0.6), teachers


@pytest.mark.parametrize("rule", [AFTER_A_SUCCESS, SECOND_OF_TWO])
@pytest.mark.parametrize("order", ["cyclic", "random"])
def test_the_order_of_an_ensemble_matters(rule, order):
    student, teachers = two_members(order)
    agrees = 1 - (teachers.weight[:, 0] @ student.weight[0].detach()).acos().numpy() / np.pi
    before = agrees if order == "cyclic" else np.full(2, agrees.mean())
    pulls = (2 / np.pi) ** 0.5 * np.array([-0.3, 0.95])  # of the member after each
    pulls = pulls if order == "cyclic" else np.full(2, pulls.mean())
    expected = (before * pulls)[: 2 if rule is AFTER_A_SUCCESS else 1].sum() / 2
    assert rates(student, teachers, rule).R.item() == pytest.approx(expected, abs=1e-3)


def test_episodes_out_of_step_with_an_ensemble_have_no_theory():
    trainer = to.Trainer(*two_members("cyclic", 21), to.Hebbian(1.0), backend="torch", seed=1)
    trainer.fit(1, times=2)
    assert "begins at example 21" in trainer.fit(2, times=2, rule=SECOND_OF_TWO).theory_note


def test_a_group_with_tutors_in_turn_follows_its_simulation():
    student, teacher = pair(n=N, R_J=0.5)
    students = {"a": student, "b": to.Student(N, **made(3)), "c": to.Student(N, **made(4))}
    rules = {
        "a": to.Momentum(SECOND_OF_TWO, 1 - 8 / N),
        "b": to.PerceptronRule(1.0),
        "c": AFTER_A_SUCCESS,
    }
    result = fitted((students, teacher), rules, 0.5, learns_from={"c": ["a", "b"]})
    assert_follows(result, "eps_g", "Q", "cosine_between")
    assert result.theory.rule_state.notnull().values.ravel().tolist() == [False, False, True]


def structured(kind):
    if kind == "clusters":
        means = torch.randn(3, 60, **made()) / 8
        clusters = to.Clusters(means, [1.0, -1, 1], priors=[5, 3, 2], variances=[1, 0.5, 2])
        return to.Student(60, 2, activation="erf", readout="sum", **made(1)), clusters, {}
    shape = {"activation": "erf", "readout": "sum"}
    inputs = to.GaussianInputs(torch.tensor([0.3, 1.7]).repeat(30))
    student, teacher = to.Student(60, 2, **shape, **made(1)), to.Teacher(60, 2, **shape, **made())
    return student, teacher, {"inputs": inputs}


@pytest.mark.parametrize("kind", ["clusters", "covariance"])
def test_an_episode_of_separate_examples_has_the_plain_rates(kind):
    student, teacher, options = structured(kind)
    answers = (lambda s: error(s) * s.slope, lambda s: 0.1 * s.Q, lambda s: error(s) * s.hidden)
    ours, plain = (
        rates(student, teacher, to.Averaged(rule, 1.0), **options)
        for rule in (Episode(2, *answers), Formula(*answers))
    )
    for name in ("eps_g", "Q_matrix", "R_matrix", "readout"):
        assert np.allclose(ours[name], plain[name], atol=3e-3), name


def test_a_rule_that_does_not_compile_runs_its_chains_on_torch():
    rule = Memory(lambda s, m: (error(s) * m[..., 1].asinh(), 0.5 * m.flip(-1) + 1), [[0.0, 5.0]])
    modules, options = pair(activation="linear"), {"batch_size": 30}
    plain = rates(*modules, to.GradientRule(np.arcsinh(2)), **options)
    assert rates(*modules, rule, **options).eps_g.item() == pytest.approx(
        plain.eps_g.item(), rel=1e-3
    )


@pytest.mark.parametrize(
    ("rule", "pull", "power"),
    [
        (AFTER_A_SUCCESS, lambda P: 2 * P, lambda P: P),
        (Episode(4, rewarded), lambda P: P**3, lambda P: P**4),
    ],
)
def test_steady_states_on_a_sphere_have_their_closed_forms(rule, pull, power):
    def rate(R):
        P = 1 - np.arccos(R) / np.pi
        return (1 - R**2) * pull(P) / (2 * np.pi) ** 0.5 - R * power(P) / 2

    R, found = brentq(rate, 0, 0.99), fixed_point(*pair(n=N, student={"spherical": True}), rule)
    slope = (rate(R + 1e-5) - rate(R - 1e-5)) / 2e-5
    assert abs(found.eps_g - np.arccos(R) / np.pi) < found.attrs["error_estimate"] < 3e-3
    assert abs(found.eigenvalues.item() - slope) < found.attrs["eigenvalue_error_estimate"] < 0.02
    if rule is AFTER_A_SUCCESS:
        assert found.rule_state.item() == pytest.approx(1 - found.eps_g.item(), abs=1e-3)


def rarely(is_rare):
    return lambda s: s.target * (0.1 + 1e4 * is_rare(s))


LONG, RARE = "StatefulRule whose state.*does not forget.*state_change", "too rare"
REFUSED = {
    "slow": (Baseline(0.01), LONG),
    "two basins": (
        Memory(lambda s, m: (m * s.target, (3 * m + s.field / 9).tanh()), [1.0]),
        LONG,
    ),
    "a clock": (Memory(lambda s, m: (s.t - m, torch.where(s.field > 0, m, s.t))), "s.t in its"),
    "a streak": (Episode(24, rarely(lambda s: is_right(s).prod(-2, True))), RARE),
    "a remembered streak": (
        Memory(lambda s, m: (rarely(lambda s: m >= 26)(s), (m + 1) * is_right(s))),
        RARE,
    ),
    "a remembered window": (
        Memory(lambda s, m: (rarely(lambda s: m)(s), 1.0 * ((s.field - 1).abs() < 1e-8))),
        RARE,
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_long_memories_and_rare_events_have_no_theory(name):
    rule, reason = REFUSED[name]
    with pytest.raises(NoTheory, match=reason):
        solve(*pair(activation="linear" if name == "slow" else "sign", n=N), rule, [1])


def test_fluctuations_of_a_memory_are_refused():
    with pytest.raises(NoTheory, match="memory or with episodes"):
        solve(*pair(), AFTER_A_SUCCESS, [1], fluctuations=True)
