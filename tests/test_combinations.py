"""Every cell of the manual's table of combinations works or is refused, as it says."""

import copy
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from problems import assert_mean, linear, single

import torchonline as to
from torchonline import theory

N, REPLICAS, TIMES = 400, 64, [0.5, 1.5]


class OwnTeacher(to.Teacher):
    def forward(self, x):
        return 2 * super().forward(x)


@dataclass(frozen=True)
class Descent(to.Rule):
    eta: float

    def modulation(self, s):
        return self.eta * (s.target - s.output)


class WithGain(Descent):
    """The state relaxes from 2 to 1."""

    def initial_state(self, units):
        return torch.tensor([2.0])

    def modulation(self, s):
        return s.state * super().modulation(s) + s.randn(1, "z") - 0.9 * s.randn(1, "z")

    def state_change(self, s):
        return 1 - s.state


class WithMixing(Descent):
    def mixing(self, s):
        return -0.01 * s.Q_matrix / (1 + s.Q_matrix)


class InPairs(Descent, to.EpisodeRule):
    length = 2


@dataclass(frozen=True)
class WithLastError(to.StatefulRule):
    eta: float

    def initial_state(self, units):
        return torch.zeros(1)

    def step(self, s, state):
        return self.eta * (s.target - s.output + 0.3 * state), s.target - s.output


def plain(rule_at=to.GradientRule, teacher=None, **options):
    """The modules, the rule at a learning rate, and the options."""
    teacher = teacher or linear(N, 1, noise_var=0.1)[1]
    return to.Student(N, activation="linear").initialize(teacher), teacher, rule_at, options


def group():
    def rule_at(eta):
        return {"tutor": to.GradientRule(eta), "pupil": to.GradientRule(0.7 * eta)}

    tutor, teacher, *_ = plain()
    pupil = to.Student(N, activation="linear").initialize(teacher)
    return {"tutor": tutor, "pupil": pupil}, teacher, rule_at, {"learns_from": {"pupil": "tutor"}}


def drifting():
    return to.Teacher(N, activation="linear", orthonormal=True, drift=0.05)


def clusters():
    return to.Clusters(torch.randn(2, N) / N**0.5, [1.0, -0.5], variances=0.8)


def two_layers():
    student, teacher = single(N, activation="erf", readout=[1.0])
    student.initialize(teacher, R_J=0.5)
    return student, teacher, lambda eta: to.GradientRule(eta, readout_eta=0.5), {}


def with_head():
    def loss(output, target):
        return 0.5 * (output - target).square().sum(-1)

    teacher = to.Teacher(N, head=to.Bias(0.5), orthonormal=True)
    student = to.Student(N, head=to.Bias(0.0)).initialize(teacher)
    return student, teacher, lambda eta: to.GradientRule(eta, readout_eta=0.5, loss=loss), {}


FEW = to.GaussianInputs(np.repeat([0.5, 1.5], N // 2))
COSTLY = ("batches", "a trained `head`, and a `loss`")
MODELS = {
    "one student and one teacher": plain,
    "an ensemble of teachers": lambda: plain(teacher=to.EnsembleTeachers(linear(N, 1)[1], 3, 0.8)),
    "a drifting teacher": lambda: plain(teacher=drifting()),
    "a trained readout": two_layers,
    "a trained `head`, and a `loss`": with_head,
    # On clusters there is one field, whose integral is quick.
    "`errors`": lambda: plain(teacher=clusters(), errors={"far": lambda o, t: (o - t)[:, 0] > 1}),
    "`Momentum` and `Averaged`": lambda: plain(
        lambda eta: to.Averaged(to.Momentum(to.GradientRule(eta), 1 - 4 / N), 1.0)
    ),
    "batches": lambda: plain(batch_size=N // 4),
    "several learners and pupils": group,
    "a covariance with few distinct variances": lambda: plain(inputs=FEW),
    "a covariance with many": lambda: plain(inputs=to.GaussianInputs(np.linspace(0.8, 1.2, N))),
    "clusters": lambda: plain(teacher=clusters()),
    "a drifting teacher under a covariance": lambda: plain(teacher=drifting(), inputs=FEW),
    "binary inputs, with dense weights": lambda: plain(inputs="binary"),
    "data as inputs": lambda: plain(inputs=torch.randn(2000, N)),
    "a `TrainingSet`": lambda: plain(inputs=to.TrainingSet(N)),
    "labelled `Data`": lambda: plain(teacher=to.Data(torch.randn(20, N), torch.randn(20))),
    "a function as inputs": lambda: plain(inputs=lambda n, g: torch.randn(n, N, generator=g)),
    "a teacher with its own `forward`": lambda: plain(teacher=OwnTeacher(N, activation="linear")),
    "slow variables and named draws": lambda: plain(WithGain),
    "`mixing` and `s.Q_matrix`": lambda: plain(WithMixing),
    "an `EpisodeRule`": lambda: plain(InPairs),
    "a `StatefulRule` with a short memory": lambda: plain(WithLastError),
    "a `WeightRule`": lambda: plain(lambda eta: to.TorchOptimizer(torch.optim.SGD, lr=eta / N)),
}


class Case:
    """One row's model. Each method is a column, and checks its answer against another column."""

    def __init__(self, name):
        self.student, self.teacher, self.rule_at, self.options = MODELS[name]()
        self.late = 80 if name in COSTLY else 600  # by when the curve has settled
        self.rule, self.is_group = self.rule_at(0.5), isinstance(self.student, dict)

    def fit(self, replicas, times, **options):
        modules = copy.deepcopy((self.student, self.teacher))
        options |= {"replicas": replicas, "seed": 1, "theory": None} | self.options
        return to.Trainer(*modules, self.rule, **options).fit(times[-1], times=times)

    def solve(self, rule, times, **options):
        return theory.solve(self.student, self.teacher, rule, times, **self.options, **options)

    def ask(self, question, *arguments, **options):
        return question(self.student, self.teacher, *arguments, **self.options, **options)

    def overlap_engine(self):
        result = self.fit(2, [0, 0.25], engine="overlap", backend="torch")
        assert result.engine == "overlap" and result.simulation.Q.diff("t").all()

    def compiled(self):
        result = self.fit(REPLICAS, TIMES, backend="compiled")
        assert result.backend == "compiled" and result.simulation.Q.diff("t").all()
        self.runs = result.simulation.get("eps_g")

    def solve_and_rates(self):
        rates = self.ask(theory.rates, self.rule)
        assert_mean(self.runs, self.solve(self.rule, TIMES).eps_g)
        step = self.options.get("batch_size", N * 1e-6) / N
        change = self.solve(self.rule, [0, step]).Q.diff("t").squeeze("t")
        np.testing.assert_allclose(rates.Q, change / step, rtol=1e-3, atol=1e-4)

    def fluctuations(self):
        curve = self.solve(self.rule, TIMES, fluctuations=True)
        assert_mean((self.runs - self.runs.mean("replica")) ** 2, curve.eps_g_std**2, floor=0)

    def fixed_point(self):
        found, late = self.ask(theory.fixed_point, self.rule), self.solve(self.rule, [self.late])
        stated = found.error_estimate + late.error_estimate
        assert stated < 1e-3 and abs(found.eps_g - late.eps_g).max() < stated + 1e-7

    def stability_limit(self):
        limit = self.ask(theory.stability_limit, self.rule_at, 1, 6)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", to.DivergenceWarning)
            below, above = (self.solve(self.rule_at(x * limit), [80]).eps_g for x in (0.8, 1.2))
        assert np.isfinite(below).all() and not (above < 10 * below).any()

    def optimal_schedule(self):
        own = {"learner": "pupil"} if self.is_group else {}
        best = self.ask(theory.optimal_schedule, self.rule, 2, max_factor=3, knots=3, **own)
        rules = self.rule | {"pupil": best} if self.is_group else best
        scheduled, constant = (self.solve(x, [2]).eps_g.sel(own) for x in (rules, self.rule))
        assert scheduled < constant


COLUMNS = {
    "overlap engine": Case.overlap_engine,
    "compiled": Case.compiled,
    "`solve`, `rates`": Case.solve_and_rates,
    "fluctuations": Case.fluctuations,
    "`fixed_point`": Case.fixed_point,
    "`stability_limit`": Case.stability_limit,
    "`optimal_schedule`": Case.optimal_schedule,
}


def table():
    page = (Path(__file__).parents[1] / "docs" / "combinations.md").read_text(encoding="utf-8")
    lines = [line.strip("| ").split(" | ") for line in page.splitlines() if line.startswith("| ")]
    (_, *columns), *rows = lines
    return {name: dict(zip(columns, cells, strict=True)) for name, *cells in rows}


@pytest.mark.parametrize("name", sorted({*table(), *MODELS}))
def test_each_cell_works_or_is_refused_as_stated(name):
    case = Case(name)
    for column, cell in table()[name].items():
        if cell == "yes":
            COLUMNS[column](case)
            continue
        assert cell == "no"
        is_engine = column in ("overlap engine", "compiled")
        # A reason is a sentence, not a bare name.
        with pytest.raises(ValueError if is_engine else theory.NoTheory, match=r"(\S+ ){8}"):
            COLUMNS[column](case)
