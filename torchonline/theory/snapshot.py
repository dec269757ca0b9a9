"""What the theory knows of the rows between two fits."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ..dynamics.starting import Handover


@dataclass(frozen=True)
class Snapshot:
    """The moving rows are `mean`, plus a part that is orthogonal to every fixed vector.

    That is all that a later teacher can see of them, so the theory runs on across a switch.
    """

    mean: Tensor  # float64 [rows, N]
    scatter: np.ndarray  # [rows, rows]: the Gram matrix of the other part
    scalars: np.ndarray = field(default_factory=lambda: np.empty(0))  # θ

    @staticmethod
    def of(weights: Tensor) -> "Snapshot":
        """With the mean overlaps of `[count, rows, N]`."""
        rest = weights - (mean := weights.mean(0))
        return Snapshot(mean, (rest @ rest.mT).mean(0).cpu().numpy())

    def handed_over(self, handover: Handover) -> "Snapshot":
        added, index = handover.added, handover.sources
        return Snapshot(
            torch.cat([self.mean.to(added), added])[index],
            np.pad(self.scatter, (0, len(added)))[np.ix_(index, index)],
            handover.scalars(torch.from_numpy(self.scalars)[None])[0].numpy(),
        )
