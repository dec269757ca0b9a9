"""Torch's basic (ATen) elementwise operations, written in primitives.

They give torch's answers at 0, inf and NaN too. The parameters of an entry of `OPERATIONS` are
named as in the operation's schema, and `dtype` is that of its result. An entry returns None for
arguments that it does not cover.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .symbols import Symbol, copysign, fmod, primitive, rint, single, trunc, where

exp, expm1, log, log1p, sqrt = map(primitive, ("exp", "expm1", "log", "log1p", "sqrt"))
erfc, tanh, power, maximum, minimum = map(primitive, ("erfc", "tanh", "pow", "maximum", "minimum"))

_INF = float("inf")
_GELU_SLOPE, _GELU_CUBIC = 0.7978845608028654, 0.044715  # of its approximation by tanh
_SAME_NAME = "sqrt exp exp2 expm1 log log1p log2 log10 floor ceil trunc erf erfc"
_SAME_NAME += " sin cos tan asin acos atan sinh cosh tanh atanh"
_SAME_NAME_OF_TWO = "atan2 hypot fmod copysign maximum minimum"


def _of_self(name: str) -> Callable[..., Symbol]:
    return lambda self: primitive(name)(self)


def _of_both(name: str) -> Callable[..., Symbol]:
    return lambda self, other: primitive(name)(self, other)


def _scaled(alpha: Symbol, value: Symbol) -> Symbol:
    return value if alpha.literal == 1 else alpha * value


def _add(self: Symbol, other: Symbol, alpha: Symbol, dtype: torch.dtype) -> Symbol:
    return _or(self, other) if dtype == torch.bool else self + _scaled(alpha, other)


def _div(
    self: Symbol, other: Symbol, dtype: torch.dtype, rounding_mode: str | None = None
) -> Symbol:
    if rounding_mode == "floor":
        return self // other
    if rounding_mode == "trunc":  # in float32, 1 / 0.1 is first rounded up to 10
        return trunc(single(self / other) if dtype == torch.float32 else self / other)
    return self / other


def _pow(self: Symbol, exponent: Symbol, dtype: torch.dtype) -> Symbol | None:
    times = exponent.literal
    if not dtype.is_floating_point:
        return _integer_power(self, exponent)
    special: dict[Any, Callable[[], Symbol]] = {
        1: lambda: self,
        2: lambda: self * self,
        3: lambda: self * self * self,
        4: lambda: (square := self * self) * square,
        0.5: lambda: sqrt(self),
        -0.5: lambda: 1.0 / sqrt(self),
        -1: lambda: 1.0 / self,
        -2: lambda: 1.0 / (self * self),
    }
    return special[times]() if times in special else power(self, exponent)


def _integer_power(base: Symbol, exponent: Symbol) -> Symbol | None:
    """A power of integers as in torch, where most negative powers are 0 and large ones wrap."""
    if base.literal in (1, -1):
        return where(fmod(exponent, 2.0) == 0.0, 1.0, base)
    if base.literal == 2:
        beyond = where(exponent == 63.0, -(2**63), 0.0)
        return where((exponent >= 0.0) * (exponent < 63.0), power(base, exponent), beyond)
    if exponent.literal is None:
        return None
    result = base.build.constant(np.ones(base.slots.shape))
    for digit in f"{int(exponent.literal):b}":
        result = result * result * base if digit == "1" else result * result
    return result


def _clamp(self: Symbol, min: Symbol | None, max: Symbol | None) -> Symbol:
    raised = self if min is None else maximum(self, min)
    return raised if max is None else minimum(raised, max)


def _nan_to_num(self: Symbol, nan: Any, posinf: Any, neginf: Any, dtype: torch.dtype) -> Symbol:
    if not dtype.is_floating_point:
        return self
    largest = torch.finfo(dtype).max
    finite = where(self == _INF, largest if posinf is None else posinf, self)
    finite = where(self == -_INF, -largest if neginf is None else neginf, finite)
    return where(self != self, 0.0 if nan is None else nan, finite)


def _lerp(self: Symbol, end: Symbol, weight: Symbol) -> Symbol:
    gap = end - self
    return where(abs(weight) < 0.5, self + weight * gap, end - gap * (1.0 - weight))


def _huber(self: Symbol, target: Symbol, delta: Symbol) -> Symbol:
    gap = abs(self - target)
    return where(gap < delta, 0.5 * gap * gap, delta * (gap - 0.5 * delta))


def _smooth_l1_backward(grad_output: Symbol, self: Symbol, target: Symbol, beta: Symbol) -> Symbol:
    gap = self - target
    return grad_output * where(gap <= -beta, -1.0, where(gap >= beta, 1.0, gap / beta))


def _weighted(loss: Symbol, weight: Symbol | None) -> Symbol:
    return loss if weight is None else loss * weight


def _if_probability(p: Symbol, value: Symbol) -> Symbol:
    """`value`, or NaN where torch would raise because `p` is not between 0 and 1."""
    return value + 0.0 * sqrt(p * (1.0 - p))  # a comparison would look like a jump to the theory


def _cross_entropy(self: Symbol, target: Symbol, weight: Symbol | None) -> Symbol:
    loss = (target - 1.0) * maximum(log1p(-self), -100.0) - target * maximum(log(self), -100.0)
    return _if_probability(target, _weighted(loss, weight))


def _cross_entropy_backward(
    grad_output: Symbol, self: Symbol, target: Symbol, weight: Symbol | None
) -> Symbol:
    least = float(np.float32(1e-12))  # as torch rounds it
    grad = _weighted(grad_output * (self - target) / maximum((1.0 - self) * self, least), weight)
    return _if_probability(self, _if_probability(target, grad))


def _cross_entropy_of_logits(
    self: Symbol, target: Symbol, weight: Symbol | None, pos_weight: Symbol | None
) -> Symbol:
    factor = None if pos_weight is None else (pos_weight - 1.0) * target + 1.0
    return _weighted((1.0 - target) * self - _weighted(_log_sigmoid(self), factor), weight)


def _soft_margin_backward(grad_output: Symbol, self: Symbol, target: Symbol) -> Symbol:
    odds = exp(-target * self)
    return -target * odds / (odds + 1.0) * grad_output


def _logaddexp(self: Symbol, other: Symbol) -> Symbol:
    gap = where(self == other, 0.0, abs(self - other))  # inf − inf would be NaN
    return maximum(self, other) + log1p(exp(-gap))


def _round(self: Symbol, decimals: Symbol | None) -> Symbol:
    digits = 0 if decimals is None else decimals.literal or 0
    if not digits:
        return rint(self)
    scale = 10.0 ** abs(digits)
    return rint(self * scale) / scale if digits > 0 else rint(self / scale) * scale


def _sign(self: Symbol) -> Symbol:
    return where(self < 0.0, -1.0, self > 0.0)


def _and(self: Symbol, other: Symbol) -> Symbol:
    return (self != 0.0) * (other != 0.0)


def _or(self: Symbol, other: Symbol) -> Symbol:
    return where(self, 1.0, other != 0.0)


def _xor(self: Symbol, other: Symbol) -> Symbol:
    return (self != 0.0) != (other != 0.0)


def _on_truth(logic: Callable[..., Symbol]) -> Callable[..., Symbol | None]:
    return lambda self, other, dtype: logic(self, other) if dtype == torch.bool else None


def sigmoid(self: Symbol) -> Symbol:
    return 1.0 / (1.0 + exp(-self))


def _normal_cdf(self: Symbol) -> Symbol:
    return 0.5 * erfc(-0.7071067811865476 * self)


def _log_sigmoid(self: Symbol) -> Symbol:
    return minimum(self, 0.0) - log1p(exp(-abs(self)))


def _gelu_tanh(x: Symbol) -> Symbol:
    return tanh(_GELU_SLOPE * (x + _GELU_CUBIC * x * x * x))


def _gelu(self: Symbol, approximate: str) -> Symbol:
    return self * (_normal_cdf(self) if approximate == "none" else 0.5 * (1.0 + _gelu_tanh(self)))


def _gelu_backward(grad_output: Symbol, self: Symbol, approximate: str) -> Symbol:
    if approximate == "none":
        density = 0.3989422804014327 * exp(-0.5 * self * self)
        return grad_output * (_normal_cdf(self) + self * density)
    gate, inner = _gelu_tanh(self), _GELU_SLOPE * (1.0 + 3 * _GELU_CUBIC * self * self)
    return grad_output * 0.5 * (1.0 + gate + self * (1.0 - gate * gate) * inner)


def _mish_backward(grad_output: Symbol, self: Symbol) -> Symbol:
    gate = tanh(log1p(exp(self)))
    return grad_output * (gate + self * sigmoid(self) * (1.0 - gate * gate))


def _elu_backward(
    grad_output: Symbol,
    alpha: Symbol,
    scale: Symbol,
    input_scale: Symbol,
    is_result: Symbol,
    self_or_result: Symbol,
) -> Symbol:
    x = self_or_result
    below = x / scale + alpha if is_result.literal else alpha * exp(input_scale * x)
    return grad_output * scale * where(x <= 0.0, input_scale * below, 1.0)


OPERATIONS: dict[str, Callable[..., Symbol | None]] = {
    **{name: _of_self(name) for name in _SAME_NAME.split()},
    **{name: _of_both(name) for name in _SAME_NAME_OF_TWO.split()},
    "add": _add,
    "sub": lambda self, other, alpha: self - _scaled(alpha, other),
    "rsub": lambda self, other, alpha: other - _scaled(alpha, self),
    "mul": lambda self, other: self * other,
    "div": _div,
    "floor_divide": lambda self, other: self // other,
    "remainder": lambda self, other: self % other,
    "pow": _pow,
    "neg": lambda self: -self,
    "abs": lambda self: abs(self),
    "reciprocal": lambda self: 1.0 / self,
    "rsqrt": lambda self: 1.0 / sqrt(self),
    "sign": _sign,
    "sgn": _sign,
    "round": lambda self, decimals=None: _round(self, decimals),
    "addcmul": lambda self, tensor1, tensor2, value: self + value * tensor1 * tensor2,
    "addcdiv": lambda self, tensor1, tensor2, value: self + value * tensor1 / tensor2,
    "lerp": _lerp,
    "xlogy": lambda self, other: where((self == 0.0) * (other == other), 0.0, self * log(other)),
    "logaddexp": _logaddexp,
    "special_erfcx": _of_self("erfcx"),
    "special_ndtr": _normal_cdf,
    "special_log_ndtr": _of_self("log_ndtr"),
    # Choices
    "lt": lambda self, other: self < other,
    "le": lambda self, other: self <= other,
    "gt": lambda self, other: self > other,
    "ge": lambda self, other: self >= other,
    "eq": lambda self, other: self == other,
    "ne": lambda self, other: self != other,
    "isnan": lambda self: self != self,
    "isinf": lambda self: abs(self) == _INF,
    "where": lambda condition, self, other: where(condition, self, other),
    "masked_fill": lambda self, mask, value: where(mask, value, self),
    "heaviside": lambda self, values: where(self == 0.0, values, self > 0.0),
    "threshold": lambda self, threshold, value: where(self <= threshold, value, self),
    "fmax": lambda self, other: where((self < other) + (self != self), other, self),
    "fmin": lambda self, other: where((other < self) + (self != self), other, self),
    "signbit": lambda self: copysign(1.0, self) < 0.0,
    "frac": lambda self: self - trunc(self),
    "clamp": _clamp,
    "clamp_min": lambda self, min: maximum(self, min),
    "clamp_max": lambda self, max: minimum(self, max),
    "nan_to_num": _nan_to_num,
    "logical_not": lambda self: self == 0.0,
    "logical_and": _and,
    "logical_or": _or,
    "logical_xor": _xor,
    "bitwise_not": lambda self, dtype: self == 0.0 if dtype == torch.bool else None,
    "bitwise_and": _on_truth(_and),
    "bitwise_or": _on_truth(_or),
    "bitwise_xor": _on_truth(_xor),
    # Activations
    "relu": lambda self: where(self < 0.0, 0.0, self),
    "leaky_relu": lambda self, negative_slope: where(self > 0.0, self, negative_slope * self),
    "hardtanh": lambda self, min_val, max_val: _clamp(self, min_val, max_val),
    "elu": lambda self, alpha, scale, input_scale: (
        scale * where(self > 0.0, self, alpha * expm1(input_scale * self))
    ),
    "celu": lambda self, alpha: where(self > 0.0, self, alpha * expm1(self / alpha)),
    "_prelu_kernel": lambda self, weight: where(self > 0.0, self, weight * self),
    "hardshrink": lambda self, lambd: where(abs(self) <= lambd, 0.0, self),
    "softshrink": lambda self, lambd: where(abs(self) <= lambd, 0.0, self - copysign(lambd, self)),
    "hardsigmoid": lambda self: minimum(maximum(self + 3.0, 0.0), 6.0) / 6.0,
    "hardswish": lambda self: self * minimum(maximum(self + 3.0, 0.0), 6.0) / 6.0,
    "sigmoid": sigmoid,
    "silu": lambda self: self * sigmoid(self),
    "gelu": _gelu,
    "mish": lambda self: self * tanh(log1p(exp(self))),
    "softplus": lambda self, beta, threshold: where(
        beta * self > threshold, self, log1p(exp(beta * self)) / beta
    ),
    "log_sigmoid_forward": _log_sigmoid,
    # Their slopes, which autograd computes
    "tanh_backward": lambda grad_output, output: grad_output * (1.0 - output * output),
    "sigmoid_backward": lambda grad_output, output: grad_output * output * (1.0 - output),
    "threshold_backward": lambda grad_output, self, threshold: where(
        self <= threshold, 0.0, grad_output
    ),
    "hardtanh_backward": lambda grad_output, self, min_val, max_val: where(
        (self <= min_val) + (self >= max_val), 0.0, grad_output
    ),
    "leaky_relu_backward": lambda grad_output, self, negative_slope: (
        grad_output * where(self > 0.0, 1.0, negative_slope)
    ),
    "hardshrink_backward": lambda grad_out, self, lambd: where(abs(self) <= lambd, 0.0, grad_out),
    "softshrink_backward": lambda grad_output, self, lambd: where(
        abs(self) <= lambd, 0.0, grad_output
    ),
    "hardsigmoid_backward": lambda grad_output, self: where(  # torch rounds 1/6 to float32
        abs(self) < 3.0, grad_output * 0.1666666716337204, 0.0
    ),
    "mish_backward": _mish_backward,
    "hardswish_backward": lambda grad_output, self: where(
        self <= -3.0, 0.0, where(self < 3.0, grad_output * (self / 3.0 + 0.5), grad_output)
    ),
    "elu_backward": _elu_backward,
    "silu_backward": lambda grad_output, self: (
        grad_output * (1.0 + self / (1.0 + exp(self))) * sigmoid(self)
    ),
    "gelu_backward": _gelu_backward,
    "softplus_backward": lambda grad_output, self, beta, threshold: (
        grad_output / where(beta * self > threshold, 1.0, 1.0 + exp(-beta * self))
    ),
    "log_sigmoid_backward": lambda grad_output, self: grad_output / (1.0 + exp(self)),
    # Losses without a reduction, and their slopes
    "mse_loss": lambda self, target: (gap := self - target) * gap,
    "mse_loss_backward": lambda grad_output, self, target: 2.0 * (self - target) * grad_output,
    "huber_loss": _huber,
    "huber_loss_backward": lambda grad_output, self, target, delta: (
        grad_output * _clamp(self - target, -delta, delta)
    ),
    "smooth_l1_loss": lambda self, target, beta: (
        _huber(self, target, beta) / beta if beta.literal else None
    ),
    "smooth_l1_loss_backward": _smooth_l1_backward,
    "binary_cross_entropy": _cross_entropy,
    "binary_cross_entropy_backward": _cross_entropy_backward,
    "binary_cross_entropy_with_logits": _cross_entropy_of_logits,
    "soft_margin_loss": lambda self, target: log1p(exp(-target * self)),
    "soft_margin_loss_backward": _soft_margin_backward,
}
