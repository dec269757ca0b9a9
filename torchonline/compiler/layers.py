"""The ATen operations of torch's layers and losses that are not elementwise, with their gradients.

The parameters of an entry of `LAYERS` are named as in the operation's schema. Tensors come as
symbols, and all else as it is. An entry returns the operation's first results. It leaves out those
that are sums over the batch, such as a reduced loss, since no rule may use them.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .operations import exp, maximum, sigmoid, sqrt
from .reductions import entry_at, product
from .symbols import Symbol, where


def _add_product(self: Symbol, beta: float, alpha: float, left: Symbol, right: Symbol) -> Any:
    total = product(left, right)
    total = total if alpha == 1 else total.build.constant(alpha) * total
    if beta == 0:
        return [total]
    return [(self if beta == 1 else self.build.constant(beta) * self) + total]


def _sum_along(x: Symbol, dim: int) -> Symbol:
    return x.moved(dim, -1).fold("add")[..., None].moved(-1, dim)


def _mean(x: Symbol) -> Symbol:
    return _sum_along(x, -1) / x.slots.shape[-1]


def _by_channel(values: Symbol, like: Symbol) -> Symbol:
    """One number for each channel, in a shape that broadcasts along axis 1 of `like`."""
    return values.reshaped(-1, *[1] * (like.slots.ndim - 2))


def _affine(x: Symbol, weight: Symbol | None, bias: Symbol | None, shaped: Callable) -> Symbol:
    x = x if weight is None else x * shaped(weight)
    return x if bias is None else x + shaped(bias)


def _normalised(groups: Symbol, eps: float) -> list[Symbol]:
    """`groups` with mean 0 and variance 1 along the last axis, its mean, and 1 / its deviation."""
    centred = groups - (mean := _mean(groups))
    rstd = 1.0 / sqrt(_mean(centred * centred) + groups.build.constant(eps))
    return [centred * rstd, mean, rstd]


def _normalised_backward(grad: Symbol, input: Symbol, mean: Symbol, rstd: Symbol) -> Symbol:
    grad, input, mean, rstd = (x.reshaped(mean.slots.size, -1) for x in (grad, input, mean, rstd))
    normal = (input - mean) * rstd
    return rstd * (grad - _mean(grad) - normal * _mean(grad * normal))


def _layer_norm(input: Symbol, normalized_shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    normal, *moments = _normalised(input.reshaped(-1, math.prod(normalized_shape)), eps)
    return [_affine(normal, weight, bias, lambda x: x.reshaped(-1)), *moments]


def _layer_norm_backward(
    grad_out: Symbol, input: Symbol, mean: Symbol, rstd: Symbol, weight: Any, output_mask: Any
) -> list[Symbol]:
    grad = grad_out if weight is None else grad_out * weight
    return [_normalised_backward(grad, input, mean, rstd)] * output_mask[0]


def _group_norm(input: Symbol, weight: Any, bias: Any, N: int, group: int, eps: float) -> Any:
    normal, *moments = _normalised(input.reshaped(N * group, -1), eps)
    shaped = partial(_by_channel, like=input)
    return [_affine(normal.reshaped(*input.slots.shape), weight, bias, shaped), *moments]


def _group_norm_backward(
    grad_out: Symbol, input: Symbol, mean: Symbol, rstd: Symbol, weight: Any, output_mask: Any
) -> list[Symbol]:
    weight = None if weight is None else _by_channel(weight, input)
    return _layer_norm_backward(grad_out, input, mean, rstd, weight, output_mask)


def _batch_norm(
    input: Symbol,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Symbol,
    training: bool,
    eps: float,
) -> list[Symbol]:
    if training:
        return []
    shaped = partial(_by_channel, like=input)
    centred = input if running_mean is None else input - shaped(running_mean)
    deviation = sqrt(shaped(running_var) + input.build.constant(eps))
    return [_affine(centred / deviation, weight, bias, shaped)]


def _halves(x: Symbol, dim: int) -> list[Symbol]:
    return [Symbol(x.build, half) for half in np.split(x.slots, 2, dim)]


def _glu(self: Symbol, dim: int) -> list[Symbol]:
    value, gate = _halves(self, dim)
    return [value * sigmoid(gate)]


def _glu_backward(grad_output: Symbol, self: Symbol, dim: int) -> list[Symbol]:
    value, gate = _halves(self, dim)
    to_value = grad_output * (opening := sigmoid(gate))
    to_gate = to_value * value * (1.0 - opening)
    return [Symbol(self.build, np.concatenate([to_value.slots, to_gate.slots], dim))]


def _class_weight(scores: Symbol, target: Symbol, weight: Symbol | None) -> tuple[Symbol, Symbol]:
    """The target's weight, which is NaN if there is no such class, and which class it is."""
    count = scores.slots.shape[-1]
    own = 1.0 if weight is None else entry_at(weight, target)
    found = where((target >= 0.0) * (target < count), own, math.nan)
    return found[..., None], target[..., None] == scores.build.constant(np.arange(count))


def _nll_loss(self: Symbol, target: Symbol, weight: Any, reduction: int, ignore_index: int) -> Any:
    factor, _ = _class_weight(self, target, weight)
    loss = where(target == ignore_index, 0.0, -entry_at(self, target) * factor[..., 0])
    return [] if reduction else [loss]


def _nll_loss_backward(
    grad_output: Symbol,
    self: Symbol,
    target: Symbol,
    weight: Any,
    reduction: int,
    ignore_index: int,
) -> list[Symbol]:
    factor, is_target = _class_weight(self, target, weight)
    grad = where(is_target + (factor != factor), -factor * grad_output[..., None], 0.0)
    return [] if reduction else [where(target[..., None] == ignore_index, 0.0, grad)]


def _shortfalls(scores: Symbol, target: Symbol, margin: float, weight: Any) -> list[Symbol]:
    """By how much each other class is within the margin, the loss's factor, and the true class."""
    factor, is_target = _class_weight(scores, target, weight)
    gaps = scores.build.constant(margin) - entry_at(scores, target)[..., None] + scores
    return [where(is_target, 0.0, maximum(gaps, 0.0)), factor / scores.slots.shape[-1], is_target]


def _multi_margin_loss(
    self: Symbol, target: Symbol, p: float, margin: float, weight: Any, reduction: int
) -> list[Symbol]:
    gaps, factor, _ = _shortfalls(self, target, margin, weight)
    return [] if reduction else [(factor * (gaps if p == 1 else gaps * gaps)).fold("add")]


def _multi_margin_loss_backward(
    grad_output: Symbol,
    self: Symbol,
    target: Symbol,
    p: float,
    margin: float,
    weight: Any,
    reduction: int,
) -> list[Symbol]:
    gaps, factor, is_target = _shortfalls(self, target, margin, weight)
    slopes = factor * (gaps > 0.0 if p == 1 else 2.0 * gaps)
    grad = where(is_target, -_sum_along(slopes, -1), slopes) * grad_output[..., None]
    return [] if reduction else [grad]


LAYERS: dict[str, Callable[..., list[Symbol]]] = {
    "addmm": lambda self, mat1, mat2, beta, alpha: _add_product(self, beta, alpha, mat1, mat2),
    "addmv": lambda self, mat, vec, beta, alpha: _add_product(self, beta, alpha, mat, vec),
    "baddbmm": lambda self, batch1, batch2, beta, alpha: _add_product(
        self, beta, alpha, batch1, batch2
    ),
    "_softmax_backward_data": lambda grad_output, output, dim: [
        output * (grad_output - _sum_along(grad_output * output, dim))
    ],
    "_log_softmax_backward_data": lambda grad_output, output, dim: [
        grad_output - exp(output) * _sum_along(grad_output, dim)
    ],
    "_prelu_kernel_backward": lambda grad_output, self, weight: [
        where(self > 0.0, grad_output, weight * grad_output),
        where(self > 0.0, 0.0, self * grad_output),
    ],
    "glu": _glu,
    "glu_backward": _glu_backward,
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
    "native_group_norm": _group_norm,
    "native_group_norm_backward": _group_norm_backward,
    "native_batch_norm": _batch_norm,
    "native_batch_norm_backward": lambda grad_out, weight, running_var, train, eps, output_mask: (
        _batch_norm(grad_out, weight, None, None, running_var, train, eps) * output_mask[0]
    ),
    "nll_loss_forward": _nll_loss,
    "nll_loss_backward": _nll_loss_backward,
    "multi_margin_loss": _multi_margin_loss,
    "multi_margin_loss_backward": _multi_margin_loss_backward,
}
