"""What the compiled CPU engines share: replicas in squads, and squads on threads."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from ..._support.seeds import stream_key
from ...compiler import CannotLower, Program, lower
from ...dynamics.checks import CheckedRule
from ..base import Engine, Start
from . import native
from .layouts import Job, Layout

_WORTH_THREADS = 5e-4  # seconds of work


def aligned_zeros(*shape: int) -> np.ndarray:
    """Float64 that starts on a cache line and shares none with other threads' memory."""
    size = int(np.prod(shape))
    spacious = np.zeros(size + 32)
    start = -spacious.ctypes.data // 8 % 8 + 8
    return spacious[start : start + size].reshape(shape)


def replica_streams(start: Start, engine: str, count: int) -> np.ndarray:
    """The key of each replica's stream, which does not depend on how many there are."""
    z = np.uint64(stream_key(start.seed, engine)) + np.arange(count, dtype=np.uint64)
    for shift, factor in ((33, 0xFF51AFD7ED558CCD), (33, 0xC4CEB9FE1A85EC53)):
        z = (z ^ (z >> np.uint64(shift))) * np.uint64(factor)
    return z ^ (z >> np.uint64(33))


def sample_slots(rule: CheckedRule, program: Program) -> np.ndarray:
    """`[batch, slot]`, filled with the sample signals."""
    frame = program.frame
    given = [getattr(rule.sample, name) for name in frame._fields[:7]] + [rule.sample_state]
    inputs = torch.cat([part.flatten(1) for part in given if part is not None], 1).cpu().numpy()
    slots = np.tile(program.slots, (len(inputs), 1))
    slots[:, : frame.f] = inputs
    return slots


def verified_rule(rule: CheckedRule, program: Program, width: int) -> native.Native:
    """The compiled rule, once it has given PyTorch's answers to the sample signals."""
    compiled, samples = native.rule(program.source, width), sample_slots(rule, program)
    batch = len(samples)
    groups = aligned_zeros(-(-batch // width), len(program.slots), width)
    slots = np.tile(program.slots, (groups.shape[0] * width, 1))
    slots[:batch] = samples
    groups[...] = slots.reshape(-1, width, len(program.slots)).swapaxes(1, 2)
    for group in groups:
        compiled.call(group.ctypes.data)
    check_answers(rule, program, groups.swapaxes(1, 2).reshape(slots.shape)[:batch])
    return compiled


def check_answers(rule: CheckedRule, program: Program, answers: np.ndarray) -> None:
    """Raise unless `answers`, what compiled code made of `sample_slots`, are PyTorch's."""
    frame, update = program.frame, rule.sample_update
    shrinkage = torch.as_tensor(update.shrinkage).expand_as(update.change)
    for first, part in (
        (frame.f, update.change),
        (frame.shrinkage, shrinkage),
        (frame.state, update.state),
    ):
        if part is not None:
            expected = part.flatten(1).cpu().double().numpy()
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            got = answers[:, first : first + expected.shape[1]]
            # A rule may compute in float32 on the way, as 0.2 * (x < 0) does.
            if not np.allclose(got, expected, rtol=1e-5, atol=1e-6 * scale + 1e-14, equal_nan=True):
                raise CannotLower("its compiled code does not give the answers that PyTorch gives")


def why_not_compiled(rule: CheckedRule) -> str | None:
    try:
        lower(rule)
    except CannotLower as error:
        return str(error)
    return None


class Squad:
    """Consecutive replicas that one kernel call advances, `width` at a time."""

    def __init__(self, first: int, count: int, width: int, slots: int, scratch: int) -> None:
        self.first, self.count, self.width = first, count, width
        self.memory = aligned_zeros(-(-count // width), slots, width)
        self.scratch = aligned_zeros(scratch)

    def write(self, start: int, values: np.ndarray) -> None:
        """`values` has a row for every replica of the run. Spare lanes repeat the last one."""
        lanes = np.minimum(np.arange(len(self.memory) * self.width), self.count - 1)
        grouped = values[self.first + lanes].reshape(len(self.memory), self.width, -1)
        self.memory[:, start : start + grouped.shape[2]] = grouped.swapaxes(1, 2)

    def read(self, start: int, stop: int) -> np.ndarray:
        lanes = self.memory[:, start:stop].swapaxes(1, 2)
        return lanes.reshape(len(lanes) * self.width, stop - start)[: self.count]


class CompiledEngine(Engine):
    backend = "compiled"

    def _form_team(
        self, program: Program, layout: Layout, teachers: np.ndarray, scratch: int
    ) -> None:
        """Share the replicas out between the threads, and load the code that they need."""
        start, self._layout = self.start, layout
        self._teachers, self._table = np.ascontiguousarray(teachers), np.array(layout, np.int64)
        self._streams = replica_streams(start, self.name, start.replicas + 16)
        self._seconds_per_example = 0.0
        self._shifts = [
            [Squad(*squad, layout.end, scratch) for squad in shift] for shift in self._share_out()
        ]
        self._squads = [squad for shift in self._shifts for squad in shift]
        widths = {squad.width for squad in self._squads}
        self._rules = {width: verified_rule(self.rule, program, width) for width in widths}
        self._loops = {width: self._load_loop(width) for width in widths}
        for squad in self._squads:
            squad.memory[:, : len(program.slots)] = program.slots[:, None]
        self._write(layout.radii, start.weight.norm(dim=-1).expand(start.replicas, -1))
        self._write(layout.state, start.rule_state)

    def _share_out(self) -> list[list[tuple[int, int, int]]]:
        """For each thread, its squads' first replica, count and width."""
        raise NotImplementedError

    def _load_loop(self, width: int) -> native.Native:
        raise NotImplementedError

    def _write(self, slot: int, values: Tensor | None) -> None:
        if values is not None:
            for squad in self._squads:
                squad.write(slot, values.numpy())

    def _read(self, start: int, stop: int) -> Tensor:
        return torch.from_numpy(np.concatenate([squad.read(start, stop) for squad in self._squads]))

    def rule_state(self) -> Tensor | None:
        if self.start.rule_state is None:
            return None
        return self._read(self._layout.state, self._layout.f).reshape(self.start.rule_state.shape)

    def _run(self, stops: Sequence[int], out: np.ndarray, draw: int = 0) -> None:
        stop_table = np.array(stops, np.int64)

        def work(shift: list[Squad]) -> None:
            for squad in shift:
                job = Job(
                    example=self.example,
                    stops=stop_table.ctypes.data,
                    stop_count=len(stops),
                    out=out.ctypes.data,
                    replicas=self.start.replicas,
                    first=squad.first,
                    taken=squad.count,
                    streams=self._streams[squad.first :].ctypes.data,
                    memory=squad.memory.ctypes.data,
                    scratch=squad.scratch.ctypes.data,
                    layout=self._table.ctypes.data,
                    teachers=self._teachers.ctypes.data,
                    rule=self._rules[squad.width].address,
                    draw=draw,
                )
                table = np.array(job, np.int64)
                self._loops[squad.width].call(table.ctypes.data)

        examples, began = stops[-1] - self.example, time.perf_counter()
        own, *others = self._shifts
        if others and examples * self._seconds_per_example > _WORTH_THREADS:
            with ThreadPoolExecutor(len(others)) as pool:
                running = pool.map(work, others)
                work(own)
                list(running)
        else:
            work(self._squads)
        if examples:
            self._seconds_per_example = (time.perf_counter() - began) / examples
        self.example = stops[-1]
