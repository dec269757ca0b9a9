"""The stationary law of the rules' memories at fixed overlaps, and the test that they forget.

The law is sampled along one long ring of examples, which is the same at every state. The ring is
cut into chains that run side by side. Each chain starts again from where the one before it has
ended, until no start changes any more.
"""

from collections.abc import Iterator

import numpy as np

from ..._support.division import safe_divide
from ..._support.gaussian import cubature
from ...compiler import trace
from ...compiler.margins import MarginAnalysis
from ...dynamics.lesson import initial_memory
from ...dynamics.state import State
from ..budget import EndsEarly, NoTheory
from .fields import FieldMap
from .sequences import LessonInputs, SequenceLearner, SequenceSource

_CHAINS = 128
_SETTLED = 1e-7  # the relative change of the chains' starts at which they count as stationary
_FORGOTTEN = 1e-3  # the share that is left of the distance between two starts
_LONGEST_SHARE = 0.05  # of N, for the mean number of examples that a memory lasts
_MOST_STEPS = 2**14  # in which a memory must forget, however large N is
_LARGEST_MEMORY = 256  # numbers
_SLOW_VARIABLE = (
    "A variable that moves by about 1/N in each example has a theory as a slow variable of a Rule, "
    "with initial_state and state_change"
)


class MemoryLaw:
    """Samples the memories of all learners, with at least `count` examples on the ring.

    A memory is a column, in which the learners' memories follow one another.
    """

    def __init__(self, source: SequenceSource, count: int, seed: int) -> None:
        self._source, self._size = source, source.joint.model.size
        self._learners = [learner for learner in source.learners if learner.memory_size]
        for learner in self._learners:
            _refuse_unsuitable(learner)
        period, generator = source.period, np.random.default_rng([seed, 1])
        self.per_phase = each = cubature.sobol_size(count, period, source.width)
        # With no mirrored axes, the second half of each block repeats the first.
        points = cubature.sobol_blocks(period, 2 * each, source.width, slice(0), seed + 2**32)
        shuffled = np.stack([generator.permutation(block[:each]) for block in points], 1)
        self.ring = source.sequences(shuffled.reshape(_CHAINS, -1, source.width).T)

    def sample(
        self, t: float, state: State, field_map: FieldMap, tolerance: float = _SETTLED
    ) -> np.ndarray:
        """The memory before each example of the ring, in order: `[size, examples]`.

        It is stationary only if the memory forgets, which `length` tests.
        """
        fields, found = self._source.fields(field_map, self.ring), []
        for learner in self._learners:
            given = learner.inputs(t, state, fields, self.ring)
            after = self._settled(learner, given, tolerance).mT
            found.append(np.roll(after.reshape(len(after), -1), 1, 1))
        return np.concatenate(found)

    def _settled(
        self, learner: SequenceLearner, given: list[LessonInputs], tolerance: float
    ) -> np.ndarray:
        """The memory after each step of each chain, `[size, steps, chains]`."""
        weight = learner.lesson.sample.field.new_zeros(_CHAINS, len(learner.units), 1)
        starts = initial_memory(learner.lesson.rule, weight).flatten(1).T.cpu().numpy()
        # A memory that tends to 0 has no size of its own to be judged by.
        floor = 1e-20 * np.abs(starts).max(1)
        for _ in range(2 + 2 * min(self._size, _MOST_STEPS) // len(self.ring.occasions)):
            after = learner.run(given, starts)["next_memory"]
            before, starts = starts, np.roll(after[:, -1], 1, 1)
            changes, sizes = np.abs(starts - before).mean(1), np.abs(starts).mean(1)
            if not (changes > tolerance * sizes + floor).any():
                break
        return after

    def length(self, t: float, state: State, field_map: FieldMap) -> int:
        """After how many examples every memory has forgotten its start.

        Raises:
            EndsEarly: if one does not forget within far fewer than N examples.
        """
        fields = self._source.fields(field_map, self.ring)
        with np.errstate(all="ignore"):
            return max(
                self._length_of(learner, learner.inputs(t, state, fields, self.ring), t)
                for learner in self._learners
            )

    def _length_of(self, learner: SequenceLearner, given: list[LessonInputs], t: float) -> int:
        most, distances = _LONGEST_SHARE * self._size, []
        for part in self._distances(learner, given):
            distances.append(part)
            every = np.concatenate(distances, 1)
            left = safe_divide(every, every.max(1, keepdims=True)).max(0)
            if not left.sum() <= max(most, 1):
                break
            if left[-1] <= _FORGOTTEN:
                return len(left) - int((left[::-1] > _FORGOTTEN).argmax()) if left.any() else 1
            if len(left) > min(self._size, _MOST_STEPS):
                break
        within = f"far fewer than N = {self._size:,}"
        if len(left) > _MOST_STEPS:
            within = f"{_MOST_STEPS:,}"
        raise EndsEarly(
            f"{learner.lesson.name} is a StatefulRule whose state, near t = {t:.3g}, does not "
            f"forget its start within {within} examples. {_SLOW_VARIABLE}",
            t,
        )

    def _distances(
        self, learner: SequenceLearner, given: list[LessonInputs]
    ) -> Iterator[np.ndarray]:
        """The mean distances between chains with the same examples and different starts.

        Each item has some more steps, and a row for each number of the memory and kind of start.
        One kind is another chain's memory. The other is far from all of them, since a run may have
        reached such a memory at earlier overlaps.
        """
        own = np.roll(self._settled(learner, given, _FORGOTTEN)[:, -1], 1, 1)
        shifts = np.random.default_rng(0).standard_normal(own.shape)
        shifts *= 2 * (1 + np.abs(own).max(1, keepdims=True))
        is_whole = (own == own.round()).all(1, keepdims=True)  # as a count or an index is
        starts = [own, np.roll(own, 1, 1), own + np.where(is_whole, shifts.round(), shifts)]
        chains = [start[:, None] for start in starts]
        while True:
            first, *others = chains
            # Rounding is no distance, and neither is a start outside the rule's domain.
            gaps = (np.abs(np.array(others) - first) - 1e-12 * np.abs(first)).clip(0)
            gaps[1] = np.where(np.isfinite(others[1]), gaps[1], 0)
            yield np.concatenate(gaps.mean(-1))
            chains = [learner.run(given, np.roll(x[:, -1], 1, 1))["next_memory"] for x in chains]


def _refuse_unsuitable(learner: SequenceLearner) -> None:
    name = learner.lesson.name
    if learner.memory_size > _LARGEST_MEMORY:
        raise NoTheory(
            f"the state of the StatefulRule {name} has {learner.memory_size:,} numbers, and the "
            f"theory can follow {_LARGEST_MEMORY}"
        )
    for lesson in learner.runners:
        program = trace(lesson)
        # The chains run at one time, so a difference of two times would be 0 in them.
        if 1 in map(MarginAnalysis(program, ("t",)).piece_degree, program.frame.next_memory):
            raise NoTheory(
                f"the StatefulRule {name} keeps a multiple of s.t in its state, and the theory "
                "holds t fixed while that state settles; count examples in the state, and apply a "
                "schedule to f alone"
            )


def window_sums(values: np.ndarray, length: int) -> np.ndarray:
    """For each place on a ring, the sum of the `length` values before it."""
    sums = np.cumsum(values.take(np.arange(-length - 1, len(values) - 1), mode="wrap"))
    return sums[length:] - sums[:-length]
