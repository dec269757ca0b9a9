"""Recognises a length, a readout or a slow variable that grows for ever.

Three tests must agree. The size has diverged, or still grows where the search would end, so it is
not on a plateau. The power of t with which it grows is not falling ever faster. And it would go on
growing if it were far larger. The last two rule out a steady state that is merely far away.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from ...dynamics.state import State, scaled
from ..averages.method import AveragingMethod
from ..budget import NoTheory
from ..equations import Equations
from ..step import multiplied
from .legs import Legs, Trail

GROWN = 1.1  # a size has grown over one leg if this is its ratio
ENDLESS = 1e30  # a length that stands for infinity, and its inverse for 0
_LONGEST_SATURATED = 1e6  # beyond this length, the averages of a saturating unit lose their digits
_CRUDE, _MOST_STEPS = 1e-6, 300  # the tolerance of a look ahead, and its number of steps
_SPAN, _STEADY = 8, 1e-5  # the ratio of times that a power of t is taken over, and its error
_FAR_AHEAD = 1e4  # a ratio of times. A look ahead that gives up before it says nothing.


@dataclass(frozen=True)
class Growth:
    """The rows and the scalars that have grown on the way to `state`.

    Sign units are left out, since they have a steady direction even so.
    """

    equations: Equations
    state: State
    rows: np.ndarray
    scalars: np.ndarray

    @staticmethod
    def between(equations: Equations, earlier: State, state: State) -> "Growth | None":
        ratios = _sizes(equations, state) / _sizes(equations, earlier)
        # Beside a divergence, a little growth is only the way to a steady state.
        has_grown = ratios > max(GROWN, np.nanmax(ratios) ** 0.25)
        parts = np.split(has_grown, [equations.coordinates.rows])
        return Growth(equations, state, *parts) if has_grown.any() else None

    def trend_far_out(self) -> int:
        """1 if it goes on at every larger size that is tried, −1 if it turns back, or else 0."""
        equations, state, model = self.equations, self.state, self.equations.model
        owners = np.unique(equations.coordinates.owners[self.rows])
        reach = ENDLESS
        if any(model.learners[i].student.activation not in ("linear", "relu") for i in owners):
            reach = max(_LONGEST_SATURATED / equations.coordinates.seen(state).Q.max() ** 0.5, 10)
        averaging, trend = equations.averaging(), 1
        for factor in reach ** np.linspace(0, 1, 7)[1:] ** 2:
            far = scaled(state, np.where(self.rows, factor, 1))
            far = replace(far, scalars=np.where(self.scalars, factor, 1) * state.scalars)
            try:
                trend = int(self._signs(averaging, far).min())
            except NoTheory:
                trend = 0
            if trend < 1:
                break
        return trend

    def _signs(self, averaging: AveragingMethod, state: State) -> np.ndarray:
        """The signs of the change of the grown rows, of the readouts and of each slow variable."""
        equations, model, period = self.equations, self.equations.model, self.equations.period
        rates = averaging.run(lambda: equations.using(averaging.build()).rates(0.0, state))
        change, coordinates = multiplied(rates, period or 1), equations.coordinates
        of_rows = coordinates.leading_Q(state) * coordinates.growth(change, state, period > 0)
        of_scalars = change.scalars * (2 * state.scalars + (period > 0) * change.scalars)
        changes, grown = np.r_[of_rows, of_scalars], np.flatnonzero(np.r_[self.rows, self.scalars])
        groups = [np.r_[model.student_rows], len(of_rows) + model.readout_entries]
        groups += [*(len(of_rows) + model.state_entries)]
        parts = (changes[np.intersect1d(group, grown)] for group in groups)
        return np.sign(np.nan_to_num([part.sum() for part in parts if len(part)]))

    def refusal(self, t: float, may_be_endless: bool) -> NoTheory:
        """The refusal for a growth that still goes on at the time `t`."""
        advice = "; a smaller learning rate or weight decay may give one"
        if self.rows.any():
            name, subject = "Q", lengths_of(self.equations, self.rows)
        elif self.scalars[self.equations.model.readout_entries].any():
            name, subject = "the readout", "its size"
        else:
            name, subject, advice = (
                "rule_state",
                "the rule's state",
                "; one that forgets may rest",
            )
        fact = f"{subject} is still growing at t = {t:.4g}"
        if may_be_endless and self.trend_far_out() > 0:
            fact = f"{name} grows for ever, since {fact} and would go on at far larger sizes"
        return NoTheory(fact + advice)

    def look_ahead(self, legs: Legs, t: float, end: float) -> None:
        """Follow crudely from `t` to `end` or later, and refuse if something still grows there."""
        trail = Trail(_MOST_STEPS)
        legs = replace(legs, averaging=self.equations.averaging(skipped=legs.averaging.skipped))
        with suppress(NoTheory):
            path = legs.follow(self.state, [t, max(end, 2 * _FAR_AHEAD * t)], trail, _CRUDE)
            if path.stopped_at is not None:
                return  # the search itself will soon be there
        if not any(reached > _FAR_AHEAD * t for reached, _ in trail.steps):
            return
        times, states = trail.in_order()
        at = np.searchsorted(times[:-1], times[-1] / _SPAN ** np.arange(3.0, -1, -1))
        if growth := Growth.between(self.equations, states[at[-2]], states[-1]):
            sizes = np.log([_sizes(self.equations, states[i]) for i in at])
            spans = np.diff(np.log(times[at]))[:, None]
            powers = np.diff(sizes[:, np.r_[growth.rows, growth.scalars]], axis=0) / spans
            if (powers[0] * spans[0] < np.log(GROWN)).all():
                return  # it has left a plateau, where a crude step may have passed a steady state
            first, second = np.diff(powers, axis=0)
            is_slowing = (second < np.fmin(0.9 * first, -_STEADY)).any()
            raise growth.refusal(times[-1], not is_slowing)


def _sizes(equations: Equations, state: State) -> np.ndarray:
    """The size of each row, and then of each scalar. A sign unit's is 1."""
    coordinates = equations.coordinates
    rows = np.where(coordinates.is_sign, 1, coordinates.row_sizes(coordinates.seen(state)))
    return np.r_[rows, coordinates.unpack_change(coordinates.sizes(state)).scalars]


def lengths_of(equations: Equations, rows: np.ndarray) -> str:
    """Words for the length of the learners that have these rows."""
    model = equations.model
    if not model.names:
        return "the student's length"
    owners = np.isin(range(len(model.learners)), equations.coordinates.owners[rows])
    return "the length of " + " and ".join(x.title for x in compress(model.learners, owners))
