"""What a trainer keeps from one fit to the next."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..dynamics.config import Config
from ..dynamics.model import Model
from ..dynamics.starting import Carry
from ..dynamics.state import State
from ..engines.population import Population
from ..theory.snapshot import TheoryState
from .callbacks import Callback
from .fit import Fit
from .history import History
from .modules import Left, write_back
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
    fluctuations: bool = False


class Beginning(NamedTuple):
    """What a fit starts from. None stands for each replica's own, as the last fit left it."""

    weight: Tensor | None  # of all students
    readouts: Tensor | None
    teacher: Tensor | None  # also None where it does not move
    seed: int
    example: int
    schedule: Schedule
    saved_with: tuple[str, str] = ("auto", "auto")  # a checkpoint's engine and back end


@dataclass(eq=False)
class Stage:
    """A fit, together with all that came before it."""

    fit: Fit
    index: int  # how many fits came before
    earlier: History
    settings: list[dict[str, Any]]  # of every fit, this one last
    beginning: Beginning
    handover: Carry
    first_snapshot: TheoryState | None  # of the students, for the theory; None where they ran on
    earlier_paths: list[tuple[Tensor, Tensor]]  # see `paths`
    shows_readout: bool  # whether this fit or an earlier one trains it
    fingerprints: dict[str, Tensor]  # taken at the call: a rule may be changed in place later
    prediction: Prediction
    left: Left = field(default_factory=Left)
    was_interrupted: bool = False
    was_stopped: bool = False  # by a callback
    is_replay: bool = False  # restored from a checkpoint that a later fit's follows

    @property
    def model(self) -> Model:
        return self.fit.model

    @cached_property
    def last_state(self) -> State:
        """Read it only once the fit has ended."""
        return self.fit.state_now()

    @property
    def history(self) -> History:
        return self.earlier + self.fit.history

    def shown(self, history: History) -> History:
        """A readout that no fit has trained is a setting, not a variable."""
        return history if self.shows_readout else history.without("readout")

    @property
    def paths(self) -> list[tuple[Tensor, Tensor]]:
        """Where each teacher that drifted beside these replicas began, and replica 0's ended."""
        paths, first = self.earlier_paths, self.beginning.teacher
        if self.left.teacher is None:
            return paths
        if first is None:
            paths, first = paths[:-1], paths[-1][0]
        return [*paths, (first, self.left.teacher.double())]

    @property
    def has_weights(self) -> bool:
        """Whether its `population` takes N numbers for each row of every replica."""
        engine = self.fit.engine
        return engine.name == "weights" or len(engine.start.rows.weight) > 1

    def write_back(self, given: Config) -> None:
        """Leave replica 0 in the modules."""
        engine, rows = self.fit.engine, self.population(1).weight[0]
        scalars, exponents = engine.scalars()[0], engine.exponents()[0]
        self.left = write_back(given, self.model, rows, exponents, scalars, engine.example)

    def population(self, count: int) -> Population:
        """The first replicas' rows; NaN for those of learners that diverged."""
        dead = np.pad(self.fit.is_dead[:count], ((0, 0), (0, 1)))[:, self.model.row_owners]
        return self.fit.engine.population(count).without(
            torch.from_numpy(dead).to(self.model.device)
        )
