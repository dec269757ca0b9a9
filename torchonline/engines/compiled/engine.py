"""What the compiled engines share: each replica's state as a run of numbers, laid out by a plan."""

import time
from abc import abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from ...compiler.cpu import aligned_zeros
from ...dynamics.model import Model
from ..base import Engine, EngineState, Start
from .answer import check_answers, sample_kernel
from .plan import KernelSpec, make_plan

_WORTH_THREADS = 5e-4  # seconds of work


class CompiledEngine(Engine):
    backend = "compiled"

    @classmethod
    def bytes_per_replica(cls, model: Model) -> int:
        layout = cls._plan_for(model).layout
        return 8 * (layout[-1].stop + 3 * (len(layout.rows) or model.rows * model.size))

    @classmethod
    def _plan_for(cls, model: Model) -> KernelSpec:
        return make_plan(model, cls.name == "overlap")

    def __init__(self, model: Model, start: Start) -> None:
        self._plan = self._plan_for(model)
        self._layout = self._plan.layout
        super().__init__(model, start)

    @abstractmethod
    def _write(self, place: range, values: Tensor) -> None:
        """`values` is `[replicas or 1, len(place)]`."""

    @abstractmethod
    def _read(self, place: range) -> Tensor:
        """`[replicas, len(place)]`."""

    def _begin(self) -> None:
        self._write(self._layout.slots, torch.from_numpy(self._plan.program.constants)[None])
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
        """From the first numbers of each replica, on the last axis."""
        parts = (numbers[..., at.start : at.stop] for at in self._layout[:4])
        rows, scalars, memory, exponents = parts
        shape = self.model.memory_shape
        return EngineState(
            rows.unflatten(-1, (self._plan.rows, self._plan.row_length)),
            scalars,
            None if shape is None else memory.unflatten(-1, shape),
            exponents,
        )


class Batch:
    """Consecutive replicas that one call of a kernel advances, in groups of `width` lanes."""

    def __init__(self, replicas: range, width: int, length: int, scratch: int) -> None:
        self.replicas, self.width, self.groups = replicas, width, -(-len(replicas) // width)
        self.states = aligned_zeros(self.groups, length, width)
        self.scratch = aligned_zeros(scratch)

    def in_lanes(self, values: np.ndarray) -> np.ndarray:
        """`[group, ..., lane]`, from a row for each replica of the run. Spare lanes repeat."""
        lanes = np.minimum(np.arange(self.groups * self.width), len(self.replicas) - 1)
        taken = values[self.replicas.start + lanes]
        return np.moveaxis(taken.reshape(self.groups, self.width, *values.shape[1:]), 1, -1)

    def by_replica(self, lanes: np.ndarray) -> np.ndarray:
        """`[..., replica, number]`, from `[..., group, number, lane]`."""
        rows = lanes.swapaxes(-1, -2).reshape(
            *lanes.shape[:-3], self.groups * self.width, lanes.shape[-2]
        )
        return rows[..., : len(self.replicas), :]


class CpuEngine(CompiledEngine):
    """Its kernels allocate nothing and release the GIL, so workers are plain Python threads."""

    def _share_out(
        self, unit: int, widths: Callable[[range], list[tuple[range, int]]], scratch: int
    ) -> None:
        """Give each worker a multiple of `unit` replicas, which `widths` cuts into batches."""
        check_answers(self.model, self._plan.program, sample_kernel(self._plan.program))
        replicas = self.start.replicas
        units = -(-replicas // unit)
        workers = min(self.start.threads, units)
        ends = [min(replicas, units * k // workers * unit) for k in range(workers + 1)]
        self._work = [
            [Batch(*batch, self._layout[-1].stop, scratch) for batch in widths(range(*share))]
            for share in pairwise(ends)
        ]
        self._batches = [batch for batches in self._work for batch in batches]
        self._seconds_per_example = 0.0

    def _write(self, place: range, values: Tensor) -> None:
        rows = values.expand(self.start.replicas, -1).numpy()
        for batch in self._batches:
            batch.states[:, place.start : place.stop] = batch.in_lanes(rows)

    def _read(self, place: range) -> Tensor:
        parts = [b.by_replica(b.states[:, place.start : place.stop]) for b in self._batches]
        return torch.from_numpy(np.concatenate(parts))

    def _run(self, train: Callable[[Batch], None], stop: int) -> None:
        """`train` takes a batch up to the example `stop`."""

        def work(batches: list[Batch]) -> None:
            for batch in batches:
                train(batch)

        examples, began = stop - self.example, time.perf_counter()
        own, *others = self._work
        if others and examples * self._seconds_per_example > _WORTH_THREADS:
            with ThreadPoolExecutor(len(others)) as pool:
                running = pool.map(work, others)
                work(own)
                list(running)
        else:
            work(self._batches)
        if examples:
            self._seconds_per_example = (time.perf_counter() - began) / examples
        self.example = stop
