"""The theory that accompanies a trainer's fits."""

from dataclasses import dataclass, field, replace

import numpy as np
from torch import Tensor

from ..dynamics.checks import CheckedRule
from ..dynamics.observables import order_parameters
from ..theory.curve import Curve, NoTheory, TheoryState, integrate
from .history import History
from .schedule import Schedule


@dataclass(frozen=True, eq=False)
class Prediction:
    """The theory of every fit so far. Each fit runs on from the state of the one before."""

    history: History = field(default_factory=History)
    methods: tuple[str, ...] = ()
    error: float = 0.0
    note: str | None = None  # why some of the points have no theory
    diverged_at: float | None = None  # in the latest fit
    _latest: tuple[CheckedRule, TheoryState, Schedule, Curve] | None = None

    def extended(
        self,
        rule: CheckedRule,
        method: str | None,
        schedule: Schedule,
        weight: Tensor,
        runs_on: bool,
    ) -> "Prediction":
        """With one more fit, which starts from `weight` unless the student `runs_on`."""
        try:
            if method is None:
                raise NoTheory("theory=None turns it off")
            start = self._latest[3].end if runs_on and self._latest else None
            start = start or TheoryState(weight, np.zeros((len(weight), len(weight))))
            times = np.unique([schedule.now, *schedule.times, schedule.t_max])
            curve = integrate(rule, start, times, method)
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
            overlaps = curve.overlaps[np.searchsorted(times, schedule.times)]
            added = History(schedule.times, order_parameters(rule.problem, overlaps))
        return Prediction(
            history=self.history + added,
            methods=tuple(dict.fromkeys((*self.methods, curve.method))),
            error=max(self.error, curve.error),
            note=self.note,
            diverged_at=None if curve.diverged_at == schedule.now else curve.diverged_at,
            _latest=(rule, start, schedule, curve),
        )

    def first(self, points: int) -> "Prediction":
        return replace(self, history=self.history[:points])

    def ended_at(self, t: float, is_same_rule: bool = True) -> "Prediction":
        """After a fit that stopped early. If its rule has since changed, that state is lost."""
        if self._latest is None or t >= self._latest[2].t_max:
            return self
        rule, start, schedule, curve = self._latest
        try:
            if is_same_rule:
                curve = integrate(rule, start, np.unique([schedule.now, t]), curve.method)
                return replace(self, _latest=(rule, start, replace(schedule, t_max=t), curve))
        except NoTheory:
            pass
        return replace(self, _latest=None)
