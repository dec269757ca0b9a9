"""Asks the law for its answers at given points, and for the places on a line where they jump."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._support.gaussian.adaptive import Unresolved
from ..._support.gaussian.roots import Cuts, LineFunctions, find_cuts, joined
from ...compiler import CannotCompile, trace
from ...compiler.margins import FACTOR, MarginAnalysis, MarginStage, TracedMargin
from ...dynamics.example import Example
from ...dynamics.state import State, dot
from .base import Moments, Setting

RANDOM = ("field", "fixed_field", "normals", "uniforms")  # what the averages run over
_NUMBERS_AT_ONCE = 2**17  # more would leave the cache
_SLOTS_AT_ONCE, _MOST_CUTS = 2**21, 2e6
_SMALL_MARGIN = 1e-6  # a larger one is not taken for rounding
_COST_OF_A_CALL, _COST_OF_A_STAGE = 6e4, 1e4

Points = dict[str, np.ndarray]  # the parts of an `Example`, each [points or 1, width]
Lines = Callable[[np.ndarray, np.ndarray], Points]  # the points at these places on these lines


class Sampler:
    """Takes and gives float64 on the CPU, wherever the rule's own tensors live."""

    def __init__(self, setting: Setting) -> None:
        self.setting, self.lesson = setting, setting.lesson
        lesson = setting.lesson
        self.width = (
            lesson.rows + lesson.views.width + lesson.normals + lesson.uniforms
        )  # random variables
        self.extras = lesson.shrinks + lesson.moves_scalars  # how many of λ and g there are
        # What changes along the ODE, of all that the law reads.
        read: list[str] = [name for name in ("t", "Q", "R") if name in lesson.reads]
        self.changing = tuple(read + ["scalars"] * lesson.moves_scalars)
        self._points_at_once = max(256, _NUMBERS_AT_ONCE // self.width)
        self._analyses: dict[tuple[str, ...], MarginAnalysis] = {}

    def held(self, t: float | np.ndarray, state: State) -> Points:
        """The parts that are not random. `t` and `state` may have one batch axis."""
        parts = {"scalars": state.scalars}
        if self.setting.fixed_scalars is not None:
            parts["fixed_scalars"] = self.setting.fixed_scalars
        if "t" in self.changing:
            parts["t"] = np.reshape(t, (-1, 1)).astype(float)
        if "Q" in self.changing:
            parts["Q"] = state.Q
        if "R" in self.changing:
            truth = self.setting.fixed[: self.lesson.rows, : state.coordinates.shape[-1]]
            parts["R"] = dot(state.coordinates, truth)
        return {name: np.atleast_2d(part) for name, part in parts.items()}

    def random(
        self, fields: np.ndarray, noise: np.ndarray | None = None, views: Any = None
    ) -> Points:
        """The other parts: the moving and fixed rows' `fields`, and a normal for each draw.

        Without `noise`, its columns follow those of the fields. Clusters take their labels from
        the points' `views`, and otherwise in turn.
        """
        rows, normals = self.lesson.rows, self.lesson.normals
        end = rows + self.lesson.views.width
        noise = fields[:, end:] if noise is None else noise
        shown = fields[:, rows:end]
        if self.setting.has_clusters:
            views = np.arange(len(fields)) if views is None else views
            shown = self.setting.clusters.labels.take(views, 0, mode="wrap")
        parts = (
            fields[:, :rows],
            shown,
            noise[:, :normals],
            as_uniform(noise[:, normals:]),
        )
        return dict(zip(RANDOM, parts, strict=True))

    def answers(self, points: Points) -> Tensor:
        """`[1 + extras, points, rows]`: f, then λ if the rows shrink, then g if θ moves."""
        count, lesson = max(map(len, points.values())), self.lesson
        given = {name: torch.from_numpy(part).expand(count, -1) for name, part in points.items()}
        answers = given["field"].new_empty(1 + self.extras, count, lesson.rows)
        self.pay_for(count)
        for start in range(0, count, self._points_at_once):
            some = slice(start, start + self._points_at_once)
            update = lesson(
                Example(**{k: v[some].contiguous().to(lesson.device) for k, v in given.items()})
            )
            answers[0, some] = update.change
            if lesson.shrinks:
                answers[1, some] = update.shrinkage
            if update.scalar_change is not None:
                answers[-1, some] = update.scalar_change
        return answers

    def pay_for(self, count: int) -> None:
        """Take the answers at `count` points from the budget."""
        calls = -(-count // self._points_at_once)
        self.setting.budget.spend(calls * _COST_OF_A_CALL + count * (self.width + 3))

    def with_extras(self, moments: Moments, means: np.ndarray) -> Moments:
        """`moments` of f alone, completed by the `[extras, rows]` means of λ and g."""
        if self.lesson.shrinks:
            moments = moments._replace(shrinkage=means[0])
        return moments._replace(scalar_drift=means[-1]) if self.lesson.moves_scalars else moments

    @cached_property
    def _why_no_program(self) -> str | None:
        try:
            trace(self.lesson)
        except CannotCompile as error:
            return str(error)
        return None

    def analysis(self, varying: tuple[str, ...]) -> MarginAnalysis | None:
        """How the law depends on these parts of an example, or None if it cannot be traced."""
        if self._why_no_program is None and varying not in self._analyses:
            self._analyses[varying] = MarginAnalysis(trace(self.lesson), varying)
        return self._analyses.get(varying)

    def margins(self, varying: tuple[str, ...]) -> list[TracedMargin]:
        analysis = self.analysis(varying)
        return [] if analysis is None else analysis.margins

    @property
    def jumps_with_field(self) -> bool:
        """Whether the answers may jump or kink as the student's fields change."""
        return (analysis := self.analysis(("field",))) is None or not analysis.is_smooth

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
            self.setting.budget.spend(_COST_OF_A_STAGE + len(line) * stage.work / 4)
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


def as_uniform(z: np.ndarray) -> np.ndarray:
    """Φ(z), kept inside the open interval."""
    if not z.size:
        return z
    return (
        (0.5 * torch.erfc(-(0.5**0.5) * torch.from_numpy(z))).clamp(2.0**-60, 1 - 2.0**-53).numpy()
    )
