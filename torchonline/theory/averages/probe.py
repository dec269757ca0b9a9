"""`RuleProbe`: the one object through which the theory asks a rule for its answers."""

from collections.abc import Callable, Hashable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._support.division import safe_divide
from ..._support.gaussian.adaptive import Unresolved
from ..._support.gaussian.roots import Cuts, LineFunctions, find_cuts, joined
from ...compiler import CannotCompile, primitives, trace
from ...compiler.margins import BEND, FACTOR, MarginAnalysis, MarginStage, TracedMargin
from ...dynamics.example import Example, Update
from ...dynamics.learner import Turn
from ...dynamics.lesson import Lesson
from ...dynamics.model import Model
from ...dynamics.state import State, dot, gram, square_root, squares
from ...rules.wrappers import innermost
from ..budget import Budget, NoTheory
from ..distance import Distance
from .base import Averages, ClusterTable, Moments, Visits
from .runner import LONGEST, RuleRunner

RANDOM = ("field", "fixed_field", "normals", "uniforms")  # what the averages run over
_NUMBERS_AT_ONCE = 2**17  # more would leave the cache
_SLOTS_AT_ONCE, _MOST_CUTS = 2**21, 2e6
_WORTH_COMPILING = 4  # learners with one rule
_SMALL_MARGIN = 1e-6  # a larger one is not taken for rounding
_COST_OF_MOMENTS, _COST_OF_A_CALL, _COST_OF_A_STAGE = 3e4, 6e4, 1e4
_COST_IN_TORCH = 0.08  # of one instruction of a head that is too long to compile, at one point
# The methods for centred inputs need the tutor's direction. A zero tutor gets this length along a
# new direction, so that its labels stay unrelated to the input.
_TINY = 1e-130

Points = dict[str, np.ndarray]  # the parts of an `Example`, each [points or 1, width]
Lines = Callable[[np.ndarray, np.ndarray], Points]  # the points at these places on these lines


class RuleProbe:
    """One learner's rule with one source of labels: the teacher, the clusters or a tutor.

    It gives the rule's answers at chosen points, and finds where they jump. To a method of
    averaging a tutor looks like a fixed teacher: `facing` aims the probe at the tutor's present
    rows. All arrays are float64 on the CPU, wherever the rule's own tensors live.

    A *view* is one way of showing an example: a member of an ensemble, or a cluster.

    Attributes:
        fixed: `[rows, directions]`, the coordinates of the task's teachers or means, and a tutor's.
        shown: `[views, rows, directions]`, those of the rows whose fields make each view's labels.
        fixed_scalars: a tutor's readout.
        extras: how many rows of one number for each unit hold the answers other than f. They are
            λ, then the rows of the mixing A, then g, as far as the rule has those. Zeros fill up
            the last row of g.
        distance: measures how far the learner is from its source of labels.
        tables: what the methods of averaging keep of the rule's values, for all that are `alike`.
    """

    def __init__(
        self, model: Model, index: int, turn: Turn, fixed: np.ndarray, start: State, budget: Budget
    ) -> None:
        self.index, self.turn, self.budget = index, turn, budget
        self.lesson = lesson = turn.lesson
        turns = model.learners[index].turns
        self.share = turns.count(turn) / len(turns)  # of the learner's examples
        self.rows, self.scalars = model.rows_of(index), model.scalars_of(index)
        self.has_tutor = turn.tutor is not None
        self.has_cluster_labels = lesson.task.is_labelled_by_clusters
        # The number of random variables.
        self.width = lesson.rows + lesson.views.width + lesson.normals + lesson.uniforms
        self._first_of_g = lesson.shrinks + lesson.rows * lesson.mixes
        self.extras = self._first_of_g + lesson.moves_scalars * -(-lesson.scalars // lesson.rows)
        # The parts of an example that the rule reads and that change along the ODE.
        read: list[str] = [name for name in ("t", "Q", "Q_matrix", "R") if name in lesson.reads]
        self.changing = tuple(read + ["scalars"] * lesson.moves_scalars)
        self._cost_of_extras = lesson.rows * max(0, self.extras - 2) / 4
        self._points_at_once = max(256, _NUMBERS_AT_ONCE // self.width)
        self._runner: RuleRunner | None = None
        if _takes_autograd(lesson) and not lesson.is_sequential and not self._why_no_program:
            self._runner = RuleRunner(lesson, Budget(np.inf))  # `pay_for` has the price
            if (length := primitives.length(trace(lesson))) > LONGEST:
                self._cost_of_extras += _COST_IN_TORCH * length
            self._points_at_once = max(1024, _NUMBERS_AT_ONCE // (self.width + lesson.scalars))
        self._analyses: dict[tuple[str, ...], MarginAnalysis] = {}
        self._tutor_trains_readout = False
        self._has_all_rows = model.is_plain
        self.all_probes: list[RuleProbe] = [self]  # of the model
        self.tables: dict[Hashable, Any] = {}

        if turn.tutor is not None:
            _refuse_silent_tutor(model, turn.tutor, start)
            self._tutor = model.rows_of(turn.tutor), model.readout_of(turn.tutor)
            self._tutor_trains_readout = model.learners[turn.tutor].trains_readout
            added = ((0, 0), (0, lesson.views.width))  # the tutor's own directions
            self._truth = fixed = np.pad(fixed[model.task.truth_rows], added)
        self.clusters: ClusterTable | None = None
        if (mixture := model.inputs.mixture) is not None:
            labels, priors, variances = mixture.on_host()
            self.clusters = ClusterTable(labels, fixed, priors, variances)
        if not self.has_tutor:
            self._aim(fixed, self.own(start))
        self.start = self.facing(start)

    def own(self, state: State) -> State:
        """The learner's part of the model's state."""
        return state.part(self.rows, self.scalars)

    @cached_property
    def alike(self) -> "list[RuleProbe]":
        """The probes whose traces prove that they answer equal fields as this one does."""
        return [x for x in self.all_probes if x is self or x._answer_key == self._answer_key]

    @cached_property
    def _answer_key(self) -> Hashable:
        lesson = self.lesson
        has_scalars = lesson.scalars or self.fixed_scalars is not None
        if self.read_state or has_scalars or lesson.is_sequential or self._why_no_program:
            return self
        if (program := trace(lesson)).why_not_compiled:
            return self
        return program.constants.tobytes(), program, lesson.draws, self.has_tutor

    def facing(self, state: State) -> State:
        """The learner's state as its averages take it. Also aims the probe at any tutor.

        The directions that span the tutor's scatter are added to the fixed ones.
        """
        own = self.own(state)
        if not self.has_tutor:
            return own
        tutor = state.part(*self._tutor)
        factor, self._to_directions = square_root(tutor.scatter, np.sqrt(tutor.spread))
        along = gram(state.scatter[self.rows, self._tutor[0]], self._to_directions)
        # A trial step may have made the overlap larger than the lengths allow.
        along *= np.sqrt(np.fmin(safe_divide(own.spread, squares(along)), 1))[:, None]
        rest = own.scatter - gram(along, along)
        is_left = rest.diagonal() > 1e-14 * own.spread
        coordinates = np.concatenate([own.coordinates, along], 1)
        own = State(coordinates, rest * (is_left & is_left[:, None]), own.scalars)
        if self.clusters is None:
            factor = factor + _TINY * np.eye(len(factor))
        fixed = np.concatenate([self._truth, np.concatenate([tutor.coordinates, factor], 1)])
        self._aim(fixed, own, tutor.scalars if tutor.scalars.size else None)
        return own

    def _aim(self, fixed: np.ndarray, own: State, readout: np.ndarray | None = None) -> None:
        self.fixed, self.fixed_scalars = fixed, readout
        self.shown = self.lesson.views.of(fixed)
        if self.clusters is not None and self.has_tutor:
            self.shown = self.shown.repeat(len(self.clusters.priors), 0)
        self.distance = Distance(self.lesson.student, self.lesson.task, fixed, own, readout)

    def moments(self, averages: Averages, t: float, state: State) -> Moments:
        """The learner's moments at the model's `state`, with a `response` to each of its rows."""
        own = state if self._has_all_rows else self.facing(state)
        self.budget.t = t
        self.budget.spend(_COST_OF_MOMENTS + self.shown.size)
        moments, (rows, known) = averages(t, own), state.coordinates.shape[-2:]
        if rows == self.lesson.rows and not self.has_tutor:
            return moments
        response = np.zeros((*moments.drift.shape[:-1], rows))
        response[..., self.rows] = moments.response
        if self.has_tutor:
            pull = moments.drift[:, known:] - moments.response @ own.coordinates[:, known:]
            response[:, self._tutor[0]] += pull @ self._to_directions
        return moments._replace(drift=moments.drift[..., :known], response=response)

    def facing_each(self, visits: Visits) -> Iterator[Visits]:
        """The visits as `facing` gives them: all at once, or singly where a tutor moves."""
        for some in [[visit] for visit in visits] if self.has_tutor else [visits]:
            yield [(t, self.facing(state)) for t, state in some]

    def held(self, t: float | np.ndarray, state: State) -> Points:
        """The parts of an example that are not random. `t` and `state` may have a batch axis."""
        parts = {"scalars": state.scalars}
        if self.fixed_scalars is not None:
            parts["fixed_scalars"] = self.fixed_scalars
        if "t" in self.changing:
            parts["t"] = np.reshape(t, (-1, 1)).astype(float)
        if "Q" in self.changing:
            parts["Q"] = state.Q
        if "Q_matrix" in self.changing:
            parts["Q_matrix"] = state.gram.reshape(*state.scatter.shape[:-2], -1)
        if "R" in self.changing:
            truth = self.fixed[: self.lesson.rows, : state.coordinates.shape[-1]]
            parts["R"] = dot(state.coordinates, truth)
        return {name: np.atleast_2d(part) for name, part in parts.items()}

    def held_of_tutor(self, states: State) -> Points:
        """The parts of `held` that a tutor changes, at a batch of the model's states."""
        if not self._tutor_trains_readout:
            return {}
        return {
            "fixed_scalars": np.tile(states.part(*self._tutor).scalars, self.lesson.length or 1)
        }

    def random(
        self, fields: np.ndarray, noise: np.ndarray | None = None, views: Any = None
    ) -> Points:
        """The random parts, from the units' and shown rows' `fields` and a normal for each draw.

        Without `noise`, its columns follow those of the fields. Clusters take their labels from
        the points' `views`, and otherwise in turn.
        """
        rows, normals = self.lesson.rows, self.lesson.normals
        end = rows + self.lesson.views.width
        noise = fields[:, end:] if noise is None else noise
        shown = fields[:, rows:end]
        if self.clusters is not None and not self.has_tutor:
            views = np.arange(len(fields)) if views is None else views
            shown = self.clusters.labels.take(views, 0, mode="wrap")
        parts = fields[:, :rows], shown, noise[:, :normals], as_uniform(noise[:, normals:])
        return dict(zip(RANDOM, parts, strict=True))

    def answers(self, points: Points) -> Tensor:
        """The rule's f, and then its `extras`: `[1 + extras, points, units]`."""
        count, lesson = max(map(len, points.values())), self.lesson
        answers = torch.from_numpy(np.empty((1 + self.extras, count, lesson.rows)))
        self.pay_for(count)
        for start in range(0, count, self._points_at_once):
            some = slice(start, start + self._points_at_once)
            own = {name: part if len(part) < count else part[some] for name, part in points.items()}
            self.write_answer(self._update(own), answers[:, some])
        return answers

    def _update(self, points: Points) -> Update:
        lesson, count = self.lesson, max(map(len, points.values()))
        if self._runner is None and len(self.alike) >= _WORTH_COMPILING:
            self._runner = RuleRunner(lesson, Budget(np.inf))
        runner = self._runner
        if runner is None or not runner.is_compiled:
            at = (slice(None), None) if lesson.length else ...  # an episode of one example
            given = {k: torch.from_numpy(v).expand(count, -1)[at] for k, v in points.items()}
            return lesson(
                Example(**{k: v.contiguous().to(lesson.device) for k, v in given.items()})
            )
        inputs = runner.inputs({name: part.T[:, None] for name, part in points.items()})
        found = runner(inputs, np.empty((0, count))).values()
        parts: list[Any] = [torch.from_numpy(x[:, 0].T) if len(x) else None for x in found]
        return Update(*parts)

    def write_answer(self, update: Update, answers: Tensor) -> None:
        """Fill `answers`, `[1 + extras, points, units]`, with the lesson's `update`."""
        units, first = self.lesson.rows, 1 + self._first_of_g
        answers[0] = update.change.flatten(1)
        if self.lesson.shrinks:
            answers[1] = update.shrinkage
        if update.shares is not None:
            answers[first - units : first] = update.shares.unflatten(1, (units, -1)).swapaxes(0, 1)
        if (g := update.scalar_change) is not None:
            if missing := -g.shape[1] % units:
                g = torch.nn.functional.pad(g, (0, missing))
            answers[first:] = g.unflatten(1, (-1, units)).swapaxes(0, 1)

    def split_extras(self, extras: np.ndarray) -> tuple[np.ndarray | None, np.ndarray]:
        """A − diag λ, or None if there is neither, and g. `extras` is `[..., extras, units]`."""
        lesson, first = self.lesson, self._first_of_g
        g = extras[..., first:, :].reshape(*extras.shape[:-2], -1)[..., : lesson.scalars]
        mixing = extras[..., first - lesson.rows : first, :] if lesson.mixes else None
        if lesson.shrinks:
            decay = -extras[..., :1, :] * np.eye(lesson.rows)
            mixing = decay if mixing is None else mixing + decay
        return mixing, g

    def pay_for(self, count: int) -> None:
        """Take the answers at `count` points from the budget."""
        calls = -(-count // self._points_at_once)
        self.budget.spend(calls * _COST_OF_A_CALL + count * (self.width + 3 + self._cost_of_extras))

    def with_extras(self, moments: Moments, means: np.ndarray) -> Moments:
        """`moments` of f alone, completed by the means of the extras, `[extras, units]`."""
        if not self.extras:
            return moments
        mixing, g = self.split_extras(means)
        return moments._replace(scalar_drift=g, mixing=mixing)

    @cached_property
    def _why_no_program(self) -> str | None:
        try:
            trace(self.lesson)
        except CannotCompile as error:
            return str(error)
        return None

    def analysis(self, varying: tuple[str, ...]) -> MarginAnalysis | None:
        """How the rule depends on these parts of an example, or None if it cannot be traced."""
        if self._why_no_program is None and varying not in self._analyses:
            self._analyses[varying] = MarginAnalysis(trace(self.lesson), varying)
        return self._analyses.get(varying)

    def margins(self, varying: tuple[str, ...]) -> list[TracedMargin]:
        """The values inside the rule that cross 0 where it jumps, kinks or bends."""
        analysis = self.analysis(varying)
        return [] if analysis is None else analysis.margins

    @property
    def jumps_with_field(self) -> bool:
        """Whether the answers may jump or kink as the student's fields change."""
        return (analysis := self.analysis(("field",))) is None or not analysis.is_smooth

    @property
    def is_smooth(self) -> bool:
        """Whether the trace proves that the answers are smooth in all random variables."""
        return (analysis := self.analysis(RANDOM)) is not None and analysis.is_smooth

    @property
    def read_state(self) -> tuple[str, ...]:
        """The parts of an example through which the rule reads the state, a tutor's included."""
        own = tuple(name for name in self.changing if name != "t")
        return own + ("fixed_scalars",) * self._tutor_trains_readout

    @cached_property
    def has_moving_jumps(self) -> bool:
        """Whether the state moves a jump or kink across the examples, as in `field < Q`."""
        return bool(self.read_state) and any(
            m.kind != BEND and m.inputs & set(RANDOM) and m.inputs & set(self.read_state)
            for m in self.margins((*RANDOM, *self.read_state))
        )

    def why_jumps_hide(self, varying: tuple[str, ...]) -> str | None:
        """Why `cuts` may miss a jump in these parts of an example."""
        if (analysis := self.analysis(varying)) is None:
            return self._why_no_program
        return analysis.unread and f"it cannot look inside the operation {analysis.unread}"

    def cuts(
        self,
        varying: tuple[str, ...],
        lines: Lines,
        count: int,
        grid: np.ndarray,
        least: float = 1e-15,
        nudged: Lines | None = None,
    ) -> Cuts:
        """Where the answers jump, kink or bend on `count` lines, along which `varying` changes.

        `Cuts.functions` index `margins(varying)`. Where `nudged` is given, a margin counts
        as 0 while it is smaller than its change from `lines` to `nudged`.
        """
        analysis = self.analysis(varying)
        if analysis is None or not analysis.stages:
            return joined([])
        size = max(1, _SLOTS_AT_ONCE // analysis.stages[0].size)

        def margins(
            stage: MarginStage, first: int, line: np.ndarray, place: np.ndarray
        ) -> np.ndarray:
            self.budget.spend(_COST_OF_A_STAGE + len(line) * stage.work / 4)
            parts = []
            for start in range(0, len(line), size):
                at = first + line[start : start + size], place[start : start + size]
                values = stage(lines(*at))
                if nudged is not None and (np.abs(values) < _SMALL_MARGIN).any():
                    values[np.abs(values) <= np.abs(stage(nudged(*at)) - values)] = 0
                parts.append(values)
            return np.hstack(parts)

        found, total, together = [], 0, max(1, size // len(grid))
        for first in range(0, count, together):
            stages = [
                LineFunctions(
                    partial(margins, stage, first),
                    np.array([margin.period > 0 for margin in stage.margins]),
                    np.array([not (m.is_straight or m.kind == FACTOR) for m in stage.margins]),
                )
                for stage in analysis.stages
            ]
            cuts = find_cuts(stages, grid, min(together, count - first), least)
            found.append(cuts._replace(lines=cuts.lines + first))
            if (total := total + len(cuts.lines)) > _MOST_CUTS:
                raise Unresolved("it has too many jumps")
        return joined(found)


def _takes_autograd(lesson: Lesson) -> bool:
    """Whether it has a head or a loss, for which each call of torch costs milliseconds."""
    has_head = lesson.student.has_head or lesson.task.teacher.has_head
    return has_head or getattr(innermost(lesson.rule), "loss", None) is not None


def as_uniform(z: np.ndarray) -> np.ndarray:
    """Φ(z), kept inside the open interval."""
    if not z.size:
        return z
    return (
        (0.5 * torch.erfc(-(0.5**0.5) * torch.from_numpy(z))).clamp(2.0**-60, 1 - 2.0**-53).numpy()
    )


def _refuse_silent_tutor(model: Model, index: int, start: State) -> None:
    """A zero tutor that jumps at 0 gives one label for a whole batch, unlike one of `_TINY`."""
    if model.batch_size == 1 or model.inputs.mixture is not None:
        return
    tutor, is_zero = model.learners[index], not start.Q[model.rows_of(index)].all()
    is_blurred = tutor.student.has_field_noise and tutor.student.noise_var
    if is_zero and tutor.needs_direction and not is_blurred:
        raise NoTheory(
            f"the tutor {tutor.title} starts at zero, so that all labels of the first batch are "
            "the same; start it from weights that are not zero"
        )
