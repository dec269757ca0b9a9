"""Finds events: the times at which a rule changes abruptly, so that no step passes over one.

A rule switches where a margin, such as the difference of the two sides of a comparison, changes
sign. A switch in t alone is a break, and is found beforehand. A switch in Q, R or θ is found after
each step, along its path. It is sharp if it does not depend on the example, because the averages
themselves then have a jump or a kink.

A switch that depends on the example passes some example in almost every step, and the averages
are smooth there. The solver can miss its effect in only two cases, and these are searched: the
switch passes quickly, or it passes a narrow window.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache

import numpy as np

from .._support.gaussian.adaptive import Unresolved
from .._support.gaussian.roots import DIP, FLANK, Cuts, even_grid, joined
from ..compiler.margins import BEND, SWITCH
from ..dynamics.lesson import Lesson
from ..dynamics.state import State, squares
from .averages.nesting import CROSSING, Planes, outer_cuts, window_edges
from .averages.probe import RANDOM, Lines, Points, RuleProbe, as_uniform
from .budget import NoTheory

_PROBES = 6  # the number of fixed examples on which switches are looked for
_GRID = even_grid(0, 1, 12)  # shares of a step
_QUICK = 1.5  # standard deviations of the examples, which a quick switch passes in one step
_NEAR = 1e-3  # standard deviations, from an example to the neighbours that give a margin's slope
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


@lru_cache(16)
def _fixed_examples(width: int) -> tuple[np.ndarray, np.ndarray]:
    """Some examples, and the shifts from an example to itself and to its neighbours."""
    generator = np.random.default_rng(0)
    half = generator.standard_normal((_PROBES // 2, width))
    shifts = np.pad(_NEAR * generator.standard_normal((_PROBES, width)), [(1, 0), (0, 0)])
    return np.stack([half, -half], 1).reshape(_PROBES, -1), shifts


class _LessonEvents:
    """The events of one lesson.

    A switch may depend on the example too, so it is looked for on a few fixed examples. A cut is a
    place along a line of inputs at which the rule switches.
    """

    def __init__(self, probe: RuleProbe, begin: float, end: float) -> None:
        self._probe = probe
        self._own, start = probe.own, probe.start
        self._examples, self._shifts = _fixed_examples(probe.width)
        of_state = set(probe.read_state)
        self._changing = ("t",) * ("t" in probe.changing) + probe.read_state
        margins = probe.margins(self._changing) if of_state else []
        self.depend_on_state = any(margin.inputs & of_state for margin in margins)
        # The sharp switches: those that do not depend on the example.
        self._sharp = [
            index
            for index, m in enumerate(margins)
            if m.kind == SWITCH and m.inputs & of_state and m.inputs.isdisjoint(RANDOM)
        ]
        self._sliding = [name for name in RANDOM if self._changing and self._has_sliding_cuts(name)]
        self.breaks = (
            self._breaks(start, begin, end) if "t" in self._changing and end > begin else []
        )

    def _has_sliding_cuts(self, name: str) -> bool:
        """Whether the ODE can move one cut along this variable past another."""
        if name == "fixed_field" and self._probe.has_cluster_labels:
            return False
        margins = [margin for margin in self._probe.margins((name,)) if margin.kind != BEND]
        return len(margins) > 1 and any(m.inputs & set(self._changing) for m in margins)

    def _lengths(self, state: State) -> dict[str, np.ndarray]:
        """The standard deviations of the fields."""
        variances = {"field": state.Q}
        if not self._probe.has_cluster_labels:
            variances["fixed_field"] = squares(self._probe.shown).max(0)
        return {name: np.sqrt(np.maximum(x, 1e-6)) for name, x in variances.items()}

    def _planes(self, lines: Lines, name: str, state: State) -> Planes:
        """The `lines`, on which the variable `name` also moves by z standard deviations."""
        lengths = self._lengths(state).get(name, 1.0)

        def planes(example: np.ndarray, x: np.ndarray, z: np.ndarray) -> Points:
            points = lines(example, x)
            width = points[name].shape[1]
            # Columns move at unequal speeds, or a window on their difference would never be met.
            moved = np.outer(z, np.cos(2.4 * np.arange(width)))
            if width > 1:
                moved += self._examples[example, :width]
            moved = as_uniform(moved) if name == "uniforms" else moved * np.resize(lengths, width)
            return points | {name: moved}

        return planes

    def _crossings(self, lines: Lines, grid: np.ndarray, state: State, is_quick: bool) -> Cuts:
        """Where cuts pass each other, as when two windows on a field overlap only briefly."""
        probe, found = self._probe, []
        planes = {name: self._planes(lines, name, state) for name in self._sliding}
        edges = {k: window_edges(probe, x, _PROBES, grid[[0, -1]], (k,)) for k, x in planes.items()}
        for name in planes if is_quick or any(edges.values()) else ():
            cuts = outer_cuts(
                probe, planes[name], 2, grid, self._changing, (name,), first=edges[name]
            )
            found.append(_only(cuts, cuts.functions == CROSSING))
        return joined(found)

    def first_on(self, path: StepPath, least: float) -> tuple[float, bool] | None:
        lines, end = self._lines_on(path), self._own(path(np.ones(1))[1][0])
        ways, slopes = self._passage(path, end)
        is_quick, found = ~(ways <= _QUICK * slopes), []
        with _refusing():
            if len(quick := np.flatnonzero(is_quick.any(1))):
                cuts = self._cuts(lines, least, self._lines_on(path, _NUDGE))
                found.append(_only(cuts, np.isin(cuts.functions, [*quick, DIP])))
            # A margin without a slope flips for all examples nearby at once, and passes no cut.
            found.append(self._crossings(lines, _GRID, end, (is_quick & (slopes > 0)).any()))
        cuts = joined(found)
        inside = np.flatnonzero((cuts.places > least) & (cuts.places < 1 - least))
        if not len(inside):
            return None
        first = inside[cuts.places[inside].argmin()]
        return float(cuts.places[first]), cuts.functions[first] in self._sharp

    def _passage(self, path: StepPath, end: State) -> tuple[np.ndarray, np.ndarray]:
        """How far the margins move on the path, and their least slopes: `[margins, examples]`.

        A slope is the change over one standard deviation of the examples.
        """
        probe, (t, states) = self._probe, path(_GRID)
        shape = len(self._shifts), _PROBES, len(_GRID)
        shift, example, share = np.indices(shape).reshape(3, -1)
        points = probe.random(self._examples[example] + self._shifts[shift], views=example)
        for name, lengths in self._lengths(end).items():
            points[name] = points[name] * np.resize(lengths, points[name].shape[1])
        for name, part in self._held(t, states).items():
            points[name] = part[share] if len(part) > 1 else part
        analysis = probe.analysis(self._changing)
        assert analysis is not None
        values = np.vstack([stage(points) for stage in analysis.stages]).reshape(-1, *shape)
        slopes = np.sqrt(((values[:, 1:] - values[:, :1]) ** 2).mean(1)).min(-1) / _NEAR
        return np.ptp(values[:, 0], axis=-1), slopes

    def first_sharp_on(self, path: StepPath) -> float | None:
        with _refusing():
            cuts = self._cuts(self._lines_on(path), 1e-12)
        return min(cuts.places[np.isin(cuts.functions, self._sharp)].tolist(), default=None)

    def _cuts(self, lines: Lines, least: float, nudged: Lines | None = None) -> Cuts:
        return self._probe.cuts(self._changing, lines, _PROBES, _GRID, least / 8, nudged)

    def _held(self, t: float | np.ndarray, states: State, nudge: float = 0.0) -> Points:
        """The parts of an example that a batch of the model's states gives, changed by `nudge`."""
        probe, own = self._probe, self._own(states)
        parts = probe.held(t, _nudged(own, nudge, probe.lesson) if nudge else own)
        return parts | {name: x * (1 + nudge) for name, x in probe.held_of_tutor(states).items()}

    def _lines_on(self, path: StepPath, nudge: float = 0.0) -> Lines:
        """The fixed examples at shares of the path, whose states are changed by `nudge`."""
        latest: list = [None, None]  # most stages ask for the same points

        def lines(line: np.ndarray, share: np.ndarray) -> Points:
            if not np.array_equal(latest[0], asked := np.stack([line, share])):
                random = self._probe.random(self._examples[line], views=line)
                latest[:] = asked, self._held(*path(share), nudge) | random
            return latest[1]

        return lines

    def lie_between(self, t: float, states: State) -> bool:
        probe = self._probe
        analysis = probe.analysis(self._changing) if self._sharp else None
        points = self._held(t, states) | probe.random(self._examples[:1])
        for stage in [] if analysis is None else analysis.stages:
            for margin, values in zip(stage.margins, stage(points), strict=True):
                low, high = values.min() + _NUDGE, values.max() - _NUDGE
                crosses = np.floor(low) < np.floor(high) if margin.period else low < 0 < high
                if crosses and margin.inputs.isdisjoint(RANDOM):
                    return True
        return False

    def _breaks(self, start: State, begin: float, end: float) -> list[float]:
        """The times at which the rule switches on t alone."""
        probe, span = self._probe, end - begin

        def lines(line: np.ndarray, t: np.ndarray) -> Points:
            return probe.held(t, start) | probe.random(self._examples[line], views=line)

        early = np.geomspace(min(1e-3, span / 1e4), span / 64, 64) * 0.987654321
        grid = np.sort(np.r_[even_grid(begin, end, 256), begin + early])
        with _refusing():
            cuts = probe.cuts(("t",), lines, _PROBES, grid, 1e-18 * span)
            crossings = self._crossings(lines, grid, start, is_quick=True)
        found = np.r_[cuts.places[cuts.functions != FLANK], crossings.places]
        found = np.sort(found[(found > begin + 1e-15 * span) & (found < end * (1 - 1e-12))])
        return found[np.diff(found, prepend=begin) > 1e-12 * found].tolist()


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except Unresolved:
        raise NoTheory("the rule switches or turns too often in time to follow") from None


def _only(cuts: Cuts, chosen: np.ndarray) -> Cuts:
    return Cuts(*(part[chosen] for part in cuts))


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
