"""Keeps rows that shrink without end, as AdaTron's do under noisy labels, from underflowing.

A unit is *free of scale* if scaling its row scales its f alike, and changes nothing else. Where the
trace proves that, the engines *hold* a very short row at Q = `HELD_Q`, and count the missing factor
in an *exponent*: the true row is exp(exponent) times the held one. Any other row shrinks as it is,
and its exponent gets a mark once it has underflowed.
"""

import math
import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from ..compiler import CannotCompile, trace
from ..compiler.lanes import Array, Index, Lanes, library, where
from ..compiler.program import ProgramFrame
from ..compiler.proportions import Scaling, prove_scalings
from ..dynamics.layout import Role, as_slice
from ..dynamics.model import Model
from ..dynamics.state import State

HELD_Q = 1e-40
_GAP = math.log(1e-20)  # a student that is this much shorter than its average no longer moves it
_LOST_Q = 1e-280
_TOGETHER = Role.STUDENT, Role.VELOCITY, Role.BATCH  # the rows that share one exponent
# Two exponents are marks: of a row that has been zero so far, and of one that has underflowed.
_ZERO, _LOST = -math.inf, math.inf


class LearnerRescaling(NamedTuple):
    """How one learner's rows are rescaled.

    `together` and `average` give the first of as many rows as the learner has units.
    """

    rows: range  # its weights
    together: tuple[int, ...]  # the rows that share one exponent: weights, velocity and batch
    average: int | None
    is_scaled: bool  # whether every unit is free of scale, so that its row may be held
    needs_direction: bool  # whether its answers depend on a row's direction, however short it is

    @property
    def groups(self) -> list[tuple[int, ...]]:
        """The first rows of each group that shares an exponent. A group's first row keeps it."""
        return [self.together] if self.average is None else [self.together, (self.average,)]

    def units_at(self, first: int) -> slice:
        """One row for each of the learner's units, from the row `first`."""
        return slice(first, first + len(self.rows))


class Rescaling(NamedTuple):
    """How a model's rows are rescaled."""

    learners: tuple[LearnerRescaling, ...]
    period: int  # examples between two checks of the lengths


class _MathFunctions(NamedTuple):
    """The functions for one kind of value, so that tensors and kernels share each formula."""

    where: Callable[..., Any]
    log: Callable[..., Any]
    exp: Callable[..., Any]


_TENSORS = _MathFunctions(torch.where, torch.log, torch.exp)
_LANES = _MathFunctions(where, partial(library, "log"), partial(library, "exp"))
_known: WeakKeyDictionary[Any, dict[tuple, Rescaling]] = WeakKeyDictionary()


def rescaling_for(model: Model) -> Rescaling:
    """The model's rescaling. It is proved once for models that share their trace and rows."""
    known = _known.setdefault(model.recording, {})
    key = model.row_layout, model.size, *(learner.needs_direction for learner in model.learners)
    if key not in known:
        learners = _learner_rescalings(model)
        kept = (
            1 - torch.as_tensor(learner.lesson.sample_update.shrinkage) / model.size
            for learner, own in zip(model.learners, learners, strict=True)
            if own.is_scaled
        )
        # A shrinkage near N could take a row from HELD_Q to underflow within 64 examples.
        known[key] = Rescaling(learners, 1 if any((x.abs() < 0.1).any() for x in kept) else 64)
    return known[key]


def _learner_rescalings(model: Model) -> tuple[LearnerRescaling, ...]:
    places, blocks = model.row_places, {block.rows: block for block in model.row_layout.blocks}
    learners, candidates = [], []
    for index, learner in enumerate(model.learners):
        block = blocks[places[Role.STUDENT, index]]
        firsts = {role: places[role, index].start for role in Role if (role, index) in places}
        together = tuple(firsts[role] for role in _TOGETHER if role in firsts)
        average, needs_direction = firsts.get(Role.AVERAGE), learner.needs_direction
        learners.append(LearnerRescaling(block.rows, together, average, False, needs_direction))
        if not (block.is_spherical or block.dense_sources or block.shows_overlaps):
            candidates.append(index)
    with suppress(CannotCompile):
        program = trace(model)
        claims = [_free_of_scale(model, program.frame, learners[index]) for index in candidates]
        for index, is_proved in zip(candidates, prove_scalings(program, claims), strict=True):
            learners[index] = learners[index]._replace(is_scaled=is_proved)
    return tuple(learners)


def _free_of_scale(model: Model, frame: ProgramFrame, learner: LearnerRescaling) -> Scaling:
    """The claim that scaling any unit's rows scales their f alike, and changes nothing else.

    Every unit gets a scale of its own, unrelated to the others', so that one proof serves them all.
    """
    generator = random.Random(0)
    scales = [generator.uniform(2, 4) for _ in learner.rows]
    with_overlap = [run.first + i for run in model.row_layout.overlaps for i in range(run.length)]
    rows = {first + k: scale for first in learner.together for k, scale in enumerate(scales)}
    inputs = [(frame.field[i], scale) for i, scale in rows.items()]
    inputs += [(frame.Q[i], scale**2) for i, scale in rows.items()]
    inputs += [(frame.R[column], rows[i]) for column, i in enumerate(with_overlap) if i in rows]
    return Scaling(tuple(inputs), tuple((frame.change[i], scale) for i, scale in rows.items()))


def _marked(maths: _MathFunctions, exponent: Any, Q: Any) -> Any:
    """A student row's exponent, with the mark that its Q calls for."""
    is_zero = exponent == _ZERO
    return maths.where(
        Q < _LOST_Q, maths.where(is_zero, _ZERO, _LOST), maths.where(is_zero, 0.0, exponent)
    )


def _rescaled(
    maths: _MathFunctions, exponents: list[Any], squares: list[Any]
) -> list[tuple[Any, Any]]:
    """The factor to apply and the new exponent, for a student's row and then for any average.

    The two share an exponent, unless the student is shorter by more than `_GAP`. A NaN exponent
    means that the true length is unknown, as in old checkpoints.
    """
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


def rescale_tensors(
    rescaling: Rescaling, rows: Tensor, exponents: Tensor, seen: Callable[[Tensor], Tensor]
) -> None:
    """Check the lengths of a torch engine's rows, and change rows and exponents in place.

    `seen` is `WeightForm.seen`.
    """
    for learner in rescaling.learners:
        own = as_slice(learner.rows)
        Q = seen(rows[:, own]).square().sum(-1)
        exponents[:, own] = _marked(_TENSORS, exponents[:, own], Q)
        if not learner.is_scaled:
            continue
        groups = [[learner.units_at(first) for first in firsts] for firsts in learner.groups]
        answers = _rescaled(
            _TENSORS,
            [exponents[:, parts[0]] for parts in groups],
            [rows[:, parts[0]].square().sum(-1) for parts in groups],
        )
        for parts, (factor, exponent) in zip(groups, answers, strict=True):
            exponents[:, parts[0]] = exponent
            for part in parts:
                rows[:, part].mul_(factor[..., None])


def rescale_in_kernel(
    rescaling: Rescaling,
    exponents: Array,
    Q: Callable[[Index], Lanes],
    square: Callable[[Index], Lanes],
    scale: Callable[[Index, Lanes], None],
    has_covariance: bool,
) -> None:
    """Write the code that does what `rescale_tensors` does.

    Row i has the overlap `Q(i)` and the squared length `square(i)`, which differ only under a
    covariance. `scale(i, factor)` multiplies the row.
    """
    code = exponents.code
    for learner in code.in_parts(_joined(rescaling.learners)):
        for k in code.loop(len(learner.rows)):
            i = learner.rows.start + k
            exponents[i] = _marked(_LANES, exponents[i], overlap := Q(i))
            if not learner.is_scaled:
                continue
            own = square(i) if has_covariance else overlap
            with code.when((where(exponents[i] != 0.0, 0.0, own) < 2 * HELD_Q).any()):
                rows = [firsts[0] + k for firsts in learner.groups]
                answers = _rescaled(
                    _LANES, [exponents[j] for j in rows], [own, *map(square, rows[1:])]
                )
                for firsts, j, answer in zip(learner.groups, rows, answers, strict=True):
                    factor, exponents[j] = answer
                    for first in firsts:
                        scale(first + k, factor)


def _joined(learners: tuple[LearnerRescaling, ...]) -> list[LearnerRescaling]:
    """The learners, with each run of alike ones as one of all their units, to share a loop."""
    runs = [learners[0]]
    for new in learners[1:]:
        rows, groups = runs[-1].rows, runs[-1].groups
        follows = new.groups == [tuple(first + len(rows) for first in x) for x in groups]
        if follows and new.is_scaled == runs[-1].is_scaled:
            runs[-1] = runs[-1]._replace(rows=range(rows.start, new.rows.stop))
        else:
            runs.append(new)
    return runs


def at_start(
    rescaling: Rescaling, rows: Tensor, exponents: Tensor | None, seen: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """The rows and exponents to begin a fit with.

    `exponents` come from `for_next_fit`, or are None. Rows that this fit cannot hold are scaled
    back to their true length.
    """
    if exponents is None:
        if float(seen(rows).square().sum(-1).min()) >= _LOST_Q:  # no row needs a mark
            return rows, rows.new_zeros(rows.shape[:2])
        exponents = rows.new_full(rows.shape[:2], _ZERO)
    is_zero, exponents = exponents == _ZERO, exponents.nan_to_num(torch.nan, 0, 0)
    if exponents.any():
        rows = rows.expand(len(exponents), -1, -1).clone()
        unscaled = (learner for learner in rescaling.learners if not learner.is_scaled)
        for own, *others in (map(x.units_at, firsts) for x in unscaled for firsts in x.groups):
            # A row that would underflow stays just above that, so that it keeps its direction.
            least = (1e5 * _LOST_Q**0.5 / rows[:, own].norm(dim=-1)).log().clamp(max=0)
            factor, exponents[:, own] = exponents[:, own].fmax(least).exp(), 0
            for part in (own, *others):
                rows[:, part] *= factor[..., None]
    Q = seen(rows).square().sum(-1)
    for own in (as_slice(learner.rows) for learner in rescaling.learners):
        before = torch.where(is_zero[:, own], _ZERO, exponents[:, own])
        exponents[:, own] = _marked(_TENSORS, before, Q[:, own])
    return rows, exponents


def for_next_fit(rescaling: Rescaling, exponents: Tensor) -> Tensor:
    """The exponents, with each shared one copied to every row that shares it."""
    exponents = exponents.clone()
    for learner in rescaling.learners:
        for first in learner.together[1:]:
            exponents[:, learner.units_at(first)] = exponents[:, as_slice(learner.rows)]
    return exponents


def with_exponents(rescaling: Rescaling, state: State, exponents: Tensor) -> State:
    """`state` with its exponents, in which the engine's marks are replaced by those of a `State`.

    Rows that have underflowed since the last check are marked too.
    """
    found, is_short = exponents.cpu().numpy().copy(), state.Q < _LOST_Q
    for learner in rescaling.learners if found.any() or is_short.any() else ():
        rows = as_slice(learner.rows)
        own, was_zero = found[..., rows], found[..., rows] == _ZERO
        # A row that has underflowed and grown again is right, unless its old value still matters.
        stays_lost = (own == _LOST) & (learner.is_scaled or learner.needs_direction)
        is_zero = was_zero & ~state.coordinates[..., rows, :].any(-1) & (state.Q[..., rows] == 0)
        unknown = np.where(was_zero & learner.needs_direction, np.inf, -np.inf)
        is_unknown = stays_lost | (is_short[..., rows] & ~is_zero)
        own[...] = np.where(is_unknown, unknown, np.where(np.isinf(own), 0.0, own))
    return replace(state, exponents=found)
