"""Computes every variable of a result from a `State`, for simulation and theory alike."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from .._support.division import safe_divide
from . import observables
from .divergence import largest_squares
from .groups import by_learner, with_learners_at, without_learners
from .integrals.means import ADAPTIVE, COMPARING, Sampling
from .layout import Role
from .mean_errors import mean_errors
from .model import Model
from .network import Network
from .padding import with_axes
from .state import State, dot, gram, scaled, squares
from .task import Task
from .variables import ERROR_SUFFIX, Values, user_error_variables
from .vote import voters_errors

_OF_DIRECTIONS = ("R_J", "R_BJ", "cosine_between")
_OF_LENGTHS = ("Q", "R", "R_matrix", "Q_matrix")


def measure(model: Model, state: State, sampling: Sampling = ADAPTIVE) -> Values:
    """All variables, over the leading axes of `state`, whose coordinates are in `model.span`.

    A learner that is not finite is NaN, and so is every variable that includes it.
    """
    measured = partial(_measured, sampling=sampling)
    if model.names and (is_gone := ~np.isfinite(largest_squares(model, state))).any():
        state = with_learners_at(model, state, is_gone, 0.0)
        values = without_learners(model, at_any_scale(model, state, measured), is_gone)
        return values | _observables_of_survivors(model, state, is_gone)
    return at_any_scale(model, state, measured)


def for_comparing(model: Model, state: State) -> Values:
    """The built-in variables, at little cost. Differences between close states are still right."""
    return measure(replace(model, errors={}, observables={}), state, COMPARING)


def _observables_of_survivors(model: Model, state: State, is_gone: np.ndarray) -> Values:
    """The observables whose values do not depend on the learners that have diverged."""
    if not model.observables:
        return {}
    state = state if state.exponents is None else scaled(state, np.exp(state.exponents))
    known = _overlaps(model, *in_teachers_basis(model, state))
    units = torch.from_numpy(is_gone[..., model.row_owners[model.student_rows]])
    readout, slow = vars(known)["readout"], vars(known)["state"]
    of_readout, of_slow = (
        torch.from_numpy(is_gone[..., model.scalar_owners[entries]])
        for entries in (model.readout_entries, model.state_entries)
    )
    trials = [
        observables.observed(
            model.observables,
            observables.OrderParameters(
                known.R.masked_fill(units[..., None], value),
                known.Q.masked_fill(units[..., None] | units[..., None, :], value),
                known.T,
                readout.masked_fill(of_readout[..., : readout.shape[-1]], value),
                slow.masked_fill(of_slow, value),
            ),
        )
        for value in (0.0, 0.7, 1e30, -1e30)
    ]
    return {
        name: np.where(np.all([x[name] == value for x in trials], 0), value, np.nan)
        for name, value in trials[0].items()
    }


def _measured(model: Model, state: State, sampling: Sampling) -> Values:
    aligned, teachers = in_teachers_basis(model, state)
    truth, each = teachers[..., model.task.truth_rows, :], []
    for index, (learner, memory) in enumerate(
        zip(model.learners, model.split_memory(state.memory), strict=True)
    ):
        student, task, own = learner.student, model.task, learner_state(model, aligned, index)
        values = {}
        if task.why_not_gaussian is None:
            values = mean_errors(model, "", [student], own, truth, sampling)
        values |= _against_truth(student, task, own, teachers)
        if task.watched:
            values |= _watched_errors(model, student, learner_state(model, state, index), sampling)
        if learner.averaging_rate is not None and "eps_g" in values:
            average = learner_state(model, aligned, index, Role.AVERAGE)
            values |= mean_errors(model, "_average", [student], average, truth, sampling)
        if student.readout is not None:
            values["readout"] = student.readout_in(own.scalars).copy()
        if len(learner.lesson.initial_state):
            values["rule_state"] = own.scalars[..., student.readout_size :].copy()
        elif memory is not None and learner.episodes is None:
            values["rule_state"] = memory.copy()
        each.append(values)

    values = by_learner(model, each, state.scalars.ndim - 1)
    if model.names:
        values["cosine_between"] = _cosines(model, state)
    if model.voters:
        values |= voters_errors(model, aligned, truth, sampling)
    if model.observables:
        values |= observables.observed(model.observables, _overlaps(model, aligned, teachers))
    return values


def _against_truth(student: Network, task: Task, state: State, teachers: np.ndarray) -> Values:
    """The overlaps of one student, over the leading axes of `state`.

    `teachers` has the coordinates of the task's teachers, in the basis that `state` uses. It
    may have the same leading axes.
    """
    truth, inside, Q = teachers[..., task.truth_rows, :], state.coordinates, state.Q
    values = {}
    if task.pairs_with(student):
        R = dot(inside, truth)
        values["R_J"] = _cosine(R, Q, truth).mean(-1)
        values["R"] = R.mean(-1)
    values["Q"], values["l"] = Q.mean(-1), np.sqrt(Q).mean(-1)
    values["R_matrix"] = gram(inside, truth)
    values["Q_matrix"] = state.gram
    if task.members and task.pairs_with(student):
        members = teachers[task.shown_rows].reshape(task.members, *truth.shape)
        overlap = dot(inside[..., None, :, :], members)
        values["R_BJ"] = _cosine(overlap, Q[..., None, :], members).mean(-1)
    return values


def _watched_errors(model: Model, student: Network, state: State, sampling: Sampling) -> Values:
    # Where the truth moves, it is not among the fixed rows.
    fixed = model.span.coordinates.cpu().numpy()
    fixed = np.pad(fixed, ((len(model.row_layout.drifting), 0), (0, 0)))
    each = [
        mean_errors(model, "_watch", [student], state, fixed[rows], sampling, name)
        for name, (_, rows) in model.task.watched.items()
    ]
    return {name: np.stack([x[name] for x in each], -1) for name in each[0]}


def _cosine(overlap: np.ndarray, Q: np.ndarray, teacher: np.ndarray) -> np.ndarray:
    lengths = np.sqrt(Q) * np.sqrt(squares(teacher))
    return np.clip(safe_divide(overlap, lengths), -1, 1)


def in_teachers_basis(model: Model, state: State) -> tuple[State, np.ndarray]:
    """The state and the task's teachers in one basis, which follows a teacher that drifts."""
    if model.teacher_factor is None:
        return state, teacher_coordinates(model)
    products = state.gram
    along = np.ascontiguousarray(products[..., model.teacher_rows])
    teachers = teacher_coordinates(model)
    if model.inputs.spectrum is not None:  # then the inputs do not see orthonormal rows
        values, axes = np.linalg.eigh(np.nan_to_num(along[..., model.teacher_rows, :], posinf=0))
        lengths = np.sqrt(np.where(values > 1e-14 * values[..., -1:], values, 0))[..., None, :]
        along = gram(along, safe_divide(axes, lengths).mT)
        teachers = gram(teachers, (axes * lengths).mT)
    return State(along, products - gram(along, along), state.scalars), teachers


def teacher_coordinates(model: Model) -> np.ndarray:
    """The teachers' rows in the basis of `in_teachers_basis`."""
    factor = model.teacher_factor
    return model.task.teacher_coordinates if factor is None else factor.cpu().numpy()


def learner_state(model: Model, state: State, index: int, role: Role = Role.STUDENT) -> State:
    return state.part(model.rows_of(index, role), model.scalars_of(index))


def _cosines(model: Model, state: State) -> np.ndarray:
    """The cosines between learners: a mean over paired units, or NaN for different widths."""
    products, lengths, count = state.gram, np.sqrt(state.Q), len(model.learners)
    scales = lengths[..., None] * lengths[..., None, :]
    cosines = np.clip(safe_divide(products, scales), -1, 1)
    between = np.full((*lengths.shape[:-1], count, count), np.nan)
    for a, b in np.ndindex(count, count):
        if model.learners[a].units == model.learners[b].units:
            block = cosines[..., model.rows_of(a), model.rows_of(b)]
            between[..., a, b] = np.ascontiguousarray(block.diagonal(0, -2, -1)).mean(-1)
    return between


def _overlaps(model: Model, state: State, teachers: np.ndarray) -> observables.OrderParameters:
    truth = teachers[..., model.task.truth_rows, :]
    students = state.part(model.student_rows, model.own_scalars)
    T = gram(truth, truth)
    T = np.broadcast_to(T, (*state.scalars.shape[:-1], *T.shape[-2:]))
    readout, slow = (state.scalars[..., at] for at in (model.readout_entries, model.state_entries))
    # A readout for only some of the units would be paired with the wrong ones.
    readout = readout[..., : None if all(x.student.readout_size for x in model.learners) else 0]
    parts = gram(students.coordinates, truth), students.gram, T, readout, slow
    return observables.OrderParameters(*(torch.tensor(part, device="cpu") for part in parts))


def sample_overlaps(model: Model) -> observables.OrderParameters:
    """Made-up overlaps of the right shapes, to try observables on."""
    truth, rows = teacher_coordinates(model)[model.task.truth_rows], model.rows
    coordinates = 0.3 * np.cos(np.arange(rows * truth.shape[1])).reshape(rows, -1)
    return _overlaps(model, State(coordinates, np.eye(rows), np.ones(model.scalars)), truth)


# Rows that are too short for float64, and so are held with an exponent.


def with_exponent(model: Model, state: State, exponent: float) -> np.ndarray:
    """`[..., learners]`: whether one of a learner's units has this exponent."""
    assert state.exponents is not None
    rows = map(model.rows_of, range(len(model.learners)))
    return np.stack([(state.exponents[..., own] == exponent).any(-1) for own in rows], -1)


def without_exponents(model: Model, state: State) -> State:
    """A state without exponents, in which each learner gives its true answers.

    A unit whose activation jumps at 0 keeps its held length, since only its direction matters.
    """
    if state.exponents is None or not state.exponents.any():
        return state
    keeps = np.array([x.needs_direction for x in model.learners] + [True])[model.row_owners]
    return scaled(state, np.exp(np.where(keeps & (state.exponents != -np.inf), 0, state.exponents)))


def at_any_scale(model: Model, state: State, measure: Callable[[Model, State], Values]) -> Values:
    """The variables of a state with exponents, from a function that can `measure` one without.

    Lengths may underflow to 0, so directions are taken from the rows as they are held.
    """
    if (exponents := state.exponents) is None or not exponents.any():
        return measure(model, state)
    held, scales = measure(model, state), np.exp(exponents)
    real = measure(model, scaled(state, scales))
    values = measure(model, without_exponents(model, state))
    values |= {name: real[name] for name in _OF_LENGTHS if name in real}
    if own_names := [
        x for x in (*model.observables, *user_error_variables(model.errors)) if x in real
    ]:
        shorter = np.where(exponents == 0, 1, np.geomspace(1e-3, 1e-9, exponents.shape[-1]))
        others = measure(model, scaled(state, shorter))
        underflows = ((scales**2 * state.Q < 1e-290) & (exponents != 0)).any(-1)
        has_no_direction = np.isneginf(exponents).any(-1)
        for name in own_names:
            is_past, is_lost = (
                with_axes(np.array(x), real[name].ndim) for x in (underflows, has_no_direction)
            )
            past = _past_underflow(real[name], held[name], others[name], is_lost)
            values[name] = np.where(is_past, past, real[name])
            if name not in model.observables:
                values[name + ERROR_SUFFIX] = real[name + ERROR_SUFFIX] + 0 * values[name]
    own = [model.rows_of(index) for index in range(len(model.learners))]
    lengths = scales * np.sqrt(state.Q)  # float64 holds them long after their squares
    each = [{"l": lengths[..., rows].mean(-1)} for rows in own]
    values |= by_learner(model, each, exponents.ndim - 1)
    if "eps_mean" in values and model.learners[model.voters[0]].needs_direction:
        rows, relative = np.array([np.r_[own[i]] for i in model.voters]), np.zeros_like(scales)
        relative[..., rows] = exponents[..., rows] - exponents[..., rows].max(-2, keepdims=True)
        values["eps_mean"] = measure(model, scaled(state, np.exp(relative)))["eps_mean"]
    directions = {name: held[name] for name in _OF_DIRECTIONS if name in held}
    return values | without_learners(model, directions, with_exponent(model, state, -np.inf))


def _past_underflow(
    real: np.ndarray, held: np.ndarray, shorter: np.ndarray, has_no_direction: Any
) -> np.ndarray:
    """An observable's or an error function's values where Q underflows.

    If the lengths do not change it, it is taken from the rows as they are held.
    """
    is_of_directions, is_finite = np.isclose(held, shorter, 1e-9, 0), np.isfinite(real)
    is_known = np.where(is_finite, np.isclose(held, real, 1e-9, 0), ~has_no_direction)
    return np.where(
        is_of_directions, np.where(is_known, held, np.nan), np.where(is_finite, real, np.nan)
    )
