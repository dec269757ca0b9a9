"""The search for where the equations end.

That is a state, or a direction while a sign student's length grows or decays for ever.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np

from ..._support.messages import ProgressBar
from ...dynamics.state import State, scaled
from ...dynamics.variables import Values, is_numerical_error
from ..averages.method import FIRST_POINTS
from ..budget import EndsEarly, NoTheory
from ..equations import Equations
from ..fast_states import refuse_fast_states
from ..jacobian import refuse_large_jacobian
from ..paths import fewest_batches_for_ode
from .growth import ENDLESS, GROWN, Growth, lengths_of
from .legs import Legs, Trail
from .newton import COST_OF_EIGENVALUES, FixedPoint, distance, newton, own_rates
from .oscillation import refuse_oscillation

_LEGS, _LONGER = 15, 4  # each leg of the search ends that many times later than the one before
_FIRST_LOOK, _BETWEEN_LOOKS = 2, 5  # in legs; see `Growth.look_ahead`
_STILL = 3e-6  # a distance over one leg
# Sample points cannot place a state that is this far away, along a mode this slow.
_NEARBY, _FLAT = 0.1, 1e-2
_SLOW = 1e-3  # a distance over one batch, below which an ODE stands for the map
_FEW_BATCHES, _MOST_BATCHES = 500, 2000  # in one leg
_SETTLED = 1e-3  # how far a variable may be from where the search left the equations
_NO_ERROR, _NO_LINEAR_ERROR = 1e-8, 1e-20  # only linear units keep the digits of the second
POINTS = 4 * FIRST_POINTS


class LengthLimit(NamedTuple):
    """Says which lengths grow or decay for ever."""

    trends: np.ndarray  # for each row: 1 where its length is infinite, −1 where it is 0, or else 0
    power: float  # the rates of those rows fall as this power of their length

    def held(self, equations: Equations, state: State) -> Equations:
        """The equations of the directions, with those lengths held as in `state`, per t/l^power."""
        coordinates = equations.coordinates.holding(self.trends != 0, state)
        trend = self.trends[self.trends != 0][0]
        return equations.on(coordinates, float(ENDLESS ** (trend * self.power)))


@dataclass(frozen=True)
class FinalState:
    """A fixed point, with what the search knows about how the equations approach it."""

    point: FixedPoint
    limit: LengthLimit | None = None
    unsettled: float = 0.0  # how far the state still moved, where that decides the place
    creeping: State | None = None  # where the search ended, with spare units still moving

    def _measured(self, *states: State) -> Values:
        equations, stacked = self.point.equations, State.stack([*states])
        seen = equations.coordinates.seen(stacked)
        memory = equations.averages.mean_memories(np.zeros(len(states)), seen)
        return equations.coordinates.measure(replace(stacked, memory=memory))

    def values(self) -> Values:
        state = self.point.state
        values, errors = self._measured(state), self.point.equations.model.errors
        own_errors = {name: x for name, x in values.items() if is_numerical_error(name, errors)}
        if self.limit:
            # Observables may depend on the length in any way, so they are taken at two lengths.
            further = self._measured(scaled(state, 1e3**self.limit.trends))
            values = {name: _limit_of(value, further[name]) for name, value in values.items()}
        if self.creeping is not None:
            for name, before in self._measured(self.creeping).items():
                is_settled = np.isclose(before, values[name], rtol=_SETTLED, atol=_SETTLED / 10)
                values[name] = np.where(is_settled | (name == "eps_g"), values[name], np.nan)
        return {name: value[0] for name, value in (values | own_errors).items()}

    @property
    def unsolved(self) -> float:
        """How far the step that Newton's method left out would move eps_g."""
        if self.point.next_state is None:
            return 0.0
        errors = self._measured(self.point.state, self.point.next_state)["eps_g"]
        return float(np.ptp(errors, axis=0).max())


def _limit_of(near: np.ndarray, far: np.ndarray) -> np.ndarray:
    """The limit of values at a length and at one that is 1,000 times nearer to its own limit."""
    is_falling, is_rising = np.abs(far) < 0.1 * np.abs(near), np.abs(far) > 10 * np.abs(near)
    is_same = np.isclose(near, far, rtol=1e-9, atol=1e-12)
    return np.select([is_falling, is_same, is_rising], [0.0, near, np.sign(far) * np.inf], np.nan)


def refuse_time(equations: Equations) -> None:
    if "t" in equations.model.reads:
        raise NoTheory(
            f"{equations.model.name} reads s.t, so that it keeps changing; pass the rule with "
            "the rate that it has in the end"
        )


def polished(
    equations: Equations,
    state: State,
    reach: float,
    limit: LengthLimit | None = None,
    check: int = 0,
    points: int = POINTS,
) -> FinalState | None:
    """The steady state within `reach` of `state`. A check has cruder averages and coordinates."""
    coordinates, model = equations.coordinates, equations.model
    if check and not coordinates.is_exact:
        coordinates = coordinates.for_check(coordinates.read(State.stack([state]))[1])
        equations, state = equations.on(coordinates), coordinates.start
    if limit:
        equations = limit.held(equations, state)
    averaging = equations.averaging(is_fine=True)

    def job() -> FinalState | None:
        averaged = equations.using(averaging.build(points, check))
        if (point := newton(averaged, state, reach)) is None:
            return None
        if not check:
            aside = coordinates.with_scatter(point.state, 1e-4 * coordinates.seen(point.state).Q)
            duration = equations.time_unit / (point.rate or 1)
            averaged.averages.refuse_unseen([(0.0, coordinates.seen(aside))], duration)
            refuse_fast_states(averaged, 0.0, aside, 10 * duration)
        if limit:  # an endless length has an eigenvalue too, which is negative while it goes on
            trends = limit.trends[model.student_rows]
            rates = averaged.length_rates(0.0, point.state)[model.student_rows]
            point = point.with_modes((-trends * rates)[trends != 0])
        return FinalState(point, limit)

    return averaging.run(job)


class SteadySearch:
    """Follows the equations in ever longer legs, since Newton's method alone would find saddles."""

    def __init__(self, equations: Equations) -> None:
        refuse_time(equations)
        refuse_large_jacobian(equations)
        self._equations, self._averaging = equations, equations.averaging()
        self._reached = 0.0  # the time at which the present leg began

    def _rates(self, equations: Equations, state: State) -> np.ndarray:
        averaging = self._averaging
        return averaging.run(lambda: own_rates(equations.using(averaging.build()), state))

    @property
    def first_rates(self) -> np.ndarray:
        """How fast each learner moves at the start."""
        return self._rates(self._equations, self._equations.coordinates.start)

    def refuse_if_costly(self, jacobians: int) -> None:
        """Refuse now if this many Jacobians would pass the cap on work."""
        equations, budget = self._equations, self._equations.budget
        size, start = equations.coordinates.size, equations.coordinates.start

        def cost_of_rates() -> float:
            averaged = equations.using(self._averaging.build(POINTS))
            before = budget.left
            averaged.rates(0.0, start)
            return before - budget.left

        each = 2 * size * self._averaging.run(cost_of_rates) + COST_OF_EIGENVALUES * size**3
        if jacobians * each > budget.left:
            raise NoTheory(
                f"the Jacobians of {size:,} overlaps would pass the cap on work; fewer units or "
                "learners would need less"
            )

    def near(self, after: float) -> FinalState:
        """The fixed point that is nearest to the state at this time."""
        equations, state = self._equations, self._equations.coordinates.start
        if (period := equations.period) and after:
            time = round(after * equations.model.size) // equations.model.batch_size * period
        else:
            time = after
        if time > 0:
            path = Legs(equations, self._averaging).follow(state, [0.0, time], Trail())
            if path.stopped_at is not None:
                raise NoTheory(f"the student's length runs away by t = {path.stopped_at:.4g}")
            state = path.end
        if (found := polished(equations, state, reach=0.9)) is None:
            raise NoTheory(
                f"there is none near the state at t = {after:g}; try a time on the plateau, or "
                "leave after at inf for the steady state"
            )
        point = found.point
        is_flat = np.abs(point.eigenvalues).min() < _FLAT * point.rate
        has_moved = distance(equations.coordinates, state, point.state) > _NEARBY
        if point.equations.accuracy.is_rough and is_flat and has_moved:
            raise NoTheory(
                f"the states near that at t = {after:g} are almost at rest along a whole line, on "
                "which sample points cannot place the fixed point"
            )
        return found

    def in_the_end(self) -> FinalState:
        words = "Following the ODE: t = {n:.3g} [{elapsed}]"
        with ProgressBar(None, math.inf, bar_format=words) as bar:
            try:
                return self._settled(self._equations, self._equations.coordinates.start, bar, None)
            except EndsEarly:
                raise NoTheory(
                    f"the state still moves at t = {self._reached:.4g}, and following it further "
                    "would pass the cap on work"
                ) from None

    def checks_of(self, found: FinalState) -> list[FinalState]:
        """The same state from cruder averages. One set of sample points may agree by chance."""
        numbers = (1, 2, 3) if found.point.equations.accuracy.is_rough else (1,)
        checks = [
            polished(self._equations, found.point.state, 0.1, found.limit, n) for n in numbers
        ]
        if checks[0] is None:
            raise NoTheory("the search does not converge with the rule's numeric averages")
        return list(filter(None, checks))

    def _is_slow(
        self, equations: Equations, earlier: State, state: State, t: float, end: float
    ) -> bool:
        """Whether a leg's many batches each move the state so little that an ODE can take over.

        The leg goes from `state` at `t` to `end`, and the leg before it began at `earlier`.
        """
        if not equations.period or equations.time_unit > 1:
            return bool(equations.period)
        if (count := (end - t) / equations.period) < _FEW_BATCHES or t == 0:
            return False
        averaging = self._averaging
        later = averaging.run(lambda: equations.using(averaging.build()).after_batch(0.0, state))
        if distance(equations.coordinates, state, later) < _SLOW:
            return True
        is_costly = _MOST_BATCHES < count < fewest_batches_for_ode(equations)
        if is_costly and not self._trends(earlier, state).any():
            raise NoTheory(
                f"each batch still moves the state at t = {t:.4g}, as it does when the steps "
                "overshoot and oscillate; a smaller learning rate or batch may come to rest"
            )
        return False

    def _settled(
        self, equations: Equations, state: State, bar: ProgressBar, limit: LengthLimit | None
    ) -> FinalState:
        coordinates, polish = equations.coordinates, partial(polished, self._equations, limit=limit)
        rate = self._rates(equations, self._with_full_readout(state)).max()
        t, end = 0.0, 4 / min(rate or 1, 1)
        if (period := equations.period) and equations.time_unit == 1:
            end = 4 * period * math.ceil(end / period / 4)  # so that every leg has whole batches
        earlier, next_look, last_end = state, _FIRST_LOOK, end * _LONGER ** (_LEGS - 1)
        for leg in range(_LEGS):
            bar.update(t)
            self._reached, trail = t, Trail()
            legs = Legs(
                equations, self._averaging, self._is_slow(equations, earlier, state, t, end)
            )
            try:
                path = legs.follow(state, [t, end / 2, end], trail)
            except NoTheory as error:
                growth = Growth.between(equations, earlier, state) if leg > _FIRST_LOOK else None
                if growth is None:
                    raise
                # Cross-entropy on labels without noise ends here, for example.
                raise NoTheory(f"{growth.refusal(t, False)}. Beyond that, {error}") from None
            earlier, state = state, path.end
            if path.stopped_at is not None:
                break
            moved = distance(coordinates, path.states[1], state)
            reach = 0.03 if self._averaging.sampled_widths else 2e-3
            if moved < 10 * reach and (found := polish(state, reach)) is not None:
                point = found.point
                is_attracting = point.is_stable and (limit or not point.is_neutral.any())
                left = distance(coordinates, state, point.state)
                has_stayed = point.is_stable or point.growth[0] * end > 100
                if is_attracting or (max(moved, left) < _STILL and has_stayed):
                    return replace(found, unsettled=0.0 if is_attracting else moved)
            if self._has_no_error(state) and (found := self._with_spare_units(state, end)):
                return found
            refuse_oscillation(legs, trail)
            growth = None
            if leg >= next_look and (legs.is_slow or not period):
                growth = Growth.between(equations, earlier, state)
            if growth and growth.trend_far_out() >= 0:
                growth.look_ahead(legs, end, last_end)
                next_look = leg + _BETWEEN_LOOKS
            t, end = end, _LONGER * end

        trends = self._trends(earlier, state)
        is_moving = trends != 0
        if limit is None and is_moving.any() and coordinates.is_sign[is_moving].all():
            return self._without_length(state, trends, bar)
        if growth := Growth.between(equations, earlier, state):
            # A scalar that is still on its way may yet end a divergence, as a falling rate does.
            may_turn = (equations.model.moving_scalars & ~growth.scalars).any()
            raise growth.refusal(path.stopped_at or t, path.stopped_at is not None and not may_turn)
        if (trends > 0).any():
            lengths = lengths_of(equations, trends > 0)
            raise NoTheory(f"{lengths} is still growing at t = {path.stopped_at or t:.4g}")
        if path.stopped_at is not None:
            raise NoTheory(f"the ODE diverges at t = {path.stopped_at:.4g}")
        hint = "; a covariance's weakest directions may need longer, unless the weights decay"
        has_modes = equations.model.inputs.spectrum is not None
        raise NoTheory(f"the ODE has not come to rest by t = {t:.4g}{hint * has_modes}")

    def _with_full_readout(self, state: State) -> State:
        """The state with a trained readout of at least 1. A small one slows only the start."""
        model, scalars = self._equations.model, state.scalars.copy()
        trained = model.readout_entries[model.moving_scalars[model.readout_entries]]
        if 0 < np.abs(scalars[trained]).max(initial=0) < 1:
            scalars[trained] /= np.abs(scalars[trained]).max()
        return replace(state, scalars=scalars)

    def _trends(self, earlier: State, state: State) -> np.ndarray:
        """Each row's trend: 1 if all its learner's units have grown, −1 if all shrank, or 0."""
        coordinates = self._equations.coordinates
        before, trends = coordinates.leading_Q(earlier), np.zeros(coordinates.rows, int)
        ratios = np.sqrt(coordinates.leading_Q(state) / np.where(before > 0, before, 1))
        for index in range(len(self._equations.model.learners)):
            own = coordinates.owners == index
            trends[own] = int((ratios[own] > GROWN).all()) - int((ratios[own] < 1 / GROWN).all())
        return trends

    def _has_no_error(self, state: State) -> bool:
        coordinates = self._equations.coordinates
        if coordinates.is_sign.any():
            return False
        first, last = coordinates.measure(State.stack([coordinates.start, state]))["eps_g"]
        is_linear = all(x.student.activation == "linear" for x in coordinates.model.learners)
        return bool(
            np.all(last < (_NO_LINEAR_ERROR if is_linear else _NO_ERROR) * np.fmin(first, 1))
        )

    def _with_spare_units(self, state: State, t: float) -> FinalState | None:
        """The steady state of a student that already makes no error, or None to search on.

        Units that it does not need may keep moving, with too few digits left to follow them.
        """
        if (found := polished(self._equations, state, 0.1)) is not None:
            return replace(found, creeping=state) if found.point.is_neutral.any() else found
        if all(learner.student.has_unit_outputs for learner in self._equations.model.learners):
            return None  # no unit can be spare
        raise NoTheory(
            f"the error is heading for 0, and below {_NO_ERROR:g} at t = {t:.4g}, but spare "
            "units keep moving, and where they end cannot be solved for"
        )

    def _without_length(self, state: State, trends: np.ndarray, bar: ProgressBar) -> FinalState:
        """The search again, for the directions alone, with the lengths at their limits."""
        equations, lengths = self._equations, np.sqrt(self._equations.coordinates.leading_Q(state))
        model = equations.model
        is_coupled = [x.units > 1 and (x.mixes or x.reads("Q_matrix")) for x in model.learners]
        if model.moving_scalars[model.state_entries].any() or any(is_coupled):
            raise NoTheory(
                f"{lengths_of(equations, trends != 0)} changes for ever, and that limit is not "
                "taken with slow variables or coupled units; keep it finite with spherical=True "
                "or WeightDecay"
            )
        state = scaled(state, np.where(trends != 0, ENDLESS**trends / lengths, 1))
        limit = LengthLimit(trends, self._common_power(state, trends))
        found = self._settled(limit.held(equations, state), state, bar, limit)
        if not found.point.is_stable:
            raise NoTheory(
                "the length changes for longer than it can be followed, but not for ever"
            )
        return found

    def _common_power(self, state: State, trends: np.ndarray) -> float:
        """The power of the length with which the learners slow down. All must have one pace."""
        equations, model = self._equations, self._equations.model
        rates, slower = (self._rates(equations, scaled(state, x ** np.abs(trends))) for x in (1, 2))
        moves = (rates > 0) & (slower > 0)
        powers = np.round(np.log2(np.where(moves, rates / slower, 1)), 2) + 0.0
        if not powers.any():
            return 0.0
        own_trends = trends[[model.rows_of(index).start for index in range(len(rates))]]
        lengths = lengths_of(equations, trends != 0)
        if np.ptp(powers[moves]) or np.ptp(own_trends[moves]):
            raise NoTheory(
                f"{lengths} changes for ever, so that the learners settle on different scales of "
                "time; keep the lengths finite with spherical=True or WeightDecay"
            )
        if (np.triu(model.depends_on & model.depends_on.T, 1) & moves & moves[:, None]).any():
            raise NoTheory(
                f"{lengths} changes for ever, and where learners who teach each other end depends "
                "on the ratio of those lengths; keep them finite with spherical=True or WeightDecay"
            )
        if any(x.momentum or x.averaging_rate for x in compress(model.learners, moves)):
            raise NoTheory(
                "the length grows for ever, so that Momentum and Averaged cease to matter; pass "
                "the rule without them"
            )
        return float(powers[moves][0])
