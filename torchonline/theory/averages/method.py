"""Chooses how each of a model's rules is averaged, and joins their averages into the model's."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice, zip_longest
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..._support.gaussian.adaptive import Unresolved
from ...dynamics.model import Model
from ...dynamics.state import State
from ..budget import Budget, NoTheory
from . import analytic
from .base import Accuracy, Averages, Moments, QuadratureSpec, Visits
from .clouds import (
    ROUNDING,
    FixedCloud,
    PolynomialAverages,
    ProductAverages,
    SobolAverages,
)
from .clusters import LineAverages, refuse_jumps_at_points
from .joint import CloudProducts, JointProbe, Products, SignProducts
from .one_unit import LabelAverages, PlaneAverages, noise_width
from .probe import RANDOM, RuleProbe
from .sequences import SequenceProbe, SequenceSource
from .sequential import SequenceAverages, sequence_width
from .unseen import refuse_narrow_bumps, unseen_shares

FIRST_POINTS = 2**14
_CLOSED_TOLERANCES = 1e-10, 1e-8, 5e-10, 3e-10  # of the solution, and of each check
_MOST_UNSEEN = 0.01  # the share of the averages that an analysis may miss

Answer = TypeVar("Answer")


def probes_of(model: Model, fixed: np.ndarray, start: State, budget: Budget) -> list[RuleProbe]:
    """A probe for each learner and source of labels. `fixed` has the teachers' coordinates."""
    probes = [
        (SequenceProbe if turn.lesson.is_sequential else RuleProbe)(
            model, index, turn, fixed, start, budget
        )
        for index, learner in enumerate(model.learners)
        for turn in dict.fromkeys(learner.turns)
    ]
    for probe in probes:
        probe.all_probes = probes
    return probes


class AveragingMethod:
    """How a model is averaged: for each probe, the best method that has not proved unsuitable.

    Args:
        fixed: the coordinates of the task's teachers.
        choice: the user's "auto", "analytic" or "numeric".
        is_fine: whether to try finer grids first, which suits a job of few calls.
        skipped: for each probe, how many methods an earlier job has found unsuitable.
    """

    def __init__(
        self,
        model: Model,
        probes: Sequence[RuleProbe],
        fixed: np.ndarray,
        choice: str = "auto",
        is_fine: bool = False,
        skipped: Sequence[int] = (),
    ) -> None:
        self._model, self._probes = model, probes
        self.skipped = tuple(count or 0 for _, count in zip_longest(probes, skipped))
        self._untried = [
            islice(_candidates(probe, choice, is_fine), count, None)
            for probe, count in zip(probes, self.skipped, strict=True)
        ]
        self._chosen = [next(candidates) for candidates in self._untried]
        self._source, joint = None, None
        if any(probe.lesson.is_sequential for probe in probes):
            self._source = SequenceSource(JointProbe(model, probes, fixed))
        elif len(model.learners) > 1:
            joint = JointProbe(model, probes, fixed)
        self._joint = joint
        self._has_closed_products = (
            joint is not None and choice != "numeric" and SignProducts.suits(joint)
        )
        self._samples_products = (
            joint is not None and not self._has_closed_products and joint.exact_level is None
        )

    @property
    def is_analytic(self) -> bool:
        """Whether every probe has closed forms. ⟨f fᵀ⟩ between learners may still be sampled."""
        return all(chosen.kind == "analytic" for chosen in self._chosen)

    @property
    def is_vectorised(self) -> bool:
        """Whether the averages take states with a leading axis, and do not depend on t."""
        return len(self._chosen) == 1 and self._chosen[0].is_vectorised

    @property
    def sampled_widths(self) -> list[int]:
        """The number of random variables in each average that is taken on Sobol points."""
        pairs = zip(self._probes, self._chosen, strict=True)
        widths = [probe.width for probe, chosen in pairs if chosen.kind == "sampled"]
        widths += [] if self._source is None else [sequence_width(self._source)]
        return [*widths, self._joint.width] if self._joint and self._samples_products else widths

    def run(self, job: Callable[[], Answer]) -> Answer:
        """The answer of a job that calls `build`.

        If a probe's method proves unsuitable on the way, the job starts again with the next one.
        """
        while True:
            try:
                return job()
            except _Unsuitable as failure:
                index, reason = failure.args
                if (chosen := next(self._untried[index], None)) is None:
                    raise NoTheory(f"the rule cannot be averaged, since {reason}") from None
                self._chosen[index] = chosen
                self.skipped = tuple(n + (i == index) for i, n in enumerate(self.skipped))

    def build(self, points: int = FIRST_POINTS, check: int = 0) -> "ModelAverages":
        """The averages of a solution with so many Sobol `points`, or of its `check` from 1 on.

        A check is cruder, so that its distance from the solution estimates the error.
        """
        count, seed = points // 4 if check else points, points + check
        built = [chosen.build(check, count, seed) for chosen in self._chosen]
        accuracies, products = [accuracy for _, accuracy in built], None
        if self._joint is not None:
            cloud = partial(CloudProducts, count=count, seed=seed)
            products = (SignProducts if self._has_closed_products else cloud)(self._joint)
            # The difference of two learners has only the digits that their own squares leave it.
            accuracies.append(Accuracy(0.0, between=1e-12))
        if self._samples_products:
            # Only where learners teach each other do their overlaps act on their errors.
            tolerance, has_tutors = 0.5 / count, any(probe.has_tutor for probe in self._probes)
            accuracy = Accuracy(0.01 * tolerance * has_tutors, is_rough=True, between=tolerance)
            # Finer steps of a check would only resolve the noise of its few points.
            accuracies.append(accuracy._replace(of_steps=20 * accuracy.tolerance * bool(check)))
        accuracy = Accuracy(*map(max, zip(*accuracies, strict=True)))
        sequential = None if self._source is None else SequenceAverages(self._source, count, seed)
        return ModelAverages(self._model, self._probes, built, products, accuracy, sequential)


class ModelAverages:
    """The moments of all learners, as a function of the time and the model's state.

    They have a row for each unit, and `response` has a column for each row of the state. Tutors
    that take turns act as their mean. If a rule has a memory or episodes, `sequential` gives its
    moments, and ⟨f fᵀ⟩ between all learners.
    """

    def __init__(
        self,
        model: Model,
        probes: Sequence[RuleProbe],
        each: Sequence[tuple[Averages, Accuracy]],
        products: Products | None,
        accuracy: Accuracy,
        sequential: SequenceAverages | None = None,
    ) -> None:
        self._model, self._probes, self._each = model, probes, each
        self._products, self.accuracy, self._sequential = products, accuracy, sequential

    def __call__(self, t: float, state: State) -> Moments:
        moments = self.apart(t, state)
        if self._sequential is not None:
            return self._sequential.completed(t, state, moments)
        if self._products is None:
            return moments
        return moments._replace(noise=self._products(t, state, moments.noise))

    def apart(self, t: float, state: State) -> Moments:
        """The moments without ⟨f fᵀ⟩ between different learners."""
        if (model := self._model).is_plain:
            return _for_probe(0, self._probes[0].moments, self._each[0][0], t, state)
        *many, rows, directions = state.coordinates.shape
        first, units = model.student_rows.start, model.student_rows.stop - model.student_rows.start
        shapes = (units, directions), (units, rows), (units, units), (model.own_scalars.stop,)
        drift, response, noise, g = (np.zeros((*many, *shape)) for shape in shapes)
        mixing = None
        for index, probe in enumerate(self._probes):
            own = _for_probe(index, probe.moments, self._each[index][0], t, state)
            at = slice(probe.rows.start - first, probe.rows.stop - first)
            drift[..., at, :] += probe.share * own.drift
            response[..., at, :] += probe.share * own.response
            noise[..., at, at] += probe.share * own.noise
            if own.mixing is not None:
                mixing = np.zeros((units, units)) if mixing is None else mixing
                mixing[at, at] += probe.share * own.mixing
            if own.scalar_drift.size:
                g[..., probe.scalars] += probe.share * own.scalar_drift
        return Moments(drift, response, noise, g, mixing)

    def near(self, t: float, state: State) -> tuple["ModelAverages", float]:
        """Averages that can be differenced around `state`, and their relative roughness."""
        each, roughness, products = [], ROUNDING, self._products
        for index, (averages, accuracy) in enumerate(self._each):
            if isinstance(averages, FixedCloud | ProductAverages):
                own = self._probes[index].facing(state)
                averages, rough = _for_probe(index, averages.near, t, own)
            else:
                # Adaptive quadrature stays far inside its tolerance. Closed forms have no
                # `least_gap`.
                rough = accuracy.tolerance / 100 if accuracy.least_gap else ROUNDING
            each.append((averages, accuracy))
            roughness = max(roughness, rough)
        if isinstance(products, CloudProducts):
            products, rough = products.near(t, state)
            roughness = max(roughness, rough)
        if (sequential := self._sequential) is not None:
            sequential, rough = sequential.near(t, state)
            roughness = max(roughness, rough)
        near = ModelAverages(self._model, self._probes, each, products, self.accuracy, sequential)
        return near, roughness

    def mean_memories(self, times: np.ndarray, states: State) -> np.ndarray | None:
        """The means of the rules' memories at the states `[t, ...]`, if there are any."""
        return None if self._sequential is None else self._sequential.mean_memories(times, states)

    def unseen(self, visits: Visits, duration: float, with_products: bool = True) -> np.ndarray:
        """The share of each visit's averages that comes from examples that Sobol points miss."""
        shares = np.zeros(max(1, len(visits)))
        for index, (cloud, _) in enumerate(self._each):
            if visits and isinstance(cloud, SobolAverages):
                each = [
                    _for_probe(index, unseen_shares, cloud, some, duration)
                    for some in self._probes[index].facing_each(visits)
                ]
                shares = np.maximum(shares, np.concatenate(each))
        if visits and self._sequential is not None:
            known = [self.apart(t, state).noise.diagonal() for t, state in visits]
            shares = np.maximum(shares, self._sequential.unseen(visits, duration, known))
        products = self._products
        if with_products and isinstance(products, CloudProducts) and not products.is_exact:
            for place, (t, state) in enumerate(visits):
                missed = products.missed_share(t, state, self.apart(t, state).noise, duration)
                shares[place] = max(shares[place], missed)
        return shares

    def refuse_narrow_bumps(self, visits: Visits) -> None:
        """Make `AveragingMethod.run` take the next method where a grid misses a narrow bump."""
        for index, (cloud, _) in enumerate(self._each):
            if visits and isinstance(cloud, ProductAverages):
                for some in self._probes[index].facing_each(visits):
                    _for_probe(index, refuse_narrow_bumps, cloud, some, cloud.tolerance)

    def refuse_unseen(self, visits: Visits, duration: float) -> None:
        """Refuse averages that miss a bump or rare examples, where no points will be added."""
        self.refuse_narrow_bumps(visits)
        if self.unseen(visits, duration).max() > _MOST_UNSEEN:
            raise NoTheory(
                "the update comes from examples that are too rare for the sample points, as with a "
                "narrow window or very few mistakes"
            )


class _Unsuitable(Exception):
    """The method of one probe does not suit its rule. The arguments are its index and why."""


def _for_probe(index: int, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call the function, and name the probe if its method fails."""
    try:
        return function(*arguments)
    except Unresolved as error:
        raise _Unsuitable(index, str(error)) from None


class _Candidate(NamedTuple):
    """One method for one probe."""

    kind: str  # "analytic", "quadrature" or "sampled"
    build: Callable[[int, int, int], tuple[Averages, Accuracy]]  # takes the check, points and seed
    is_vectorised: bool = False


def _candidates(probe: RuleProbe, choice: str, is_fine: bool) -> Iterator[_Candidate]:
    """The methods that may suit a probe, best first. Any but the last can fail on the way."""
    refuse_jumps_at_points(probe)
    entry = analytic.entry_for(probe.lesson, choice)
    varying = probe.changing if entry else (*RANDOM, *probe.changing)
    if (not entry or "t" in varying) and (reason := probe.why_jumps_hide(varying)):
        raise NoTheory(
            f"the jumps of {probe.lesson.name} cannot be located, since {reason}, and a narrow "
            "window would be missed; write it with comparisons, torch.where and the other "
            "operations that compile"
        )
    if entry:
        averages = analytic.averages(entry, probe)

        def closed(check: int, points: int, seed: int) -> tuple[Averages, Accuracy]:
            accuracy = Accuracy(
                _CLOSED_TOLERANCES[check],
                noise_rounding=entry.noise_rounding,
                least_error=entry.least_error,
                # These steps are of order 8. A rule that reads t may have features to be found.
                first_step=0.05 if probe.changing else 0.7 if check else 0.3,
            )
            return averages, accuracy

        yield _Candidate("analytic", closed, entry.is_vectorised and "t" not in varying)
        return
    if probe.lesson.is_sequential:
        yield _Candidate("sampled", partial(_left_to_sequences, probe))
        return
    # Integrals for one unit first try to reuse the values of a rule that stays the same along the
    # curve. New weights can magnify the errors of those, hence the tolerance of nested ones.
    changes = probe.changing or probe.has_tutor
    nested = [(1e-6, False)] if changes else [(1e-7, True), (1e-6, False)]
    single = [(5e-9, False)] if changes else [(5e-9, True), (5e-9, False)]
    if LineAverages.suits(probe):
        yield _quadrature(probe, LineAverages, 5e-9)
    if LabelAverages.suits(probe):
        for tolerance, reuses_values in nested if noise_width(probe) else single:
            yield _quadrature(probe, LabelAverages, tolerance, reuses_values)
    if PolynomialAverages.suits(probe):
        yield _quadrature(probe, PolynomialAverages, 5e-9)
    if ProductAverages.suits(probe):
        for tolerance in [3e-9] * is_fine + [1e-6]:
            yield _quadrature(probe, ProductAverages, tolerance)
    if PlaneAverages.suits(probe):
        for tolerance, reuses_values in nested:
            yield _quadrature(probe, PlaneAverages, tolerance, reuses_values)

    def sampled(check: int, points: int, seed: int) -> tuple[Averages, Accuracy]:
        return SobolAverages(probe, points, seed), _sampled_accuracy(probe, points)

    yield _Candidate("sampled", sampled)


def _left_to_sequences(
    probe: RuleProbe, check: int, points: int, seed: int
) -> tuple[Averages, Accuracy]:
    """Zero moments, which `SequenceAverages` replaces."""

    def nothing(t: float, state: State) -> Moments:
        return Moments(*map(np.zeros_like, (state.coordinates, state.scatter, state.scatter)))

    return nothing, _sampled_accuracy(probe, points)


def _sampled_accuracy(probe: RuleProbe, points: int) -> Accuracy:
    """A rule with jumps makes sampled averages a staircase, which the steps must not resolve."""
    return _numeric_accuracy(probe, 0.5 / points)._replace(is_rough=True)


def _quadrature(
    probe: RuleProbe,
    averages: Callable[[RuleProbe, QuadratureSpec], Averages],
    tolerance: float,
    reuses_values: bool = False,
) -> _Candidate:
    def build(check: int, points: int, seed: int) -> tuple[Averages, Accuracy]:
        """A check has another mesh, with a shorter reach."""
        sizes = (20 * tolerance, 7.5, 0.27) if check else (tolerance, 8.5, 0.2)
        spec = QuadratureSpec(*sizes, reuses_values)
        # From R_J a rule can only take 1 − R_J², and so the angle, with a rounding error of 10⁻¹⁶.
        rounding = 1e-15 * ("R" in probe.lesson.reads)
        accuracy = _numeric_accuracy(probe, spec.tolerance)._replace(noise_rounding=rounding)
        return averages(probe, spec), accuracy

    return _Candidate("quadrature", build)


def _numeric_accuracy(probe: RuleProbe, tolerance: float) -> Accuracy:
    return Accuracy(tolerance, rounding=1e-14, least_gap=probe.distance.resolution)
