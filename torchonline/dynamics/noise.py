"""Which of an example's random numbers each learner gets.

A network answers an example once. So all who learn from it see the same noisy label, and a tutor's
label is the noisy output that the tutor itself learns from.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .example import Example
from .learner import Learner, Turn

_POOLS = {"normal": "normals", "uniform": "uniforms"}


class Noise:
    def __init__(self, learners: Sequence[Learner]) -> None:
        self._columns: dict[tuple[Any, ...], slice] = {}
        counts = dict.fromkeys(_POOLS, 0)
        for index, learner in enumerate(learners):
            for turn in learner.turns:
                for key in _keys(index, turn):
                    kind, width = key[:2]
                    if key not in self._columns:
                        self._columns[key] = slice(counts[kind], counts[kind] + width)
                        counts[kind] += width
        self.normals, self.uniforms = counts.values()

    def columns(self, index: int, turn: Turn, kind: str) -> list[slice]:
        """Those of the example's normals or uniforms that the lesson's law takes, in its order."""
        return [self._columns[key] for key in _keys(index, turn) if key[0] == kind]

    def for_turn(self, index: int, turn: Turn, example: Example) -> dict[str, Any]:
        taken = {}
        for kind, pool in _POOLS.items():
            parts = [getattr(example, pool)[:, at] for at in self.columns(index, turn, kind)]
            taken[pool] = torch.cat(parts, 1) if parts else None
        return taken


def _keys(index: int, turn: Turn) -> Iterator[tuple[Any, ...]]:
    """A key for each draw. Draws with equal keys are the same numbers."""
    for place, draw in enumerate(turn.lesson.draws):
        owners = {"target": turn.tutor, "output": index, "rule": (index, place)}
        yield draw.kind, draw.width, owners[draw.purpose]
