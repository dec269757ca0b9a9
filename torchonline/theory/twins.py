"""Units that start alike and learn alike stay alike, as do copies of one student.

The ODE cannot be left to keep them so. Two sign units that are a rounding error apart disagree on
enough examples to part for good. A twin may be a multiple of the other, as are perceptrons that
start from zero with two learning rates. Twins are joined only while the rules' traces prove it.
"""

from bisect import bisect_left
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..compiler.proportions import ProportionProver
from ..dynamics.layout import Role
from ..dynamics.model import Model
from ..dynamics.state import State, scaled, squares
from .distance import over
from .updates import Classes, Updates

_ROUNDING_OF_SQUARES = 1e-14
_NO_DIFFERENCE = 1e-13  # of ⟨f²⟩


class Parting(NamedTuple):
    """From the time `t` on, some units of these classes are not known to stay parallel."""

    t: float
    before: Classes
    after: Classes


class Twins:
    """`start` has Euclidean overlaps, which are right to the share `rounding` of a length.

    `edges` has the first time, each time at which a rule switches, and the last time.
    """

    def __init__(self, model: Model, start: State, rounding: float, edges: Sequence[float]) -> None:
        self._model, self._start, self._rounding = model, start, max(rounding, 1e-13)
        self._units = model.student_rows.stop - model.student_rows.start
        self._owners = model.row_owners[model.student_rows]
        self._updates = Updates(model, start.scalars)
        self._ends: list[float] = []  # of the stretches of time in which there are twins
        self._maps: list[tuple[np.ndarray, ...]] = []
        self.partings: list[Parting] = []
        classes = self._parallel()
        if len(set(classes.first[: self._units].tolist())) == self._units:
            return
        middles = [sum(pair) / 2 for pair in pairwise(edges)]
        classes = self._with_ratios_of_updates(classes, middles[0])
        lasting = self._proved(classes._replace(first=self._alike(classes)), None)
        for (begin, end), middle in zip(pairwise(edges), middles, strict=True):
            before, classes = classes, classes._replace(first=self._alike(classes))
            classes = self._proved(classes, middle)
            if classes.size > before.size:
                self.partings.append(Parting(begin, before, classes))
            if classes.size == len(classes.first):
                return
            self._ends.append(np.inf if classes.size == lasting.size else end)
            self._maps.append(self._map(classes))
            if self._ends[-1] == np.inf:
                return

    def joined(self, t: float, state: State) -> State:
        """With the first twin's numbers in the place of the others'. It takes rates too."""
        stretch = bisect_left(self._ends, t)
        return state if stretch == len(self._ends) else _mapped(state, *self._maps[stretch])

    def along(self, times: np.ndarray, states: State) -> State:
        """`joined` for the states `[t, ...]`."""
        if not self._ends:
            return states
        return State.stack([self.joined(t, states[i]) for i, t in enumerate(times)])

    def still_parallel(self, parting: Parting, state: State, Q: np.ndarray) -> State:
        """As if the units had not parted, but with their present squared lengths `Q`."""
        rows, ratios, *_ = self._map(parting.before)
        ratios = np.sign(ratios) * np.sqrt(over(Q, Q[rows]))
        scalars = np.arange(self._model.scalars)
        return _mapped(state, rows, ratios, scalars, np.ones(len(scalars)))

    def left_together(
        self, parting: Parting, Q: np.ndarray, products: np.ndarray
    ) -> Iterator[tuple[int, int]]:
        """The learners of each two parted units whose f keep them parallel all the same.

        `products` is ⟨f fᵀ⟩ in a state that is `still_parallel`.
        """
        (before, ratios), after = parting.before, parting.after.first[: self._units]
        scales = over(np.sign(ratios[: self._units]), np.sqrt(Q[self._model.student_rows]))
        products = products * np.outer(scales, scales)
        sums = products.diagonal() + products.diagonal()[:, None]
        before = before[: self._units]
        is_parted = (before == before[:, None]) & (after != after[:, None])
        is_together = (sums - 2 * products <= _NO_DIFFERENCE * sums) & (sums > 0)
        yield from map(tuple, self._owners[np.argwhere(np.triu(is_parted & is_together))].tolist())

    def _places(self, role: Role) -> np.ndarray:
        """For each unit, or each readout, its row or scalar in this role; −1 where it has none."""
        model, found = self._model, list[int]()
        is_row = role not in (Role.READOUT, Role.READOUT_SUM, Role.SHRINKAGE_SUM)
        places = model.row_places if is_row else model.scalar_places
        for index, learner in enumerate(model.learners):
            count = learner.lesson.scalars if "READOUT" in role.name else learner.units
            found += places.get((role, index), [-1] * count)
        return np.array(found, int)

    def _map(self, classes: Classes) -> tuple[np.ndarray, ...]:
        """The source and the ratio of each row, and of each scalar."""
        units, count = self._units, len(self._start.scatter)
        rows, ratios = np.arange(count), np.ones(count)
        for role in (Role.BATCH, Role.VELOCITY, Role.STUDENT):
            places = self._places(role)
            has = (places >= 0) & (places[classes.first[:units]] >= 0)
            rows[places[has]] = places[classes.first[:units]][has]
            ratios[places[has]] = classes.ratios[:units][has]
        scalars, factors = np.arange(self._model.scalars), np.ones(self._model.scalars)
        scalars[self._model.readouts] = classes.first[units:] - units
        factors[self._model.readouts] = classes.ratios[units:]
        return rows, ratios, scalars, factors

    def _is_multiple(self, rows: np.ndarray, of: np.ndarray, ratios: np.ndarray) -> np.ndarray:
        start = self._start
        inside = squares(start.coordinates[rows] - ratios[:, None] * start.coordinates[of])
        outside = start.spread[rows] + ratios**2 * start.spread[of]
        allowed = self._rounding**2 * start.Q[rows] + _ROUNDING_OF_SQUARES * outside
        return inside + outside - 2 * ratios * start.scatter[rows, of] <= allowed

    def _parallel(self) -> Classes:
        """The units that start parallel. Any two trained readouts do, unless just one is 0."""
        start, rows = self._start, self._places(Role.STUDENT)
        products, first = start.gram[np.ix_(rows, rows)], np.arange(self._units)
        Q, ratios = products.diagonal(), np.ones(self._units)
        candidates = products**2 >= (1 - 1e-9) * np.outer(Q, Q)
        candidates &= (Q == 0) == (Q == 0)[:, None]
        for i, j in np.argwhere(np.tril(candidates, -1)):
            ratio = products[i, j] / Q[j] if Q[j] else 1.0
            is_free = first[i] == i and first[j] == j
            if is_free and self._is_multiple(rows[[i]], rows[[j]], np.array([ratio])):
                first[i], ratios[i] = j, ratio
        readouts = start.scalars[self._model.readouts]
        whole = np.r_[first, np.full(len(readouts), self._units)]
        classes = Classes(whole, np.r_[ratios, np.where(readouts, readouts, 1)])
        moves = [x.trains_readout for x in self._model.learners for _ in range(x.lesson.scalars)]
        keys = [(x == 0,) if moves[i] else i for i, x in enumerate(readouts)]
        return classes.split_by([None] * self._units + keys)

    def _alike(self, classes: Classes) -> np.ndarray:
        """`first`, once the classes are split by all that is not in the rules' answers."""
        start, model, units = self._start, self._model, self._units
        first, ratios = classes.first[:units], classes.ratios[:units]
        is_alone = np.zeros(len(classes.first), bool)
        for role in (Role.BATCH, Role.VELOCITY):
            rows = self._places(role)
            has = np.flatnonzero((rows >= 0) & (rows[first] >= 0))
            is_alone[has] |= ~self._is_multiple(rows[has], rows[first[has]], ratios[has])
        if model.batch_size > 1:
            sums = start.scalars[np.r_[*map(self._places, (Role.SHRINKAGE_SUM, Role.READOUT_SUM))]]
            expected = np.r_[np.ones(units), classes.ratios[units:]] * sums[classes.first]
            is_alone |= ~np.isclose(sums, expected, self._rounding, 0)
        builds = [(x.beta, x.student.spherical) for x in model.learners]
        keys: list[Hashable] = [builds[index] for index in self._owners]
        keys += [None] * (len(is_alone) - units)
        return classes.split_by([i if is_alone[i] else key for i, key in enumerate(keys)]).first

    def _with_ratios_of_updates(self, classes: Classes, t: float) -> Classes:
        """A start at zero has any ratio, and another has its own only up to rounding."""
        rounded = classes._replace(ratios=classes.ratios.copy())
        rounded.ratios[np.abs(rounded.ratios - 1) <= self._rounding] = 1
        rounded.ratios[np.abs(rounded.ratios + 1) <= self._rounding] = -1
        changes = [x.push[0].factor for x in self._updates.of(ProportionProver(), rounded, t)]
        with np.errstate(all="ignore"):
            ratios = np.divide(changes, np.take(changes, classes.first))
        start, model = self._start, self._model
        is_zero = np.r_[start.Q[model.student_rows], start.scalars[model.readouts]] == 0
        fits = is_zero | np.isclose(ratios, classes.ratios, self._rounding, 0)
        fits &= np.isfinite(ratios) & (ratios != 0)
        return classes._replace(ratios=np.where(fits, ratios, rounded.ratios))

    def _proved(self, classes: Classes, t: float | None) -> Classes:
        """Split until the classes' updates are in the classes' ratios, around `t` or always."""
        classes = classes._replace(ratios=classes.ratios / classes.ratios[classes.first])
        while True:
            names = ProportionProver()
            updates = zip(self._updates.of(names, classes, t), classes.ratios, strict=True)
            keys = [change.key(names, ratio) for change, ratio in updates]
            if (finer := classes.split_by(keys)).size == classes.size:
                return classes
            classes = finer


def _mapped(
    state: State, rows: np.ndarray, ratios: np.ndarray, scalars: np.ndarray, factors: np.ndarray
) -> State:
    scatter = state.scatter[..., rows[:, None], rows]
    # Rates have no scalars where none is trained.
    values = factors * state.scalars[..., scalars] if state.scalars.size else state.scalars
    taken = State(state.coordinates[..., rows, :], scatter, values)
    exponents = None if state.exponents is None else state.exponents[..., rows]
    return replace(scaled(taken, ratios), exponents=exponents)
