"""How much work a theory may take, and the error by which it gives up."""

WORK = 3e9  # about a minute


class NoTheory(ValueError):
    """There is no theory for this problem and rule, or it could not be computed reliably."""


class EndsEarly(NoTheory):
    """A theory that ends before the time `t` may well be had."""

    def __init__(self, reason: str, t: float = 0.0) -> None:
        super().__init__(reason)
        self.t = t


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
        """Give up now, if work that is sure to come does not fit."""
        if units > self.left:
            raise EndsEarly(
                f"the theory reached its cap on work at t = {self.t:.6g}; a shorter time, a "
                f"smoother rule or fewer units would need less{self._advice}",
                self.t,
            )
