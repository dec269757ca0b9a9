"""Every variable of a model: each learner's, and those of the learners together."""

import numpy as np
import torch

from . import observe
from .divergence import largest_squares
from .groups import by_learner, with_learners_at, without_learners
from .layout import Role
from .model import Model
from .observables import (
    Values,
    against_truth,
    error_on_task,
    watched_errors,
)
from .short_rows import at_any_scale
from .state import State, gram, scaled
from .voters import voters_errors


def measure(model: Model, state: State) -> Values:
    """Over the leading axes of `state`, whose coordinates are those in `model.span`.

    A learner that is not finite is NaN, and so is every variable that includes it.
    """
    if model.names and (is_gone := ~np.isfinite(largest_squares(model, state))).any():
        state = with_learners_at(model, state, is_gone, 0.0)
        values = without_learners(model, at_any_scale(model, state, _measured), is_gone)
        return values | _observed_beside(model, state, is_gone)
    return at_any_scale(model, state, _measured)


def _observed_beside(model: Model, state: State, is_gone: np.ndarray) -> Values:
    """The observables, where they are the same whatever the learners that are gone may hold."""
    if not model.observables:
        return {}
    state = state if state.exponents is None else scaled(state, np.exp(state.exponents))
    known = _overlaps(model, *beside_teachers(model, state))
    units = torch.from_numpy(is_gone[..., model.row_owners[model.student_rows]])
    readout = vars(known)["readout"]
    trials = [
        observe.observed(
            model.observables,
            observe.Overlaps(
                known.R.masked_fill(units[..., None], value),
                known.Q.masked_fill(units[..., None] | units[..., None, :], value),
                known.T,
                readout.masked_fill(units[..., : readout.shape[-1]], value),
            ),
        )
        for value in (0.0, 0.7, 1e30, -1e30)
    ]
    return {
        name: np.where(np.all([x[name] == value for x in trials], 0), value, np.nan)
        for name, value in trials[0].items()
    }


def _measured(model: Model, state: State) -> Values:
    aligned, teachers = beside_teachers(model, state)
    truth, each = teachers[..., model.task.truth_rows, :], []
    for index, (learner, memory) in enumerate(
        zip(model.learners, model.split_memory(state.memory), strict=True)
    ):
        student, task, own = learner.student, model.task, learner_state(model, aligned, index)
        values = against_truth(student, task, own, teachers)
        if task.watched:
            # Where the truth moves, it is not among the fixed rows.
            fixed = model.span.coordinates.cpu().numpy()
            fixed = np.pad(fixed, ((len(model.row_layout.drifting), 0), (0, 0)))
            values["eps_watch"] = watched_errors(
                student, task, learner_state(model, state, index), fixed
            )
        if learner.rate is not None and "eps_g" in values:
            average = learner_state(model, aligned, index, Role.AVERAGE)
            values["eps_average"] = error_on_task(student, task, average, truth)
        if student.readout is not None:
            values["readout"] = own.scalars.copy()
        if memory is not None:
            values["rule_state"] = memory.copy()
        each.append(values)

    values = by_learner(model, each, state.scalars.ndim - 1)
    if model.names:
        values["cosine_between"] = _cosines(model, state)
    if model.voters:
        values |= voters_errors(model, aligned, truth)
    if model.observables:
        values |= observe.observed(model.observables, _overlaps(model, aligned, teachers))
    return values


def beside_teachers(model: Model, state: State) -> tuple[State, np.ndarray]:
    """The state and the task's teachers in one basis, which follows a teacher that drifts."""
    if model.teacher_factor is None:
        return state, teacher_coordinates(model)
    products = state.gram
    along = np.ascontiguousarray(products[..., model.teacher_rows])
    teachers = teacher_coordinates(model)
    if model.inputs.spectrum is not None:  # then the inputs do not see orthonormal rows
        values, axes = np.linalg.eigh(np.nan_to_num(along[..., model.teacher_rows, :], posinf=0))
        lengths = np.sqrt(np.where(values > 1e-14 * values[..., -1:], values, 0))[..., None, :]
        along = gram(along, (axes / np.where(lengths == 0, np.inf, lengths)).mT)
        teachers = gram(teachers, (axes * lengths).mT)
    return State(along, products - gram(along, along), state.scalars), teachers


def teacher_coordinates(model: Model) -> np.ndarray:
    factor = model.teacher_factor
    return model.task.teacher_coordinates if factor is None else factor.cpu().numpy()


def learner_state(model: Model, state: State, index: int, role: Role = Role.STUDENT) -> State:
    return state.part(model.rows_of(index, role), model.scalars_of(index))


def _cosines(model: Model, state: State) -> np.ndarray:
    """As a mean over pairs of units, and NaN between learners of different widths."""
    products, lengths, count = state.gram, np.sqrt(state.Q), len(model.learners)
    scales = lengths[..., None] * lengths[..., None, :]
    cosines = np.clip(products / np.where(scales == 0, np.inf, scales), -1, 1)
    between = np.full((*lengths.shape[:-1], count, count), np.nan)
    for a, b in np.ndindex(count, count):
        if model.learners[a].units == model.learners[b].units:
            block = cosines[..., model.rows_of(a), model.rows_of(b)]
            between[..., a, b] = np.ascontiguousarray(block.diagonal(0, -2, -1)).mean(-1)
    return between


def _overlaps(model: Model, state: State, teachers: np.ndarray) -> observe.Overlaps:
    truth = teachers[..., model.task.truth_rows, :]
    students = state.part(model.student_rows, model.readouts)
    T = gram(truth, truth)
    T = np.broadcast_to(T, (*state.scalars.shape[:-1], *T.shape[-2:]))
    # A readout for only some of the units would be paired with the wrong ones.
    readout = students.scalars[..., : None if all(x.lesson.scalars for x in model.learners) else 0]
    parts = gram(students.coordinates, truth), students.gram, T, readout
    return observe.Overlaps(*(torch.tensor(part, device="cpu") for part in parts))


def sample_overlaps(model: Model) -> observe.Overlaps:
    """Made-up ones of the right shapes, to try observables on."""
    truth, rows = teacher_coordinates(model)[model.task.truth_rows], model.rows
    coordinates = 0.3 * np.cos(np.arange(rows * truth.shape[1])).reshape(rows, -1)
    return _overlaps(model, State(coordinates, np.eye(rows), np.ones(model.scalars)), truth)
