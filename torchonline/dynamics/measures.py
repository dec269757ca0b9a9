"""Every variable of a process: each learner's, and those of the learners together."""

import numpy as np
import torch

from . import observe
from .divergence import largest_squares
from .groups import by_learner, with_learners_at, without_learners
from .layout import Role
from .observables import (
    Values,
    against_truth,
    error_on_task,
    watched_errors,
)
from .process import Process
from .short_rows import at_any_scale
from .state import State, gram, scaled
from .voters import voters_errors


def measure(process: Process, state: State) -> Values:
    """Over the leading axes of `state`, whose coordinates are those in `process.span`.

    A learner that is not finite is NaN, and so is every variable that includes it.
    """
    if process.names and (is_gone := ~np.isfinite(largest_squares(process, state))).any():
        state = with_learners_at(process, state, is_gone, 0.0)
        values = without_learners(process, at_any_scale(process, state, _measured), is_gone)
        return values | _observed_beside(process, state, is_gone)
    return at_any_scale(process, state, _measured)


def _observed_beside(process: Process, state: State, is_gone: np.ndarray) -> Values:
    """The observables, where they are the same whatever the learners that are gone may hold."""
    if not process.observables:
        return {}
    state = state if state.exponents is None else scaled(state, np.exp(state.exponents))
    known = _overlaps(process, *beside_teachers(process, state))
    units = torch.from_numpy(is_gone[..., process.row_owners[process.student_rows]])
    readout = vars(known)["readout"]
    trials = [
        observe.observed(
            process.observables,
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


def _measured(process: Process, state: State) -> Values:
    aligned, teachers = beside_teachers(process, state)
    truth, each = teachers[..., process.problem.truth_rows, :], []
    for index, (learner, memory) in enumerate(
        zip(process.learners, process.split_memory(state.memory), strict=True)
    ):
        problem, own = learner.problem, learner_state(process, aligned, index)
        values = against_truth(problem, own, teachers)
        if problem.watched:
            # Where the truth moves, it is not among the fixed rows.
            fixed = process.span.coordinates.cpu().numpy()
            fixed = np.pad(fixed, ((len(process.shape.drifting), 0), (0, 0)))
            values["eps_watch"] = watched_errors(
                problem, learner_state(process, state, index), fixed
            )
        if learner.rate is not None and "eps_g" in values:
            average = learner_state(process, aligned, index, Role.AVERAGE)
            values["eps_average"] = error_on_task(problem, average, truth)
        if problem.student.readout is not None:
            values["readout"] = own.scalars.copy()
        if memory is not None:
            values["rule_state"] = memory.copy()
        each.append(values)

    values = by_learner(process, each, state.scalars.ndim - 1)
    if process.names:
        values["cosine_between"] = _cosines(process, state)
    if process.voters:
        values |= voters_errors(process, aligned, truth)
    if process.observables:
        values |= observe.observed(process.observables, _overlaps(process, aligned, teachers))
    return values


def beside_teachers(process: Process, state: State) -> tuple[State, np.ndarray]:
    """The state and the problem's teachers in one basis, which follows a teacher that drifts."""
    if process.teacher_factor is None:
        return state, teacher_coordinates(process)
    products = state.gram
    along = np.ascontiguousarray(products[..., process.teacher_rows])
    teachers = teacher_coordinates(process)
    if process.inputs.spectrum is not None:  # then the inputs do not see orthonormal rows
        values, axes = np.linalg.eigh(np.nan_to_num(along[..., process.teacher_rows, :], posinf=0))
        lengths = np.sqrt(np.where(values > 1e-14 * values[..., -1:], values, 0))[..., None, :]
        along = gram(along, (axes / np.where(lengths == 0, np.inf, lengths)).mT)
        teachers = gram(teachers, (axes * lengths).mT)
    return State(along, products - gram(along, along), state.scalars), teachers


def teacher_coordinates(process: Process) -> np.ndarray:
    factor = process.teacher_factor
    return process.problem.teacher_coordinates if factor is None else factor.cpu().numpy()


def learner_state(process: Process, state: State, index: int, role: Role = Role.STUDENT) -> State:
    return state.part(process.rows_of(index, role), process.scalars_of(index))


def _cosines(process: Process, state: State) -> np.ndarray:
    """As a mean over pairs of units, and NaN between learners of different widths."""
    products, lengths, count = state.gram, np.sqrt(state.Q), len(process.learners)
    scales = lengths[..., None] * lengths[..., None, :]
    cosines = np.clip(products / np.where(scales == 0, np.inf, scales), -1, 1)
    between = np.full((*lengths.shape[:-1], count, count), np.nan)
    for a, b in np.ndindex(count, count):
        if process.learners[a].units == process.learners[b].units:
            block = cosines[..., process.rows_of(a), process.rows_of(b)]
            between[..., a, b] = np.ascontiguousarray(block.diagonal(0, -2, -1)).mean(-1)
    return between


def _overlaps(process: Process, state: State, teachers: np.ndarray) -> observe.Overlaps:
    truth = teachers[..., process.problem.truth_rows, :]
    students = state.part(process.student_rows, process.readouts)
    T = gram(truth, truth)
    T = np.broadcast_to(T, (*state.scalars.shape[:-1], *T.shape[-2:]))
    # A readout for only some of the units would be paired with the wrong ones.
    readout = students.scalars[..., : None if all(x.law.scalars for x in process.learners) else 0]
    parts = gram(students.coordinates, truth), students.gram, T, readout
    return observe.Overlaps(*(torch.tensor(part, device="cpu") for part in parts))


def sample_overlaps(process: Process) -> observe.Overlaps:
    """Made-up ones of the right shapes, to try observables on."""
    truth, rows = teacher_coordinates(process)[process.problem.truth_rows], process.rows
    coordinates = 0.3 * np.cos(np.arange(rows * truth.shape[1])).reshape(rows, -1)
    return _overlaps(process, State(coordinates, np.eye(rows), np.ones(process.scalars)), truth)
