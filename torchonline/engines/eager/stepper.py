"""What the torch engines share: random numbers in blocks, and a loop that never waits for a GPU."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._support.seeds import keyed_generator
from ..._support.torch_internals import tree_map_only
from ...dynamics.checks import CheckedRule
from ...dynamics.law import Example, Update
from ...dynamics.span import Overlaps
from ...rules import WeightRule
from ..base import Engine, Start, wait_for
from .graphs import GRAPH_LENGTH, Feed, GraphedSteps

_NUMBERS_IN_BLOCK = {"cpu": 2**18, "cuda": 2**24}
_LONGEST_BLOCK = 1024


class TorchEngine(Engine):
    """A step reads only its feed and writes only in place, so that a CUDA graph can replay it."""

    backend = "torch"

    def __init__(self, rule: CheckedRule, start: Start, numbers_per_input: int) -> None:
        super().__init__(rule, start)
        self._state = tree_map_only(Tensor, torch.clone, start.rule_state)
        self._radii = start.weight.norm(dim=-1, keepdim=True)
        numbers = start.replicas * (numbers_per_input + rule.normals + rule.uniforms)
        fitting = _NUMBERS_IN_BLOCK.get(self.problem.device.type, 2**24) // numbers
        self._block_length = min(max(1, fitting), _LONGEST_BLOCK)
        if self.problem.device.type == "cuda" and self._block_length > GRAPH_LENGTH:
            self._block_length -= self._block_length % GRAPH_LENGTH
        self._block: tuple[int, Feed] = (-1, {})
        self._graph = (
            GraphedSteps(self._step, self._written_in_place) if self._graphable() else None
        )

    @abstractmethod
    def _draw_inputs(self, length: int, generator: torch.Generator, shown: Tensor) -> Feed:
        """The engine's own part of the feed. `shown` is the members, `[length, replicas or 1]`."""

    @abstractmethod
    def _step(self, feed: Feed) -> None:
        """Train on one example."""

    @abstractmethod
    def _overlaps(self) -> Overlaps: ...

    @abstractmethod
    def _students(self) -> Tensor:
        """The tensor that `_step` changes, with replicas on its first axis."""

    def _graphable(self) -> bool:
        """Python with effects of its own, and copies from the host, cannot be replayed."""
        has_python = (
            isinstance(self.rule.rule, WeightRule) or self.problem.custom_teacher is not None
        )
        is_long = self._block_length >= GRAPH_LENGTH
        on_gpu = self.problem.device.type == "cuda"
        return on_gpu and is_long and not has_python and not self.rule.needs_matching

    def _written_in_place(self) -> list[Tensor]:
        return [self._students()] + ([] if self._state is None else [self._state])

    def advance(self, stops: Sequence[int]) -> Overlaps:
        overlaps = []
        for stop in stops:
            self._queue(stop)
            overlaps.append(self._overlaps())
        return Overlaps.stack(overlaps)

    def train(self, stop: int) -> None:
        self._queue(stop)
        wait_for(self.problem.device)

    def _queue(self, stop: int) -> None:
        while self.example < stop:
            index, offset = divmod(self.example - self.start.example, self._block_length)
            if self._block[0] != index:
                self._block = (index, self._draw_block(index))
            count = min(stop - self.example, self._block_length - offset)
            # Graphs start at fixed places, so that an example has one alignment in memory
            # wherever the run pauses: cuBLAS chooses its order of summation by that.
            if self._graph is not None and offset % GRAPH_LENGTH:
                count = min(count, -offset % GRAPH_LENGTH)
            self._run(
                {name: part[offset : offset + count] for name, part in self._block[1].items()}
            )
            self.example += count

    def _run(self, feeds: Feed) -> None:
        done = 0 if self._graph is None else self._graph.run(feeds)
        for parts in zip(*(part[done:] for part in feeds.values()), strict=True):
            self._step(dict(zip(feeds, parts, strict=True)))

    def _draw_block(self, index: int) -> Feed:
        """Blocks are counted from the start of the fit, so that pauses do not move them."""
        problem, start, length = self.problem, self.start, self._block_length
        keys = (start.seed, self.name, start.example)
        like: dict[str, Any] = {
            "generator": keyed_generator(problem.device, *keys, "noise", offset=index),
            "device": problem.device,
        }
        first, shape = start.example + index * length, (length, start.replicas)
        examples = torch.arange(first, first + length, device=problem.device)[:, None]
        if problem.random_order:
            shown = torch.randint(problem.members, shape, **like)
        else:
            shown = examples % problem.shown_count
        generator = keyed_generator(problem.device, *keys, offset=index)
        feed = self._draw_inputs(length, generator, shown)
        if "t" in self.rule.reads:
            t = (examples - start.origin).double() / problem.size
            feed["t"] = t[..., None].expand(*shape, 1)
        if self.rule.normals:
            feed["normals"] = torch.randn(
                *shape, self.rule.normals, dtype=torch.float32, **like
            ).double()
        if self.rule.uniforms:
            feed["uniforms"] = torch.rand(*shape, self.rule.uniforms, dtype=torch.float64, **like)
        return feed

    def _ask_rule(self, feed: Feed, **signals: Tensor | None) -> Update:
        given = {name: feed.get(name) for name in ("t", "normals", "uniforms")} | signals
        update = self.rule(Example(**given), self._state)  # type: ignore[arg-type]
        if isinstance(self.rule.rule, WeightRule):
            self._state = update.state
        elif self._state is not None:  # f, and the new state, may be views of the old one
            update = tree_map_only(Tensor, torch.clone, update)
            self._state.copy_(update.state)
        return update

    def _kept_fraction(self, update: Update) -> Tensor | float:
        """1 − λ/N, shaped to scale the rows of `[replica, unit, ...]`."""
        if not isinstance(update.shrinkage, Tensor):
            return 1 - update.shrinkage / self.problem.size
        return (1 - update.shrinkage.to(update.change) / self.problem.size).unsqueeze(-1)

    def rule_state(self) -> Any:
        return tree_map_only(Tensor, torch.clone, self._state)

    def students(self) -> Tensor:
        return self._students().clone(memory_format=torch.contiguous_format)

    def restore(self, example: int, students: Tensor, rule_state: Any) -> None:
        self.example, self._state = example, tree_map_only(Tensor, torch.clone, rule_state)
        self._students().copy_(students)
