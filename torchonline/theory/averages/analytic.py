"""Closed-form averages, keyed on a rule's exact type: a subclass may have changed anything."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from ..._support.division import safe_divide
from ..._support.matching import MatchTensors
from ...dynamics.errors import output_matrix
from ...dynamics.lesson import Lesson
from ...dynamics.state import State, gram, squares
from ...rules import (
    DNP,
    SNP,
    AdaTron,
    GradientRule,
    Hebbian,
    PerceptronRule,
    Scheduled,
    WeightDecay,
)
from ..distance import along_and_across, unit_rows
from . import clusters, relu
from .base import Averages, Moments
from .probe import RuleProbe
from .step_labels import StepLabels

_NEARLY_PARALLEL = 0.97  # from a larger cosine, the angle would lose digits


class _SignLabels:
    """Labels σ = ±sgn(B·x + noise), or `StepLabels` of that field.

    The noise acts as a part of B that no student has.
    """

    def __init__(self, probe: RuleProbe) -> None:
        teacher = probe.lesson.task.teacher
        self.flips, self.fidelity = teacher.flip_prob, 1 - 2 * teacher.flip_prob
        self._directions, self._distance = unit_rows(probe.shown), probe.distance
        self._is_tilted = teacher.noise_var > 0
        self.pulls = self._directions  # √(π/2) ⟨σ x⟩ of a sign, before flips
        if self._is_tilted:
            T = squares(probe.shown)
            self._clean = np.sqrt(T / (T + teacher.noise_var))
            self._tilt = np.sqrt(teacher.noise_var / (T + teacher.noise_var))
            self.pulls = self._clean[..., None] * self._directions
        self._first_pulls = self.pulls[:, 0]
        self._steps = steps = None if teacher.sign_outputs else StepLabels.of(probe.lesson)
        pulls = self.pulls if steps is None else steps.pulls[:, None, None] * self.pulls
        self.mean_pull = np.add.reduce(pulls) / len(pulls)

    @cached_property
    def products(self) -> np.ndarray:
        """⟨σ σᵀ⟩ of the units' labels."""
        products = self.fidelity**2 * _sign_product(gram(self.pulls, self.pulls)).mean(0)
        np.fill_diagonal(products, 1)
        return products

    def angles(self, state: State) -> np.ndarray:
        """`[..., members, units]`: π times the chance that the two disagree, before flips."""
        if state.coordinates.ndim > 2:
            state = state[:, None]
        along, across = along_and_across(state, self._directions, self._distance.least_angle)
        if self._is_tilted:
            across, along = np.hypot(across, self._tilt * along), self._clean * along
        angles = np.arctan2(across, along)
        if np.count_nonzero(across) < across.size:
            angles[(along == 0) & (across == 0)] = np.pi / 2
        return angles if self._steps is None else self._steps.angles(angles)

    def mean_angles(self, state: State, directions: np.ndarray) -> np.ndarray:
        """The members' mean of `angles`. `directions` has the coordinates over the lengths."""
        cosines = np.vecdot(directions[..., None, :, :], self.pulls)
        is_apart = self._steps is None and not np.count_nonzero(abs(cosines) > _NEARLY_PARALLEL)
        angles = np.arccos(cosines) if is_apart else self.angles(state)
        return np.add.reduce(angles, -2) / len(self.pulls)

    def of_one_unit(self, state: State) -> tuple[float, float]:
        """The length and the `mean_angles` of a single unit, as plain numbers, which are faster."""
        row = state.coordinates[0]
        length = math.sqrt(row.dot(row) + max(state.scatter.item(), 0))
        along = self._first_pulls.dot(row).tolist()
        most = _NEARLY_PARALLEL * length
        if self._steps is None and -most < min(along) and max(along) < most:
            return length, sum([math.acos(x / length) for x in along]) / len(along)
        return length, np.add.reduce(self.angles(state), None) / len(along)


def _sign_product(cosine: np.ndarray) -> np.ndarray:
    return 2 / np.pi * np.arcsin(np.clip(cosine, -1, 1))


def _hebbian(rule: Hebbian, probe: RuleProbe, scalars: np.ndarray) -> Averages:
    """Hebbian learning: eqs. 33–36 of Utsumi et al."""
    labels = _SignLabels(probe)
    drift = rule.eta * np.sqrt(2 / np.pi) * labels.fidelity * labels.mean_pull
    moments = Moments(drift, np.zeros_like(labels.products), rule.eta**2 * labels.products)
    return lambda t, state: moments


def _perceptron(rule: PerceptronRule, probe: RuleProbe, scalars: np.ndarray) -> Averages:
    """The perceptron rule: eqs. 42–45 of Utsumi et al.

    The cross terms follow from f = η (σ − sgn u)/2. A zero unit has f = η σ. That matters in a
    batch, during which it stays zero.
    """
    labels, gain = _SignLabels(probe), rule.eta / np.sqrt(2 * np.pi)
    pull, power = gain * labels.fidelity * labels.mean_pull, rule.eta**2
    identity = np.eye(probe.lesson.rows)
    damping = -gain * identity

    def of_one_unit(t: float, state: State) -> Moments:
        if state.coordinates.ndim > 2:
            return of_units(t, state)
        length, angle = labels.of_one_unit(state)
        if not length:
            return of_units(t, state)
        response, mistakes = -gain / length, labels.flips + labels.fidelity * angle / math.pi
        drift = pull + response * state.coordinates
        return Moments(drift, np.array(response, ndmin=2), np.array(power * mistakes, ndmin=2))

    def of_units(t: float, state: State) -> Moments:
        lengths = np.sqrt(np.vecdot(state.coordinates, state.coordinates) + state.spread)[..., None]
        # A zero unit has no direction, and its f/η holds σ/2 twice.
        has_zeros = np.count_nonzero(lengths) < lengths.size
        inverse = safe_divide(1.0, lengths) if has_zeros else 1 / lengths
        twice: Any = 1.0 + (lengths == 0) if has_zeros else 1.0
        directions = inverse * state.coordinates
        angles = labels.mean_angles(state, directions)[..., None]
        products = twice * (labels.flips + labels.fidelity / np.pi * angles)
        if len(identity) > 1:
            twice = np.broadcast_to(twice, lengths.shape)
            cosines = gram(directions[..., None, :, :], labels.pulls)
            mixed = labels.fidelity * _sign_product(cosines).mean(-3) * twice.mT
            own = _sign_product(state.gram * (inverse * inverse.mT))
            between = (twice * twice.mT * labels.products - mixed - mixed.mT + own) / 4
            products = np.where(identity, products, between)
        drift = twice * pull - gain * directions
        return Moments(drift, inverse * damping, power * products)

    return of_one_unit if probe.lesson.rows == 1 else of_units


def _adatron(rule: AdaTron, probe: RuleProbe, scalars: np.ndarray) -> Averages:
    """AdaTron at an angle θ: ⟨f x⟩ = η (l sin θ B̂ − θ w)/π and ⟨f²⟩ = η² Q (2θ − sin 2θ)/2π."""
    labels = _SignLabels(probe)

    def averages(t: float, state: State) -> Moments:
        angles, Q, count = labels.angles(state), state.Q[..., None], len(labels.pulls)
        share = labels.fidelity / np.pi / count
        mistakes = labels.flips + share * np.add.reduce(angles, -2, keepdims=True)
        pull = np.sin(angles).mT @ labels.pulls[:, 0]
        drift = share * np.sqrt(Q) * pull - mistakes * state.coordinates
        wedges = np.add.reduce(x_minus_sine(2 * angles), -2, keepdims=True)
        power = labels.flips + share / 2 * wedges
        return Moments(rule.eta * drift, -rule.eta * mistakes, rule.eta**2 * Q * power)

    return averages


def x_minus_sine(x: np.ndarray) -> np.ndarray:
    """x − sin x, without cancellation at small x."""
    s = x * x
    series = x * s / 6 * (1 - s / 20 * (1 - s / 42 * (1 - s / 72 * (1 - s / 110))))
    return np.where(x < 0.2, series, x - np.sin(x))


def _teacher_readout(probe: RuleProbe) -> np.ndarray:
    return output_matrix(probe.lesson.task.teacher, probe.fixed_scalars)


def _linear_gradient(rule: Any, probe: RuleProbe, scalars: np.ndarray) -> Averages:
    """f = η Vᵀe, for the readout V and the errors e, which are Gaussian for each member."""
    lesson = probe.lesson
    readout = output_matrix(lesson.student, scalars)
    aims = np.einsum("oi,kid->kod", _teacher_readout(probe), probe.shown)
    aim = aims[0] + (aims - aims[0]).mean(0)  # exact where the members are equal
    label_noise = (lesson.task.teacher.noise_var + lesson.student.noise_var) * np.eye(len(aim))
    unlearnable = gram(aims - aim, aims - aim).mean(0) + label_noise
    response = -rule.eta * readout.mT @ readout

    def averages(t: float, state: State) -> Moments:
        gap = aim - readout @ state.coordinates
        errors = gram(gap, gap) + readout @ state.scatter @ readout.mT + unlearnable
        noise = rule.eta**2 * readout.mT @ errors @ readout
        moments = Moments(rule.eta * readout.mT @ gap, response, noise)
        if not probe.lesson.moves_scalars:
            return moments
        correlations = gram(gap, state.coordinates) - readout @ state.scatter  # ⟨e u⟩
        return moments._replace(scalar_drift=rule.readout_eta * correlations[..., 0, :])

    return averages


def _node_perturbation(rule: SNP | DNP, probe: RuleProbe, scalars: np.ndarray) -> Averages:
    """Node perturbation has the gradient's mean, with more noise: eqs. 16–19 of Hara et al."""
    gradient, gamma = _linear_gradient(rule, probe, scalars), getattr(rule, "gamma", 0.0)
    readout = output_matrix(probe.lesson.student, scalars)
    H = readout.T @ readout
    trace, identity = np.trace(H), np.eye(len(H))
    # ⟨(ξᵀHξ − γ ζᵀHζ)² ξ ξᵀ⟩ for standard normals; (M + 2)(M (1 − γ)² + 4) without a readout.
    quartic = ((1 - gamma) * trace) ** 2 + 2 * (1 + gamma**2) * np.trace(H @ H)
    sextic = quartic * identity + 4 * (1 - gamma) * trace * H + 8 * H @ H
    floor = rule.eta**2 * rule.perturbation_var / 4 * sextic

    def averages(t: float, state: State) -> Moments:
        drift, response, noise, *_ = gradient(t, state)
        shared = np.multiply.outer((1 + gamma) * noise.trace(0, -2, -1), identity)
        return Moments(drift, response, shared + 2 * noise + floor)

    return averages


def _erf_gradient(rule: GradientRule, probe: RuleProbe, scalars: np.ndarray) -> Averages:
    """Gradient descent on erf units: the integrals I₂, I₃ and I₄ of Saad and Solla."""
    lesson, shown = probe.lesson, probe.shown
    readout, units = output_matrix(lesson.student, scalars), lesson.student.units
    # f_i = η g'(u_i) (Σ_a share_ia g(field_a) + noise)
    wanted = _teacher_readout(probe) + np.zeros((*readout.shape[:-1], 1))
    outputs = np.concatenate([-readout, wanted], -1)
    share = (readout.mT @ outputs)[..., None, :, :]  # with an axis for the members, as C has
    label_noise = -(lesson.task.teacher.noise_var + lesson.student.noise_var) * share[..., :units]
    T, own, count = gram(shown, shown), np.arange(units), outputs.shape[-1]

    def averages(t: float, state: State) -> Moments:
        C = np.empty((*state.coordinates.shape[:-2], len(shown), count, count))
        C[..., :units, :units], C[..., units:, units:] = state.gram[..., None, :, :], T
        C[..., :units, units:] = gram(state.coordinates[..., None, :, :], shown)
        C[..., units:, :units] = C[..., :units, units:].mT
        widths = 1 + C.diagonal(0, -2, -1)[..., None]
        rows, own_widths = C[..., :units, :], widths[..., :units, :]
        slopes = 2 / np.pi / np.sqrt(own_widths * widths.mT - rows**2)  # ⟨g'_i g'_a⟩
        pulls = rule.eta / len(shown) * share * slopes
        response = np.add.reduce(pulls[..., :units], -3)
        response[..., own, own] -= np.add.reduce(pulls * rows / own_widths, (-3, -1))  # ⟨g''_i g_a⟩
        drift = np.einsum("...kia,kad->...id", pulls[..., units:], shown)

        # The factor g'_i is a Gaussian, which narrows the covariance; then g'_j narrows it again.
        once = C[..., None, :, :] - rows[..., None] * (rows / own_widths)[..., None, :]
        errors = np.empty(slopes[..., :units].shape)
        for i in own:
            row = once[..., i, :units, :]
            width = 1 + row.diagonal(0, -2, -1)[..., None]
            twice = once[..., i, None, :, :] - row[..., None] * (row / width)[..., None, :]
            spread = np.sqrt(1 + twice.diagonal(0, -2, -1))
            pairs = _sign_product(twice / (spread[..., None] * spread[..., None, :]))
            errors[..., i, :] = np.einsum("...a,...jab,...jb->...j", share[..., i, :], pairs, share)
        products = np.add.reduce(slopes[..., :units] * (errors + label_noise), -3) / len(shown)
        moments = Moments(drift + response @ state.coordinates, response, rule.eta**2 * products)
        if not probe.lesson.moves_scalars:
            return moments
        hidden = _sign_product(rows / np.sqrt(own_widths * widths.mT)).mean(-3)  # ⟨g_i g_a⟩
        return moments._replace(scalar_drift=rule.readout_eta * np.vecdot(hidden, outputs))

    return averages


def _has_sign_labels(lesson: Lesson) -> bool:
    rows = lesson.task.teacher_coordinates[lesson.task.shown_rows]
    is_paired = lesson.student.units == lesson.task.teacher.units
    return lesson.task.teacher.sign_outputs and is_paired and bool(rows.any(axis=1).all())


def _has_sign_or_step_labels(lesson: Lesson) -> bool:
    return _has_sign_labels(lesson) or StepLabels.of(lesson) is not None


def _has_one_sign_label(lesson: Lesson) -> bool:
    return _has_sign_labels(lesson) and lesson.student.units == 1


def _has_cluster_labels(lesson: Lesson) -> bool:
    return lesson.task.is_labelled_by_clusters


def _is_linear(lesson: Lesson) -> bool:
    return lesson.student.activation == lesson.task.teacher.activation == "linear"


def _is_erf(lesson: Lesson) -> bool:
    return lesson.student.activation == lesson.task.teacher.activation == "erf"


def _is_relu(lesson: Lesson) -> bool:
    return lesson.student.activation == lesson.task.teacher.activation == "relu"


class ClosedForm(NamedTuple):
    """The closed-form averages of one rule, and the lessons that they hold for."""

    build: Callable[[Any, RuleProbe, np.ndarray], Averages]  # takes the rule, its probe and θ
    applies: Callable[[Lesson], bool]
    domain: str  # `applies` in words
    noise_rounding: float = 0.0  # of ⟨f fᵀ⟩, where it is a difference of terms of order 1
    work: Callable[[Lesson], float] = lambda lesson: 0.0  # the cost of a call, if that is large
    least_error: float = 0.0  # of eps_g, where the averages cannot resolve a smaller one
    most_work: float = np.inf  # beyond this, "auto" takes sample points, which reach further
    is_vectorised: bool = False  # whether the states may have a leading axis


def _erf_work(lesson: Lesson) -> float:
    units = lesson.student.units
    return lesson.task.shown_count * (units * (units + lesson.task.teacher.units)) ** 2 / 2


_SIGN = (
    "a nonzero sign teacher unit for each student unit, or one unit whose teacher answers ±1 in a "
    "way that no sign unit can learn"
)
_LINEAR = "linear units on both sides"
_vectorised = partial(ClosedForm, is_vectorised=True)
_TABLE: dict[type, list[ClosedForm]] = {
    Hebbian: [ClosedForm(_hebbian, _has_sign_or_step_labels, _SIGN)],
    PerceptronRule: [_vectorised(_perceptron, _has_sign_or_step_labels, _SIGN)],
    AdaTron: [_vectorised(_adatron, _has_one_sign_label, "one unit with a nonzero sign teacher")],
    SNP: [_vectorised(_node_perturbation, _is_linear, _LINEAR)],
    DNP: [_vectorised(_node_perturbation, _is_linear, _LINEAR)],
    GradientRule: [
        _vectorised(_linear_gradient, _is_linear, _LINEAR),
        _vectorised(_erf_gradient, _is_erf, "erf units on both sides", 1e-13, _erf_work),
        ClosedForm(
            relu.gradient, _is_relu, "ReLU on both sides", 1e-12, relu.work, relu.LEAST_ERROR, 8e5
        ),
    ],
}


_ON_CLUSTERS: dict[type, list[ClosedForm]] = {
    Hebbian: [ClosedForm(clusters.hebbian, _has_cluster_labels, "the clusters' own labels")],
    PerceptronRule: [
        ClosedForm(
            clusters.perceptron,
            lambda lesson: lesson.student.units == 1 and _has_cluster_labels(lesson),
            "one unit with the clusters' own labels",
        )
    ],
    GradientRule: [
        ClosedForm(
            clusters.linear_gradient,
            lambda lesson: (
                lesson.student.activation == "linear"
                if _has_cluster_labels(lesson)
                else _is_linear(lesson)
            ),
            "linear units, a tutor's included",
        )
    ],
}


def _table(lesson: Lesson) -> dict[type, list[ClosedForm]]:
    return _TABLE if lesson.task.inputs.mixture is None else _ON_CLUSTERS


def unwrapped(lesson: Lesson) -> tuple[Any, list[Callable], float]:
    """The rule inside any wrappers, the factors of its schedules, and its total rate of decay."""
    rule: Any = lesson.rule
    factors, decay = [], 0.0
    while type(rule) in (Scheduled, WeightDecay):
        if type(rule) is Scheduled:
            factors.append(rule.factor)
        else:
            decay += rule.rate
        rule = rule.rule
    return rule, factors, decay


def has_own_loss(lesson: Lesson) -> bool:
    """Whether it is a `GradientRule` on another loss than the squared one."""
    return type(rule := unwrapped(lesson)[0]) is GradientRule and rule.loss is not None


def entry_for(lesson: Lesson, method: str) -> ClosedForm | None:
    """The closed form that the user's choice of method takes, if any."""
    entry = None if method == "numeric" else find_entry(lesson)
    is_slow = entry is not None and entry.work(lesson) > entry.most_work
    return None if is_slow and method == "auto" else entry


def find_entry(lesson: Lesson) -> ClosedForm | None:
    """The closed form that holds for this lesson, if any."""
    entries = [] if has_own_loss(lesson) else _table(lesson).get(type(unwrapped(lesson)[0]), [])
    return next((entry for entry in entries if entry.applies(lesson)), None)


def averages(entry: ClosedForm, probe: RuleProbe) -> Averages:
    """A closed form's averages, with the rule's wrappers applied."""
    scalars = probe.start.scalars
    lesson, work = probe.lesson, entry.work(probe.lesson)
    rule, factors, decay = unwrapped(lesson)
    frozen = None if lesson.moves_scalars or probe.has_tutor else entry.build(rule, probe, scalars)
    mixing = -decay * np.eye(lesson.rows)

    def wrapped(t: float, state: State) -> Moments:
        probe.budget.spend(work * math.prod(state.coordinates.shape[:-2]))
        moments = (frozen or entry.build(rule, probe, state.scalars))(t, state)
        for factor in factors:
            moments = moments.scaled(value_at(t, factor, lesson))
        return moments._replace(mixing=mixing) if decay else moments

    return frozen if frozen and not (work or factors or decay) else wrapped


def value_at(t: float, factor: Callable, lesson: Lesson) -> np.ndarray:
    """A schedule's factor, as a column with one number or one for each row."""
    time = torch.full((1, 1), t, dtype=torch.float64, device=lesson.device)
    with MatchTensors(time) if lesson.needs_matching else nullcontext():
        value = factor(time)
    return torch.as_tensor(value, dtype=time.dtype, device="cpu").numpy().reshape(-1, 1)


def why_no_entry(lesson: Lesson) -> str:
    kind, table = type(unwrapped(lesson)[0]), _table(lesson)
    if has_own_loss(lesson):
        return "the analytic averages of GradientRule hold only for the squared loss, loss=None"
    if kind in table:
        domains = ", or ".join(entry.domain for entry in table[kind])
        return f"the analytic averages of {kind.__name__} hold only for {domains}"
    known = ", ".join(known.__name__ for known in table)
    return (
        f"there are analytic averages for {known} (not their subclasses), but not {kind.__name__}"
    )
