"""Finds slow variables that move too fast for the ODE.

The ODE has each slow variable at its mean. In a run it scatters around that mean, and the more so
the further one example moves it. Here that scatter is estimated at fixed overlaps, for the modules'
N, and the rule is asked how much it would change the averages.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from .._support.division import safe_divide
from .._support.gaussian import cubature
from ..dynamics.state import State
from .averages.probe import RuleProbe
from .averages.sequences import cloud_of
from .budget import Doubt, NoTheory
from .equations import Equations

_POINTS, _TIMES = 2**12, 8
_FEWEST_EXAMPLES = 4
_MEMORY = 1.0  # the time over which scatter adds up. Older scatter is the usual one of a finite N.
_FAST = 5.0  # per unit of t. A slower variable is never refused, unless its rule reads s.N.
_FORGOTTEN = 0.03  # the share of a variable that one example must replace to be judged strictly
# The largest effects of the scatter, as a share of an average, and on the curve over all its time.
# The strict ones are for a scatter that would not vanish at a larger N.
_STRICT, _LENIENT = (0.01, 0.003), (0.1, 0.05)
_MOST_GROWTH = 0.1  # that single examples may add to the ODE's, within `_MEMORY`


def fast_state_doubts(equations: Equations, times: np.ndarray, states: State) -> Iterator[Doubt]:
    """Where a slow variable that proves too fast on the path `states`, `[t, ...]`, became fast."""
    if not (checks := _checks(equations)) or len(times) < 2:
        return
    seen, elapsed = equations.coordinates.seen(states), times - times[0]
    first = min(_FEWEST_EXAMPLES / equations.model.size, elapsed[-1])
    middles = np.convolve(equations.edges, [0.5, 0.5], "valid")[: 4 * _TIMES] - times[0]
    wanted = np.r_[0, np.geomspace(first, elapsed[-1], _TIMES), middles]
    wanted = np.r_[wanted, np.linspace(first, elapsed[-1], _TIMES)]
    # A student that starts at zero soon forgets how its first examples were weighted.
    gaps, soon = equations.coordinates.gaps(seen), np.searchsorted(elapsed[:-1], _MEMORY)
    gaps[:soon], trusted = np.fmax(gaps[:soon], gaps[soon]), times[0]
    for at in np.unique(np.searchsorted(elapsed[:-1], wanted)):
        if not np.isfinite(seen[at].Q).all():
            return
        for check in checks:
            if check.is_too_fast(times[at], seen[at], gaps[at], elapsed[at], times[at]):
                yield Doubt(trusted, check.cause)
                return
        if not any(check.is_strict for check in checks):
            trusted = times[at]


def refuse_fast_states(equations: Equations, t: float, state: State, duration: float) -> None:
    """Refuse a state at which slow variables are too fast to be followed for this `duration`."""
    seen = equations.coordinates.seen(state)
    for check in _checks(equations):
        if check.is_too_fast(t, seen, equations.coordinates.gaps(seen), _MEMORY, duration):
            raise NoTheory(check.cause)


def _checks(equations: Equations) -> "list[_ScatterCheck]":
    return [
        _ScatterCheck(probe, equations.model.batch_size)
        for probe in equations.probes
        if len(probe.lesson.initial_state) and probe.lesson.moves_scalars
    ]


class _ScatterCheck:
    """Estimates the scatter of one rule's slow variables, and its effect, on Sobol points."""

    def __init__(self, probe: RuleProbe, batch_size: int) -> None:
        self._probe, self._batch_size, size = probe, batch_size, probe.lesson.task.size
        self._cloud = cloud_of(probe)
        # An episode counts as one example, of a model that is smaller by the episode's length.
        self._size, views = size / (probe.lesson.length or 1), self._cloud.views
        self._slow = slice(probe.lesson.student.readout_size, None)
        count = cubature.sobol_size(_POINTS, views, probe.width)
        points = cubature.sobol_blocks(views, count, probe.width, self._cloud.own_axes, 0)
        self._points = torch.from_numpy(points)
        self._axes = points[..., : self._cloud.own_axes.stop].reshape(views * count, -1)
        chances = np.full(views, 1 / views) if probe.clusters is None else probe.clusters.priors
        self._weights = np.repeat(chances / count, count)
        self.is_strict = False  # whether the scatter at the last state would stay at a larger N
        self.cause = (
            f"the state of {probe.lesson.name} moves so fast that at N = {size:,} its own "
            "scatter matters, which the ODE leaves out. Write a state that forgets within a few "
            "examples as a StatefulRule, or let one example change it by a smaller share"
        )

    @np.errstate(all="ignore")
    def is_too_fast(
        self, t: float, seen: State, gaps: np.ndarray, age: float, duration: float
    ) -> bool:
        """Whether the scatter that has formed in the time `age` matters, if it acts for `duration`.

        `gaps` has each row's distance from making no error.
        """
        probe, weights, memory = self._probe, self._weights, min(age, _MEMORY)
        own = probe.facing(seen)
        values, field_map = own.scalars[self._slow], self._cloud.field_map(own)

        def answers(shift: np.ndarray | float) -> np.ndarray:
            """`[points, 1 + extras, units]`, with the slow variables shifted."""
            scalars = own.scalars.copy()
            scalars[self._slow] += shift
            found = self._cloud.answers(t, replace(own, scalars=scalars), field_map, self._points)
            return found.flatten(1, 2).swapaxes(0, 1).numpy()

        here = answers(0.0)
        mean = weights @ (g := self._state_change(here))
        noise = (g - mean).T * weights @ (g - mean)
        widths, sizes = np.sqrt(noise.diagonal()), np.abs(values) + memory * np.abs(mean)
        # The steps are as long as one example's, so that a g with jumps has a slope too.
        steps = np.copysign(widths / self._size + 1e-6 * sizes, values)
        slopes = [weights @ self._state_change(answers(step)) - mean for step in np.diag(steps)]
        jacobian = np.nan_to_num(safe_divide(np.transpose(slopes), steps), posinf=0, neginf=0)
        rates = np.linalg.eigvals(jacobian)

        rate, reads_size = np.abs(rates).max(), "N" in probe.lesson.reads
        self.is_strict = reads_size or rate > max(_FAST, _FORGOTTEN * self._size)
        terms, growth = self._terms(here), max(rates.real.max(), 0)
        typical, scales = weights @ np.abs(terms), self._scales(own, gaps[probe.rows])
        if self._batch_size == 1:  # the theory of batches has their steps itself
            # The ODE would cut short a large step whose example also changes the state wholly.
            lost = typical - 2 * weights @ np.abs(self._terms(answers(mean / self._size)))
            if (lost[: len(scales)] / self._size > _LENIENT[1] * scales).any():
                return True
            of_steps = self._size * np.log(np.abs(1 + rates / self._size).max() + 1e-300)
            if rate > _FAST and (of_steps - growth) * memory > _MOST_GROWTH:
                return True
        if not (age and (reads_size or rate > _FAST or (widths > _FAST * sizes).any())):
            return False
        # Growth is left out, since the variable grows with its scatter, or the weights hold it.
        scatter = self._scatter(jacobian - growth * np.eye(len(values)), noise, memory)
        if not np.isfinite(scatter).all():
            return False  # the batches overshoot, in the theory too
        deviations = np.sqrt(scatter.diagonal().clip(0))
        inverse = safe_divide(1.0, deviations)
        variances, axes = np.linalg.eigh(scatter * np.outer(inverse, inverse))
        change = np.zeros(1)
        for shift in (axes * np.sqrt(variances.clip(0))).T * deviations:
            both = self._terms(answers(shift)) + self._terms(answers(-shift))
            change = change + weights @ (both / 2 - terms)

        of_average, of_curve = _STRICT if self.is_strict else _LENIENT
        scales = np.r_[scales, sizes + deviations]
        allowed = np.fmax(of_average * typical, of_curve * scales / duration)
        return not (np.abs(change) <= allowed).all()

    def _state_change(self, answers: np.ndarray) -> np.ndarray:
        return self._probe.split_extras(answers[:, 1:])[1][:, self._slow]

    def _scatter(self, jacobian: np.ndarray, noise: np.ndarray, memory: float) -> np.ndarray:
        """The variables' covariance after about this time. Each round doubles the time."""
        period = self._batch_size / self._size
        step, scatter = np.eye(len(noise)) + period * jacobian, period * noise / self._size
        for _ in range(round(np.log2(max(memory / period, 1)))):
            step, scatter = step @ step, scatter + step @ scatter @ step.T
        return scatter

    def _terms(self, answers: np.ndarray) -> np.ndarray:
        """What each point adds to the averages: f, f times the fields' axes, f², A and g."""
        f, (mixing, g) = answers[:, 0], self._probe.split_extras(answers[:, 1:])
        mixing = f[:, :0] if mixing is None else mixing
        parts = f, f[:, None] * self._axes[..., None], f * f, mixing, g
        return np.hstack([part.reshape(len(f), -1) for part in parts])

    def _scales(self, own: State, gaps: np.ndarray) -> np.ndarray:
        """The integral over time of each of the `_terms` that would change the curve wholly.

        The last terms, those of the slow variables, are left out.
        """
        lesson = self._probe.lesson
        mixing = np.ones(lesson.rows**2 * (lesson.shrinks or lesson.mixes))
        readout = np.abs(lesson.student.readout_in(own.scalars))
        of_f = np.tile(gaps, 1 + self._axes.shape[1])
        return np.r_[of_f, gaps**2, mixing, np.full_like(readout, readout.max(initial=0) or 1)]
