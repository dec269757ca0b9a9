"""The kernels, with one thread for each column of `memory`, which is `[slot, replica]`.

They are returned as Python functions, to be compiled for a device or to PTX.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from ..kernels import overlap_step, random_numbers
from ..layouts import Layout
from .device_functions import cuda, from_source, inlined, shared
from .plan import AT_RUN_TIME, Plan

word, uniform = shared(random_numbers.word), shared(random_numbers.uniform)
normal_pair = shared(random_numbers.normal_pair)
chi_square_attempt = shared(random_numbers.chi_square_attempt)
chi_square_exactly = shared(random_numbers.chi_square_exactly)
show_teacher, show_student = shared(overlap_step.show_teacher), shared(overlap_step.show_student)
learn = shared(overlap_step.learn)


@inlined
def draw(z: Any, at: Layout, key: np.uint64) -> None:
    """One example's random numbers, from the counters that `overlap_loop.draw_block` uses."""
    for j in range(at.pairs):
        z[j], z[at.pairs + j] = normal_pair(word(key, j))
    for j in range(at.uniform_count + at.random_order):
        z[at.z_uniforms + j] = uniform(word(key, at.pairs + j))
    proposal = z[2 * at.pairs - 1]
    square = chi_square_attempt(proposal, key, at.freedom)
    if square < 0:
        square = chi_square_exactly(proposal, key, at.freedom)
    z[at.z_chi_square] = square


@cache
def rule_kernel(source: str) -> Callable:
    rule = from_source(source, "rule")

    def answer(memory: Any) -> None:
        column = cuda.grid(1)
        if column < memory.shape[1]:
            rule(memory[:, column])

    return answer


@cache
def overlap_kernel(plan: Plan) -> Callable:
    rule, layout = from_source(plan.source, "rule"), _layout_function(plan.layout)
    slots, numbers, reads_t = plan.layout.end, plan.layout.z_end, plan.reads_t

    @inlined
    def train(m: Any, z: Any, at: Layout, teachers: Any, stream: Any, first: int, stop: int) -> Any:
        # The last member's reach serves for all, since the rest of a row is zero.
        reach = at.shown + (at.members - 1) * at.teacher_units + 1
        member = first % at.members
        for example in range(first, stop):
            draw(z, at, word(stream, example))
            if at.random_order:
                member = int(z[at.z_uniforms + at.uniform_count] * at.members)
            show_teacher(m, z, at, teachers, at.shown + member * at.teacher_units, reach)
            show_student(m, z, at, teachers, at.units)
            if reads_t:
                m[at.t] = (example - at.origin) / at.size
            rule(m)
            learn(m, z, at, at.units)
            member = member + 1 if member + 1 < at.members else 0

    def in_registers(
        memory: Any, teachers: Any, streams: Any, first: int, stop: int, N: int, origin: int
    ) -> None:
        replica = cuda.grid(1)
        if replica < memory.shape[1]:
            m, z = cuda.local.array(slots, np.float64), cuda.local.array(numbers, np.float64)
            at = layout(N, origin)
            for j in range(slots):
                m[j] = memory[j, replica]
            train(m, z, at, teachers, np.uint64(streams[replica]), first, stop)
            for j in range(at.state, at.f):
                memory[j, replica] = m[j]
            for j in range(at.rows, at.spare):
                memory[j, replica] = m[j]

    def in_place(
        memory: Any, teachers: Any, streams: Any, first: int, stop: int, N: int, origin: int
    ) -> None:
        replica = cuda.grid(1)
        if replica < memory.shape[1]:
            m, z = memory[:slots, replica], memory[slots:, replica]
            train(m, z, layout(N, origin), teachers, np.uint64(streams[replica]), first, stop)

    return in_registers if plan.is_small else in_place


def _layout_function(layout: Layout) -> Callable:
    """`layout` in constants, but for the fields that a sweep over N or a later fit changes."""
    fields = ", ".join(
        name if name in AT_RUN_TIME else str(value) for name, value in layout._asdict().items()
    )
    source = (
        "def layout(size, origin):\n"
        f"    freedom = size - {layout.basis + layout.units}\n"
        f"    return Layout({fields})\n"
    )
    return from_source(source, "layout", Layout=Layout)
