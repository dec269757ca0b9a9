"""A teacher or a student as the engines and the theory see it: frozen, and without its weights."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..models.activations import Activation
from ..models.curves import Curve, lone_weight
from ..models.heads import Backward, Head, UnitHead


@dataclass(frozen=True, eq=False)
class Network:
    """A perceptron without its weights."""

    title: str  # what messages call it, such as "student['first']"
    units: int
    head: Head
    readout: Tensor | None  # float64; in `with_scalars` it has batch axes too
    noise_var: float
    flip_prob: float
    device: torch.device
    outputs: int
    is_classifier: bool  # whether every output is ±1 throughout the fit
    dtype: torch.dtype = torch.float64  # of its module
    spherical: bool = False  # whether its units keep their starting lengths

    @property
    def activation(self) -> Activation | None:
        """The activation of a `UnitHead`, and None for any other head."""
        return self.head.activation

    @property
    def has_head(self) -> bool:
        """Whether it has a head of the user's, and so no `activation` and no `curve`."""
        return self.head.activation is None

    @property
    def curve(self) -> Curve:
        assert isinstance(self.head, UnitHead)
        return self.head.curve

    @property
    def has_unit_outputs(self) -> bool:
        """Whether each output is the activation of one unit."""
        return not self.has_head and self.readout is None

    @property
    def sign_outputs(self) -> bool:
        """Whether each output is `sgn` of its field, as closed forms and angles may assume."""
        return self.activation == "sign" and self.readout is None

    @property
    def has_field_noise(self) -> bool:
        """Whether `noise_var` is added to the fields, and not to the outputs."""
        return self.is_classifier and (self.readout is None or self.has_head)

    def noise_width(self, kind: str) -> int:
        """How many "normal" or "uniform" numbers the noise on one answer takes."""
        if kind == "uniform":
            return self.outputs * bool(self.flip_prob)
        return (self.units if self.has_field_noise else self.outputs) * bool(self.noise_var)

    @property
    def answering_units(self) -> np.ndarray:
        """The unit behind each output of a classifier."""
        readout = np.ones(self.units) if self.readout is None else self.readout.cpu().numpy()
        return np.flatnonzero(readout)

    @property
    def gain(self) -> float:
        """The factor from the activation of a classifier's answering unit to its output."""
        return lone_weight(self.readout)

    @property
    def polarity(self) -> int:
        """±1 for a classifier that answers ± the sign of a field, and otherwise 0."""
        if not self.is_classifier or self.has_head:
            return 0
        return round(self.gain * self.curve.height_of_step)

    def with_scalars(self, scalars: Tensor) -> "Network":
        """The student whose θ, `[..., count]`, is given."""
        return self if self.readout is None else replace(self, readout=self.readout_in(scalars))

    @property
    def readout_size(self) -> int:
        return 0 if self.readout is None else self.readout.shape[-1]

    def readout_in(self, scalars: Any) -> Any:
        """The readout's part of a student's θ. The rest is its rule's slow variables."""
        is_all = scalars.shape[-1] == self.readout_size
        return scalars if is_all else scalars[..., : self.readout_size]

    def is_like(self, other: "Network") -> bool:
        """Whether the two would answer alike, given the same weights and readout."""
        if self.units != other.units or (self.readout is None) != (other.readout is None):
            return False
        if self.has_head or other.has_head:
            return self.head.is_same(other.head)
        # The mean of two classifiers with other readouts would be no classifier.
        ours, theirs = (
            (x.gain, *x.answering_units) if x.is_classifier else None for x in (self, other)
        )
        return ours == theirs and self.head.is_same(other.head)

    def respond(self, field: Tensor) -> Tensor:
        return self.head.respond(field, self.readout)

    def linearised(self, field: Tensor) -> Backward:
        return self.head.linearised(field, self.readout)


def are_classifiers(*networks: Network) -> bool:
    """Whether all answer ±1. Then an error is a chance of disagreeing, and a vote a majority."""
    return all(network.is_classifier for network in networks)
