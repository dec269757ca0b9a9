"""How far a student is from making no error, which sets how precisely the ODE must be solved."""

from dataclasses import replace
from functools import cache, cached_property

import numpy as np
import torch

from .._support.division import safe_divide
from ..dynamics.errors import output_matrix
from ..dynamics.measures import learner_state
from ..dynamics.model import Model
from ..dynamics.network import Network
from ..dynamics.state import State, dot, square_root, squares
from ..dynamics.task import Task

_FLOAT64_ANGLE = 1e-13
_ROUNDING = 1e-14  # of a difference of squares
_INPUTS, _NUDGE = 256, 1e-4  # on which a head is compared with its teacher, and a step of a field
_LEAST_ANGLE = 1e-3  # stands for the error of a threshold, which the rows do not show


def unit_rows(rows: np.ndarray) -> np.ndarray:
    return safe_divide(rows, np.sqrt(squares(rows))[..., None])


def along_and_across(
    state: State, directions: np.ndarray, least_angle: float = 0.0
) -> tuple[np.ndarray, np.ndarray]:
    """The component of row i along `directions[..., i, :]`, and its distance from that line."""
    along = dot(state.coordinates, directions)
    aside = state.coordinates - along[..., None] * directions
    across = np.sqrt(np.vecdot(aside, aside) + state.spread)
    if least_angle:
        across[across <= least_angle * np.abs(along)] = 0
    return along, across


def angles_between(state: State) -> np.ndarray:
    """The angle of every two rows, with its digits if it is small. Zero rows count as parallel."""
    inverse = safe_divide(1.0, np.sqrt(state.Q))
    directions, scatter = inverse[:, None] * state.coordinates, np.outer(inverse, inverse)
    scatter *= state.scatter
    spreads = scatter.diagonal() + scatter.diagonal()[:, None]
    outside = spreads - 2 * scatter
    outside[outside < _ROUNDING * spreads] = 0
    chords = np.sqrt(squares(directions - directions[:, None]) + outside)
    is_zero = inverse == 0
    return np.where(is_zero != is_zero[:, None], np.pi / 2, 2 * np.arcsin(np.fmin(chords / 2, 1)))


class Distance:
    """A student's distance from the weights that make no error: the truth's, or its tutor's.

    `fixed` holds the coordinates of the fixed rows, and `readout` is a tutor's.
    """

    def __init__(
        self,
        student: Network,
        task: Task,
        fixed: np.ndarray,
        start: State,
        readout: np.ndarray | None = None,
    ) -> None:
        teacher = task.teacher
        self._student, self._teacher, self._readout = student, teacher, readout
        self._has_head = student.has_head or teacher.has_head
        self._truth = fixed[task.shown_rows if task.has_tutor else task.truth_rows]
        # Clusters have no weights that make no error, so there a row's length sets the scale.
        self._has_aim = has_aim = not task.is_labelled_by_clusters
        self._is_linear = has_aim and student.activation == teacher.activation == "linear"
        if self._is_linear:
            self._aim = output_matrix(teacher, readout) @ self._truth
        self.is_angle = has_aim and student.sign_outputs and teacher.sign_outputs
        # The least distance, over the length, that numeric averages have to resolve. Only for sign
        # and linear units does eps_g keep digits below 10⁻¹⁶.
        self.resolution = 1e-14 if self._is_linear or teacher.sign_outputs else 2e-8
        self._shown, self._start = fixed[task.shown_rows], start

    @cached_property
    def _directions(self) -> np.ndarray:
        return unit_rows(self._truth)

    @cached_property
    def least_angle(self) -> float:
        """A smaller angle to a sign teacher is rounding, and counts as 0.

        Otherwise the perceptron rule would leave its teacher at once, where a simulation never
        meets a mistake.
        """
        student, teacher = self._student, self._teacher
        if not (self._has_aim and teacher.sign_outputs and student.units == teacher.units):
            return 0.0
        shown = self._shown.reshape(-1, *self._truth.shape)
        along, across = along_and_across(self._start, unit_rows(shown))
        rounding = max(2 * torch.finfo(student.dtype).eps, _FLOAT64_ANGLE)
        return rounding if (across < rounding * np.abs(along)).any() else _FLOAT64_ANGLE

    def of_rows(self, state: State) -> np.ndarray:
        """How far each row would have to move to make no error. Leading axes are a batch."""
        if not self._has_aim:
            return np.sqrt(state.Q)
        if self.is_angle:
            return along_and_across(state, self._directions)[1]
        if self._is_linear:
            size = squares(output_matrix(self._student, state.scalars)).sum(-1)
            gap = np.sqrt(self._linear_error(state) / np.maximum(size, 1e-150))
            return np.full(state.scatter.shape[:-1], gap[..., None])
        nearest = squares(state.coordinates[..., None, :] - self._truth).min(-1)
        gaps = np.sqrt(nearest + state.spread)
        return np.fmin(gaps, self._by_outputs(state)) if self._has_head else gaps

    def _by_outputs(self, state: State) -> np.ndarray:
        """The distance for heads, whose rows can be far from the teacher's and make no error.

        It is the error of the outputs over their slope. Where they have no slope, it is each row's
        distance from the teacher's span.
        """
        student, teacher, lengths = self._student, self._teacher, np.sqrt(state.Q)
        normals = _normals(self._truth.shape[1] + 2 * student.units)
        nudges, across, along = np.split(normals, [student.units, 2 * student.units], 1)
        factor = square_root(state.scatter, np.sqrt(state.spread))[0]
        fields = along @ state.coordinates.mT + across @ factor.mT

        def outputs(network: Network, fields: np.ndarray, scalars: np.ndarray | None) -> np.ndarray:
            if scalars is not None:
                scalars = scalars if scalars.ndim == 1 else scalars[..., None, :]
                network = network.with_scalars(torch.tensor(scalars, device=network.device))
            return network.respond(torch.tensor(fields, device=network.device)).cpu().numpy()

        own, nudged = (outputs(student, fields + x * nudges, state.scalars) for x in (0, _NUDGE))
        errors = squares(own - outputs(teacher, along @ self._truth.T, self._readout)).sum(-1)
        slopes = squares(nudged - own).sum(-1)[..., None] / _NUDGE**2
        aside = state.coordinates - state.coordinates @ np.linalg.pinv(self._truth) @ self._truth
        outside = np.sqrt(squares(aside) + state.spread) + _LEAST_ANGLE * lengths
        is_flat = student.is_classifier | (slopes == 0)
        return np.where(is_flat, outside, np.sqrt(safe_divide(errors[..., None], slopes)))

    def of_readout(self, state: State) -> float:
        """How far the readout would have to move, if that is known, and at most its own size."""
        size = np.abs(self._student.readout_in(state.scalars)).max()
        if self._student.has_head:  # a bias passes through 0, so its size is no scale
            return min(max(size, 1), self.of_rows(state).max() or 1)
        if not self._is_linear:
            return size
        return min(size, np.sqrt(self._linear_error(state) / max(state.Q.sum(), 1e-150)))

    def _linear_error(self, state: State) -> np.ndarray:
        readout = output_matrix(self._student, state.scalars)
        inside = squares(self._aim - readout @ state.coordinates).sum(-1)
        return inside + np.maximum((readout @ state.scatter @ readout.mT).trace(0, -2, -1), 0)


@cache
def _normals(width: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((_INPUTS, width))


def distances_of(model: Model, fixed: np.ndarray, start: State) -> list[Distance]:
    """Each learner's distance from the truth. `fixed` has the teachers' coordinates."""
    return [
        Distance(learner.student, model.task, fixed, learner_state(model, start, index))
        for index, learner in enumerate(model.learners)
    ]


def slow_units(model: Model) -> np.ndarray:
    """A size for each slow variable, which stands in for its own where that is near 0.

    It is how far the rule's made-up examples move the variable in one unit of time. A mean of 0 is
    known only to a share of that. It is at most 1, or the starting value if that is larger.
    """
    found = [np.empty(0)]
    for learner in model.learners:
        if not len((lesson := learner.lesson).initial_state):
            continue
        most = np.fmax(lesson.initial_state.abs().cpu().numpy(), 1)
        if (g := lesson.sample_update.scalar_change) is not None:
            speeds = g[:, learner.student.readout_size :].abs().nanmean(0).cpu().numpy()
            most = np.where(speeds > 0, np.fmin(speeds, most), most)
        found.append(most)
    return np.concatenate(found)


def keeps_sign(model: Model) -> np.ndarray:
    """Which slow variables seem to stand still at 0. Those keep their digits as they vanish."""
    found = []
    for lesson in (learner.lesson for learner in model.learners):
        for entry in range(lesson.student.readout_size, lesson.scalars):
            scalars = lesson.sample.scalars.clone()
            scalars[..., entry] = 0
            g = lesson(replace(lesson.sample, scalars=scalars)).scalar_change
            found.append(g is None or not g[:, entry].any())
    return np.array(found, bool)


def row_gaps(
    model: Model, distances: list[Distance], state: State, lengths: np.ndarray | None = None
) -> np.ndarray:
    """Each row's length, or a student unit's distance from making no error if that is less."""
    gaps = np.sqrt(state.Q) if lengths is None else lengths.copy()
    if model.is_plain:
        return np.minimum(distances[0].of_rows(state), gaps)
    for index, distance in enumerate(distances):
        rows, own = model.rows_of(index), learner_state(model, state, index)
        gaps[..., rows] = np.minimum(distance.of_rows(own), gaps[..., rows])
    return gaps
