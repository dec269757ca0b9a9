"""Rules with narrow windows, against averages derived here. Sampling alone would miss them."""

import numpy as np
import pytest
import torch
from scipy.special import ndtr
from theory_cases import (
    Formula,
    N,
    assert_close_and_honest,
    density,
    made,
    pair,
    sign_error,
    textbook_curve,
)

import torchonline as to
from torchonline.theory import NoTheory, solve

SHORT = [0.5, 2.0]
PULL = np.sqrt(2 / np.pi)  # ⟨σ y⟩


def between(x, low, high):
    return ((x > low) & (x < high)).double()


def partial_moments(edges, deviation):
    """⟨1⟩ and ⟨x²⟩/⟨x²⟩ of all, over the windows `[[low, high], ...]` of a normal x."""
    z = np.array(edges).reshape(-1, 2) / deviation
    return np.diff(ndtr(z)).sum(), np.diff(ndtr(z) - z * density(z)).sum()


def gated_regression(eta, edges, on):
    """f = η (y − u) in the windows of the field `on`. The other field is a x + a normal rest."""

    def averages(t, R, Q):
        own, other = (Q, 1) if on == "u" else (1, Q)
        chance, share = partial_moments(edges, np.sqrt(own))
        xx, cross = own * share, R * share
        rest = R * R / own * share + (other - R * R / own) * chance
        uu, yy = (xx, rest) if on == "u" else (rest, xx)
        return eta * (yy - cross), eta * (cross - uu), eta**2 * (yy - 2 * cross + uu)

    return averages


STRIPES = np.arange(-9, 10)[:, None] + [0.3, 0.301]
PEAKS = (np.pi / 2 + 2 * np.pi * np.arange(-3, 3)[:, None] + np.arccos(0.9999) * np.r_[-1, 1]) / 3


@pytest.mark.parametrize(
    ("window", "edges", "eta", "on", "times"),
    [
        (lambda u: (u > 1.0) & (u < 1.3), [1.0, 1.3], 1, "u", [30.0]),
        (lambda u: (u > 1.0) & (u < 1.3), [1.0, 1.3], 1, "y", [30.0]),
        (lambda u: (u - 1.15).abs() < 0.001, [1.149, 1.151], 3, "u", [30.0]),
        (lambda u: (u - 1.15).abs() < 1e-6, [1.15 - 1e-6, 1.15 + 1e-6], 100, "y", SHORT),
        (lambda u: (u - 1) ** 2 < 1e-4, [0.99, 1.01], 1, "u", SHORT),
        (lambda u: u * u - 2 * u < 1e-8 - 1, [0.9999, 1.0001], 20, "u", SHORT),
        (lambda u: torch.exp(-1e6 * (u - 1) ** 2) > np.exp(-1), [0.999, 1.001], 5, "y", SHORT),
        (lambda u: (u - 0.3) % 1 < 0.001, STRIPES, 3, "u", SHORT),
        (lambda u: torch.sin(3 * u) > 0.9999, PEAKS, 1, "y", SHORT),
    ],
)
def test_a_window_on_a_field_or_on_the_target(window, edges, eta, on, times):
    rule = Formula(
        lambda s: eta * (s.target - s.output) * window(s.field if on == "u" else s.target)
    )
    R, Q = textbook_curve(gated_regression(eta, edges, on), times)
    expected = (1 - 2 * R + Q) / 2
    assert abs(expected[-1] - 1) > 1e-3
    assert_close_and_honest(solve(*pair(1, "linear"), rule, times), expected, 1e-6)


def test_the_small_patch_where_two_windows_cross():
    """f = 300 where u + y is within 0.002 of 1.3, and u − y is within 0.002 of 0.4."""

    def f(s):
        total, gap = s.field + s.target, s.field - s.target
        return 300 * between(total, 1.298, 1.302) * between(gap, 0.398, 0.402)

    def averages(t, R, Q, u=0.85, y=0.45):
        chance = 0.004**2 / 2 * density(y) * density((u - R * y) / (w := np.sqrt(Q - R * R))) / w
        return 300 * chance * y, 300 * chance * u, 300**2 * chance

    R, Q = textbook_curve(averages, SHORT)
    curve = solve(*pair(1, "linear"), Formula(f), SHORT)
    np.testing.assert_allclose([curve.R, curve.Q - 1], [R, Q - 1], rtol=1e-4)


def test_a_window_on_a_value_that_another_window_lets_through():
    def seen(s):
        return torch.where((s.field > 1) & (s.field < 1.01), s.target, 0)

    gated = Formula(lambda s: 100 * between(seen(s), 0.7, 0.702))
    plain = Formula(lambda s: 100 * between(s.field, 1, 1.01) * between(s.target, 0.7, 0.702))
    Q, expected = (solve(*pair(1, "linear"), rule, [1]).Q.item() for rule in (gated, plain))
    assert expected - 1 == pytest.approx(10201 * 2e-5 * density(1.005) * density(0.701), rel=1e-3)
    assert pytest.approx(expected, abs=1e-7) == Q


@pytest.mark.parametrize(
    ("branch", "chance"),
    [
        (lambda s: between(s.rand(1), 0.3, 0.305), 0.005),
        (lambda s: (s.randn(1) - 0.7).abs() < 1e-4, ndtr(0.7001) - ndtr(0.6999)),
    ],
)
def test_a_rare_branch_with_a_large_step(branch, chance):
    rule = Formula(lambda s: s.target * (0.1 + 50 * branch(s).double()))
    mean, power = 0.1 + 50 * chance, 0.01 + (50.1**2 - 0.01) * chance
    R = PULL * mean * np.array(SHORT)
    expected = sign_error(R, 1 + R**2 + power * np.array(SHORT))
    assert_close_and_honest(solve(*pair(), rule, SHORT), expected, 1e-6)


@pytest.mark.parametrize(
    ("factor", "total", "power"),
    [
        (lambda t: 10 * ((t > 300) & (t < 300.1)), 1, 10),
        (lambda t: 100.0 * ((t - 777).abs() < 0.005), 1, 100),
        (lambda t: 10.0 * (t % 300 > 299.99), 0.3, 3),
        (lambda t: torch.exp(-((t - 631) ** 2) / 0.01), 0.1 * np.pi**0.5, 0.1 * (np.pi / 2) ** 0.5),
    ],
)
def test_a_short_pulse_in_a_long_time(factor, total, power):
    """The pulses are found before any averages are taken, so one method stands for all."""
    curve = solve(*pair(), to.Scheduled(to.Hebbian(1), factor), [1000])
    R = PULL * total
    np.testing.assert_allclose([curve.R.item(), curve.Q.item()], [R, 1 + R**2 + power], rtol=1e-7)


def test_a_trainer_sees_the_pulse():
    rule = to.Scheduled(to.Hebbian(1), lambda t: 10 * ((t > 300) & (t < 300.1)))
    theory = to.Trainer(*pair(), rule, seed=0).fit(1000, times=3).theory
    np.testing.assert_allclose(theory.R, [0, PULL, PULL], atol=1e-8)


@pytest.mark.parametrize(
    ("window", "length"),
    [
        (lambda s: between(s.R, 2.0, 2.001), 0.001),
        (lambda s: ((s.R - 2).abs() < 1e-4).double(), 2e-4),
        (lambda s: ((s.R - 2) ** 2 < 1e-8).double(), 2e-4),
    ],
)
def test_a_window_in_the_overlap_that_slows_the_student(window, length):
    """R grows at the rate √(2/π) η, so the window delays it by a known time."""
    curve = solve(*pair(), Formula(lambda s: s.target * (1 - 0.999 * window(s))), [10])
    inside = length / (PULL * 0.001)
    R = PULL * (10 - inside) + length
    Q = 1 + R**2 + (10 - inside) + 1e-6 * inside
    np.testing.assert_allclose([curve.R.item(), curve.Q.item()], [R, Q], rtol=1e-6)


def test_a_window_in_the_length_that_stops_the_student():
    rule = Formula(lambda s: s.target * (1 - between(s.Q, 5.0, 5.001)))
    assert solve(*pair(2), rule, [10]).Q.item() == pytest.approx(5, abs=2e-3)


def test_a_window_in_the_readout():
    def g(s):
        return 1 - 0.99 * between(s.readout, 2.0, 2.001)

    student = pair(1, "linear", student={"readout": [0.5]})[0]
    curve = solve(student, pair(1, "linear")[1], Formula(lambda s: 0 * s.field, g=g), [5])
    assert curve.readout.item() == pytest.approx(5.5 - 0.099, abs=1e-7)


@pytest.mark.parametrize(
    ("bump", "area", "power"),
    [
        (lambda x: torch.exp(-x * x), np.pi**0.5, (np.pi / 2) ** 0.5),
        (lambda x: 1 / (1 + x * x) ** 2, np.pi / 2, 5 * np.pi / 16),
        (lambda x: x * torch.exp(-x * x), 0, (np.pi / 2) ** 0.5 / 4),
        (lambda x: torch.tanh(x + 1) - torch.tanh(x - 1), 4, 4 * (2 / np.tanh(2) - 1)),
    ],
)
def test_a_narrow_smooth_bump(bump, area, power):
    def averages(t, R, Q):
        mass = 1e-5 * density(1.15 / np.sqrt(Q)) / np.sqrt(Q)
        return 200 * area * mass * 1.15 * R / Q, 200 * area * mass * 1.15, 200**2 * power * mass

    rule = Formula(lambda s: 200 * bump((s.field - 1.15) / 1e-5) + 0 * s.target)
    Q = textbook_curve(averages, SHORT)[1]
    np.testing.assert_allclose(solve(*pair(1, "linear"), rule, SHORT).Q, Q, rtol=1e-6)


def four_slanted_windows(s):
    sides = torch.cat([s.field + s.target, s.field.flip(-1) - 2 * s.target], -1)
    return 1e7 * between(sides, 0.3, 0.301).prod(-1, keepdim=True)


def disc(s):
    return 1e4 * (((s.field - 1) ** 2).sum(-1, keepdim=True) < 1e-7).expand_as(s.field)


@pytest.mark.parametrize(
    "extra",
    [
        lambda s: 1e3 * between(s.field, 1.15, 1.150001),
        lambda s: 1e3 * torch.exp(-(((s.field - 1.15) / 1e-6) ** 2)),
        lambda s: 1e3 * between(s.rand(2), 0.3, 0.300001),
        lambda s: 1e4 * (s.field > 5.5),
        lambda s: 1e4 * between(s.field, 1.15, 1.1503) * between(s.target, 0.2, 0.2003),
        lambda s: 1e4 * between(s.field, 1.15, 1.150001) * between(s.t, 0.3, 0.31),
        disc,
        four_slanted_windows,
    ],
)
def test_what_is_too_narrow_for_several_units_is_refused(extra):
    rule = Formula(lambda s: 0.3 * (s.target - s.output) + extra(s))
    with pytest.raises(NoTheory, match=r"too rare .* narrow window"):
        solve(*pair(2, "linear"), rule, [0.5])


def test_two_narrow_bumps_that_cross_at_a_slant():
    def rate(s):
        square = (s.field + s.target - 1.2) ** 2 + (s.field - s.target + 0.2) ** 2
        return torch.exp(-square / 2e-6) / (np.pi * 1e-6 * density(0.5) * density(0.7))

    Q = solve(*pair(1, "linear"), Formula(lambda s: 0 * s.field, rate), [1e-4]).Q.item()
    assert pytest.approx(2e-4, rel=1e-3) == 1 - Q


def test_two_narrow_windows_that_repeat_are_refused():
    def rate(s):
        sides = torch.cat([s.field + s.target, s.field - s.target], -1) % 1
        return 1e6 * between(sides, 0.3, 0.301).prod(-1, keepdim=True)

    with pytest.raises(NoTheory, match="too rare"):
        solve(*pair(1, "linear"), Formula(lambda s: 0 * s.field, rate), [0.01])


def test_a_wider_window_for_several_units():
    rule = Formula(lambda s: (s.target - s.output) * between(s.field, 1.0, 1.3))
    R, Q = textbook_curve(gated_regression(1, [1.0, 1.3], "u"), [5.0])
    assert_close_and_honest(solve(*pair(2, "linear"), rule, [5]), 1 - 2 * R + Q, 5e-3)


def test_a_schedule_from_a_table_with_a_short_pulse():
    def factor(t):
        edges = torch.tensor([1.0, 5.0, 5.00001, 9.9], dtype=t.dtype)
        return torch.tensor([1.0, 0.0, 1e5, 0.0, 2.0]).to(t)[torch.bucketize(t, edges)]

    curve = solve(*pair(), to.Scheduled(to.Hebbian(1), factor), [10])
    assert curve.R.item() == pytest.approx(2.2 * PULL, rel=1e-6)


def among_edges(u):
    return torch.cat([u, 0 * u + 1.15, 0 * u + 1.152], -1)


@pytest.mark.parametrize(
    "inside",
    [
        lambda u: torch.searchsorted(torch.tensor([1.15, 1.152], dtype=u.dtype), u) == 1,
        lambda u: among_edges(u).sort().indices[..., 1:2] == 0,
        lambda u: among_edges(u).topk(2).values[..., 1:] == u,
        lambda u: among_edges(u).median(-1, keepdim=True).indices == 0,
        lambda u: (u - 1.151).hardshrink(0.001) == 0,
    ],
    ids=["searchsorted", "sort", "topk", "median", "hardshrink"],
)
def test_a_window_made_by_sorting_or_searching(inside):
    rule = Formula(lambda s: (s.target - s.output) * inside(s.field))
    R, Q = textbook_curve(gated_regression(1, [1.15, 1.152], "u"), [50.0])
    assert_close_and_honest(solve(*pair(1, "linear"), rule, [50]), (1 - 2 * R + Q) / 2, 1e-6)


@pytest.mark.parametrize(
    "rule",
    [
        Formula(lambda s: s.target * (among_edges(s.field).mode(-1, keepdim=True).indices == 0)),
        to.Scheduled(to.Hebbian(1), lambda t: (t.half() == 5).to(t)),
    ],
)
def test_a_rule_whose_jumps_cannot_be_located_is_refused(rule):
    with pytest.raises(NoTheory, match=r"cannot be located.* aten\.(mode|_to_copy)"):
        solve(*pair(), rule, [10])


def test_a_smooth_operation_that_does_not_compile_has_its_theory():
    rule = Formula(lambda s: (s.target - s.output).logcumsumexp(-1))
    assert_close_and_honest(solve(*pair(1, "linear"), rule, [1]), np.exp(-1), 1e-5)


@pytest.mark.parametrize("clock", [lambda s: s.t, lambda s: s.readout[..., :1] - 1])
def test_two_windows_that_overlap_only_for_a_moment(clock):
    """One window slides over the other near t = 6, and Q gains ∫ (2 f u + f²) dt."""

    def f(s):
        return 30 * between(s.field, 0.999, 1.001) * between(s.field + 5 - clock(s), -0.001, 0.001)

    student = pair(1, "linear", student={"readout": [1.0]})[0]
    rule = Formula(f, g=lambda s: torch.ones_like(s.field))
    Q = solve(student, pair()[1], rule, [500]).Q.item()
    assert pytest.approx((60 + 900) * 0.002**2 * density(1), rel=2e-3) == Q - 1


def near(x, centre, reach):
    return between(x, centre - reach, centre + reach)


@pytest.mark.parametrize(
    ("window", "t_max", "area"),
    [
        (lambda u, v, b: near(u, 0.3, 0.02) * near(u, b, 0.02), 1, 0.04**2 * density(0.3)),
        (
            lambda u, v, b: near(u - v, 1, 0.2) * near(u - v, b - 5, 0.2),
            500,
            0.4**2 * density(0.5**0.5) * 0.5**0.5,
        ),
        (lambda u, v, b: near(b + 1e-6 * u, 0.5, 1e-3), 1, 2e-3),
        (lambda u, v, b: b * b - 0.6 * b + 0.09 < 1e-6, 1, 2e-3),
        (lambda u, v, b: near(b + to.sgn(u), 1.3, 1e-3), 1, 1e-3),
    ],
    ids=["slowly", "quickly", "nearly sharp", "in a dip", "for half of the examples"],
)
def test_windows_that_a_parameter_of_a_head_passes(window, t_max, area):
    """The bias b is t, and the `area` is ∫ ⟨window⟩ dt. So ln Q falls by 0.02."""
    rule = Formula(
        lambda s: 0 * s.field,
        lambda s: 0.01 / area * window(*s.field.split(1, -1), s.readout).double(),
        lambda s: torch.ones_like(s.readout),
    )
    teacher = pair(2, "linear")[1]
    student = to.Student(N, 2, head=to.Bias(0.0), **made(1)).initialize(teacher, R_J=0.0, Q=1.0)
    Q = solve(student, teacher, rule, [t_max]).Q.item()
    assert pytest.approx(np.exp(-0.02), abs=1e-3) == Q  # the error of Sobol points


class AnswersInAWindow(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.b = torch.nn.Parameter(torch.zeros(1))

    def forward(self, u):
        return near(self.b, 0.5, 1e-3) + 0 * u


def test_a_window_that_a_parameter_of_a_tutors_head_passes():
    """The tutor's b is t. While it answers 1, for a time of 0.002, ln Q falls by 2."""
    rising = Formula(lambda s: 0 * s.field, g=lambda s: torch.ones_like(s.readout))
    shrinking = Formula(lambda s: 0 * s.field, lambda s: 500 * s.target)
    pupil, teacher = pair(1, "linear")
    learners = {"tutor": to.Student(N, head=AnswersInAWindow(), **made(3)), "pupil": pupil}
    rules = {"tutor": rising, "pupil": shrinking}
    Q = solve(learners, teacher, rules, [0, 1], learns_from={"pupil": "tutor"}).Q
    first, last = Q.sel(learner="pupil").values.ravel()
    assert pytest.approx(np.exp(-2), rel=1e-3) == last / first


@pytest.mark.parametrize("end", [1.155, 1.1503])
def test_the_error_of_an_activation_with_a_narrow_window(end):
    student, teacher = pair(1, lambda u: 20 * between(u, 1.15, end))
    chance = ndtr(end) - ndtr(1.15)
    error = solve(student, teacher, to.Hebbian(0), [0]).eps_g.item()
    assert error == pytest.approx(400 * chance * (1 - chance), rel=1e-6)
