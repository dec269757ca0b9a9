"""The network that makes the labels."""

from typing import Any

import torch

from .._support import arguments
from .._support.reproducibility import one_torch_thread
from .activations import Activation
from .heads import HeadFunction
from .perceptron import Perceptron, frozen_head, orthonormal_rows, standard_normal


def check_flip_prob(name: str, value: Any, network: Perceptron, may_flip: bool = False) -> float:
    """The checked probability. `may_flip` is for a network whose own methods make its answers."""
    probability = arguments.number(name, value, 0, 1)
    if not probability or may_flip:
        return probability
    if not frozen_head("teacher", network).is_classifier(network.readout):
        raise ValueError(
            f"{name}={value!r} flips sign labels, but this teacher's output is real-valued, as far "
            "as its torch operations show; use noise_var instead."
        )
    return probability


def check_drift(name: str, value: Any, teacher: Perceptron) -> float:
    drift, size = arguments.number(name, value, 0), teacher.in_features
    if drift > size:
        raise ValueError(
            f"{name}={value!r} is past in_features={size}, at which the teacher is a new one for "
            "every example."
        )
    if drift and size < 2 * teacher.units:
        raise ValueError(
            f"{name}={value!r} turns each of the {teacher.units} units in a new direction, which "
            f"needs in_features of at least {2 * teacher.units}; got {size}."
        )
    return drift


def refuse_drift(name: str, truth: "Teacher") -> None:
    if truth.drift:
        raise ValueError(
            f"{name} has drift={truth.drift!r}, and an ensemble's members would not follow it. "
            "Set its drift to 0, or use it alone."
        )


class Teacher(Perceptron):
    """A perceptron, with `weight` a `[units, in_features]` buffer drawn from N(0, 1/N).

    Args:
        activation: "sign" (the default), "linear", "erf" (erf(u/√2)), "relu" or a pure
            elementwise function.
        readout: None makes each unit an output. "sum", "mean" or a vector make a committee.
        head: in place of those two, a module or a pure function from the fields `[batch, units]`
            to the outputs `[batch, outputs]`.
        noise_var: variance of the Gaussian noise on the label. It is on the fields where the
            units, or the head, answer ±1 and there is no `readout` vector.
        flip_prob: the chance that a label of ±1 is flipped.
        drift: δ. After each example the rows turn a little in random directions, so that their
            cosine with their start is exp(−δt). A fit leaves replica 0's rows in `weight`.
        orthonormal: make the rows exactly orthonormal.

    You may write into `weight`. Calling the teacher gives `respond(field(x))`, without noise: only
    a trainer's examples have that.
    """

    drift = 0.0  # for teachers that version 0.1 has pickled

    @one_torch_thread()
    def __init__(
        self,
        in_features: int,
        units: int = 1,
        *,
        activation: Activation | None = None,
        readout: Any = None,
        head: HeadFunction | None = None,
        noise_var: float = 0.0,
        flip_prob: float = 0.0,
        drift: float = 0.0,
        orthonormal: bool = False,
        generator: torch.Generator | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        weight = self._set_up(
            in_features, units, activation, readout, head, noise_var, generator, device, dtype
        )
        units, n = weight.shape
        if not arguments.flag("orthonormal", orthonormal):
            rows = standard_normal((units, n), generator) / n**0.5
        elif units <= n:
            rows = orthonormal_rows(units, torch.empty(0, n, device="cpu").double(), generator)
        else:
            raise ValueError(f"orthonormal=True needs units ≤ in_features, got {units} and {n}.")
        self.register_buffer("weight", weight.copy_(rows))
        # A subclass may not be ready to be called yet, so a trainer checks what it answers.
        self.flip_prob = check_flip_prob("flip_prob", flip_prob, self, type(self) is not Teacher)
        self.drift = check_drift("drift", drift, self)
