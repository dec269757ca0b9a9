"""What a trainer keeps from one fit to the next."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._support.fingerprints import same_values
from ..dynamics.law import Law
from ..models import Student
from ..models.perceptron import out_of_range
from .callbacks import Callback
from .fit import Fit
from .history import History
from .prediction import Prediction
from .schedule import Schedule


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


class Beginning(NamedTuple):
    """What a fit starts from. None stands for each replica's own, as the last fit left it."""

    weight: Tensor | None
    scalars: Tensor | None
    seed: int
    example: int
    schedule: Schedule


@dataclass(eq=False)
class Stage:
    """A fit, together with all that came before it."""

    fit: Fit
    index: int  # how many fits came before
    earlier: History
    settings: list[dict[str, Any]]  # of every fit, this one last
    first_weight: Tensor | None  # the student at the call; None where the replicas ran on
    keeps_scalars: bool  # whether each replica's θ ran on, rather than start from the student's
    shows_readout: bool  # whether this fit or an earlier one trains it
    fingerprints: dict[str, Tensor]  # taken at the call: a rule may be changed in place later
    prediction: Prediction
    written_back: Tensor | None = None  # the weight that it left in the student
    readout_left: Tensor | None = None  # and the readout
    was_rescaled: bool = False  # because the student's dtype could not hold that weight's length
    was_interrupted: bool = False
    was_stopped: bool = False  # by a callback
    is_replay: bool = False  # restored from a checkpoint that a later fit's follows

    @property
    def law(self) -> Law:
        return self.fit.engine.law

    @property
    def history(self) -> History:
        return self.earlier + self.fit.history

    def shown(self, history: History) -> History:
        """A readout that no fit has trained is a setting, not a variable."""
        return history if self.shows_readout else history.without("readout")

    def left(self, student: Student) -> bool:
        """Whether the student's weights are still as this fit left them."""
        is_there = int(student.examples_seen) == self.fit.engine.example
        return (
            is_there
            and self.written_back is not None
            and same_values(self.written_back, student.weight)
        )

    def left_readout(self, student: Student) -> bool:
        return same_values(self.readout_left, student.readout)

    def write_back(self, student: Student) -> None:
        """Leave replica 0 in the student."""
        weight, (rows,) = student.weight, self.weights(1)
        is_rescaled = out_of_range(rows, weight.dtype)[:, None]
        typical = rows.abs().mean(-1, keepdim=True)
        rows = torch.where(is_rescaled, rows * (typical.clamp(1e-15, 1e15) / typical), rows)
        with torch.inference_mode(weight.is_inference()), torch.no_grad():
            weight.copy_(rows)
            student.examples_seen.fill_(self.fit.engine.example)
            if self.law.moves_scalars:
                _write_readout(student, self.fit.engine.scalars()[0] + 0 * rows[:, 0])
        self.written_back = weight.detach().clone()
        self.readout_left = None if student.readout is None else student.readout.detach().clone()
        self.was_rescaled = bool(is_rescaled.any())

    def weights(self, count: int) -> Tensor:
        """The first replicas' weights; NaN for those that diverged."""
        weight = self.fit.engine.weights(count)
        weight[torch.from_numpy(~np.isnan(self.fit.diverged_at[:count]))] = torch.nan
        return weight


def _write_readout(student: Student, values: Tensor) -> None:
    if isinstance(student.readout, torch.nn.Parameter):
        student.readout.copy_(values)
    else:  # not in place, since the user may have given the teacher the same tensor
        student.readout = values.to(student.weight.dtype)
