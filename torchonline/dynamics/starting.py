"""Where each row and scalar of a model comes from when a fit begins."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

import torch
from torch import Tensor

from . import layout
from .description import starting_scalars
from .layout import TEACHER, Part, Role
from .learner import Learner
from .model import Model
from .span import factorised

_OF_A_RULE = (Role.INPUT, Role.VELOCITY, Role.AVERAGE)  # rows that last as long as their rule


@dataclass(frozen=True, eq=False)
class Carry:
    """What passes from one fit to the next. All that the replicas do not keep starts anew.

    `build_model` needs to know what is kept. `into` then maps the old state to the new model's.
    `Carry()` keeps nothing, as in a first fit.
    """

    earlier: Model | None = None  # its checks and traces are reused for rules that have not changed
    t: float = 0.0
    example: int = 0  # the number of the next example

    keeps_students: bool = False  # then the modules are no initial condition, and may hold NaN
    keeps_readouts: bool = False
    keeps_teacher: bool = False  # each replica goes on with its own drifted teacher
    readouts_differ: bool = False  # between the replicas

    # The values of what starts anew, for all learners in order. They are None for what is kept.
    weight: Tensor | None = None
    readouts: Tensor | None = None
    teacher: Tensor | None = None  # also None if it does not drift

    # New row i is row `sources[i]` of the old rows followed by the rows `added`, which are a zero
    # row and any new teacher's. The old scalars are followed by a zero, any new readouts, and
    # the rules' slow variables at their start.
    sources: list[int] = field(default_factory=list)
    added: Tensor = field(default_factory=lambda: torch.empty(0, 0))
    initial_states: Tensor = field(default_factory=lambda: torch.empty(0))
    scalar_sources: list[int] = field(default_factory=list)

    def into(self, model: Model) -> "Carry":
        """Map the old state to `model`. Readouts and a teacher that are not given are its own.

        Unless the students are kept, the old state is just their weights. A velocity, an average,
        slow variables and an unfinished episode last as long as their rule. A batch goes on.
        """
        before = self.earlier if self.keeps_students else None
        readouts, teacher = self.readouts, self.teacher
        if readouts is None and not self.keeps_readouts:
            readouts = starting_readouts(model)
        if teacher is None and not self.keeps_teacher:
            teacher = starting_teacher(model)
        students = {(Role.STUDENT, index): x.units for index, x in enumerate(model.learners)}
        rows = layout.lay_out(students) if before is None else before.row_places
        scalars = {} if before is None else before.scalar_places
        zero_row, zero, kept = layout.count(rows), layout.count(scalars), self.kept_rules(model)
        dropped = {role for role, _ in scalars.keys() - model.scalar_places.keys()}
        if Role.MIXING_SUM in dropped and round(self.t * model.size) % model.batch_size:
            raise ValueError(
                "The last fit ended inside a batch, whose mixing a rule without one cannot apply. "
                "Fit to the end of that batch first, and change the rule there."
            )

        def row_sources(part: Part, place: range) -> Iterable[int]:
            role, learner = part
            if part == TEACHER and teacher is not None:
                return range(zero_row + 1, zero_row + 1 + len(place))
            if part in rows and (role not in _OF_A_RULE or learner in kept):
                return rows[part]
            return rows[Role.STUDENT, learner] if role is Role.AVERAGE else [zero_row] * len(place)

        given = [x.student.readout_size * (readouts is not None) for x in model.learners]
        states = [learner.lesson.initial_state for learner in model.learners]
        firsts = list(accumulate([*given, *map(len, states)], initial=zero + 1))

        def scalar_sources(part: Part, place: range) -> Collection[int]:
            role, index = part
            size, old = model.learners[index].student.readout_size, scalars.get(part, range(0))
            if role in (Role.SHRINKAGE_SUM, Role.MIXING_SUM):
                return old or [zero] * len(place)
            readout: Sequence[int] = old[:size] or [zero] * size
            slow = len(place) - size
            state: Sequence[int] = (
                old[len(old) - slow :] if index in kept and old else [zero] * slow
            )
            if role is Role.READOUT and readouts is not None:
                readout = range(*firsts[index : index + 2])
            if role is Role.READOUT and index not in kept:
                state = range(*firsts[len(given) + index :][:2])
            return [*readout, *state]

        zeros = model.task.teacher_weights.new_zeros(1, model.size)
        return replace(
            self,
            earlier=before,
            readouts=readouts,
            teacher=teacher,
            sources=[i for pair in model.row_places.items() for i in row_sources(*pair)],
            added=zeros if teacher is None else torch.cat([zeros, factorised(teacher)[1]]),
            initial_states=torch.cat(states),
            scalar_sources=[i for x in model.scalar_places.items() for i in scalar_sources(*x)],
        )

    def kept_rules(self, model: Model) -> list[int]:
        """The learners that keep their rule's state, because the rule is the same object."""
        before = self.earlier.learners if self.earlier and self.keeps_students else ()
        return [
            index
            for index, (new, old) in enumerate(zip(model.learners, before, strict=False))
            if new.rule is old.rule and _sizes(new) == _sizes(old)
        ]

    def kept_memories(self, model: Model) -> list[int]:
        """The `kept_rules` that keep their memory too.

        An episode's labels are computed from its fields when it ends. So an unfinished one is
        dropped if that computation or the tutors have changed, as with another teacher's readout.
        """
        before = self.earlier.learners if self.earlier else ()
        return [
            index
            for index in self.kept_rules(model)
            if model.learners[index].episodes is None
            or _reads_episodes_alike(model.learners[index], before[index])
        ]

    def scalars(self, old: Tensor) -> Tensor:
        """The new model's scalars, from the `old` ones. Both are `[replicas or 1, count]`."""
        parts = [old, old.new_zeros(len(old), 1)]
        if self.readouts is not None:
            parts.append(self.readouts.to(old).expand(len(old), -1))
        parts.append(self.initial_states.to(old).expand(len(old), -1))
        return torch.cat(parts, 1)[:, self.scalar_sources]

    def exponents(self, old: Tensor) -> Tensor:
        """The new rows' exponents, `[replicas, rows]`. An added row has the exponent 0."""
        return torch.nn.functional.pad(old, (0, len(self.added)))[:, self.sources]


def _sizes(learner: Learner) -> tuple:
    lesson = learner.lesson
    return lesson.memory_shape, len(lesson.initial_state), lesson.length


def _reads_episodes_alike(new: Learner, old: Learner) -> bool:
    """Whether `new` makes the same labels and oracles of an episode's memory as `old` does."""

    def form(learner: Learner) -> tuple:
        lesson, tutors = learner.lesson, [turn.tutor for turn in learner.turns]
        teacher = lesson.task.teacher
        is_fixed = teacher.readout is not None and not lesson.task.has_tutor
        readout = teacher.readout.tolist() if is_fixed else None  # type: ignore[union-attr]
        noise = teacher.noise_var, teacher.flip_prob
        return learner.memory_shape, lesson.reads, lesson.draws, tutors, readout, noise

    task, earlier = new.lesson.task, old.lesson.task
    if form(new) != form(old) or not task.teacher.is_like(earlier.teacher):
        return False
    # A drifting teacher keeps its lengths only up to rounding.
    return not new.reads("R_J") or task.truth_lengths.cpu().allclose(earlier.truth_lengths.cpu())


def starting_readouts(model: Model) -> Tensor:
    """The students' readouts, one after another."""
    return torch.cat([starting_scalars(learner.student) for learner in model.learners])


def starting_teacher(model: Model) -> Tensor | None:
    """The teacher's weights if they are among the moving rows, and otherwise None."""
    task = model.task
    return None if model.teacher_factor is None else task.teacher_weights[task.truth_rows]
