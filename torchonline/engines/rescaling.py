"""Rows that shrink without end, as AdaTron's do under noisy labels, would underflow.

If the trace proves that a unit learns alike at every scale, the engines hold its row at a length
that float64 can compute with, and count what they have added in an exponent: the true row is
exp(exponent) times the held one. Any other row shrinks as it is, and is marked once it is lost.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from ..compiler import CannotCompile, Program, trace
from ..compiler.proportions import Monomial, ProportionProver
from ..dynamics.layout import Role
from ..dynamics.model import Model
from ..dynamics.state import State

HELD_Q = 1e-40
_GAP = math.log(1e-20)  # a student that is this much shorter than its average no longer moves it
_LOST_Q = 1e-280
# Two exponents are marks: of a row that has been zero so far, and of one that has underflowed.
_ZERO, _LOST = -math.inf, math.inf


class LearnerRescaling(NamedTuple):
    """One learner's units. Other rows are named by their first, and there are as many."""

    rows: range
    together: tuple[int, ...]  # the rows that share its exponent: its own, a velocity and a batch
    average: int | None
    is_scaled: bool
    needs_direction: bool


class Rescaling(NamedTuple):
    holds: tuple[LearnerRescaling, ...]
    period: int  # examples between two looks at the lengths


class _MathFunctions(NamedTuple):
    """The functions for one kind of value: tensors, or a kernel's lanes."""

    where: Callable[..., Any]
    log: Callable[..., Any]
    exp: Callable[..., Any]


TENSORS = _MathFunctions(torch.where, torch.log, torch.exp)
_known: WeakKeyDictionary[Model, Rescaling] = WeakKeyDictionary()


def rescaling_for(model: Model) -> Rescaling:
    if model not in _known:
        holds = tuple(_hold(model, index) for index in range(len(model.learners)))
        kept = (
            1 - torch.as_tensor(learner.lesson.sample_update.shrinkage) / model.size
            for learner, hold in zip(model.learners, holds, strict=True)
            if hold.is_scaled
        )
        # Such a shrinkage could take a row from HELD_Q to nothing between two rare looks.
        _known[model] = Rescaling(holds, 1 if any((x.abs() < 0.1).any() for x in kept) else 64)
    return _known[model]


def _hold(model: Model, index: int) -> LearnerRescaling:
    firsts = {role: at.start for (role, i), at in model.row_places.items() if i == index}
    roles = Role.STUDENT, Role.VELOCITY, Role.BATCH
    rows = model.row_places[Role.STUDENT, index]
    together = tuple(firsts[role] for role in roles if role in firsts)
    is_scaled = not any(x.is_spherical and x.rows == rows for x in model.row_layout.blocks)
    try:
        is_scaled = is_scaled and all(
            _is_scale_free(model, trace(model), [first + k for first in together])
            for k in range(len(rows))
        )
    except CannotCompile:
        is_scaled = False
    needs_direction = model.learners[index].needs_direction
    return LearnerRescaling(rows, together, firsts.get(Role.AVERAGE), is_scaled, needs_direction)


def _is_scale_free(model: Model, program: Program, rows: list[int]) -> bool:
    """Whether scaling these rows scales their f alike, and changes nothing else."""
    frame, names = program.frame, ProportionProver()
    with_overlap = [run.first + i for run in model.row_layout.overlaps for i in range(run.length)]
    powers = {frame.field[i]: 1 for i in rows} | {frame.Q[i]: 2 for i in rows}
    powers |= {frame.R[column]: 1 for column, i in enumerate(with_overlap) if i in rows}
    changes = [frame.change[i] for i in rows]

    def update(scale: float) -> list[Monomial]:
        """With those rows' f divided by the scale."""
        inputs = {
            name: [names.atom(slot).times(scale ** powers.get(slot, 0)) for slot in slots]
            for name, slots in frame._asdict().items()
            if slots.stop <= frame.change.start
        }
        values = names.run(program, inputs, None, None)
        return [
            names.atom("update", [values[slot]], scale if slot in changes else 1.0)
            for slot in range(frame.change.start, frame[-1].stop)
        ]

    return update(1.0) == update(math.pi)


def marked(maths: _MathFunctions, exponent: Any, Q: Any) -> Any:
    """A student row's exponent after a look at its Q, as the inputs see it."""
    is_zero = exponent == _ZERO
    return maths.where(
        Q < _LOST_Q, maths.where(is_zero, _ZERO, _LOST), maths.where(is_zero, 0.0, exponent)
    )


def rescaled(
    maths: _MathFunctions, exponents: list[Any], squares: list[Any]
) -> list[tuple[Any, Any]]:
    """For a student row and then any average: the factor to apply, and the new exponent."""
    where, held = maths.where, math.log(HELD_Q) / 2
    known = [where(x != x, 10 * held, x) for x in exponents]  # an unknown length stays held
    logs = [x + 0.5 * maths.log(Q) for x, Q in zip(known, squares, strict=True)]
    shared = where(logs[0] > logs[-1], logs[0], logs[-1]) - held
    shared = where(shared < 0.0, shared, 0.0)
    alone = logs[0] - (held + _GAP)
    wanted = [where(alone < shared, alone, shared), shared]
    is_live = (known[0] > _ZERO) * (known[0] < _LOST)
    return [
        (where(is_live, maths.exp(old - new), 1.0), where(is_live * (x == x), new, x))
        for x, old, new in zip(exponents, known, wanted, strict=False)
    ]


def groups(hold: LearnerRescaling) -> list[tuple[int, ...]]:
    """The first rows that each answer of `rescaled` is for. The first of each has the exponent."""
    return [hold.together] if hold.average is None else [hold.together, (hold.average,)]


def units(hold: LearnerRescaling, first: int) -> slice:
    return slice(first, first + len(hold.rows))


def at_start(
    rescaling: Rescaling, rows: Tensor, exponents: Tensor | None, seen: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """The rows and exponents to begin with, given those that an earlier fit has `passed_on`."""
    if exponents is None:
        exponents = rows.new_full(rows.shape[:2], _ZERO)
    is_zero, exponents = exponents == _ZERO, exponents.nan_to_num(torch.nan, 0, 0)
    if exponents.any():
        rows = rows.expand(len(exponents), -1, -1).clone()
        for own, sharing in _unscaled(rescaling):
            # A row that would underflow stays just above that, so that it keeps its direction.
            least = (1e5 * _LOST_Q**0.5 / rows[:, own].norm(dim=-1)).log().clamp(max=0)
            factor, exponents[:, own] = exponents[:, own].fmax(least).exp(), 0
            for part in sharing:
                rows[:, part] *= factor[..., None]
    Q = seen(rows).square().sum(-1)
    for own in (units(hold, hold.rows.start) for hold in rescaling.holds):
        before = torch.where(is_zero[:, own], _ZERO, exponents[:, own])
        exponents[:, own] = marked(TENSORS, before, Q[:, own])
    return rows, exponents


def _unscaled(rescaling: Rescaling) -> Iterator[tuple[slice, list[slice]]]:
    for hold in rescaling.holds:
        for firsts in () if hold.is_scaled else groups(hold):
            yield units(hold, firsts[0]), [units(hold, first) for first in firsts]


def passed_on(rescaling: Rescaling, exponents: Tensor) -> Tensor:
    """With an exponent of its own for every row."""
    exponents = exponents.clone()
    for hold in rescaling.holds:
        for first in hold.together[1:]:
            exponents[:, units(hold, first)] = exponents[:, units(hold, hold.rows.start)]
    return exponents


def with_exponents(rescaling: Rescaling, state: State, exponents: Tensor) -> State:
    """The marks become those of a `State`, which knows of rows that vanished since a look."""
    found, is_short = exponents.cpu().numpy().copy(), state.Q < _LOST_Q
    for hold in rescaling.holds if found.any() or is_short.any() else ():
        rows = units(hold, hold.rows.start)
        own, was_zero = found[..., rows], found[..., rows] == _ZERO
        # A row that has grown again is right, unless its scale or its answers meanwhile were not.
        stays_lost = (own == _LOST) & (hold.is_scaled or hold.needs_direction)
        is_zero = was_zero & ~state.coordinates[..., rows, :].any(-1) & (state.Q[..., rows] == 0)
        unknown = np.where(was_zero & hold.needs_direction, np.inf, -np.inf)
        is_unknown = stays_lost | (is_short[..., rows] & ~is_zero)
        own[...] = np.where(is_unknown, unknown, np.where(np.isinf(own), 0.0, own))
    return replace(state, exponents=found)
