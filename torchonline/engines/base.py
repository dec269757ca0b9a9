"""The interface of every engine, with its start, its state and the form of its rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._support.reproducibility import plain_torch
from .._support.torch_internals import tree_map_only
from ..dynamics.example import Example
from ..dynamics.layout import Role, of_role
from ..dynamics.model import Model
from ..dynamics.state import State
from . import rescaling
from .population import Key, Population
from .ties import RowTies


@dataclass(frozen=True, eq=False)
class EngineStart:
    """The rows, scalars and random seed with which an engine begins a fit.

    Examples are numbered over all the fits that the student has had.
    """

    rows: Population
    scalars: Tensor  # [replicas, count], or [1, count]
    memory: Any  # with a leading axis of replicas
    replicas: int
    seed: int
    example: int  # the number of the first example
    origin: int  # the number of the example at t = 0
    threads: int = 1
    exponents: Tensor | None = None  # [replicas, rows], from an earlier fit; see `rescaling.py`
    epoch_origin: int = 0  # the number of the example with which a finite set's epochs began

    @property
    def key(self) -> Key:
        """The key for random numbers that are drawn at the start."""
        return self.seed, "start", self.example


class EngineState(NamedTuple):
    """All that an engine changes. Each part has a leading axis of replicas."""

    rows: Tensor  # in the engine's form
    scalars: Tensor
    memory: Any
    exponents: Tensor  # see `rescaling.py`
    # Some engines learn in blocks of examples. If one is stopped inside a block, it replays that
    # block later, from this example number and this state.
    block_start: "tuple[int, EngineState] | None" = None


class WeightForm:
    """How an engine holds the moving rows. This base class holds N weights for each.

    Under a covariance the weights are along its eigenvectors, unless users' code needs them as they
    were given. The subclasses in `reduced.py` hold fewer numbers.

    Attributes:
        starting_rows: the moving rows at the start, `[replicas or 1, rows, coordinates]`.
        fixed: the fixed rows. They may have fewer coordinates, and are 0 in the rest.
        deviations: the inputs' standard deviation along each coordinate, under a covariance.
    """

    deviations: Tensor | None = None
    _spectrum: Any = None  # whose axes the coordinates follow

    def __init__(self, model: Model, start: EngineStart) -> None:
        self._model, self.fixed = model, model.fixed_rows
        self.starting_rows = start.rows.weights(start.key)
        if (spectrum := model.inputs.spectrum) is not None and not model.why_needs_inputs:
            self._spectrum, self.deviations = spectrum, spectrum.deviations
            self.fixed, self.starting_rows = map(spectrum.to_axes, (self.fixed, self.starting_rows))

    def seen(self, rows: Tensor) -> Tensor:
        """The rows as the inputs see them: their products are the covariances of their fields."""
        if self.deviations is None:
            return self._model.inputs.seen(rows)
        return rows * self.deviations[: rows.shape[-1]]

    def split(self, rows: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """A `State`'s parts: coordinates in the fixed rows' span, and the rest's Gram matrix."""
        return self._model.span.split(self.seen(rows))

    def population(self, rows: Tensor, example: int) -> Population:
        """The `Population` of the first replicas, whose `rows` these are at `example`."""
        return Population(self._weights(rows.clone()))

    def _weights(self, rows: Tensor) -> Tensor:
        """The weights of rows that have all N coordinates."""
        return rows if self._spectrum is None else self._spectrum.from_axes(rows)

    def basis(self, rows: Tensor) -> list[Tensor]:
        """What a checkpoint must store with the rows, so that `from_basis` can read them.

        Another build of torch may find other eigenvectors. The weights take less room than those.
        """
        has_axes = self._spectrum is not None and self._spectrum.axes is not None
        return [self._weights(rows).cpu()] if has_axes else []

    def is_left_to_rounding(self) -> bool:
        """Whether another build of torch could give the rows other overlaps with the fixed rows."""
        return False

    def from_basis(self, rows: Tensor, basis: list[Tensor]) -> Tensor:
        """Rows that were stored with this `basis`, in this form's coordinates."""
        if not basis:
            return rows
        rows, weight = rows.to(self.fixed), basis[0].to(self.fixed)
        is_other = (self._weights(rows) - weight).norm(dim=-1) > 1e-12 * weight.norm(dim=-1)
        return self._spectrum.to_axes(weight) if is_other.any() else rows


def wait_for(device: torch.device) -> None:
    """Wait until the work queued on the device's current stream is done."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


class Engine(ABC):
    """The replicas of one fit. Their path depends on `start` alone, and not on where they pause."""

    name: ClassVar[str]
    backend: ClassVar[str]
    make_form: ClassVar[Callable[[Model, EngineStart], WeightForm]] = WeightForm

    def __init__(self, model: Model, start: EngineStart) -> None:
        self.model, self.start, self.form = model, start, type(self).make_form(model, start)
        self.example = start.example  # the number of the next example
        self.rescaling = rescaling.rescaling_for(model)
        roles = Role.STUDENT, Role.BATCH, Role.VELOCITY, Role.AVERAGE
        kinds = [of_role(model.row_places, role) for role in roles]
        heads = [
            start.scalars[:, model.readout_of(index)]
            for index, learner in enumerate(model.learners)
            if learner.student.has_head and learner.trains_readout
        ]
        self.ties = RowTies(start.rows.weight, model.fixed_rows, kinds, heads)
        self.ties.restore(self.form.starting_rows, self.form.fixed)

    def __reduce__(self) -> tuple[Any, ...]:
        """Machine code cannot be copied, so a copy is a new engine that is restored."""
        return _restored, (type(self), self.model, self.start, self.example, self.snapshot())

    @classmethod
    @abstractmethod
    def unsupported(cls, model: Model) -> str | None:
        """Why this engine cannot run the model, whatever operations it uses; or None."""

    @classmethod
    @abstractmethod
    def bytes_per_replica(cls, model: Model) -> int:
        """An estimate of the peak memory."""

    @classmethod
    def bytes_needed(cls, model: Model, replicas: int) -> int:
        """An estimate of the peak memory, with any that is not proportional to the replicas."""
        return replicas * cls.bytes_per_replica(model)

    @abstractmethod
    def _queue(self, stop: int) -> None:
        """Train up to this example number. A GPU may still be at work afterwards."""

    @abstractmethod
    def _view(self) -> EngineState:
        """The state now. It may share memory with the engine."""

    @abstractmethod
    def restore(self, example: int, snapshot: EngineState) -> None:
        """Go on from the snapshot of an engine with the same `start`.

        Each part but the memory may have one replica that stands for all.
        """

    @property
    def starting_lengths(self) -> Tensor:
        """The rows' lengths at the start, `[replicas or 1, rows]`."""
        return self.form.starting_rows.norm(dim=-1)

    def _begin(self) -> None:
        """Set the state to that of `start`. A subclass calls this at the end of `__init__`."""
        start, form = self.start, self.form
        rows, exponents = rescaling.at_start(
            self.rescaling, form.starting_rows, start.exponents, form.seen
        )
        self.restore(start.example, EngineState(rows, start.scalars, start.memory, exponents))

    def from_basis(self, rows: Tensor, basis: list[Tensor]) -> Tensor:
        """Rows that were stored with this `WeightForm.basis`, with equal rows kept equal."""
        if (turned := self.form.from_basis(rows, basis)) is not rows:
            turned = turned.to(self.model.device)
            if not torch.equal(turned.cpu(), rows):
                self.ties.restore(turned, self.form.fixed)
        return turned

    def train(self, stop: int) -> None:
        """Train up to this example number, and wait for the work, so that it can be timed."""
        self._queue(stop)
        wait_for(self.model.device)

    def advance(self, stops: Sequence[int]) -> State:
        """Train up to each example number in turn, and return the states, `[stop, replica]`."""
        states = []
        for stop in stops:
            self._queue(stop)
            states.append(self._state_of(self._view()))
        return State.stack(states)

    def _state_of(self, snapshot: EngineState) -> State:
        memory = None if self.model.memory_shape is None else snapshot.memory.cpu().numpy().copy()
        state = State(
            *self.form.split(snapshot.rows), snapshot.scalars.cpu().numpy().copy(), memory
        )
        with np.errstate(all="ignore"):
            return rescaling.with_exponents(self.rescaling, state, snapshot.exponents)

    def examples_of_set(self, weight: Tensor, numbers: range) -> Example:
        """Some examples of the replicas' training sets; see `TorchSet.examples`."""
        raise NotImplementedError

    def snapshot(self) -> EngineState:
        """A copy of the state now."""
        return copied(self._view())

    def population(self, count: int) -> Population:
        """The rows of the first `count` replicas, without their exponents."""
        population = self.form.population(self._view().rows[:count], self.example)
        self.ties.restore(population.weight, self.model.fixed_rows)
        return population

    def squared_lengths(self) -> np.ndarray:
        """The rows' squared Euclidean lengths, `[replicas, rows]`, without their exponents."""
        return self._view().rows.square().sum(-1).cpu().numpy()

    def exponents(self) -> Tensor:
        """The rows' exponents, for the `EngineStart` of a later fit."""
        return rescaling.for_next_fit(self.rescaling, self._view().exponents)

    def scalars(self) -> Tensor:
        return copied(self._view().scalars)

    def memory(self) -> Any:
        return copied(self._view().memory)


def copied(value: Any) -> Any:
    """`value`, with a contiguous copy of each tensor in it."""
    return tree_map_only(Tensor, lambda x: x.clone(memory_format=torch.contiguous_format), value)


def _restored(kind: type[Engine], model: Model, start: EngineStart, *progress: Any) -> Engine:
    with plain_torch():
        engine = kind(model, start)
        engine.restore(*progress)
    return engine
