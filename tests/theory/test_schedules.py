"""Best schedules for groups, batches, covariances and clusters, against hand-written equations."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from structured_cases import power_law, weights_of
from theory_cases import Formula, N, made, pair

import torchonline as to
from torchonline.theory import NoTheory, optimal_schedule, solve

T_MAX, CAP, TUTOR_ETA = 6, 1.5, 0.8


@dataclass(frozen=True)
class Linear:
    """Gradient descent on linear units, whose errors e = w − w* have closed second moments.

    The updates are f = −(`fixed` + factor × `scheduled`) (e·x, label noise).
    """

    variances: np.ndarray  # of the inputs, in each eigenspace
    shares: np.ndarray  # of the N axes, in each eigenspace
    errors: np.ndarray  # [eigenspaces, learners, learners]: the starting overlaps of the e
    noise_var: float
    fixed: np.ndarray
    scheduled: np.ndarray
    batch: float = 0.0  # B/N
    floor: float = 0.0  # the eps_g of w*
    judged: tuple[float, ...] = (0, 1)  # the mixture of learners whose error counts

    def change(self, D, mean, square):
        """Per unit of t. The factor has this mean and mean square, one for each schedule."""
        count, variances = D.shape[-1], self.variances[:, None, None]
        A = self.fixed + mean[:, None, None] * self.scheduled
        C = np.pad((variances * D).sum(1), ((0, 0), (0, 1), (0, 1)))
        C[:, -1, -1] = self.noise_var
        wobble = (square - mean**2)[:, None, None] * (self.scheduled @ C @ self.scheduled.T)
        noise = self.shares[:, None, None] * variances * (A @ C @ A.mT + wobble)[:, None]
        pull = variances * A[:, None, :, :count]
        return noise - pull @ D - D @ pull.mT + self.batch * pull @ D @ pull.mT

    def final_errors(self, logs):
        """For each row of `logs`, which has the factor's logarithm at the knots."""

        def factor(t):
            knots = np.linspace(0, np.log1p(T_MAX), logs.shape[1])
            return np.exp([np.interp(np.log1p(t), knots, row) for row in logs])

        D = np.stack([self.errors] * len(logs))
        if self.batch:
            for first in self.batch * np.arange(int(T_MAX / self.batch + 1e-9)):
                a = factor(first + self.batch * (np.arange(100) + 0.5) / 100)
                D = D + self.batch * self.change(D, a.mean(1), (a * a).mean(1))
        else:  # Heun's method
            times = np.expm1(np.linspace(0, np.log1p(T_MAX), 201))
            a = factor(times).T
            for i, h in enumerate(np.diff(times)):
                slope = self.change(D, a[i], a[i] ** 2)
                D = D + h / 2 * (slope + self.change(D + h * slope, a[i + 1], a[i + 1] ** 2))
        mix = np.array(self.judged[-D.shape[-1] :])
        return np.einsum("l,slij,i,j->s", self.variances, D, mix, mix) / 2 + self.floor

    def least_error(self, knots):
        def value_and_gradient(logs):
            values = np.log(self.final_errors(logs + 1e-6 * np.eye(knots + 1, knots, -1)))
            return values[0], (values[1:] - values[0]) / 1e-6

        start, bounds = np.full(knots, -1.0), [(-12, np.log(CAP))] * knots
        return np.exp(minimize(value_and_gradient, start, jac=True, bounds=bounds, tol=1e-7).fun)


def linear_case(inputs, has_tutor, batch_size):
    """The arguments of `optimal_schedule`, its keywords, and the same model written by hand."""
    pupil, teacher = pair(1, "linear", noise_var=0.1)
    students = {"tutor": to.Student(N, activation="linear", **made(2)), "pupil": pupil}
    weights = np.vstack([weights_of(x) for x in students.values()])[not has_tutor :]
    options, floor, noise_var = {"batch_size": batch_size}, 0.0, 0.1
    variances, shares, errors = np.ones(N), np.full(N, 1 / N), weights - weights_of(teacher)
    if inputs in ("power law", "two levels"):
        variances = power_law(N, 0.5) if inputs == "power law" else np.repeat([0.4, 1.6], N // 2)
        options["inputs"] = to.GaussianInputs(variances)
    if inputs == "clusters":  # ± the first axis, with the labels ±1
        teacher = to.Clusters(np.eye(1, N) * [[1], [-1]], [1, -1])
        variances, shares = 1 + np.eye(N)[0], (1 - np.eye(N)[0]) / (N - 1)
        errors, noise_var, floor = weights - np.eye(1, N) / 2, 1 / 2, 1 / 4
    fixed, scheduled = np.zeros((1, 2)), np.array([[1.0, 1]])
    arguments = pupil, teacher, to.GradientRule(1)
    if has_tutor:
        fixed, scheduled = TUTOR_ETA * np.outer([1, 0], [1, 0, 1]), np.outer([0, 1], [-1, 1, 0])
        rules = {"tutor": to.GradientRule(TUTOR_ETA), "pupil": to.GradientRule(1)}
        arguments = students, teacher, rules
        options |= {"learns_from": {"pupil": "tutor"}, "learner": "pupil"}
    levels, batch = np.unique(variances), batch_size / N * (batch_size > 1)
    members = levels[:, None] == variances
    overlaps = np.einsum("ln,in,jn->lij", members, errors, errors)
    by_hand = Linear(levels, members @ shares, overlaps, noise_var, fixed, scheduled, batch, floor)
    return arguments, options, by_hand


def assert_best(rule, by_hand):
    logs = np.log([rule.factor.values])
    least = by_hand.least_error(logs.size)
    assert by_hand.final_errors(logs).item() == pytest.approx(least, rel=1e-3)
    assert by_hand.least_error(1) > 1.005 * least  # so a constant would not pass


@pytest.mark.parametrize(
    ("inputs", "has_tutor", "batch_size"),
    [
        ("white", False, 60),
        ("power law", False, 1),
        ("clusters", False, 3),
        ("two levels", True, 60),
        ("clusters", True, 1),
    ],
)
def test_a_linear_models_schedule_is_as_good_as_a_direct_search(inputs, has_tutor, batch_size):
    arguments, options, by_hand = linear_case(inputs, has_tutor, batch_size)
    assert_best(optimal_schedule(*arguments, T_MAX, max_factor=CAP, knots=4, **options), by_hand)


def test_without_noise_the_best_rate_for_batches_is_one_over_one_plus_their_length():
    """A batch of αN examples multiplies the error by (1 − αη)² + αη², at best 1/(1 + α)."""
    modules = pair(1, "linear")
    best = optimal_schedule(*modules, to.GradientRule(1), 6.4, max_factor=2, batch_size=N // 2)
    np.testing.assert_allclose(best.factor([0, 1, 5.9]), 1 / 1.5, rtol=1e-3)
    assert solve(*modules, best, [6.4], batch_size=N // 2).eps_g == pytest.approx(1.5**-12, 1e-5)


def test_one_schedule_for_all_learners_minimises_the_error_of_their_mean():
    (students, teacher, _), _, by_hand = linear_case("white", True, N)
    options = {"objective": "eps_mean", "vote": list(students), "batch_size": N, "knots": 4}
    best = optimal_schedule(students, teacher, to.GradientRule(1), T_MAX, max_factor=CAP, **options)
    both = np.array([[1.0, 0, 1], [0, 1, 1]])
    assert_best(best, replace(by_hand, fixed=0 * both, scheduled=both, judged=(0.5, 0.5)))


def test_a_tutor_is_scheduled_for_its_pupils_sake_through_an_observable():
    (students, teacher, rules), options, by_hand = linear_case("white", True, N)
    rules = dict(zip(rules, reversed(rules.values()), strict=True))
    observe = {"pupils": lambda o: (o.Q[..., 1, 1] - 2 * o.R[..., 1, 0] + 1) / 2}
    options |= {"learner": "tutor", "objective": "pupils", "observe": observe, "knots": 4}
    best = optimal_schedule(students, teacher, rules, T_MAX, max_factor=CAP, **options)
    assert best.rule is rules["tutor"]
    fixed, scheduled = TUTOR_ETA * by_hand.scheduled, by_hand.fixed / TUTOR_ETA
    assert_best(best, replace(by_hand, fixed=fixed, scheduled=scheduled))


def test_a_learner_has_its_own_schedule_beside_a_copy_of_itself_that_diverges():
    (student, teacher, rule), _, by_hand = linear_case("white", False, N)
    students = {"wild": pair(1, "linear")[0], "calm": student}
    rules, options = {"wild": to.GradientRule(1e3), "calm": rule}, {"batch_size": N, "knots": 4}
    assert_best(
        optimal_schedule(
            students, teacher, rules, T_MAX, max_factor=CAP, learner="calm", **options
        ),
        by_hand,
    )


def test_copies_of_a_sign_unit_vote_as_one_and_share_its_schedule():
    copies, teacher = {name: pair()[0] for name in "abc"}, pair()[1]
    rest, options = (
        (teacher, to.PerceptronRule(1), 3),
        {"max_factor": 2, "knots": 3, "batch_size": 20},
    )
    alone = optimal_schedule(copies["a"], *rest, **options)
    together = optimal_schedule(copies, *rest, objective="eps_vote", vote=list(copies), **options)
    np.testing.assert_allclose(together.factor.values, alone.factor.values, rtol=0.01)


def test_questions_that_have_no_answer():
    (students, teacher, rules), _, _ = linear_case("white", True, 1)
    student, rule = students["pupil"], rules["pupil"]
    observe = {
        "minus_Q": lambda o: -o.Q[..., 0, 0],
        "stairs": lambda o: 1 + torch.ceil(2000 * (o.Q[..., 0, 0] - 2 * o.R[..., 0, 0] + 1)),
    }
    for arguments, options, error, words in [
        ((students, teacher, rules), {}, ValueError, "say whose to schedule: learner='pupil'"),
        ((students, teacher, rule), {}, ValueError, "say whose to minimise"),
        ((students, teacher, rule), {"learner": "pupl"}, ValueError, "Did you mean 'pupil'"),
        ((student, teacher, rule), {"learner": "pupil"}, ValueError, "must be a dict"),
        ((student, teacher, rule), {"objective": "Q_matrix"}, ValueError, "one of 'eps_g'"),
        ((student, teacher, rule), {"objective": len}, TypeError, "name in observe"),
        ((student, teacher, rule), {"tolerance": 0}, ValueError, "tolerance must be"),
        ((student, teacher, rule), {"batch_size": 7 * N}, NoTheory, "first batch ends at t = 7"),
        ((student, teacher, rule), {"inputs": torch.randn(9, N)}, NoTheory, "No best schedule"),
        (
            (student, teacher, rule),
            {"objective": "minus_Q", "observe": observe},
            NoTheory,
            "positive",
        ),
        (
            (student, teacher, rule),
            {"objective": "stairs", "observe": observe},
            NoTheory,
            "left to gain",
        ),
    ]:
        with pytest.raises(error, match=words):
            optimal_schedule(*arguments, T_MAX, max_factor=CAP, **options)


def test_a_schedule_that_would_move_a_rules_switch_is_refused():
    rule = Formula(lambda s: (s.target - s.output) * torch.where(s.R < 0.6, 2.0, 1.0))
    with pytest.raises(NoTheory, match="moves that switch"):
        optimal_schedule(
            *pair(1, "linear", noise_var=0.1), rule, 3, max_factor=9, knots=2, batch_size=6
        )


def test_a_search_that_is_too_large_is_refused_before_it_starts(monkeypatch):
    monkeypatch.delattr("torchonline.theory.analysis.schedule._Optimiser")
    wide = [kind(200, 40, activation="erf", readout="sum") for kind in (to.Student, to.Teacher)]
    for modules, t_max, batch_size in ((wide, 10, 1), (pair(1, "linear"), 1e6, N)):
        with pytest.raises(NoTheory, match="too large"):
            optimal_schedule(
                *modules, to.GradientRule(1), t_max, max_factor=1, batch_size=batch_size
            )
