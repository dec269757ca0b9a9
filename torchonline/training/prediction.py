"""The theory that accompanies a trainer's fits."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..dynamics.measures import measure
from ..dynamics.process import Process
from ..dynamics.starting import Handover
from ..dynamics.state import State
from ..engines.base import Start
from ..theory.analysis.fluctuations import Origin, Spread, spread_around
from ..theory.analysis.system import why_no_analysis
from ..theory.budget import NoTheory
from ..theory.caveats import caveat
from ..theory.methods import integrate, integrate_early_part
from ..theory.snapshot import Snapshot
from ..theory.trajectory import Trajectory
from .history import History
from .independence import evened, follows_examples, unknown_rows
from .schedule import Schedule


class _Latest(NamedTuple):
    """The last fit, where the theory reached its end."""

    process: Process
    start: Snapshot
    schedule: Schedule
    trajectory: Trajectory
    origin: Origin | None = None  # how its runs start, where it has fluctuations
    covariance: np.ndarray | None = None  # of its runs at the end


@dataclass(frozen=True, eq=False)
class Prediction:
    """The theory of every fit so far. Each fit runs on from the state of the one before."""

    history: History = field(default_factory=History)
    methods: tuple[str, ...] = ()
    error: float = 0.0
    spread_error: float | None = None  # relative
    note: str | None = None  # why some of the points have no theory, or no fluctuations
    shortfalls: tuple[str, ...] = ()  # the latest fit's notes on what was expressly asked for
    diverged_at: float | None = None  # in the latest fit
    _latest: _Latest | None = None
    _known_rows: Tensor | None = None  # fixed before the examples that the theory has followed

    @property
    def attributes(self) -> dict[str, Any]:
        """Those of a result's theory."""
        found = {"method": ", ".join(self.methods), "error_estimate": self.error}
        return found | (
            {} if self.spread_error is None else {"std_error_estimate": self.spread_error}
        )

    def extended(
        self,
        process: Process,
        method: str | None,
        schedule: Schedule,
        replicas: Start,
        handover: Handover,
        students: Snapshot | None,
        fluctuations: bool,
    ) -> "Prediction":
        """With one more fit. It starts from the `students`; without them the `replicas` run on."""
        since = f" from t = {schedule.now:g}" if schedule.now else ""
        try:
            if method is None:
                raise NoTheory("theory=None turns it off")
            start, known_rows = self._start(process, replicas, handover, students)
            times = np.unique([schedule.now, *schedule.times, schedule.t_max])
            trajectory = integrate_early_part(process, start, times, method)
        except Exception as error:
            if method not in (None, "auto"):
                raise
            keeps_note = self.note is not None and self._latest is None
            return replace(
                self,
                history=self.history + History(schedule.times),
                note=self.note if keeps_note else f"No theory{since}: {_cause(error)}.",
                shortfalls=(),
                diverged_at=None,
                _latest=None,
            )
        times = times[: len(trajectory.states.scalars)]
        notes = []
        if trajectory.note is not None:
            notes.append(f"No theory after t = {times[-1]:g}: {trajectory.note}.")
        shortfalls = [] if method == "auto" else notes.copy()
        if (note := caveat(process, times, trajectory)) and note not in (self.note or ""):
            notes.append(note)
        with np.errstate(all="ignore"):
            values = measure(process, trajectory.states)
        latest, spread = _Latest(process, start, schedule, trajectory), Spread()
        if fluctuations:
            try:
                origin = self._origin(process, replicas, handover, students)
                spread = spread_around(process, start, times, trajectory, origin)
                latest = latest._replace(origin=origin)
            except Exception as error:
                if method != "auto" and not isinstance(error, NoTheory):
                    raise
                spread = Spread(note=f"No fluctuations{since}: {_cause(error)}.")
            had_ended = self._latest is not None and self._latest.covariance is None
            if spread.note is not None and not (had_ended and students is None):
                notes.append(spread.note)
                shortfalls.append(spread.note)
        reached = np.searchsorted(times, schedule.times[schedule.times <= times[-1]])
        added = History(times, values | spread.values)[reached]
        errors = [
            x for x in (self.spread_error, spread.error if spread.values else None) if x is not None
        ]
        return Prediction(
            history=self.history + added + History(schedule.times[len(reached) :]),
            methods=tuple(dict.fromkeys((*self.methods, trajectory.method))),
            error=max(self.error, trajectory.error),
            spread_error=max(errors, default=None),
            note=" ".join(filter(None, [self.note, *notes])) or None,
            shortfalls=tuple(shortfalls),
            diverged_at=None if trajectory.diverged_at == schedule.now else trajectory.diverged_at,
            _latest=None if trajectory.note else latest._replace(covariance=spread.last),
            _known_rows=known_rows,
        )

    def _origin(
        self, process: Process, replicas: Start, handover: Handover, students: Snapshot | None
    ) -> Origin:
        if reason := why_no_analysis(process):
            raise NoTheory(reason)
        if students is not None:
            if len(weight := replicas.rows.weight) > 1:
                scalars = replicas.scalars.expand(len(weight), -1).cpu().numpy()
                return State(*process.span.split(weight), scalars)
            return "random" if students.scatter.any() else "alike"
        if self._latest is None or self._latest.covariance is None:
            raise NoTheory("they did not reach the end of the fit before")
        before = self._latest.process
        is_same = (
            handover.sources == list(range(before.rows))
            and handover.scalar_sources == list(range(before.scalars))
            and process.trains_readout == before.trains_readout
            and torch.equal(process.fixed_rows.cpu(), before.fixed_rows.cpu())
        )
        if not is_same:
            raise NoTheory(
                "they run on only while the teachers stay the same, as do Momentum, Averaged and "
                "whether the readout is trained"
            )
        return self._latest.covariance

    def _start(
        self, process: Process, replicas: Start, handover: Handover, students: Snapshot | None
    ) -> tuple[Snapshot, Tensor]:
        if students is not None:
            start = students.handed_over(handover)
            return start, torch.cat([process.fixed_rows, _nonzero(start.mean)])
        weight = replicas.rows.weight
        if self._latest is not None and self._known_rows is not None:
            end, known = self._latest.trajectory.end, self._known_rows.to(weight)
            new = unknown_rows(torch.cat([process.fixed_rows, handover.added[1:]]), known)
            foreseen = torch.cat([known, _nonzero(end.mean.to(weight))])
            if not follows_examples(
                *evened(process.inputs, end, new, foreseen, weight, process.student_rows)
            ):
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
        if self._latest is None or t >= self._latest.schedule.t_max:
            return self
        process, start, schedule, trajectory, origin, _ = self._latest
        if is_same_rule:
            with suppress(NoTheory):
                times, spread = np.unique([schedule.now, t]), Spread()
                trajectory = integrate(process, start, times, trajectory.method)
                if origin is not None:
                    spread = spread_around(process, start, times, trajectory, origin)
                schedule = replace(schedule, t_max=t)
                latest = _Latest(process, start, schedule, trajectory, origin, spread.last)
                return replace(self, _latest=latest)
        return replace(self, _latest=None)


def _cause(error: Exception) -> str:
    return (str(error) if isinstance(error, NoTheory) else f"it failed with {error!r}").rstrip(".")


def _nonzero(rows: Tensor) -> Tensor:
    return rows[rows.any(1)]
