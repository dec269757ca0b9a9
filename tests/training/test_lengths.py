"""Students whose length leaves the range of their numbers."""

import numpy as np
import pytest
import torch
from problems import assert_mean, assert_same_mean, ensemble, every_pair, fit, single

import torchonline as to


@pytest.mark.parametrize("engine", ["overlap", "weights"])
@pytest.mark.parametrize("members", [0, 10])
def test_a_shrinking_student_keeps_its_steady_error(engine, members):
    """AdaTron does not depend on the length, so its error at t = 100 is its error for ever."""
    modules = ensemble(50, members) if members else single(50, flip_prob=0.2)
    with pytest.warns(UserWarning) as caught:
        trainer = to.Trainer(*modules, to.AdaTron(1), replicas=64, seed=1, engine=engine)
        result = trainer.fit(6000, times=[100, 6000])
    held, written_back = (str(warning.message) for warning in caught)
    assert "Q fell below 1e-200" in held and "torch.float32" in written_back
    errors = result.simulation.eps_g
    assert_same_mean(errors.sel(t=6000), errors.sel(t=100))
    assert np.ptp(result.theory.eps_g.values) < 1e-4
    student, truth = modules[0], getattr(modules[1], "truth", modules[1])
    cosine = torch.cosine_similarity(student.weight.double(), truth.weight.double(), eps=1e-300)
    assert cosine.item() == pytest.approx(result.simulation.R_J[0, -1].item(), abs=1e-6)


@every_pair
@pytest.mark.parametrize("units", [1, 2])
def test_decay_alone_keeps_the_direction_on_every_engine(engine, backend, units):
    student, teacher = single(10, units, dtype=torch.float64)
    rule = to.WeightDecay(to.Hebbian(0.0), 5.0)  # halves the length at each example
    with pytest.warns(UserWarning, match="Q fell below"):
        result = fit(
            (student.initialize(teacher, 0.6), teacher), rule, 120, engine=engine, backend=backend
        )
    np.testing.assert_allclose(result.simulation.R_J, 0.6, rtol=1e-9)


@pytest.mark.parametrize("Q", [1e80, 1e-100])
def test_a_start_that_the_dtype_cannot_hold_is_refused(Q):
    student, teacher = single()
    with pytest.raises(ValueError, match="float32 cannot hold"):
        student.initialize(teacher, Q=Q)
    student, teacher = single(dtype=torch.float64)
    start = fit((student.initialize(teacher, 0.5, Q), teacher), to.AdaTron(1)).simulation.isel(t=0)
    np.testing.assert_allclose([start.Q, start.R_J], [[Q], [0.5]], rtol=1e-9)


def test_a_start_that_float64_cannot_square_is_refused():
    student, teacher = single(dtype=torch.float64)
    with pytest.raises(ValueError, match="whose squares float64 cannot compute with"):
        fit((student.initialize(teacher, Q=1e-300), teacher), to.AdaTron(1))


def test_a_fall_too_fast_to_hold_warns():
    rule = to.WeightDecay(to.Hebbian(0.0), 9.999)  # leaves 10⁻⁴ of the length at each example
    with pytest.warns(UserWarning, match="lost its direction"):
        fit(single(10, dtype=torch.float64), rule, 20)


def test_the_test_error_of_a_very_long_student():
    student, teacher = single(dtype=torch.float64)
    modules = student.initialize(teacher, 0.5, 1e240), teacher
    result = fit(modules, to.Hebbian(0.0), replicas=16, test_size=500, times=1)
    assert_mean(result.simulation.eps_test, 1 / 3)


def test_a_weight_of_one_axis_is_refused_wherever_it_is_first_used():
    student, teacher = single()
    teacher.weight = teacher.weight[0]
    for use in (student.initialize, lambda truth: to.EnsembleTeachers(truth, 2, 0.5)):
        with pytest.raises(ValueError, match=r"must have the shape.*w\[None\]"):
            use(teacher)
