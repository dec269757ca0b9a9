"""Counter-based random numbers: each is a pure function of seed, replica, example and position.

An example's key starts a SplitMix64 sequence, whose words become normals and uniforms.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache

import numpy as np

from ..._support.seeds import stream_key
from ...compiler.code import Code, Index, Variable
from ...compiler.lanes import F32, F64, I32, Lanes, constant, fma, library, sqrt, where
from ...compiler.primitives import polynomial

GOLDEN = 0x9E3779B97F4A7C15
_MANY_WORDS = 10
_ROOT_HALF = 0x3F3504F3  # the bits of √½ as a float32


def replica_streams(seed: int, engine: str, count: int) -> np.ndarray:
    """The key of each replica's stream, which does not depend on how many there are."""
    z = np.uint64(stream_key(seed, engine)) + np.arange(count, dtype=np.uint64)
    for shift, factor in ((33, 0xFF51AFD7ED558CCD), (33, 0xC4CEB9FE1A85EC53)):
        z = (z ^ (z >> np.uint64(shift))) * np.uint64(factor)
    return z ^ (z >> np.uint64(33))


@cache
def _series() -> tuple[tuple[float, ...], ...]:
    """L, S and C, to float32 accuracy: −2 ln m = s L(s²) for s = (m − 1)/(m + 1), sin h = h S(h²)
    and cos h = C(h²).
    """

    def fit(function: Callable, top: float, degree: int) -> tuple[float, ...]:
        series = np.polynomial.Chebyshev.interpolate(function, degree, [0, top])
        return tuple(series.convert(kind=np.polynomial.Polynomial).coef[::-1])

    return (
        fit(lambda x: -4 * np.arctanh(np.sqrt(x)) / np.sqrt(x), 0.0295, 3),
        fit(lambda x: np.sinc(np.sqrt(x) / np.pi), (math.pi / 2) ** 2, 4),
        fit(lambda x: np.cos(np.sqrt(x)), (math.pi / 2) ** 2, 4),
    )


def mix(z: Lanes) -> Lanes:
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


def word(key: Lanes, position: Index) -> Lanes:
    """Word `position` of the stream `key`. It serves as the key of another stream too."""
    return mix(key + (position + 1) * GOLDEN)


def sfc64(a: Lanes, b: Lanes, c: Lanes, step: Index) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Doty-Humphrey's small fast counting generator: a word, and the next state."""
    bits = a + b + step
    return bits, b ^ (b >> 11), c + (c << 3), ((c << 24) | (c >> 40)) + bits


def words_of(code: Code, key: Lanes, count: Index) -> Iterator[tuple[Index, Lanes]]:
    """Each position with its word. Many come faster from a generator that the key seeds."""
    for _ in code.once_if(count < _MANY_WORDS):
        for position in code.loop(count):
            yield position, word(key, position)
    for _ in code.once_if(count >= _MANY_WORDS):
        a, b, c = (Variable(word(key, k)) for k in range(3))
        for position in code.loop(count):
            bits, a.value, b.value, c.value = sfc64(a.value, b.value, c.value, position + 1)
            yield position, bits


def uniform(bits: Lanes) -> Lanes:
    """Strictly between 0 and 1, from the top 52 bits."""
    return ((bits >> 12) | (0x3FF << 52)).bits_as(F64) - (1.0 - 2.0**-53)


def normal_pair(bits: Lanes) -> tuple[Lanes, Lanes]:
    """Two independent float32 normals, by Box and Muller. They reach 6.6 deviations."""
    return around_circle(radius((bits >> 32).to(I32)), bits.to(I32))


def radius(high: Lanes) -> Lanes:
    """±√(−2 ln u), for the uniform u in the lower 31 bits of a random int32, and its sign."""
    u = fma((high & (2**31 - 1)).to(F32), 2.0**-31, 2.0**-32)
    # u = 2^exponent · m, with m within a factor √2 of 1.
    offset = u.bits_as(I32) - _ROOT_HALF
    exponent, m = offset >> 23, ((offset & (2**23 - 1)) + _ROOT_HALF).bits_as(F32)
    s = (m - 1) / (m + 1)
    square = fma(exponent.to(F32), -2 * math.log(2), s * polynomial(s * s, _series()[0]))
    return (sqrt(square).bits_as(I32) ^ (high & 2**31)).bits_as(F32)


def around_circle(signed: Lanes, low: Lanes) -> tuple[Lanes, Lanes]:
    """The point at a `radius`, and at the angle in the right half plane of a random int32."""
    _, sine, cosine = _series()
    h = low.to(F32) * (math.pi / 2 * 2.0**-31)
    return signed * polynomial(h * h, cosine), signed * h * polynomial(h * h, sine)


class ChiSquare:
    """Marsaglia and Tsang's exact method. A normal makes the proposal, and a key the test."""

    def __init__(self, freedom: Lanes) -> None:
        self._is_one = freedom == 1
        self._d = freedom.to(F64) / 2 - 1 / 3
        self._spread = 1.0 / sqrt(9 * self._d)

    def attempt(self, normal: Lanes, key: Lanes) -> Lanes:
        """The proposal if a squeeze accepts it, as it nearly always does, or −1."""
        w, square = fma(normal, self._spread, 1.0), normal * normal
        room = (1.0 - uniform(key)) * where(w < 1.0, w, 1.0) * where(self._is_one, 0, 108 * self._d)
        return where(room > square * square, 2 * self._d * w * w * w, -1.0)

    def exactly(self, code: Code, first_normal: Lanes, first_key: Lanes) -> Lanes:
        """For one lane: the full test of the same proposal, then new ones until one passes."""
        normal, key, d = Variable(first_normal), Variable(first_key), self._d
        result = Variable(where(self._is_one, first_normal * first_normal, constant(code, -1, F64)))
        with code.repeat_while(lambda: result.value < 0.0):
            z, w = normal.value, 1.0 + normal.value * self._spread
            v, other = w * w * w, key.value ^ -1
            bound = z * z / 2 + d * (1 - v + library("log", v))  # NaN where v < 0
            result.value = where(library("log", uniform(key.value)) < bound, 2 * d * v, -1.0)
            normal.value, key.value = normal_pair(word(other, 0))[0], word(other, 1)
        return result.value
