"""The weights engine on a CPU: one replica at a time, vectorised along N.

Reading rows from the cache takes longer than the arithmetic. So an example's update stays *pending*
until the next input is drawn, and then one pass over a few rows both updates them and takes their
fields.
"""

from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from ...compiler import cpu
from ...compiler.code import KERNELS_KEPT, Code, Item, LoopVariable
from ...compiler.lanes import F32, F64, I64, Array, Index, Lanes, constant, sqrt
from ...compiler.primitives import Registers
from ...dynamics.example import Example
from ...dynamics.layout import RowBlock
from ...dynamics.model import Model
from ..base import EngineStart, EngineState
from ..hashing import mix, noise_stream, word
from ..rescaling import rescale_in_kernel
from ..sets import Epochs, streams_of_sets
from ..ties import REJOIN_PERIOD, rejoin_in_kernel
from .engine import CpuEngine, ReplicaSlice, call_model, write_overlaps_of_units
from .inputs import (
    INPUTS,
    InputMemory,
    PickedCluster,
    gaussian_input,
    input_table,
    wide_input_offset,
)
from .passes import combine, dot, fill, mix_rows, products, weighted_dot
from .random_numbers import normal_pair, replica_streams, uniform
from .sets import examples_of_set, number_in_set, shown_rows, write_label_noise
from .spec import KernelSpec

_PAIRS_AT_ONCE = 8


class CompiledWeights(CpuEngine):
    """The weights engine, compiled for a CPU."""

    name = "weights"

    @classmethod
    def unsupported(cls, model: Model) -> str | None:
        if model.inputs.kind not in INPUTS:
            return "compiled code cannot call a function for its inputs"
        return model.why_needs_inputs

    def __init__(self, model: Model, start: EngineStart) -> None:
        super().__init__(model, start)
        scratch = wide_input_offset(model.size, 2) + len(model.row_layout.drifting) * model.size
        self._divide_replicas(1, lambda replicas: [(replicas, 1)], int(scratch))  # type: ignore[arg-type]
        self._kernel = _weights_kernel(self._spec)
        self._weight = cpu.aligned_zeros(start.replicas, model.rows, model.size)
        self._fixed = cpu.aligned_zeros(*model.fixed_rows.shape)
        self._fixed[...] = self.form.fixed.numpy()
        self._data = input_table(model, self.form).numpy()
        self._streams = replica_streams(start.seed, self.name, start.replicas)
        self._streams_of_sets, self._epochs = (
            streams_of_sets(start),
            np.array(Epochs.of(model, start)),
        )
        labels = model.inputs.labels
        self._labels = np.empty(0) if labels is None else labels.numpy()
        self._begin()

    def _queue(self, stop: int) -> None:
        def train(part: ReplicaSlice) -> None:
            first = part.replicas.start
            self._kernel(
                part.states, self._weight[first:], self._streams[first:], part.groups,
                part.scratch, self._fixed, self._data, self._labels, self._streams_of_sets[first:],
                self._epochs, self.model.size, self.start.origin, self.example, stop,
            )  # fmt: skip

        self._run(train, stop)

    def examples_of_set(self, weight: Tensor, numbers: range) -> Example:
        return examples_of_set(self.model, self.start, weight, numbers)

    def _view(self) -> EngineState:
        return super()._view()._replace(rows=torch.from_numpy(self._weight))

    def restore(self, example: int, snapshot: EngineState) -> None:
        super().restore(example, snapshot)
        self._weight[...] = snapshot.rows.numpy()


def _groups(rows: int, fixed: int) -> list[tuple[range, int, int]]:
    """The groups of rows that share a pass, as runs of groups with the same sizes.

    Each run has its groups' first rows, and their counts of moving and of fixed rows. A pass reads
    the inputs once for all its rows, but their sums must fit the registers.
    """
    most = 4 if cpu.vector_lanes() > 4 else 1

    def counts(first: int) -> tuple[int, int]:
        return min(most, rows - first), max(0, min(most, min(rows, fixed) - first))

    runs = ((kind, list(firsts)) for kind, firsts in groupby(range(0, rows, most), counts))
    return [(range(firsts[0], firsts[-1] + 1, most), *kind) for kind, firsts in runs]


class _WeightsStep:
    """Writes the code of one example for one replica."""

    def __init__(
        self, code: Code, spec: KernelSpec, state: Array, weight: Array, fixed: Array, size: Lanes
    ) -> None:
        self.code, self.spec, self.frame, self.size = code, spec, spec.program.frame, size
        self.state, self.weight, self.fixed = state, weight, fixed
        self.slots = state + spec.layout.slots.start

    def update_and_take_fields(
        self, is_pending: Lanes, last: Array, x: Array, shown: Array
    ) -> None:
        """Make the update for the input `last` if it `is_pending`, and take the fields of `x`.

        `shown` is the first of the fixed rows that the example shows.
        """
        code, size, width = self.code, self.size, self.spec.views.width
        fields, paired = self.slots + self.frame.fixed_field.start, 0
        for block, sources in self._in_parts(self.spec.row_layout.with_columns()):
            if block.rows.stop <= self.spec.row_layout.kept_inputs:
                self._keep_input(block, is_pending, last)
                continue
            for _ in code.once_if(block.mixes and is_pending):
                self._mix(block)
            for firsts, count, fixed_count in _groups(len(block.rows), width - paired):
                for k in code.rolled(firsts.start, firsts.stop, firsts.step):
                    numbers = (paired + k + i for i in range(fixed_count))
                    fixed_rows = [(shown + i * size, fields + i) for i in numbers]
                    self._update_rows(block, sources, k, count, is_pending, last, x, fixed_rows)
            paired = min(width, paired + len(block.rows))
        for i in code.rolled(paired, width):
            fields[i] = dot(shown + i * size, x, size)

    def _in_parts(self, items: Iterable[Item]) -> Iterator[Item]:
        """`Code.in_parts`, even where the kernel unrolls: only `call_model` uses `Registers`."""
        with self.code.unrolling(False):
            yield from self.code.in_parts(items)

    def _keep_input(self, block: RowBlock, is_pending: Lanes, last: Array) -> None:
        """Update the rows that keep an episode's inputs. They need no fields."""
        for k in self.code.rolled(0, len(block.rows)):
            (kept, step), moves = self._update(block, [], k, is_pending)
            with self.code.when(moves):
                row = self.weight + (block.rows.start + k) * self.size
                combine(row, kept, step, last, self.size)

    def _mix(self, block: RowBlock) -> None:
        """W ← (1 − λ/N) W + A W for the rows of a block that mixes."""
        rows, column = block.rows, dict(self.spec.row_layout.dense_columns(block))[block.rows]
        kept, matrix = self.code.private(len(rows)), self.slots + (self.frame.shares.start + column)
        for k in self.code.rolled(0, len(rows)):
            kept[k] = self._kept_fraction(rows.start + k) if self.frame.shrinkage else 1.0
        mix_rows(self.weight + rows.start * self.size, len(rows), kept, matrix, self.size)

    def _kept_fraction(self, i: Index) -> Lanes:
        """1 − λ/N for row i."""
        return 1 - self.slots[self.frame.shrinkage.start + i] / self.size

    def _update_rows(
        self,
        block: RowBlock,
        sources: list[tuple[int, int]],
        first: Lanes,
        count: int,
        is_pending: Lanes,
        last: Array,
        x: Array,
        fixed_rows: list[tuple[Array, Array]],
    ) -> None:
        """Update `count` rows of the block in one pass, which takes the fields of `fixed_rows`.

        Each of `fixed_rows` is a row, with the place for its field.
        """
        code, size = self.code, self.size
        numbers = [block.rows.start + first + k for k in range(count)]
        own = [(self.weight + i * size, self.slots + self.frame.field.start + i) for i in numbers]
        rows, fields = zip(*own, *fixed_rows, strict=True)
        updates, changes = zip(
            *(self._update(block, sources, first + k, is_pending) for k in range(count)),
            strict=True,
        )
        moves = is_pending * sum((step != 0.0) + (kept != 1.0) for kept, step in updates)
        for condition, update in ((moves == 0, ()), (moves, (updates, last))):
            with code.when(condition):
                for field, value in zip(fields, products(rows, x, size, *update), strict=True):
                    field[0] = value
        for i, row, has_changed in zip(numbers, rows, changes, strict=False):
            for _ in code.once_if(block.is_spherical and has_changed):
                radius = self.state[self.spec.layout.radii.start + i]
                self._scale(i, radius / sqrt(dot(row, row, size)), x)

    def _update(
        self, block: RowBlock, sources: list[tuple[int, int]], k: Lanes, is_pending: Lanes
    ) -> tuple[tuple[Lanes, Lanes], Lanes]:
        """Add to the block's row k its shares of other rows.

        Returns the factors `(kept, step)` that are still to apply, and whether the row moves.
        """
        code, frame, slots, size = self.code, self.frame, self.slots, self.size
        i = block.rows.start + k
        step, kept = slots[frame.change.start + i] / size, LoopVariable(constant(code, 1, F64))
        if frame.shrinkage and not block.mixes:
            kept.value = self._kept_fraction(i)
        moves = LoopVariable(is_pending * ((step != 0.0) + (kept.value != 1.0)))
        if block.mixes:
            moves.value = is_pending

        def take(share: Lanes, other: Array) -> None:
            with code.when(is_pending * (share != 0.0)):
                combine(self.weight + i * size, kept.value, share, other, size)
                kept.value = moves.value = 1

        for first, column in sources:
            take(slots[frame.shares.start + column + k], self.weight + (first + k) * size)
        for rows, column in self.spec.row_layout.dense_columns(block):
            for n in code.rolled(0, len(rows)) if rows != block.rows else ():
                share = slots[frame.shares.start + column + k * len(rows) + n]
                take(share, self.weight + (rows.start + n) * size)
        return (kept.value, step), moves.value

    def rejoin_ties(self, x: Array, example: Lanes) -> None:
        """Make tied rows and their scalars equal again, and take the rows' fields anew."""
        spec, size = self.spec, self.size
        scalars = self.state + spec.layout.scalars.start, len(spec.layout.scalars)
        rejoin_in_kernel(example, spec.ties, lambda i: (self.weight + i * size, size), *scalars)
        for i in self.code.rolled(spec.row_layout.kept_inputs, spec.rows):
            self.slots[self.frame.field.start + i] = dot(self.weight + i * size, x, size)

    def rescale_rows(self, memory: InputMemory, x: Array) -> None:
        def square(i: Index) -> Lanes:
            return dot(row := self.weight + i * self.size, row, self.size)

        def Q(i: Index) -> Lanes:
            return self._covariance(memory, row := self.weight + i * self.size, row)

        with self.code.unrolling(False):
            spec, scale = self.spec, partial(self._scale, x=x)
            exponents = self.state + spec.layout.exponents.start
            rescale_in_kernel(spec.rescaling, exponents, Q, square, scale, spec.has_covariance)

    def drift(self, memory: InputMemory, key: Lanes) -> None:
        """Turn the orthonormal last rows towards new ones, which are orthogonal to them all."""
        code, rows, size = self.code, self.spec.row_layout.drifting, self.size
        old, new = self.weight + rows.start * size, memory.scratch + wide_input_offset(size, 2)
        for a in code.rolled(0, len(rows)):
            own, normals = new + a * size, gaussian_input(code, memory, word(mix(key ^ 1), a), 2)
            fill(own, size, lambda z: z, normals)
            for others, count in ((old, len(rows)), (new, a)):
                for b in code.rolled(0, count):
                    other = others + b * size
                    combine(own, 1.0, -dot(own, other, size), other, size)
            combine(own, 1.0 / sqrt(dot(own, own, size)), 0.0, own, size)
        loss = self.slots[self.frame.shares[-1]]
        for a in code.rolled(0, len(rows)):
            combine(old + a * size, 1.0 - loss, sqrt(loss * (2.0 - loss)), new + a * size, size)

    def _scale(self, i: Index, factor: Lanes, x: Array) -> None:
        (field,) = products([self.weight + i * self.size], x, self.size, [(factor, 0.0)])
        self.slots[self.frame.field.start + i] = field

    def draw(self, memory: InputMemory, key: Lanes, place: Lanes) -> Array:
        """Draw the example's input. For clusters this also writes the labels to their slots."""
        draw_input = INPUTS[self.spec.inputs]
        if not self.spec.has_clusters:
            return draw_input(self.code, memory, key, place)
        cluster = PickedCluster(self.code, self.spec, memory.data, uniform(noise_stream(key)))
        cluster.write_labels(self.slots)
        mean = self.fixed + cluster.number * self.size
        return draw_input(self.code, memory, key, place, mean, cluster.deviation)

    def write_stored_label(self, labels: Array, key: Lanes, number: Lanes) -> None:
        """Write what a set keeps of this example's label: the label of data, or else its noise."""
        frame, stored = self.frame, self.spec.finite_set
        assert stored is not None
        for j in self.code.loop(len(frame.fixed_field) * stored.has_labels):
            self.slots[frame.fixed_field.start + j] = labels[number * len(frame.fixed_field) + j]
        if self.spec.inputs == "training set":
            pools = (frame.normals, stored.normals), (frame.uniforms, stored.uniforms)
            for kind, (pool, own) in zip(("normal", "uniform"), pools, strict=True):
                write_label_noise(key, kind, self.slots + (pool.start + own.start), len(own))

    def _covariance(self, memory: InputMemory, row: Array, other: Array) -> Lanes:
        """The covariance of two rows' fields."""
        if self.spec.has_covariance:
            return weighted_dot(row, other, memory.data, self.size)
        return dot(row, other, self.size)

    def call_model(self, example: Lanes, origin: Lanes) -> None:
        """Write the model's update to the slots. In registers, units share each instruction."""
        code, frame = self.code, self.frame
        slots = Registers(self.slots) if code.unrolls else self.slots
        size, together = self.size.to(F64), cpu.vector_lanes()
        call_model(code, self.spec, slots, self.state, example, origin, size, together)
        for slot in (*frame.change, *frame.shrinkage, *frame.shares) if code.unrolls else ():
            self.slots[slot] = slots[slot]

    def _draw_normals(self, key: Lanes) -> None:
        """Draw the normals that the model reads. Word k gives the numbers 2k and 2k + 1."""
        code, wanted, width = self.code, self.spec.program.frame.normals, _PAIRS_AT_ONCE
        drawn = code.private(len(wanted) + 2 * width)
        numbers = code.table(np.arange(width)).of(I64, width)[0]
        for first in code.rolled(0, (len(wanted) + 1) // 2, width):
            cosines, sines = normal_pair(word(key, numbers + first))
            in_turn = [lane // 2 + lane % 2 * width for lane in range(2 * width)]
            drawn.of(F64, 2 * width, 2)[first] = cosines.shuffled(in_turn, sines)
        for j in code.loop(len(wanted)):
            self.slots[wanted.start + j] = drawn[j]

    def write_signals(self, memory: InputMemory, key: Lanes) -> None:
        """Fill the slots with all that the model reads, except the fields."""
        code, spec, frame, slots, size = self.code, self.spec, self.frame, self.slots, self.size
        noise = noise_stream(key)
        if frame.normals:
            self._draw_normals(noise)
        for j in code.rolled(0, len(frame.uniforms)):
            slots[frame.uniforms.start + j] = uniform(word(noise, len(frame.normals) + j))
        for i in code.rolled(spec.row_layout.kept_inputs, spec.rows * ("Q" in spec.reads)):
            row = self.weight + i * size
            slots[frame.Q.start + i] = self._covariance(memory, row, row)

        def covariance(i: Index, j: Index) -> Lanes:
            return self._covariance(memory, self.weight + i * size, self.weight + j * size)

        with code.unrolling(False):
            write_overlaps_of_units(code, spec, slots, covariance)
        column, others = frame.R.start, self.weight if spec.row_layout.drifting else self.fixed
        for moving, other, length in self._in_parts(spec.row_layout.overlaps):
            for i in code.rolled(0, length):
                rows = self.weight + (moving + i) * size, others + (other + i) * size
                slots[column + i] = self._covariance(memory, *rows)
            column += length


@lru_cache(KERNELS_KEPT)
def _weights_kernel(spec: KernelSpec) -> cpu.CpuKernel:
    """The kernel that trains `replicas` replicas, from the example `first` up to `stop`.

    `size` is N, and `origin` is the number of the example at t = 0.
    """
    stored = spec.finite_set

    def train(
        code: Code,
        states: Array,
        weights: Array,
        streams: Array,
        replicas: Lanes,
        scratch: Array,
        fixed: Array,
        data: Array,
        labels: Array,
        streams_of_sets: Array,
        epoch_numbers: Array,
        size: Lanes,
        origin: Lanes,
        first: Lanes,
        stop: Lanes,
    ) -> None:
        memory = InputMemory(size, scratch, data.of(F32) if stored and stored.is_float32 else data)
        epochs = Epochs(*(epoch_numbers.of(I64)[k] for k in range(len(Epochs._fields))))
        for index in code.loop(replicas):
            state = states + index * spec.layout[-1].stop
            step = _WeightsStep(code, spec, state, weights + index * spec.rows * size, fixed, size)
            last = LoopVariable(scratch.place)  # the address of the previous input
            for example in code.loop(first, stop):
                key = word(streams.of(I64)[index], example)
                number, own_key = example, key  # these decide the input and who labels it
                if stored:
                    stream = streams_of_sets.of(I64)[index]
                    number = number_in_set(stored.order, epochs, stream, example, key)
                    own_key = number if spec.inputs == "data" else word(stream, number)
                x = step.draw(memory, own_key, example & 1)
                source = (key, example) if spec.inputs == "data" else (own_key, number)
                shown = shown_rows(spec.views, fixed, size, *source)
                step.update_and_take_fields(example > first, Array.at(last.value, x.kind), x, shown)
                with code.when(example % spec.rescaling.period == 0):
                    step.rescale_rows(memory, x)
                for _ in code.once_if(bool(spec.ties) and example % REJOIN_PERIOD == 0):
                    step.rejoin_ties(x, example)
                step.write_signals(memory, key)
                if stored:
                    step.write_stored_label(labels, own_key, number)
                step.call_model(example, origin)
                if spec.row_layout.drifting:
                    step.drift(memory, key)
                last.value = x.place
            with code.when(stop > first):
                final = Array.at(last.value, x.kind)
                step.update_and_take_fields(stop > first, final, final, fixed)

    return cpu.CpuKernel(train, spec.unrolls(1))
