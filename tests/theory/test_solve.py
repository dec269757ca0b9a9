"""What `solve` and `integrate` promise, whatever the rule."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from theory_cases import CASES, TIMES, N, ensemble, made, margin_rule, pair

import torchonline as to
from torchonline._support.reproducibility import plain_torch
from torchonline.dynamics.building import build_model
from torchonline.dynamics.config import Config
from torchonline.dynamics.measures import measure
from torchonline.theory import integration, solve
from torchonline.theory.integration import integrate, unsupported
from torchonline.theory.trajectory import TheoryState

BOTH = pytest.mark.parametrize("method", ["analytic", "numeric"])


def run_on(student, teacher, rule, times, start=None, watch=None):
    given = Config(student, teacher, rule, watch=watch)
    start = start or TheoryState.of(given.starting_weight()[None])
    with plain_torch():
        model = build_model(given)
        curve = integrate(model, start, np.array(times), "auto")
        return curve, measure(model, curve.states)


def test_it_starts_from_the_measured_overlaps_and_leaves_the_modules_alone():
    student, teacher = to.Student(N, **made(1)), to.Teacher(N, **made(2))
    w, B = student.weight.detach().clone()[0], teacher.weight[0]
    curve = solve(student, teacher, to.Hebbian(1), [0, 2])
    np.testing.assert_allclose(curve.R, [w @ B, w @ B + 2 * (2 / np.pi) ** 0.5 * B.norm()])
    assert curve.Q[0].item() == pytest.approx((w @ w).item())
    assert torch.equal(student.weight[0], w)
    assert solve(student, teacher, to.Hebbian(1), [0]).R.item() == curve.R[0]


def test_other_sample_times_do_not_change_a_value():
    few, many = (solve(*pair(), to.PerceptronRule(1), t) for t in ([10, 50], np.arange(51)))
    np.testing.assert_allclose(few.eps_g, many.eps_g[[10, 50]], rtol=1e-14)


@BOTH
def test_a_zero_student(method):
    hebbian = solve(*pair(Q=0), to.Hebbian(2), [0, 3], method=method)
    np.testing.assert_allclose(hebbian.eps_g, [0.5, np.arctan(np.sqrt(np.pi / 6)) / np.pi])
    zero, short = (
        solve(*pair(Q=Q), to.PerceptronRule(1), [0.1], method=way).eps_g.item()
        for Q, way in ((0, method), (1e-12, "analytic"))
    )
    assert zero == pytest.approx(short, abs=1e-7) and zero < 0.47
    assert solve(*pair(Q=0), to.AdaTron(1), [5], method=method).Q.item() == 0


@BOTH
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_student_equal_to_its_teacher_never_errs(method, dtype):
    teacher = to.Teacher(500, **(made() | {"dtype": dtype}))
    student = to.Student(500, dtype=dtype).initialize(teacher, R_J=1, Q=2)
    assert solve(student, teacher, to.PerceptronRule(1), TIMES, method=method).eps_g.max() < 1e-7


@BOTH
def test_a_student_opposite_to_its_teacher(method):
    curve = solve(*pair(R_J=-1), to.Hebbian(1), [0, 0.5, 4], method=method)
    R = np.sqrt(2 / np.pi) * curve.t - 1
    np.testing.assert_allclose(curve.eps_g, np.arctan2(np.sqrt(curve.t), R) / np.pi, atol=1e-8)


@BOTH
def test_equal_members_are_one_teacher(method):
    rule = to.PerceptronRule(1)
    many = solve(*ensemble(count=5, cosine=1, mutual=1), rule, TIMES, method=method)
    np.testing.assert_allclose(many.eps_g, CASES["perceptron, truth"].eps_g, atol=1e-7)


@BOTH
@pytest.mark.parametrize(("size", "units"), [(1, 1), (2, 1), (2, 3), (4, 3)])
def test_tiny_sizes(method, size, units):
    student = to.Student(size, units, activation="linear", **made(1))
    teacher = to.Teacher(size, units, activation="linear", **made(2))
    curve = solve(student, teacher, to.GradientRule(0.5), [0, 2], method=method)
    assert curve.eps_g[1].item() == pytest.approx(curve.eps_g[0].item() * np.exp(-1.5), rel=1e-7)


def test_a_split_curve_is_the_whole_curve():
    modules, rule = ensemble(), to.Scheduled(to.PerceptronRule(1), lambda t: 1 / (1 + t))
    first, _ = run_on(*modules, rule, [0.0, 3.0])
    _, rest = run_on(*modules, rule, [3.0, 10.0], start=first.end)
    np.testing.assert_allclose(rest["eps_g"], solve(*modules, rule, [3, 10]).eps_g, atol=1e-7)


def test_it_runs_on_to_a_teacher_that_it_has_never_seen():
    student, first, second = (
        kind(10, 2, activation="linear", **made(seed))
        for seed, kind in enumerate([to.Student, to.Teacher, to.Teacher])
    )
    rule, (W, A, B) = (
        to.GradientRule(0.5),
        (m.weight.detach().numpy() for m in (student, first, second)),
    )
    curve, _ = run_on(student, first, rule, [0.0, 2.0])
    mean = A + (W - A) * np.exp(-1)
    scatter = (W - A) @ (W - A).T * (np.exp(-1.5) - np.exp(-2))
    np.testing.assert_allclose(curve.end.mean, mean, atol=1e-9)
    np.testing.assert_allclose(curve.end.scatter, scatter, atol=1e-9)

    _, values = run_on(student, second, rule, [2.0, 4.0], start=curve.end, watch={"old": first})
    at_switch = (((mean - B) ** 2).sum() + np.trace(scatter)) / 2
    np.testing.assert_allclose(values["eps_g"], at_switch * np.exp([0, -1.5]))
    later = B + (mean - B) * np.exp(-1)
    forgetting = values["eps_g"][1] + (((later - A) ** 2).sum() - ((later - B) ** 2).sum()) / 2
    assert values["eps_watch"][1, 0] == pytest.approx(forgetting)


@BOTH
def test_divergence_gives_nan_and_one_warning_with_the_time(method):
    with pytest.warns(to.DivergenceWarning) as caught:
        curve = solve(*pair(1, "linear"), to.GradientRule(3), [1, 7, 8, 50], method=method)
    assert len(caught) == 1 and "t = 7.32" in str(caught[0].message)  # 2 e³ᵗ = 10⁸ (1 + t)²
    np.testing.assert_allclose(curve.eps_g, [np.exp(3), np.exp(21), np.nan, np.nan], rtol=1e-6)


def test_a_diverged_state_stays_diverged():
    modules, rule = pair(1, "linear"), to.GradientRule(3)
    first, _ = run_on(*modules, rule, [0.0, 20.0])
    later, values = run_on(*modules, rule, [20.0, 21.0], start=first.end)
    assert later.diverged_at == 20 and np.isnan(values["eps_g"]).all()


def test_the_same_bits_in_any_mode_and_thread_without_touching_the_generators():
    jobs = [(pair(2), to.AdaTron(1)), (pair(), margin_rule(1, 0.3))]

    def curves(mode):
        with mode():
            return [
                solve(*modules, rule, [0.3]).Q_matrix.values.tobytes() for modules, rule in jobs
            ]

    before = torch.get_rng_state(), np.random.get_state()[1].copy(), torch.get_num_threads()
    expected = curves(torch.enable_grad)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(curves, [torch.no_grad, torch.inference_mode])) == [expected] * 2
    assert torch.equal(before[0], torch.get_rng_state())
    assert np.array_equal(before[1], np.random.get_state()[1])
    assert before[2] == torch.get_num_threads()


@pytest.mark.parametrize(
    ("rule", "inputs", "reason"),
    [
        (to.WeightPerturbation(0.1, 0.01), "gaussian", "WeightRule"),
        (to.Hebbian(1), torch.ones(5, N), "data set"),
        (to.Hebbian(1), "binary", None),
    ],
)
def test_reasons_for_no_theory(rule, inputs, reason):
    student, teacher = pair()
    answer = unsupported(build_model(Config(student, teacher, rule, inputs)), "auto")
    assert answer is None if reason is None else reason in answer


@pytest.mark.parametrize(
    ("times", "method", "message"),
    [
        ([1], "numerical", "Did you mean 'numeric'"),
        ([-1], "auto", "negative"),
        ([2, 1], "auto", "increase"),
    ],
)
def test_bad_arguments(times, method, message):
    with pytest.raises(ValueError, match=message):
        solve(*pair(), to.Hebbian(1), times, method=method)


@pytest.mark.parametrize("activation", ["erf", "relu"])
def test_a_trainer_soon_gives_up_on_a_wide_committee(activation, monkeypatch):
    monkeypatch.setattr(
        integration, "WORK", integration.WORK / 10
    )  # the same share of less, for speed
    shape = {"activation": activation, "readout": "mean"}
    modules = to.Student(200, 80, **shape), to.Teacher(200, 80, **shape)
    result = to.Trainer(*modules, to.GradientRule(0.1), backend="torch").fit(0.01, times=2)
    assert result.theory is None and "more than 32 units" in result.theory_note
