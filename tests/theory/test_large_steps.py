"""A trainer draws no curve where single steps are too large for its runs to follow the ODE."""

import pytest
import torch
from theory_cases import Formula, pair

import torchonline as to


def descent(s):
    return 0.5 * (s.target - s.output)


class InEpisodes(to.EpisodeRule):
    def __init__(self, length):
        self.length = length

    def modulation(self, s):
        return descent(s)


class WithGain(to.StatefulRule):
    """Gradient descent whose rate relaxes to 1/2 from `first`, with a random shrinkage."""

    def __init__(self, first, noise=0.0):
        self.first, self.noise = first, noise

    def initial_state(self, units):
        return torch.tensor([self.first])

    def step(self, s, gain):
        return gain * (s.target - s.output), 0.5 * gain + 0.25

    def shrinkage(self, s):
        return self.noise * s.randn(1)


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        (Formula(descent, lambda s: 8 * s.randn(1)), "so random"),
        (Formula(descent, lambda s: 0.3 * s.randn(1)), None),
        (to.WeightDecay(to.GradientRule(1), 20), "replaces 33% of a unit"),
        (to.WeightDecay(to.GradientRule(1), 1), None),
        (InEpisodes(15), "one episode of InEpisodes takes a student 12%"),
        (InEpisodes(2), None),
        (WithGain(0.5, noise=8.0), "so random"),
        (to.WeightDecay(WithGain(0.5), 20), "replaces 33% of a unit"),
        (WithGain(5.0), "forgotten its first state"),
        (WithGain(0.0, noise=0.3), None),
    ],
)
def test_the_curve_is_drawn_only_where_the_runs_follow_it(rule, cause):
    modules = pair(1, "linear", noise_var=0.1)
    ode = to.theory.solve(*modules, rule, [2]).Q.item()
    result = to.Trainer(*modules, rule, replicas=512, seed=0).fit(2, times=[2])
    gap = abs(result.simulation.Q.mean().item() / ode - 1)
    if cause is None:
        assert gap < 0.04 and result.theory.Q.item() == pytest.approx(ode, rel=1e-3)
    else:
        assert gap > 0.05 and result.theory is None and cause in result.theory_note
