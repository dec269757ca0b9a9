"""Problems that between them reach every branch of the overlap step, on any device."""

from dataclasses import dataclass

import numpy as np
import torch
from rule_cases import AllAtOnce, Decorrelating
from structured_cases import few_levels, three_clusters
from torch import nn

import torchonline as to
from torchonline.dynamics.building import build_model
from torchonline.dynamics.config import Config
from torchonline.dynamics.starting import Carry
from torchonline.engines.base import EngineStart
from torchonline.engines.compiled.cuda import FusedOverlap
from torchonline.engines.compiled.overlap import CompiledOverlap
from torchonline.engines.compiled.spec import make_spec
from torchonline.engines.population import Population


@dataclass(frozen=True)
class Momentum(to.StatefulRule):
    eta: float

    def initial_state(self, units):
        return torch.full((units,), 0.3)

    def step(self, s, state):
        state = 0.8 * state + (s.target - s.output) * s.slope
        return self.eta * state, state

    def shrinkage(self, s):
        return 0.2 * s.Q


@dataclass(frozen=True)
class Oracle(to.Rule):
    def modulation(self, s):
        return s.target * (1.2 - s.R_J)


@dataclass(frozen=True)
class EveryFunction(to.Rule):
    """Calls every primitive, does arithmetic on truth values, and indexes through a table."""

    def modulation(self, s):
        u, size = s.field.clamp(-2, 2), s.field.abs() + 0.1
        parts = [
            u.tanh(), u.erf(), u.erfc(), u.sin(), u.cos(), u.expm1(), u.sigmoid(), u.atan(),
            u.floor(), u.trunc(), u.sign(), size.log(), size.log1p(), size**0.3, size.rsqrt(),
            torch.special.log_ndtr(u), torch.special.erfcx(u), u.clamp(-0.3, 0.4), s.rand(3),
            (u > 0) | (s.target > 0), (u > 0) & (s.target > 0), u[..., [2, 0, 1]], u.softmax(-1),
        ]  # fmt: skip
        return s.target - u + 0.01 * sum(parts)


def _ensemble(size, order, **noise):
    truth = to.Teacher(size)
    return to.Student(size), to.EnsembleTeachers(truth, 10, 0.7, order=order, **noise)


def _pair(size, units, activation, **student):
    return (
        to.Student(size, units, activation=activation, **student),
        to.Teacher(size, units, activation=activation),
    )


def _committee(size):
    like = {"activation": "erf", "readout": "mean"}
    members = to.EnsembleTeachers(to.Teacher(size, 3, **like), 2, 0.9, noise_var=0.1)
    return to.Student(size, 2, **like), members


def _zeroed(student):
    student.weight.data.zero_()
    return student


def _cross_entropy(output, target):
    return nn.functional.cross_entropy(output, target, reduction="none")


def _with_options(student, **options):
    student.options = options
    return student


CASES = {
    "perceptron": lambda: (*_ensemble(2000, "cyclic"), to.PerceptronRule(0.2)),
    "random order": lambda: (
        *_ensemble(40, "random", flip_prob=0.2),
        to.Scheduled(to.WeightDecay(to.Hebbian(1.0), 0.3), lambda t: 1 / (1 + t)),
    ),
    # Two degrees of freedom are left, so the χ² squeeze fails often.
    "tiny spherical": lambda: (*_pair(5, 1, "sign", spherical=True), Oracle()),
    "stateful committee": lambda: (*_committee(30), Momentum(0.3)),
    "two layers": lambda: (*_committee(30), to.GradientRule(0.3, readout_eta=0.5)),
    "dnp": lambda: (*_pair(1000, 8, "linear"), to.DNP(0.05, 0.01)),
    "large": lambda: (*_pair(100, 14, "linear", spherical=True), to.SNP(0.02, 0.01)),
    "every function": lambda: (*_pair(30, 3, "linear"), EveryFunction()),
    "coupled episodes": lambda: (*_pair(30, 2, "linear"), AllAtOnce(0.2)),
    "tied coupled units": lambda: (
        _zeroed(_committee(30)[0]),
        _committee(30)[1],
        Decorrelating(0.3, deflation=0.0),
    ),
    "covariance": lambda: (
        _with_options(to.Student(30, activation="erf"), inputs=to.GaussianInputs(few_levels(30))),
        to.Teacher(30, activation="erf"),
        to.GradientRule(0.8),
    ),
    "clusters": lambda: (
        to.Student(30, activation="erf"),
        three_clusters(30),
        to.GradientRule(0.8),
    ),
    "head and loss": lambda: (
        to.Student(30, 2, head=nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 2))),
        to.Teacher(30, 2, head=nn.Sequential(to.Bias([0.3, -0.2]), nn.Softmax(-1))),
        to.GradientRule(0.5, readout_eta=0.3, loss=_cross_entropy),
    ),
    "drifting group": lambda: (
        _with_options(
            nn.ModuleDict({"a": _committee(30)[0], "b": _committee(30)[0]}),
            batch_size=3,
            learns_from={"b": "a"},
        ),
        to.Teacher(30, 2, activation="erf", readout="sum", drift=0.5),
        {
            "a": to.Averaged(to.Momentum(to.GradientRule(0.3, readout_eta=0.2), 0.8), 1.0),
            "b": Momentum(0.3),
        },
    ),
}


def arranged(student):
    """The trainer's further arguments."""
    return getattr(student, "options", {})


BUILT_IN_RULES = {
    "Hebbian": ("sign", to.Hebbian(1.0)),
    "PerceptronRule": ("sign", to.PerceptronRule(0.2)),
    "AdaTron": ("sign", to.AdaTron(0.5)),
    "OptimalRule": ("sign", to.OptimalRule()),
    "GradientRule": ("erf", to.GradientRule(0.3, readout_eta=0.2)),
    "SNP": ("linear", to.SNP(0.05, 0.01)),
    "DNP": ("relu", to.DNP(0.05, 0.01)),
    "Momentum": ("sign", to.Momentum(to.PerceptronRule(0.2), 0.9)),
    "Averaged": ("linear", to.Averaged(to.GradientRule(0.3), 0.5)),
    "WeightDecay": ("linear", to.WeightDecay(to.GradientRule(0.3), 0.1)),
    "Scheduled": ("sign", to.Scheduled(to.Hebbian(1.0), lambda t: 1 / (1 + t))),
}


def with_built_in_rule(name, device="cpu"):
    """With two units, every kind of noise that applies, and teachers in random order."""
    activation, rule = BUILT_IN_RULES[name]
    like = {"activation": activation, "device": device}
    like["readout"] = "mean" if activation == "erf" else None
    torch.manual_seed(0)
    teachers = to.EnsembleTeachers(
        to.Teacher(30, 2, **like), 3, 0.8, order="random", noise_var=0.1,
        flip_prob=0.1 * (activation == "sign"),
    )  # fmt: skip
    return to.Student(30, 2, noise_var=0.1, spherical=True, **like), teachers, rule


def modules(name, device="cpu"):
    torch.manual_seed(0)
    student, teacher, rule = CASES[name]()
    return student.to(device), teacher.to(device), rule


def checked(student, teacher, rule, replicas, example=0, origin=0):
    """The arguments of an engine."""
    given = Config(student, teacher, rule, **arranged(student))
    model = build_model(given)
    carry = Carry().into(model)
    rows = Population(given.starting_weight()[None]).handed_over(carry, (1, "students", 0))
    each = rows.weight.expand(replicas, -1, -1)
    memory = model.join_memory([model.initial_memory(i, each) for i in range(len(given.students))])
    scalars = carry.scalars(rows.weight.new_empty(1, 0))
    return model, EngineStart(rows, scalars, memory, replicas, 2**63 + 11, example, origin)


class OneAtATime(CompiledOverlap):
    """Without the blocks of examples that only a CPU has, and that take other random numbers."""

    @classmethod
    def _spec_for(cls, model):
        return make_spec(model, reduced=True)


def assert_fused_follows_cpu(name, device, replicas, examples):
    """Through a pause and a checkpoint, and with a counter beyond 32 bits."""
    first = 2**33 + 3
    where = (replicas, first, first - 50)
    stops = [first, first + 1, first + examples // 2]
    cpu = OneAtATime(*checked(*modules(name), *where))
    arguments = checked(*modules(name, device), *where)
    fused, resumed = FusedOverlap(*arguments), FusedOverlap(*arguments)

    def assert_close(got, expected):  # the normals are float32, and a compiler may fuse them
        np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-6, equal_nan=False)

    got, expected = fused.advance(stops), cpu.advance(stops)
    assert np.abs(expected.scatter[-1] - expected.scatter[0]).max() > 1e-4
    assert_close(got.coordinates, expected.coordinates)
    assert_close(got.scatter, expected.scatter)

    resumed.restore(fused.example, fused.snapshot())
    fused.train(first + examples - 1)
    for engine in (cpu, fused, resumed):
        engine.advance([first + examples])
    torch.testing.assert_close(resumed.snapshot(), fused.snapshot(), rtol=0, atol=0)
    for got, expected in zip(fused.snapshot(), cpu.snapshot(), strict=True):
        if expected is not None:
            assert_close(got.cpu(), expected)


def fit(name, device, t_max, times=4, **options):
    student, *rest = modules(name, device)
    options = {"replicas": 3, "seed": 1} | arranged(student) | options
    return to.Trainer(student, *rest, **options).fit(t_max, times=times)
