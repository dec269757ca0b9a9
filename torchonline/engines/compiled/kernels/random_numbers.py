"""Counter-based random numbers: each is a pure function of seed, replica, example and position.

An example's key starts a SplitMix64 sequence, whose words become normals and uniforms. The
functions have no branches on their common path, so that loops over them vectorise.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy import float32, float64, int32, uint32, uint64

GOLDEN = uint64(0x9E3779B97F4A7C15)


def _fit(function: Callable, top: float, degree: int) -> tuple[np.float32, ...]:
    series = np.polynomial.Chebyshev.interpolate(function, degree, [0, top])
    return tuple(series.convert(kind=np.polynomial.Polynomial).coef.astype(float32))


# −2 ln m = s · _LOG(s²) for s = (m − 1)/(m + 1), and sin h = h · _SINE(h²), to float32 accuracy.
_LOG = _fit(lambda x: -4 * np.arctanh(np.sqrt(x)) / np.sqrt(x), 0.0295, 3)
_SINE = _fit(lambda x: np.sinc(np.sqrt(x) / np.pi), (math.pi / 4) ** 2, 3)
_COSINE = _fit(lambda x: np.cos(np.sqrt(x)), (math.pi / 4) ** 2, 3)


def mix(z: uint64) -> uint64:
    z = (z ^ (z >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> uint64(27))) * uint64(0x94D049BB133111EB)
    return z ^ (z >> uint64(31))


def word(key: uint64, position: int) -> uint64:
    """Word `position` of the stream `key`. It serves as the key of another stream too."""
    return mix(key + uint64(position + 1) * GOLDEN)


def uniform(bits: uint64) -> float:
    """Strictly between 0 and 1, from the top 52 bits."""
    between_1_and_2 = uint64((bits >> uint64(12)) | uint64(0x3FF << 52)).view(float64)
    return between_1_and_2 - (1.0 - 2.0**-53)


def cubic(x: float32, c: tuple[float32, ...]) -> float32:
    return c[0] + x * (c[1] + x * (c[2] + x * c[3]))


def normal_pair(bits: uint64) -> tuple[float32, float32]:
    """Two independent normals by Box and Muller, in float32. They reach 6.6 deviations."""
    high, low = uint32(bits >> uint64(32)), uint32(bits)
    u = float32(int32(high >> uint32(1))) * float32(2.0**-31) + float32(2.0**-32)
    # u = 2^exponent · m, with m within a factor √2 of 1.
    u_bits = float32(u).view(int32)
    exponent = int32(int32(u_bits - int32(0x3F3504F3)) >> int32(23))
    m = int32(u_bits - int32(exponent << int32(23))).view(float32)
    s = (m - float32(1)) / (m + float32(1))
    radius = float32(
        math.sqrt(float32(exponent) * float32(-2 * math.log(2)) + s * cubic(s * s, _LOG))
    )

    # A uniform angle within ±π/4 of an axis; the two spare bits choose the axis.
    h = float32(int32(low)) * float32(math.pi / 4 * 2.0**-31)
    radius = uint32(float32(radius).view(uint32) ^ uint32(high << uint32(31))).view(float32)
    along, across = radius * cubic(h * h, _COSINE), radius * h * cubic(h * h, _SINE)
    swapped = int32(low << uint32(31)) < 0
    return (across if swapped else along), (along if swapped else across)


def chi_square_attempt(normal: float, key: uint64, freedom: int) -> float:
    """Marsaglia and Tsang's proposal if a squeeze accepts it, as it nearly always does, or −1."""
    d = freedom / 2 - 1 / 3
    w = 1.0 + normal * (1.0 / math.sqrt(9 * d))
    accepted = (1.0 - uniform(key)) * (108 * d) * (w if w < 1.0 else 1.0) > (normal * normal) ** 2
    return 2 * d * w * w * w if accepted and freedom > 1 else -1.0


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
