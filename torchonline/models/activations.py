"""What a unit makes of its field, and the derivative of that."""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._support import arguments

Activation = str | Callable[[Tensor], Tensor]


def sgn(x: Tensor) -> Tensor:
    """+1 where x ≥ 0, otherwise −1. Unlike `torch.sign`, it lets a zero student answer."""
    signs = (x.sign() + 0.5).sign_()
    return signs if signs.dtype == x.dtype else signs.to(x.dtype)


_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sign": sgn,
    "linear": lambda u: u,
    "erf": lambda u: torch.erf(u * math.sqrt(0.5)),
    "relu": torch.relu,
}
_SLOPES: dict[str, Callable[[Tensor], Tensor]] = {
    "sign": torch.zeros_like,
    "linear": torch.ones_like,
    "erf": lambda u: math.sqrt(2 / math.pi) * torch.exp(-0.5 * u * u),
    "relu": lambda u: (u >= 0).to(u.dtype),
}


def activate(activation: Activation, field: Tensor) -> Tensor:
    if isinstance(activation, str):
        return _FUNCTIONS[activation](field)
    return activation(field.clone())  # it may work in place, as nn.ReLU(inplace=True) does


def activation_slope(activation: Activation, field: Tensor) -> Tensor:
    if isinstance(activation, str):
        return _SLOPES[activation](field)
    with torch.enable_grad():
        leaf = field.detach().requires_grad_()
        value = activate(activation, leaf)
        if not value.requires_grad:
            return torch.zeros_like(field)
        return torch.autograd.grad(value, leaf, torch.ones_like(value))[0]


def in_float64(activation: Activation) -> Activation:
    """A float64 copy of a module such as PReLU, which would refuse fields of another dtype."""
    has_tensors = isinstance(activation, torch.nn.Module) and activation.state_dict()
    return copy.deepcopy(activation).double().requires_grad_(False) if has_tensors else activation  # type: ignore[union-attr]


def check_activation(name: str, activation: Any, device: torch.device) -> Activation:
    if not callable(activation):
        others = "an elementwise function such as torch.tanh"
        return arguments.choice(name, activation, list(_FUNCTIONS), others)
    if activation is sgn:
        return "sign"
    if isinstance(activation, type):
        raise TypeError(f"{name} is the class {activation.__name__}; pass {activation.__name__}().")
    if isinstance(activation, np.ufunc):
        raise TypeError(f"{name} is {activation}, which is for NumPy; use torch's, as torch.tanh.")
    fields = torch.linspace(-3, 3, 35, dtype=torch.float64, device=device).reshape(7, 5)
    together = activate(in_float64(activation), fields)
    if not isinstance(together, Tensor) or together.shape != fields.shape:
        raise ValueError(
            f"{name} must return a tensor of its argument's shape; {activation} does not."
        )
    if not together.is_floating_point() or not together.isfinite().all():
        raise ValueError(f"{name} must return finite floats, never NaN; {activation} does not.")
    apart = activate(in_float64(activation), fields[2:4, 1:4])
    if not torch.allclose(together[2:4, 1:4], apart):
        raise ValueError(
            f"{name} must be pure and elementwise, but what {activation} gives for one field "
            "depends on the other fields or on chance. Pass a softmax or a layer as head=."
        )
    return activation
