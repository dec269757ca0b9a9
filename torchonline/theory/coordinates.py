"""The variables in which the theory follows a model's rows, and their form for white inputs.

A `State` has each row's coordinates along some fixed directions, and the *scatter*: the Gram matrix
of what those directions leave. `Coordinates` chooses the directions, converts between a state, a
flat vector and the weights, and knows how large a change of each entry is.
"""

import copy
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Self

import numpy as np
import torch

from .._support.division import safe_divide
from ..dynamics import layout
from ..dynamics.integrals.means import ADAPTIVE, Sampling
from ..dynamics.layout import Role
from ..dynamics.measures import learner_state, measure, teacher_coordinates
from ..dynamics.model import Model
from ..dynamics.padding import with_zeros
from ..dynamics.span import Span
from ..dynamics.state import State, dot, gram, scaled, split_coordinates, squares
from ..dynamics.variables import BUILT_IN_ERROR, ERROR_SUFFIX, Values, error_name
from .averages.base import Accuracy, Averages, Moments
from .budget import Budget
from .distance import distances_of, keeps_sign, row_gaps, slow_units
from .trajectory import TheoryState

# A row that shrinks without end is kept near this squared length, and its exponent has the rest.
LEAST_Q = 1e-200
_SCALE_OF_ZERO = 1e-6  # stands for the size of a row or a readout that is exactly 0
_NEAR_ZERO = 0.1  # the least size of a slow variable, as a share of its `slow_units`
_TINY_SLOW = 1e-30  # the further share, down to which one that `keeps_sign` is followed


class Coordinates(ABC):
    """The interface of `WhiteCoordinates` and `ModeCoordinates`.

    Minimal coordinates count all that is not along the teachers as scatter. No entry is then
    redundant, so a Jacobian has a meaning, but the direction of the start is forgotten.
    Coordinates for a check may be cruder, so that the error estimate covers them.
    """

    start: State
    fixed: np.ndarray  # the task's teachers, in the directions of a `seen` state
    teachers: np.ndarray  # the same in the directions of a state
    is_exact = True  # false if a spectrum had to be binned
    mean_variance = 1.0  # of the inputs
    pace = 1.0  # how much faster than under white inputs a row may move

    def __init__(
        self,
        model: Model,
        start: TheoryState,
        budget: Budget,
        is_minimal: bool = False,
        is_check: bool = False,
    ) -> None:
        self.model, self.budget, self.is_minimal = model, budget, is_minimal
        self.start = self._place(start, is_check)
        self.rows = len(self.start.coordinates)
        self._distances = distances_of(model, self.fixed, self.seen(self.start))
        units, firsts = slow_units(model), [x.lesson.initial_state.cpu() for x in model.learners]
        # A rule may be singular where a slow variable is 0, but not if it starts there.
        self._least_slow_sizes = units * np.where(torch.cat(firsts).numpy(), _NEAR_ZERO, 1)
        self._slow_floors = units * np.where(keeps_sign(model), _TINY_SLOW, 1)
        # A readout that vanishes is measured against its start, as a row is against its teacher.
        readout = np.abs(self.start.scalars[model.readout_entries]).max(initial=0)
        # A head's bias is measured against a field, whatever it starts at.
        self._least_readout_size = 1.0 if model.has_head else _NEAR_ZERO * min(readout or 1, 1)
        self._describe_rows()
        self._lay_out_vector()

    # What depends on the inputs.

    @abstractmethod
    def _place(self, start: TheoryState, is_check: bool) -> State:
        """Chooses the directions, sets `fixed` and `teachers`, and returns the start."""

    @abstractmethod
    def read(self, states: State) -> tuple[State, TheoryState]:
        """The states `[t, ...]` in the span of the fixed rows, and the last one in N dimensions."""

    @abstractmethod
    def _measurable(self, states: State) -> State:
        """The states `[t, ...]` in the span of the fixed rows."""

    def seen(self, state: State) -> State:
        """The state as the inputs see it, which is the one that the averages take."""
        return state

    def euclidean(self, state: State) -> State:
        """The state with the overlaps of the weights themselves. It is linear in the state."""
        return state

    def moments(self, averages: Averages, t: float, state: State) -> Moments:
        """The averages over one example, in these coordinates."""
        return averages(t, state)

    def with_scatter(self, state: State, variances: np.ndarray) -> State:
        """The state with independent noise on each row, which adds `variances` to its fields."""
        return State(state.coordinates, state.scatter + np.diag(variances), state.scalars)

    def accuracy(self, of_averages: Accuracy) -> Accuracy:
        """How closely it is worth following the equations in these coordinates."""
        return of_averages

    def chance(self, states: State) -> np.ndarray | None:
        """`[t, rows]`: how much Q differs between runs along a few axes, if there are such axes."""
        return None

    def for_check(self, start: TheoryState) -> Self:
        return type(self)(self.model, start, self.budget, self.is_minimal, is_check=True)

    def measure(self, states: State, sampling: Sampling = ADAPTIVE) -> Values:
        """The variables of the states `[t, ...]`, without a readout that is not trained."""
        measurable = replace(self._measurable(states), memory=states.memory)
        values = measure(self.model, measurable, sampling)
        if not self.model.trains_readout:
            values.pop("readout", None)
        return values

    # What each row is to the learners.

    def _describe_rows(self) -> None:
        model, count = self.model, self.rows
        # A row's leader is the student unit that it follows, and its owner is that unit's learner.
        self.leaders, self.owners = np.arange(count), np.full(count, -1)
        # Whether the row is of a sign unit, whose error needs only its direction; whether that
        # error is its angle from the teacher; and whether the row is rescaled to a fixed length.
        self.is_sign, self.is_angle, self.is_held = np.zeros((3, count), bool)
        # Pairs of units of one committee, in which a unit ceases to matter as it vanishes.
        self.share_output = np.eye(count, dtype=bool)
        for (role, index), rows in model.row_places.items():
            if role is Role.TEACHER:
                continue
            if role is Role.INPUT:  # these rows are 0 in the theory, so any leader will do
                self.leaders[rows] = model.rows_of(index).start
                continue
            network = model.learners[index].student
            if network.readout is not None and network.activation in ("linear", "erf", "relu"):
                self.share_output[np.ix_(rows, rows)] = True
            self.leaders[rows], self.owners[rows] = model.row_places[Role.STUDENT, index], index
            self.is_sign[rows] = network.sign_outputs
            self.is_angle[rows] = self._distances[index].is_angle
            self.is_held[rows] = network.spherical and role is Role.STUDENT
        self.may_vanish = (self.owners >= 0) & ~self.is_held[self.leaders]
        self._has_held_rows = bool(self.is_held.any())
        self._held_Q = self.leading_Q(self.start)

    def leading_Q(self, state: State) -> np.ndarray:
        """The squared Euclidean length of each row's leader."""
        return self.euclidean(state).Q[..., self.leaders]

    def longest_Q(self, state: State) -> np.ndarray:
        """`leading_Q`, but in a committee that of its longest unit."""
        return (self.share_output * self.leading_Q(state)[..., None, :]).max(-1)

    def gaps(self, seen: State) -> np.ndarray:
        """How far each row's leader is from making no error, and never more than its length."""
        return row_gaps(self.model, self._distances, seen)[..., self.leaders]

    # Rows of a fixed length.

    def holding(self, are_held: np.ndarray, state: State) -> Self:
        """A copy that also rescales these rows, so that their leaders keep the state's lengths."""
        other = copy.copy(self)
        other.is_held, other._has_held_rows = self.is_held | are_held, True
        other._held_Q = np.where(are_held, self.leading_Q(state), self._held_Q)
        return other

    def rescaled(self, state: State) -> State:
        """The state with the held rows at their lengths."""
        if not self._has_held_rows:
            return state
        ratios = np.sqrt(safe_divide(self._held_Q, self.leading_Q(state)))
        return replace(scaled(state, np.where(self.is_held, ratios, 1)), exponents=state.exponents)

    def growth(self, change: State, state: State, is_finite: bool = False) -> np.ndarray:
        """The change of the logarithm of each row's Euclidean length."""
        return growth(self.euclidean(change), self.euclidean(state), is_finite)

    def along_spheres(self, change: State, state: State, is_finite: bool = False) -> State:
        """What `rescaled` leaves of a change of the state, or of a batch of small changes."""
        if not self._has_held_rows:
            return change
        logs = np.where(self.is_held, self.growth(change, state, is_finite)[..., self.leaders], 0)
        if not is_finite:
            return shrunk(change, state, logs)
        # expm1 keeps the digits of a change that is far smaller than the state.
        change, column = scaled(change, np.exp(-logs)), logs[:, None]
        coordinates = change.coordinates + np.expm1(-column) * state.coordinates
        scatter = change.scatter + np.expm1(-column - logs) * state.scatter
        return State(coordinates, scatter, change.scalars)

    # The flat vector: the coordinates, each scatter's upper triangle, and the scalars that move.

    def _lay_out_vector(self) -> None:
        """The vector leaves out a batch's sums and an episode's inputs: between two they are 0."""
        model, start, count = self.model, self.start, self.rows
        first = max(layout.of_role(model.row_places, x).stop for x in (Role.INPUT, Role.BATCH))
        self.packed_rows = slice(first, count)
        self.upper = i, j = np.add(np.nonzero(~np.tri(count - first, k=-1, dtype=bool)), first)
        places = np.arange(start.scatter.size).reshape(start.scatter.shape)
        self._of_scatter = places[..., i, j].ravel()
        self._is_trained = model.moving_scalars
        self._of_scalars = np.flatnonzero(self._is_trained)
        is_own = np.arange(model.scalars) < model.own_scalars.stop
        self._fixed_scalars = np.where(is_own, start.scalars, 0)

        # Each number's place in the vector, or −1 for one that is left out.
        self.slots = slots = State(
            *(np.full(x.shape, -1) for x in (start.coordinates, start.scatter, start.scalars))
        )
        split = start.coordinates[first:].size
        end = split + len(self._of_scatter)
        self.size = end + len(self._of_scalars)
        slots.coordinates[first:] = np.arange(split).reshape(count - first, -1)
        entries = np.arange(split, end).reshape(*start.scatter.shape[:-2], -1)
        slots.scatter[..., i, j] = slots.scatter[..., j, i] = entries
        slots.scalars[self._of_scalars] = np.arange(end, self.size)

    def pack(self, state: State, *more: np.ndarray) -> np.ndarray:
        """The vector of a state or of a change, followed by `more`. Leading axes are a batch."""
        coordinates, scatter = state.coordinates, state.scatter
        if self.packed_rows.start:
            coordinates = coordinates[..., self.packed_rows, :]
        if coordinates.ndim == 2:
            parts = [coordinates.ravel(), scatter.take(self._of_scatter)]
        else:
            shape = (*coordinates.shape[:-2], -1)
            parts = [coordinates.reshape(shape), scatter.reshape(shape).take(self._of_scatter, -1)]
        if len(self._of_scalars):
            parts.append(state.scalars.take(self._of_scalars, -1))
        return np.concatenate([*parts, *more], -1)

    def unpack_change(self, y: np.ndarray) -> State:
        """The inverse of `pack`. Any entries of `y` after the first `size` are ignored."""
        slots, scalars = self.slots, self._fixed_scalars
        if self.packed_rows.start:
            y = np.concatenate([y, np.zeros((*y.shape[:-1], 1))], -1)
        if len(self._of_scalars):
            scalars = np.where(self._is_trained, y.take(slots.scalars, -1), scalars)
        elif y.ndim > 1:
            scalars = scalars + 0 * y[..., :1] if scalars.size else y[..., :0]
        return State(y.take(slots.coordinates, -1), y.take(slots.scatter, -1), scalars)

    def unpack(self, y: np.ndarray) -> State:
        """The state of a vector, with the held rows at their lengths."""
        return self.rescaled(self.unpack_change(y))

    # How large a change of each entry is.

    def _spread_sizes(self, along: np.ndarray, across: np.ndarray, state: State) -> State:
        coordinates = np.broadcast_to(along[..., None], state.coordinates.shape)
        return State(coordinates, across[..., None] * across[..., None, :], state.scalars)

    def entry_sizes(self, along: np.ndarray, across: np.ndarray, state: State) -> np.ndarray:
        """A size for each entry, from sizes of each seen row along and across the teachers."""
        sizes, slow = np.abs(state.scalars), self.model.state_entries
        largest = sizes[..., self.model.readout_entries].max(-1, initial=0, keepdims=True)
        scalars = np.fmax(largest, self._least_readout_size) * np.ones_like(sizes)
        scalars[..., slow] = sizes[..., slow] + self._least_slow_sizes
        return self.pack(replace(self._spread_sizes(along, across, state), scalars=scalars))

    def row_sizes(self, seen: State) -> np.ndarray:
        """A typical length for each row. Only a sign unit may be far shorter than its teacher."""
        lengths, teacher = np.sqrt(seen.Q[self.leaders]), np.sqrt(squares(self.fixed).max())
        return np.where(self.is_sign & (lengths > 0), lengths, np.fmax(lengths, teacher or 1))

    def sizes(self, state: State) -> np.ndarray:
        """A typical size for each entry."""
        size = self.row_sizes(self.seen(state))
        return self.entry_sizes(size, size, state)

    def scales(self, state: State) -> np.ndarray:
        """The change of each entry that would change the error, or the rule's averages, wholly."""
        gaps = np.fmax(self.gaps(seen := self.seen(state)), 1e-60)
        return self.entry_sizes(gaps, np.sqrt(seen.spread + 0.01 * gaps**2), state)

    def tolerances(self, state: State, accuracy: Accuracy, relative: float) -> State:
        """The change of each number of the state that moves eps_g or Q by the share `relative`."""
        lengths, roundoff = np.sqrt(state.Q), max(accuracy.rounding, accuracy.noise_rounding)
        gaps = row_gaps(self.model, self._distances, state, lengths)[self.leaders]
        lengths = lengths[self.leaders]
        gaps += (roundoff + accuracy.least_gap) * lengths
        gaps[lengths == 0] = _SCALE_OF_ZERO
        # A unit that vanishes still meets the rounding of its committee's whole output.
        lengths = np.maximum.reduce(self.share_output * lengths, 1)
        errors = relative * gaps + roundoff * lengths
        own = relative * np.abs(state.scatter)
        if self.model.has_head:  # a part that a head ignores, as softmax does the mean, may stay
            own = np.fmin(own, relative * np.outer(gaps, gaps) + roundoff * np.abs(state.scatter))
        scatter = errors[:, None] * gaps + own
        if accuracy.noise_rounding:
            scatter += accuracy.noise_rounding * np.outer(lengths, lengths)
        if accuracy.between:
            owners, widths = self.owners[:, None], gaps + np.sqrt(state.spread)
            is_between = (owners != owners.T) & (np.minimum(owners, owners.T) >= 0)
            scatter += accuracy.between * is_between * np.outer(widths, widths)
        # An angle does not depend on the row's length.
        of_angles = relative * self.is_angle[:, None] * np.abs(state.coordinates)
        model, scalars = self.model, np.ones(state.scalars.shape)
        for index, distance in enumerate(self._distances if model.trains_readout else ()):
            size = np.abs(state.scalars[model.readout_of(index)]).max(initial=0)
            gap = (
                distance.of_readout(learner_state(model, state, index)) if size else _SCALE_OF_ZERO
            )
            scalars[model.readout_of(index)] = relative * gap + roundoff * size
        if len(slow := model.state_entries):
            # A slow variable may vanish with the error, and must keep its digits as it does.
            nearness = np.fmin(gaps / np.fmax(lengths, _SCALE_OF_ZERO), 1)[model.student_rows].min()
            least = (relative * _NEAR_ZERO * nearness + roundoff) * self._slow_floors
            scalars[slow] = (relative + roundoff) * np.abs(state.scalars[slow]) + least
        return State(errors[:, None] + of_angles, (scatter + scatter.T) / 2, scalars)


class WhiteCoordinates(Coordinates):
    """The directions span the fixed rows, and then what those leave of the start.

    They serve white inputs and clusters. Where the teacher drifts, the directions are the teacher's
    own, which keeps the digits of a small error. The fixed directions are then the last rows.
    """

    def _place(self, start: TheoryState, is_check: bool) -> State:
        model, span, self._given = self.model, self.model.span, start
        turned = span.to_basis(start.mean.to(model.device))
        self._rest = Span(turned[:, span.size :]) if span.size < model.size else None
        parts = [turned[:, : span.size], *([] if self._rest is None else [self._rest.coordinates])]
        state = State(torch.cat(parts, 1).cpu().numpy(), start.scatter, start.scalars)
        self._drifting = model.row_layout.drifting
        if self.is_minimal:
            kept = 0 if self._drifting else span.size
            inside, outside = split_coordinates(state.coordinates, kept)
            state = State(inside, start.scatter + outside, start.scalars)
        if self._drifting:
            state = self._to_teacher_frame(state)
        fixed = teacher_coordinates(model)
        self.fixed = self.teachers = with_zeros(fixed, state.coordinates.shape[1] - fixed.shape[1])
        return state

    def for_check(self, start: TheoryState) -> Self:
        return self if start is self._given else super().for_check(start)

    def _to_teacher_frame(self, state: State) -> State:
        count, teacher = state.coordinates.shape[1], self.model.teacher_rows
        coordinates = np.vstack([state.coordinates, np.eye(count)])
        every = State(coordinates, with_zeros(state.scatter, count, count), state.scalars)
        along = np.delete(every.gram[:, teacher], teacher, 0)
        across = np.delete(np.eye(len(coordinates)), teacher, 0)
        across[:, teacher] = -along
        return State(along, every.mixed(across, state.scalars).gram, state.scalars)

    def _to_fixed_frame(self, states: State) -> State:
        """The inverse of `_to_teacher_frame`, for states `[t, ...]`."""
        if not self._drifting:
            return State(states.coordinates, states.scatter, states.scalars)
        count, at = len(self._drifting), [self._drifting.start] * len(self._drifting)
        coordinates = np.insert(states.coordinates, at, np.eye(count), 1)
        scatter = np.insert(np.insert(states.scatter, at, 0, 1), at, 0, 2)
        products, rows = gram(coordinates, coordinates) + scatter, self.model.rows
        along = np.ascontiguousarray(products[:, :rows, rows:])
        return State(along, products[:, :rows, :rows] - gram(along, along), states.scalars)

    def _in_span(self, found: State) -> State:
        if (missing := self.model.span.size - found.coordinates.shape[-1]) > 0:
            return replace(found, coordinates=with_zeros(found.coordinates, missing))
        inside, outside = split_coordinates(found.coordinates, self.model.span.size)
        return State(inside, outside + found.scatter, found.scalars)

    def _measurable(self, states: State) -> State:
        return self._in_span(self._to_fixed_frame(states))

    def measure(self, states: State, sampling: Sampling = ADAPTIVE) -> Values:
        values = super().measure(states, sampling)
        if self._drifting and self.is_minimal:  # watched teachers are not tracked in that frame
            for function in (BUILT_IN_ERROR, *self.model.errors):
                for suffix in ("", ERROR_SUFFIX):
                    values.pop(error_name(function, "_watch") + suffix, None)
        return values

    def read(self, states: State) -> tuple[State, TheoryState]:
        found, model = self._to_fixed_frame(states), self.model
        last, size = found.coordinates[-1], model.span.size
        turned = torch.from_numpy(with_zeros(last, model.size - last.shape[1])).to(model.device)
        if self._rest is not None:
            turned[:, size:] = self._rest.from_basis(turned[:, size:])
        mean = model.span.from_basis(turned).contiguous()
        end = TheoryState(mean, found.scatter[-1].copy(), found.scalars[-1].copy())
        return self._in_span(found), end


def growth(change: State, state: State, is_finite: bool = False) -> np.ndarray:
    """The change of the logarithm of each row's length. Unless it is finite, `change` is a rate."""
    gain = dot(change.coordinates, state.coordinates) + change.scatter.diagonal(0, -2, -1) / 2
    if not is_finite:
        return safe_divide(gain, state.Q)
    return np.log1p(safe_divide(2 * gain + squares(change.coordinates), state.Q)) / 2


def shrunk(rates: State, state: State, shrinkage: np.ndarray) -> State:
    """The rates, if each row also shrinks at its rate in `shrinkage`."""
    column = shrinkage[..., None]
    sums = column + column.mT
    if state.scatter.ndim > state.coordinates.ndim:  # a scatter for each node
        sums = sums[..., None, :, :]
    scatter = rates.scatter - sums * state.scatter
    return State(rates.coordinates - column * state.coordinates, scatter, rates.scalars)
