"""Replays steps as one CUDA graph, since launching their operations takes longer than the work."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..._support.messages import warn
from ..._support.torch_internals import DispatchMode, tree_leaves

Feed = dict[str, Tensor]  # everything that differs from one example to the next
GRAPH_LENGTH = 16

_capturing = threading.Lock()  # a capture waits for the device, which would abort another


class HostTraffic(DispatchMode):
    """Lists the operations that wait for `device` or copy from the host, which no graph can do."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self.found: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        tensors = [part for part in tree_leaves((args, kwargs, result)) if isinstance(part, Tensor)]
        elsewhere = [part for part in tensors if part.device != self._device]
        if len(elsewhere) == len(tensors):
            return result
        if name in ("index", "index_put", "index_put_"):
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            waits = bool(
                {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*func.tags}
            )
        # Arithmetic takes a single number from the host as a kernel's argument, with no copy.
        moves = name in ("_to_copy", "copy_", "index_put", "index_put_")
        copies = name == "lift_fresh" or any(moves or part.ndim for part in elsewhere)
        if waits or copies:
            self.found.append("tensor" if name == "lift_fresh" else name)
        return result


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Pause the garbage collector, since freeing an earlier fit's graph would spoil a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def capture(work: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """A function that repeats the GPU work of `work`. Capturing runs it once, to warm up."""
    with _capturing, _no_garbage_collection(), torch.cuda.device(device):
        own, side, graph = torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(own)
        # `torch.cuda.graph` alone would leave its stream current if the capture failed.
        with torch.cuda.stream(side):
            try:
                work()
            finally:
                own.wait_stream(side)
            with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
                work()
    return graph.replay


class GraphedSteps:
    """Runs a step for `GRAPH_LENGTH` examples at a time, as a CUDA graph.

    It does not keep the step: that cycle would hold a finished engine's memory on the GPU.
    """

    def __init__(self) -> None:
        self._buffers: Feed = {}
        self._targets: list[Tensor] = []  # held, so that no new tensor can take their addresses
        self._replay: Callable[[], None] | None = None

    def run(self, step: Callable[[Feed], None], written: list[Tensor], feeds: Feed) -> int:
        """Train on as many of `feeds` as fill whole graphs, and return that number of examples.

        `step` is the same in every call. It may read nothing that varies except its feed and the
        `written` tensors, and may write only to those.
        """
        whole = len(next(iter(feeds.values()))) // GRAPH_LENGTH * GRAPH_LENGTH
        if whole and (not self._buffers or self._is_stale(written)):
            self._buffers = {name: part[:GRAPH_LENGTH].clone() for name, part in feeds.items()}
            self._capture(step, written)
        if self._replay is None:
            return 0
        for first in range(0, whole, GRAPH_LENGTH):
            for name, buffer in self._buffers.items():
                buffer.copy_(feeds[name][first : first + GRAPH_LENGTH])
            self._replay()
        return whole

    def _is_stale(self, written: list[Tensor]) -> bool:
        """Whether the state has moved from the addresses in the graph, as it does on a restore."""
        pairs = zip(self._targets, written, strict=True)
        return self._replay is not None and any(a.data_ptr() != b.data_ptr() for a, b in pairs)

    def _capture(self, step: Callable[[Feed], None], written: list[Tensor]) -> None:
        def steps(count: int = GRAPH_LENGTH) -> None:
            for index in range(count):
                step({name: buffer[index] for name, buffer in self._buffers.items()})

        self._replay, self._targets = None, written
        saved, device = [tensor.clone() for tensor in self._targets], self._targets[0].device
        try:
            # Looking first is safer than recovering from a capture that the driver has refused.
            with HostTraffic(device) as traffic:
                steps(1)
            if traffic.found:
                raise RuntimeError(
                    "it waits for the GPU or copies from the host, in "
                    f"{', '.join(sorted(set(traffic.found)))}. Write torch.where for a boolean "
                    "index, and make constants outside the rule, on the device."
                )
            self._replay = capture(steps, device)
        except RuntimeError as error:
            warn(f"The rule cannot be captured in a CUDA graph, so it runs more slowly: {error}")
        finally:
            for tensor, before in zip(self._targets, saved, strict=True):
                tensor.copy_(before)
