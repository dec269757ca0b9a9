"""Learners that start alike and learn alike stay alike, as copies of one student do.

The ODE cannot be left to keep them so. Two sign units that are a rounding error apart disagree on
enough examples to part for good. A twin may be a multiple of the other, as are perceptrons that
start from zero with two learning rates.
"""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np
import torch

from .._support.messages import warn
from ..dynamics.example import Example
from ..dynamics.law import Law
from ..dynamics.layout import Role
from ..dynamics.learner import Learner
from ..dynamics.process import Process
from ..dynamics.state import State, scaled

_TRIALS = 4096  # examples
_PASSIVE = {Role.TEACHER, Role.AVERAGE}  # no learner's update depends on its own such rows


class Twins:
    def __init__(self, process: Process, start: State) -> None:
        count = len(process.learners)
        first, ratios = list(range(count)), np.ones(count)
        for i in range(count):
            found = ((j, _ratio(process, start, j, i)) for j in range(i) if first[j] == j)
            first[i], ratios[i] = next(((j, ratio) for j, ratio in found if ratio), (i, 1))
        for _ in range(count):  # twins need tutors that are twins
            keys = [(first[i], _labels(process, i, first, ratios)) for i in range(count)]
            first = [keys.index(key) for key in keys]
        self._exist = first != list(range(count))
        self._rows, self._scalars = np.arange(len(start.scatter)), np.arange(process.scalars)
        self._ratios = np.ones(len(self._rows))
        for (role, i), place in process.row_places.items():
            if role not in _PASSIVE:
                self._rows[place] = process.row_places[role, first[i]]
                self._ratios[place] = ratios[i] / ratios[first[i]]
        for (role, i), place in process.scalar_places.items():
            self._scalars[place] = process.scalar_places[role, first[i]]

    def joined(self, state: State) -> State:
        """With the first twin's numbers in the place of the others'."""
        if not self._exist:
            return state
        rows, scalars = self._rows, state.scalars[..., self._scalars]
        scatter = state.scatter[..., rows[:, None], rows]
        return scaled(State(state.coordinates[..., rows, :], scatter, scalars), self._ratios)


def _ratio(process: Process, start: State, i: int, j: int) -> float | None:
    """The c for which learner j stays c times learner i, if both get the same labels."""
    a, b = process.learners[i], process.learners[j]
    if _build(a) != _build(b):
        return None
    pairs = [(x.law, y.law) for x, y in zip(a.lessons, b.lessons, strict=True)]
    if all(x.recording.calls == y.recording.calls for x, y in pairs) and _starts(
        process, start, i, j, 1
    ):
        return 1.0
    sizes = [start.Q[process.rows_of(k)].sum() for k in (i, j)]
    if not any(sizes):
        sizes = [float(x(_trials(pairs[0][0], 0)).change.square().sum()) for x in pairs[0]]
    ratio = (sizes[1] / sizes[0]) ** 0.5 if all(sizes) else 1.0
    if not (_starts(process, start, i, j, ratio) and all(_answers(*x, ratio) for x in pairs)):
        return None
    if any("t" in law.reads for pair in pairs for law in pair):
        warn(
            f"{a.label} and {b.label} start parallel, and their rules gave proportional answers "
            "wherever they were tried. The theory keeps them parallel, which is wrong if the rules "
            "differ for a short time."
        )
    return ratio


def _build(learner: Learner) -> Hashable:
    has_own_noise = any(draw.purpose != "target" for law in learner.laws for draw in law.draws)
    return (
        learner if has_own_noise else None,
        (learner.units, learner.law.scalars, learner.beta, learner.problem.spherical),
        tuple((law.views.width, law.draws) for law, _ in learner.lessons),
    )


def _starts(process: Process, start: State, i: int, j: int, ratio: float) -> bool:
    """Whether j starts as `ratio` times i."""
    identity = np.eye(len(start.scatter))
    for role in set(Role) - _PASSIVE:
        ours, theirs = (process.rows_of(k, role) for k in (i, j))
        apart = start.mixed(ratio * identity[ours] - identity[theirs], start.scalars)
        if (1e-26 * start.Q[theirs] + 1e-14 * start.spread[theirs] < apart.Q).any():
            return False
        scalars = (start.scalars[process.scalars_of(k, role)] for k in (i, j))
        if not np.allclose(next(scalars), next(scalars), rtol=1e-13, atol=0):
            return False
    return True


def _trials(law: Law, ratio: float) -> Example:
    """Many examples for a student of any length, which is then multiplied by `ratio`."""
    generator, parts = np.random.default_rng(0), {}
    for name, part in vars(law.sample).items():
        if part is not None:  # each part's rows are shuffled on their own
            parts[name] = part[torch.from_numpy(generator.integers(len(part), size=_TRIALS))]
    example = Example(**parts)
    field, fixed_field, lengths = (
        torch.from_numpy(generator.standard_normal(tuple(like.shape))).to(like)
        for like in (example.field, example.fixed_field, example.field)
    )
    lengths = ratio * (2 * lengths).exp()
    assert example.Q is not None and example.R is not None
    overlaps = {"Q": lengths**2 * example.Q, "R": lengths * example.R}
    return replace(example, field=lengths * field, fixed_field=fixed_field, **overlaps)


def _answers(first: Law, second: Law, ratio: float) -> bool:
    """Whether the second law's f is `ratio` times the first's, with equal λ and g."""
    a, b = first(_trials(first, 1)), second(_trials(second, ratio))
    pairs = (
        (ratio * a.change, b.change),
        (a.shrinkage, b.shrinkage),
        (a.scalar_change, b.scalar_change),
    )
    arrays = (
        [torch.as_tensor(0.0 if x is None else x).cpu().numpy() for x in pair] for pair in pairs
    )
    return all(np.allclose(x, y, rtol=1e-9, atol=0) for x, y in arrays)


def _labels(process: Process, index: int, first: list[int], ratios: np.ndarray) -> Hashable:
    """Equal for learners that get equal labels. A noisy tutor's are like no other's."""
    keys: list[Hashable] = []
    for law, tutor in process.learners[index].lessons:
        network = law.problem.teacher
        if tutor is None or network.noise_var:
            keys.append(tutor)
        else:
            sees_length = not network.sign_outputs or "teacher_field" in law.reads
            keys.append((first[tutor], ratios[tutor] * sees_length))
    return tuple(keys)
