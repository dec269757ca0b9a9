"""What the compiled engines share: the replicas' memory, threads, and the call of the model."""

import time
from abc import abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from ...compiler import primitives
from ...compiler.checking import check_program, run_alone
from ...compiler.code import Code
from ...compiler.cpu import aligned_zeros
from ...compiler.lanes import F64, Array, Index, Lanes, fma
from ...compiler.primitives import Slots
from ...dynamics.model import Model
from ..base import Engine, EngineStart, EngineState
from .spec import KernelSpec, make_spec

_WORTH_THREADS = 5e-4  # seconds of work, above which starting threads pays


class CompiledEngine(Engine):
    """An engine that keeps each replica's state as a run of numbers, in a `StateLayout`."""

    backend = "compiled"

    @classmethod
    def bytes_per_replica(cls, model: Model) -> int:
        layout = cls._spec_for(model).layout
        return 8 * (layout[-1].stop + 3 * (len(layout.rows) or model.rows * model.size))

    @classmethod
    def _spec_for(cls, model: Model) -> KernelSpec:
        return make_spec(model, cls.name == "overlap")

    def __init__(self, model: Model, start: EngineStart) -> None:
        self._spec = self._spec_for(model)
        self._layout = self._spec.layout
        super().__init__(model, start)
        if model.has_head or any(x.mixes or x.shows_overlaps for x in model.row_layout.blocks):
            self._spec = replace(self._spec, ties=self.ties.pairs())

    @abstractmethod
    def _write(self, place: range, values: Tensor) -> None:
        """Set these numbers of each replica to `values`, `[replicas or 1, len(place)]`."""

    @abstractmethod
    def _read(self, place: range) -> Tensor:
        """These numbers of each replica, `[replicas, len(place)]`."""

    def _begin(self) -> None:
        self._write(self._layout.slots, torch.from_numpy(self._spec.program.constants)[None])
        if self._layout.radii:
            self._write(self._layout.radii, self.starting_lengths)
        super()._begin()

    def restore(self, example: int, snapshot: EngineState) -> None:
        self.example = example
        for place, part in zip(self._layout[:4], snapshot[:4], strict=True):
            if place:
                self._write(place, part.flatten(1))

    def _view(self) -> EngineState:
        return self._unpacked(self._read(range(self._layout.exponents.stop)))

    def _unpacked(self, numbers: Tensor) -> EngineState:
        """The state, from the first numbers of each replica on the last axis."""
        sizes = [len(place) for place in self._layout[:4]]
        rows, scalars, memory, exponents = numbers.split_with_sizes(sizes, -1)
        shape = self.model.memory_shape
        return EngineState(
            rows.unflatten(-1, (self._spec.rows, self._spec.row_length)),
            scalars,
            None if shape is None else memory.unflatten(-1, shape),
            exponents,
        )


class ReplicaSlice:
    """Consecutive replicas that one call of a kernel advances, in groups of `width` lanes."""

    def __init__(self, replicas: range, width: int, length: int, scratch: int) -> None:
        self.replicas, self.width, self.groups = replicas, width, -(-len(replicas) // width)
        self.states = aligned_zeros(self.groups, length, width)
        self.scratch = aligned_zeros(scratch)
        lanes = np.minimum(np.arange(self.groups * width), len(replicas) - 1)
        self._owners = replicas.start + lanes.reshape(-1, width)  # spare lanes repeat the last

    def in_lanes(self, values: np.ndarray) -> np.ndarray:
        """This slice's part of `[replica(, number)]` as `[group(, number), lane]`."""
        return values[self._owners].swapaxes(1, -1)

    def by_replica(self, lanes: np.ndarray) -> np.ndarray:
        """`[..., group, number, lane]` as `[..., replica, number]`."""
        rows = lanes.swapaxes(-1, -2).reshape(
            *lanes.shape[:-3], self.groups * self.width, lanes.shape[-2]
        )
        return rows[..., : len(self.replicas), :]


class CpuEngine(CompiledEngine):
    """A compiled engine on a CPU. Its kernels release the GIL, so its workers are plain threads."""

    def _divide_replicas(
        self, unit: int, widths: Callable[[range], list[tuple[range, int]]], scratch: int
    ) -> None:
        """Check the compiled rule, and give each worker a multiple of `unit` replicas.

        `widths` cuts a worker's replicas into slices, each with its number of lanes.
        """
        check_program(self.model, self._spec.program, run_alone(self._spec.program))
        replicas = self.start.replicas
        units = -(-replicas // unit)
        workers = min(self.start.threads, units)
        ends = [min(replicas, units * k // workers * unit) for k in range(workers + 1)]
        self._work = [
            [ReplicaSlice(*part, self._layout[-1].stop, scratch) for part in widths(range(*share))]
            for share in pairwise(ends)
        ]
        self._slices = [part for parts in self._work for part in parts]
        self._seconds_per_example = 0.0

    def _write(self, place: range, values: Tensor) -> None:
        rows = values.expand(self.start.replicas, -1).numpy()
        for part in self._slices:
            part.states[:, place.start : place.stop] = part.in_lanes(rows)

    def _read(self, place: range) -> Tensor:
        parts = [b.by_replica(b.states[:, place.start : place.stop]) for b in self._slices]
        return torch.from_numpy(np.concatenate(parts))

    def _run(self, train: Callable[[ReplicaSlice], None], stop: int) -> None:
        """Call `train` for each slice, which takes it up to the example `stop`."""

        def work(parts: list[ReplicaSlice]) -> None:
            for part in parts:
                train(part)

        examples, began = stop - self.example, time.perf_counter()
        own, *others = self._work
        if others and examples * self._seconds_per_example > _WORTH_THREADS:
            with ThreadPoolExecutor(len(others)) as pool:
                running = pool.map(work, others)
                work(own)
                list(running)
        else:
            work(self._slices)
        if examples:
            self._seconds_per_example = (time.perf_counter() - began) / examples
        self.example = stop


def call_model(
    code: Code,
    spec: KernelSpec,
    slots: Slots,
    state: Array,
    example: Lanes,
    origin: Lanes,
    size: Lanes,
    together: int = 1,
) -> None:
    """Write the model's code, given its fields and noise in `slots`, and update θ and the memory.

    `origin` is the number of the example at t = 0, and `size` is N as a float. `together` is as in
    `primitives.run`.
    """
    frame, at = spec.program.frame, spec.layout
    if "t" in spec.reads:
        slots[frame.t.start] = (example - origin) / size
    if "counts" in spec.reads:
        slots[frame.counts.start] = example.to(F64)
        slots[frame.counts.start + 1] = (example - origin).to(F64)
    for source, target in ((at.scalars, frame.scalars), (at.memory, frame.memory)):
        for j in code.loop(len(target)):
            slots[target.start + j] = state[source.start + j]
    primitives.run(code, spec.program, slots, together)
    for j in code.loop(len(frame.scalar_change)):
        g = slots[frame.scalar_change.start + j]
        state[at.scalars.start + j] = fma(g, 1.0 / size, state[at.scalars.start + j])
    for j in code.loop(len(frame.memory)):
        state[at.memory.start + j] = slots[frame.next_memory.start + j]


def write_overlaps_of_units(
    code: Code, spec: KernelSpec, slots: Slots, covariance: Callable[[Index, Index], Lanes]
) -> None:
    """Fill the slots of `Example.Q_matrix`, from the `covariance` of rows i and j for j ≤ i."""
    for rows, column in code.in_parts(spec.row_layout.overlap_matrices()):
        first, count = spec.program.frame.Q_matrix.start + column, len(rows)
        for i in code.loop(count):
            for j in code.loop(i + 1):
                value = covariance(rows.start + i, rows.start + j)
                slots[first + i * count + j] = slots[first + j * count + i] = value
