"""Heads: whatever turns a network's fields into its outputs.

The engines and the theory call a head with its *readout*, the vector of its trainable parameters,
since each replica has its own. It is None for a head that has none.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._support import arguments
from .._support.batches import unlike_length
from .._support.matching import MatchTensors
from .activations import Activation, activate, activation_slope, check_activation, in_float64
from .curves import Curve, are_signs, lone_weight
from .value_sets import SIGNS, TracedValues, trace_values

_MOST_PARAMETERS = 2_000
HeadFunction = Callable[[Tensor], Tensor]
# From an error at the outputs to errorᵀ ∂output/∂field and errorᵀ ∂output/∂readout.
Backward = Callable[[Tensor], tuple[Tensor, Tensor]]


class Bias(nn.Module):
    """A head, or a layer of one: activation(field + bias), with `bias` as its parameter.

    Args:
        values: the starting bias: a number for each unit, or one number that they share.
        activation: "linear", "sign", "erf" (erf(u/√2)), "relu" or a pure elementwise function.
    """

    def __init__(self, values: Any, activation: Activation = "linear") -> None:
        super().__init__()
        bias = np.atleast_1d(arguments.array("values", values))
        if bias.ndim != 1 or not bias.size:
            raise ValueError(
                f"values must be a number, or one for each unit; got the shape {list(bias.shape)}."
            )
        self.bias = nn.Parameter(torch.tensor(bias, dtype=torch.float64))
        self.activation = check_activation("activation", activation, self.bias.device)

    def forward(self, field: Tensor) -> Tensor:
        if len(self.bias) not in (1, field.shape[-1]):
            raise ValueError(f"A Bias with {len(self.bias)} values got {field.shape[-1]} fields.")
        return activate(self.activation, field + self.bias.to(field.dtype))

    def extra_repr(self) -> str:
        return f"{len(self.bias)}, activation={self.activation!r}"


class Head(ABC):
    """A network's map from the fields `[..., units]` to the outputs `[..., outputs]`."""

    activation: Activation | None  # None unless the head is a `UnitHead`
    outputs: int

    @abstractmethod
    def respond(self, field: Tensor, readout: Tensor | None) -> Tensor:
        """The outputs, in the fields' dtype. The leading axes of `readout` are broadcast."""

    @abstractmethod
    def linearised(self, field: Tensor, readout: Tensor | None) -> Backward:
        """The function that carries an error at the outputs back to the fields and the readout."""

    @abstractmethod
    def is_classifier(self, readout: Tensor | None, may_change: bool = False) -> bool:
        """Whether it is proved to answer only ±1, also after training if the readout may change."""

    @abstractmethod
    def may_give_signs(self, readout: Tensor | None) -> bool:
        """Whether no fields were found for which it answers other than ±1."""

    @abstractmethod
    def jumps_at_zero(self, readout: Tensor | None) -> bool:
        """Whether its answer to vanishing fields depends on their signs."""

    @abstractmethod
    def is_same(self, other: "Head") -> bool:
        """Whether the two are known to be one function of the fields and the readout."""


def unit_outputs(activation: Activation, readout: Tensor | None, field: Tensor) -> Tensor:
    """Each unit's activation, or the sum of these with the weights `readout`."""
    value = activate(activation, field)
    return value if readout is None else (value * readout).sum(-1, keepdim=True)


class UnitHead(Head):
    """The simplest head: an activation for each unit, and perhaps a weighted sum of them."""

    activation: Activation

    def __init__(self, activation: Activation, outputs: int, device: torch.device) -> None:
        self.activation, self.outputs = in_float64(activation), outputs
        self.curve = Curve(self.activation, device)

    def respond(self, field: Tensor, readout: Tensor | None) -> Tensor:
        return unit_outputs(self.activation, None if readout is None else readout.to(field), field)

    def slope(self, field: Tensor, readout: Tensor | None) -> Tensor:
        slope = activation_slope(self.activation, field)
        return slope if readout is None else slope * readout.to(field)

    def linearised(self, field: Tensor, readout: Tensor | None) -> Backward:
        slope = self.slope(field, readout)
        if readout is None:
            return lambda error: (error * slope, error[..., :0])
        hidden = activate(self.activation, field)
        return lambda error: (error * slope, error * hidden)

    def is_classifier(self, readout: Tensor | None, may_change: bool = False) -> bool:
        gain = 0.0 if may_change and readout is not None else lone_weight(readout)
        return bool(gain) and self.curve.gives_signs(gain)

    def may_give_signs(self, readout: Tensor | None) -> bool:
        return bool(gain := lone_weight(readout)) and self.curve.may_give_signs(gain)

    def jumps_at_zero(self, readout: Tensor | None) -> bool:
        if isinstance(self.activation, str):
            return self.activation == "sign"
        return bool(np.ptp(self.curve(np.array([-1e-100, 0, 1e-100]))) > 1e-20)

    def is_same(self, other: Head) -> bool:
        return isinstance(other, UnitHead) and self.curve.is_same(other.curve)


def check_head(name: str, head: Any) -> HeadFunction:
    if isinstance(head, type):
        raise TypeError(f"{name} is the class {head.__name__}; pass {head.__name__}(...).")
    if not callable(head):
        hint = " Join layers with nn.Sequential(...)." * isinstance(head, list | tuple)
        raise TypeError(f"{name} must be an nn.Module or a function, got {head!r}.{hint}")
    if isinstance(head, nn.Module) and any(map(nn.parameter.is_lazy, head.parameters())):
        raise ValueError(f"{name} has a lazy layer without parameters yet; call it once first.")
    if isinstance(head, nn.Module) and any(x.is_complex() for x in head.parameters()):
        raise ValueError(f"{name} has complex parameters; give it their real and imaginary parts.")
    return head


def trainable_parameters(head: Any) -> dict[str, nn.Parameter]:
    """The parameters of a student's head that make up its readout, in their order there."""
    named = head.named_parameters() if isinstance(head, nn.Module) else ()
    return {name: parameter for name, parameter in named if parameter.requires_grad}


def _places(head: nn.Module) -> dict[str, int]:
    """Each attribute that holds a trainable parameter, with that parameter's number.

    A tied parameter has several attributes. A layer that is used twice is listed once, since
    `functional_call` would not put its parameters back.
    """
    numbers = {id(x): number for number, x in enumerate(trainable_parameters(head).values())}
    return {
        name: numbers[id(x)]
        for path, layer in head.named_modules()
        for name, x in layer.named_parameters(path, recurse=False, remove_duplicate=False)
        if x.requires_grad
    }


def call_head(head: HeadFunction, field: Tensor) -> Tensor:
    """Call a user's head with the axes `[batch, units]`, for which layers are written."""
    rows = field.reshape(-1, field.shape[-1]).clone()  # it may work in place
    with MatchTensors(rows):
        answer = head(rows)
    return answer.to(field.dtype).reshape(*field.shape[:-1], answer.shape[-1])


class ModuleHead(Head):
    """A user's module or function, copied so that later changes do not reach it. It is in float64.

    `is_trainable` says whether its trainable parameters make a readout, as a student's do.
    """

    activation = None

    def __init__(
        self, name: str, head: Any, units: int, device: torch.device, is_trainable: bool = False
    ) -> None:
        trainable = trainable_parameters(check_head(name, head)) if is_trainable else {}
        self.shapes = {key: parameter.shape for key, parameter in trainable.items()}
        self._sizes = [shape.numel() for shape in self.shapes.values()]
        if sum(self._sizes) > _MOST_PARAMETERS:
            raise ValueError(
                f"{name} has {sum(self._sizes):,} trainable parameters, and at most "
                f"{_MOST_PARAMETERS:,} are allowed. Make it smaller, or freeze some with "
                "requires_grad_(False)."
            )
        self.name, self.units, self._device, self.function = name, units, device, head
        self.start: Tensor | None = None  # the readout that it was given with
        if isinstance(head, nn.Module):
            try:
                self.function = copy.deepcopy(head).to(device, torch.float64).requires_grad_(False)
            except (RuntimeError, TypeError) as error:
                raise ValueError(
                    f"{name} cannot be copied for the fit. It must be a plain nn.Module that keeps "
                    f"no results of earlier calls: {error}"
                ) from error
        if trainable:
            parts = [x.detach().flatten().to(device, torch.float64) for x in trainable.values()]
            self.start, self._places = torch.cat(parts), _places(head)
        self._needs_matching = False
        self.outputs = self._count_outputs()

    @property
    def widths(self) -> list[int]:
        """The lengths of the axes of its tensors, from which a made-up batch must differ."""
        state = self.function.state_dict() if isinstance(self.function, nn.Module) else {}
        shapes = (x.shape for x in state.values() if isinstance(x, Tensor))
        return [self.units, *(length for shape in shapes for length in shape)]

    @cached_property
    def sample_fields(self) -> Tensor:
        """Made-up fields of all sizes and signs."""
        count = unlike_length(211, self.widths)
        normals = np.random.default_rng(0).standard_normal((count, self.units))
        sizes = np.r_[np.logspace(-9, -1, 40), np.linspace(0.2, 3, count - 40)]
        return torch.from_numpy(normals * sizes[:, None]).to(self._device)

    def _count_outputs(self) -> int:
        fields = self.sample_fields
        state = self.function.state_dict() if isinstance(self.function, nn.Module) else {}
        before = copy.deepcopy(state)
        try:
            with self._matching(fields):
                answer = self.function(fields.clone())
        except Exception as error:  # users' code may raise anything
            if not self._needs_matching:  # its constants may have another dtype
                self._needs_matching = True
                return self._count_outputs()
            raise ValueError(
                f"{self.name} fails on fields of the shape {list(fields.shape)}. It must take "
                f"[batch, units], with the width units={self.units}: {error}"
            ) from error
        if not isinstance(answer, Tensor) or answer.shape[:-1] != fields.shape[:-1]:
            found = list(answer.shape) if isinstance(answer, Tensor) else type(answer).__name__
            found = "a tuple" if isinstance(answer, tuple) else found
            fix = "Work on the last axis alone, and after a sum over it pass keepdim=True."
            if getattr(answer, "dtype", None) == torch.int64:
                fix = "Outputs are never class numbers; convert those with F.one_hot."
            raise ValueError(
                f"{self.name} must return a tensor of the shape [batch, outputs], got {found} for "
                f"fields of the shape {list(fields.shape)}. {fix}"
            )
        if answer.is_complex() or not answer.shape[-1]:
            raise ValueError(f"{self.name} must return at least one real output for each example.")
        for key, value in state.items():
            if isinstance(value, Tensor) and not value.allclose(before[key], 0, 0, equal_nan=True):
                raise ValueError(
                    f"{self.name} changes its buffer {key} on each call, as batch norm does in "
                    "training mode. Call head.eval() first."
                )
        return answer.shape[-1]

    def _matching(self, field: Tensor) -> Any:
        return MatchTensors(field) if self._needs_matching else nullcontext()

    def parameters_in(self, readout: Tensor) -> dict[str, Tensor]:
        """One readout as the module's trainable parameters, by their names."""
        parts = zip(self.shapes.items(), readout.split(self._sizes), strict=True)
        return {key: part.reshape(shape) for (key, shape), part in parts}

    def _with(self, readout: Tensor, rows: Tensor) -> Tensor:
        """The outputs for fields `[batch, units]` that share one readout."""
        parts = list(self.parameters_in(readout).values())
        placed = {name: parts[number] for name, number in self._places.items()}
        return torch.func.functional_call(self.function, placed, rows, tie_weights=False)

    def respond(self, field: Tensor, readout: Tensor | None) -> Tensor:
        leading = field.shape[:-1]
        if readout is not None and readout.ndim > 1:
            leading = torch.broadcast_tensors(field[..., 0], readout[..., 0])[0].shape
        rows = field.expand(*leading, -1).reshape(-1, self.units).double().clone()
        with self._matching(rows):
            if readout is None:
                answer = self.function(rows)
            elif readout.ndim == 1:
                answer = self._with(readout.to(rows), rows)
            else:
                each = readout.to(rows).expand(*leading, -1).reshape(-1, readout.shape[-1])
                answer = torch.vmap(self._with)(each, rows[:, None])
        return answer.to(field.dtype).reshape(*leading, self.outputs)

    def linearised(self, field: Tensor, readout: Tensor | None) -> Backward:
        given = [field] if readout is None else [field, readout.expand(*field.shape[:-1], -1)]
        with torch.enable_grad():
            leaves = [x.detach().requires_grad_() for x in given]
            output = self.respond(leaves[0], None if readout is None else leaves[1])

        def backward(error: Tensor) -> tuple[Tensor, Tensor]:
            found: Sequence[Tensor]
            if output.requires_grad:
                error = error.to(output.dtype).expand_as(output)
                found = torch.autograd.grad(
                    output, leaves, error, retain_graph=True, materialize_grads=True
                )
            else:
                found = [torch.zeros_like(x) for x in given]
            return found[0], field[..., :0] if readout is None else found[1].to(field.dtype)

        return backward

    @cached_property
    def _traced(self) -> TracedValues:
        """The trace with the readout as a further input, so that it holds for any readout."""
        given = self.sample_fields
        if self.start is not None:
            made_up = np.random.default_rng(1).standard_normal((len(given), len(self.start)))
            given = torch.cat([given, torch.from_numpy(made_up).to(given)], 1)

        def answer(x: Tensor) -> Tensor:
            readout = None if self.start is None else x[:, self.units :]
            return self.respond(x[:, : self.units], readout)

        with torch.no_grad():
            return trace_values(answer, given)

    @property
    def sample_answers(self) -> Tensor:
        """Its answers to made-up fields and readouts. Checkpoints hold them."""
        return self._traced.answer

    def is_classifier(self, readout: Tensor | None, may_change: bool = False) -> bool:
        return self._traced.values is not None and self._traced.values <= SIGNS

    def may_give_signs(self, readout: Tensor | None) -> bool:
        return are_signs(self.sample_answers)

    def jumps_at_zero(self, readout: Tensor | None) -> bool:
        # A bias that is 0 puts a jump there.
        readouts = [None] if readout is None else [readout, 0 * readout]
        answers = (self.respond(1e-100 * self.sample_fields, x) for x in readouts)
        return any(bool(((x - x[0]).abs() > 1e-12 * x.abs() + 1e-20).any()) for x in answers)

    def is_same(self, other: Head) -> bool:
        if self is other or not isinstance(other, ModuleHead):
            return self is other
        ours = self._traced.signature
        return ours is not None and ours == other._traced.signature
