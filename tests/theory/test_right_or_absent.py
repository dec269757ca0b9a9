"""Twins, unstable starts, later fits, diverging learners and vanishing lengths in the theory."""

import copy

import numpy as np
import pytest
import torch
from theory_cases import Formula, committee, own_gradient, pair

import torchonline as to
from torchonline.theory import NoTheory, solve


def copies(student):
    return {"a": student, "b": copy.deepcopy(student)}


def dropping(rule, at, factor):
    return to.Scheduled(rule, lambda t: torch.where(t < at, torch.ones_like(t), factor))


# Twins


def test_a_copy_whose_rate_drops_late_has_its_own_curve():
    def later(error, eta, t):
        rest = 0.1 * eta / (2 - eta)
        return rest + (error - rest) * np.exp(-eta * (2 - eta) * t)

    student, teacher = pair(1, "linear", noise_var=0.2)
    rules = {"a": to.GradientRule(0.004), "b": dropping(to.GradientRule(0.004), 250, 0.25)}
    found = solve(copies(student), teacher, rules, [400]).eps_g.values[0]
    np.testing.assert_allclose(
        found, [later(1, 0.004, 400), later(later(1, 0.004, 250), 0.001, 150)]
    )


def test_copies_that_differ_only_in_a_far_cap_on_the_readout():
    student, teacher = pair(1, "linear", R_J=0.9, readout=[80.0], student={"readout": "sum"})

    def capped(cap):
        return Formula(
            lambda s: 0 * s.field, g=lambda s: (s.target - s.output) * s.hidden * (s.readout < cap)
        )

    theory = solve(copies(student), teacher, {"a": capped(1e3), "b": capped(50.0)}, [20])
    np.testing.assert_allclose(theory.readout.values.ravel(), [72, 50], rtol=1e-6)


@pytest.mark.parametrize("batch_size", [1, 30])
def test_perceptrons_stay_equal_until_their_schedules_part(batch_size):
    student, teacher = pair()
    rules = {"a": to.PerceptronRule(1), "b": dropping(to.PerceptronRule(1), 20, 0.0)}
    theory = solve(copies(student), teacher, rules, [20, 22], batch_size=batch_size)
    alone = solve(student, teacher, rules["a"], [20, 22], batch_size=batch_size)
    between = theory.cosine_between.sel(learner="a", other_learner="b").values
    assert between[0] == pytest.approx(1, abs=1e-13) and between[1] < 0.999
    np.testing.assert_allclose(theory.eps_g, alone.eps_g.values[[[0, 0], [1, 0]]], rtol=1e-7)


def test_margins_in_the_ratio_of_the_rates_keep_zero_starts_parallel():
    student, teacher = pair(Q=0.0)

    def margin(eta):
        return Formula(lambda s: eta * s.target * (s.target * s.field <= eta / 2))

    theory = solve(copies(student), teacher, {"a": margin(1.0), "b": margin(0.3)}, [0.01])
    np.testing.assert_allclose(theory.cosine_between, 1, atol=1e-13)
    assert theory.l[0, 1] / theory.l[0, 0] == pytest.approx(0.3)


def test_sign_units_that_only_rounding_would_part_have_no_curve():
    student, teacher = pair()
    rules = {
        "a": to.PerceptronRule(1),
        "b": Formula(lambda s: s.target * (s.target * s.field <= 0) * (s.Q < 1e6)),
    }
    with pytest.raises(NoTheory, match="rounding would part them"):
        solve(copies(student), teacher, rules, [0.1])


# Unstable starts


def symmetric(dtype, Q=(0.3, 0.2), R=None):
    torch.manual_seed(0)
    shape = {"activation": "erf", "readout": "sum", "dtype": dtype}
    teacher = to.Teacher(200, 2, orthonormal=True, noise_var=0.01, **shape)
    return to.Student(200, 2, **shape).initialize(teacher, Q=list(Q), R=R), teacher


@pytest.mark.parametrize(
    ("dtype", "Q", "converts"),
    [
        (torch.float64, (1e-8, 2e-8), False),
        (torch.float32, (0.3, 0.2), True),
    ],
)
def test_the_rest_after_an_escape_by_rounding_is_not_given(dtype, Q, converts):
    modules = [x.double() if converts else x for x in symmetric(dtype, Q)]
    with pytest.raises(NoTheory, match="rounding decides the curve"):
        solve(*modules, to.GradientRule(1.0), [2000])


def test_a_trainer_keeps_the_plateau_through_later_fits_and_no_more():
    trainer = to.Trainer(*symmetric(torch.float32), to.GradientRule(1.0), starts="random")
    for t in (100, 200, 400):
        result = trainer.fit(t, times=[t])
    plateau = solve(*symmetric(torch.float64), to.GradientRule(1.0), [100, 200]).eps_g
    assert "unstable state" in result.theory_note
    np.testing.assert_allclose(result.theory.eps_g, [*plateau.values, np.nan], rtol=1e-5)


def test_equal_units_stay_on_their_plateau():
    """One unit with twice the readout stands for both."""
    student, teacher = symmetric(torch.float32, (0, 0))
    both = to.Student(200, 1, activation="erf", readout=[2.0]).initialize(teacher, Q=0)
    expected = solve(both, teacher, to.GradientRule(0.5), [1e4]).eps_g
    np.testing.assert_allclose(solve(student, teacher, to.GradientRule(1), [1e4]).eps_g, expected)


def test_phase_retrieval_does_not_leave_a_start_without_overlap():
    modules = [x.float() for x in pair(1, torch.square, Q=1 / 3)]
    with pytest.raises(NoTheory, match="unstable state"):
        solve(*modules, to.GradientRule(0.005), [1100])


def test_a_tiny_overlap_that_float64_holds_keeps_its_curve():
    """The value is from explicit steps alone, which cannot damp the unstable mode."""
    modules = symmetric(torch.float64, R=1e-12 * np.eye(2))
    found = solve(*modules, to.GradientRule(0.1), [5000, 1e5]).eps_g[0]
    assert found == pytest.approx(2.67e-4, abs=1e-6)


# Later fits


def test_the_estimate_covers_what_a_later_fit_makes_of_an_earlier_error():
    modules = committee(R=((0.02, 0.0), (0.0, 0.01)), noise_var=0.0, kind="relu")
    times = np.linspace(10, 60, 11)
    exact = solve(*modules, to.GradientRule(0.5), times)
    trainer = to.Trainer(*modules, own_gradient(0.5))
    trainer.fit(10, times=[10])
    theory = trainer.fit(60, times=times[1:], rule=to.GradientRule(0.5)).theory
    assert 1e-6 < abs(theory.eps_g - exact.eps_g).max() < theory.error_estimate


# Divergence


@pytest.mark.parametrize(
    "options",
    [{}, {"batch_size": 6}, {"inputs": to.GaussianInputs(torch.linspace(0.5, 1.5, 60))}],
    ids=["plain", "batches", "covariance"],
)
def test_only_a_diverging_learner_and_its_pupil_are_lost(options):
    student, teacher = pair(1, "linear", noise_var=0.1)
    good = to.Averaged(to.GradientRule(0.5), 1.0)
    rules = {"bad": to.GradientRule(8.0), "good": good, "pupil": to.GradientRule(0.3)}
    students = {name: copy.deepcopy(student) for name in rules}
    alone = solve(student, teacher, good, [0.1, 2, 3], **options)
    options = options | {"learns_from": {"pupil": "bad"}, "vote": ["good", "pupil"]}
    trainer = to.Trainer(students, teacher, rules, backend="torch", **options)
    with pytest.warns(to.DivergenceWarning):
        trainer.fit(2, times=[0.1, 2])
    theory = trainer.fit(3, times=[3]).theory
    for name in ("eps_g", "eps_average"):
        np.testing.assert_allclose(theory[name].sel(learner="good"), alone[name], rtol=1e-5)
    assert np.isnan(theory.eps_g.values).tolist() == [[0, 0, 0], [1, 0, 1], [1, 0, 1]]
    assert np.isnan(theory.eps_vote.values).tolist() == [0, 1, 1]


def test_a_length_that_blows_up_at_a_finite_time_counts_as_diverged():
    """dQ/dt = Q³ from Q = 1 ends at t = 1/2."""
    rule = Formula(lambda s: 0 * s.field, lambda s: -(s.Q**2) / 2)
    with pytest.warns(to.DivergenceWarning, match=r"diverges at t = 0\.5,"):
        theory = solve(*pair(1, "linear"), rule, [0.375, 1])
    np.testing.assert_allclose(theory.Q, [2, np.nan], rtol=1e-6)


# Vanishing lengths


@pytest.mark.parametrize("batch_size", [1, 60])
def test_a_length_that_decays_and_grows_again_is_exact(batch_size):
    down, up = (10, -5) if batch_size == 1 else (1 - np.exp(-10), 1 - np.exp(5))
    rates = torch.tensor([down, up], dtype=torch.float64)
    rule = Formula(lambda s: 0 * s.field, rate=lambda s: rates[(s.t >= 80).long()])
    times = np.array([30, 60, 80, 160])
    theory = solve(*pair(R_J=0.6), rule, times, batch_size=batch_size)
    logs = -10 * times.clip(max=80) + 5 * (times - 80).clip(0)
    np.testing.assert_allclose(theory.l, np.exp(logs), rtol=1e-5, atol=1e-320)
    np.testing.assert_allclose(theory.Q, np.exp(2 * logs), rtol=1e-5, atol=1e-320)
    np.testing.assert_allclose(theory.R_J, 0.6)


def test_the_mean_of_two_vanishing_students_is_the_longer_one_in_later_fits_too():
    student, teacher = pair(R_J=0.6)
    students = {"a": student, "b": pair(R_J=0.8)[0]}
    rules = {"a": to.WeightDecay(to.AdaTron(0), 9.0), "b": to.WeightDecay(to.AdaTron(0), 8.0)}
    trainer = to.Trainer(students, teacher, rules, vote=["a", "b"], theory="analytic")
    for t in (30, 40, 70):
        theory = trainer.fit(t, times=[t]).theory
    np.testing.assert_allclose(np.log(theory.l), np.outer(theory.t, [-9, -8]), rtol=1e-7)
    np.testing.assert_allclose(theory.eps_mean, np.arccos(0.8) / np.pi)


def test_a_push_revives_a_vanished_unit_which_may_then_vanish_again():
    def pulse(t):
        return ((t > 500) & (t < 501)).to(t)

    rule = to.WeightDecay(to.Scheduled(to.Hebbian(1), pulse), 1.0)
    lengths = solve(*pair(), rule, [501, 1001]).l.values
    square = 2 / np.pi * (1 - np.exp(-1)) ** 2 + (1 - np.exp(-2)) / 2
    np.testing.assert_allclose(lengths, square**0.5 * np.exp([0, -500]), rtol=1e-5)


def test_a_vanishing_unit_that_is_still_pushed_has_no_curve():
    rule = to.WeightDecay(to.Scheduled(to.Hebbian(1), lambda t: torch.exp(-t / 2)), 1.0)
    with pytest.raises(NoTheory, match="Q is below 1e-200"):
        solve(*pair(), rule, [600])
