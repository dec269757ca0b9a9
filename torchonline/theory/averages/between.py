"""⟨f fᵀ⟩ between different learners. It is what makes students who share examples alike."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..._support.gaussian import cubature
from ...dynamics.lesson import Views
from ...dynamics.model import Model
from ...dynamics.state import State, gram
from ...rules import AdaTron, Hebbian, PerceptronRule
from ..budget import NoTheory
from ..distance import angles_between, over, square_root
from ..pupil import Pupil
from . import analytic
from .many_units import exact_level

# Completes a matrix that has each learner's own block.
Between = Callable[[float, State, np.ndarray], np.ndarray]

_MOST_OCCASIONS = 1000
_REACH = 7.0  # standard deviations


class Occasion(NamedTuple):
    """One of the equally frequent ways in which an example is shown."""

    view: int
    pupils: tuple[Pupil, ...]  # one for each learner


class Gathering:
    """All learners at one example. `fixed` has the coordinates of the task's teachers."""

    def __init__(self, model: Model, pupils: Sequence[Pupil], fixed: np.ndarray) -> None:
        self.model, self.pupils = model, pupils
        self.shown = Views.shown_in(model.task).of(fixed)
        self.units = len(np.r_[model.student_rows])
        of_lesson = {(pupil.index, pupil.turn): pupil for pupil in pupils}
        views = len(self.shown) if any(pupil.turn.tutor is None for pupil in pupils) else 1
        period = math.lcm(*(len(learner.turns) for learner in model.learners))
        is_random = model.task.random_order
        count = period * views if is_random else math.lcm(period, views)
        if count > _MOST_OCCASIONS:
            raise NoTheory(
                f"the turns of the teachers and tutors make {count:,} combinations, and it can "
                f"average over {_MOST_OCCASIONS:,}"
            )
        self.occasions = [
            Occasion(
                n // period if is_random else n % views,
                tuple(
                    of_lesson[i, x.turns[n % len(x.turns)]] for i, x in enumerate(model.learners)
                ),
            )
            for n in range(count)
        ]
        # A normal along the first labels' field, then one for each field, then the noise.
        self.width = (
            1 + self.shown.shape[1] + self.units + model.noise.normals + model.noise.uniforms
        )

    def units_of(self, index: int) -> np.ndarray:
        return np.r_[self.model.rows_of(index)] - self.model.student_rows.start

    def students(self, state: State) -> State:
        return state.part(self.model.student_rows, slice(0))


class SignProducts:
    """Closed forms for one-unit Hebbian and perceptron learners, or for AdaTrons with one label.

    Miyoshi, Hara and Okada integrate these numerically.
    """

    @staticmethod
    def suits(gathering: Gathering) -> bool:
        lessons = gathering.model.lessons
        if any(lesson.rows > 1 or analytic.find_entry(lesson) is None for lesson in lessons):
            return False
        kinds = {type(analytic.unwrapped(lesson)[0]) for lesson in lessons}
        has_one_label = all(len({x.turn.tutor for x in own}) == 1 for _, own in gathering.occasions)
        return kinds <= {Hebbian, PerceptronRule} or (kinds == {AdaTron} and has_one_label)

    def __init__(self, gathering: Gathering) -> None:
        model, self._gathering = gathering.model, gathering
        self._lessons = [learner.lesson for learner in model.learners]
        self._rules, self._schedules, _ = zip(*map(analytic.unwrapped, self._lessons), strict=True)
        # The labels are the signs of further rows: each learner's, and each view's, with its noise.
        count, views = len(self._lessons), len(gathering.shown)
        networks = [x.student for x in model.learners] + [model.task.teacher] * views
        self._noise = np.diag([0.0] * count + [network.noise_var for network in networks])
        self._flips = np.array([0.0] * count + [network.flip_prob for network in networks])
        self._labels = count + np.array(
            [
                [count + view if x.turn.tutor is None else x.turn.tutor for x in pupils]
                for view, pupils in gathering.occasions
            ]
        )
        self._twice = np.vstack([np.eye(count), np.eye(count), np.zeros((views, count))])

    def __call__(self, t: float, state: State, own: np.ndarray) -> np.ndarray:
        students, shown = self._gathering.students(state), self._gathering.shown
        rows = students.mixed(self._twice, students.scalars)
        rows.coordinates[-len(shown) :] = shown[:, 0]
        angles = angles_between(State(rows.coordinates, rows.scatter + self._noise, rows.scalars))
        if type(self._rules[0]) is AdaTron:
            products = self._of_adatrons(angles) * np.sqrt(np.outer(students.Q, students.Q))
        else:
            products = self._of_signs(angles, students.Q > 0)
        gains = [
            rule.eta * math.prod(analytic.value_at(t, factor, lesson).item() for factor in factors)
            for rule, factors, lesson in zip(
                self._rules, self._schedules, self._lessons, strict=True
            )
        ]
        return np.where(np.eye(len(own)), own, np.outer(gains, gains) * products)

    def _of_signs(self, angles: np.ndarray, has_field: np.ndarray) -> np.ndarray:
        """f/η is σ or (σ − sgn u)/2. Signs that differ with a chance D have the product 1 − 2D."""
        fidelity = np.outer(1 - 2 * self._flips, 1 - 2 * self._flips)
        differ = np.where(np.eye(len(angles)), 0, (1 - fidelity) / 2 + fidelity * angles / np.pi)
        corrects = np.array([type(rule) is PerceptronRule for rule in self._rules]) * has_field / 2
        terms = np.eye(len(angles))[self._labels] * (1 - corrects)[:, None]
        terms -= corrects[:, None] * np.eye(len(corrects), len(angles))
        sums = 1 - 2 * corrects
        return np.outer(sums, sums) - 2 * gram(terms @ differ, terms).mean(0)

    def _of_adatrons(self, angles: np.ndarray) -> np.ndarray:
        """⟨u u′⟩ over the examples that both get wrong, for unit lengths."""
        count, label = len(self._rules), self._labels[:, 0]
        apart, to_label = angles[:count, :count], angles[label, :count]
        total, flips = to_label[:, None] + to_label[..., None], self._flips[label, None, None]

        def both_wrong(total: np.ndarray) -> np.ndarray:
            bend = 2 * np.sin(apart / 2) ** 2 * (total - apart)
            return (analytic.beyond_sine(total) - analytic.beyond_sine(apart) - bend) / (2 * np.pi)

        return ((1 - flips) * both_wrong(total) + flips * both_wrong(2 * np.pi - total)).mean(0)


class CloudProducts:
    """Any rules, on one cloud for all fields. It is exact for polynomials, and otherwise Sobol's.

    Only the correlations are taken from it, since each learner's own ⟨f²⟩ is known better.
    """

    @staticmethod
    def exact_level(gathering: Gathering) -> int | None:
        samplers = [pupil.sampler for pupil in gathering.pupils]
        return exact_level(samplers, gathering.width, len(gathering.occasions))

    def __init__(self, gathering: Gathering, count: int, seed: int) -> None:
        self._gathering, occasions, width = gathering, gathering.occasions, gathering.width
        self._is_exact = (level := self.exact_level(gathering)) is not None
        if level is not None:
            points, self._weights = (
                np.stack([x] * len(occasions)) for x in cubature.sparse_grid(width, level)
            )
        else:
            size = cubature.sobol_size(count, len(occasions), width)
            points = cubature.sobol_blocks(len(occasions), size, width, slice(1, None), seed)
            self._weights = np.full(points.shape[:2], 1 / size)
        self._fields = gathering.shown.shape[1] + gathering.units
        self._points = points
        first = [pupils[0] for _, pupils in occasions]
        self._anchors = np.array([self._labels_of(pupil)[0] for pupil in first])
        self._is_graded = not self._is_exact and first[0].lesson.task.teacher.sign_outputs
        self._takes = [self._taken_by(pupil) for pupil in gathering.pupils]
        units = [learner.units for learner in gathering.model.learners]
        owners = np.repeat(np.arange(len(units)), units)
        self._is_own = owners == owners[:, None]

    def _labels_of(self, pupil: Pupil) -> np.ndarray:
        """The fields that its labels are made of. Those of the view follow the students'."""
        gathering, tutor = self._gathering, pupil.turn.tutor
        return (
            np.arange(gathering.units, self._fields) if tutor is None else gathering.units_of(tutor)
        )

    def _taken_by(self, pupil: Pupil) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Its occasions, its fields, and its noise."""
        gathering, noise = self._gathering, self._gathering.model.noise
        due = np.flatnonzero([pupils[pupil.index] is pupil for _, pupils in gathering.occasions])
        columns = [
            first + column
            for lesson, first in (("normal", 0), ("uniform", noise.normals))
            for run in noise.columns(pupil.index, pupil.turn, lesson)
            for column in range(run.start, run.stop)
        ]
        draws = self._points[due][..., 1 + self._fields + np.array(columns, int)]
        fields = np.r_[gathering.units_of(pupil.index), self._labels_of(pupil)]
        return due, fields, draws.reshape(len(due) * self._points.shape[1], -1)

    def _factors(self, state: State) -> tuple[np.ndarray, np.ndarray]:
        """By occasion, the fields as `along` y + `across` z. y is the first labels' own field."""
        gathering, each = self._gathering, np.arange(len(self._anchors))
        students, shown = (
            gathering.students(state),
            gathering.shown[[x.view for x in gathering.occasions]],
        )
        coordinates = np.concatenate([np.stack([students.coordinates] * len(each)), shown], 1)
        scatter = np.pad(students.scatter, (0, shown.shape[1]))
        products = (gram(coordinates, coordinates) + scatter)[each, self._anchors]
        variance = products[each, self._anchors, None].clip(0)
        rest = np.stack([np.eye(self._fields)] * len(each))
        rest[each, :, self._anchors] -= over(products, variance)
        across = State(rest @ coordinates, rest @ scatter @ rest.mT, students.scalars)
        return over(products, np.sqrt(variance)), square_root(across.gram, np.sqrt(across.Q))[0]

    def products(self, t: float, state: State) -> np.ndarray:
        """⟨f fᵀ⟩ of all units, as the cloud has it."""
        gathering, (along, across) = self._gathering, self._factors(state)
        y, weights = self._points[..., 0], self._weights
        if self._is_graded:
            y, weights = _graded(y, along, across)
        z = torch.from_numpy(self._points[..., 1 : 1 + self._fields])
        fields = (z @ torch.from_numpy(across).mT).numpy() + y[..., None] * along[:, None]
        f = torch.empty(*y.shape, gathering.units, dtype=torch.float64, device="cpu")
        for pupil, (due, columns, draws) in zip(gathering.pupils, self._takes, strict=True):
            sampler, own = pupil.sampler, fields[..., columns][due].reshape(len(draws), -1)
            answers = sampler.answers(
                sampler.random(own, draws) | sampler.held(t, pupil.own(state))
            )
            f[due, :, columns[0] : columns[0] + pupil.lesson.rows] = answers[0].unflatten(
                0, (len(due), -1)
            )
        return ((f * torch.from_numpy(weights)[..., None]).mT @ f).mean(0).numpy()

    def __call__(self, t: float, state: State, own: np.ndarray) -> np.ndarray:
        products = self.products(t, state)
        if not self._is_exact:
            scales = np.sqrt(over(own.diagonal().clip(0), products.diagonal()))
            products *= np.outer(scales, scales)
        return np.where(self._is_own, own, products)


def _graded(y: np.ndarray, along: np.ndarray, across: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Points and weights that crowd where a sign label changes, as a good learner's errors do."""
    from scipy.special import ndtr

    sines = np.sqrt(over((across**2).sum(-1), (across**2).sum(-1) + along**2))
    width = np.where(sines > 1e-12, sines, 1).min(-1, keepdims=True)
    stretched = np.arcsinh(_REACH / width) * (2 * ndtr(y) - 1)
    y = width * np.sinh(stretched)
    weights = np.cosh(stretched) * np.exp(-y * y / 2)
    return y, weights / weights.sum(-1, keepdims=True)
