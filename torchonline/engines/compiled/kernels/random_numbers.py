"""Counter-based random numbers: each is a pure function of seed, replica, example and position.

An example's key starts a SplitMix64 sequence, whose words become normals and uniforms. All but
the last function take lanes as well as plain numbers.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy import float32, float64, int32, uint64

from .primitives import (
    Value,
    as_single,
    bits_of,
    double_from_bits,
    fma,
    low_half,
    single_from_bits,
    sqrt,
    where,
)

GOLDEN = uint64(0x9E3779B97F4A7C15)


def _fit(function: Callable, top: float, degree: int) -> tuple[np.float32, ...]:
    series = np.polynomial.Chebyshev.interpolate(function, degree, [0, top])
    return tuple(series.convert(kind=np.polynomial.Polynomial).coef.astype(float32))


# −2 ln m = s · _LOG(s²) for s = (m − 1)/(m + 1), and sin h = h · _SINE(h²), to float32 accuracy.
_LOG = _fit(lambda x: -4 * np.arctanh(np.sqrt(x)) / np.sqrt(x), 0.0295, 3)
_SINE = _fit(lambda x: np.sinc(np.sqrt(x) / np.pi), (math.pi / 2) ** 2, 4)
_COSINE = _fit(lambda x: np.cos(np.sqrt(x)), (math.pi / 2) ** 2, 4)
_ROOT_HALF = int32(0x3F3504F3)  # the bits of √½
_PER_EXPONENT = float32(-2 * math.log(2))  # out here, or CUDA would compute it at every call


def mix(z: Value) -> Value:
    z = (z ^ (z >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> uint64(27))) * uint64(0x94D049BB133111EB)
    return z ^ (z >> uint64(31))


def word(key: Value, position: int) -> Value:
    """Word `position` of the stream `key`. It serves as the key of another stream too."""
    return mix(key + uint64(position + 1) * GOLDEN)


def sfc64(a: Value, b: Value, c: Value, step: uint64) -> tuple[Value, Value, Value, Value]:
    """Doty-Humphrey's small fast counting generator: a word, and the next state."""
    bits = a + b + step
    rotated = (c << uint64(24)) | (c >> uint64(40))
    return bits, b ^ (b >> uint64(11)), c + (c << uint64(3)), rotated + bits


def uniform(bits: Value) -> Value:
    """Strictly between 0 and 1, from the top 52 bits."""
    return double_from_bits((bits >> uint64(12)) | uint64(0x3FF << 52)) - (1.0 - 2.0**-53)


def quartic(x: Value, c: tuple[float32, ...]) -> Value:
    return fma(fma(fma(fma(x, c[4], c[3]), x, c[2]), x, c[1]), x, c[0])


def normal_pair(bits: Value) -> tuple[Value, Value]:
    """Two independent float32 normals, by Box and Muller. They reach 6.6 deviations."""
    high = low_half(bits >> uint64(32))
    return around_circle(squared_radius(high), high, low_half(bits))


def squared_radius(high: Value) -> Value:
    """−2 ln u, for the uniform u in the lower 31 bits of a random int32."""
    u = fma(as_single(high & int32(2**31 - 1)), float32(2.0**-31), float32(2.0**-32))
    # u = 2^exponent · m, with m within a factor √2 of 1.
    offset = bits_of(u) - _ROOT_HALF
    exponent, m = offset >> int32(23), single_from_bits((offset & int32(2**23 - 1)) + _ROOT_HALF)
    s = (m - float32(1)) / (m + float32(1))
    s2 = s * s
    of_m = s * fma(fma(fma(s2, _LOG[3], _LOG[2]), s2, _LOG[1]), s2, _LOG[0])
    return fma(as_single(exponent), _PER_EXPONENT, of_m)


def around_circle(square: Value, high: Value, low: Value) -> tuple[Value, Value]:
    """`low` is an angle in the right half plane; the spare bit of `high` mirrors the point."""
    h = as_single(low) * float32(math.pi / 2 * 2.0**-31)
    radius = single_from_bits(bits_of(sqrt(square)) ^ (high & int32(-(2**31))))
    return radius * quartic(h * h, _COSINE), radius * h * quartic(h * h, _SINE)


def chi_square_attempt(normal: Value, key: Value, freedom: int) -> Value:
    """Marsaglia and Tsang's proposal if a squeeze accepts it, as it nearly always does, or −1."""
    d = freedom / 2 - 1 / 3
    w, square = fma(normal, 1.0 / math.sqrt(9 * d), 1.0), normal * normal
    room = (1.0 - uniform(key)) * where(w < 1.0, w, 1.0) * (108 * d if freedom > 1 else 0.0)
    return where(room > square * square, 2 * d * w * w * w, -1.0)


def chi_square_exactly(normal: float, key: uint64, freedom: int) -> float:
    """The full test of the same proposal, then new proposals until one passes."""
    if freedom == 1:
        return normal * normal
    d = freedom / 2 - 1 / 3
    while True:
        w = 1.0 + normal * (1.0 / math.sqrt(9 * d))
        v = w * w * w
        if v > 0 and math.log(uniform(key)) < normal * normal / 2 + d * (1 - v + math.log(v)):
            return 2 * d * v
        normal, key = float64(normal_pair(word(~key, 0))[0]), word(~key, 1)
