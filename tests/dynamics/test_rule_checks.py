"""Rules that would give a wrong curve get an error instead, before anything is written."""

import itertools
import math
import random
from collections import deque
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from problems import Formula, Margin, RunningBaseline, every_pair, fit, linear, single

import torchonline as to

CALLS = 0
GENERATOR = np.random.default_rng(0)


class Counting(to.Rule):
    calls = 0

    def modulation(self, s):
        self.calls += 1
        return s.target * (self.calls < 10**6)

    def factor(self, t):
        self.calls += 1
        return 1.0


@dataclass(slots=True)
class CountingInSlots(to.Rule):
    calls: int = 0
    modulation = Counting.modulation


def remembering():
    recent = deque(maxlen=2)
    return lambda s: (recent.append(s.field + 0), s.target)[1]


class Shrinking(to.WeightPerturbation):
    def shrinkage(self, s):
        return 1.0


class NumberForShrinkage(to.Hebbian):
    shrinkage = 0.1


class TwoStates(RunningBaseline):
    def initial_state(self, units):
        return torch.zeros(units), torch.ones(units)


def counting_globally(s):
    global CALLS
    CALLS += 1
    return s.target * (CALLS > 0)


def counting_in_a_closure():
    seen = []
    return lambda s: (seen.append(1), s.target)[1]


def counting_with_itertools():
    counter = itertools.count()
    return lambda s: s.target * (next(counter) < 10**6)


def assigning(s):
    s.field = s.field * 2
    return s.field


def in_place(s):
    error = s.target
    error -= s.field
    return error


class BadShrinkage(to.Hebbian):
    def shrinkage(self, s):
        return s.Q.sum(-1)


class BadState(RunningBaseline):
    def step(self, s, state):
        return s.target, s.field


class NoState(RunningBaseline):
    def step(self, s, state):
        return s.target


BAD = {
    "if": (
        lambda s: s.target if (s.field[..., :1] < 0).any() else -s.target,
        "Python `if`.*torch.where",
    ),
    "max": (lambda s: max(s.t, 1) * s.target, "Python `if`.*clamp"),
    "item": (lambda s: s.target * s.Q.mean().item(), r"\(item\).*Keep it a tensor"),
    "math": (lambda s: s.target * math.exp(-s.t[0]), "math.exp.*torch.exp"),
    "numpy": (lambda s: s.target * np.exp(-s.t), "np.exp.*torch.exp"),
    "tolist": (lambda s: torch.tensor(s.target.tolist()), "tolist"),
    "torch.randn": (lambda s: torch.randn(s.field.shape), r"torch\.randn.*s\.randn"),
    "dropout": (lambda s: torch.nn.functional.dropout(s.target), r"random numbers itself.*s\.rand"),
    "np.random": (lambda s: s.target * np.random.randn(), r"np\.random.*s\.randn"),
    "rare": (lambda s: s.target * (random.random() > 1e-9), r"from random.*s\.rand"),
    "generator": (lambda s: s.target * (GENERATOR.random() < 2), r"GENERATOR.*s\.rand"),
    "attribute": (Counting(), r"changes self\.calls.*s\.t.*StatefulRule"),
    "global": (counting_globally, "changes CALLS"),
    "closure": (counting_in_a_closure(), "changes seen"),
    "itertools": (counting_with_itertools(), "changes counter"),
    "mean": (lambda s: s.target - s.target.mean(), "over the batch.*keepdim"),
    "norm": (lambda s: s.field / s.field.norm(), "over the batch"),
    "any": (lambda s: s.target * (s.field * s.target < 0).any(), "over the batch"),
    "clipping": (lambda s: s.target * (1e3 / s.target.norm()).clamp(max=1), "over the batch"),
    "len": (lambda s: s.target / len(s.field), "over the batch"),
    "method": (to.Scheduled(to.Hebbian(1.0), Counting().factor), "changes Counting.calls"),
    "slots": (CountingInSlots(), r"changes self\.calls"),
    "deque": (remembering(), "changes recent"),
    "weight rule's shrinkage": (Shrinking(0.1, 0.1), "WeightRule has no shrinkage"),
    "shrinkage as a number": (NumberForShrinkage(1.0), "must be a method"),
    "two states": (TwoStates(1.0), "one tensor.*torch.stack"),
    "row": (lambda s: s.target * s.field[0], "over the batch"),
    "keepdim": (lambda s: s.field.sum(-1) * s.target, "keepdim=True"),
    "narrow": (lambda s: s.target[..., :1], r"shape of s.field, here \[13, 3\]; got \[13, 1\]"),
    "no return": (lambda s: None, "Is a `return` missing"),
    "nan": (lambda s: s.field.sqrt(), "NaN.*clamp"),
    "1/t": (lambda s: s.target / s.t, "infinity.*t = 0"),
    "nan parameter": (Margin(1.0, math.nan), "kappa is NaN"),
    "assigning": (assigning, "changes its signals by assigning to s.field"),
    "in place": (in_place, r"changes what it reads.*s\.target\.clone"),
    "shrinkage": (BadShrinkage(1.0), "shrinkage must be.*keepdim"),
    "state": (BadState(1.0), "state of the shape"),
    "no state": (NoState(1.0), "pair"),
}


def bad_rule(name):
    rule, message = BAD[name]
    return Formula(rule) if callable(rule) else rule, message


@every_pair
@pytest.mark.parametrize("name", BAD)
def test_every_back_end_refuses(name, engine, backend, tmp_path):
    rule, message = bad_rule(name)
    with pytest.raises(ValueError, match=message):
        fit(linear(), rule, engine=engine, backend=backend, log_dir=tmp_path / "run")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", BAD)
def test_the_theory_refuses(name):
    rule, message = bad_rule(name)
    with pytest.raises(ValueError, match=message):
        to.theory.solve(*linear(), rule, [0, 1])


def test_a_forgotten_keepdim_is_caught_with_one_unit_and_one_replica():
    with pytest.raises(ValueError, match=r"got \[13, 13\].*keepdim"):
        fit(single(), Formula(lambda s: s.field.sum(-1) * s.target))


def test_a_misspelt_signal_lists_the_signals():
    with pytest.raises(AttributeError, match=r"no signal 'label'.*target"):
        fit(single(), Formula(lambda s: s.label))


def test_a_class_in_place_of_a_rule():
    with pytest.raises(TypeError, match=r"Did you mean OptimalRule\(...\)"):
        fit(single(), to.OptimalRule)


def test_python_on_constants_is_no_fault():
    rate = torch.tensor(0.5)
    rule = Formula(lambda s: (float(rate) if rate > 0 and s.field.shape[-1] == 1 else 0) * s.target)
    torch.manual_seed(0)
    ours = fit(single(), rule)
    torch.manual_seed(0)
    assert ours.simulation.equals(fit(single(), to.Hebbian(0.5)).simulation)


@pytest.mark.parametrize(
    "rule", [to.SNP(0.1, 0.01), to.WeightDecay(to.DNP(0.1, 0.01), 0.1), to.GradientRule(0.1)]
)
def test_sign_units_warn_once_where_a_rule_needs_a_slope(rule):
    with pytest.warns(UserWarning, match="sign units.*activation='linear'") as caught:
        fit(single(), rule, backend="torch")
    assert len(caught) == 1


def test_a_step_of_ones_own_warns_too():
    with pytest.warns(UserWarning, match="s.slope, which is 0"):
        to.Trainer(*single(activation=lambda u: (u > 0).double()), to.GradientRule(0.1))


class TestCheckRule:
    def test_a_rule_with_next_to_no_scatter(self):
        assert to.check_rule(to.WeightDecay(to.Hebbian(0.0), 1.0), *single(1000))

    def test_a_good_rule(self):
        student, teacher = single(1000)
        before = student.weight.clone()
        report = to.check_rule(Margin(0.5, 0.3), student, teacher)
        assert report and report.pure and report.compiles
        assert 0 < report.standard_errors < 4
        assert "Margin: ok" in str(report) and "standard errors" in str(report)
        assert torch.equal(student.weight, before) and student.examples_seen == 0

    def test_an_impure_rule(self):
        report = to.check_rule(Counting(), *single())
        assert not report and not report.pure
        assert "self.calls" in str(report)

    def test_a_rule_that_does_not_compile(self):
        report = to.check_rule(Formula(lambda s: s.target * s.t.add(3).lgamma()), *single(300))
        assert report and not report.compiles
        assert "aten.lgamma" in str(report)

    def test_a_rule_without_theory(self):
        report = to.check_rule(RunningBaseline(0.02), *linear())
        assert report and report.standard_errors is None
        assert "StatefulRule" in str(report)

    def test_a_gap_to_the_theory_shows(self):
        report = to.check_rule(to.GradientRule(1.7), *linear(8, 1), replicas=4096)
        assert not report and report.standard_errors > 4

    def test_divergence_shows(self):
        report = to.check_rule(to.GradientRule(9.0), *linear())
        assert not report and "diverged" in str(report)
