"""What the rules' traces prove about the units' updates, if some units are multiples of others."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from ..compiler import CannotCompile, trace
from ..compiler.proportions import Monomial, ProportionProver
from ..dynamics.learner import Turn
from ..dynamics.model import Model


class Classes(NamedTuple):
    """Entry i is `ratios[i]` times entry `first[i]`. Entries are all units, then all readouts."""

    first: np.ndarray
    ratios: np.ndarray

    def split_by(self, keys: Sequence[Hashable]) -> "Classes":
        seen: dict[Hashable, int] = {}
        pairs = zip(self.first.tolist(), keys, strict=True)
        first = np.array([seen.setdefault(pair, i) for i, pair in enumerate(pairs)])
        return Classes(first, self.ratios / self.ratios[first])

    @property
    def size(self) -> int:
        return len(set(self.first.tolist()))


class Change(NamedTuple):
    """An entry's answers, with one value for each of its learner's lessons."""

    push: list[Monomial]  # f or g
    shrinkage: list[Monomial]

    def key(self, names: ProportionProver, ratio: float) -> Hashable:
        """Equal for two entries that stay in the ratio of their `ratio`s."""
        return names.atom("push", self.push, ratio), names.atom("shrinkage", self.shrinkage)


class Updates:
    """`scalars` is θ, which counts where it is not trained."""

    def __init__(self, model: Model, scalars: np.ndarray) -> None:
        self._model, self._scalars = model, scalars
        self._owners = model.row_owners[model.student_rows]

    def of(self, names: ProportionProver, classes: Classes, t: float | None) -> list[Change]:
        """Of each entry: at all times, or between the switches on either side of `t`."""
        units, readouts = list[Change](), list[Change]()
        for index, learner in enumerate(self._model.learners):
            turns = dict.fromkeys(learner.turns)
            answers = {x: self._answers(names, classes, t, index, x) for x in turns}
            f, shrinkage, g = zip(*(answers[turn] for turn in learner.turns), strict=True)
            for i in range(learner.units):
                units.append(Change([x[i] for x in f], [x[i] for x in shrinkage]))
            readouts += [Change([x[i] for x in g], []) for i in range(learner.lesson.scalars)]
        return units + readouts

    def are_free_of_scale(self, units: np.ndarray, t: float) -> bool:
        """Whether these units' f is proportional to them, so that any length serves as well."""
        entries, names = (
            np.arange(len(self._owners) + self._model.readouts.stop),
            ProportionProver(),
        )
        plain, doubled = (
            self.of(names, Classes(entries, np.where(np.isin(entries, units), ratio, 1.0)), t)
            for ratio in (1.0, 2.0)
        )
        return all(plain[i].key(names, 1) == doubled[i].key(names, 2) for i in units)

    def _answers(
        self, names: ProportionProver, classes: Classes, t: float | None, index: int, turn: Turn
    ) -> list[list[Monomial]]:
        """f, λ and g."""
        model, (lesson, tutor) = self._model, turn
        own = np.flatnonzero(self._owners == index).tolist()

        def entry(name: Hashable, place: int, power: int = 1) -> Monomial:
            return names.atom((name, classes.first[place])).times(classes.ratios[place] ** power)

        def fields(learner: int | None) -> list[Monomial]:
            if learner is None:
                return [
                    names.atom(("teacher", i)) for i in range(lesson.sample.fixed_field.shape[1])
                ]
            return [entry("field", i) for i in np.flatnonzero(self._owners == learner).tolist()]

        def readouts(learner: int) -> list[Monomial]:
            places = np.r_[model.scalars_of(learner)]
            if model.learners[learner].trains_readout:
                return [entry("readout", len(self._owners) + i) for i in places]
            return [Monomial(x) for x in self._scalars[places].tolist()]

        inputs = {
            "field": fields(index),
            "fixed_field": fields(tutor),
            "scalars": readouts(index),
            "fixed_scalars": [] if tutor is None else readouts(tutor),
            "t": [names.atom("t")],
            "Q": [entry("Q", i, 2) for i in own],
            "R": [entry(("R", unit), i) for unit, i in enumerate(own)],
        }
        for kind in ("normal", "uniform"):
            columns = model.noise.columns(index, turn, kind)
            inputs[kind + "s"] = [names.atom((kind, i)) for run in columns for i in np.r_[run]]
        try:
            program = trace(lesson)
        except CannotCompile:
            return [[names.atom((index, i)) for i in own]] * 3
        values, frame = names.run(program, inputs, t, lesson.recording.calls), program.frame
        parts = [
            [values[slot] for slot in slots] or [Monomial(0.0)] * len(own)
            for slots in (frame.change, frame.shrinkage, frame.scalar_change)
        ]
        if any(step.primitive is None and step.replay is None for step in program.instructions):
            # All results of such an operation share one slot, so the units cannot be compared.
            parts = [[names.atom(i, [x]) for i, x in enumerate(part)] for part in parts]
        return parts
