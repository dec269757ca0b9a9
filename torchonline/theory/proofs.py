"""Proves from the rules' traces that an update is a multiple of another.

The theory needs this twice: to keep parallel units parallel (`twins.py`), and to hold a vanishing
unit at a larger length than its own.
"""

from collections.abc import Hashable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..compiler import CannotCompile, trace
from ..compiler.proportions import Monomial, ProportionProver
from ..dynamics.learner import Turn
from ..dynamics.model import Model
from ..dynamics.state import State
from .budget import Doubt
from .coordinates import LEAST_Q


class Multiples(NamedTuple):
    """Classes of entries that are multiples of each other. The entries are all units, then the
    learners' own scalars: readouts and slow variables.

    Entry i is `ratios[i]` times entry `first[i]`, the first of its class.
    """

    first: np.ndarray
    ratios: np.ndarray

    def split_by(self, keys: Sequence[Hashable]) -> "Multiples":
        """Finer classes, in each of which all entries have the same key."""
        seen: dict[Hashable, int] = {}
        pairs = zip(self.first.tolist(), keys, strict=True)
        first = np.array([seen.setdefault(pair, i) for i, pair in enumerate(pairs)])
        return Multiples(first, self.ratios / self.ratios[first])

    @property
    def size(self) -> int:
        """The number of classes."""
        return len(set(self.first.tolist()))


class TracedUpdate(NamedTuple):
    """One entry's update as symbols, with one value for each of its learner's turns."""

    step: list[Monomial]  # f or g
    shrinkage: list[Monomial]  # λ, less the unit's own entry of the mixing
    taken: list[Monomial]  # the sum of the shares that the mixing gives it of the other units

    def key(self, names: ProportionProver, ratio: float) -> Hashable:
        """A key that is equal for two entries if their updates keep them in the ratio of their
        `ratio`s.
        """
        step, taken = (names.atom("step", x, ratio) for x in (self.step, self.taken))
        return step, taken, names.atom("shrinkage", self.shrinkage)


class UpdateProver:
    """Runs the rules' traces on symbols. `scalars` is θ, whose values are used where it is not
    trained.
    """

    def __init__(self, model: Model, scalars: np.ndarray) -> None:
        self._model, self._scalars = model, scalars
        self._owners = model.row_owners[model.student_rows]

    def traced(
        self, names: ProportionProver, classes: Multiples, t: float | None
    ) -> list[TracedUpdate]:
        """Each entry's update, given that the entries are these multiples of each other.

        It holds between the switches on either side of `t`, or at all times if `t` is None.
        """
        units, scalars = list[TracedUpdate](), list[TracedUpdate]()
        for index, learner in enumerate(self._model.learners):
            turns = dict.fromkeys(learner.turns)
            answers = {x: self._answers(names, classes, t, index, x) for x in turns}
            *of_units, g = zip(*(answers[turn] for turn in learner.turns), strict=True)
            for i in range(learner.units):
                units.append(TracedUpdate(*([x[i] for x in part] for part in of_units)))
            for i in range(learner.lesson.scalars):
                scalars.append(TracedUpdate([x[i] for x in g], [], []))
        return units + scalars

    def are_free_of_scale(self, units: np.ndarray, t: float) -> bool:
        """Whether any length serves as well for each of these units.

        Their f must be proportional to them. They must take no share of other units, and their
        lengths must not act on the slow variables.
        """
        entries, names = (
            np.arange(len(self._owners) + self._model.own_scalars.stop),
            ProportionProver(),
        )
        plain, doubled = (
            self.traced(names, Multiples(entries, np.where(np.isin(entries, units), ratio, 1.0)), t)
            for ratio in (1.0, 2.0)
        )
        slow = len(self._owners) + self._model.state_entries
        return (
            all(plain[i].key(names, 1) == doubled[i].key(names, 2) for i in units)
            and not any(share.factor for i in units for share in plain[i].taken)
            and all(plain[i].key(names, 1) == doubled[i].key(names, 1) for i in slow)
        )

    def _answers(
        self, names: ProportionProver, classes: Multiples, t: float | None, index: int, turn: Turn
    ) -> list[list[Monomial]]:
        """The symbols of one learner: the three parts of its units' `TracedUpdate`, and g."""
        model, (lesson, tutor) = self._model, turn
        own = np.flatnonzero(self._owners == index).tolist()

        def entry(name: Hashable, place: int) -> Monomial:
            return names.atom((name, classes.first[place])).times(classes.ratios[place])

        def fields(learner: int | None) -> list[Monomial]:
            if learner is None:
                return [
                    names.atom(("teacher", i)) for i in range(lesson.sample.fixed_field.shape[1])
                ]
            return [entry("field", i) for i in np.flatnonzero(self._owners == learner).tolist()]

        def scalars(places: slice) -> list[Monomial]:
            return [
                entry("scalar", len(self._owners) + i)
                if model.moving_scalars[i]
                else Monomial(float(self._scalars[i]))
                for i in np.r_[places]
            ]

        def overlap(i: int, j: int) -> Monomial:
            pair = frozenset(classes.first[[i, j]].tolist())
            return names.atom(("Q", pair)).times(classes.ratios[i] * classes.ratios[j])

        inputs = {
            "field": fields(index),
            "fixed_field": fields(tutor),
            "scalars": scalars(model.scalars_of(index)),
            "fixed_scalars": [] if tutor is None else scalars(model.readout_of(tutor)),
            "t": [names.atom("t")],
            "Q": [overlap(i, i) for i in own],
            "Q_matrix": [overlap(i, j) for i in own for j in own if "Q_matrix" in lesson.reads],
            "R": [entry(("R", unit), i) for unit, i in enumerate(own)],
        }
        for kind in ("normal", "uniform"):
            columns = model.noise.columns(index, turn, kind)
            inputs[kind + "s"] = [names.atom((kind, i)) for run in columns for i in np.r_[run]]
        unknown = [[names.atom((index, i)) for i in range(len(own) + lesson.scalars)]] * 4
        if lesson.is_sequential:  # its answer depends on examples that have no symbols here
            return unknown
        try:
            program = trace(lesson)
        except CannotCompile:
            return unknown
        values, frame = names.run(program, inputs, t, lesson.recording.calls), program.frame
        zeros = [Monomial(0.0)] * max(len(own), lesson.scalars)
        f, shrinkage, g = (
            [values[slot] for slot in slots] or zeros.copy()
            for slots in (frame.change, frame.shrinkage, frame.scalar_change)
        )
        taken = zeros.copy()
        for i, j in np.ndindex(len(own), len(own)) if lesson.mixes else ():
            share = values[frame.shares[i * len(own) + j]]
            if i == j:
                shrinkage[i] = names.applied("sub", [shrinkage[i], share])
            else:
                share = names.applied("mul", [share, entry("row", own[j])])
                taken[i] = names.applied("add", [taken[i], share])
        parts = [f, shrinkage, taken, g]
        if any(step.primitive is None and step.replay is None for step in program.instructions):
            # All results of such an operation share one slot, so the units cannot be compared.
            parts = [[names.atom(i, [x]) for i, x in enumerate(part)] for part in parts]
        return parts


def held_row_doubts(
    model: Model, edges: Sequence[float], times: np.ndarray, states: State
) -> Iterator[Doubt]:
    """The first time at which a held unit may be wrong.

    A unit whose Q falls below `LEAST_Q` is held there, so its rule sees another length than the
    true one. That is right only if its f is proportional to it. `edges` has the first time, each
    time at which a rule switches, and the last time.
    """
    assert states.exponents is not None
    is_held = states.exponents[:, model.student_rows] < 0
    prover, proved = UpdateProver(model, states.scalars[0]), set[tuple[float, bytes]]()
    for at in np.flatnonzero(is_held[1:].any(1)) + 1:
        first = np.searchsorted(edges, times[at - 1], "right") - 1
        for begin, end in pairwise(edges[first : np.searchsorted(edges, times[at]) + 1]):
            if (claim := (begin, is_held[at].tobytes())) in proved:
                continue
            if not prover.are_free_of_scale(np.flatnonzero(is_held[at]), (begin + end) / 2):
                yield Doubt(
                    times[at - 1],
                    f"by t = {times[at]:.6g} a unit's Q is below {LEAST_Q:g}, where it can be "
                    "followed only if its f is proportional to it, and neither a mixing nor a "
                    "slow variable depends on its length; try a shorter time",
                )
                return
            proved.add(claim)
