"""Which of an example's random numbers each learner gets.

A network answers an example once. So all who learn from it see the same noisy label, and a tutor's
label is the noisy output that the tutor itself learns from.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .example import Example
from .learner import Learner, Lesson

_POOLS = {"normal": "normals", "uniform": "uniforms"}


class Noise:
    def __init__(self, learners: Sequence[Learner]) -> None:
        self._columns: dict[tuple[Any, ...], slice] = {}
        counts = dict.fromkeys(_POOLS, 0)
        for index, learner in enumerate(learners):
            for lesson in learner.lessons:
                for key in _keys(index, lesson):
                    law, width = key[:2]
                    if key not in self._columns:
                        self._columns[key] = slice(counts[law], counts[law] + width)
                        counts[law] += width
        self.normals, self.uniforms = counts.values()

    def columns(self, index: int, lesson: Lesson, law: str) -> list[slice]:
        """Those of the example's normals or uniforms that the lesson's law takes, in its order."""
        return [self._columns[key] for key in _keys(index, lesson) if key[0] == law]

    def for_lesson(self, index: int, lesson: Lesson, example: Example) -> dict[str, Any]:
        taken = {}
        for law, pool in _POOLS.items():
            parts = [getattr(example, pool)[:, at] for at in self.columns(index, lesson, law)]
            taken[pool] = torch.cat(parts, 1) if parts else None
        return taken


def _keys(index: int, lesson: Lesson) -> Iterator[tuple[Any, ...]]:
    """A key for each draw. Draws with equal keys are the same numbers."""
    for place, draw in enumerate(lesson.law.draws):
        owners = {"target": lesson.tutor, "output": index, "rule": (index, place)}
        yield draw.law, draw.width, owners[draw.purpose]
