"""The `Model`: the one definition of learning, which every engine and the theory apply.

The state has moving rows W, which are vectors of length N, a few scalars θ, and the rules' memory.
There are also fixed rows, of which each example shows a few. From the fields W x of an input x, the
model gives the update f, the shrinkage λ, the shares A, the scalars' change g and the next memory:

    W ← (1 − λ/N) W + A W + f xᵀ/N        θ ← θ + g/N

Unless a rule mixes its units, A is strictly lower triangular. The last rows may drift.
An engine does not know which rows are students, teachers or velocities, nor what θ means.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..models.inputs import InputModel
from . import layout
from .episodes import EpisodeStep
from .example import Example, Update
from .layout import SOURCES, TEACHER, OverlapRun, Part, Role, RowBlock, RowLayout, as_slice
from .learner import Learner, Noise, Turn
from .lesson import Lesson, Views, initial_memory
from .network import Network
from .row_update import RowUpdate, remainder
from .span import Span
from .task import Task


@dataclass(frozen=True, eq=False)
class Model:
    """Learners that see the same examples of one task. Calling it gives one example's update."""

    task: Task
    learners: tuple[Learner, ...]
    batch_size: int
    # A drifting teacher's weights are L E, with orthonormal moving rows E. This is L, or None.
    teacher_factor: Tensor | None
    voters: tuple[int, ...]  # the numbers of the learners that vote
    observables: Mapping[str, Callable[..., Tensor]]
    advice: tuple[str, ...] = ()  # warnings of likely slips, for the caller to give once
    errors: Mapping[str, Callable[..., Tensor]] = field(default_factory=dict)  # the user's

    @cached_property
    def row_places(self) -> dict[Part, range]:
        """Which moving rows each learner has in each role."""
        sizes = {TEACHER: 0 if self.teacher_factor is None else len(self.teacher_factor)}
        for index, learner in enumerate(self.learners):
            has = {
                Role.BATCH: self.batch_size > 1,
                Role.VELOCITY: learner.momentum > 0,
                Role.STUDENT: True,
                Role.AVERAGE: learner.averaging_rate is not None,
            }
            sizes |= {(role, index): learner.units * is_there for role, is_there in has.items()}
            sizes[Role.INPUT, index] = (learner.lesson.length or 1) - 1
        return layout.lay_out(sizes)

    @cached_property
    def scalar_places(self) -> dict[Part, range]:
        """Which entries of θ each learner has in each role."""
        sizes, in_batches = {}, self.batch_size > 1
        for index, learner in enumerate(self.learners):
            sizes[Role.READOUT, index] = learner.lesson.scalars
            sizes[Role.READOUT_SUM, index] = learner.lesson.scalars * in_batches
            sizes[Role.SHRINKAGE_SUM, index] = learner.units * in_batches
            sizes[Role.MIXING_SUM, index] = learner.units**2 * in_batches * learner.mixes
        return layout.lay_out(sizes)

    def rows_of(self, index: int, role: Role = Role.STUDENT) -> slice:
        return as_slice(self.row_places.get((role, index), range(0)))

    def scalars_of(self, index: int, role: Role = Role.READOUT) -> slice:
        return as_slice(self.scalar_places.get((role, index), range(0)))

    @property
    def networks(self) -> list[Network]:
        """Each student, then the teacher, then each watched teacher."""
        return [*(learner.student for learner in self.learners), *self.task.teachers]

    @property
    def has_head(self) -> bool:
        """Whether a student has a head of the user's own."""
        return any(learner.student.has_head for learner in self.learners)

    def readout_of(self, index: int) -> slice:
        """The readout's part of a learner's own scalars."""
        first = self.scalars_of(index).start
        return slice(first, first + self.learners[index].student.readout_size)

    def state_of(self, index: int) -> slice:
        """The slow variables' part of a learner's own scalars."""
        return slice(self.readout_of(index).stop, self.scalars_of(index).stop)

    @cached_property
    def readout_entries(self) -> np.ndarray:
        """The entries of θ that are readouts, for all learners in order."""
        return np.r_[tuple(map(self.readout_of, range(len(self.learners))))].astype(int)

    @cached_property
    def state_entries(self) -> np.ndarray:
        """The entries of θ that are slow variables, for all learners in order."""
        return np.r_[tuple(map(self.state_of, range(len(self.learners))))].astype(int)

    @cached_property
    def moving_scalars(self) -> np.ndarray:
        """Which entries of θ are trained readouts, or slow variables that may change."""
        moves = np.zeros(self.scalars, bool)
        for index, learner in enumerate(self.learners):
            moves[self.readout_of(index)] = learner.trains_readout
            moves[self.state_of(index)] = learner.moves_scalars
        return moves

    @cached_property
    def row_owners(self) -> np.ndarray:
        """Each row's learner. The rows of a drifting teacher have the number after the last."""
        return self._owners(self.row_places)

    @cached_property
    def scalar_owners(self) -> np.ndarray:
        return self._owners(self.scalar_places)

    def _owners(self, places: dict[Part, range]) -> np.ndarray:
        owners = [len(self.learners) if part == TEACHER else part[1] for part in places]
        return np.repeat(np.array(owners, int), [len(place) for place in places.values()])

    @cached_property
    def student_rows(self) -> slice:
        return layout.of_role(self.row_places, Role.STUDENT)

    @cached_property
    def teacher_rows(self) -> slice:
        """A drifting teacher's place among the moving rows."""
        return layout.of_role(self.row_places, Role.TEACHER)

    @cached_property
    def own_scalars(self) -> slice:
        """All learners' readouts and slow variables, which come before a batch's sums in θ."""
        return layout.of_role(self.scalar_places, Role.READOUT)

    @cached_property
    def row_layout(self) -> RowLayout:
        places, blocks, overlaps = self.row_places, [], []
        for (role, index), rows in places.items():
            own = {kind: at.start for (kind, i), at in places.items() if i == index}
            own.pop(Role.TEACHER, None)
            block = RowBlock(
                rows, tuple(own[kind] for kind in SOURCES.get(role, ()) if kind in own)
            )
            if role in (Role.VELOCITY, Role.STUDENT) and Role.INPUT in own:
                block = block._replace(dense_sources=(places[Role.INPUT, index],))
            if role is Role.STUDENT:
                learner = self.learners[index]
                block = block._replace(
                    dense_sources=block.dense_sources + (rows,) * learner.mixes,
                    shows_overlaps=learner.reads("Q_matrix"),
                    is_spherical=learner.student.spherical,
                )
                overlaps += self._overlaps(index)
            blocks.append(block)
        return RowLayout(tuple(blocks), tuple(overlaps), places.get(TEACHER, range(0)))

    def _overlaps(self, index: int) -> list[OverlapRun]:
        """The overlaps from which a learner's s.R is made.

        Unit i of a drifting teacher mixes the rows E up to i, so each diagonal of L needs a run.
        """
        rows = self.row_places[Role.STUDENT, index]
        if not self.learners[index].reads("R"):
            return []
        diagonals = range(1 if self.teacher_factor is None else len(rows))
        return [OverlapRun(rows[d], self.teacher_rows.start, len(rows) - d) for d in diagonals]

    @property
    def is_group(self) -> bool:
        """Whether there are several learners, or one that is its own tutor."""
        return len(self.learners) > 1 or self.learners[0].turns[0].tutor is not None

    @cached_property
    def depends_on(self) -> np.ndarray:
        """`[i, j]` is true if learner j is learner i, its tutor, its tutor's tutor, and so on."""
        reach = np.eye(len(self.learners), dtype=bool)
        for index, learner in enumerate(self.learners):
            reach[index, [x.tutor for x in learner.turns if x.tutor is not None]] = True
        return np.linalg.matrix_power(reach, len(reach))

    @cached_property
    def is_plain(self) -> bool:
        """Whether the model is no more than one lesson, whose update is that of all rows."""
        learner = self.learners[0]
        is_simple = not learner.mixes and learner.episodes is None
        return len(self.row_places) == 1 and is_simple and not self.is_group

    @cached_property
    def lessons(self) -> list[Lesson]:
        return [lesson for learner in self.learners for lesson in learner.lessons]

    @cached_property
    def noise(self) -> Noise:
        return Noise(self.learners)

    def label_noise_width(self, kind: str) -> int:
        """How many "normal" or "uniform" numbers the noise on a label takes."""
        return self.task.teacher.noise_width(kind)

    @property
    def names(self) -> list[str]:
        """The learners' names. There are none if the student was not given in a dict."""
        return [learner.name for learner in self.learners if learner.name is not None]

    @property
    def name(self) -> str:
        """The names of the rules, for messages."""
        return " with ".join(dict.fromkeys(lesson.name for lesson in self.lessons))

    @cached_property
    def size(self) -> int:
        """N."""
        return self.task.size

    @cached_property
    def device(self) -> torch.device:
        return self.task.device

    @property
    def inputs(self) -> InputModel:
        return self.task.inputs

    @cached_property
    def rows(self) -> int:
        """The number of moving rows."""
        return layout.count(self.row_places)

    @cached_property
    def scalars(self) -> int:
        """The length of θ."""
        return layout.count(self.scalar_places)

    @cached_property
    def fixed_rows(self) -> Tensor:
        """Float64 `[count, N]`: the task's teachers, unless they move."""
        return self.task.teacher_weights[len(self.row_layout.drifting) :]

    def true_weights(self, rows: Tensor) -> Tensor:
        """The true teacher's weights. If it drifts, they are made of the moving `rows`."""
        if self.teacher_factor is None:
            return self.task.teacher_weights[self.task.truth_rows]
        return self.teacher_factor @ rows[..., self.teacher_rows, :]

    @cached_property
    def span(self) -> Span:
        """The span of the fixed rows, as the inputs see them."""
        if self.teacher_factor is None:
            return self.task.span
        return Span(self.task.seen_rows[len(self.row_layout.drifting) :])

    @cached_property
    def span_size(self) -> int:
        """`span.size`, without the work of finding the span."""
        return min(self.fixed_rows.shape)

    @cached_property
    def views(self) -> Views:
        return Views.shown_in(self.task) if self.teacher_factor is None else Views(0, 1, 0, False)

    @cached_property
    def reads(self) -> frozenset[str]:
        """The signals that any rule reads, and "counts" if the example's number matters."""
        counts = self.batch_size > 1 or any(len(x.turns) > 1 for x in self.learners)
        return frozenset(["counts"] * counts).union(*(lesson.reads for lesson in self.lessons))

    @cached_property
    def trains_readout(self) -> bool:
        return any(learner.trains_readout for learner in self.learners)

    @cached_property
    def moves_scalars(self) -> bool:
        return any(learner.moves_scalars for learner in self.learners) or self.batch_size > 1

    @cached_property
    def shrinks(self) -> bool:
        has_followers = any(role not in (Role.STUDENT, Role.TEACHER) for role, _ in self.row_places)
        return has_followers or any(lesson.shrinks for lesson in self.lessons)

    @cached_property
    def changes_weights(self) -> bool:
        """Whether `Update.change` is the whole change of W, in place of f."""
        return any(lesson.changes_weights for lesson in self.lessons)

    @cached_property
    def memory_shape(self) -> tuple[int, ...] | None:
        """The shape of one replica's memory, if that is a single tensor."""
        shapes = [learner.memory_shape for learner in self.learners]
        if len(shapes) == 1 or not any(shapes):
            return shapes[0]
        return (sum(math.prod(shape) for shape in shapes if shape),)

    def split_memory(self, memory: Any) -> list[Any]:
        """Each learner's part of the memory, a tensor or an array with any leading axes."""
        if len(self.learners) == 1 or memory is None:
            return [memory] * len(self.learners)
        parts, first = [], 0
        for shape in (learner.memory_shape for learner in self.learners):
            stop = first + math.prod(shape or (0,))
            parts.append(shape and memory[..., first:stop].reshape(*memory.shape[:-1], *shape))
            first = stop
        return parts

    def join_memory(self, parts: list[Any]) -> Any:
        if len(parts) == 1 or self.memory_shape is None:
            return parts[0]
        return torch.cat([part.double().flatten(1) for part in parts if part is not None], 1)

    def initial_memory(self, index: int, rows: Tensor) -> Any:
        """One learner's first memory. `rows` has all moving rows, `[replicas, rows, N]`."""
        learner = self.learners[index]
        if learner.episodes is not None:
            return rows.new_zeros(len(rows), learner.episodes.memory_size, dtype=torch.float64)
        return initial_memory(learner.lesson.rule, rows[:, self.rows_of(index)])

    @property
    def why_needs_inputs(self) -> str | None:
        """Why the model must run in Python on real weights and inputs, or None if fields do."""
        return next(
            (lesson.why_needs_inputs for lesson in self.lessons if lesson.why_needs_inputs), None
        )

    @property
    def why_no_theory(self) -> str | None:
        if self.inputs.spectrum is not None and self.task.drift:
            return "it does not follow a teacher that drifts under a covariance"
        reasons = (lesson.why_no_theory for lesson in self.lessons)
        return next(filter(None, reasons), self.task.why_no_theory)

    def read_inputs(self, x: Tensor, seed: int) -> dict[str, Tensor]:
        """The parts of an `Example` that users' modules make of the inputs `x`, `[batch, N]`."""
        if self.task.custom_teacher is None:
            return {}
        parts = {"label": self.task.custom_labels(x, seed)}
        if "teacher_field" in self.reads:
            parts["fixed_field"] = self.task.custom_fields(x, seed)
        return parts

    def __call__(self, example: Example, memory: Any = None) -> Update:
        """The update of all rows. `example` has one batch axis, and every row's field and Q."""
        if self.is_plain:
            return self.lessons[0](example, memory)
        answers = [
            self._answer(index, example, own) for index, own in enumerate(self.split_memory(memory))
        ]
        return RowUpdate(self, example, *zip(*answers, strict=True)).update()

    def _answer(
        self, index: int, example: Example, memory: Any
    ) -> tuple[Update, EpisodeStep | None]:
        """The learner's own update, from the tutor whose turn it is."""
        learner, answer = self.learners[index], None
        for lesson in learner.lessons:
            shown, is_due = self._shown_to(index, lesson, example)
            if learner.episodes is not None:  # then it has one lesson
                return learner.episodes(shown, memory)
            new = lesson(shown, memory)
            pairs = zip(new, answer or new, strict=True)
            answer = Update(*(_where(is_due, *pair) for pair in pairs))
        assert answer is not None
        return answer, None

    def _shown_to(self, index: int, lesson: Lesson, example: Example) -> tuple[Example, Any]:
        """The example as one of a learner's lessons sees it, and whether that lesson is due."""
        turns = self.learners[index].turns
        if len(turns) == 1:
            return self._example_for(index, turns[0], example), None
        assert example.counts is not None
        due, is_any_due = remainder(example.counts[:, :1], len(turns)), None
        shown: dict[str, Any] = {}
        for place, turn in enumerate(turns):
            if turn.lesson is lesson:
                is_due, own = due == place, vars(self._example_for(index, turn, example))
                shown = {k: _where(is_due, v, (shown or own)[k]) for k, v in own.items()}
                is_any_due = is_due if is_any_due is None else is_any_due | is_due
        return Example(**shown), is_any_due

    def _example_for(self, index: int, turn: Turn, example: Example) -> Example:
        rows, tutor = self.rows_of(index), turn.tutor
        parts: dict[str, Any] = self.noise.for_turn(index, turn, example)
        if tutor is not None:
            parts |= {"fixed_field": example.field[:, self.rows_of(tutor)], "label": None}
            if turn.lesson.sample.fixed_scalars is not None:
                parts["fixed_scalars"] = example.scalars[:, self.readout_of(tutor)]
        elif self.teacher_factor is not None:
            parts["fixed_field"] = example.field[:, self.teacher_rows] @ self.teacher_factor.T
        return replace(
            example,
            field=example.field[:, rows],
            scalars=example.scalars[:, self.scalars_of(index)],
            Q=None if example.Q is None else example.Q[:, rows],
            R=self._overlap_with_truth(index, example) if "R" in turn.lesson.reads else None,
            Q_matrix=self._overlaps_of_units(index, example),
            weight=None if example.weight is None else example.weight[:, rows],
            **parts,
        )

    def _overlaps_of_units(self, index: int, example: Example) -> Tensor | None:
        sizes = [x.units**2 * x.reads("Q_matrix") for x in self.learners[: index + 1]]
        if example.Q_matrix is None or not sizes[-1]:
            return None
        return example.Q_matrix[:, sum(sizes[:-1]) : sum(sizes)]

    def _overlap_with_truth(self, index: int, example: Example) -> Tensor:
        assert example.R is not None
        first = sum(run.length for other in range(index) for run in self._overlaps(other))
        terms = []
        for diagonal, run in enumerate(self._overlaps(index)):
            term, first = example.R[:, first : first + run.length], first + run.length
            if self.teacher_factor is not None:
                term = term * self.teacher_factor.diagonal(-diagonal)
            terms.append(torch.cat([term.new_zeros(len(term), diagonal), term], 1))
        return sum(terms[1:], terms[0])

    # What the compiler traces.

    @property
    def recording(self) -> Any:
        """A key that is equal for two models with the same program."""
        return self.lessons[0].recording if self.is_plain else self

    @cached_property
    def sample(self) -> Example:
        """Made-up examples for the compiler to trace, in a batch whose length no other axis has."""
        if self.is_plain:
            return self.lessons[0].sample
        widths = {
            "field": self.rows,
            "fixed_field": self.task.teacher.units if self.teacher_factor is None else 0,
            "scalars": self.scalars,
            "R": sum(run.length for run in self.row_layout.overlaps),
            "normals": self.noise.normals,
        }
        # One of the batch sizes that the rules have been checked with.
        batch = max(len(lesson.sample.field) for lesson in self.lessons)
        like: dict[str, Any] = {"dtype": torch.float64, "device": "cpu"}
        like["generator"] = torch.Generator().manual_seed(0)
        parts = {name: torch.randn(batch, width, **like) for name, width in widths.items()}
        parts["R"] *= 0.1
        if (labels := self.inputs.labels) is not None:  # a loss may refuse other numbers
            parts["fixed_field"] = labels[torch.arange(batch) % len(labels)].double()
        parts["t"] = torch.exp(8 * torch.rand(batch, 1, **like) - 3)
        parts["Q"] = 0.5 + torch.rand(batch, self.rows, **like)
        parts["uniforms"] = torch.rand(batch, self.noise.uniforms, **like)
        numbers = torch.arange(batch, device="cpu").double() + max(0, self.batch_size - 3)
        parts["counts"] = torch.stack([numbers + 1, numbers], 1)
        overlaps = sum(x.units**2 * x.reads("Q_matrix") for x in self.learners)
        parts["Q_matrix"] = 0.5 + torch.rand(batch, overlaps, **like)
        return Example(**{name: part.to(self.device) for name, part in parts.items()})

    @cached_property
    def sample_memory(self) -> Any:
        if self.is_plain or self.memory_shape is None:
            return self.lessons[0].sample_memory
        batch, parts = len(self.sample.field), []
        for learner in self.learners:
            own = learner.lesson.sample_memory
            if learner.episodes is not None:
                own = learner.episodes.sample_memory()
            parts.append(own if own is None else torch.cat([own] * batch)[:batch])
        return self.join_memory(parts)

    @cached_property
    def sample_update(self) -> Update:
        if self.is_plain:
            return self.lessons[0].sample_update
        return self(self.sample, self.sample_memory)


def _where(condition: Any, yes: Any, no: Any) -> Any:
    if yes is no or not isinstance(yes, Tensor):
        return yes
    return torch.where(condition.reshape(-1, *[1] * max(1, yes.ndim - 1)), yes, no)
