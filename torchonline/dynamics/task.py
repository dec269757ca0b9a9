"""What all learners share: the teachers and the inputs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from .._support.reproducibility import seeded_globals
from ..models import Teacher
from ..models.inputs import InputModel
from .network import Network, are_classifiers
from .span import Span


@dataclass(frozen=True, eq=False)
class Task:
    """The teachers and the inputs, frozen. Engines and theory read this in place of the modules."""

    teacher: Network  # the true teacher's activation and readout, with the shown teachers' noise
    # Float64 [rows, N]: the truth's units, then each member's, then each watched teacher's.
    # For clusters they are the means, and labelled data has none. For both, `teacher` only tells
    # what kind the labels are.
    teacher_weights: Tensor
    members: int  # 0 for a lone teacher
    random_order: bool
    watched: Mapping[str, tuple[Network, slice]]
    custom_teacher: Teacher | None  # a module with behaviour of its own, which must be called
    inputs: InputModel
    truth_units: int
    drift: float
    has_tutor: bool = False  # whether `teacher` is another learner's network, not the truth's

    def taught_by(self, tutor: Network) -> "Task":
        """The task as a pupil sees it, with its tutor as the one member of an ensemble.

        The tutor's rows move, so the rows that are added here only hold their place.
        """
        truth = self.teacher_weights[self.truth_rows]
        return replace(
            self,
            teacher=tutor,
            teacher_weights=torch.cat([truth, truth.new_ones(tutor.units, self.size)]),
            members=1,
            random_order=False,
            watched={},
            custom_teacher=None,
            has_tutor=True,
        )

    @property
    def size(self) -> int:
        """N."""
        return self.teacher_weights.shape[1]

    @property
    def device(self) -> torch.device:
        return self.teacher_weights.device

    @property
    def teachers(self) -> list[Network]:
        """The teacher, then each watched teacher."""
        return [self.teacher, *(network for network, _ in self.watched.values())]

    def is_classified_by(self, student: Network) -> bool:
        """Whether the student's error is the chance of disagreeing with the teacher."""
        return are_classifiers(student, self.teacher)

    def pairs_with(self, student: Network) -> bool:
        """Whether student unit i has a teacher unit i, so that R and R_J are defined."""
        return student.units == self.truth_units and self.inputs.labels is None

    @property
    def has_given_labels(self) -> bool:
        """Whether `Example.fixed_field` holds the inputs' own labels, not a teacher's fields."""
        return self.inputs.labels is not None and not self.has_tutor

    @property
    def is_labelled_by_clusters(self) -> bool:
        return self.has_given_labels and self.inputs.mixture is not None

    @property
    def truth_rows(self) -> slice:
        """The rows of the true teacher, against which errors are measured."""
        return slice(0, self.truth_units)

    @property
    def shown_rows(self) -> slice:
        """The rows that make the labels: an ensemble's members, or else the true teacher."""
        first, count = self.truth_units, self.teacher.units * self.members
        return slice(first, first + count) if self.members else self.truth_rows

    @property
    def shown_count(self) -> int:
        return max(1, self.members)

    @cached_property
    def seen_rows(self) -> Tensor:
        """`teacher_weights` in a basis in which their products are the fields' covariances."""
        return self.inputs.seen(self.teacher_weights)

    @cached_property
    def span(self) -> Span:
        return Span(self.seen_rows)

    @cached_property
    def teacher_coordinates(self) -> np.ndarray:
        """`seen_rows` in the basis of `span`: `[rows, span.size]`, lower triangular."""
        return self.span.coordinates.cpu().numpy()

    @cached_property
    def truth_lengths(self) -> Tensor:
        return self.seen_rows[self.truth_rows].norm(dim=1)

    def custom_labels(self, x: Tensor, seed: int = 0) -> Tensor:
        """The custom teacher's answers to `x`, `[count, N]`, in float64. It may draw noise."""
        assert self.custom_teacher is not None
        with seeded_globals(seed):
            labels = self.custom_teacher(x.to(self.custom_teacher.weight.dtype))
        expected = (len(x), self.teacher.outputs)
        if not isinstance(labels, Tensor) or labels.shape != expected:
            raise ValueError(
                f"teacher(x) must return a tensor of the shape [count, outputs] = {expected}, "
                f"got {tuple(labels.shape) if isinstance(labels, Tensor) else type(labels)}."
            )
        return labels.double()

    def custom_fields(self, x: Tensor, seed: int) -> Tensor:
        assert self.custom_teacher is not None
        with seeded_globals(seed):
            return self.custom_teacher.field(x.to(self.custom_teacher.weight.dtype)).double()

    @property
    def why_not_gaussian(self) -> str | None:
        """Why overlaps do not fix the error, which leaves neither theory nor eps_g."""
        if self.custom_teacher is not None:
            return (
                f"the teacher, a {type(self.custom_teacher).__name__}, has hooks or its own methods"
            )
        return self.inputs.why_not_gaussian

    @property
    def why_no_theory(self) -> str | None:
        return self.inputs.why_no_theory or self.why_not_gaussian
