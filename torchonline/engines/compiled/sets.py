"""A finite set in the kernels: its order, its labels, and the fields behind `eps_train`.

`engines/sets.py` has the same in torch operations.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from ...compiler import cpu
from ...compiler.code import KERNELS_KEPT, Code, LoopVariable
from ...compiler.lanes import F32, I64, Array, Lanes
from ...dynamics.example import Example
from ...dynamics.lesson import Views
from ...dynamics.model import Model
from ..base import EngineStart
from ..hashing import noise_stream, word
from ..sets import Epochs, label_stream, streams_of_sets
from .inputs import InputMemory, input_offset, training_set_input
from .passes import dot, products
from .random_numbers import normal_pair, uniform

_EXAMPLES_AT_ONCE = 4  # that share each pass over a row


def number_in_set(order: str, epochs: Epochs, stream: Lanes, example: Lanes, key: Lanes) -> Lanes:
    """Which of the set's examples a run shows as its `example`, which has this `key`."""
    if order == "random":
        return (uniform(word(key, 0)) * epochs.size).to(I64)
    if order == "cyclic":
        return epochs.place(example)
    code, shuffle = key.code, epochs.shuffle_key(stream, example)
    number = LoopVariable(epochs.place(example))
    is_due = LoopVariable(epochs.size)
    with code.repeat_while(lambda: is_due.value):
        for index in code.rolled(0, epochs.rounds):
            number.value = epochs.shuffle_round(shuffle, index, number.value)
        is_due.value = number.value >= epochs.size
    return number.value


def write_label_noise(key: Lanes, kind: str, place: Array, count: int) -> None:
    """Write the "normal" or "uniform" numbers behind the label of a training set's example."""
    for j in key.code.rolled(0, count) if count else ():
        bits = word(label_stream(key, kind), j)
        place[j] = normal_pair(bits)[0] if kind == "normal" else uniform(bits)


def shown_rows(views: Views, fixed: Array, size: Lanes, key: Lanes, number: Lanes) -> Array:
    """The first of the fixed rows that the example with this key and number shows."""
    view = views.pick(number, uniform(noise_stream(key))).to(I64)
    return fixed + (views.first + view * views.width) * size


def examples_of_set(model: Model, start: EngineStart, weight: Tensor, numbers: range) -> Example:
    """`TorchSet.examples`, compiled. Each field is summed in one order, whatever comes with it."""
    points, replicas, rows, size = weight.shape
    streams = streams_of_sets(start)
    widths = (
        model.views.width,
        model.label_noise_width("normal"),
        model.label_noise_width("uniform"),
    )
    kernel, fixed = _examples_kernel(model.views, *widths[1:]), model.fixed_rows.contiguous()
    own = weight.transpose(0, 1).contiguous().numpy()
    count = len(numbers) + -len(numbers) % _EXAMPLES_AT_ONCE
    found = np.empty((replicas, count, points * rows + sum(widths)))

    def work(part: np.ndarray) -> None:
        first, scratch = part[0], cpu.aligned_zeros(int(input_offset(size, _EXAMPLES_AT_ONCE)))  # type: ignore[arg-type]
        kernel(
            found[first:], own[first:], points * rows, streams[first:], len(part), scratch,
            fixed.numpy(), size, numbers.start, count,
        )  # fmt: skip

    parts = np.array_split(np.arange(replicas), min(start.threads, replicas))
    with ThreadPoolExecutor(len(parts)) as pool:
        others = pool.map(work, parts[1:])
        work(parts[0])
        list(others)
    field, shown, normals, uniforms = torch.from_numpy(found)[:, : len(numbers)].split(
        [points * rows, *widths], -1
    )
    field = field.unflatten(-1, (points, rows)).movedim(2, 0).contiguous()
    shown, normals, uniforms = (x.contiguous() for x in (shown, normals, uniforms))
    return Example(field, shown, weight.new_empty(0), normals=normals, uniforms=uniforms)


@lru_cache(KERNELS_KEPT)
def _examples_kernel(views: Views, normals: int, uniforms: int) -> cpu.CpuKernel:
    """The kernel that writes, for each replica and example, its fields and its label's noise."""

    def write(
        code: Code,
        found: Array,
        weights: Array,
        rows: Lanes,
        streams: Array,
        replicas: Lanes,
        scratch: Array,
        fixed: Array,
        size: Lanes,
        first: Lanes,
        count: Lanes,
    ) -> None:
        memory, length = InputMemory(size, scratch, fixed), rows + views.width + normals + uniforms
        inputs = [(scratch + input_offset(size, k)).of(F32) for k in range(_EXAMPLES_AT_ONCE)]
        for replica in code.rolled(0, replicas):
            for done in code.rolled(0, count, _EXAMPLES_AT_ONCE):
                own = found + (replica * count + done) * length
                for k in code.rolled(0, _EXAMPLES_AT_ONCE):
                    number, labels = first + done + k, own + (k * length + rows)
                    x = training_set_input(
                        code, memory, key := word(streams.of(I64)[replica], number), k
                    )
                    shown = shown_rows(views, fixed, size, key, number)
                    for i in code.rolled(0, views.width):
                        labels[i] = dot(shown + i * size, x, size)
                    write_label_noise(key, "normal", labels + views.width, normals)
                    write_label_noise(key, "uniform", labels + (views.width + normals), uniforms)
                for i in code.rolled(0, rows):
                    row = weights + (replica * rows + i) * size
                    for j, field in enumerate(products(inputs, row, size)):
                        own[j * length + i] = field

    return cpu.CpuKernel(write, unrolls=False)
