"""The sums over a cloud of points in one compiled loop, with the rule inside it."""

from contextlib import suppress
from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np

from ...compiler import Program, cpu, primitives, trace
from ...compiler.checking import check_answers, sample_slots
from ...compiler.code import KERNELS_KEPT, Code
from ...compiler.lanes import F64, Array, Lanes, fma
from ...dynamics.lesson import Lesson
from .probe import Points, as_uniform

_LONGEST = 2000  # instructions. More take long to compile, and there BLAS does as well.
_MOST_TOGETHER = 4  # groups of points for one store of each sum; the stores limit the speed


class CloudSums(NamedTuple):
    """Weighted sums over each view's points."""

    with_axes: np.ndarray  # [views, rows, y and z]: of f times the axes that set the fields
    products: np.ndarray  # [views, rows, rows]: of f fᵀ
    extras: np.ndarray  # [extras, views, rows]: see `RuleProbe.extras`


class FusedSums:
    """The compiled sums over a `Cloud`'s points, `[views, count, axes]`, of equal weights."""

    def __init__(self, lesson: Lesson, points: np.ndarray) -> None:
        self._program = program = trace(lesson)
        self._kernel, self._weight = _kernel(program), 1 / points[..., 0].size
        self._rows, self._fields = _sizes(program)
        uniforms = points.shape[-1] - lesson.uniforms
        (views, count, axes), lanes = points.shape, cpu.vector_lanes()
        self._points = cpu.aligned_zeros(views, count // lanes, axes, lanes)
        self._points[:] = points.reshape(views, -1, lanes, axes).mT
        self._points[:, :, uniforms:] = as_uniform(self._points[:, :, uniforms:])
        self._slots = np.repeat(program.constants[:, None], lanes, 1)
        # Where the kernel leaves each sum.
        first, lower = self._rows * self._fields, np.tril_indices(self._rows)
        self._pairs = np.empty((self._rows, self._rows), int)
        self._pairs[lower] = self._pairs.T[lower] = first + np.arange(len(lower[0]))
        self._sums = cpu.aligned_zeros(views, _count_of_sums(program), lanes)

    def __call__(self, field_maps: np.ndarray, held: Points) -> CloudSums:
        """The sums at one state. `field_maps` is the `matrix` of its `FieldMap`."""
        for name, part in held.items():
            self._slots[getattr(self._program.frame, name)] = part.T
        self._sums[:] = 0
        views, groups = self._points.shape[:2]
        maps = np.ascontiguousarray(field_maps)
        self._kernel(self._points, views, groups, maps, self._slots, self._sums)
        sums = self._weight * self._sums.sum(-1)
        if missing := -len(self._program.frame.scalar_change) % self._rows:
            sums = np.hstack([sums, np.zeros((views, missing))])
        return CloudSums(
            sums[:, : self._pairs[0, 0]].reshape(views, self._rows, -1),
            sums[:, self._pairs],
            sums[:, self._pairs[-1, -1] + 1 :].reshape(views, -1, self._rows).swapaxes(0, 1),
        )


def can_fuse(lesson: Lesson) -> bool:
    """Whether there is a kernel, and it gives PyTorch's answers to the lesson's sample examples."""
    with suppress(Exception):  # whatever stops the compiler, torch can still ask the rule
        if _length(program := trace(lesson)) <= _LONGEST:
            _check_sums(sample_slots(lesson, program), program)
            return True
    return False


def _check_sums(slots: np.ndarray, program: Program) -> None:
    """Raise unless the kernel agrees with torch. Each example takes one lane of the sums."""
    frame, (rows, fields), width = program.frame, _sizes(program), cpu.vector_lanes()
    slots = slots[np.resize(range(len(slots)), len(slots) + -len(slots) % width)].T
    points = slots[[*frame.fixed_field, *frame.field, *frame.normals, *frame.uniforms]]
    f, field_map = slots[frame.change], np.roll(np.eye(fields), rows, 1)
    terms = [own * points[:fields] for own in f] + [own * f[: i + 1] for i, own in enumerate(f)]
    expected = np.vstack([*terms, slots[_extra_slots(program)]])
    sums = np.zeros((len(slots.T) // width, len(expected), width))
    for k, own in enumerate(sums):
        lanes = slice(k * width, (k + 1) * width)
        groups = np.array([points[:, lanes]] * _MOST_TOGETHER, order="C")
        _kernel(program)(groups, 1, len(groups), field_map, slots[:, lanes].copy(), own)
    check_answers(np.hstack(list(sums)) / _MOST_TOGETHER, expected)


def _sizes(program: Program) -> tuple[int, int]:
    """The number of moving fields, and that of all fields."""
    return len(program.frame.field), len(program.frame.field) + len(program.frame.fixed_field)


def _extra_slots(program: Program) -> list[int]:
    return [*program.frame.shrinkage, *program.frame.shares, *program.frame.scalar_change]


def _count_of_sums(program: Program) -> int:
    rows, fields = _sizes(program)
    return rows * fields + rows * (rows + 1) // 2 + len(_extra_slots(program))


def _length(program: Program) -> int:
    """Roughly how many instructions a group of points takes."""
    return primitives.length(program) + _sizes(program)[1] ** 2 + _count_of_sums(program)


@lru_cache(KERNELS_KEPT)
def _kernel(program: Program) -> cpu.CpuKernel:
    frame, (rows, fields) = program.frame, _sizes(program)
    noise = [*frame.normals, *frame.uniforms]
    together = _MOST_TOGETHER if _MOST_TOGETHER * _length(program) <= _LONGEST else 1

    def terms_at(code: Code, point: Array, field_map: Array, held: Array) -> list[tuple]:
        """The two factors of each sum's term."""
        axes, slots = [point[a] for a in range(fields + len(noise))], primitives.Registers(held)
        for column, slot in enumerate([*frame.field, *frame.fixed_field]):
            field = field_map[column] * axes[0]
            # The fixed rows' fields depend on y alone.
            for a in range(1, fields if column < rows else fields - rows):
                field = fma(field_map[a * fields + column], axes[a], field)
            slots[slot] = field
        slots.update(zip(noise, axes[fields:], strict=True))
        primitives.run(code, program, slots)
        f = [slots[slot] for slot in frame.change]
        return [
            *((own, axis) for own in f for axis in axes[:fields]),
            *((f[i], f[k]) for i in range(rows) for k in range(i + 1)),
            *((slots[slot], 1.0) for slot in _extra_slots(program)),
        ]

    def kernel(
        code: Code,
        points: Array,
        views: Lanes,
        groups: Lanes,
        maps: Array,
        held: Array,
        sums: Array,
    ) -> None:
        points, held, sums = (array.of(F64, cpu.vector_lanes()) for array in (points, held, sums))
        for view in code.rolled(0, views):
            field_map, own = maps + view * fields**2, sums + view * _count_of_sums(program)
            for first in code.rolled(view * groups, (view + 1) * groups, together):
                places = (points + (first + k) * (fields + len(noise)) for k in range(together))
                each = [terms_at(code, point, field_map, held) for point in places]
                for place, terms in enumerate(zip(*each, strict=True)):
                    own[place] = reduce(lambda total, x: fma(x[0], x[1], total), terms, own[place])

    return cpu.CpuKernel(kernel, unrolls=True)
