"""The weights engine's loop on a CPU: one replica at a time, vectorised along N."""

from collections.abc import Callable
from functools import partial

from numba import types
from numpy import float32, uint32, uint64

from ..layouts import BLOCK, Job, Layout
from .cpu import call, floats_at, inlined, integers_at, lane_pointer, reader, singles_at, words_at
from .primitives import Slots
from .random_numbers import GOLDEN, box_muller, mix, normal_pair, sfc64, uniform, word

read_job, read_layout = reader(Job), reader(Layout)
_GENERATORS = 8  # few enough to keep their state in registers
generator_words = lane_pointer(_GENERATORS, _GENERATORS, types.uint64)
block_of_halves = lane_pointer(BLOCK, BLOCK, types.int32)
block_of_singles = lane_pointer(BLOCK, BLOCK, types.float32)
_BLOCKS_AT_ONCE = 256 // BLOCK  # few enough to stay in the first-level cache


@partial(inlined, fastmath={"reassoc", "contract"})
def dot(a: Slots, b: Slots, size: int) -> float:
    total = 0.0
    for j in range(size):
        total += a[j] * b[j]
    return total


@partial(inlined, fastmath={"contract"})
def add_scaled(row: Slots, kept: float, g: float, x: Slots, size: int) -> None:
    for j in range(size):
        row[j] = kept * row[j] + g * x[j]


@inlined
def gaussian_input(job: Job, at: Layout, key: uint64) -> Slots:
    """From SFC64 generators that the key seeds, which take half the time of hashing each word.

    It draws whole blocks; the few normals past N are never read.
    """
    for lane in range(_GENERATORS):
        words_at(job.scratch)[lane] = key + uint64(lane) * GOLDEN
    words, halves = generator_words(job.scratch), block_of_halves(job.scratch)
    a, b, c = word(words[0], 0), word(words[0], _GENERATORS), word(words[0], 2 * _GENERATORS)
    address = job.scratch + 8 * BLOCK * _BLOCKS_AT_ONCE
    x, blocks, step = block_of_singles(address), (at.size - 1) // (2 * BLOCK) + 1, uint64(1)
    for part in range((blocks - 1) // _BLOCKS_AT_ONCE + 1):
        done = part * _BLOCKS_AT_ONCE
        count = min(_BLOCKS_AT_ONCE, blocks - done)
        for i in range(count * (BLOCK // _GENERATORS)):
            words[i], a, b, c = sfc64(a, b, c, step)
            step += uint64(1)
        for i in range(count):
            # Any half of a word may pair with any other, which saves sorting them.
            pair = box_muller(halves[2 * i], halves[2 * i + 1])
            x[2 * (done + i)], x[2 * (done + i) + 1] = pair
    return singles_at(address)


@inlined
def binary_input(job: Job, at: Layout, key: uint64) -> Slots:
    x = singles_at(job.scratch)
    for part in range((at.size + 31) >> 5):
        bits = uint32(word(key, part) >> uint64(32))
        for j in range(32):
            x[32 * part + j] = float32(1) if bits >> j & 1 else float32(-1)
    return x


@inlined
def data_input(job: Job, at: Layout, key: uint64) -> Slots:
    return floats_at(at.data + 8 * at.size * int(uniform(word(key, 0)) * at.data_count))


def weights_entry(inputs: str) -> Callable[[int], None]:
    draw_input = {"gaussian": gaussian_input, "binary": binary_input, "data": data_input}[inputs]

    @inlined
    def train_on(job: Job, at: Layout, memory: int, weight: int, key: uint64, member: int) -> None:
        m, x, row_bytes = floats_at(memory), draw_input(job, at, key), 8 * at.size
        aside = mix(~key)  # the stream of everything but the input
        for j in range(at.normal_count):
            m[at.normals + j] = normal_pair(word(aside, j >> 1))[j & 1]
        for j in range(at.uniform_count):
            m[at.uniforms + j] = uniform(word(aside, at.normal_count + j))
        if at.random_order:
            member = int(uniform(aside) * at.members)
        for i in range(at.teacher_units):
            shown = job.teachers + row_bytes * (at.shown + member * at.teacher_units + i)
            m[at.teacher_field + i] = dot(floats_at(shown), x, at.size)
        for i in range(at.units):
            row = floats_at(weight + row_bytes * i)
            m[at.field + i] = dot(row, x, at.size)
            if at.reads_Q:
                m[at.Q + i] = dot(row, row, at.size)
            if at.reads_R:
                m[at.R + i] = dot(row, floats_at(job.teachers + row_bytes * i), at.size)
        call(job.rule, memory)
        for back in range(at.units):
            i = at.units - 1 - back  # the last rows are still in the first-level cache
            row, g = floats_at(weight + row_bytes * i), m[at.f + i] / at.size
            if g != 0 or at.shrinks:
                add_scaled(row, 1 - m[at.shrinkage + i] / at.size, g, x, at.size)
                if at.spherical:
                    add_scaled(
                        row, m[at.radii + i] / dot(row, row, at.size) ** 0.5, 0.0, x, at.size
                    )

    def advance(address: int) -> None:
        job = read_job(address)
        at = read_layout(job.layout)
        for replica in range(job.taken):
            memory = job.memory + 8 * replica * at.end
            weight = job.out + 8 * (job.first + replica) * at.units * at.size
            for example in range(job.example, integers_at(job.stops)[0]):
                floats_at(memory)[at.t] = (example - at.origin) / at.size
                key = word(words_at(job.streams)[replica], example)
                train_on(job, at, memory, weight, key, example % at.members)

    return advance
