"""A learning problem, frozen. Engines and theory read this in place of the modules."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from .._support.gaussian.breakpoints import find_breakpoints
from .._support.seeds import seeded_globals
from ..models import Teacher
from ..models.activations import (
    Activation,
    activate,
    activation_slope,
)
from ..models.inputs import InputLaw
from ..models.perceptron import respond
from .span import Span

FIELDS_TRIED = np.linspace(-6.01, 6.02, 600)  # without 0, where torch.sign is neither +1 nor −1


@dataclass(frozen=True, eq=False)
class Network:
    """A perceptron without its weights."""

    units: int
    activation: Activation
    readout: Tensor | None  # float64; in `with_scalars` it has batch axes too
    noise_var: float
    flip_prob: float
    device: torch.device

    @property
    def outputs(self) -> int:
        return self.units if self.readout is None else 1

    @property
    def sign_outputs(self) -> bool:
        return self.activation == "sign" and self.readout is None

    def with_scalars(self, scalars: Tensor) -> "Network":
        """The student whose θ, `[..., count]`, is given. θ is its readout, if it has one."""
        return self if self.readout is None else replace(self, readout=scalars)

    def is_like(self, other: "Network") -> bool:
        """Whether the two would answer alike, given the same weights and readout."""
        if self.units != other.units or (self.readout is None) != (other.readout is None):
            return False
        if isinstance(self.activation, str) or isinstance(other.activation, str):
            return self.activation == other.activation
        return np.array_equal(self.on_arrays(FIELDS_TRIED), other.on_arrays(FIELDS_TRIED))

    def respond(self, field: Tensor) -> Tensor:
        readout = None if self.readout is None else self.readout.to(field)
        return respond(self.activation, readout, field)

    def on_arrays(self, field: np.ndarray) -> np.ndarray:
        """The activation, computed where its parameters are, if it has any."""
        fields = torch.from_numpy(field).to(self.device)
        return activate(self.activation, fields).detach().cpu().double().numpy()

    @cached_property
    def breakpoints(self) -> np.ndarray:
        """The fields at which the activation has a kink or a jump."""
        return find_breakpoints(self.on_arrays)

    def slope(self, field: Tensor) -> Tensor:
        slope = activation_slope(self.activation, field)
        return slope if self.readout is None else slope * self.readout.to(field)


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
