"""Finds events: the times at which a rule changes abruptly, so that no step passes over one.

A rule switches where a margin, such as the difference of the two sides of a comparison, changes
sign. A switch in t alone is a break, and is found beforehand. A switch in Q, R or θ is found after
each step, along its path. It is sharp if it does not depend on the example, because the averages
themselves then have a jump or a kink.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from .._support.gaussian.adaptive import Unresolved
from .._support.gaussian.roots import FLANK, Cuts, even_grid, joined
from ..compiler.margins import BEND, SWITCH
from ..dynamics.lesson import Lesson
from ..dynamics.state import State, squares
from .averages.nesting import CROSSING, outer_cuts
from .averages.probe import RANDOM, Lines, Points, RuleProbe, as_uniform
from .budget import NoTheory

_PROBES = 6  # the number of fixed examples on which switches are looked for
_MANY_MARGINS = 12
_NUDGE = 1e-11  # a switch that this relative change of the state removes is only rounding

# Gives t and the state at shares of one step, from 0 at its start to 1 at its end.
StepPath = Callable[[np.ndarray], tuple[np.ndarray, State]]


class Events:
    """The events of all lessons between the times `begin` and `end`."""

    def __init__(self, probes: list[RuleProbe], begin: float, end: float) -> None:
        each = [_LessonEvents(probe, begin, end) for probe in probes]
        self.breaks = sorted({t for events in each for t in events.breaks})
        self._state_dependent = [events for events in each if events.depend_on_state]
        self.depend_on_state = bool(self._state_dependent)

    def first_on(self, path: StepPath, least: float) -> tuple[float, bool] | None:
        """The first event inside a step, as a share of it, and whether it is a sharp one."""
        return min(
            filter(None, (x.first_on(path, least) for x in self._state_dependent)), default=None
        )

    def first_sharp_on(self, path: StepPath) -> float | None:
        """The first sharp event inside a step, as a share of it."""
        shares = (events.first_sharp_on(path) for events in self._state_dependent)
        return min((share for share in shares if share is not None), default=None)

    def lie_between(self, t: float, states: State) -> bool:
        """Whether a batch of states lies on both sides of a sharp switch."""
        return any(events.lie_between(t, states) for events in self._state_dependent)


class _LessonEvents:
    """The events of one lesson.

    A switch may depend on the example too, so it is looked for on a few fixed examples. A cut is a
    place along a line of inputs at which the rule switches.
    """

    def __init__(self, probe: RuleProbe, begin: float, end: float) -> None:
        self._probe = probe
        self._own, start = probe.own, probe.start
        half = np.random.default_rng(0).standard_normal((_PROBES // 2, probe.width))
        self._examples = np.stack([half, -half], 1).reshape(_PROBES, -1)
        of_state = set(probe.changing) - {"t"}
        margins = probe.margins(probe.changing) if of_state else []
        self.depend_on_state = any(margin.inputs & of_state for margin in margins)
        # The sharp switches: those that do not depend on the example.
        self._sharp = [
            index
            for index, m in enumerate(margins)
            if m.kind == SWITCH and m.inputs & of_state and m.inputs.isdisjoint(RANDOM)
        ]
        # Each unit inside a trained head passes some example in almost every step. The mean over
        # the examples is smooth there, so only a margin that passes most of them is an event.
        has_head = probe.lesson.student.has_head and not len(probe.lesson.initial_state)
        is_large = probe.lesson.rows > 1 or len(margins) > _MANY_MARGINS
        self._needs_majority = has_head and is_large and of_state == {"scalars"}
        slides = probe.changing and not self._needs_majority
        self._sliding = [name for name in RANDOM if slides and self._has_sliding_cuts(name)]
        self.breaks = (
            self._breaks(start, begin, end) if "t" in probe.changing and end > begin else []
        )

    def _has_sliding_cuts(self, name: str) -> bool:
        """Whether the ODE can move one cut along this variable past another."""
        if name == "fixed_field" and self._probe.has_cluster_labels:
            return False
        margins = [margin for margin in self._probe.margins((name,)) if margin.kind != BEND]
        return len(margins) > 1 and any(m.inputs & set(self._probe.changing) for m in margins)

    def _crossings(self, lines: Lines, grid: np.ndarray, state: State) -> Cuts:
        """Where cuts pass each other, as when two windows on a field overlap only briefly."""
        lengths = {
            "field": np.sqrt(state.Q),
            "fixed_field": np.sqrt(squares(self._probe.shown).max(0)),
        }
        found = []
        for name in self._sliding:

            def planes(
                example: np.ndarray, x: np.ndarray, z: np.ndarray, name: str = name
            ) -> Points:
                points = lines(example, x)
                column = as_uniform(z)[:, None] if name == "uniforms" else z[:, None]
                scale = np.maximum(lengths[name], 1e-3) if name in lengths else 1.0
                return points | {name: column * np.resize(scale, points[name].shape[1])}

            cuts = outer_cuts(self._probe, planes, 2, grid, self._probe.changing, (name,))
            found.append(Cuts(*(part[cuts.functions == CROSSING] for part in cuts)))
        return joined(found)

    def first_on(self, path: StepPath, least: float) -> tuple[float, bool] | None:
        if self._needs_majority and not self._passes_most_examples(path):
            return None
        cuts = self._cuts_on(path, least, _NUDGE)
        inside = np.flatnonzero((cuts.places > least) & (cuts.places < 1 - least))
        if not len(inside):
            return None
        first = inside[cuts.places[inside].argmin()]
        return float(cuts.places[first]), cuts.functions[first] in self._sharp

    def _passes_most_examples(self, path: StepPath) -> bool:
        """Whether a margin has a root on the path for most of the examples in which it changes."""
        probe, shares = self._probe, even_grid(0, 1, 12)
        t, state = path(np.tile(shares, _PROBES))
        lines = np.arange(_PROBES).repeat(len(shares))
        points = probe.held(t, self._own(state)) | probe.random(self._examples[lines], views=lines)
        analysis = probe.analysis(probe.changing)
        assert analysis is not None
        for stage in analysis.stages:
            values = stage(points).reshape(len(stage.margins), _PROBES, -1)
            is_periodic = np.array([margin.period > 0 for margin in stage.margins])[:, None, None]
            sides = np.where(is_periodic, np.floor(values), np.sign(values))
            crossed, changed = ((np.ptp(x, axis=2) > 0).sum(1) for x in (sides, values))
            if (2 * crossed > changed).any():
                return True
        return False

    def first_sharp_on(self, path: StepPath) -> float | None:
        cuts = self._cuts_on(path, 1e-12, 0.0)
        return min(cuts.places[np.isin(cuts.functions, self._sharp)].tolist(), default=None)

    def _cuts_on(self, path: StepPath, least: float, nudge: float) -> Cuts:
        latest: dict[float, tuple[np.ndarray, Points]] = {}  # most stages ask for the same points

        def lines(line: np.ndarray, share: np.ndarray, nudge: float = 0.0) -> Points:
            asked = np.stack([line, share])
            if nudge not in latest or not np.array_equal(latest[nudge][0], asked):
                latest[nudge] = asked, points(line, share, nudge)
            return latest[nudge][1]

        def points(line: np.ndarray, share: np.ndarray, nudge: float) -> Points:
            t, state = path(share)
            state = self._own(state)
            if nudge:
                state = _nudged(state, nudge, self._probe.lesson)
            return self._probe.held(t, state) | self._probe.random(self._examples[line], views=line)

        nudged = partial(lines, nudge=nudge) if nudge else None
        return self._cuts(
            self._probe.changing,
            lines,
            even_grid(0, 1, 12),
            least / 8,
            self._own(path(np.ones(1))[1][0]),
            nudged,
        )

    def lie_between(self, t: float, states: State) -> bool:
        probe = self._probe
        analysis = probe.analysis(probe.changing) if self._sharp else None
        points = probe.held(t, self._own(states)) | probe.random(self._examples[:1])
        for stage in [] if analysis is None else analysis.stages:
            for margin, values in zip(stage.margins, stage(points), strict=True):
                low, high = values.min() + _NUDGE, values.max() - _NUDGE
                crosses = np.floor(low) < np.floor(high) if margin.period else low < 0 < high
                if crosses and margin.inputs.isdisjoint(RANDOM):
                    return True
        return False

    def _cuts(
        self,
        varying: tuple[str, ...],
        lines: Callable,
        grid: np.ndarray,
        least: float,
        state: State,
        nudged: Callable | None = None,
    ) -> Cuts:
        try:
            cuts = self._probe.cuts(varying, lines, _PROBES, grid, least, nudged)
            cuts = joined([cuts, self._crossings(lines, grid, state)])
        except Unresolved:
            raise NoTheory("the rule switches or turns too often in time to follow") from None
        return Cuts(*(part[cuts.functions != FLANK] for part in cuts))

    def _breaks(self, start: State, begin: float, end: float) -> list[float]:
        """The times at which the rule switches on t alone."""
        probe, span = self._probe, end - begin

        def lines(line: np.ndarray, t: np.ndarray) -> Points:
            return probe.held(t, start) | probe.random(self._examples[line], views=line)

        early = np.geomspace(min(1e-3, span / 1e4), span / 64, 64) * 0.987654321
        grid = np.sort(np.r_[even_grid(begin, end, 256), begin + early])
        found = self._cuts(("t",), lines, grid, 1e-18 * span, start).places
        found = np.sort(found[(found > begin + 1e-15 * span) & (found < end * (1 - 1e-12))])
        return found[np.diff(found, prepend=begin) > 1e-12 * found].tolist()


def _nudged(state: State, share: float, lesson: Lesson) -> State:
    """A batch of states, each moved a little in its length, its direction and its θ."""
    Q, pattern = state.Q[..., None], np.cos(np.arange(1, 1 + state.coordinates.shape[-1]))
    coordinates = state.coordinates + share * np.sqrt(Q) * pattern
    scatter = state.scatter + 10 * share * Q * np.eye(Q.shape[-2])
    sizes = np.abs(state.scalars) * lesson.moves_scalars
    readout = lesson.student.readout_in(sizes)  # each slow variable has a size of its own
    readout[:] = readout.max(-1, keepdims=True, initial=0) * lesson.trains_readout
    if "Q_matrix" in lesson.reads:  # so that a cosine between units moves even if it is 0
        scatter += share * np.sqrt(Q * Q.mT)
    return State(coordinates, scatter, state.scalars + share * sizes)
