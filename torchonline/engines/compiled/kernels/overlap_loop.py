"""The overlap engine's loop on a CPU: `width` replicas in the lanes of each instruction."""

from collections.abc import Callable

from numba import types
from numpy import uint64

from ..layouts import BLOCK, Job, Layout
from .cpu import any_negative, call, floats_at, inlined, integers_at, lane_pointer, reader, words_at
from .overlap_step import learn, show_student, show_teacher
from .primitives import as_double, floor
from .random_numbers import (
    GOLDEN,
    chi_square_attempt,
    chi_square_exactly,
    mix,
    normal_pair,
    uniform,
    word,
)

read_job, read_layout = reader(Job), reader(Layout)


block_of_words, block_of_floats = (
    lane_pointer(BLOCK, BLOCK, types.uint64),
    lane_pointer(BLOCK, BLOCK),
)


def draw_block(address: int) -> None:
    """Fill the scratch space with the random numbers of the BLOCK examples counted at its start.

    It is compiled on its own, once for every width. Number j of example k lands at j * BLOCK + k.
    """
    job = read_job(address)
    at = read_layout(job.layout)
    words, numbers = block_of_words(job.scratch), job.scratch + 8 * BLOCK * (1 + at.pairs)
    z, keys = block_of_floats(numbers), mix(words[0])
    words[0] = keys
    # Two loops, because one would hold more values than there are registers.
    for pair in range(at.pairs):
        words[1 + pair] = word(keys, pair)
    for pair in range(at.pairs):
        first, second = normal_pair(words[1 + pair])
        z[pair], z[at.pairs + pair] = as_double(first), as_double(second)
    for j in range(at.uniform_count + at.random_order):
        z[at.z_uniforms + j] = uniform(word(keys, at.pairs + j))

    z[at.z_chi_square] = chi_square_attempt(z[2 * at.pairs - 1], keys, at.freedom)
    if any_negative(z[at.z_chi_square]):
        squares = floats_at(numbers + 8 * BLOCK * at.z_chi_square)
        normals = floats_at(numbers + 8 * BLOCK * (2 * at.pairs - 1))
        for k in range(BLOCK):
            if squares[k] < 0:
                squares[k] = chi_square_exactly(normals[k], words_at(job.scratch)[k], at.freedom)


def overlap_entry(width: int, single_unit: bool, random_order: bool) -> Callable[[int], None]:
    slots_at, numbers_at = lane_pointer(width, width), lane_pointer(width, BLOCK)
    examples_in_block = BLOCK // width

    @inlined
    def record(job: Job, at: Layout, group: int, stop: int, memory: int) -> None:
        count = at.units * (at.basis + at.units)
        slots, out = floats_at(memory), floats_at(job.out)
        for lane in range(min(width, job.taken - group * width)):
            first = (stop * job.replicas + job.first + group * width + lane) * count
            for j in range(count):
                out[first + j] = slots[(at.rows + j) * width + lane]

    def advance(address: int) -> None:
        job = read_job(address)
        at = read_layout(job.layout)
        units = 1 if single_unit else at.units
        teachers, stops, keys = (
            floats_at(job.teachers),
            integers_at(job.stops),
            words_at(job.scratch),
        )
        numbers = job.scratch + 8 * BLOCK * (1 + at.pairs)
        for group in range((job.taken + width - 1) // width):
            memory = job.memory + 8 * group * at.end * width
            m, streams = slots_at(memory), words_at(job.streams + 8 * group * width)
            example, member, used = job.example, job.example % at.members, examples_in_block
            for stop in range(job.stop_count):
                while example < stops[stop]:
                    if used == examples_in_block:
                        for ahead in range(examples_in_block):
                            counter = uint64(example + ahead + 1) * GOLDEN
                            for lane in range(width):
                                keys[ahead * width + lane] = streams[lane] + counter
                        call(job.draw, address)
                        used = 0
                    z = numbers_at(numbers + 8 * used * width)
                    if random_order:
                        drawn = floor(z[at.z_uniforms + at.uniform_count] * at.members)
                        reach = at.shown + (at.members - 1) * at.teacher_units + 1
                        show_teacher(m, z, at, teachers, at.shown + drawn * at.teacher_units, reach)
                    else:
                        row = at.shown + member * at.teacher_units
                        show_teacher(m, z, at, teachers, row, row + 1)
                    show_student(m, z, at, teachers, units)
                    m[at.t] = (example - at.origin) / at.size
                    call(job.rule, memory)
                    learn(m, z, at, units)
                    example, used = example + 1, used + 1
                    member = member + 1 if member + 1 < at.members else 0
                record(job, at, group, stop, memory)

    return advance
