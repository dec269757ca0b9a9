"""The averages of a model with memories or episodes, over Sobol points.

Each point is a sequence of examples that holds whole episodes of every learner. Its memories start
from their stationary law. All learners answer the same sequences, which gives ⟨f fᵀ⟩ between them.
"""

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from ..._support.division import safe_divide
from ..._support.gaussian import cubature
from ...dynamics.lesson import Views
from ...dynamics.model import Model
from ...dynamics.state import State
from ..budget import NoTheory
from .base import Moments, Visits
from .clouds import roughness_on_points
from .fields import FieldMap
from .memories import MemoryLaw, window_sums
from .rare import RareSearch
from .runner import Parts
from .sequences import Sequences, SequenceSource, mapped

_LONGEST_SEQUENCE, _TOGETHER = 128, 4  # examples
_NUMBERS_AT_ONCE = 2**17  # more would leave the cache
_ROUNDING_OF_CHAINS = 1e-13
_POINTS_FOR_MEANS = 2**15
_TESTS_OF_LENGTH = 32


def sequence_length(model: Model) -> int:
    """The fewest examples that make whole episodes for every learner."""
    return math.lcm(*(learner.lesson.length or 1 for learner in model.learners))


def sequence_width(source: SequenceSource) -> int:
    """How many numbers make one sequence."""
    memory = sum(learner.memory_size for learner in source.learners)
    return sequence_length(source.joint.model) * source.width + memory


def why_misaligned(model: Model, example: int, memory: Any) -> str | None:
    """Why the episodes of a fit meet other members or tutors than they do from example 0 on.

    The fit begins at the `example` with this number, with this `memory` of its replicas.
    """
    views, turns = Views.shown_in(model.task), (len(x.turns) for x in model.learners)
    cycles = [(math.lcm(1 if views.is_random else views.count, *turns), 0)]
    for learner, own in zip(model.learners, model.split_memory(memory), strict=True):
        if length := learner.lesson.length:
            first = example - (0 if own is None else int(own[0, 0]))
            if any((first - other) % math.gcd(length, period) for period, other in cycles):
                return (
                    f"an episode of {learner.lesson.name} begins at example {first:,}, and is out "
                    "of step with the teachers' turns or with another learner's episodes; let "
                    f"earlier fits end at a multiple of {length} examples"
                )
            cycles.append((length, first))
    return None


class _Centre(NamedTuple):
    """What averages that are taken near one state keep of that state."""

    picks: np.ndarray  # the place on the ring from which each sequence has its memory
    field_map: FieldMap | None = None  # if a rule jumps: then the fields stay, and weights change
    memory_length: int = 0
    answers: Sequence[Parts] = ()  # if they are the same at all states nearby


class SequenceAverages:
    """The moments of the sequential learners, on at least `count` sequences."""

    def __init__(self, source: SequenceSource, count: int, seed: int) -> None:
        self._source, self._joint, self._model = source, source.joint, source.joint.model
        self._length = length = sequence_length(self._model)
        if length > _LONGEST_SEQUENCE:
            raise NoTheory(
                f"the learners' episodes end together only after {length:,} examples, and it can "
                f"average over {_LONGEST_SEQUENCE}"
            )
        has_memory = any(learner.memory_size for learner in source.learners)
        self._law = MemoryLaw(source, count // 2, seed) if has_memory else None
        self._centre: _Centre | None = None

        # Episodes begin at multiples of their length, and so at these phases only.
        phases = np.arange(0, source.period, math.gcd(length, source.period))
        width, shown = has_memory + length * source.width, self._joint.views.shape[1]
        size = cubature.sobol_size(count, len(phases), width)
        # Mirrored in z, ⟨f z⟩ vanishes with the distance from the teacher, as it must.
        mirrored = slice(*(has_memory + length * x for x in (shown, self._joint.fields)))
        # The signs of many Sobol axes are linearly dependent, so that a streak may never occur. So
        # each few examples are shuffled against the others.
        axes = np.arange(has_memory, width).reshape(source.width, length)
        apart = [axes[:, k : k + _TOGETHER].ravel() for k in range(_TOGETHER, length, _TOGETHER)]
        points = cubature.sobol_blocks(len(phases), size, width, mirrored, seed, apart)
        self._phases = phases.repeat(size)
        normals = points[..., has_memory:].reshape(-1, source.width, length).transpose(1, 2, 0)
        self._sequences = source.sequences(normals, self._phases)
        # The first axis chooses a memory by its rank. A point and its mirror image get the same.
        ranks = points[:, : size // 2, 0].argsort().argsort()
        self._quantiles = (np.tile(ranks, 2).ravel() + 0.5) / (size // 2)

    def completed(self, t: float, state: State, others: Moments) -> Moments:
        """The model's moments, given those of the `others`, whose rules are not sequential."""
        model, field_map = self._model, self._source.field_map(state)
        drift, response, products, g, mixing = self._sampled(t, state, field_map)
        g[: others.scalar_drift.size] += others.scalar_drift
        mixing += 0 if others.mixing is None else others.mixing

        owners = model.row_owners[model.student_rows]
        is_sequential = np.array([x.lesson.is_sequential for x in model.learners])[owners]
        chosen, all_responses = is_sequential[:, None], others.response.copy()
        all_responses[:, model.student_rows] += np.where(chosen, response, 0)
        # The others' own ⟨f fᵀ⟩ is known better, so the points give only their correlations.
        scales = np.sqrt(safe_divide(others.noise.diagonal().clip(0), products.diagonal()))
        scales[is_sequential] = 1
        is_known = (owners == owners[:, None]) & ~chosen
        return others._replace(
            drift=np.where(chosen, drift, others.drift),
            response=all_responses,
            noise=np.where(is_known, others.noise, products * np.outer(scales, scales)),
            scalar_drift=g,
            mixing=mixing if mixing.any() else None,
        )

    def _sampled(self, t: float, state: State, field_map: FieldMap) -> list[np.ndarray]:
        """The parts of the `Moments` that the points give, with a `response` to the units only."""
        if (centre := self._centre) is not None and centre.field_map is not None:
            return self._means(field_map, *self._reweighted(t, state, centre, field_map))
        memory, count = self._memories(t, state, field_map)[0], len(self._phases)
        # Rows whose length is a power of 2 would compete for the same places in the cache.
        size, each = _NUMBERS_AT_ONCE // sequence_width(self._source) // 256 * 256 + 264, []
        for first in range(0, count, size):
            some = Sequences(*(part[..., first : first + size] for part in self._sequences))
            own = memory[:, first : first + size]
            answers = self._source.answers(t, state, field_map, some, own)
            each.append(self._means(field_map, answers, some, own.shape[1] / count))
        return [np.sum(parts, 0) for parts in zip(*each, strict=True)]

    def _means(
        self,
        field_map: FieldMap,
        answers: Sequence[Parts],
        sequences: Sequences,
        weights: np.ndarray | float,
    ) -> list[np.ndarray]:
        """The weighted means per example: those of f, and the sequential learners' g and mixing."""
        model, count = self._model, self._joint.units
        g, mixing = np.zeros(model.own_scalars.stop), np.zeros((count, count))
        for learner, own in zip(self._source.learners, answers, strict=True):
            if not learner.lesson.is_sequential:
                continue
            units = learner.units
            shares, shrinkage, change = (
                (own[name] * weights).sum((1, 2)) / sequences.occasions.size
                for name in ("shares", "shrinkage", "scalar_change")
            )
            if len(shares):
                mixing[np.ix_(units, units)] = shares.reshape(len(units), -1)
            if len(shrinkage):
                mixing[units, units] -= shrinkage
            if len(change):
                g[model.scalars_of(learner.index)] = change
        return [*self._source.moments_of_f(field_map, answers, sequences, weights), g, mixing]

    def _reweighted(
        self, t: float, state: State, centre: _Centre, field_map: FieldMap
    ) -> tuple[list[Parts], Sequences, np.ndarray]:
        """The answers at the centre's fields, the sequences that have those now, and weights."""
        assert centre.field_map is not None
        if not (answers := list(centre.answers)):
            memory = self._memories(t, state, centre.field_map)[0]
            answers = self._source.answers(t, state, centre.field_map, self._sequences, memory)
        sequences, logs = self._at_same_fields(centre.field_map, field_map, self._sequences)
        logs = logs.sum(0)
        if self._law is not None:
            on_ring = self._at_same_fields(centre.field_map, field_map, self._law.ring)[1].T.ravel()
            logs += window_sums(on_ring, centre.memory_length)[centre.picks]
        weights = np.exp(logs)
        return answers, sequences, weights / weights.mean()

    def _memories(
        self, t: float, state: State, field_map: FieldMap
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each sequence's first memory, `[size, sequences]`, and its place on the ring."""
        if self._law is None:
            return np.empty((0, len(self._phases))), self._phases
        if self._centre is not None:
            sample = self._law.sample(t, state, field_map, _ROUNDING_OF_CHAINS)
            return sample[:, self._centre.picks], self._centre.picks
        sample, period = self._law.sample(t, state, field_map), self._source.period
        places = (self._quantiles * self._law.per_phase).astype(int)
        # In sorted order the memory is one more Sobol variable. With several numbers, a change of
        # that order would make the averages jump.
        if len(sample) == 1:
            self._source.budget.spend(3 * sample.size)
            places = sample.reshape(-1, period).T.argsort()[self._phases, places]
        picks = places * period + self._phases
        return sample[:, picks], picks

    def _at_same_fields(
        self, here: FieldMap, there: FieldMap, sequences: Sequences
    ) -> tuple[Sequences, np.ndarray]:
        """`FieldMap.at_same_fields` for sequences, with the logarithm of each example's factor."""
        stretch, shift, volumes = here.stretch_to(there)
        self._source.budget.spend(sequences.axes.size)
        moves = mapped(sequences, stretch, shift)
        logs = np.log(volumes)[sequences.occasions] - (moves * (sequences.axes + moves / 2)).sum(0)
        return sequences._replace(axes=sequences.axes + moves), logs

    def near(self, t: float, state: State) -> tuple[Self, float]:
        """Averages that can be differenced around this state, and their relative roughness."""
        probes, here, other = self._joint.probes, self._source.field_map(state), copy.copy(self)
        memory, picks = self._memories(t, state, here)
        other._centre = _Centre(picks)
        if not all(probe.is_smooth for probe in probes):
            here.refuse_dependent_fields()
            answers: Sequence[Parts] = ()
            if not any(probe.changing or probe.read_state for probe in probes):
                answers = self._source.answers(t, state, here, self._sequences, memory)
            length = 0 if self._law is None else self._law.length(t, state, here)
            other._centre = _Centre(picks, here, length, answers)
        return other, max(roughness_on_points(probes), 10 * _ROUNDING_OF_CHAINS)

    def unseen(self, visits: Visits, duration: float, known: list[np.ndarray]) -> np.ndarray:
        """The share of each visit's averages that comes from sequences too rare for the points.

        `known` has each visit's ⟨f²⟩ of the units whose rules are not sequential. This also refuses
        a memory that is too long.
        """
        shares = []
        for (t, state), powers in zip(visits, known, strict=True):
            field_map = self._source.field_map(state)
            if self._law is not None:
                self._law.length(t, state, field_map)
            memory = self._memories(t, state, field_map)[0]
            answers = self._source.answers(t, state, field_map, self._sequences, memory)
            search = RareSearch(self._source, t, state, answers, memory, duration)
            sampled = self._source.moments_of_f(field_map, answers, self._sequences)[2].diagonal()
            shares.append(max(search.unseen_share(), search.missed_share(sampled, powers)))
        return np.array(shares)

    def mean_memories(self, times: np.ndarray, states: State) -> np.ndarray | None:
        """The means of the stationary law at the states `[t, ...]`, as the model's memory.

        They are NaN where a state is not finite, and None if no rule has a memory. This also
        refuses a memory that is too long.
        """
        if self._law is None:
            return None
        source, model = self._source, self._model
        law = MemoryLaw(source, _POINTS_FOR_MEANS * source.period**0.5, 0)
        means = np.full((sum(x.memory_size for x in source.learners), len(times)), np.nan)
        finite = np.flatnonzero(np.isfinite(states.Q).all(1))
        tested = {*finite[:: 1 + len(finite) // _TESTS_OF_LENGTH], *finite[-1:]}
        for at in finite:
            field_map = source.field_map(states[at])
            if at in tested:
                law.length(times[at], states[at], field_map)
            means[:, at] = law.sample(times[at], states[at], field_map).mean(1)
        parts = [
            own.T if len(own) else np.zeros((len(times), math.prod(x.memory_shape or [0])))
            for x, own in zip(model.learners, source.split(means), strict=True)
        ]
        return np.hstack(parts).reshape(len(times), *model.memory_shape or ())
