"""What the theory reads from a rule's trace, and the search for the roots of its margins."""

import math
import re

import numpy as np
import pytest
import torch
from theory_cases import Formula, pair

import torchonline as to
from torchonline._support.gaussian.roots import LineFunctions, even_grid, find_cuts
from torchonline.compiler import trace
from torchonline.compiler.margins import SWITCH, MarginAnalysis
from torchonline.compiler.primitives import PRIMITIVES
from torchonline.compiler.program import Instruction, evaluate
from torchonline.dynamics.building import build_model
from torchonline.dynamics.config import Config
from torchonline.theory.averages.probe import RANDOM


def analysed(rule, varying=RANDOM):
    student, teacher = pair(2, "linear")
    (lesson,) = build_model(Config(student, teacher, rule)).lessons
    return MarginAnalysis(trace(lesson), varying)


@pytest.mark.parametrize(
    ("f", "degree", "is_smooth"),
    [
        (lambda s: (s.target - s.output) / (1 + s.Q).sqrt(), 1, True),
        (to.DNP(0.1, 0.01).modulation, 3, True),
        (lambda s: torch.where(s.t < 5, s.field**2, s.field.prod(-1, keepdim=True) ** 2), 4, True),
        (lambda s: s.field * s.rand(2), math.inf, True),
        (lambda s: torch.tanh(s.field) + (3 + s.field**2).lgamma(), math.inf, True),
        (lambda s: s.field.clamp(-1e9, 1e9), math.inf, False),
        (lambda s: s.field.amax(-1, keepdim=True) * s.target, math.inf, False),
        (lambda s: s.field.long() * s.target, math.inf, False),
        (lambda s: s.field.sort().values, math.inf, False),
    ],
)
def test_the_degree_and_smoothness(f, degree, is_smooth):
    analysis = analysed(Formula(f))
    assert (analysis.degree, analysis.is_smooth) == (degree, is_smooth)


def test_each_switch_names_its_inputs():
    rule = Formula(lambda s: (s.field < s.Q) * (s.t > 3) * s.target.abs() * (s.rand(1) < 0.5))
    margins = analysed(rule, (*RANDOM, "t", "Q")).margins
    inputs = {" ".join(sorted(margin.inputs)) for margin in margins if margin.kind == SWITCH}
    assert inputs == {"Q field", "t", "fixed_field", "uniforms"}


def test_an_unknown_threshold_is_reported():
    rule = Formula(lambda s: s.target * (s.field < (s.target > 0).double().logcumsumexp(-1)))
    assert analysed(rule).unread == "aten.logcumsumexp"


@pytest.mark.parametrize("name", [x for x in PRIMITIVES if not re.match("int_|.*_bits", x)])
def test_numpy_computes_every_primitive_as_torch_does(name):
    renamed = {"truediv": "div", "fabs": "abs", "rint": "round", "copy": "clone"}
    special = {"single": lambda a: a.float(), "where": lambda a, b, c: torch.where(a != 0, b, c)}
    torch_name = renamed.get(name, name)
    function = special.get(name) or getattr(torch, torch_name, None) or getattr(torch.special, name)
    pairs = "add sub mul truediv lt le eq ne copysign pow fmod hypot atan2 maximum minimum"
    count = 3 if name == "where" else 1 + (name in pairs.split())
    slots = np.random.default_rng(0).standard_normal((4, 50)).round(1)
    evaluate([Instruction(name, range(3, 4), tuple(np.arange(count)[:, None]), "")], slots)
    expected = function(*torch.from_numpy(slots[:count])).double()
    np.testing.assert_allclose(slots[3], expected, rtol=1e-12, atol=1e-15)


@pytest.mark.parametrize(
    ("function", "is_periodic", "roots"),
    [
        (lambda x: (x - 1) ** 2 - 1e-12, False, [1 - 1e-6, 1 + 1e-6]),
        (lambda x: 1e-8 - (x - 7.99) ** 2, False, [7.9899, 7.9901]),
        (lambda x: np.exp(x) - 3, False, [math.log(3)]),
        (lambda x: 10 * x + 0.5, True, (np.arange(-80, 80) + 0.5) / 10),
    ],
)
def test_roots_between_the_points_of_a_coarse_grid(function, is_periodic, roots):
    stage = LineFunctions(lambda _, x: function(x)[None], np.array([is_periodic]), np.array([True]))
    cuts = find_cuts([stage], even_grid(-8, 8, 4), 1, 1e-15)
    np.testing.assert_allclose(np.sort(cuts.places), roots, rtol=0, atol=1e-12)
