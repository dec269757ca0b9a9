"""Every use of the undocumented attributes of SciPy's ODE solvers.

When a new SciPy renames one, only this file changes. Other modules use just the documented ones:
`t`, `y`, `t_old`, `t_bound`, `status`, `step_size` and `dense_output()`.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from scipy.integrate import OdeSolver

# Takes a shift s, and returns a function that solves (s − J) x = b for a Jacobian J.
Resolvent = Callable[[complex], Callable[[np.ndarray], np.ndarray]]

# SciPy derives this from the `rtol` of the constructor, which `take_step` replaces.
_NEWTON_TOLERANCE = 0.03


def coefficients(method: str, names: list[str]) -> list[np.ndarray]:
    """The tables with these names, of one of SciPy's Runge–Kutta methods."""
    from scipy import integrate

    return [getattr(getattr(integrate, method), name) for name in names]


def next_step_size(solver: "OdeSolver") -> float:
    """The length of the step that the solver will try next."""
    return solver.h_abs


def derivative(solver: "OdeSolver") -> np.ndarray:
    """dy/dt at the solver's present point, which it has computed already."""
    return solver.f


def take_step(solver: "OdeSolver", longest: float, tolerances: np.ndarray) -> bool:
    """Take one step with an absolute tolerance for each entry, and return whether it succeeded."""
    _overwrite(solver, max_step=longest, rtol=0.0, atol=tolerances)
    try:
        solver.step()
    except ValueError as error:
        if "infs or NaNs" not in str(error):  # the complaint of an LU factorisation
            raise
        return False
    return solver.status != "failed"


def radau(*arguments: Any, **options: Any) -> "OdeSolver":
    """SciPy's `Radau`, prepared for `take_step`."""
    from scipy.integrate import Radau

    solver = Radau(*arguments, **options)
    _overwrite(solver, newton_tol=_NEWTON_TOLERANCE)
    return solver


def radau_with_resolvent(
    resolvent_at: Callable[[float, np.ndarray], Resolvent], *arguments: Any, **options: Any
) -> "OdeSolver":
    """SciPy's `Radau`, for a Jacobian that is never formed as a matrix."""
    from scipy.sparse import eye

    _, t, y, _ = arguments
    solver = radau(*arguments, jac=eye(len(y)), **options)
    # Radau computes `solve_lu(lu(shift * I - J), b)`. Here the subtraction does the factorising.
    _overwrite(
        solver,
        I=1.0,
        J=_ResolventOperand(resolvent_at(t, y)),
        jac=lambda t, y, f: _ResolventOperand(resolvent_at(t, y)),
        lu=lambda solve: solve,
        solve_lu=lambda solve, b: solve(b),
    )
    return solver


class _ResolventOperand:
    """Stands for the Jacobian J in `shift - J`, which then gives `resolvent(shift)`."""

    __array_ufunc__ = None  # so that NumPy's scalars leave the subtraction to this class

    def __init__(self, resolvent: Resolvent) -> None:
        self._resolvent = resolvent

    def __rsub__(self, shift: complex) -> Callable[[np.ndarray], np.ndarray]:
        return self._resolvent(shift)


def _overwrite(solver: "OdeSolver", **values: Any) -> None:
    """Set attributes that must exist. A renamed one would otherwise be ignored in silence."""
    for name, value in values.items():
        if not hasattr(solver, name):
            raise RuntimeError(
                f"This version of SciPy has no {type(solver).__name__}.{name}, which torchonline's "
                "theory sets. Install SciPy 1.17 or older, or a newer torchonline."
            )
        setattr(solver, name, value)
