"""The other functions that generated rules call, made of primitives and free of branches."""

import math

import numpy as np
import scipy.special

from .primitives import Value, exp, fabs, floor, fma, fmod, log, log1p, where

# (1 + 2x) erfcx(x) is nearly constant, and smooth in y = (x − c)/(x + c) over all x ≥ 0.
_CENTRE = 3.75


def _fit_erfcx() -> tuple[float, ...]:
    def scaled(y: Value) -> Value:
        x = _CENTRE * (1 + y) / (1 - y)
        return (1 + 2 * x) * scipy.special.erfcx(x)

    chebyshev = np.polynomial.chebyshev
    return tuple(chebyshev.cheb2poly(chebyshev.chebinterpolate(scaled, 21))[::-1].tolist())


_ERFCX = _fit_erfcx()
_ERF_NEAR_ZERO = tuple(
    2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(5, -1, -1)
)
_TANH_NEAR_ZERO = (62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1.0)


def polynomial(x: Value, coefficients: tuple[float, ...]) -> Value:
    """Horner's rule; the highest power comes first."""
    total = fma(x, coefficients[0], coefficients[1])
    for index in range(2, len(coefficients)):
        total = fma(total, x, coefficients[index])
    return total


def maximum(a: Value, b: Value) -> Value:
    """NaN if either is, as in torch."""
    return where(a > b, a, where(a != a, a, b))


def minimum(a: Value, b: Value) -> Value:
    return where(a < b, a, where(a != a, a, b))


def truncate(x: Value) -> Value:
    return where(x < 0.0, -floor(-x), floor(x))


def remainder(a: Value, b: Value) -> Value:
    """With b's sign, as in torch. a − b floor(a/b) would dip below 0, as at 0.5 % 0.1."""
    rest = fmod(a, b)
    return where(rest * b < 0.0, rest + b, rest)


def floor_divide(a: Value, b: Value) -> Value:
    return floor((a - remainder(a, b)) / b + 0.5)


def nearest(x: Value) -> Value:
    """Halves go to the even neighbour."""
    up = floor(x + 0.5)
    return where(up - x == 0.5, 2.0 * floor(0.5 * up), up)


def tanh(x: Value) -> Value:
    decay = exp(-2.0 * fabs(x))
    size = (1.0 - decay) / (1.0 + decay)
    return where(
        fabs(x) < 0.03, x * polynomial(x * x, _TANH_NEAR_ZERO), where(x < 0.0, -size, size)
    )


def erfcx_of_size(x: Value) -> Value:
    """erfcx(|x|)."""
    size = fabs(x)
    return polynomial(1.0 - 2 * _CENTRE / (size + _CENTRE), _ERFCX) / fma(size, 2.0, 1.0)


def erfcx(x: Value) -> Value:
    tail = erfcx_of_size(x)
    return where(x < 0.0, 2.0 * exp(x * x) - tail, tail)


def erfc(x: Value) -> Value:
    tail = exp(-x * x) * erfcx_of_size(x)
    return where(x < 0.0, 2.0 - tail, tail)


def erf(x: Value) -> Value:
    size = 1.0 - exp(-x * x) * erfcx_of_size(x)
    return where(fabs(x) < 0.1, x * polynomial(x * x, _ERF_NEAR_ZERO), where(x < 0.0, -size, size))


def log_ndtr(x: Value) -> Value:
    tail, exponent = 0.5 * erfcx_of_size(0.7071067811865476 * x), -0.5 * x * x
    return where(x < 0.0, log(tail) + exponent, log1p(-tail * exp(exponent)))
