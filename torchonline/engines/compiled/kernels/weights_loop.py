"""The weights engine's loop on a CPU: one replica at a time, vectorised along N."""

from collections.abc import Callable
from functools import partial

from numpy import float32, uint32, uint64

from ..layouts import Job, Layout
from .cpu import call, floats_at, inlined, integers_at, reader, singles_at, words_at
from .primitives import Slots
from .random_numbers import GOLDEN, mix, normal_pair, uniform, word

read_job, read_layout = reader(Job), reader(Layout)
_WORDS_AT_ONCE = 256  # few enough to stay in the first-level cache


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
    words, half = words_at(job.scratch), (at.size + 1) >> 1
    x, counter = job.scratch + 8 * _WORDS_AT_ONCE, key
    for part in range((half + _WORDS_AT_ONCE - 1) // _WORDS_AT_ONCE):
        start = part * _WORDS_AT_ONCE
        # A whole number of vectors; the few normals past N are never read.
        count = (min(_WORDS_AT_ONCE, half - start) + 15) & -16
        first, second = singles_at(x + 8 * start), singles_at(x + 8 * start + 4 * count)
        for i in range(count):
            counter += GOLDEN
            words[i] = mix(counter)
        for i in range(count):
            first[i], second[i] = normal_pair(words[i])
    return singles_at(x)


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
        for i in range(at.units):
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
