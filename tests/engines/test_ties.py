"""Rows that start equal and get equal updates stay equal, however unstable that state is."""

import copy

import numpy as np
import pytest
import torch
from problems import StopAt, every_pair, fit
from rule_cases import AdaGrad, Decorrelating

import torchonline as to

N = 40


def committees(units, activation="erf", readout="sum", start=0.0):
    like = {"activation": activation, "dtype": torch.float64}
    teacher = to.Teacher(N, 2, orthonormal=True, readout="sum", noise_var=0.1, **like)
    student = to.Student(N, units, readout=readout, **like)
    student.weight.data[:] = start * torch.randn(N) / N**0.5
    return student, teacher


def assert_one_direction(simulation):
    for name in ("Q_matrix", "R_matrix"):
        sizes = np.abs(simulation[name].values)
        assert np.isfinite(sizes).all()
        assert np.ptp(sizes, axis=2).max() < 1e-11 * sizes.max()


# The rates are high enough for a rounding error to reach the whole length within these times.
CASES = {
    "zero": (lambda: committees(2), {}),
    "too many for blocks": (lambda: committees(10, start=1.0), {}),
    "opposite": (lambda: committees(3, readout=[1.0, -1.0, 1.0]), {}),
    "sigmoid": (lambda: committees(3, lambda u: 4 * torch.sigmoid(u) - 2), {"replicas": 11}),
    "random starts": (lambda: committees(2, start=1.0), {"starts": "random"}),
    "covariance": (lambda: committees(2), {"inputs": to.GaussianInputs([0.5, 1.5] * (N // 2))}),
}


@every_pair
@pytest.mark.parametrize("case", CASES)
def test_equal_units_stay_equal_through_a_later_fit(case, engine, backend):
    modules, options = CASES[case]
    student, teacher = modules()
    options = {"replicas": 3, "engine": engine, "backend": backend, "theory": None} | options
    trainer = to.Trainer(student, teacher, to.GradientRule(30.0), seed=1, **options)
    trainer.fit(1.03, times=2)
    assert_one_direction(trainer.fit(12, times=3, teacher=modules()[1]).simulation)
    assert (student.weight.abs() == student.weight[0].abs()).all()


class Coupled(AdaGrad, Decorrelating):
    """Each unit's sums over the others have the same terms, in another order."""

    def mixing(self, s):
        return 30 * Decorrelating(0.0, deflation=0.0).mixing(s)

    def state_change(self, s):
        return (s.Q_matrix * self.mixing(s)).sum(-1).tanh() ** 2


@every_pair
def test_equal_and_opposite_units_stay_so_when_they_mix(engine, backend):
    student, teacher = committees(4, readout=[1.0, 1.0, -1.0, 1.0], start=1.0)
    student.weight.data[2] *= -1
    options = {"engine": engine, "backend": backend, "replicas": 3}
    simulation = fit((student, teacher), Coupled(5.0), 8, 3, **options).simulation
    assert_one_direction(simulation)
    assert np.ptp(simulation.rule_state.values, axis=-1).max() < 1e-12


def test_restoring_ties_does_not_hide_an_infinite_slow_variable():
    class Counting(to.GradientRule):
        def initial_state(self, units):
            return torch.ones(3)

        def state_change(self, s):
            is_last = torch.arange(3) == 2
            return torch.where(is_last & (s.t == 0.5), torch.inf, torch.ones_like(s.state))

    with pytest.warns(to.DivergenceWarning):
        result = fit(committees(2), Counting(0.5), 1, [0.5, 1], backend="torch", replicas=4)
    np.testing.assert_allclose(result.simulation.rule_state[:, 0], 1.5)
    assert result.simulation.Q[:, 1].isnull().all()


@every_pair
def test_equal_learners_stay_equal_beside_one_that_parts(engine, backend):
    student, teacher = committees(1, start=1.0)
    students = {name: copy.deepcopy(student) for name in "abc"}
    rule = to.Momentum(to.GradientRule(30.0, readout_eta=0.1), 0.5)
    rules = {"a": rule, "b": to.GradientRule(30.0), "c": rule}
    options = {"engine": engine, "backend": backend, "replicas": 3, "batch_size": 2}
    end = fit((students, teacher), rules, 15, 2, **options).simulation.isel(t=-1)
    np.testing.assert_allclose(end.cosine_between[:, 0, 2], 1, rtol=1e-12)
    np.testing.assert_allclose(end.readout[:, 0], end.readout[:, 2], rtol=1e-12)
    assert (end.cosine_between[:, 0, 1] < 0.9).all()


@every_pair
def test_a_copy_of_the_teacher_stays_at_an_unstable_rate(engine, backend):
    teacher, student = (kind(N, 2, activation="linear") for kind in (to.Teacher, to.Student))
    student.weight.data = teacher.weight.clone()
    options = {"engine": engine, "backend": backend, "replicas": 3, "theory": None}
    trainer = to.Trainer(student, teacher, to.GradientRule(4.0), **options)
    trainer.fit(1, times=2)
    assert trainer.fit(12, times=2).simulation.eps_g.max() < 1e-25


@pytest.mark.parametrize("backend", ["compiled", "torch"])
def test_units_that_start_a_little_apart_do_part(backend):
    student, teacher = committees(2, start=1.0)
    student.weight.data[1] *= 1 + 1e-15
    result = fit((student, teacher), to.GradientRule(30.0), 12, 2, backend=backend, replicas=3)
    with pytest.raises(AssertionError):
        assert_one_direction(result.simulation)


def test_ties_outlast_a_checkpoint(tmp_path, without_pictures):
    def run(folder, *callbacks):
        torch.manual_seed(0)
        options = {"log_dir": folder, "resume": True, "callbacks": callbacks, "backend": "torch"}
        return fit(committees(2), to.GradientRule(30.0), 3, 8, **options).simulation

    run(tmp_path / "broken", StopAt(1))
    assert run(tmp_path / "broken").identical(run(tmp_path / "whole"))
