"""A `Lesson`: one student's checked rule, with one kind of label.

It turns the fields of an example into f, λ, g and the rule's next state. To a lesson the student's
rows move and the teacher's are fixed, even where the teacher is another learner.
"""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._support.matching import MatchTensors
from ..rules import StatefulRule, WeightRule
from ..rules.base import AnyRule
from ..rules.signals import RuleError
from ..rules.wrappers import WrappedStatefulRule
from .example import Dealer, Draw, Example, Update, as_update, ask, build_signals
from .network import Network
from .recording import Recording
from .task import Task

_LARGEST_MIXING = 0.05


@dataclass(frozen=True)
class Views:
    """The fixed rows that an example can show: `count` runs of `width` rows, from row `first`.

    Clusters show none. Their view is the cluster: it shifts the input, and brings the labels.
    """

    first: int
    count: int
    width: int
    is_random: bool

    @staticmethod
    def shown_in(task: Task) -> "Views":
        if task.is_labelled_by_clusters:
            return Views(0, task.truth_units, 0, True)
        if task.has_given_labels:
            return Views(0, 1, 0, False)
        first, count = task.shown_rows.start, task.shown_count
        return Views(first, count, task.teacher.units, task.random_order)

    def pick(self, example: Any, uniform: Any) -> Any:
        """The view for the example with this number. It takes tensors and compiled values alike."""
        return uniform * self.count // 1 if self.is_random else example % self.count

    def of(self, rows: Any) -> Any:
        """Each view's entries, `[count, width, ...]`, of an array with one for each fixed row."""
        shown = rows[self.first : self.first + self.count * self.width]
        return shown.reshape(self.count, self.width, *rows.shape[1:])


@dataclass(frozen=True, eq=False)
class Lesson:
    """A rule that has passed `check_lesson`. Calling it answers one example."""

    student: Network
    task: Task  # with a tutor in the place of the teacher, if the labels are a tutor's
    rule: AnyRule
    draws: tuple[Draw, ...]  # the columns of Example.normals and Example.uniforms, noise included
    reads: frozenset[str]  # the signals that the rule reads; R_J brings Q and R with it
    needs_matching: bool  # whether it has to run under MatchTensors
    sample: Example  # made-up examples, in a batch whose length no other axis has
    sample_memory: Any
    sample_update: Update  # the rule's answer to the sample
    recording: Recording  # of the calls behind that answer
    sources: tuple[Recording, ...]  # of the user's code for inputs and labels
    initial_state: Tensor  # the rule's slow variables at the start; empty if it has none
    trains_readout: bool
    length: int | None  # of an episode; None unless the rule is an EpisodeRule

    def __call__(self, example: Example, memory: Any = None) -> Update:
        """The rule's answer, in the fields' dtype. `example` has one batch axis."""
        signals = build_signals(self.student, self.task, example, Dealer(example))
        with MatchTensors(example.field) if self.needs_matching else nullcontext():
            answer = ask(self.rule, example, signals, memory)
        return as_update(answer, example, self.student.readout_size)

    @property
    def name(self) -> str:
        rule = self.rule
        return type(rule.wrapper if isinstance(rule, WrappedStatefulRule) else rule).__name__

    @property
    def device(self) -> torch.device:
        return self.task.device

    @property
    def rows(self) -> int:
        """The number of moving rows."""
        return self.student.units

    @property
    def views(self) -> Views:
        return Views.shown_in(self.task)

    @property
    def scalars(self) -> int:
        """The length of θ."""
        return self.sample.scalars.shape[-1]

    @property
    def moves_scalars(self) -> bool:
        return self.sample_update.scalar_change is not None

    @property
    def mixes(self) -> bool:
        return self.sample_update.shares is not None

    @property
    def shrinks(self) -> bool:
        shrinkage = self.sample_update.shrinkage
        return isinstance(shrinkage, Tensor) or bool(shrinkage != 0)

    @property
    def memory_shape(self) -> tuple[int, ...] | None:
        """The shape of one replica's memory, if that is a single tensor."""
        return tuple(self.sample_memory.shape[1:]) if isinstance(self.rule, StatefulRule) else None

    @property
    def is_sequential(self) -> bool:
        """Whether an answer depends on other examples too, through a memory or an episode."""
        return self.memory_shape is not None or (self.length or 1) > 1

    @property
    def normals(self) -> int:
        return sum(draw.width for draw in self.draws if draw.kind == "normal")

    @property
    def uniforms(self) -> int:
        return sum(draw.width for draw in self.draws if draw.kind == "uniform")

    @property
    def changes_weights(self) -> bool:
        """Whether `Update.change` is the whole change of W, in place of f."""
        return isinstance(self.rule, WeightRule)

    @property
    def why_needs_inputs(self) -> str | None:
        """Why the lesson must run in Python on real weights and inputs, or None if fields do."""
        if self.changes_weights:
            return f"{self.name} is a WeightRule, which needs the weights themselves, on torch"
        return None if self.task.custom_teacher is None else self.task.why_not_gaussian

    @property
    def _mean_square_of_mixing(self) -> float:
        """⟨A²⟩ or ⟨λ²⟩ on the made-up examples. Over N, it is the term that the ODE leaves out."""
        parts = self.sample_update.shrinkage, self.sample_update.shares
        return max(
            float(torch.as_tensor(x).double().square().mean()) for x in parts if x is not None
        )

    @property
    def why_no_theory(self) -> str | None:
        if self.changes_weights:
            return f"{self.name} is a WeightRule, whose update need not depend on overlaps alone"
        if "N" in self.reads and self._mean_square_of_mixing > _LARGEST_MIXING * self.task.size:
            return (
                f"the shrinkage or mixing of {self.name} is so large beside N that single examples "
                "matter, which the ODE leaves out"
            )
        return self.task.why_no_theory


def initial_memory(rule: AnyRule, weight: Tensor) -> Any:
    """The rule's state for a batch of students, `weight`: `[batch, units, N]`."""
    if isinstance(rule, WeightRule):
        return rule.initial_state(weight.clone())
    if not isinstance(rule, StatefulRule):
        return None
    state = rule.initial_state(weight.shape[1])
    if not isinstance(state, Tensor | int | float):
        raise RuleError(
            f"The rule's initial_state must return one tensor, got {type(state).__name__}; "
            "join its parts with torch.stack or torch.cat."
        )
    state = torch.atleast_1d(torch.as_tensor(state).detach())
    return state.to(weight.device, torch.float64).expand(len(weight), *state.shape).clone()
