"""The sums over a cloud of points in one compiled loop, with the rule inside it."""

from functools import lru_cache, reduce
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from ...compiler import Program, cpu, primitives, trace
from ...compiler.code import Code
from ...compiler.lanes import F64, Array, Lanes, fma
from ...compiler.tracer import given_parts
from ...dynamics.lesson import Lesson
from .probe import Points, as_uniform

_LONGEST = 2000  # instructions. More take long to compile, and there BLAS does as well.
_MOST_TOGETHER = 4  # groups of points for one store of each sum; the stores limit the speed
_KERNELS_KEPT = 64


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
    try:
        program = trace(lesson)
        is_compilable = program.why_not_compiled is None and _length(program) <= _LONGEST
        return is_compilable and _agrees(lesson, program)
    except Exception:  # whatever stops the compiler, torch can still ask the rule
        return False


def _agrees(lesson: Lesson, program: Program) -> bool:
    """Whether the kernel agrees with torch. Each example takes one lane of the sums."""
    frame, (rows, fields), update = program.frame, _sizes(program), lesson.sample_update
    given = torch.cat([part.flatten(1) for part in given_parts(lesson).values()], 1).cpu().numpy()
    slots = np.tile(program.constants, (len(given), 1))
    slots[:, : given.shape[1]] = given
    points = slots[:, [*frame.fixed_field, *frame.field, *frame.normals, *frame.uniforms]]
    field_map = np.roll(np.eye(fields), rows, 1)
    parts: list[Any] = [update.change] + [update.shrinkage] * lesson.shrinks
    f, *extras = (
        torch.as_tensor(part, dtype=torch.float64).cpu().expand(len(given), rows).numpy()
        for part in parts
    )
    extras += [x.cpu().numpy() for x in (update.shares, update.scalar_change) if x is not None]
    terms = [f[:, i, None] * points[:, :fields] for i in range(rows)]
    terms += [f[:, i, None] * f[:, : i + 1] for i in range(rows)]
    expected = np.hstack(terms + extras)
    scales = np.abs(np.nan_to_num(expected, posinf=0, neginf=0)).max(0)
    width, kernel = cpu.vector_lanes(), _kernel(program)
    for first, stop in pairwise([*range(0, len(given), width), len(given)]):
        lanes, sums = np.resize(range(first, stop), width), np.zeros((len(scales), width))
        groups = np.stack([points[lanes].T.copy()] * _MOST_TOGETHER)
        kernel(groups, 1, len(groups), field_map, slots[lanes].T.copy(), sums)
        # A rule may call a function in float32, which torch computes less exactly.
        if not np.allclose(
            sums.T / len(groups), expected[lanes], 1e-5, 1e-6 * scales, equal_nan=True
        ):
            return False
    return True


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


@lru_cache(_KERNELS_KEPT)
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
