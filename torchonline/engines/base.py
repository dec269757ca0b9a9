"""What the trainer asks of every engine."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._support.threads import plain_torch
from ..dynamics.checks import CheckedRule
from ..dynamics.span import Overlaps


@dataclass(frozen=True, eq=False)
class Start:
    """Where a fit begins. Examples are numbered over the student's whole life."""

    weight: Tensor  # float64 [replicas, units, N], or [1, units, N] where they start alike
    rule_state: Any  # with a leading axis of replicas
    replicas: int
    seed: int
    example: int  # the number of the first example
    origin: int  # the number of the example at t = 0
    threads: int = 1


def wait_for(device: torch.device) -> None:
    """Until the work queued on the current stream is done."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


class Engine(ABC):
    """Replicas in training. Their path depends on `start` alone, not on where they pause."""

    name: ClassVar[str]
    backend: ClassVar[str]

    def __init__(self, rule: CheckedRule, start: Start) -> None:
        self.rule, self.problem, self.start = rule, rule.problem, start
        self.example = start.example  # the number of the next example

    def __reduce__(self) -> tuple[Any, ...]:
        """Machine code cannot be copied, so a copy is a new engine that is restored."""
        progress = (self.example, self.students(), self.rule_state())
        return _restored, (type(self), self.rule, self.start, progress)

    @classmethod
    @abstractmethod
    def unsupported(cls, rule: CheckedRule) -> str | None:
        """Why this engine cannot run the rule on its problem, or None."""

    @classmethod
    @abstractmethod
    def bytes_per_replica(cls, rule: CheckedRule) -> int:
        """An estimate of the peak memory."""

    @abstractmethod
    def advance(self, stops: Sequence[int]) -> Overlaps:
        """Train up to each example number in turn; the overlaps there are `[stop, replica]`."""

    @abstractmethod
    def train(self, stop: int) -> None:
        """`advance` with nothing to record. It waits for the work, so that it can be timed."""

    @abstractmethod
    def weights(self, count: int) -> Tensor:
        """The first `count` replicas' weights, float64 `[count, units, N]`."""

    @abstractmethod
    def rule_state(self) -> Any:
        """The rule's state, with a leading axis of replicas."""

    @abstractmethod
    def students(self) -> Tensor:
        """The replicas in the engine's own representation, for a checkpoint."""

    @abstractmethod
    def restore(self, example: int, students: Tensor, rule_state: Any) -> None:
        """Go on from a checkpoint of an engine with the same `start`."""


def _restored(kind: type[Engine], rule: CheckedRule, start: Start, progress: tuple) -> Engine:
    with plain_torch():
        engine = kind(rule, start)
        engine.restore(*progress)
    return engine
