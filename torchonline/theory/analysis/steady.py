"""Where the ODE ends: at a state, or at a direction while the length grows or decays for ever."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ..._support.messages import ProgressBar
from ...dynamics.state import State, scaled
from ...dynamics.variables import Values
from ..averages.method import FIRST_POINTS
from ..budget import NoTheory
from ..velocity import growth
from .rest import Rest, come_to_rest, distance, own_rate
from .system import Path, System

_LEGS, _LONGER = 15, 4  # each leg ends that many times later than the one before
_ESCAPED = 1e12  # times the starting length
_ENDLESS = 1e30  # a length that stands for infinity, and its inverse for 0
_STILL = 3e-6  # a distance over one leg
_SETTLED = 1e-3  # how far a variable may be from where the ODE was left
_NO_ERROR = 1e-8
_POINTS = 4 * FIRST_POINTS


@dataclass(frozen=True)
class Steady:
    system: System
    rest: Rest
    trend: int = 0  # 1 where the length is infinite, and −1 where it is 0
    power: float = 0.0  # then the eigenvalues are per unit of t/l^power
    unsettled: float = 0.0  # how far the ODE still moved, where that decides the place
    creeping: State | None = None  # where the ODE was left, with spare units still moving

    def values(self) -> Values:
        values = self.system.chart.measured(State.stack([self.rest.state]))
        if self.trend:
            # Observables may depend on the length in any way, so they get two looks.
            longer = self.system.chart.measured(
                State.stack([scaled(self.rest.state, np.full(self.system.count, 1e3**self.trend))])
            )
            for name, value in values.items():
                values[name] = _limit(value, longer[name])
        if self.creeping is not None:
            for name, before in self.system.chart.measured(State.stack([self.creeping])).items():
                is_settled = np.isclose(before, values[name], rtol=_SETTLED, atol=_SETTLED / 10)
                values[name] = np.where(is_settled | (name == "eps_g"), values[name], np.nan)
        return {name: value[0] for name, value in values.items()}

    @property
    def unsolved(self) -> float:
        """How far the step that Newton's method left out would move eps_g."""
        if self.rest.beyond is None:
            return 0.0
        errors = self.system.chart.measured(State.stack([self.rest.state, self.rest.beyond]))
        return float(np.ptp(errors["eps_g"]))


def _limit(near: np.ndarray, far: np.ndarray) -> np.ndarray:
    """Of values at a length and at one that is 1,000 times nearer to its limit."""
    with np.errstate(all="ignore"):
        is_same = np.isclose(near, far, rtol=1e-9, atol=1e-12) & ~(np.abs(far) < 0.1 * np.abs(near))
        growing = np.where(np.abs(far) > 10 * np.abs(near), np.sign(far) * np.inf, np.nan)
        return np.where(is_same, near, np.where(np.abs(far) < 0.1 * np.abs(near), 0.0, growing))


def refuse_time(system: System) -> None:
    if "t" in system.model.reads:
        raise NoTheory(
            f"{system.model.name} reads s.t, so that its law keeps changing; pass the rule with "
            "the rate that it has in the end"
        )


def polished(
    system: System, state: State, reach: float, check: int = 0, like: Steady | None = None
) -> Steady | None:
    """The steady state near `state`. One `like` another has the same limit of its length."""
    trend, power = (like.trend, like.power) if like else (0, 0.0)
    if trend:
        system = system.at_lengths(state, _ENDLESS ** (trend * power))

    method = system.averaging(is_fine=True)

    def job() -> Steady | None:
        averages = method.build(_POINTS, check)
        if (rest := come_to_rest(system, averages, state, reach)) is None:
            return None
        if not check:
            aside = replace(rest.state, scatter=rest.state.scatter + np.diag(1e-4 * rest.state.Q))
            averages.refuse_unseen([(0.0, aside)], system.time_unit / (rest.rate or 1))
        if trend:
            rates = system.free_rates(averages(0.0, rest.state), rest.state)
            lengths = -trend * growth(rest.state, rates, rest.state.Q)[system.probe.rows]
            rest = rest.with_modes(lengths)
        return Steady(system, rest, trend, power)

    return method.run(job)


class Search:
    """Follows the ODE in ever longer legs, since Newton's method alone would find saddles."""

    def __init__(self, system: System) -> None:
        refuse_time(system)
        self._system, self._method = system, system.averaging()

    def _followed(self, system: System, state: State, times: tuple[float, float]) -> Path:
        first = np.where(state.Q > 0, state.Q, 1)[system.probe.rows]

        def has_left(t: float, state: State) -> bool:
            if not system.rows.is_angle.all():
                return system.has_diverged(t, state)
            Q = state.Q[system.probe.rows]
            is_gone = (Q > 0) & (np.fmin(first, 1) / _ESCAPED**2 > Q)
            return bool(is_gone.any() or not (np.fmax(first, 1) * _ESCAPED**2 > Q).all())

        def job() -> Path:
            averages = self._method.build()
            accuracy = averages.accuracy
            accuracy = accuracy._replace(tolerance=max(accuracy.tolerance, 1e-8))
            path = system.follow(averages, accuracy, state, times, has_left)
            if times[0] == 0:
                averages.refuse_unseen(path.visits(), times[1] * system.time_unit)
            return path

        return self._method.run(job)

    def _rate(self, system: System, state: State) -> float:
        return self._method.run(lambda: own_rate(system, self._method.build(), state))

    @property
    def first_rate(self) -> float:
        return self._rate(self._system, self._system.start)

    def near(self, after: float) -> Steady:
        system, state = self._system, self._system.start
        if after > 0:
            path = self._followed(system, state, (0.0, after))
            if (stop := path.steps.diverged_at) is not None:
                raise NoTheory(f"the student's length runs away by t = {stop:.4g}")
            state = path.end
        if (found := polished(system, state, reach=0.9)) is None:
            raise NoTheory(
                f"there is none near the state at t = {after:g}; try a time on the plateau, or "
                "leave after at inf for the steady state"
            )
        return found

    def in_the_end(self) -> Steady:
        with ProgressBar(
            None, math.inf, bar_format="Following the ODE: t = {n:.3g} [{elapsed}]"
        ) as bar:
            return self._settled(self._system, self._system.start, bar, None)

    def _settled(
        self, system: System, state: State, bar: ProgressBar, like: Steady | None
    ) -> Steady:
        t, end = 0.0, 4 / min(self._rate(system, state) or 1, 1)
        polish = partial(polished, self._system, like=like)
        for _ in range(_LEGS):
            bar.update(t)
            path, earlier = self._followed(system, state, (t, end)), state
            state, stop = path.end, path.steps.diverged_at
            if stop is not None:
                break
            moved = distance(system, path.at(end / 2), state)
            reach = 0.03 if path.velocity.accuracy.is_rough else 2e-3
            if moved < 10 * reach and (found := polish(state, reach)) is not None:
                rest = found.rest
                is_attracting = rest.is_stable and (like or not rest.is_neutral.any())
                left = distance(system, state, rest.state)
                has_stayed = rest.is_stable or rest.eigenvalues[0].real * end > 100
                if is_attracting or (max(moved, left) < _STILL and has_stayed):
                    return replace(found, unsettled=0.0 if is_attracting else moved)
            if self._has_no_error(state) and not system.rows.is_angle.any():
                return self._with_spare_units(state, end)
            t, end = end, _LONGER * end
        ratios = np.sqrt(state.Q / np.where(earlier.Q > 0, earlier.Q, 1))[system.probe.rows]
        trend = 1 if (ratios > 1.1).all() else -1 if (ratios < 1 / 1.1).all() else 0
        if like is None and trend and system.rows.is_angle.all():
            return self._without_length(state, trend, bar)
        if stop is not None or trend > 0:
            raise NoTheory(
                f"the student's length is still growing at t = {stop or t:.4g}; "
                "a smaller learning rate or weight decay may give one"
            )
        raise NoTheory(f"the ODE has not come to rest by t = {t:.4g}")

    def _has_no_error(self, state: State) -> bool:
        errors = self._system.chart.measured(State.stack([self._system.start, state]))["eps_g"]
        return bool(errors[1] < _NO_ERROR * min(errors[0].item(), 1))

    def _with_spare_units(self, state: State, t: float) -> Steady:
        """The ODE creeps on among states without error, and has too few digits left to follow."""
        if (found := polished(self._system, state, 0.1)) is None:
            raise NoTheory(
                f"the error is heading for 0, and below {_NO_ERROR:g} at t = {t:.4g}, but spare "
                "units keep moving, and where they end cannot be solved for"
            )
        return replace(found, creeping=state) if found.rest.is_neutral.any() else found

    def _without_length(self, state: State, trend: int, bar: ProgressBar) -> Steady:
        system = self._system
        state = scaled(state, _ENDLESS**trend / np.sqrt(state.Q[system.rows.leaders]))
        rates = [self._rate(system, scaled(state, np.full(system.count, x))) for x in (1, 2)]
        power = round(math.log2(rates[0] / rates[1]), 2) + 0.0 if all(rates) else 0.0
        if power and system.count > system.probe.lesson.rows:
            raise NoTheory(
                "the length grows for ever, so that Momentum and Averaged cease to matter; pass "
                "the rule without them"
            )
        held = system.at_lengths(state, _ENDLESS ** (trend * power))
        rest = Rest(state, np.empty(0), np.empty(0), 0.0)
        found = self._settled(held, state, bar, Steady(held, rest, trend, power))
        if not found.rest.is_stable:
            raise NoTheory(
                "the length changes for longer than it can be followed, but not for ever"
            )
        return found
