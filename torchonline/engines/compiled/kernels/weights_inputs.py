"""The weights engine's inputs. Each function returns the address of its N numbers.

`room` is where it may put them: N float32, rounded up to whole blocks.
"""

from numba import types
from numpy import float32, uint32, uint64

from ..layouts import INPUT_BLOCK, WORDS_AT_ONCE, Job, Layout
from .cpu import inlined, lane_pointer, singles_at, words_at
from .random_numbers import GOLDEN, around_circle, sfc64, squared_radius, uniform, word

_GENERATORS = 8  # few enough to keep their state in registers
generator_words = lane_pointer(_GENERATORS, _GENERATORS, types.uint64)
halves_at = lane_pointer(INPUT_BLOCK, INPUT_BLOCK, types.int32)
normals_at = lane_pointer(INPUT_BLOCK, INPUT_BLOCK, types.float32)


@inlined
def gaussian_input(job: Job, at: Layout, key: uint64, room: int) -> int:
    """From SFC64 generators that the key seeds, which take half the time of hashing each word."""
    for lane in range(_GENERATORS):
        words_at(job.scratch)[lane] = key + uint64(lane) * GOLDEN
    words, halves = generator_words(job.scratch), halves_at(job.scratch)
    a, b, c = word(words[0], 0), word(words[0], _GENERATORS), word(words[0], 2 * _GENERATORS)
    step = uint64(1)
    for first in range(0, at.size, 2 * WORDS_AT_ONCE):
        x, wanted = normals_at(room + 4 * first), min(2 * WORDS_AT_ONCE, at.size - first)
        blocks = (wanted - 1) // (2 * INPUT_BLOCK) + 1
        for i in range(blocks * (INPUT_BLOCK // _GENERATORS)):
            words[i], a, b, c = sfc64(a, b, c, step)
            step += uint64(1)
        # Two loops, because short ones overlap better in the processor.
        for i in range(blocks):
            x[2 * i] = squared_radius(halves[2 * i])
        for i in range(blocks):
            # Any half of a word may pair with any other, which saves sorting them.
            x[2 * i], x[2 * i + 1] = around_circle(x[2 * i], halves[2 * i], halves[2 * i + 1])
    return room


@inlined
def binary_input(job: Job, at: Layout, key: uint64, room: int) -> int:
    x = singles_at(room)
    for part in range((at.size + 31) >> 5):
        bits = uint32(word(key, part) >> uint64(32))
        for j in range(32):
            x[32 * part + j] = float32(1) if bits >> j & 1 else float32(-1)
    return room


@inlined
def data_input(job: Job, at: Layout, key: uint64, room: int) -> int:
    return at.data + 8 * at.size * int(uniform(word(key, 0)) * at.data_count)
