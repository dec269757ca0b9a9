"""The explicit solver, against SciPy's own."""

import numpy as np
import pytest
from scipy.integrate import DOP853, RK45

from torchonline._support.runge_kutta import RungeKutta, tableau
from torchonline._support.scipy_internals import take_step


def oscillator(t, y):
    return np.array([y[1], 2 * (1 - y[0] ** 2) * y[1] - y[0] + np.sin(t)])


@pytest.mark.parametrize("is_rough, reference", [(True, RK45), (False, DOP853)])
def test_it_takes_scipys_steps_and_interpolates_as_scipy_does(is_rough, reference):
    start = np.array([2.0, 0.0])
    own = RungeKutta(tableau(is_rough), oscillator, 0.0, start, 8.0, 3.0)
    theirs = reference(oscillator, 0.0, start, 8.0, first_step=3.0)
    while theirs.status == "running":
        assert all(take_step(solver, 0.7, np.array([1e-6, 1e-5])) for solver in (own, theirs))
        assert own.t == pytest.approx(theirs.t, rel=1e-8)
        times = np.linspace(theirs.t_old, theirs.t, 5)
        found, expected = own.dense_output(), theirs.dense_output()
        np.testing.assert_allclose(found(times), expected(times), atol=1e-10)
        np.testing.assert_allclose(found(times[1]), expected(times[1]), atol=1e-10)
    assert own.status == "finished"


@pytest.mark.parametrize("is_rough", [True, False])
def test_it_fails_where_the_rates_cease_to_be_numbers(is_rough):
    def rates(t, y):
        return y * (1 if t < 1 else np.nan)

    solver = RungeKutta(tableau(is_rough), rates, 0.0, np.ones(1), 2.0, 0.3)
    while take_step(solver, np.inf, np.array([1e-9])):
        assert solver.t < 1
    assert (solver.t, solver.y[0]) == pytest.approx((1, np.e))
