"""Keeps twins parallel: units that start parallel and learn alike, such as copies of one student.

The ODE would not do so by itself. Two sign units that are a rounding error apart disagree on enough
examples to part for good. A twin may be a multiple of the other, as are perceptrons that start from
zero with two learning rates. Twins are joined only while the rules' traces prove that they stay
parallel.
"""

from bisect import bisect_left
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from .._support.division import safe_divide
from ..compiler.proportions import ProportionProver
from ..dynamics.layout import Role
from ..dynamics.model import Model
from ..dynamics.state import State, scaled, squares
from .averages.base import Averages
from .averages.probe import RuleProbe
from .budget import Doubt
from .coordinates import Coordinates
from .proofs import Multiples, UpdateProver

_ROUNDING_OF_SQUARES = 1e-14
_NO_DIFFERENCE = 1e-13  # a share of ⟨f²⟩
_TIME_TO_PART = 0.05  # by this time, units that really part have begun to


class _Parting(NamedTuple):
    """From the time `t` on, some units of these classes are not known to stay parallel."""

    t: float
    before: Multiples
    after: Multiples


class Twins:
    """The twins of a model, for each interval between the switches of its rules.

    `start` has Euclidean overlaps, with the relative error `rounding`. `edges` has the first time,
    each time at which a rule switches, and the last time.
    """

    def __init__(self, model: Model, start: State, rounding: float, edges: Sequence[float]) -> None:
        self._model, self._start, self._rounding = model, start, max(rounding, 1e-13)
        self._units = model.student_rows.stop - model.student_rows.start
        self._owners = model.row_owners[model.student_rows]
        self._prover = UpdateProver(model, start.scalars)
        self._ends: list[float] = []  # the end of each interval of time that has twins
        self._maps: list[tuple[np.ndarray, ...]] = []
        self._partings: list[_Parting] = []
        if self._units == 1:
            return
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
                self._partings.append(_Parting(begin, before, classes))
            if classes.size == len(classes.first):
                return
            self._ends.append(np.inf if classes.size == lasting.size else end)
            self._maps.append(self._map(classes))
            if self._ends[-1] == np.inf:
                return

    def __bool__(self) -> bool:
        """Whether any units are joined at any time."""
        return bool(self._ends)

    def joined(self, t: float, state: State) -> State:
        """The state or its rates, with each twin replaced by a multiple of its class's first."""
        stretch = bisect_left(self._ends, t)
        return state if stretch == len(self._ends) else _mapped(state, *self._maps[stretch])

    def along(self, times: np.ndarray, states: State) -> State:
        """The states `[t, ...]`, each `joined` at its time."""
        return State.stack([self.joined(t, states[i]) for i, t in enumerate(times)])

    def doubts(
        self,
        coordinates: Coordinates,
        probes: Sequence[RuleProbe],
        averages: Averages,
        times: np.ndarray,
        states: State,
    ) -> Iterator[Doubt]:
        """The first time at which units learn alike although no proof joins them.

        Under a rule with jumps, rounding parts such units at once. It does so in every check too,
        so the checks would not show it.
        """
        for parting in self._partings:
            jumps = {probe.index for probe in probes if probe.jumps_with_field}
            first, last = np.searchsorted(times, parting.t + np.array([0, _TIME_TO_PART]), "right")
            at = min(max(first, last - 1), len(times) - 1)
            if not jumps or not np.isfinite(Q := coordinates.euclidean(states[at]).Q).all():
                continue
            parallel = coordinates.seen(self._still_parallel(parting, states[at], Q))
            for pair in self._left_together(parting, Q, averages(times[at], parallel).noise):
                if not jumps.isdisjoint(pair):
                    labels = " and ".join(
                        dict.fromkeys(self._model.learners[i].title for i in pair)
                    )
                    yield Doubt(
                        parting.t,
                        f"at t = {parting.t:.6g}, units of {labels} are parallel and learn alike, "
                        "but nothing proves that they go on to, and rounding would part them; "
                        "write their rules in the same way, or start them apart",
                    )
                    return

    def _still_parallel(self, parting: _Parting, state: State, Q: np.ndarray) -> State:
        """The state in which the units have not parted, but have the squared lengths `Q`."""
        rows, ratios, *_ = self._map(parting.before)
        ratios = np.sign(ratios) * np.sqrt(safe_divide(Q, Q[rows]))
        scalars = np.arange(self._model.scalars)
        return _mapped(state, rows, ratios, scalars, np.ones(len(scalars)))

    def _left_together(
        self, parting: _Parting, Q: np.ndarray, products: np.ndarray
    ) -> Iterator[tuple[int, int]]:
        """The learners of each pair of parted units whose f keep them parallel all the same.

        `products` is ⟨f fᵀ⟩ in the state from `_still_parallel`.
        """
        (before, ratios), after = parting.before, parting.after.first[: self._units]
        scales = safe_divide(np.sign(ratios[: self._units]), np.sqrt(Q[self._model.student_rows]))
        products = products * np.outer(scales, scales)
        sums = products.diagonal() + products.diagonal()[:, None]
        before = before[: self._units]
        is_parted = (before == before[:, None]) & (after != after[:, None])
        is_together = (sums - 2 * products <= _NO_DIFFERENCE * sums) & (sums > 0)
        yield from map(tuple, self._owners[np.argwhere(np.triu(is_parted & is_together))].tolist())

    def _places(self, role: Role) -> np.ndarray:
        """The row or scalar that each unit or readout has in this role; −1 where it has none."""
        model, found = self._model, list[int]()
        is_row = role not in (Role.READOUT, Role.READOUT_SUM, Role.SHRINKAGE_SUM)
        places = model.row_places if is_row else model.scalar_places
        for index, learner in enumerate(model.learners):
            count = learner.lesson.scalars if "READOUT" in role.name else learner.units
            found += places.get((role, index), [-1] * count)
        return np.array(found, int)

    def _map(self, classes: Multiples) -> tuple[np.ndarray, ...]:
        """The source and the ratio of each row, and of each scalar."""
        units, count = self._units, len(self._start.scatter)
        rows, ratios = np.arange(count), np.ones(count)
        for role in (Role.BATCH, Role.VELOCITY, Role.STUDENT):
            places = self._places(role)
            has = (places >= 0) & (places[classes.first[:units]] >= 0)
            rows[places[has]] = places[classes.first[:units]][has]
            ratios[places[has]] = classes.ratios[:units][has]
        scalars, factors = np.arange(self._model.scalars), np.ones(self._model.scalars)
        scalars[self._model.own_scalars] = classes.first[units:] - units
        factors[self._model.own_scalars] = classes.ratios[units:]
        return rows, ratios, scalars, factors

    def _is_multiple(self, rows: np.ndarray, of: np.ndarray, ratios: np.ndarray) -> np.ndarray:
        """Whether the `rows` start as these multiples of the rows `of`, up to rounding."""
        start = self._start
        inside = squares(start.coordinates[rows] - ratios[:, None] * start.coordinates[of])
        outside = start.spread[rows] + ratios**2 * start.spread[of]
        allowed = self._rounding**2 * start.Q[rows] + _ROUNDING_OF_SQUARES * outside
        return inside + outside - 2 * ratios * start.scatter[rows, of] <= allowed

    def _parallel(self) -> Multiples:
        """The units that start parallel. Any two scalars that move do, unless just one is 0."""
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
        readouts = start.scalars[self._model.own_scalars]
        whole = np.r_[first, np.full(len(readouts), self._units)]
        classes = Multiples(whole, np.r_[ratios, np.where(readouts, readouts, 1)])
        moves = self._model.moving_scalars
        keys = [(x == 0,) if moves[i] else i for i, x in enumerate(readouts)]
        return classes.split_by([None] * self._units + keys)

    def _alike(self, classes: Multiples) -> np.ndarray:
        """The classes' new `first`, after they are split by what the rules' traces do not show.

        That is momentum, normalisation, and the sums of an unfinished batch.
        """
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
            for index in range(len(model.learners)):
                if start.scalars[model.scalars_of(index, Role.MIXING_SUM)].any():
                    is_alone[:units] |= self._owners == index
        builds = [(x.momentum, x.student.spherical) for x in model.learners]
        keys: list[Hashable] = [builds[index] for index in self._owners]
        keys += [None] * (len(is_alone) - units)
        return classes.split_by([i if is_alone[i] else key for i, key in enumerate(keys)]).first

    def _with_ratios_of_updates(self, classes: Multiples, t: float) -> Multiples:
        """The classes with exact ratios, taken from the updates where the start allows that.

        A start at zero allows any ratio. Any other start has its ratio only up to rounding.
        """
        rounded = classes._replace(ratios=classes.ratios.copy())
        rounded.ratios[np.abs(rounded.ratios - 1) <= self._rounding] = 1
        rounded.ratios[np.abs(rounded.ratios + 1) <= self._rounding] = -1
        changes = [x.step[0].factor for x in self._prover.traced(ProportionProver(), rounded, t)]
        with np.errstate(all="ignore"):
            ratios = np.divide(changes, np.take(changes, classes.first))
        start, model = self._start, self._model
        is_zero = np.r_[start.Q[model.student_rows], start.scalars[model.own_scalars]] == 0
        fits = is_zero | np.isclose(ratios, classes.ratios, self._rounding, 0)
        fits &= np.isfinite(ratios) & (ratios != 0)
        return classes._replace(ratios=np.where(fits, ratios, rounded.ratios))

    def _proved(self, classes: Multiples, t: float | None) -> Multiples:
        """Split the classes until their updates are in their ratios, around `t` or always."""
        classes = classes._replace(ratios=classes.ratios / classes.ratios[classes.first])
        while True:
            names = ProportionProver()
            updates = zip(self._prover.traced(names, classes, t), classes.ratios, strict=True)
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
