"""Finds sequences that matter to the averages of a sequential rule, but that its points miss.

There are two searches. The walkers of `unseen.py` find narrow windows. The other finds *streaks*:
many ordinary examples that rarely come together, as in a long episode without a mistake.

The *sizes* of an answer are what it adds to ⟨f²⟩, to ⟨λ⟩, ⟨g⟩ and ⟨A⟩, and to each number of the
memory. An answer is unseen if one of its sizes is far larger than any at the points.
"""

import math

import numpy as np

from ..._support.division import safe_divide
from ...dynamics.state import State, squares
from .probe import RANDOM, RuleProbe
from .runner import Parts
from .sequences import EpisodeCloud, SequenceLearner, SequenceProbe, SequenceSource
from .unseen import LEAST_POINTS, UNSEEN, moves

_SUMMED = ("shrinkage", "scalar_change", "shares")
_PAIRS, _WALKERS = 16, 8  # pairs of memories or views, and the usual walkers for each
_MOST_MARGINS = 1000  # that the walkers of one pair follow in all
_PARTICLES = 256
_REMEMBERED_STREAK = 64  # examples
_NO_SHARE = 1e-5
_TOLERATED_MISS = 0.2  # of a known ⟨f²⟩, since only correlations are taken from the points


class RareSearch:
    """Searches at one state, at which the points have given these `answers` from this `memory`."""

    def __init__(
        self,
        source: SequenceSource,
        t: float,
        state: State,
        answers: list[Parts],
        memory: np.ndarray,
        duration: float,
    ) -> None:
        self._source, self._t, self._state, self._memory = source, t, state, memory
        self._steps, self._count = answers[0]["change"].shape[1:]
        self._field_map, self._generator = source.field_map(state), np.random.default_rng(0)
        # Below this ⟨f²⟩, nothing moves a unit noticeably in all of the time.
        gaps = np.sqrt(source.joint.students(state).Q)
        for probe in source.joint.probes:
            facing, units = probe.facing(state), source.joint.units_of(probe.index)
            gaps[units] = np.minimum(gaps[units], probe.distance.of_rows(facing))
        self._negligible = 1e-6 * gaps**2 / duration
        self._learners = [
            _LearnerSizes(x, answers[x.index], self._negligible[x.units].sum(), duration)
            for x in source.learners
            if x.lesson.is_sequential
        ]

    def unseen_share(self) -> float:
        """The largest share of a mean size that is unseen, or rests on too few points."""
        chances = self._source.view_chances
        if chances[chances > 0].min() * self._count / self._source.period < LEAST_POINTS / 4:
            return 1.0
        shares = []
        with np.errstate(all="ignore"):
            for sizes, streaks in zip(self._learners, self._in_streaks(), strict=True):
                windows = [self._in_windows(sizes, probe) for probe in sizes.learner.probes]
                unseen = np.max([streaks, *windows], 0)
                shares.append(safe_divide(unseen + sizes.unsure, unseen + sizes.scale))
        return float(np.nan_to_num(np.concatenate(shares), nan=1).max())

    def missed_share(self, sampled: np.ndarray, known: np.ndarray) -> float:
        """The largest share of another rule's `known` ⟨f²⟩ that the points get wrong, if large."""
        missed = safe_divide(np.abs(sampled - known), known + self._negligible)[known > 0]
        return float(missed[missed > _TOLERATED_MISS].max(initial=0))

    def _in_windows(self, sizes: "_LearnerSizes", probe: RuleProbe) -> np.ndarray:
        """The mean unseen sizes in narrow windows of one call of the rule."""
        assert isinstance(probe, SequenceProbe)
        unseen, learner = np.zeros_like(sizes.scale), sizes.learner
        if (analysis := probe.analysis(RANDOM)) is None or analysis.degree < math.inf:
            return unseen  # a polynomial has no windows
        pairs = self._generator.integers(self._count, size=(_PAIRS, 2))
        probe.memory_pairs = self._source.split(self._memory)[probe.index].T[pairs]
        own, runner = probe.facing(self._state), learner.runners[probe.lesson]
        # A rule that compares all examples of a long episode has many margins for each to cross.
        each = min(max(probe.width, _WALKERS), 1 + _MOST_MARGINS // (1 + len(analysis.margins)))
        for move in moves(EpisodeCloud(probe), [(self._t, own)] * _PAIRS, each):
            parts = {name: part.T[:, None] for name, part in move.points.items()}
            memory = parts.pop("memory", np.empty((0, 1, len(move.weights))))[:, 0]
            found = sizes.unseen(runner(runner.inputs(parts), memory), learner.length)
            unseen = np.maximum(unseen, (found * move.weights).mean(1))
        return unseen

    def _in_streaks(self) -> list[np.ndarray]:
        """Each learner's mean unseen sizes in streaks.

        Sequences that repeat one or two examples show whether there is an unseen answer. In those
        that have one, the examples are replaced by new ones, one at a time. The shares that keep an
        unseen answer multiply to its chance, and the others are replaced by copies of those.
        """
        source, generator, steps = self._source, self._generator, self._steps
        steps *= math.ceil(_REMEMBERED_STREAK / steps) if len(self._memory) else 1
        repeated = generator.standard_normal((2, source.width, 1, _PARTICLES))
        # A quarter alternates, a quarter mixes at random, and the rest repeat the first example.
        is_second = np.zeros((steps, _PARTICLES), bool)
        is_second[::2, ::4] = True
        is_second[:, 1::4] = generator.random((steps, _PARTICLES // 4)) < 0.5
        seeds, found = np.where(is_second, repeated[1], repeated[0]), []
        for sizes in self._learners:
            normals, chance, unseen = seeds, 1.0, self._unseen_in(sizes, seeds)
            for step in reversed(range(steps)):
                kept = np.flatnonzero(unseen.any(0))
                if not (chance * unseen.max(1) > _NO_SHARE * sizes.scale).any():
                    unseen = 0 * unseen
                    break
                chance *= len(kept) / _PARTICLES if normals is not seeds else 1
                normals = normals[..., np.resize(kept, _PARTICLES)]
                normals[:, step] = generator.standard_normal((source.width, _PARTICLES))
                unseen = self._unseen_in(sizes, normals)
            found.append(chance * unseen.mean(1))
        return found

    def _unseen_in(self, sizes: "_LearnerSizes", normals: np.ndarray) -> np.ndarray:
        """The unseen sizes at the end of each of these sequences."""
        source, learner = self._source, sizes.learner
        sequences = source.sequences(normals)
        fields = source.fields(self._field_map, sequences)
        memory = source.split(self._memory)[learner.index][:, :_PARTICLES]
        answers = learner.run(learner.inputs(self._t, self._state, fields, sequences), memory)
        share = len(sequences.occasions) // self._steps
        last = {name: x[:, -(x.shape[1] // share) :] for name, x in answers.items()}
        return sizes.unseen(last, self._steps)


class _LearnerSizes:
    """The sizes of one learner's answers at the points.

    Attributes:
        scale: the mean of each kind of size, plus a size too small to matter.
        unsure: that mean where too few points carry it, and otherwise 0.
    """

    def __init__(
        self, learner: SequenceLearner, answers: Parts, negligible: float, duration: float
    ) -> None:
        self.learner = learner
        self._usual_memory = np.median(answers["next_memory"][:, -1], 1, keepdims=True)
        sizes = self._sizes(answers, answers["change"].shape[1])
        largest, mean = sizes.max(1), sizes.mean(1)
        of_memory = 1e-6 * np.abs(self._usual_memory[:, 0])
        floor = np.r_[negligible, [1e-6 / duration] * len(_SUMMED), of_memory]
        carriers = safe_divide(sizes, largest[:, None])
        too_few = carriers.sum(1) ** 2 < LEAST_POINTS * squares(carriers)
        self.scale, self.unsure = mean + floor, np.where(too_few, mean, 0)
        self._bounds = largest * np.r_[UNSEEN**2, [UNSEEN] * (len(largest) - 1)]

    def _sizes(self, answers: Parts, examples: int) -> np.ndarray:
        """`[kinds, sequences]`, for answers to this many examples."""
        sums = [np.square(answers["change"]), *(np.abs(answers[name]) for name in _SUMMED)]
        memory = np.abs(answers["next_memory"][:, -1] - self._usual_memory)
        return np.vstack([*(part.sum((0, 1)) / examples for part in sums), memory])

    def unseen(self, answers: Parts, examples: int) -> np.ndarray:
        """The sizes of these answers where they are unseen, and otherwise 0."""
        sizes = self._sizes(answers, examples)
        return np.where(sizes > self._bounds[:, None], sizes, 0)
