"""The compiled loop over Sobol points gives the averages that torch gives on the same points."""

import numpy as np
import pytest
import torch
from theory_cases import Formula, committee, ensemble, own_gradient, pair, reinforce

import torchonline as to
from torchonline._support.reproducibility import plain_torch
from torchonline.compiler import primitives
from torchonline.dynamics import building
from torchonline.dynamics.lesson import Lesson
from torchonline.theory import solve
from torchonline.theory.averages import fused
from torchonline.theory.averages.clouds import FixedCloud, SobolAverages
from torchonline.theory.budget import Budget
from torchonline.theory.equations import Equations
from torchonline.theory.posing import pose

TWO_LAYERS = Formula(
    lambda s: (s.target - s.output) * s.slope * s.readout / (1 + s.t),
    rate=lambda s: 0.1 * s.Q * s.field**2,
    g=lambda s: (s.target - s.output) * s.hidden,
)


class Coupled(to.Rule):
    """It has every kind of answer, and a number of slow variables that no units divide."""

    def initial_state(self, units):
        return torch.arange(1.0, 8)

    def modulation(self, s):
        return s.state[..., :1] * (s.target - s.output) * s.slope

    def shrinkage(self, s):
        return s.field.abs()

    def mixing(self, s):
        return s.Q_matrix * s.hidden[..., None]

    def state_change(self, s):
        return s.state * s.output


def cloud_at_start(student, teacher, rule):
    with plain_torch():
        model, start = pose(building.Config(student, teacher, rule))
        (probe,) = Equations(model, start, (0.0, 1.0), Budget(1e9)).probes
    return SobolAverages(probe, 1024, seed=0), probe.start


@pytest.mark.parametrize(
    ("modules", "rule"),
    [
        (lambda: committee(kind="relu"), TWO_LAYERS),
        (lambda: ensemble(units=2, count=3, flip_prob=0.1, noise_var=0.2), Formula(reinforce)),
        (lambda: pair(3, R_J=0.4), Formula(lambda s: s.target * (1 - s.R_J), lambda s: 0.3)),
        (lambda: committee(kind="relu"), Coupled()),
    ],
)
def test_the_compiled_sums_are_torchs_at_the_same_price(modules, rule):
    cloud, state = cloud_at_start(*modules(), rule)
    budget = cloud.probe.budget
    before, compiled, between = budget.left, cloud(0.7, state), budget.left
    plain = FixedCloud.__call__(cloud, 0.7, state)
    assert cloud._fused is not None and before - between == between - budget.left
    for ours, theirs in zip(compiled, plain, strict=True):
        if ours is not None or theirs is not None:
            np.testing.assert_allclose(ours, theirs, rtol=1e-10, atol=1e-13)


def test_a_solution_asks_torch_only_to_check_and_to_search(monkeypatch):
    calls, steps, ask, averages = [], [], Lesson.__call__, SobolAverages.__call__
    monkeypatch.setattr(Lesson, "__call__", lambda *a: calls.append(1) or ask(*a))
    monkeypatch.setattr(SobolAverages, "__call__", lambda *a: steps.append(1) or averages(*a))
    modules, times = committee(kind="relu"), np.linspace(0, 10, 6)
    curve = solve(*modules, own_gradient(0.3), times)
    assert len(calls) < len(steps) / 4
    exact = solve(*modules, to.GradientRule(0.3), times, method="analytic")
    assert np.abs(curve.eps_g - exact.eps_g).max() <= curve.attrs["error_estimate"]


def test_a_rule_that_cannot_be_compiled_keeps_torch():
    rule = Formula(lambda s: s.target * torch.lgamma(2 + s.field.abs()))
    cloud, state = cloud_at_start(*pair(2), rule)
    assert cloud._fused is None and (cloud(0.0, state).noise.diagonal() > 0).all()


def test_machine_code_that_answers_otherwise_is_not_used(monkeypatch):
    monkeypatch.setitem(primitives.PRIMITIVES, "sinh", primitives.PRIMITIVES["sin"])
    cloud, _ = cloud_at_start(*pair(2), Formula(lambda s: s.target * torch.sinh(s.field)))
    assert cloud._fused is None
    fused._kernel.cache_clear()
