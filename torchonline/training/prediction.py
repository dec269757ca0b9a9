"""The theory that accompanies a trainer's fits."""

import math
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..dynamics.model import Model
from ..dynamics.starting import Carry
from ..dynamics.state import State
from ..engines.base import EngineStart
from ..engines.rescaling import HELD_Q
from ..models.covariance import is_same_covariance
from ..results.datasets import History
from ..theory.analysis.fluctuations import Fluctuations, Origin, why_no_fluctuations
from ..theory.averages.sequential import why_misaligned
from ..theory.binary import why_no_binary_theory
from ..theory.budget import NoTheory
from ..theory.caveats import uneven_inputs
from ..theory.coordinates import LEAST_Q
from ..theory.runs.forecast import NoConcentration
from ..theory.runs.mean import MeanForecast, ReplicaClass, classes_of, fluctuations_of, mean_of
from ..theory.runs.memory_chains import why_start_matters
from ..theory.trajectory import TheoryState
from .config import FitTimes, Starts
from .independence import follows_examples, unknown_rows, whitened


class _LastFit(NamedTuple):
    """What a later fit needs of a theory that has reached the end of its fit."""

    model: Model
    method: str
    planned: FitTimes
    mean: MeanForecast
    origins: list[Origin] | None = None  # how the runs of each class start, for fluctuations
    covariances: list[np.ndarray] | None = None  # of the runs of each class, at the end


@dataclass(frozen=True, eq=False)
class Prediction:
    """The theory of every fit so far. Each fit runs on from the state of the one before."""

    history: History = field(default_factory=History)
    methods: tuple[str, ...] = ()
    error: float = 0.0
    spread_error: float | None = None  # relative
    note: str | None = None  # why some of the points have no theory, or no fluctuations
    warnings: tuple[str, ...] = ()  # the last fit's notes on what the user expressly asked for
    diverged_at: float | None = None  # in the latest fit
    _latest: _LastFit | None = None
    _known_rows: Tensor | None = None  # fixed before the examples that the theory has followed
    _runs_differ: bool = False  # whether their overlaps may not tell how the replicas differ
    _is_uneven: bool = False  # whether the scatter may be uneven within an eigenspace

    @property
    def attributes(self) -> dict[str, Any]:
        """The `attrs` of a result's theory."""
        found = {"method": ", ".join(self.methods), "error_estimate": self.error}
        return found | (
            {} if self.spread_error is None else {"std_error_estimate": self.spread_error}
        )

    def extended(
        self,
        model: Model,
        method: str | None,
        planned: FitTimes,
        replicas: EngineStart,
        carry: Carry,
        students: TheoryState | None,
        fluctuations: bool,
    ) -> "Prediction":
        """Add a fit's theory. It starts from `students`, or goes on if that is None."""
        since = f" from t = {planned.start:g}" if planned.start else ""
        runs_differ = self._runs_differ and students is None
        try:
            if method is None:
                raise NoTheory("theory=None turns it off")
            if reason := why_no_binary_theory(model, replicas.rows.weight, fluctuations):
                raise NoTheory(reason)
            if reason := why_misaligned(model, replicas.example, replicas.memory):
                raise NoTheory(reason)
            classes, known_rows, is_uneven = self._classes(model, replicas, carry, students)
            runs_differ |= method == "auto" and bool(uneven_inputs(model))
            times = np.unique([planned.start, *planned.points, planned.end])
            mean = mean_of(model, classes, times, method)
            path = times, mean.whole.trajectory.states
            if method == "auto" and (reason := why_start_matters(model, *path, replicas.memory)):
                raise NoConcentration(reason)
        except Exception as error:
            if method not in (None, "auto"):
                raise
            runs_differ |= isinstance(error, NoConcentration) or bool(model.inputs.why_not_gaussian)
            is_same_kind = carry.earlier is None or carry.earlier.inputs.kind == model.inputs.kind
            keeps_note = self.note is not None and self._latest is None and is_same_kind
            note = None if keeps_note else f"No theory{since}: {_cause(error)}."
            return replace(
                self,
                history=self.history + History(planned.points),
                note=" ".join(filter(None, [self.note, note])),
                warnings=(),
                diverged_at=None,
                _latest=None,
                _runs_differ=runs_differ,
            )
        trajectory, values = mean.whole.trajectory, mean.whole.values
        times = times[: len(trajectory.states.scalars)]
        notes = []
        if trajectory.note is not None:
            notes.append(f"No theory after t = {times[-1]:g}: {trajectory.note}.")
        warnings = [] if method == "auto" else notes.copy()
        has_start = trajectory.diverged_at != planned.start
        if self.note is not None and self._latest is None and has_start:
            notes.insert(0, f"The theory starts again at t = {planned.start:g}.")
        if (remark := mean.whole.remark) and remark not in (self.note or ""):
            notes.append(remark)
        latest, spread = _LastFit(model, method, planned, mean), Fluctuations()
        if fluctuations:
            try:
                origins = self._origins(model, mean.classes, replicas, carry, students)
                spread, covariances = fluctuations_of(model, mean, times, method, origins)
                latest = latest._replace(origins=origins, covariances=covariances)
            except Exception as error:
                if method != "auto" and not isinstance(error, NoTheory):
                    raise
                spread = Fluctuations(note=f"No fluctuations{since}: {_cause(error)}.")
            had_ended = self._latest is not None and self._latest.covariances is None
            if spread.note is not None and not (had_ended and students is None):
                notes.append(spread.note)
                warnings.append(spread.note)
        reached = np.searchsorted(times, planned.points[planned.points <= times[-1]])
        added = History(times, values | spread.values)[reached]
        errors = [
            x for x in (self.spread_error, spread.error if spread.values else None) if x is not None
        ]
        return Prediction(
            history=self.history + added + History(planned.points[len(reached) :]),
            methods=tuple(dict.fromkeys((*self.methods, trajectory.method))),
            error=max(self.error, trajectory.largest_error(values)),
            spread_error=max(errors, default=None),
            note=" ".join(filter(None, [self.note, *notes])) or None,
            warnings=tuple(warnings),
            diverged_at=trajectory.diverged_at if has_start else None,
            _latest=None if trajectory.note else latest,
            _known_rows=known_rows,
            _runs_differ=runs_differ or mean.whole.is_scattered,
            _is_uneven=is_uneven,
        )

    def _origins(
        self,
        model: Model,
        classes: list[ReplicaClass],
        replicas: EngineStart,
        carry: Carry,
        students: TheoryState | None,
    ) -> list[Origin]:
        if reason := why_no_fluctuations(model):
            raise NoTheory(reason)
        if students is not None:
            if len(weight := replicas.rows.weight) == 1:
                return ["random" if students.scatter.any() else "alike"]
            scalars = replicas.scalars.expand(len(weight), -1).cpu().numpy()
            states = State(*model.span.split(weight), scalars)
            return [states[x.members] if len(x.members) > 1 else "alike" for x in classes]
        if self._latest is None or self._latest.covariances is None:
            raise NoTheory("they did not reach the end of the fit before")
        before = self._latest.model
        is_same = (
            carry.sources == list(range(before.rows))
            and carry.scalar_sources == list(range(before.scalars))
            and np.array_equal(model.moving_scalars, before.moving_scalars)
            and torch.equal(model.fixed_rows.cpu(), before.fixed_rows.cpu())
        )
        if not is_same:
            raise NoTheory(
                "they run on only while the teachers stay the same, as do Momentum, Averaged, a "
                "rule with slow variables, and whether the readout is trained"
            )
        return [*self._latest.covariances]

    def _classes(
        self,
        model: Model,
        replicas: EngineStart,
        carry: Carry,
        students: TheoryState | None,
    ) -> tuple[list[ReplicaClass], Tensor, bool]:
        """The classes of replicas to follow, and the new `_known_rows` and `_is_uneven`."""
        weight, everyone = replicas.rows.weight, np.arange(replicas.replicas)
        if students is not None:
            classes = [ReplicaClass(everyone, start := students.handed_over(carry))]
            if len(weight) > 1:
                classes = classes_of(model, weight, np.tile(start.scalars, (len(weight), 1)))
            means = (_nonzero(x.start.mean) for x in classes if x.weight)
            return classes, torch.cat([model.fixed_rows, *means]), len(weight) > 1
        assert carry.earlier is not None
        before, spectrum = carry.earlier.inputs, model.inputs.spectrum
        is_same = is_same_covariance(before.spectrum, spectrum)
        # Another covariance weighs the scatter by its axes, so it must be known along each.
        is_known = is_same or spectrum is None or not self._is_uneven
        if self._latest is not None and self._known_rows is not None and is_known:
            classes, known = self._latest.mean.at_end(), self._known_rows.to(weight)
            ends = [x.start for x in classes if x.weight]
            new = unknown_rows(torch.cat([model.fixed_rows, carry.added[1:]]), known)
            foreseen = torch.cat([known, *(_nonzero(end.mean.to(weight)) for end in ends)])
            # Replica 0 is the one that a teacher can be made from, and is in the first class.
            tried = weight if len(classes) == 1 else weight[:1]
            if not follows_examples(
                *whitened(before, ends[0], new, foreseen, tried, model.student_rows)
            ):
                classes = [x if is_same else x.under(before.spectrum, spectrum) for x in classes]
                is_uneven = self._is_uneven or (not is_same and before.spectrum is not None)
                return [x.handed_over(carry) for x in classes], torch.cat([known, new]), is_uneven
            if replicas.replicas > 1:
                raise NoTheory(
                    "a teacher was made from the trained student, and so is nearer to one replica "
                    "than to the others. Use replicas=1, or start a new Trainer from the student"
                )
        if self._runs_differ and replicas.replicas > 1:
            raise NoTheory(
                "the replicas differ, and the theory has not followed them so far. Use replicas=1, "
                "or start a new Trainer from the student"
            )
        classes = _measured_classes(model, replicas)
        starts = [x.start for x in classes if x.weight]
        known = torch.cat([model.fixed_rows, *(_nonzero(x.mean) for x in starts)])
        return classes, known, any(x.scatter.any() for x in starts)

    def first(self, points: int) -> "Prediction":
        return replace(self, history=self.history[:points])

    def ended_at(self, t: float, is_same_rule: bool = True) -> "Prediction":
        """Move the end of the last fit back to `t`. That needs the rule as it was then."""
        if self._latest is None or t >= self._latest.planned.end:
            return self
        model, method, planned, mean, origins, _ = self._latest
        if is_same_rule:
            with suppress(NoTheory):
                times, covariances = np.unique([planned.start, t]), None
                mean = mean_of(model, mean.classes, times, method)
                if mean.whole.trajectory.note is None:
                    if origins is not None:
                        _, covariances = fluctuations_of(model, mean, times, method, origins)
                    planned = replace(planned, end=t)
                    latest = _LastFit(model, method, planned, mean, origins, covariances)
                    return replace(self, _latest=latest)
        return replace(self, _latest=None)


def first_state(model: Model, weight: Tensor, starts: Starts) -> TheoryState:
    """The students' state for the theory, where the modules have `weight`."""
    if isinstance(starts, Tensor):
        return TheoryState.of(starts.to(weight), model.inputs.spectrum)
    if starts == "shared":
        return TheoryState.of(weight[None])
    each = weight.split([learner.units for learner in model.learners])
    scatter = torch.block_diag(*(rows @ rows.T for rows in each)).cpu().numpy()
    return TheoryState(torch.zeros_like(weight), scatter)


def _measured_classes(model: Model, replicas: EngineStart) -> list[ReplicaClass]:
    """The replicas as they are now, in classes of similar ones.

    One class can mislead: where the replicas' units have specialised in different orders, their
    mean overlaps lie on a plateau that all of them have left.
    """
    rows, exponents = replicas.rows, replicas.exponents
    if exponents is not None and exponents.nan_to_num(1, 0, 0).any():
        if replicas.replicas > 1:
            raise NoTheory(
                "the replicas are too short for their overlaps to be averaged. Use replicas=1"
            )
        start = _short_state(rows.weight, exponents[0].to(rows.weight))
        scalars = replicas.scalars[0].cpu().numpy()
        return [ReplicaClass(np.arange(1), replace(start, scalars=scalars))]
    if model.inputs.spectrum is None:
        weight, directions = rows.coordinates(model.fixed_rows, replicas.key)
    else:
        weight, directions = rows.weights(replicas.key), None
    scalars = replicas.scalars.expand(replicas.replicas, -1).cpu().numpy()
    return classes_of(model, weight.expand(len(scalars), -1, -1), scalars, directions)


def _short_state(weight: Tensor, exponents: Tensor) -> TheoryState:
    """One replica's state. The theory holds a short row at a smaller length than an engine."""
    exponents = exponents.nan_to_num(torch.nan, 0, 0)  # ±inf marks a 0
    applied = exponents.nan_to_num(-torch.inf).clamp(min=math.log(LEAST_Q / HELD_Q) / 2)
    start = TheoryState.of(weight * applied.exp()[:, None])
    return replace(start, exponents=(exponents - applied).cpu().numpy())


def _cause(error: Exception) -> str:
    return (str(error) if isinstance(error, NoTheory) else f"it failed with {error!r}").rstrip(".")


def _nonzero(rows: Tensor) -> Tensor:
    return rows[rows.any(1) & rows.isfinite().all(1)]
