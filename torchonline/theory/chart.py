"""The coordinates of the ODE: from weights to them, and back."""

from dataclasses import replace

import numpy as np
import torch

from ..dynamics.measures import measure, teacher_coordinates
from ..dynamics.model import Model
from ..dynamics.span import Span
from ..dynamics.state import State, gram, split_coordinates
from ..dynamics.variables import Values
from .snapshot import TheoryState


class Chart:
    """Its directions span the fixed rows, and then what those leave of the start.

    Where the teacher drifts, the directions are the teacher's own, which keeps the digits of a
    small error. The fixed directions are then the last rows, in the teacher's place.

    With `teachers_only` all other directions count as scatter. No coordinate is then redundant, but
    the states cannot be `read`, only `measured`.
    """

    def __init__(self, model: Model, start: TheoryState, teachers_only: bool = False) -> None:
        self._model, span = model, model.span
        turned = span.to_basis(start.mean.to(model.device))
        self._rest = Span(turned[:, span.size :]) if span.size < model.size else None
        parts = [turned[:, : span.size], *([] if self._rest is None else [self._rest.coordinates])]
        self.start = State(torch.cat(parts, 1).cpu().numpy(), start.scatter, start.scalars)
        self._drifting = model.row_layout.drifting
        if teachers_only:
            kept = 0 if self._drifting else span.size
            inside, outside = split_coordinates(self.start.coordinates, kept)
            self.start = State(inside, start.scatter + outside, start.scalars)
        if self._drifting:
            self.start = self._riding(self.start)
        # The task's teachers.
        fixed = teacher_coordinates(model)
        self.fixed = np.pad(fixed, ((0, 0), (0, self.start.coordinates.shape[1] - fixed.shape[1])))

    def _riding(self, state: State) -> State:
        count, teacher = state.coordinates.shape[1], self._model.teacher_rows
        coordinates = np.vstack([state.coordinates, np.eye(count)])
        every = State(coordinates, np.pad(state.scatter, (0, count)), state.scalars)
        along = np.delete(every.gram[:, teacher], teacher, 0)
        across = np.delete(np.eye(len(coordinates)), teacher, 0)
        across[:, teacher] = -along
        return State(along, every.mixed(across, state.scalars).gram, state.scalars)

    def _at_rest(self, states: State) -> State:
        """The inverse of `_riding`, for states `[t, ...]`."""
        if not self._drifting:
            return states
        count, at = len(self._drifting), [self._drifting.start] * len(self._drifting)
        coordinates = np.insert(states.coordinates, at, np.eye(count), 1)
        scatter = np.insert(np.insert(states.scatter, at, 0, 1), at, 0, 2)
        products, rows = gram(coordinates, coordinates) + scatter, self._model.rows
        along = np.ascontiguousarray(products[:, :rows, rows:])
        return State(along, products[:, :rows, :rows] - gram(along, along), states.scalars)

    def measured(self, states: State) -> Values:
        """The variables of the states `[t, ...]` of a chart with `teachers_only`."""
        model, found = self._model, self._at_rest(states)
        room = ((0, 0), (0, 0), (0, model.span.size - found.coordinates.shape[-1]))
        values = measure(model, replace(found, coordinates=np.pad(found.coordinates, room)))
        if self._drifting:  # the chart has lost sight of all that stands still
            values.pop("eps_watch", None)
        if not model.trains_readout:
            values.pop("readout", None)
        return values

    def read(self, states: State) -> tuple[State, TheoryState]:
        """The states `[t, ...]` in the span of the fixed rows, and the last one in N dimensions."""
        found, model = self._at_rest(states), self._model
        inside, outside = split_coordinates(found.coordinates, model.span.size)
        given, size = torch.tensor(found.coordinates[-1], device=model.device), model.span.size
        turned = given.new_zeros(len(given), model.size)
        turned[:, : given.shape[1]] = given
        if self._rest is not None:
            turned[:, size:] = self._rest.from_basis(turned[:, size:])
        mean = model.span.from_basis(turned).contiguous()
        end = TheoryState(mean, found.scatter[-1].copy(), found.scalars[-1].copy())
        return State(inside, outside + found.scatter, found.scalars), end
