"""How a theory gives up: its errors, its doubts, and its cap on work."""

from typing import NamedTuple

WORK = 3e9  # the usual cap, which is about a minute


class NoTheory(ValueError):
    """There is no theory for this model, or it could not be computed reliably."""


class EndsEarly(NoTheory):
    """The theory failed at the time `t`, so one for a shorter time may succeed."""

    def __init__(self, reason: str, t: float = 0.0) -> None:
        super().__init__(reason)
        self.t = t


class Doubt(NamedTuple):
    """Why a finished solution cannot be trusted after the time `t`."""

    t: float
    cause: str


class Budget:
    """A cap on work. It counts operations, so the outcome is the same on a slow machine.

    One unit of work is about the cost of one number that a rule computes with.
    """

    def __init__(self, units: float, advice: str = "") -> None:
        self.left, self._advice = units, advice
        self.t = 0.0  # how far the ODE has come, for the message

    def spend(self, units: float) -> None:
        self.require(units)
        self.left -= units

    def require(self, units: float) -> None:
        """Raise `EndsEarly` now, if work that is sure to come does not fit."""
        if units > self.left:
            raise EndsEarly(
                f"the theory reached its cap on work at t = {self.t:.6g}; a shorter time, a "
                f"smoother rule or fewer units would need less{self._advice}",
                self.t,
            )
