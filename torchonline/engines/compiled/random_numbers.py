"""The kernels' random numbers. Each is a pure function of seed, replica, example and position.

An example's key starts a sequence of words, as in `hashing.py`, which become normals and uniforms.
On a CPU, the overlap engine draws them for several examples at once.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from ..._support.reproducibility import stream_key
from ...compiler import cpu
from ...compiler.code import Code, LoopVariable
from ...compiler.lanes import (
    F32,
    F64,
    I32,
    I64,
    Array,
    Index,
    Lanes,
    constant,
    fma,
    library,
    sqrt,
    where,
)
from ...compiler.primitives import polynomial
from ..hashing import GOLDEN, sfc64, word
from .spec import KernelSpec

_MANY_WORDS = 10
_ROOT_HALF = 0x3F3504F3  # the bits of √½ as a float32
BLOCK = 64  # the most examples × replicas whose random numbers are drawn together
_LANES_DRAWN, _GENERATORS = 32, 16
# The lanes of a block's words. AVX2 takes their halves apart in this order with one instruction.
_SWAPPED = [first + k for first in range(0, _LANES_DRAWN, 8) for k in (0, 1, 4, 5, 2, 3, 6, 7)]
_MANY_NUMBERS = 40  # with more for each example, a whole block would crowd the cache


def replica_streams(seed: int, engine: str, count: int) -> np.ndarray:
    """The key of each replica's stream, which does not depend on how many there are."""
    z = np.uint64(stream_key(seed, engine)) + np.arange(count, dtype=np.uint64)
    for shift, factor in ((33, 0xFF51AFD7ED558CCD), (33, 0xC4CEB9FE1A85EC53)):
        z = (z ^ (z >> np.uint64(shift))) * np.uint64(factor)
    return z ^ (z >> np.uint64(33))


@cache
def _series() -> tuple[tuple[float, ...], ...]:
    """The polynomials L, S and C for logarithm, sine and cosine, to float32 accuracy.

    −2 ln m = s L(s²) for s = (m − 1)/(m + 1), sin h = h S(h²), and cos h = C(h²).
    """

    def fit(function: Callable, top: float, degree: int) -> tuple[float, ...]:
        series = np.polynomial.Chebyshev.interpolate(function, degree, [0, top])
        return tuple(series.convert(kind=np.polynomial.Polynomial).coef[::-1])

    return (
        fit(lambda x: -4 * np.arctanh(np.sqrt(x)) / np.sqrt(x), 0.0295, 3),
        fit(lambda x: np.sinc(np.sqrt(x) / np.pi), (math.pi / 2) ** 2, 4),
        fit(lambda x: np.cos(np.sqrt(x)), (math.pi / 2) ** 2, 4),
    )


def words_of(code: Code, key: Lanes, count: Index) -> Iterator[tuple[Index, Lanes]]:
    """The first `count` words of `key`, with their positions. For many, SFC64 is faster."""
    for _ in code.once_if(count < _MANY_WORDS):
        for position in code.loop(count):
            yield position, word(key, position)
    for _ in code.once_if(count >= _MANY_WORDS):
        # As a loop, since wide 64-bit products are slow to compile.
        seeds = code.accumulate([key] * 3, 3, lambda k, _, *later: [*later, word(key, k)])
        a, b, c = map(LoopVariable, seeds)
        for position in code.loop(count):
            bits, a.value, b.value, c.value = sfc64(a.value, b.value, c.value, position + 1)
            yield position, bits


def uniform(bits: Lanes) -> Lanes:
    """A uniform number strictly between 0 and 1, from the top 52 bits."""
    return ((bits >> 12) | (0x3FF << 52)).bits_as(F64) - (1.0 - 2.0**-53)


def normal_pair(bits: Lanes) -> tuple[Lanes, Lanes]:
    """Two independent float32 normals, by Box and Muller. They reach 6.6 deviations."""
    return around_circle(radius((bits >> 32).to(I32)), bits.to(I32))


def radius(high: Lanes) -> Lanes:
    """±√(−2 ln u), where a random int32 gives the sign, and u from its lower 31 bits."""
    return _signed_like(sqrt(_square_radius(high)), high)


def _signed_like(size: Lanes, bits: Lanes) -> Lanes:
    return (size.bits_as(I32) ^ (bits & 2**31)).bits_as(F32)


def _square_radius(high: Lanes) -> Lanes:
    u = fma((high & (2**31 - 1)).to(F32), 2.0**-31, 2.0**-32)
    # u = 2^exponent · m, with m within a factor √2 of 1.
    offset = u.bits_as(I32) - _ROOT_HALF
    exponent, m = offset >> 23, ((offset & (2**23 - 1)) + _ROOT_HALF).bits_as(F32)
    s = (m - 1) / (m + 1)
    return fma(exponent.to(F32), -2 * math.log(2), s * polynomial(s * s, _series()[0]))


def around_circle(signed: Lanes, low: Lanes) -> tuple[Lanes, Lanes]:
    """A point at the `signed` radius. The random int32 `low` gives its angle, within ±π/2."""
    _, sine, cosine = _series()
    h = low.to(F32) * (math.pi / 2 * 2.0**-31)
    return signed * polynomial(h * h, cosine), signed * h * polynomial(h * h, sine)


class ChiSquare:
    """χ² numbers by Marsaglia and Tsang's exact method.

    A normal number makes the proposal, and a key makes the uniform number that tests it.
    """

    def __init__(self, freedom: Lanes) -> None:
        self._is_one = freedom == 1
        self._d = freedom.to(F64) / 2 - 1 / 3
        self._spread = 1.0 / sqrt(9 * self._d)

    def attempt(self, normal: Lanes, key: Lanes) -> Lanes:
        """The proposal if a cheap test accepts it, as it nearly always does, and otherwise −1."""
        w, square = fma(normal, self._spread, 1.0), normal * normal
        room = (1.0 - uniform(key)) * where(w < 1.0, w, 1.0) * where(self._is_one, 0, 108 * self._d)
        return where(room > square * square, 2 * self._d * w * w * w, -1.0)

    def exactly(self, code: Code, first_normal: Lanes, first_key: Lanes) -> Lanes:
        """One lane's χ², from the full test of the same proposal and then of new ones."""
        normal, key, d = LoopVariable(first_normal), LoopVariable(first_key), self._d
        result = LoopVariable(
            where(self._is_one, first_normal * first_normal, constant(code, -1, F64))
        )
        with code.repeat_while(lambda: result.value < 0.0):
            z, w = normal.value, 1.0 + normal.value * self._spread
            v, other = w * w * w, key.value ^ -1
            bound = z * z / 2 + d * (1 - v + library("log", v))  # NaN where v < 0
            result.value = where(library("log", uniform(key.value)) < bound, 2 * d * v, -1.0)
            normal.value, key.value = normal_pair(word(other, 0))[0], word(other, 1)
        return result.value


class DrawCounts(NamedTuple):
    """How many random numbers one draw has. They are kept as normals, one χ², and uniforms."""

    pairs: int  # of normals: the input's, then the rule's, and a last one for the χ²
    uniforms: int  # the rule's, then one that picks a random view

    @staticmethod
    def of(spec: KernelSpec) -> "DrawCounts":
        """The counts of an example's main draw."""
        frame = spec.program.frame
        pairs = (spec.input_length + len(frame.normals) + 2) // 2
        return DrawCounts(pairs, len(frame.uniforms) + spec.views.is_random)

    @staticmethod
    def extra(spec: KernelSpec) -> "DrawCounts":
        """The counts of each extra draw. `extra_draw_count` says what those are for."""
        more = 2 if spec.members else len(spec.row_layout.drifting)
        return DrawCounts((spec.row_length + more + 1) // 2 if more else 1, 0)

    @property
    def total(self) -> int:
        return 2 * self.pairs + 1 + self.uniforms


def block_streams(streams: np.ndarray) -> np.ndarray:
    """A block's streams, `[group, BLOCK]`: a group's own, then those one example on, and so on."""
    ahead = np.arange(BLOCK // streams.shape[1], dtype=np.uint64)[:, None] * np.uint64(GOLDEN)
    return (streams[:, None] + ahead).reshape(-1, BLOCK)


def scratch_length(draws: DrawCounts) -> int:
    """The room that a block needs for its random numbers and its keys."""
    return BLOCK * (draws.total + 1)


def _draw_block(
    code: Code,
    scratch: Array,
    streams: Array,
    block: Lanes,
    example: Lanes,
    pairs: Lanes,
    uniforms: Lanes,
    freedom: Lanes,
) -> None:
    """Draw a block's numbers. Number j of stream k at `example` is `scratch[j * block + k]`."""
    chi_square, last_normal, count = ChiSquare(freedom), 2 * pairs - 1, 2 * pairs + 1 + uniforms
    for first in code.rolled(0, block, _LANES_DRAWN):
        z = (scratch + first).of(F64, _LANES_DRAWN, block)
        # Each pair of normals takes the place of its word, which leaves more of the cache free.
        keys, words = ((z + at).of(I64, _LANES_DRAWN, block) for at in (count, pairs))
        # Short loops keep their values in registers, and overlap better in the processor.
        for part in code.rolled(0, _LANES_DRAWN, _GENERATORS):
            own = (scratch + first + part).of(I64, _GENERATORS, block)
            own[count] = key = word((streams + first + part).of(I64, _GENERATORS)[0], example)
            for j in code.loop(uniforms):
                own.of(F64, _GENERATORS, block)[2 * pairs + 1 + j] = uniform(word(key, pairs + j))
            for pair, bits in words_of(code, key.shuffled(_SWAPPED[:_GENERATORS]), pairs):
                own[pairs + pair] = bits
        halves = words.of(I32, 2 * _LANES_DRAWN, 2 * block)
        low, high = ([2 * lane + k for lane in _SWAPPED] for k in (0, 1))
        squares = z.of(F32, _LANES_DRAWN, 2 * block)
        for pair in code.loop(pairs):
            squares[pair] = _square_radius(halves[pair].shuffled(high))
        for pair in code.loop(pairs):
            signed = _signed_like(sqrt(squares[pair]), halves[pair].shuffled(high))
            z[pair], z[pairs + pair] = around_circle(signed, halves[pair].shuffled(low))

        z[2 * pairs] = proposal = chi_square.attempt(z[last_normal], keys[0])
        with code.when((proposal < 0.0).any()):
            for lane in code.rolled(0, _LANES_DRAWN):
                own = (scratch + first + lane).of(F64, 1, block)
                with code.when(own[2 * pairs] < 0.0):
                    key = own.of(I64, 1, block)[count]
                    own[2 * pairs] = chi_square.exactly(code, own[last_normal], key)


@cache
def draw_kernel() -> cpu.CpuKernel:
    """The kernel that draws a block. It serves every spec, so it is compiled only once."""
    return cpu.CpuKernel(_draw_block, unrolls=False)


class DrawBuffer:
    """Hands out one example's random numbers after another, and draws a new block when needed.

    `draw` is the address of the `draw_kernel`.
    """

    def __init__(
        self,
        draw: Array,
        streams: Array,
        width: int,
        scratch: Array,
        draws: DrawCounts,
        freedom: Lanes,
    ) -> None:
        self._block = block = _LANES_DRAWN if draws.total > _MANY_NUMBERS else BLOCK
        self._draw = lambda first: draw.code.call_kernel(
            draw, scratch, streams, block, first, *draws, freedom
        )
        self._scratch, self._width = scratch, width
        self._first = LoopVariable(constant(draw.code, -block, I64))

    def numbers(self, example: Lanes) -> Array:
        """The example's numbers. Its neighbours' are beside them, as far as the block goes."""
        count = self._block // self._width  # a block begins at a multiple of this
        with example.code.when(example - self._first.value >= count):
            self._first.value = example - example % count
            self._draw(self._first.value)
        used = example - self._first.value
        return (self._scratch + used * self._width).of(F64, self._width, self._block)
