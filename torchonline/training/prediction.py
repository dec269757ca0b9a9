"""The theory that accompanies a trainer's fits."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from ..dynamics.measures import measure
from ..dynamics.process import Process
from ..dynamics.starting import Handover
from ..engines.base import Start
from ..theory.budget import NoTheory
from ..theory.methods import integrate
from ..theory.snapshot import Snapshot
from ..theory.trajectory import Trajectory
from .history import History
from .independence import follows_examples, unknown_rows
from .schedule import Schedule


@dataclass(frozen=True, eq=False)
class Prediction:
    """The theory of every fit so far. Each fit runs on from the state of the one before."""

    history: History = field(default_factory=History)
    methods: tuple[str, ...] = ()
    error: float = 0.0
    note: str | None = None  # why some of the points have no theory
    diverged_at: float | None = None  # in the latest fit
    _latest: tuple[Process, Snapshot, Schedule, Trajectory] | None = None
    _known_rows: Tensor | None = None  # fixed before the examples that the theory has followed

    def extended(
        self,
        process: Process,
        method: str | None,
        schedule: Schedule,
        replicas: Start,
        handover: Handover,
        students: Snapshot | None,
    ) -> "Prediction":
        """With one more fit. It starts from the `students`; without them the `replicas` run on."""
        try:
            if method is None:
                raise NoTheory("theory=None turns it off")
            start, known_rows = self._start(process, replicas, handover, students)
            times = np.unique([schedule.now, *schedule.times, schedule.t_max])
            trajectory = integrate(process, start, times, method, method == "auto")
        except Exception as error:
            if method not in (None, "auto"):
                raise
            cause = str(error) if isinstance(error, NoTheory) else f"it failed with {error!r}"
            since = f" from t = {schedule.now:g}" if schedule.now else ""
            note = f"No theory{since}: {cause.rstrip('.')}."
            blank = History(schedule.times)
            keeps_note = self.note is not None and self._latest is None
            return replace(
                self,
                history=self.history + blank,
                note=self.note if keeps_note else note,
                diverged_at=None,
                _latest=None,
            )
        with np.errstate(all="ignore"):
            states = trajectory.states[np.searchsorted(times, schedule.times)]
            added = History(schedule.times, measure(process, states))
        return Prediction(
            history=self.history + added,
            methods=tuple(dict.fromkeys((*self.methods, trajectory.method))),
            error=max(self.error, trajectory.error),
            note=self.note,
            diverged_at=None if trajectory.diverged_at == schedule.now else trajectory.diverged_at,
            _latest=(process, start, schedule, trajectory),
            _known_rows=known_rows,
        )

    def _start(
        self, process: Process, replicas: Start, handover: Handover, students: Snapshot | None
    ) -> tuple[Snapshot, Tensor]:
        if students is not None:
            start = students.handed_over(handover)
            return start, torch.cat([process.fixed_rows, _nonzero(start.mean)])
        weight = replicas.rows.weight
        if self._latest is not None and self._known_rows is not None:
            end, known = self._latest[3].end, self._known_rows.to(weight)
            new = unknown_rows(torch.cat([process.fixed_rows, handover.added[1:]]), known)
            foreseen = torch.cat([known, _nonzero(end.mean.to(weight))])
            if not follows_examples(new, foreseen, weight[:, process.student_rows]):
                return end.handed_over(handover), torch.cat([known, new])
            if replicas.replicas > 1:
                raise NoTheory(
                    "a teacher was made from the trained student, and so is nearer to one replica "
                    "than to the others. Use replicas=1, or start a new Trainer from the student"
                )
        measured = replace(Snapshot.of(weight[:1]), scalars=replicas.scalars[0].cpu().numpy())
        return measured, torch.cat([process.fixed_rows, _nonzero(weight[0])])

    def first(self, points: int) -> "Prediction":
        return replace(self, history=self.history[:points])

    def ended_at(self, t: float, is_same_rule: bool = True) -> "Prediction":
        """After a fit that stopped early. If its rule has since changed, that state is lost."""
        if self._latest is None or t >= self._latest[2].t_max:
            return self
        process, start, schedule, trajectory = self._latest
        try:
            if is_same_rule:
                trajectory = integrate(
                    process, start, np.unique([schedule.now, t]), trajectory.method
                )
                return replace(
                    self, _latest=(process, start, replace(schedule, t_max=t), trajectory)
                )
        except NoTheory:
            pass
        return replace(self, _latest=None)


def _nonzero(rows: Tensor) -> Tensor:
    return rows[rows.any(1)]
