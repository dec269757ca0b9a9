"""A kernel's look at the lengths of the rows, as `rescaling.py` describes it."""

from collections.abc import Callable
from functools import partial

from ...compiler.code import Array, Code, Index, Lanes, library, where
from .. import rescaling
from .spec import KernelSpec

_LANES = rescaling._MathFunctions(where, partial(library, "log"), partial(library, "exp"))


def hold_lengths(
    code: Code,
    plan: KernelSpec,
    state: Array,
    square: Callable[[Index], Lanes],
    Q: Callable[[Index], Lanes],
    scale: Callable[[Index, Lanes], None],
) -> None:
    """Row i has the squared length `square(i)`, and `Q(i)` as the inputs see it."""
    exponents = state + plan.layout.exponents.start
    for hold in plan.rescaling.holds:
        groups = rescaling.groups(hold)
        for k in code.loop(len(hold.rows)):
            i = hold.rows.start + k
            exponents[i] = rescaling.marked(_LANES, exponents[i], seen := Q(i))
            if not hold.is_scaled:
                continue
            own = square(i) if plan.inputs == "covariance" else seen
            with code.when((where(exponents[i] != 0.0, 0.0, own) < 2 * rescaling.HELD_Q).any()):
                leaders = [firsts[0] + k for firsts in groups]
                answers = rescaling.rescaled(
                    _LANES, [exponents[j] for j in leaders], [own, *map(square, leaders[1:])]
                )
                for firsts, j, (factor, exponent) in zip(groups, leaders, answers, strict=True):
                    exponents[j] = exponent
                    for first in firsts:
                        scale(first + k, factor)
