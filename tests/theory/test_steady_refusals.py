"""`fixed_point` says that a state oscillates or grows for ever, and only where that is true."""

import math

import numpy as np
import pytest
import torch
from theory_cases import Formula, committee, pair

import torchonline as to
from torchonline.theory import NoTheory, fixed_point, solve


class WithState(to.Rule):
    """Learns nothing, while its slow variables follow an ODE of their own."""

    def __init__(self, velocity, *start):
        self.velocity, self.start = velocity, start

    def initial_state(self, units):
        return torch.tensor(self.start, dtype=torch.float64)

    def modulation(self, s):
        return 0 * s.field

    def state_change(self, s):
        return torch.stack(self.velocity(*s.state.unbind(-1)), -1)


def end_of(velocity, *start):
    return fixed_point(*pair(1, "linear"), WithState(velocity, *start))


def circling(x, y, gain):
    """The radius r has dr/dt = r (gain − r²), and the period is 2π."""
    growth = gain - x * x - y * y
    return growth * x - y, growth * y + x


def test_a_state_at_zero():
    rule = Formula(
        lambda s: 0.2 * (s.target - s.output) * s.slope,
        lambda s: 0.5,
        lambda s: 0.2 * (s.target - s.output) * s.hidden - 0.5 * s.readout,
    )
    point = fixed_point(*committee([[1.0]], [[0.3]], noise_var=0), rule)
    assert point.Q == point.readout == 0 and point.eps_g == pytest.approx(1 / 6) and point.stable
    coupling = 0.2 * math.sqrt(2) / math.pi  # of R and the readout
    assert point.eigenvalues.values == pytest.approx([-0.5 + coupling, -0.5 - coupling, -1])


def test_a_readout_that_starts_near_zero_does_not_rest_there():
    student, teacher = committee([[1.0]], [[0.3]], noise_var=0)
    student.readout.data *= 1e-9
    point = fixed_point(student, teacher, to.GradientRule(1, readout_eta=1))
    assert [point.readout.item(), point.R.item()] == pytest.approx([1, 1])


def test_a_limit_cycle_oscillates():
    with pytest.raises(NoTheory, match=r"oscillates with a period of 6\.283;"):
        end_of(lambda x, y: circling(x, y, 1), 0.5, 0)


def test_a_slowly_damped_spiral_does_not_oscillate():
    with pytest.raises(NoTheory, match=r"circles with a period of 6\.283, .* by only 3e-05"):
        end_of(lambda x, y: (-y - 1e-5 * x, x - 1e-5 * y), 1, 0)
    rule = to.Momentum(to.GradientRule(0.5), 1 - 0.05 / 60)
    point = fixed_point(*pair(1, "linear", noise_var=0.1), rule)
    assert point.eps_g == pytest.approx(1 / 60) and point.eigenvalues[0].real == pytest.approx(
        -0.025
    )


def test_an_oscillation_on_a_plateau_ends():
    """Until t = 30 the third variable stays within 10⁻⁶ of its unstable value."""
    point = end_of(
        lambda x, y, a: (*circling(x, y, 5 - 4 * a), 0.5 * (a - 1) * (2 - a)), 1, 0, 1 + 1e-13
    )
    np.testing.assert_allclose(point.rule_state, [0, 0, 2], atol=1e-9)


def test_a_sum_grows_for_ever_unless_a_plateau_ends():
    with pytest.raises(NoTheory, match="rule_state grows for ever"):
        end_of(lambda b: (1 / b,), 1)
    # The second variable gains ln(1/a₀) over the rate of the first.
    point = end_of(lambda a, b: (0.02 * a * (1 - a), 1 - a), 1e-4, 0)
    assert point.rule_state.values == pytest.approx([1, math.log(1e4) / 0.02])


@pytest.mark.filterwarnings("ignore:There is no attrs")
def test_a_limit_that_is_neared_as_one_over_t_is_not_stepped_over():
    """Beyond 100 the variable would blow up, but it never gets there."""
    point = end_of(lambda b: (b * (1 - b / 100) ** 2,), 0.1)
    assert point.rule_state.item() == pytest.approx(100)


class FallingRate(WithState):
    def modulation(self, s):
        return s.state * (s.target - s.output)


@pytest.mark.parametrize(
    ("kind", "rule", "is_endless"),
    [
        ("linear", to.GradientRule(2.5), True),
        ("linear", Formula(lambda s: 3 * (s.target - s.output), lambda s: 1e-20 * s.Q), False),
        ("linear", Formula(lambda s: s.target), True),
        ("linear", Formula(lambda s: s.target, lambda s: 1e-14), False),
        ("linear", FallingRate(lambda eta: (0.01 * (1 - eta),), 4), False),
        # An erf unit has a steady state up to η = π/asin(1/3) = 9.2444, where its Q is infinite.
        ("erf", to.GradientRule(9.25), True),
        ("erf", to.GradientRule(9.24), False),
    ],
)
def test_q_grows_for_ever_only_where_no_far_state_stops_it(kind, rule, is_endless):
    with pytest.raises(NoTheory, match="still growing") as refusal:
        fixed_point(*pair(1, kind), rule)
    assert ("Q grows for ever" in str(refusal.value)) == is_endless


def test_a_far_steady_state_is_found():
    point = fixed_point(*pair(1, "erf"), to.GradientRule(8.5))
    late = solve(*pair(1, "erf"), to.GradientRule(8.5), [1e7])
    assert pytest.approx(late.Q.item()) == point.Q and point.Q > 100
