"""Each undocumented attribute of SciPy's solvers still has the effect that the theory needs."""

import numpy as np
import pytest
from scipy.integrate import DOP853, RK45

from torchonline._support import scipy_internals
from torchonline._support.scipy_internals import (
    derivative,
    next_step_size,
    radau,
    radau_with_resolvent,
    take_step,
)

START = np.array([1.0, 2.0])


def decay(t, y):
    return -y


def steps_to_end(solver, longest, tolerance):
    lengths = []
    while solver.status == "running":
        assert take_step(solver, longest, np.full(2, tolerance))
        lengths.append(solver.step_size)
    return np.array(lengths)


@pytest.mark.parametrize("make", [RK45, DOP853, radau])
def test_a_solver_tells_its_next_step_and_its_slope_and_obeys_new_limits(make):
    solver = make(decay, 0, START, 5, first_step=0.01)
    for _ in range(2):
        planned = next_step_size(solver)
        take_step(solver, np.inf, np.full(2, 1e-3))
        assert solver.step_size == pytest.approx(planned)
        np.testing.assert_array_equal(derivative(solver), -solver.y)
    assert steps_to_end(solver, 0.25, 1.0).max() == pytest.approx(0.25)
    steps_to_end(solver := make(decay, 0, START, 5), np.inf, 1e-11)
    np.testing.assert_allclose(solver.y, START * np.exp(-5), rtol=0, atol=1e-10)


def test_a_resolvent_gives_the_steps_of_the_matrix_that_it_stands_for():
    def stiff(t, y):
        return np.array([-1000 * (y[0] ** 3 - y[1]), -y[1]])

    def jacobian(t, y):
        return np.array([[-3000 * y[0] ** 2, 1000], [0, -1]])

    def resolvent_at(t, y):
        times.append(t)
        return lambda shift: lambda b: np.linalg.solve(shift * np.eye(2) - jacobian(t, y), b)

    times, arguments = [], (stiff, 0, START, 5)
    expected = steps_to_end(radau(*arguments, jac=jacobian), np.inf, 1e-6)
    found = steps_to_end(radau_with_resolvent(resolvent_at, *arguments), np.inf, 1e-6)
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    assert len(times) > 2


def test_newtons_tolerance_is_obeyed(monkeypatch):
    def calls():
        steps_to_end(solver := radau(lambda t, y: -(y**3), 0, START, 5), np.inf, 1e-4)
        return solver.nfev

    usual = calls()
    monkeypatch.setattr(scipy_internals, "_NEWTON_TOLERANCE", 1e-7)
    assert calls() > usual


@pytest.mark.parametrize("make", [RK45, radau])
def test_a_step_into_nan_fails_without_an_exception(make):
    options = {"jac": lambda t, y: np.full((2, 2), np.nan)} if make is radau else {}
    solver = make(lambda t, y: np.nan * y if t else -y, 0, START, 1, first_step=0.1, **options)
    assert not take_step(solver, np.inf, np.ones(2))


def test_an_attribute_that_is_gone_is_not_set_in_silence():
    solver = RK45(decay, 0, START, 1)
    del solver.max_step
    with pytest.raises(RuntimeError, match=r"no RK45\.max_step"):
        take_step(solver, 0.1, np.ones(2))
