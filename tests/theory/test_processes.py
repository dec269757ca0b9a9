"""The theory of several learners, drift, batches and momentum."""

import copy

import numpy as np
import pytest
import second_moments
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import Formula, Margin, Reinforce, assert_mean, ensemble, linear, single
from scipy.integrate import dblquad, solve_ivp
from scipy.special import ndtr
from second_moments import CASES, TIMES, Case, beside

import torchonline as to
from torchonline.theory import NoTheory, paths, solve
from torchonline.theory.averages.probe import RuleProbe


def assert_is_the_limit(case, theory, times=TIMES):
    assert theory.error_estimate < 1e-4
    for found, expected in beside(case, theory, second_moments.limit(case, times)):
        np.testing.assert_allclose(found, expected, rtol=0, atol=3e-8 + theory.error_estimate)


# The methods differ only in their averages, of which the last two cases have every kind.
@pytest.mark.parametrize(
    ("name", "method"),
    [*((name, "analytic") for name in CASES), ("all but batches", "numeric"), ("all", "numeric")],
)
def test_the_theory_is_the_limit_of_the_exact_recursion(name, method):
    modules, options = CASES[name].modules()
    assert_is_the_limit(CASES[name], solve(*modules, TIMES, method=method, **options))


@pytest.mark.filterwarnings("ignore:No update takes place")
@settings(max_examples=12)
@given(
    st.builds(
        Case,
        has_tutor=st.booleans(),
        drift=st.sampled_from([0, 0.05, 0.2]),
        batch=st.sampled_from([1, 1, 2, 7, 30]),
        beta=st.sampled_from([0, 0.6, 0.95]),
        rate=st.sampled_from([0, 0.5]),
        decay=st.sampled_from([0, 0.4]),
    )
)
def test_any_combination_runs_on_through_fits_that_end_inside_a_batch(case):
    modules, options = case.modules()
    trainer, times = to.Trainer(*modules, backend="torch", **options), [0.45, 1.7, 2]
    for t in times:
        theory = trainer.fit(t, times=1).theory
    assert_is_the_limit(case, theory, times)


@pytest.mark.parametrize(
    "rule",
    [
        to.PerceptronRule(1.0),
        to.Momentum(to.PerceptronRule(1.0), 0.5),
        to.Scheduled(to.AdaTron(1.0), lambda t: 1 + 20 * ((t > 1.501) & (t < 1.504))),
        Formula(lambda s: (s.target - s.output) * torch.where(s.R_J > 0.15, 0.4, 0.1)),
    ],
    ids=["plain", "momentum", "a window shorter than a batch", "a switch on the overlap"],
)
def test_many_short_batches_follow_their_map_within_the_estimate(rule, monkeypatch):
    is_linear, times = isinstance(rule, Formula), np.linspace(0, 3, 14)
    modules = linear(1000, 1) if is_linear else single(1000, spherical=True)
    monkeypatch.setattr(paths, "_MANY_BATCHES", 100)
    smooth = solve(*modules, rule, times, batch_size=5)
    monkeypatch.setattr(paths, "_MANY_BATCHES", np.inf)
    by_map = solve(*modules, rule, times, batch_size=5)
    gap = abs(smooth.eps_g - by_map.eps_g).max()
    assert 0 < gap < smooth.error_estimate + by_map.error_estimate < 2e-4
    assert abs(solve(*modules, rule, times).eps_g - by_map.eps_g).max() > 3 * gap


def test_batches_diverge_where_their_map_does():
    """ε is multiplied by 1 − 2αη + αη²(1 + α), so at α = 1 the limit is η = 1."""
    assert solve(*linear(units=1), to.GradientRule(0.95), [200], batch_size=100).eps_g < 1e-8
    with pytest.warns(to.DivergenceWarning):
        theory = solve(*linear(units=1), to.GradientRule(1.5), [1, 200], batch_size=100)
    np.testing.assert_allclose(theory.eps_g, [2.5, np.nan], rtol=1e-6)


def test_a_slow_drift_keeps_the_digits_of_its_small_error():
    student, teacher = linear(units=1, dtype=torch.float64)
    teacher.drift = delta = 1e-10
    found = solve(student, teacher, to.GradientRule(0.5), [200]).eps_g.item()
    assert found == pytest.approx(delta / (2 * 0.5 - 0.5**2), rel=1e-4)  # δ/(2η − η²)


def group(teacher, count, **options):
    """Students that are orthogonal to the teacher, and to each other up to 1/√N."""
    return {
        name: to.Student(teacher.in_features, **options).initialize(teacher)
        for name in "abcde"[:count]
    }


def test_a_perceptrons_ensemble_follows_the_equations_of_miyoshi_hara_and_okada():
    teacher = to.Teacher(50, dtype=torch.float64)
    students = {name: to.Student(50, dtype=torch.float64) for name in "ab"}
    for row, module in enumerate((teacher, *students.values())):
        module.weight.data.copy_(torch.eye(50)[row])

    def both_wrong(R, q):
        def given(u, v):  # u < 0 < v
            variance = 1 - R * R
            mean = R * v + (q - R * R) / variance * (u - R * v)
            density = np.exp(-v * v / 2 - (u - R * v) ** 2 / variance / 2) / variance**0.5
            return density * ndtr(-mean / (variance - (q - R * R) ** 2 / variance) ** 0.5) / np.pi

        return dblquad(given, 0, 7, -7, 0, epsabs=1e-7)[0]

    def flow(t, y):
        l, R, q = y
        fu, fv, ff = (
            (R - 1) / (2 * np.pi) ** 0.5,
            (1 - R) / (2 * np.pi) ** 0.5,
            np.arccos(R) / np.pi,
        )
        dl, other = fu + ff / (2 * l), (R - q) / (2 * np.pi) ** 0.5
        return dl, (fv - dl * R) / l, 2 * (other - q * dl) / l + both_wrong(R, q) / l**2

    expected = solve_ivp(flow, (0, 1.5), [1, 0, 0], "DOP853", rtol=1e-6, atol=1e-8).y[:, -1]
    theory = solve(students, teacher, to.PerceptronRule(1.0), [1.5]).isel(t=0, learner=0)
    found = theory.l, theory.R_J, theory.cosine_between.sel(other_learner="b")
    np.testing.assert_allclose(found, expected, atol=3e-6)


SIGN_GROUPS = {
    "Hebbian and perceptrons": ([to.Hebbian(1), to.PerceptronRule(1), to.PerceptronRule(2)], None),
    "AdaTrons": ([to.AdaTron(1), to.AdaTron(0.5), to.Scheduled(to.AdaTron(1), torch.cos)], None),
    "tutors in turn": ([to.PerceptronRule(1)] * 3, {"b": "a", "c": ["a", "b"]}),
}


@pytest.mark.parametrize("name", SIGN_GROUPS)
def test_the_cloud_agrees_with_the_closed_products_within_its_estimate(name):
    rules, tutors = SIGN_GROUPS[name]
    _, teachers = ensemble(count=2, flip_prob=0.05, noise_var=0.05)
    arguments = group(teachers, 3), teachers, dict(zip("abc", rules, strict=True)), [0.5, 1.5]
    closed, sampled = (
        solve(*arguments, method=method, learns_from=tutors, vote=list("abc"))
        for method in ("analytic", "numeric")
    )
    assert closed.error_estimate < 1e-7 and sampled.error_estimate < 1e-2
    for variable in ("eps_g", "eps_vote", "eps_mean", "cosine_between"):
        assert abs(closed[variable] - sampled[variable]).max() <= sampled.error_estimate


def test_learners_with_one_rule_are_asked_together_and_another_rule_apart():
    """Four share their rule's values and its machine code. The third differs in one number."""
    _, teacher = single(flip_prob=0.05)
    students = {name: to.Student(100) for name in "abcde"}
    rules = {name: to.PerceptronRule(2.0 if name == "c" else 1.0) for name in students}
    closed, sampled = (
        solve(students, teacher, rules, [0.5], method=method) for method in ("analytic", "numeric")
    )
    np.testing.assert_allclose(sampled.eps_g, closed.eps_g, rtol=0, atol=1e-8)
    assert abs(closed.cosine_between - sampled.cosine_between).max() < sampled.error_estimate < 1e-2


def test_a_rule_that_stays_the_same_is_asked_only_now_and_then(monkeypatch):
    answers, calls = RuleProbe.answers, []
    monkeypatch.setattr(RuleProbe, "answers", lambda *given: calls.append(1) or answers(*given))
    arguments = *ensemble(), to.PerceptronRule(0.2), np.linspace(0, 50, 11)
    numeric = solve(*arguments, method="numeric")
    assert 0 < len(calls) < 100  # the two solutions take about 500 averages
    assert abs(numeric.eps_g - solve(*arguments).eps_g).max() < numeric.error_estimate < 1e-5


N = 20_000
COMMITTEE = {"activation": "erf", "readout": "mean"}


def users_rules():
    teacher = to.Teacher(N, flip_prob=0.1, drift=0.1)
    rules = {"a": Margin(1.0, 0.5), "b": Reinforce(2.0), "c": to.Momentum(to.AdaTron(1), 1 - 2 / N)}
    return (group(teacher, 3), teacher, rules), {"vote": list("abc"), "learns_from": {"c": "a"}}


def distilled_committee():
    teacher = to.Teacher(N, 2, noise_var=0.1, **COMMITTEE)
    students = {"tutor": to.Student(N, 2, **COMMITTEE), "pupil": to.Student(N, 1, **COMMITTEE)}
    rule = to.GradientRule(2.0, readout_eta=0.7)
    return (students, teacher, rule), {"learns_from": {"pupil": "tutor"}, "vote": list(students)}


def zero_tutor():
    teacher = to.Teacher(N)
    students = group(teacher, 2, noise_var=0.1)
    students["a"].weight.data.zero_()
    return (students, teacher, to.PerceptronRule(1.0)), {"learns_from": {"b": "a"}}


def oracle_under_drift():
    student, teacher = linear(N, 2, spherical=True)
    teacher.weight.data[1] += 0.5 * teacher.weight[0]
    teacher.drift = 0.5
    rule = Formula(lambda s: (1.2 - s.R_J) * (s.target - s.output))
    return (student, teacher, rule), {"batch_size": N // 4}


def turns_that_meet_the_members():
    truth = to.Teacher(N, activation="linear")
    teachers = to.EnsembleTeachers(truth, 2, 0.3)
    students = group(teachers, 3, activation="linear")
    return (students, teachers, to.GradientRule(0.8)), {"learns_from": {"c": ["a", "b"]}}


@pytest.mark.parametrize(
    "build",
    [users_rules, distilled_committee, zero_tutor, oracle_under_drift, turns_that_meet_the_members],
)
def test_simulations_follow_the_theory(build):
    modules, options = build()
    result = to.Trainer(*modules, replicas=48, seed=1, **options).fit(2, times=[0.6, 2])
    assert result.theory_note is None
    for name in {"eps_g", "Q", "eps_vote", "cosine_between"} & set(result.theory):
        # The floor is the correction of order 1/N, and the theory's own error.
        floor = 2 / N + result.theory.error_estimate / 4
        assert_mean(result.simulation[name].fillna(0), result.theory[name].fillna(0), floor)


def test_the_theory_runs_on_from_a_drifting_teacher_to_the_one_it_started_as():
    student, teacher = linear(N, 1)
    first = copy.deepcopy(teacher)
    teacher.drift = 0.5
    trainer = to.Trainer(
        student, teacher, to.GradientRule(1.0), replicas=32, watch={"first": first}
    )
    trainer.fit(2, times=2)
    result = trainer.fit(3, times=2, teacher=first)
    for name in ("eps_g", "eps_watch"):
        assert_mean(result.simulation[name], result.theory[name], 2 / N)
    # dR₀/dt = exp(−δt) − R₀
    at_switch = result.theory.sel(t=2)
    overlap = (at_switch.Q + 1) / 2 - at_switch.eps_watch.squeeze()
    assert overlap == pytest.approx(2 * (np.exp(-1) - np.exp(-2)), abs=1e-6)


@pytest.mark.parametrize("tutors", [None, {"a": "b", "b": "a"}])
@pytest.mark.parametrize("rule", [to.PerceptronRule(1.0), to.Momentum(to.PerceptronRule(1.0), 0.9)])
def test_copies_stay_copies(rule, tutors):
    student, teacher = single(dtype=torch.float64)
    students, times = {"a": student, "b": copy.deepcopy(student)}, [1, 10, 300]
    theory = solve(students, teacher, rule, times, learns_from=tutors)
    np.testing.assert_allclose(theory.cosine_between, 1, atol=1e-12)
    alone = solve(student, teacher, to.Hebbian(0) if tutors else rule, times)
    np.testing.assert_allclose(theory.eps_g.sel(learner="b"), alone.eps_g, atol=1e-7)


def test_perceptrons_from_zero_stay_parallel_whatever_their_rates():
    teacher = to.Teacher(100)
    students = {name: to.Student(100).initialize(teacher, Q=0) for name in "ab"}
    rules = {"a": to.PerceptronRule(1.0), "b": to.PerceptronRule(0.3)}
    theory = solve(students, teacher, rules, [1, 10, 300])
    np.testing.assert_allclose(theory.cosine_between, 1, atol=1e-9)


def zero_students(teacher, names, units=1):
    return {x: to.Student(teacher.in_features, units).initialize(teacher, Q=0) for x in names}


def test_averages_do_not_part_twins():
    teacher, rule = to.Teacher(100), to.PerceptronRule(1.0)
    rules = {"a": rule, "b": to.Averaged(rule, 1.0), "c": to.Averaged(rule, 0.1)}
    theory = solve(zero_students(teacher, rules), teacher, rules, [15], vote=list(rules))
    np.testing.assert_allclose(theory.cosine_between, 1, atol=1e-9)
    for name in "bc":
        alone = solve(zero_students(teacher, "a")["a"], teacher, rules[name], [15])
        assert theory.eps_vote.item() == pytest.approx(alone.eps_g.item(), abs=1e-6)
        found = theory.eps_average.sel(learner=name).item()
        assert found == pytest.approx(alone.eps_average.item(), abs=1e-6)


@pytest.mark.parametrize("units", [1, 2])
def test_a_zero_perceptron_learns_from_every_example_of_its_first_batch(units):
    teacher = to.Teacher(N, units, flip_prob=0.1)
    teacher.weight.data[-1] += teacher.weight[0]
    students = zero_students(teacher, "abc"[: 3 if units == 1 else 1], units)
    list(students.values())[-1].weight.data[-1] = teacher.weight[0]
    rules = dict(
        zip(students, [to.PerceptronRule(1), to.Hebbian(1), to.PerceptronRule(1)], strict=False)
    )
    result = to.Trainer(students, teacher, rules, batch_size=N // 2, replicas=32, seed=0).fit(
        1, times=3
    )
    assert result.theory.method == "analytic"
    for name in ("R_matrix", "Q_matrix", "cosine_between"):
        assert_mean(result.simulation[name], result.theory[name], 2 / N)


def test_batches_from_a_zero_tutor_have_no_theory():
    teacher = to.Teacher(100)
    with pytest.raises(NoTheory, match="starts at zero"):
        solve(
            zero_students(teacher, "ab"),
            teacher,
            to.Hebbian(1),
            [1],
            batch_size=10,
            learns_from={"a": "b"},
        )


def test_too_many_turns_are_refused_with_their_number():
    _, teachers = ensemble(count=11)
    tutors = {"b": ["a"] * 12 + ["c"], "c": ["a"] * 16 + ["b"]}
    with pytest.raises(NoTheory, match="2,431 combinations"):
        solve(group(teachers, 3), teachers, to.Hebbian(1.0), [1], learns_from=tutors)
