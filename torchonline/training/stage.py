"""What a trainer keeps from one fit to the next."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..models import Student
from .callbacks import Callback
from .fit import Fit
from .history import History
from .prediction import Prediction


@dataclass(frozen=True)
class Options:
    """A trainer's checked arguments."""

    replicas: int
    engine: str
    backend: str
    theory: str | None
    test_size: int
    callbacks: tuple[Callback, ...]
    progress: bool | None


@dataclass(eq=False)
class Stage:
    """A fit, together with all that came before it."""

    fit: Fit
    index: int  # how many fits came before
    earlier: History
    settings: list[dict[str, Any]]  # of every fit, this one last
    first_weight: Tensor | None  # the student at the call; None where the replicas ran on
    fingerprints: dict[str, Tensor]  # taken at the call: a rule may be changed in place later
    prediction: Prediction
    written_back: Tensor | None = None  # the weight that it left in the student
    was_interrupted: bool = False
    was_stopped: bool = False  # by a callback
    is_replay: bool = False  # restored from a checkpoint that a later fit's follows

    @property
    def history(self) -> History:
        return self.earlier + self.fit.history

    def left(self, student: Student) -> bool:
        """Whether the student is still as this fit left it."""
        written, weight = self.written_back, student.weight.detach()
        if written is None or written.shape != weight.shape:
            return False
        same_values = torch.allclose(weight.to(written), written, rtol=0, atol=0, equal_nan=True)
        return same_values and int(student.examples_seen) == self.fit.engine.example

    def weights(self, count: int) -> Tensor:
        """The first replicas' weights; NaN for those that diverged."""
        weight = self.fit.engine.weights(count)
        weight[torch.from_numpy(~np.isnan(self.fit.diverged_at[:count]))] = torch.nan
        return weight
