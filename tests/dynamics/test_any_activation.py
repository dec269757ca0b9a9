"""eps_g of activations that are given as functions, against closed forms and counts."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import assert_mean, fit
from scipy import special

import torchonline as to

DOUBLE = {"dtype": torch.float64}


def at_start(student, teacher, **options):
    still = fit((student, teacher), to.Hebbian(0.0), 0, backend="torch", **options)
    return still.simulation.isel(replica=0, t=0)


def pair(activation, angle, length=1.0, other_length=None):
    teacher, student = (x(2, activation=activation, **DOUBLE) for x in (to.Teacher, to.Student))
    teacher.weight.copy_(torch.tensor([length, 0], **DOUBLE))
    direction = torch.tensor([[np.cos(angle), np.sin(angle)]], **DOUBLE)
    student.weight.data = (other_length or length) * direction
    return student, teacher


def error_of_steps(places, heights, angle):
    """½ ⟨(g(u) − g(v))²⟩ for g = Σ hᵢ Θ(u − aᵢ), from bivariate normal orthants by Owen's T."""
    a, b = np.meshgrid(places, places)
    cosine, sine = np.cos(angle), np.sin(angle)
    apart = special.owens_t(a, (b - cosine * a) / (a * sine)) + 0.5 * (a * b < 0)
    apart += special.owens_t(b, (a - cosine * b) / (b * sine))
    return heights @ (apart - abs(special.ndtr(a) - special.ndtr(b)) / 2) @ heights


def staircase(u):
    return torch.round(4 * u) / 4


@pytest.mark.parametrize(("angle", "length"), [(0.045, 1), (1, 1), (3, 0.3), (1e-4, 1), (0.01, 9)])
def test_a_staircase(angle, length):
    places = np.arange(-36 * length, 36 * length).round() / 4 + 0.125
    exact = error_of_steps(places / length, np.full(len(places), 0.25), angle)
    assert at_start(*pair(staircase, angle, length)).eps_g == pytest.approx(exact, rel=1e-8)


@settings(max_examples=8)
@given(
    st.lists(st.tuples(st.floats(0.01, 2), st.integers(-7, 0)), min_size=1, max_size=4),
    st.sampled_from([1e-3, 1, 300]),
    st.sampled_from([1e-3, 0.3, 2.5]),
)
def test_windows_of_any_width_at_any_scale(windows, length, angle):
    def activation(u):
        inside = ((u / length - a) * (u / length - a - 10.0**n) < 0 for a, n in windows)
        return sum(x.double() for x in inside)

    places = np.array([x for a, n in windows for x in (a, a + 10.0**n)])
    exact = error_of_steps(places, np.tile([1.0, -1], len(windows)), angle)
    got = at_start(*pair(activation, angle, length)).eps_g
    assert got == pytest.approx(exact, rel=1e-6, abs=1e-12)


def test_a_narrow_window_in_which_another_entry_is_the_largest():
    def activation(u):
        entries = torch.full_like(u, 0.7), 0.7 + 1e-8 - (u - 0.37) ** 2
        return torch.stack(entries, -1).argmax(-1).double()

    exact = error_of_steps(0.37 + np.array([-1e-4, 1e-4]), np.array([1.0, -1]), 0.3)
    assert at_start(*pair(activation, 0.3)).eps_g == pytest.approx(exact, rel=1e-6)


@pytest.mark.parametrize(
    ("angle", "a", "b"), [(0.045, 1, 1), (1e-9, 1, 1), (1e-3, 10, 10.01), (3.1, 1, 1)]
)
def test_a_fast_sine(angle, a, b):
    def decay(variance):
        return np.expm1(-450 * variance)

    chord = 4 * a * b * np.sin(angle / 2) ** 2
    exact = decay((a + b) ** 2 - chord) - (decay(4 * a * a) + decay(4 * b * b)) / 2
    exact -= decay((a - b) ** 2 + chord)
    student, teacher = pair(lambda u: torch.sin(30 * u), angle, a, b)
    assert at_start(student, teacher).eps_g == pytest.approx(exact / 2, rel=1e-6, abs=0)
    theory = to.theory.solve(student, teacher, to.Hebbian(0.0), [0])
    assert theory.eps_g == pytest.approx(exact / 2, rel=1e-6, abs=0)


def test_a_staircase_at_a_large_length():
    """There the rounding is noise of the variance 1/192 on each side."""
    exact = 200**2 * (1 - np.cos(0.01)) + 1 / 192
    assert at_start(*pair(staircase, 0.01, 200)).eps_g == pytest.approx(exact, rel=1e-8)


def test_errors_that_lie_in_the_tails():
    exact = -np.exp(2 * 25) * np.expm1(-25 * (1 - np.cos(0.1)))
    assert at_start(*pair(torch.exp, 0.1, 5)).eps_g == pytest.approx(exact, rel=1e-8)
    rare = at_start(*pair(lambda u: (u > 10).double(), 0.1)).eps_g
    assert rare == pytest.approx(2 * special.owens_t(10, np.tan(0.05)), rel=1e-8, abs=0)
    assert at_start(*pair(lambda u: (u > 37).double(), 0.1)).eps_g < 1e-290


def test_a_student_that_computes_in_numpy():
    student, teacher = pair(staircase, 0.045)
    expected = at_start(student, teacher).eps_g.item()
    student.activation = lambda u: torch.from_numpy(np.round(4 * u.detach().numpy()) / 4)
    assert at_start(student, teacher).eps_g == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize("activation", [lambda u: u.float() % 0.9, lambda u: u.sin().round() * u])
def test_committees_votes_and_clusters_against_counts(activation):
    teacher = to.Teacher(4, 2, activation=activation, readout=[1.0, -0.5], **DOUBLE)
    voters = {x: to.Student(4, 2, activation=activation, readout=[1, -0.4], **DOUBLE) for x in "ab"}
    for voter in voters.values():
        voter.weight.data = teacher.weight + 0.05 * voter.weight.data
    clusters = to.Clusters(torch.randn(3, 4), [1.0, 0.5, -2], variances=[1, 0.01, 0])
    x, (points, labels) = torch.randn(200_000, 4, **DOUBLE), clusters.sample(200_000)
    with torch.no_grad():
        gaps = [(voter(x) - teacher(x))[:, 0] for voter in voters.values()]
        on_clusters = (voters["a"](points.double()) - labels)[:, 0]
    got = at_start(voters, teacher, vote=["a", "b"])
    assert_mean(torch.stack(gaps, 1) ** 2 / 2, got.eps_g)
    assert_mean((sum(gaps) / 2) ** 2 / 2, got.eps_vote)
    assert_mean(on_clusters**2 / 2, at_start(voters["a"], clusters).eps_g)


@pytest.mark.parametrize(
    ("activation", "cause"),
    [
        (lambda u: 1 / (u - 0.31), "a pole"),
        (lambda u: torch.round(1e5 * u) % 2, "more than 65,536 jumps"),
        (lambda u: torch.exp(u * u / 3), "grows too fast"),
    ],
)
def test_what_cannot_be_integrated_is_nan_with_its_cause(activation, cause):
    with pytest.warns(UserWarning, match=cause):
        got = at_start(*pair(activation, 0.3))
    assert np.isnan(got.eps_g) and np.isfinite(got.R_J)


def test_functions_that_differ_only_in_a_number_do_not_share_their_jumps():
    threshold = torch.zeros((), **DOUBLE)
    for place in (0.5, 0.6):
        threshold.fill_(place)
        got = at_start(*pair(lambda u: (u > threshold).double(), 0.01)).eps_g
        assert got == pytest.approx(2 * special.owens_t(place, np.tan(0.005)), rel=1e-8)
