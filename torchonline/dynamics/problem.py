"""A learning problem, frozen. Engines and theory read this in place of the modules."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from .._support.seeds import seeded_globals
from ..models import Teacher
from ..models.activations import (
    Activation,
    activation_slope,
)
from ..models.curves import Curve, lone_weight
from ..models.inputs import InputLaw
from ..models.perceptron import respond
from .span import Span


@dataclass(frozen=True, eq=False)
class Network:
    """A perceptron without its weights."""

    units: int
    activation: Activation
    readout: Tensor | None  # float64; in `with_scalars` it has batch axes too
    noise_var: float
    flip_prob: float
    device: torch.device
    curve: Curve  # the activation
    outputs: int
    is_classifier: bool  # whether every output is ±1 throughout the fit

    @property
    def sign_outputs(self) -> bool:
        """Whether each output is `sgn` of its field, as closed forms and angles may assume."""
        return self.activation == "sign" and self.readout is None

    @property
    def has_field_noise(self) -> bool:
        """Whether `noise_var` is added to the fields, and not to the outputs."""
        return self.readout is None and self.is_classifier

    @property
    def answering_units(self) -> np.ndarray:
        """The unit behind each output of a classifier."""
        readout = np.ones(self.units) if self.readout is None else self.readout.cpu().numpy()
        return np.flatnonzero(readout)

    @property
    def gain(self) -> float:
        """A classifier's outputs over the activations of its answering units."""
        return lone_weight(self.readout)

    @property
    def polarity(self) -> int:
        """±1 for a classifier that answers ± the sign of a field, and otherwise 0."""
        return round(self.gain * self.curve.height_of_step) if self.is_classifier else 0

    def with_scalars(self, scalars: Tensor) -> "Network":
        """The student whose θ, `[..., count]`, is given. θ is its readout, if it has one."""
        return self if self.readout is None else replace(self, readout=scalars)

    def is_like(self, other: "Network") -> bool:
        """Whether the two would answer alike, given the same weights and readout."""
        if self.units != other.units or (self.readout is None) != (other.readout is None):
            return False
        # The mean of two classifiers with other readouts would be no classifier.
        ours, theirs = (
            (x.gain, *x.answering_units) if x.is_classifier else None for x in (self, other)
        )
        return ours == theirs and self.curve.is_same(other.curve)

    def respond(self, field: Tensor) -> Tensor:
        readout = None if self.readout is None else self.readout.to(field)
        return respond(self.activation, readout, field)

    def slope(self, field: Tensor) -> Tensor:
        slope = activation_slope(self.activation, field)
        return slope if self.readout is None else slope * self.readout.to(field)


def takes_majority(voters: Sequence[Network], teacher: Network) -> bool:
    """Whether a vote is the majority of the voters' outputs. Otherwise it is their mean."""
    return all(network.is_classifier for network in (teacher, *voters))


@dataclass(frozen=True, eq=False)
class Problem:
    """Everything but the rule and the student's weights. A lone teacher is an ensemble of one."""

    student: Network
    spherical: bool
    teacher: Network  # the truth's activation and readout, with the shown teachers' noise
    # Float64 [rows, N]: the truth's units, then each member's, then each watched teacher's.
    # For clusters they are the means, and `teacher` only tells what kind their labels are.
    teacher_rows: Tensor
    members: int  # 0 for a lone teacher
    random_order: bool
    watched: Mapping[str, tuple[Network, slice]]
    custom_teacher: Teacher | None  # a module with behaviour of its own, which must be called
    inputs: InputLaw
    dtype: torch.dtype
    label: str  # what messages call the student
    moving_tensors: Mapping[str, Tensor]  # the modules' own, which are stale during a fit
    truth_units: int
    drift: float
    has_tutor: bool = False  # whether `teacher` is another learner's network, not the truth's

    def taught_by(self, tutor: Network) -> "Problem":
        """With the tutor as the one member. Its rows move, so these only keep their place."""
        truth = self.teacher_rows[self.truth_rows]
        return replace(
            self,
            teacher=tutor,
            teacher_rows=torch.cat([truth, truth.new_ones(tutor.units, self.size)]),
            members=1,
            random_order=False,
            watched={},
            custom_teacher=None,
            has_tutor=True,
        )

    @property
    def size(self) -> int:
        """N."""
        return self.teacher_rows.shape[1]

    @property
    def device(self) -> torch.device:
        return self.teacher_rows.device

    @property
    def classifies(self) -> bool:
        """Whether the student's error is the chance of disagreeing with the teacher."""
        return self.student.is_classifier and self.teacher.is_classifier

    @property
    def paired(self) -> bool:
        """Whether student unit i has a teacher unit i, so that R and R_J are defined."""
        return self.student.units == self.truth_units and self.inputs.mixture is None

    @property
    def is_labelled_by_clusters(self) -> bool:
        """Whether `Example.fixed_field` holds a cluster's labels, and not a teacher's fields."""
        return self.inputs.mixture is not None and not self.has_tutor

    @property
    def truth_rows(self) -> slice:
        return slice(0, self.truth_units)

    @property
    def shown_rows(self) -> slice:
        first, count = self.truth_units, self.teacher.units * self.members
        return slice(first, first + count) if self.members else self.truth_rows

    @property
    def shown_count(self) -> int:
        return max(1, self.members)

    @cached_property
    def seen_rows(self) -> Tensor:
        """`teacher_rows` as the inputs see them. Every overlap is one of such rows."""
        return self.inputs.seen(self.teacher_rows)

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
        if not self.inputs.gaussian_fields:
            source = "a data set" if self.inputs.kind == "data" else "a callable"
            return f"inputs from {source} need not give Gaussian fields"
        return None
