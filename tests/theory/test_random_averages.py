"""For rules composed at random, the theory's first step is the plain average over examples."""

import re

import numpy as np
import torch
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st
from theory_cases import Formula, made

import torchonline as to
from torchonline.theory import NoTheory, solve

EXAMPLES, STEP = 200_000, 1e-5
SIGNALS = ["u", "target", "(target - output)", "(target * u)", "xi", "r", "(u * Q)"]
WINDOWS = [
    "(({a} - {c}).abs() < {w}).double() / {w} ** 0.5",
    "(({a} - {c}) ** 2 < {w} ** 2).double() / {w} ** 0.5",
    "(({a} > {c}) & ({a} < {c} + 2 * {w})).double() / {w} ** 0.5",
    "(({a}) % 0.9 < {w}).double()",
    "torch.exp(-(({a} - {c}) / {w}) ** 2) / {w} ** 0.5",
]
OTHERS = [
    "torch.tanh({a})",
    "torch.relu({a} - {c})",
    "({a} - {c}).abs()",
    "({a}).clamp(max={c})",
    "torch.floor({a} + {c})",
    "torch.sign({a} - {c})",
    "torch.sin(2 * {a})",
    "({a} > {c}).double()",
    "({a} + {b})",
    "({a} * {b})",
    "torch.maximum({a}, {b})",
    "torch.where({a} < {c}, {b}, {a})",
]


def applied(functions, parts):
    numbers = {"c": st.sampled_from([0.23, 0.61, -0.83]), "w": st.sampled_from([0.005, 0.03, 0.3])}
    return st.builds(str.format, st.sampled_from(functions), a=parts, b=parts, **numbers)


PLAIN = st.sampled_from(SIGNALS)
VALUES = PLAIN | applied(OTHERS, PLAIN)
FACTORS = applied(WINDOWS, VALUES) | applied(OTHERS, VALUES)
FORMULAS = st.builds("{} * {}".format, st.sampled_from(SIGNALS[:3]), FACTORS)
MODELS = st.sampled_from([(1, "linear"), (1, "sign"), (1, "erf"), (2, "sign"), (2, "linear")])
ACTIVATIONS = {"sign": to.sgn, "linear": lambda u: u, "erf": lambda u: torch.erf(u / 2**0.5)}


def error(activation, R, Q, T):
    if activation == "sign":
        return torch.arccos(R / (Q * T).sqrt()).mean() / np.pi
    if activation == "linear":
        return (T - 2 * R + Q).sum() / 2
    cross = torch.arcsin(R / ((1 + Q) * (1 + T)).sqrt())
    return (torch.arcsin(Q / (1 + Q)) + torch.arcsin(T / (1 + T)) - 2 * cross).sum() / np.pi


class Names(dict):
    """The signals of a formula, each made when it is first read."""

    def __init__(self, **makers):
        self.makers = makers

    def __missing__(self, name):
        return self.setdefault(name, self.makers[name]())


def first_step_misses(formula, units, activation):
    """How far the theory's rates are from the sampled ones, in standard errors, or None.

    The error estimate is that of eps_g. Where it is negligible, R and Q must be right too.
    """
    student = to.Student(6, units, activation=activation, **made(1))
    teacher = to.Teacher(6, units, activation=activation, **made(2))

    def rule(s):
        signals = {name: lambda name=name: getattr(s, name) for name in ("target", "output", "Q")}
        own = {"u": lambda: s.field, "xi": lambda: s.randn(units), "r": lambda: s.rand(units)}
        return eval(formula, {"torch": torch}, Names(**signals, **own))

    try:
        curve = solve(student, teacher, Formula(rule), [0, STEP])
    except NoTheory:
        assert units > 1 or re.search(r"\b(xi|r)\b", formula)  # only Sobol points may give up
        return None

    source, W = made(3), student.weight.detach()
    x = torch.randn(EXAMPLES, 6, **source)
    u, y, g = x @ W.T, x @ teacher.weight.T, ACTIVATIONS[activation]
    names = {"u": u, "target": g(y), "output": g(u), "Q": W.square().sum(1)}
    names |= {"xi": torch.randn(u.shape, **source), "r": torch.rand(u.shape, **source)}
    f = eval(formula, {"torch": torch}, names)
    if f.count_nonzero() < 200:  # too few for a standard error
        return None
    dR, dQ = f * y, 2 * f * u + f * f
    R, Q = ((W * rows).sum(1).requires_grad_() for rows in (teacher.weight, W))
    by_R, by_Q = torch.autograd.grad(
        error(activation, R, Q, teacher.weight.square().sum(1)), (R, Q)
    )
    steps = torch.stack([(by_R * dR + by_Q * dQ).sum(1), dR.mean(1), dQ.mean(1)]).numpy()
    rates = np.diff([curve.eps_g, curve.R, curve.Q])[:, 0] / STEP
    own, bend = curve.attrs["error_estimate"] / STEP, 10 * STEP * (1 + np.abs(rates).max()) ** 2
    misses = (np.abs(rates - steps.mean(1)) - own - bend) / (steps.std(1) / EXAMPLES**0.5)
    return misses if own < 1e-5 else misses[:1]


# Shrinking a failure would take minutes, and the formulas are short already.
@settings(derandomize=True, max_examples=30, deadline=None, database=None, phases=[Phase.generate])
@given(FORMULAS, MODELS)
def test_the_first_step_is_the_average_over_examples(formula, model):
    misses = first_step_misses(formula, *model)
    assume(misses is not None)
    assert (misses < 4).all()
