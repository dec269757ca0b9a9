"""Each rule agrees between the engines, and with its theory."""

import numpy as np
import pytest
import torch
from problems import (
    PAIRS,
    Annealed,
    Decaying,
    Formula,
    Margin,
    Reinforce,
    RunningBaseline,
    assert_mean,
    assert_same_mean,
    ensemble,
    every_pair,
    fit,
    linear,
    single,
)
from scipy.integrate import solve_ivp
from scipy.special import ndtr

import torchonline as to


def informed(n):
    student, teacher = single(n)
    return student.initialize(teacher, R_J=0.3), teacher


def spherical(n):
    teacher = to.Teacher(n, flip_prob=0.1)
    return to.Student(n, spherical=True), teacher


def noisy_linear_ensemble(n):
    truth = to.Teacher(n, activation="linear")
    return to.Student(n, activation="linear"), to.EnsembleTeachers(truth, 4, 0.7, noise_var=0.1)


def committee(ours, theirs, units=3):
    def build(n):
        teacher = to.Teacher(n, 2, activation=theirs, readout="sum", noise_var=0.01)
        return to.Student(n, units, activation=ours, readout="sum"), teacher

    return build


CASES = {
    "hebbian": (ensemble, to.Hebbian(1.0)),
    "perceptron": (lambda n: ensemble(n, order="random"), to.PerceptronRule(0.5)),
    "perceptron, noisy": (
        lambda n: single(n, noise_var=0.3, flip_prob=0.1),
        to.PerceptronRule(1.0),
    ),
    "adatron": (ensemble, to.AdaTron(1.0)),
    "optimal": (informed, to.OptimalRule()),
    "gradient": (noisy_linear_ensemble, to.GradientRule(0.5)),
    "snp": (linear, to.SNP(0.1, 0.01)),
    "dnp": (linear, to.DNP(0.1, 0.5, gamma=0.5)),
    "weight decay": (single, to.WeightDecay(to.PerceptronRule(1.0), 0.5)),
    "scheduled": (single, to.Scheduled(to.Hebbian(1.0), lambda t: torch.exp(-t))),
    "spherical": (spherical, to.PerceptronRule(1.0)),
    "margin": (ensemble, Margin(0.5, 0.4)),
    "annealed": (single, Annealed(2.0)),
    "decaying": (single, Decaying(1.0)),
    "reinforce": (single, Reinforce(1.0)),
    "running baseline": (linear, RunningBaseline(0.05)),
    "erf committee": (committee("erf", "erf"), to.GradientRule(0.5)),
    "relu under erf": (committee("relu", "erf"), to.GradientRule(0.3)),
    "tanh committee": (committee(torch.tanh, torch.tanh, 2), to.GradientRule(0.5)),
    "snp committee": (committee("erf", "erf", 2), to.SNP(0.1, 0.01)),
    "dnp committee": (committee("erf", "erf", 2), to.DNP(0.1, 0.01)),
    "own committee rule": (
        committee("erf", "erf", 2),
        Formula(lambda s: 0.5 * torch.tanh(s.target - s.output) * s.slope),
    ),
}


# tests/differential compares the other rules with plain weights, on every engine.
@pytest.mark.parametrize(
    "name",
    ["optimal", "annealed", "decaying", "reinforce", "running baseline", "relu under erf",
     "snp committee", "own committee rule"],
)  # fmt: skip
def test_the_engines_agree(name):
    build, rule = CASES[name]

    def run(engine, backend):
        torch.manual_seed(0)
        options = {"replicas": 512, "engine": engine, "backend": backend}
        return fit(build(24), rule, 3, [1, 3], **options).simulation

    *others, plain = (run(*pair) for pair in PAIRS)
    for other in others:
        for variable in ("eps_g", "Q"):
            assert_same_mean(other[variable], plain[variable])


@pytest.mark.parametrize("name", [name for name in CASES if name != "running baseline"])
def test_the_simulation_lies_on_the_theory(name):
    build, rule = CASES[name]
    result = fit(build(4000), rule, 4, [1, 4], replicas=32, theory="auto")
    assert result.backend == "compiled" and result.theory_note is None
    for variable in {"eps_g", "Q", "R"} & set(result.theory):
        assert_mean(result.simulation[variable], result.theory[variable])


def test_a_subclass_does_not_inherit_its_parents_theory():
    assert fit(single(), Annealed(2.0), theory="auto").theory.attrs["method"] == "numeric"
    with pytest.raises(ValueError, match="theory='analytic' is not available"):
        fit(single(), Annealed(2.0), theory="analytic")


@every_pair
def test_each_replica_keeps_its_own_state_across_fits(engine, backend):
    class FirstLabels(to.StatefulRule):
        """Shrinks by the first label that it saw, which it holds in a state that swaps ends."""

        def initial_state(self, units):
            return torch.zeros(2)

        def step(self, s, state):
            state[..., 0] += s.target[..., 0] * (s.t[..., 0] == 0)
            return -state.sum(-1, keepdim=True) * s.field, state.flip(-1)

    trainer = to.Trainer(*single(400), FirstLabels(), replicas=16, engine=engine, backend=backend)
    trainer.fit(1, times=2)
    growth = np.diff(np.log(trainer.fit(2, times=2).simulation.Q.values))
    assert 0 < (growth[:, 0] > 1).sum() < 16
    assert np.array_equal(growth[:, 0] > 1, growth[:, 1] > 1)


@pytest.mark.parametrize(
    ("rule", "power", "constant", "t"),
    [
        (to.Hebbian(1.0), 1 / 2, (2 * np.pi) ** -0.5, 1000),
        (to.PerceptronRule(1.0), 1 / 3, 0.278, 1000),
        (to.AdaTron(1.0), 1, 1.5, 1000),
    ],
)
@pytest.mark.usefixtures("without_error_estimate")
def test_the_long_time_laws(rule, power, constant, t):
    result = fit(informed(1000), rule, t, [t], replicas=16, theory="auto")
    simulated, predicted = (
        data.eps_g.values * t**power for data in (result.simulation, result.theory)
    )
    assert_mean(simulated, predicted)
    assert predicted == pytest.approx(constant, rel=0.02)  # the next order in 1/t is this large


def test_the_optimal_rule_follows_kinouchi_and_catichas_equation_to_its_long_time_law():
    def rate(t, cosine):
        x = np.linspace(-30, 30, 601)
        terms = np.exp(-(1 + cosine**2) * x**2 / 2) / ndtr(cosine * x)
        return (1 - cosine**2) ** 1.5 / cosine * np.trapezoid(terms, x) / (2 * np.pi) ** 1.5

    cosine = solve_ivp(rate, (0, 1000), [0.3], rtol=1e-12, atol=0, first_step=1e-3).y[0, -1]
    expected = np.arccos(cosine) / np.pi
    result = fit(informed(1000), to.OptimalRule(), 1000, [1000], replicas=16)
    assert_mean(1000 * result.simulation.eps_g, 1000 * expected)
    assert 1000 * expected == pytest.approx(0.883, rel=0.02)


@pytest.mark.parametrize(("cosine", "Q"), [(0, 1), (-0.8, 1), (0, 0), (1, 1)])
def test_the_optimal_rule_learns_from_any_start(cosine, Q):
    student, teacher = single(1000)
    result = fit(
        (student.initialize(teacher, cosine, Q), teacher), to.OptimalRule(), 20, replicas=4
    )
    assert (result.simulation.eps_g[:, -1] < 0.06).all()


@pytest.mark.parametrize("n", [50, 200, 1000])
@pytest.mark.parametrize("cosine", [0, -0.3])
def test_the_optimal_rule_does_not_explode_near_its_singularity(n, cosine):
    student, teacher = single(n)
    result = fit((student.initialize(teacher, cosine), teacher), to.OptimalRule(), 2, replicas=2000)
    assert result.simulation.l.notnull().all()


@pytest.mark.parametrize("engine", ["overlap", "weights"])
def test_a_committee_follows_the_values_of_two_outside_integrators(engine):
    n = 1000
    teacher = to.Teacher(n, 2, activation="erf", readout="sum", noise_var=0.01, orthonormal=True)
    student = to.Student(n, 2, activation="erf", readout="sum").initialize(teacher)
    R, Q = torch.tensor([[0.2, 0.05], [0, 0.1]]), torch.tensor([[0.5, 0.1], [0.1, 0.3]])
    student.weight.data = (
        R @ teacher.weight + torch.linalg.cholesky(Q - R @ R.T) @ student.weight.data
    )
    result = fit(
        (student, teacher), to.GradientRule(1.0), 50, [1, 10, 50], replicas=32, engine=engine
    )
    assert_mean(result.simulation.eps_g, [0.1837334, 0.02422322, 0.008080306])


def test_units_that_do_not_pair_up_have_no_R():
    problem = committee("erf", "erf")(50)
    assert {"R", "R_J"}.isdisjoint(fit(problem, to.GradientRule(0.5)).simulation)
    with pytest.raises(ValueError, match=r"s\.R.*3 units do not pair up with the teacher's 2"):
        fit(problem, Formula(lambda s: s.R_J * s.slope))
