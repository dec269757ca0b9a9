"""Recorded points, over any number of fits."""

from dataclasses import dataclass, field

import numpy as np

from ..dynamics.measures import with_axes
from ..dynamics.observables import Values


@dataclass(frozen=True, eq=False)
class History:
    times: np.ndarray = field(default_factory=lambda: np.empty(0))
    values: Values = field(default_factory=dict)  # each [t, ...]

    def __len__(self) -> int:
        return len(self.times)

    def __getitem__(self, index: slice | np.ndarray) -> "History":
        return History(self.times[index], {name: v[index] for name, v in self.values.items()})

    def __add__(self, later: "History") -> "History":
        """A variable that one side lacks, or has fewer entries of, is NaN there."""
        if not len(self) and not self.values:
            return later
        joined = {}
        for name in self.values | later.values:
            parts = [(0, self.values.get(name)), (len(self), later.values.get(name))]
            present = [(first, part) for first, part in parts if part is not None]
            axes = max(part.ndim for _, part in present)
            present = [(first, with_axes(part, axes)) for first, part in present]
            shape = np.max([part.shape[1:] for _, part in present], axis=0).astype(int)
            joined[name] = np.full((len(self) + len(later), *shape), np.nan)
            for first, part in present:
                joined[name][first:][tuple(map(slice, part.shape))] = part
        return History(np.concatenate([self.times, later.times]), joined)

    def without(self, name: str) -> "History":
        return History(self.times, {key: v for key, v in self.values.items() if key != name})
