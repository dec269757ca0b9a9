"""The weights engine's loop on a CPU: one replica at a time, vectorised along N.

Reading rows from the cache takes longer than the arithmetic, so an example's update waits for the
next input, and one pass over a row both updates it and takes its field.
"""

from collections.abc import Callable
from typing import Any

from numba import types
from numpy import uint64

from ..layouts import Job, Layout, input_room
from .cpu import (
    call,
    floats_at,
    inlined,
    integers_at,
    lane_pointer,
    lane_sum,
    reader,
    words_at,
    zeros,
)
from .primitives import as_double, fma
from .random_numbers import mix, normal_pair, uniform, word
from .weights_inputs import binary_input, data_input, gaussian_input

read_job, read_layout = reader(Job), reader(Layout)
_WIDTH = 16
_INPUTS = {
    "gaussian": (gaussian_input, types.float32),
    "binary": (binary_input, types.float32),
    "data": (data_input, types.float64),
}
row_at = lane_pointer(_WIDTH, _WIDTH)
inlined(input_room)


def row_passes(element: Any) -> tuple[Callable, Callable]:
    """For vectors of `element`. Both add in one order, so a pause changes no bit."""
    lanes_at, numbers_at = lane_pointer(_WIDTH, _WIDTH, element), lane_pointer(1, 1, element)
    weights_at = lane_pointer(1, 1)

    @inlined
    def dot(row: int, x: int, size: int) -> float:
        total, rest = zeros(row_at(row)), zeros(weights_at(row))
        for j in range(size // _WIDTH):
            total = fma(row_at(row)[j], as_double(lanes_at(x)[j]), total)
        for j in range(size - size % _WIDTH, size):
            rest = fma(weights_at(row)[j], as_double(numbers_at(x)[j]), rest)
        return lane_sum(total) + lane_sum(rest)

    @inlined
    def update_and_dot(row: int, kept: float, g: float, last: int, x: int, size: int) -> float:
        """row ← kept · row + g · last, and then its product with x."""
        total, rest = zeros(row_at(row)), zeros(weights_at(row))
        for j in range(size // _WIDTH):
            moved = fma(as_double(lanes_at(last)[j]), g, kept * row_at(row)[j])
            row_at(row)[j], total = moved, fma(moved, as_double(lanes_at(x)[j]), total)
        for j in range(size - size % _WIDTH, size):
            one = fma(as_double(numbers_at(last)[j]), g, kept * weights_at(row)[j])
            weights_at(row)[j], rest = one, fma(one, as_double(numbers_at(x)[j]), rest)
        return lane_sum(total) + lane_sum(rest)

    return dot, update_and_dot


def weights_entry(inputs: str) -> Callable[[int], None]:
    draw_input, element = _INPUTS[inputs]
    (dot, update_and_dot), (overlap, _) = row_passes(element), row_passes(types.float64)

    @inlined
    def catch_up(at: Layout, memory: int, weight: int, last: int, x: int) -> None:
        """Make the update for the input `last`, unless that is 0, and take the fields of `x`."""
        m = floats_at(memory)
        for i in range(at.units):
            row, g = weight + 8 * at.size * i, m[at.f + i] / at.size
            if last == 0 or (g == 0 and not at.shrinks):
                m[at.field + i] = dot(row, x, at.size)
                continue
            kept = 1 - m[at.shrinkage + i] / at.size
            m[at.field + i] = update_and_dot(row, kept, g, last, x, at.size)
            if at.spherical:
                kept = m[at.radii + i] / overlap(row, row, at.size) ** 0.5
                m[at.field + i] = update_and_dot(row, kept, 0.0, last, x, at.size)

    @inlined
    def show(
        job: Job, at: Layout, memory: int, weight: int, x: int, key: uint64, member: int
    ) -> None:
        """Everything else that the rule reads."""
        m, row_bytes = floats_at(memory), 8 * at.size
        aside = mix(~key)  # the stream of everything but the input
        for j in range(at.normal_count):
            m[at.normals + j] = normal_pair(word(aside, j >> 1))[j & 1]
        for j in range(at.uniform_count):
            m[at.uniforms + j] = uniform(word(aside, at.normal_count + j))
        if at.random_order:
            member = int(uniform(aside) * at.members)
        for i in range(at.teacher_units):
            shown = job.teachers + row_bytes * (at.shown + member * at.teacher_units + i)
            m[at.teacher_field + i] = dot(shown, x, at.size)
        for i in range(at.units):
            row = weight + row_bytes * i
            if at.reads_Q:
                m[at.Q + i] = overlap(row, row, at.size)
            if at.reads_R:
                m[at.R + i] = overlap(row, job.teachers + row_bytes * i, at.size)

    def advance(address: int) -> None:
        job = read_job(address)
        at = read_layout(job.layout)
        stop = integers_at(job.stops)[0]
        for replica in range(job.taken):
            memory = job.memory + 8 * replica * at.end
            weight = job.out + 8 * (job.first + replica) * at.units * at.size
            last = 0
            for example in range(job.example, stop):
                key = word(words_at(job.streams)[replica], example)
                x = draw_input(job, at, key, job.scratch + 8 * input_room(at.size, example & 1))
                catch_up(at, memory, weight, last, x)
                show(job, at, memory, weight, x, key, example % at.members)
                floats_at(memory)[at.t] = (example - at.origin) / at.size
                call(job.rule, memory)
                last = x
            if last:
                catch_up(at, memory, weight, last, last)

    return advance
