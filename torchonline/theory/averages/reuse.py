"""Keeps a rule's values on a mesh, so that students nearby need only new weights."""

from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

import numpy as np

from ..._support.gaussian.adaptive import Unresolved

_KEPT = 4  # tables; more than one, since the stages of a step do not move in one direction
_COMPARED_WITHIN = 2  # radii
_SLACK = 10  # tolerances

Table = TypeVar("Table")


class Tables(Generic[Table]):
    """The last few tables, each with the place that it was made for and the radius it holds in."""

    def __init__(self, keep: bool) -> None:
        self._kept: deque[tuple[np.ndarray, np.ndarray, Table]] = deque(maxlen=_KEPT * keep)

    def moments(
        self,
        place: np.ndarray,
        radius: np.ndarray,
        make: Callable[[], Table],
        weigh: Callable[[Table], np.ndarray],
        tolerance: float,
    ) -> np.ndarray:
        """`weigh` a table that holds at `place`, or a new one, which holds within `radius` of it.

        `weigh` gives two rows that are linear in f, then ⟨f²⟩ and any ⟨λ⟩ and ⟨g⟩.

        Raises:
            Unresolved: if a new table disagrees with its neighbour. One of them has then missed a
                feature of the rule, and reusing its values would hide that error.
        """
        neighbour = None
        for centre, within, table in self._kept:
            if centre.shape == place.shape:
                distance = np.abs(place - centre)
                if (distance <= within).all():
                    return weigh(table)
                if (distance <= _COMPARED_WITHIN * within).all():
                    neighbour = table
        table = make()
        self._kept.appendleft((place, radius, table))
        moments = weigh(table)
        if neighbour is not None:
            sizes = np.abs(moments).max(1, keepdims=True)
            sizes[:2] = np.maximum(sizes[:2], np.sqrt(sizes[2]))
            if (np.abs(weigh(neighbour) - moments) > _SLACK * tolerance * sizes).any():
                raise Unresolved("its meshes disagree")
        return moments


def reweighted(
    z: np.ndarray, stretch: np.ndarray | float, shift: np.ndarray | float
) -> tuple[np.ndarray, np.ndarray]:
    """The points `stretch z + shift`, and the factors that carry normal weights over to them."""
    moved = stretch * z + shift
    return moved, stretch * np.exp(0.5 * (z * z - moved * moved))
