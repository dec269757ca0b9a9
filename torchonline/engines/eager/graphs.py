"""Steps replayed as one CUDA graph, since a step is too small to outlast its own launches."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...messages import warn

Feed = dict[str, Tensor]  # everything that differs from one example to the next
GRAPH_LENGTH = 16


def capture(work: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """A function that repeats the GPU work of `work`. Capturing runs it once, to warm up."""
    with torch.cuda.device(device):
        aside = torch.cuda.Stream()
        aside.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(aside):
            work()
        torch.cuda.current_stream().wait_stream(aside)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=aside, capture_error_mode="thread_local"):
            work()
    return graph.replay


class GraphedSteps:
    def __init__(self, step: Callable[[Feed], None], written: Callable[[], list[Tensor]]) -> None:
        self._step, self._written = step, written
        self._buffers: Feed = {}
        self._replay: Callable[[], None] | None = None

    def run(self, feeds: Feed) -> int:
        """Train on whole graphs' worth of `feeds`, and return how many examples that was."""
        whole = len(next(iter(feeds.values()))) // GRAPH_LENGTH * GRAPH_LENGTH
        if whole and not self._buffers:
            self._buffers = {name: part[:GRAPH_LENGTH].clone() for name, part in feeds.items()}
            self._capture()
        if self._replay is None:
            return 0
        for first in range(0, whole, GRAPH_LENGTH):
            for name, buffer in self._buffers.items():
                buffer.copy_(feeds[name][first : first + GRAPH_LENGTH])
            self._replay()
        return whole

    def _steps(self) -> None:
        for index in range(GRAPH_LENGTH):
            self._step({name: buffer[index] for name, buffer in self._buffers.items()})

    def _capture(self) -> None:
        written = self._written()
        saved = [tensor.clone() for tensor in written]
        try:
            self._replay = capture(self._steps, written[0].device)
        except RuntimeError as error:  # a boolean-mask assignment, say, which waits for the GPU
            warn(f"The rule cannot be captured in a CUDA graph, so it runs more slowly: {error}")
        for tensor, before in zip(written, saved, strict=True):
            tensor.copy_(before)
