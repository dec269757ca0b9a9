"""Every variable of a process: each learner's, and those of the learners together."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from . import observe
from .divergence import largest_squares
from .layout import Role
from .observables import (
    Values,
    against_truth,
    error_on_task,
    watched_errors,
)
from .process import Process
from .state import State, gram, scaled
from .variables import is_per_learner
from .voters import voters_errors

_OF_DIRECTIONS = ("R_J", "R_BJ", "cosine_between")
_OF_LENGTHS = ("Q", "R", "R_matrix", "Q_matrix")
_OF_VOTERS = ("eps_vote", "eps_vote_error", "eps_mean")


def measure(process: Process, state: State) -> Values:
    """Over the leading axes of `state`, whose coordinates are those in `process.span`.

    A learner that is not finite is NaN, and so is every variable that includes it.
    """
    if process.names and (is_gone := ~np.isfinite(largest_squares(process, state))).any():
        state = with_learners_at(process, state, is_gone, 0.0)
        values = without_learners(process, _at_any_scale(process, state), is_gone)
        return values | _observed_beside(process, state, is_gone)
    return _at_any_scale(process, state)


def with_learners_at(process: Process, state: State, chosen: np.ndarray, value: float) -> State:
    """With `value` for all numbers of the `chosen` learners, `[..., learners]`."""
    chosen = np.concatenate([chosen, np.zeros_like(chosen[..., :1])], -1)
    rows, scalars = chosen[..., process.row_owners], chosen[..., process.scalar_owners]
    return State(
        np.where(rows[..., None], value, state.coordinates),
        np.where(rows[..., None] | rows[..., None, :], value, state.scatter),
        np.where(scalars, value, state.scalars),
        state.memory,
        None if state.exponents is None else np.where(rows, 0.0, state.exponents),
    )


def without_learners(process: Process, values: Values, chosen: np.ndarray) -> Values:
    """With NaN in each variable that includes one of the `chosen` learners, `[..., learners]`."""

    def mask(name: str) -> Any:
        if not process.names:
            return chosen[..., 0]
        if name == "cosine_between":
            return chosen[..., None] | chosen[..., None, :]
        if name in _OF_VOTERS:
            return chosen[..., list(process.voters)].any(-1)
        return chosen if is_per_learner(name) else chosen.all(-1)

    return {k: np.where(with_axes(mask(k), v.ndim), np.nan, v) for k, v in values.items()}


def with_exponent(process: Process, state: State, exponent: float) -> np.ndarray:
    """`[..., learners]`: whether one of a learner's units has this exponent."""
    assert state.exponents is not None
    rows = map(process.rows_of, range(len(process.learners)))
    return np.stack([(state.exponents[..., own] == exponent).any(-1) for own in rows], -1)


def as_answering(process: Process, state: State) -> State:
    """The state without exponents in which each learner gives the answers that it really gives."""
    if state.exponents is None or not state.exponents.any():
        return state
    keeps = np.array([x.needs_direction for x in process.learners] + [True])[process.row_owners]
    return scaled(state, np.exp(np.where(keeps & (state.exponents != -np.inf), 0, state.exponents)))


def _at_any_scale(process: Process, state: State) -> Values:
    """Lengths may underflow to 0, so directions are taken from the rows as they are held."""
    if (exponents := state.exponents) is None or not exponents.any():
        return _measured(process, state)
    held, scales = _measured(process, state), np.exp(exponents)
    real = _measured(process, scaled(state, scales))
    values = _measured(process, as_answering(process, state))
    values |= {name: real[name] for name in _OF_LENGTHS if name in real}
    if process.observables:
        shorter = np.where(exponents == 0, 1, np.geomspace(1e-3, 1e-9, exponents.shape[-1]))
        others = _measured(process, scaled(state, shorter))
        underflows = ((scales**2 * state.Q < 1e-290) & (exponents != 0)).any(-1)
        has_no_direction = np.isneginf(exponents).any(-1)
        for name in process.observables:
            values[name] = np.where(
                underflows,
                _past_underflow(real[name], held[name], others[name], has_no_direction),
                real[name],
            )
    own = [process.rows_of(index) for index in range(len(process.learners))]
    lengths = scales * np.sqrt(state.Q)  # float64 holds them long after their squares
    each = [{"l": lengths[..., rows].mean(-1)} for rows in own]
    values |= by_learner(process, each, exponents.ndim - 1)
    if "eps_mean" in values and process.learners[process.voters[0]].needs_direction:
        rows, relative = np.array([np.r_[own[i]] for i in process.voters]), np.zeros_like(scales)
        relative[..., rows] = exponents[..., rows] - exponents[..., rows].max(-2, keepdims=True)
        values["eps_mean"] = _measured(process, scaled(state, np.exp(relative)))["eps_mean"]
    directions = {name: held[name] for name in _OF_DIRECTIONS if name in held}
    return values | without_learners(process, directions, with_exponent(process, state, -np.inf))


def _past_underflow(
    real: np.ndarray, held: np.ndarray, shorter: np.ndarray, has_no_direction: Any
) -> np.ndarray:
    """An observable whose Q underflows. One that no length changes is that of the held rows."""
    is_of_directions, is_finite = np.isclose(held, shorter, 1e-9, 0), np.isfinite(real)
    is_known = np.where(is_finite, np.isclose(held, real, 1e-9, 0), ~has_no_direction)
    return np.where(
        is_of_directions, np.where(is_known, held, np.nan), np.where(is_finite, real, np.nan)
    )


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


def by_learner(process: Process, each: Sequence[Values], leading: int) -> Values:
    """With an axis of learners after the `leading` ones, and NaN where a learner has no entry."""
    if not process.names:
        return each[0]
    joined = {}
    for name in dict.fromkeys(name for values in each for name in values):
        parts = {index: values[name] for index, values in enumerate(each) if name in values}
        axes = max(part.ndim for part in parts.values())
        parts = {index: with_axes(part, axes) for index, part in parts.items()}
        shape = np.max([part.shape for part in parts.values()], 0).astype(int)
        whole = np.full((len(each), *shape), np.nan)
        for index, part in parts.items():
            whole[index, ...][tuple(map(slice, part.shape))] = part
        joined[name] = np.moveaxis(whole, 0, leading)
    return joined


def with_axes(array: np.ndarray, count: int) -> np.ndarray:
    """With axes of length 1 added at the end. Two rules' states need not have as many."""
    return array.reshape(array.shape + (1,) * (count - array.ndim))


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
