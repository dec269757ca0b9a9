"""`fit(inputs=)`: other inputs in a later fit."""

import re

import numpy as np
import pytest
import torch
from problems import assert_mean, linear, single, trainer_for

import torchonline as to

N, ETA, NOISE = 400, 0.6, 1.0
LOW_HIGH = np.repeat([0.2, 1.8], N // 2)


def turned(variances):
    axes = np.linalg.qr(np.random.default_rng(0).normal(size=(N, N)))[0]
    return 0.5 * np.diag(variances) + 0.5 * axes * variances @ axes.T


def errors_of_descent(gap, covariances, duration):
    """eps_g after each stage, from the ODE of the N × N second moments of w − w*."""
    moments = np.outer(gap, gap)
    for covariance in covariances:
        values, axes = np.linalg.eigh(covariance)
        moments, steps = axes.T @ moments @ axes, 2000
        diagonal, h = moments.diagonal().copy(), duration / steps

        def rate(d, values=values):
            return ETA * values * (ETA * (values @ d + NOISE) / N - 2 * d)

        for _ in range(steps):
            diagonal += h * rate(diagonal + h / 2 * rate(diagonal))
        moments *= np.exp(-ETA * duration * np.add.outer(values, values))
        np.fill_diagonal(moments, diagonal)
        moments = axes @ moments @ axes.T
        yield values @ diagonal / 2


@pytest.mark.parametrize(
    ("stages", "exact"),
    [
        ([np.eye(N), np.diag(LOW_HIGH), turned(LOW_HIGH[::-1]), np.eye(N)], 4),
        # White inputs hide along which axes the scatter lies, so the last stage starts anew.
        ([np.diag(LOW_HIGH), np.eye(N), np.diag(LOW_HIGH[::-1])], 2),
    ],
)
def test_the_theory_goes_on_under_another_covariance(stages, exact):
    student, teacher = linear(N, 1, noise_var=NOISE, dtype=torch.float64)
    gap = (student.weight - teacher.weight).detach().numpy()[0]
    trainer = trainer_for((student, teacher), to.GradientRule(ETA), replicas=32, theory="analytic")
    for number, covariance in enumerate(stages, 1):
        result = trainer.fit(0.5 * number, times=1, inputs=to.GaussianInputs(covariance))
    expected = list(errors_of_descent(gap, stages, 0.5))
    assert np.allclose(result.theory.eps_g[:exact], expected[:exact], 1e-4)
    assert_mean(result.simulation.eps_g, result.theory.eps_g)


def test_a_curriculum_has_a_theory_and_eps_train_where_they_exist():
    trainer = trainer_for(single(N), replicas=32)
    trainer.fit(1, times=1)
    trainer.fit(2, times=1, inputs=to.TrainingSet(N // 4))
    result = trainer.fit(3, times=1, inputs="gaussian")
    assert [x["inputs"] for x in result.settings] == ["gaussian", "training set", "gaussian"]
    assert result.theory.eps_g.isnull().values.tolist() == [False, True, False]
    assert result.simulation.eps_train[0].notnull().values.tolist() == [False, True, False]
    assert_mean(result.simulation.Q[:, -1], result.theory.Q[-1])
    result = trainer.fit(4, times=1, inputs=torch.randn(5, N))
    causes = "from t = 1: examples that are used again.* again at t = 2.* from t = 3: .* data set"
    assert re.search(causes, result.theory_note)
    with pytest.raises(AttributeError, match="pass it to fit"):
        trainer.inputs = "binary"


def test_new_data_starts_an_epoch_and_the_same_data_goes_on():
    def rows(*numbers):
        return to.Data(torch.eye(5)[list(numbers)], torch.ones(len(numbers)), order="cyclic")

    student = to.Student(5).initialize(rows(0), Q=0)
    trainer = to.Trainer(student, rows(0, 1, 2), to.Hebbian(5.0), backend="torch")
    trainer.fit(0.2)
    trainer.fit(0.4, teacher=rows(0, 1, 2))
    trainer.fit(0.6, teacher=rows(3, 4, 2))
    assert student.weight.tolist() == [[1, 1, 0, 1, 0]]
    trainer.teacher.x.neg_()
    trainer.fit(0.8)
    assert student.weight.tolist() == [[1, 1, 0, 0, 0]]


def test_after_a_training_set_the_theory_follows_units_that_specialised_in_any_order():
    shape = {"activation": "erf", "readout": "sum"}
    pair = to.Student(100, 2, **shape), to.Teacher(100, 2, orthonormal=True, **shape)
    options = {"replicas": 8, "starts": "random", "inputs": to.TrainingSet(2000)}
    trainer = trainer_for(pair, to.GradientRule(1.5), **options)
    orders = trainer.fit(150, times=1).simulation.R_matrix[:, 0, 0].argmax("teacher_unit")
    assert len(np.unique(orders)) == 2
    result = trainer.fit(152, times=1, inputs="gaussian")
    # The curve from the mean overlaps of all replicas is near 0.03.
    assert_mean(result.simulation.eps_g[:, 1], result.theory.eps_g[1], floor=1e-4)
