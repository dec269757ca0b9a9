"""Sequences of examples at fixed overlaps, and the answers of all learners to them.

A rule is *sequential* if its answer depends on more than one example: through a memory, or because
it sees a whole episode. For N → ∞ the overlaps stand still during so few examples.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...compiler.margins import MarginAnalysis
from ...dynamics.example import Example
from ...dynamics.learner import Turn
from ...dynamics.model import Model
from ...dynamics.state import State, gram
from ..budget import Budget
from .clouds import Cloud
from .fields import FieldMap
from .joint import JointProbe
from .probe import RANDOM, Points, RuleProbe, as_uniform
from .runner import Parts, RuleRunner

_COST_OF_A_NUMBER = 0.12  # of making a field, and of adding it up afterwards


class SequenceProbe(RuleProbe):
    """The probe of a sequential rule. One of its points is all that one call of the rule reads.

    A point has the variables of each example of an episode in turn. With a memory it has one more,
    which picks a place between the two memories of a pair.

    Attributes:
        memory_pairs: `[pairs, 2, size]`. A point with the view v takes pair v // (number of views).
    """

    def __init__(
        self, model: Model, index: int, turn: Turn, fixed: np.ndarray, start: State, budget: Budget
    ) -> None:
        self.length = turn.lesson.length or 1
        super().__init__(model, index, turn, fixed, start, budget)
        self.example_width, self.memory_size = (
            self.width,
            math.prod(self.lesson.memory_shape or [0]),
        )
        self.width = self.length * self.example_width + bool(self.memory_size)
        self.memory_pairs = np.tile([[0.0], [1.0]], (1, 1, self.memory_size))

    def times(self, t: float | np.ndarray) -> np.ndarray:
        """`[times, length]`: the time of each example of an episode whose middle is at `t`."""
        delays = np.arange(self.length) / self.lesson.task.size
        return np.maximum(np.reshape(t, (-1, 1)) - delays.mean(), 0) + delays

    def held(self, t: float | np.ndarray, state: State) -> Points:
        parts = super().held(t, state).items()
        return {k: self.times(t) if k == "t" else np.tile(x, self.length) for k, x in parts}

    def random(
        self, fields: np.ndarray, noise: np.ndarray | None = None, views: Any = None
    ) -> Points:
        count, length = len(fields), self.length
        pair, view = np.divmod(np.arange(count) if views is None else views, len(self.shown))
        examples = fields[:, : length * self.example_width].reshape(count * length, -1)
        parts = super().random(examples, None, (view[:, None] + np.arange(length)).ravel())
        parts = {name: x.reshape(count, length * x.shape[1]) for name, x in parts.items()}
        if self.memory_size:
            first, last = self.memory_pairs.take(pair, 0, mode="wrap").swapaxes(0, 1)
            parts["memory"] = first + as_uniform(fields[:, -1:]) * (last - first)
        return parts

    def analysis(self, varying: tuple[str, ...]) -> MarginAnalysis | None:
        """The memory varies wherever the fields do, since it is made of earlier ones."""
        is_added = self.memory_size and set(RANDOM) <= set(varying)
        return super().analysis((*varying, "memory") if is_added else varying)

    @property
    def jumps_with_field(self) -> bool:
        return not self.is_smooth if self.memory_size else super().jumps_with_field

    @cached_property
    def has_moving_jumps(self) -> bool:
        if self.memory_size:  # the state may move a jump by way of the memory
            return bool(self.read_state) and not self.is_smooth
        return super().has_moving_jumps


class EpisodeCloud(Cloud):
    """A cloud of a `SequenceProbe`'s points, for tests of the averages.

    An episode shows the views in turn, from that of its point on. A view also has a pair of
    memories, so there are as many times more views as there are pairs.
    """

    probe: SequenceProbe

    def __init__(self, probe: SequenceProbe) -> None:
        super().__init__(probe)
        self.views *= len(probe.memory_pairs)
        self._latest: tuple[State, FieldMap] | None = None

    def affine_map(self, state: State, view: int) -> tuple[np.ndarray, np.ndarray]:
        if self._latest is None or self._latest[0] is not state:
            self._latest = state, self.field_map(state)
        return self._affine_map(self._latest[1], view)

    def _affine_map(self, fields: FieldMap, view: int) -> tuple[np.ndarray, np.ndarray]:
        probe = self.probe
        matrix, offset = np.eye(probe.width), np.zeros(probe.width)
        for step in range(probe.length):
            own, first = (view + step) % len(probe.shown), step * probe.example_width
            at = slice(first, first + self.own_axes.stop)
            matrix[at, at] = fields.matrix[own]
            offset[at] = 0 if fields.centre is None else fields.centre[own]
        return matrix, offset

    def answers(self, t: float, state: State, field_map: FieldMap, points: Tensor) -> Tensor:
        """The f of each point's first example, and its episode's other answers per example.

        That example takes each place in the episode in turn. The rule must have no memory.
        """
        probe, lesson, length = self.probe, self.probe.lesson, self.probe.length
        maps = (self._affine_map(field_map, view) for view in range(self.views))
        matrices, offsets = (torch.from_numpy(np.stack(x)) for x in zip(*maps, strict=True))
        variables = (points @ matrices + offsets[:, None]).flatten(0, 1).numpy()
        views, every = np.arange(self.views).repeat(points.shape[1]), np.arange(len(variables))
        order, parts = (np.arange(length) - every[:, None]) % length, {}
        for name, part in (probe.random(variables, None, views) | probe.held(t, state)).items():
            part = np.broadcast_to(part, (len(every), part.shape[1]))
            part = part.reshape(len(every), length, part.shape[1] // length)
            part = part[every[:, None], np.arange(length) if name == "t" else order]
            parts[name] = torch.from_numpy(part).to(lesson.device)
        probe.pay_for(len(every))
        update = lesson(Example(**parts))
        answers = points.new_empty(1 + probe.extras, len(every), lesson.rows)
        probe.write_answer(update._replace(change=update.change[every, every % length]), answers)
        answers[1:] /= length
        return answers.unflatten(1, (self.views, -1))


def cloud_of(probe: RuleProbe) -> Cloud:
    return EpisodeCloud(probe) if isinstance(probe, SequenceProbe) else Cloud(probe)


class Sequences(NamedTuple):
    """The random numbers of some sequences of examples, each part `[..., steps, sequences]`."""

    axes: np.ndarray  # the y and z of a `FieldMap`
    noise: np.ndarray  # the model's normals, and then its uniforms
    occasions: np.ndarray  # those of a `JointProbe`


class SequenceSource:
    """Makes sequences of examples for a model, and asks its learners about them.

    Ensemble members and tutors that take turns come back after `period` examples. An example's
    *phase* is its number modulo that period.
    """

    def __init__(self, joint: JointProbe) -> None:
        self.joint, self.period = joint, int(joint.phases.max()) + 1
        self.budget = joint.probes[0].budget
        self.view_chances = joint.chances[:: self.period] * self.period
        # The standard normals that make one example. A last one may choose its view.
        self.width = joint.width + (len(self.view_chances) > 1)
        self.learners = [SequenceLearner(joint, i) for i in range(len(joint.model.learners))]

    def field_map(self, state: State) -> FieldMap:
        resolution = max(probe.distance.resolution for probe in self.joint.probes)
        return self.joint.field_map(state, resolution)

    def sequences(self, normals: np.ndarray, first: np.ndarray | int = 0) -> Sequences:
        """The sequences of these `normals`, `[width, steps, count]`, from the phases `first`."""
        joint, (_, steps, count) = self.joint, normals.shape
        occasions = (first + np.arange(steps)[:, None] + np.zeros(count, int)) % self.period
        if self.width > joint.width:
            edges = self.view_chances.cumsum()[:-1]
            occasions += self.period * np.searchsorted(edges, as_uniform(normals[-1]))
        noise, uniforms = normals[joint.fields : joint.width].copy(), joint.model.noise.normals
        noise[uniforms:] = as_uniform(noise[uniforms:])
        return Sequences(normals[: joint.fields].copy(), noise, occasions)

    def fields(self, field_map: FieldMap, sequences: Sequences) -> np.ndarray:
        """`[fields, steps, count]`: those of all units, and then the teacher's."""
        self.budget.spend(_COST_OF_A_NUMBER * sequences.axes.size * min(len(field_map.matrix), 3))
        return mapped(sequences, field_map.matrix, field_map.centre)

    def answers(
        self, t: float, state: State, field_map: FieldMap, sequences: Sequences, memory: np.ndarray
    ) -> list[Parts]:
        """Each learner's answers. `memory` has all learners' at the start, `[size, count]`."""
        fields = self.fields(field_map, sequences)
        return [
            learner.run(learner.inputs(t, state, fields, sequences), own)
            for learner, own in zip(self.learners, self.split(memory), strict=True)
        ]

    def moments_of_f(
        self,
        field_map: FieldMap,
        answers: Sequence[Parts],
        sequences: Sequences,
        weights: np.ndarray | float = 1.0,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The drift of the answering units, their response to all units, and ⟨f fᵀ⟩."""
        (axes, _, occasions), clusters = sequences, self.joint.clusters
        f, count = np.concatenate([own["change"] for own in answers]), len(field_map.matrix)
        weighted = f * (weights / occasions.size)
        with_axes = sums_by_occasion(weighted, axes, occasions, count)
        if clusters is None:
            return *field_map.pulls(with_axes), sums_by_occasion(weighted, f, occasions, 1)[0]
        drift, response = field_map.pulls(np.sqrt(clusters.variances)[:, None, None] * with_axes)
        means = sums_by_occasion(weighted, np.ones_like(f[:1]), occasions, count)[..., 0]
        # An example adds f fᵀ |x|²/N² to Q.
        products = sums_by_occasion(weighted * clusters.variances[occasions], f, occasions, 1)
        return drift + gram(means.T, clusters.means.T), response, products[0]

    def split(self, memory: np.ndarray) -> list[np.ndarray]:
        """Each learner's part of the memory, along its first axis."""
        return np.split(memory, np.cumsum([x.memory_size for x in self.learners[:-1]], dtype=int))


class LessonInputs(NamedTuple):
    """Sequences in the form in which one of a learner's lessons reads them."""

    runner: RuleRunner
    inputs: np.ndarray
    is_due: np.ndarray | None  # [steps, count]; None if the learner has no other lesson


class SequenceLearner:
    """Shows sequences to one learner's rule, with each example's labels from the tutor in turn."""

    def __init__(self, joint: JointProbe, index: int) -> None:
        learner = joint.model.learners[index]
        self._joint, self.lesson, self.units = joint, learner.lesson, joint.units_of(index)
        self.index, self.length = index, learner.lesson.length or 1
        self.probes = [probe for probe in joint.probes if probe.index == index]
        self._probe_of = np.array([self.probes.index(asked[index]) for asked in joint.asked])
        self.runners = {x: RuleRunner(x, self.probes[0].budget) for x in learner.lessons}
        self.memory_size = len(self.runners[self.lesson].frame.memory)

    def inputs(
        self, t: float, state: State, fields: np.ndarray, sequences: Sequences
    ) -> list[LessonInputs]:
        """What `run` takes. The sequences must consist of whole episodes."""
        found, has_turns = [], len(self.probes) > 1
        asked = self._probe_of[sequences.occasions] if has_turns else None
        for lesson, runner in self.runners.items():
            own = [k for k, probe in enumerate(self.probes) if probe.lesson is lesson]
            parts, *others = (self._parts(self.probes[k], t, state, fields, sequences) for k in own)
            for k, other in zip(own[1:], others, strict=True):
                parts = {name: np.where(asked == k, other[name], parts[name]) for name in parts}
            if self.length > 1:
                parts = {name: self._by_episode(part) for name, part in parts.items()}
            if "t" in parts and isinstance(probe := self.probes[0], SequenceProbe):
                parts["t"] = probe.times(t).T[..., None]
            is_due = None if asked is None or len(self.runners) == 1 else np.isin(asked, own)
            found.append(LessonInputs(runner, runner.inputs(parts), is_due))
        return found

    def _parts(
        self, probe: RuleProbe, t: float, state: State, fields: np.ndarray, sequences: Sequences
    ) -> Parts:
        """The inputs of each single example, as this probe's lesson would get them."""
        joint, noise = self._joint, self._joint.model.noise
        held = RuleProbe.held(probe, t, probe.facing(state))
        parts = {name: part.T[..., None] for name, part in held.items()}
        parts["field"] = _rows(fields, self.units)
        if joint.clusters is not None and not probe.has_tutor:
            parts["fixed_field"] = joint.clusters.labels.T[:, sequences.occasions]
        else:
            parts["fixed_field"] = _rows(fields, joint.label_fields(probe))
        for kind, first in (("normal", 0), ("uniform", noise.normals)):
            if runs := noise.columns(self.index, probe.turn, kind):
                parts[kind + "s"] = _rows(sequences.noise, first + np.r_[*runs])
        return parts

    def _by_episode(self, part: np.ndarray) -> np.ndarray:
        """Turns `[width, examples, count]` into `[length × width, episodes, count]`."""
        width, steps, count = part.shape
        if steps == 1:
            return np.tile(part, (self.length, 1, 1))
        episodes = part.reshape(width, steps // self.length, self.length, count)
        return episodes.transpose(2, 0, 1, 3).reshape(-1, steps // self.length, count)

    def run(self, given: list[LessonInputs], memory: np.ndarray) -> Parts:
        """The answers. There is an f for each example, and one of the others for each episode."""
        if len(given) > 1:
            return self._run_in_turn(given, memory)
        answers = given[0].runner(given[0].inputs, memory)
        if self.length > 1:
            f = answers["change"].reshape(self.length, len(self.units), -1, memory.shape[1])
            answers["change"] = f.transpose(1, 2, 0, 3).reshape(len(self.units), -1, f.shape[-1])
        return answers

    def _run_in_turn(self, given: list[LessonInputs], memory: np.ndarray) -> Parts:
        """Tutors of different kinds need different lessons, between which the memory passes."""
        steps: list[Parts] = []
        for step in range(given[0].inputs.shape[1]):
            answers: Parts = {}
            for runner, inputs, is_due in given:
                assert is_due is not None
                if is_due[step].any():
                    own = runner(inputs[:, step : step + 1], memory).items()
                    answers = {k: np.where(is_due[step], x, answers.get(k, x)) for k, x in own}
            steps.append(answers)
            memory = answers["next_memory"][:, 0]
        return {name: np.concatenate([x[name] for x in steps], 1) for name in steps[0]}


def _rows(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`array[rows]`, without a copy where the rows follow one another."""
    is_run = len(rows) > 0 and (np.diff(rows) == 1).all()
    return array[rows[0] : rows[-1] + 1] if is_run else array[rows]


def mapped(sequences: Sequences, matrices: np.ndarray, offsets: np.ndarray | None) -> np.ndarray:
    """Each example's axes times its occasion's matrix, plus its offset: `[width, steps, count]`."""
    axes, occasions = sequences.axes, sequences.occasions
    if len(matrices) == 1:
        flat = torch.from_numpy(matrices[0]).T @ torch.from_numpy(axes).flatten(1)
        found = flat.numpy().reshape(-1, *occasions.shape)
    else:
        found = np.zeros((matrices.shape[2], *occasions.shape))
        for axis, column in np.argwhere(matrices.any(0)):
            found[column] += matrices[:, axis, column][occasions] * axes[axis]
    return found if offsets is None else found + offsets.T[:, occasions]


def sums_by_occasion(
    left: np.ndarray, right: np.ndarray, occasions: np.ndarray, count: int
) -> np.ndarray:
    """`[count, i, j]`: the sums of `left[i]` times `right[j]` over each occasion's examples."""
    if count == 1:
        a, b = (torch.from_numpy(x).flatten(1) for x in (left, right))
        return (a @ b.T).numpy()[None]
    flat = occasions.ravel()
    sums = [[np.bincount(flat, (a * b).ravel(), count) for b in right] for a in left]
    return np.moveaxis(np.array(sums), -1, 0)
