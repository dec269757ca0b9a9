"""The overlap engine's random numbers on a CPU, which are drawn for several examples at once."""

from functools import cache

import numpy as np

from ...compiler import cpu
from ...compiler.code import Array, Code, Variable
from ...compiler.lanes import F32, F64, I32, I64, Lanes, constant
from .overlap_step import Draws
from .random_numbers import GOLDEN, ChiSquare, around_circle, radius, uniform, word, words_of

BLOCK = 64  # the most examples × replicas whose random numbers are drawn together
_LANES_DRAWN, _GENERATORS = 32, 16
_MANY_NUMBERS = 40  # of an example; a whole block of them would crowd the rows out of the cache


def block_streams(streams: np.ndarray) -> np.ndarray:
    """`[group, BLOCK]`: each group's streams, then the same one example further on, and so on."""
    ahead = np.arange(BLOCK // streams.shape[1], dtype=np.uint64)[:, None] * np.uint64(GOLDEN)
    return (streams[:, None] + ahead).reshape(-1, BLOCK)


def scratch_length(draws: Draws) -> int:
    """The random numbers of a block, then its keys and words."""
    return BLOCK * (draws.total + 1 + draws.pairs)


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
    """Random number j of stream k at `example` lands at j * block + k."""
    chi_square, last_normal, count = ChiSquare(freedom), 2 * pairs - 1, 2 * pairs + 1 + uniforms
    for first in code.rolled(0, block, _LANES_DRAWN):
        z = (scratch + first).of(F64, _LANES_DRAWN, block)
        words = (z + count).of(I64, _LANES_DRAWN, block)
        words[0] = word((streams + first).of(I64, _LANES_DRAWN)[0], example)
        # Short loops keep their values in registers, and overlap better in the processor.
        for part in code.rolled(0, _LANES_DRAWN, _GENERATORS):
            own = (words.of(I64) + part).of(I64, _GENERATORS, block)
            for pair, bits in words_of(code, own[0], pairs):
                own[1 + pair] = bits
        halves = (words + 1).of(I32, 2 * _LANES_DRAWN, 2 * block)
        low, high = (range(k, 2 * _LANES_DRAWN, 2) for k in (0, 1))
        radii = z.of(F32, _LANES_DRAWN, 2 * block)
        for pair in code.loop(pairs):
            radii[pair] = radius(halves[pair].shuffled(high))
        for pair in code.loop(pairs):
            z[pair], z[pairs + pair] = around_circle(radii[pair], halves[pair].shuffled(low))
        for j in code.loop(uniforms):
            z[2 * pairs + 1 + j] = uniform(word(words[0], pairs + j))

        z[2 * pairs] = squares = chi_square.attempt(z[last_normal], words[0])
        with code.when((squares < 0.0).any()):
            for lane in code.rolled(0, _LANES_DRAWN):
                own = (scratch + first + lane).of(F64, 1, block)
                with code.when(own[2 * pairs] < 0.0):
                    key = own.of(I64, 1, block)[count]
                    own[2 * pairs] = chi_square.exactly(code, own[last_normal], key)


@cache
def draw_kernel() -> cpu.Kernel:
    """It serves every plan, so it is compiled on its own."""
    return cpu.Kernel(_draw_block, unrolls=False)


class Feed:
    """The random numbers of one example after another. `draw` is the `draw_kernel`."""

    def __init__(
        self, draw: Array, streams: Array, width: int, scratch: Array, draws: Draws, freedom: Lanes
    ) -> None:
        self._block = block = _LANES_DRAWN if draws.total > _MANY_NUMBERS else BLOCK
        self._draw = lambda first: draw.code.call_kernel(
            draw, scratch, streams, block, first, *draws, freedom
        )
        self._scratch, self._width = scratch, width
        self._first = Variable(constant(draw.code, -block, I64))

    def numbers(self, example: Lanes) -> Array:
        with example.code.when(example - self._first.value >= self._block // self._width):
            self._draw(example)
            self._first.value = example
        used = example - self._first.value
        return (self._scratch + used * self._width).of(F64, self._width, self._block)
