"""All learners at one example, and ⟨f fᵀ⟩ between them, which makes students grow alike."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._support.division import safe_divide
from ..._support.gaussian import cubature
from ...dynamics.lesson import Views
from ...dynamics.model import Model
from ...dynamics.state import State, dot, gram, squares
from ...rules import AdaTron, Hebbian, PerceptronRule
from ..budget import NoTheory
from ..distance import angles_between, unit_rows
from . import analytic
from .base import ClusterTable
from .clouds import ROUNDING, exact_level, roughness_on_points
from .fields import FieldAxes, FieldMap
from .probe import RuleProbe
from .step_labels import StepLabels

# Takes t, the state and a matrix with each learner's own ⟨f fᵀ⟩, and fills in the other blocks.
Products = Callable[[float, State, np.ndarray], np.ndarray]

_MOST_OCCASIONS = 1000
_POINTS_AT_ONCE = 2**15  # more would leave the cache
_REACH = 7.0  # standard deviations
_TOLERATED_MISS = (
    0.2  # of ⟨f²⟩. Taking only correlations makes up for it, and checks show the rest.
)


class JointProbe:
    """Asks the rules of all learners about the same examples.

    An *occasion* is one combination of a view (a member or a cluster) with each learner's source
    of labels. The fields are those of all students' units, and then those of the teacher's.

    Attributes:
        views: `[views, rows, directions]`, the teacher's rows that each view shows.
        view_of, asked: for each occasion, its view and the probe of each learner.
        chances: how often each occasion occurs.
        phases: equal for occasions between which chance decides, and not a fixed order.
        clusters: a row for each occasion, if the inputs come in clusters.
    """

    def __init__(self, model: Model, probes: Sequence[RuleProbe], fixed: np.ndarray) -> None:
        self.model, self.probes = model, probes
        views = Views.shown_in(model.task)
        self.views, self.units = views.of(fixed), len(np.r_[model.student_rows])
        self.fields = self.units + views.width
        self.width = self.fields + model.noise.normals + model.noise.uniforms  # random variables

        clusters = probes[0].clusters
        needs_views = clusters is not None or not all(probe.has_tutor for probe in probes)
        in_turn = views.count if needs_views and not views.is_random else 1
        by_chance = views.count if needs_views and views.is_random else 1
        period = math.lcm(in_turn, *(len(learner.turns) for learner in model.learners))
        if (count := period * by_chance) > _MOST_OCCASIONS and len(model.learners) > 1:
            raise NoTheory(
                f"the {'teachers' if clusters is None else 'clusters'} and the tutors' turns make "
                f"{count:,} combinations, and it can average over {_MOST_OCCASIONS:,}"
            )
        drawn, self.phases = np.divmod(np.arange(count), period)
        self.view_of = drawn + self.phases % in_turn
        by_turn = {(probe.index, probe.turn): probe for probe in probes}
        self.asked = [
            [by_turn[i, x.turns[phase % len(x.turns)]] for i, x in enumerate(model.learners)]
            for phase in self.phases
        ]
        self.clusters, self.chances = None, np.full(count, 1 / count)
        if clusters is not None:
            clusters = clusters._replace(means=fixed)  # a pupil's have its tutor's directions too
            self.clusters = ClusterTable(*(part[self.view_of] for part in clusters))
            self.chances = self.clusters.priors / period

    def students(self, state: State) -> State:
        return state.part(self.model.student_rows, slice(0))

    def units_of(self, index: int) -> np.ndarray:
        """The places of one learner's units among the fields."""
        return np.r_[self.model.rows_of(index)] - self.model.student_rows.start

    def label_fields(self, probe: RuleProbe) -> np.ndarray:
        """The places of the fields that make a probe's labels. Clusters have none."""
        tutor = probe.turn.tutor
        return np.arange(self.units, self.fields) if tutor is None else self.units_of(tutor)

    @cached_property
    def exact_level(self) -> int | None:
        """The level of a sparse grid that is exact for ⟨f fᵀ⟩, if there is one."""
        return exact_level(self.probes, self.width, len(self.asked))

    @cached_property
    def _axes(self) -> FieldAxes:
        return FieldAxes(self.views[self.view_of], self.clusters)

    def field_map(self, state: State, resolution: float = 0.0) -> FieldMap:
        """The map of all fields, with an occasion in the place of each view."""
        angles = (probe.distance.least_angle for probe in self.probes if not probe.has_tutor)
        return self._axes.map(self.students(state), resolution, min(angles, default=0.0))

    @cached_property
    def _questions(self) -> dict[RuleProbe, list[np.ndarray]]:
        """What one probe is asked on behalf of all that are `alike`.

        For each time that one of those is due, it has the occasion, and a column each of the places
        of the learner's units, of its fields and of its axes of noise.
        """
        noise, found = self.model.noise, dict[RuleProbe, list[tuple[Any, ...]]]()
        for probe in self.probes:
            draws = [
                self.fields + first + column
                for kind, first in (("normal", 0), ("uniform", noise.normals))
                for run in noise.columns(probe.index, probe.turn, kind)
                for column in range(run.start, run.stop)
            ]
            units = self.units_of(probe.index)
            found.setdefault(probe.alike[0], []).extend(
                (occasion, units, [*units, *self.label_fields(probe)], draws)
                for occasion, probes in enumerate(self.asked)
                if probes[probe.index] is probe
            )
        return {
            probe: [np.array(part, int).T for part in zip(*each, strict=True)]
            for probe, each in found.items()
        }

    def answers(self, t: float, state: State, field_map: FieldMap, points: Tensor) -> Tensor:
        """`RuleProbe.answers` for all units: `[1 + extras, occasions, count, units]`.

        A learner's units have 0 after its own extras.
        `points` is `[occasions, count, axes]`: y, z, the model's normals and its uniforms.
        """
        (occasions, count, _), extras = points.shape, max(probe.extras for probe in self.probes)
        # With the points as the last axis, each learner's part is a few long runs of memory.
        fields, axes = field_map.rows_of_fields(points), points.mT.numpy()
        answers = np.zeros((1 + extras, occasions, self.units, count))
        together = max(1, _POINTS_AT_ONCE // count)
        for probe, questions in self._questions.items():
            held = probe.held(t, probe.facing(state))
            for first in range(0, len(questions[0]), together):
                due, units, columns, draws = (x[..., first : first + together] for x in questions)
                own, noise = (
                    x.reshape(len(x), len(due) * count).T
                    for x in (fields[due, columns], axes[due, draws])
                )
                views = self.view_of[due].repeat(count) if probe.has_cluster_labels else None
                part = probe.answers(probe.random(own, noise, views) | held).numpy()
                part = part.reshape(len(part), len(due), count, -1).transpose(0, 3, 1, 2)
                answers[: len(part), due, units] = part
        return torch.from_numpy(answers).mT


class PlacedCloud(NamedTuple):
    """A `JointCloud` at one state."""

    field_map: FieldMap
    points: Tensor  # [occasions, count, axes]
    weights: Tensor  # [occasions, count], with the sum 1 in each occasion


class JointCloud:
    """At least `count` Sobol points for a `JointProbe`.

    A good learner's mistakes lie where its sign label changes, so the points crowd there. With
    `is_wide` they reach further out than the fields do, for averages of f⁴ with their long tails.
    """

    def __init__(self, joint: JointProbe, count: int, seed: int, is_wide: bool = False) -> None:
        from scipy.special import ndtr

        self._joint, occasions = joint, len(joint.asked)
        size = cubature.sobol_size(count, occasions, joint.width)
        mirrored = slice(min(1, joint.fields - 1), joint.fields)
        points = cubature.sobol_blocks(occasions, size, joint.width, mirrored, seed)
        self._points = points = points.mT.copy().mT  # each axis is one run of memory
        labels = [self._sign_label(probes) for probes in joint.asked]
        # In each occasion, the field at whose zero the points crowd.
        self._labels = None if None in labels else np.array(labels)
        self._evenly, self._weights = ndtr(points[..., 0]), np.ones(points.shape[:2])
        if is_wide:
            first = int(self._labels is not None)
            wide = points[..., first : joint.width - joint.model.noise.uniforms]
            widening = min(1.5, 6 / wide.shape[-1])  # of the variance
            self._weights = np.exp(-widening / 2 * squares(wide))
            wide *= np.sqrt(1 + widening)

    def _sign_label(self, probes: list[RuleProbe]) -> int | None:
        for probe in probes:
            if probe.lesson.task.teacher.sign_outputs and probe.lesson.views.width == 1:
                return int(self._joint.label_fields(probe)[0])
        return None

    def at(self, state: State) -> PlacedCloud:
        field_map, points, weights = self._joint.field_map(state), self._points, self._weights
        if self._labels is not None:
            points, density = self._crowded(field_map)
            weights = weights * density
        weights = weights / weights.sum(1, keepdims=True)
        return PlacedCloud(field_map, torch.from_numpy(points), torch.from_numpy(weights))

    def _crowded(self, field_map: FieldMap) -> tuple[np.ndarray, np.ndarray]:
        """The points with their first axis along the label's field, and factors for the weights."""
        each, fields = np.arange(len(self._points)), self._joint.fields
        directions = unit_rows(field_map.matrix.mT)
        label = directions[each, self._labels]
        sines = np.sqrt(squares(directions - gram(directions, label[:, None]) * label[:, None]))
        width = np.where(sines > 1e-12, sines, 1).min(-1, keepdims=True)
        zero = np.zeros_like(width)
        if field_map.centre is not None:
            deviation = dot(field_map.matrix.mT[each, self._labels], label)
            zero[:, 0] = safe_divide(-field_map.centre[each, self._labels], deviation).clip(-6, 6)
        low, high = (np.arcsinh((end - zero) / width) for end in (-_REACH, _REACH))
        growth = torch.from_numpy(low + (high - low) * self._evenly).exp_()
        inverse = growth.reciprocal()
        y = (growth - inverse).mul_(torch.from_numpy(width / 2)).add_(torch.from_numpy(zero))
        points = torch.from_numpy(self._points)
        points[..., 0] = y  # `_evenly` has kept this axis, and the product below is a copy
        # This reflection takes the first axis to the label's, and leaves the noise alone.
        turn = np.tile(np.eye(self._joint.width), (len(each), 1, 1))
        if label[:, 1:].any():
            mirror = unit_rows(label + np.eye(fields)[0])
            turn[:, :fields, :fields] = 2 * mirror[:, :, None] * mirror[:, None] - np.eye(fields)
        points = (torch.from_numpy(turn) @ points.mT).mT
        return points.numpy(), y.square_().mul_(-0.5).exp_().mul_(growth.add_(inverse)).numpy()


class CloudProducts:
    """⟨f fᵀ⟩ between learners with any rules: on an exact grid for polynomials, else on Sobol's.

    Sobol points give only the correlations, since each learner's own ⟨f²⟩ is known better.
    """

    def __init__(self, joint: JointProbe, count: int, seed: int) -> None:
        self._joint, self.is_exact = joint, joint.exact_level is not None
        if joint.exact_level is None:
            self._cloud_at = JointCloud(joint, count, seed).at
        else:
            grid = cubature.sparse_grid(joint.width, joint.exact_level)
            points, weights = (torch.from_numpy(np.stack([x] * len(joint.asked))) for x in grid)
            self._cloud_at = lambda state: PlacedCloud(joint.field_map(state), points, weights)
        owners = joint.model.row_owners[joint.model.student_rows]
        self._is_own = owners == owners[:, None]
        # An example adds f fᵀ |x|²/N² to Q.
        self._shares = joint.chances * (1 if joint.clusters is None else joint.clusters.variances)

    def __call__(self, t: float, state: State, own: np.ndarray) -> np.ndarray:
        return self._completed(own, self._on_cloud(t, state))

    def _on_cloud(self, t: float, state: State) -> np.ndarray:
        field_map, points, weights = self._cloud_at(state)
        return self._mean_products(self._joint.answers(t, state, field_map, points)[0], weights)

    def _mean_products(self, f: Tensor, weights: Tensor) -> np.ndarray:
        return np.einsum("k,kij->ij", self._shares, ((f * weights[..., None]).mT @ f).numpy())

    def _completed(self, own: np.ndarray, products: np.ndarray) -> np.ndarray:
        if not self.is_exact:
            scales = np.sqrt(safe_divide(own.diagonal().clip(0), products.diagonal()))
            products = products * np.outer(scales, scales)
        return np.where(self._is_own, own, products)

    def near(self, t: float, state: State) -> tuple[Products, float]:
        """Products that can be differenced around this state, and their relative roughness."""
        joint, (here, points, weights) = self._joint, self._cloud_at(state)
        if all(probe.is_smooth for probe in joint.probes):
            return self, 10 * ROUNDING
        here.refuse_dependent_fields()
        answers = joint.answers(t, state, here, points)
        is_asked_again = any(probe.changing or probe.read_state for probe in joint.probes)

        def products(t: float, state: State, own: np.ndarray) -> np.ndarray:
            moved = weights * here.at_same_fields(joint.field_map(state), points)[1]
            f = (joint.answers(t, state, here, points) if is_asked_again else answers)[0]
            return self._completed(own, self._mean_products(f, moved / moved.sum(1, keepdim=True)))

        return products, roughness_on_points(joint.probes)

    def missed_share(self, t: float, state: State, own: np.ndarray, duration: float) -> float:
        """The largest share of a unit's known ⟨f²⟩ that the cloud gets wrong, if that matters."""
        joint, known = self._joint, own.diagonal()
        gaps = np.sqrt(joint.students(state).Q)
        for probe in joint.probes:
            facing, units = probe.facing(state), joint.units_of(probe.index)
            gaps[units] = np.minimum(gaps[units], probe.distance.of_rows(facing))
        negligible = 1e-6 * gaps**2 / duration
        missed = safe_divide(
            np.abs(self._on_cloud(t, state).diagonal() - known), known + negligible
        ).max()
        return float(missed * (missed > _TOLERATED_MISS))


class SignProducts:
    """⟨f fᵀ⟩ in closed form: for one-unit Hebbian and perceptron learners, or like AdaTrons.

    The AdaTrons must share their labels. Miyoshi, Hara and Okada integrate these numerically.
    """

    @staticmethod
    def suits(joint: JointProbe) -> bool:
        lessons = joint.model.lessons
        if joint.clusters is not None:
            return False
        if any(lesson.rows > 1 or analytic.find_entry(lesson) is None for lesson in lessons):
            return False
        kinds = {type(analytic.unwrapped(lesson)[0]) for lesson in lessons}
        has_one_label = all(len({x.turn.tutor for x in own}) == 1 for own in joint.asked)
        return kinds <= {Hebbian, PerceptronRule} or (kinds == {AdaTron} and has_one_label)

    def __init__(self, joint: JointProbe) -> None:
        model, self._joint = joint.model, joint
        self._lessons = [learner.lesson for learner in model.learners]
        self._rules, self._schedules, _ = zip(*map(analytic.unwrapped, self._lessons), strict=True)
        # The labels are the signs of further rows: each learner's, and each view's, with its noise.
        count, views = len(self._lessons), len(joint.views)
        networks = [x.student for x in model.learners] + [model.task.teacher] * views
        self._noise = np.diag([0.0] * count + [network.noise_var for network in networks])
        self._flips = np.array([0.0] * count + [network.flip_prob for network in networks])
        self._labels = count + np.array(
            [
                [count + view if x.turn.tutor is None else x.turn.tutor for x in probes]
                for view, probes in zip(joint.view_of, joint.asked, strict=True)
            ]
        )
        self._twice = np.vstack([np.eye(count), np.eye(count), np.zeros((views, count))])
        self._steps = next(filter(None, map(StepLabels.of, model.lessons)), None)

    def __call__(self, t: float, state: State, own: np.ndarray) -> np.ndarray:
        students, shown = self._joint.students(state), self._joint.views
        rows = students.mixed(self._twice, students.scalars)
        rows.coordinates[-len(shown) :] = shown[:, 0]
        angles = angles_between(State(rows.coordinates, rows.scatter + self._noise, rows.scalars))
        if self._steps is not None:
            views = slice(-len(shown), None)
            angles[views] = self._steps.angles(angles[views])
            angles[:, views] = angles[views].T
        if type(self._rules[0]) is AdaTron:
            products = self._adatron_products(angles) * np.sqrt(np.outer(students.Q, students.Q))
        else:
            products = self._sign_products(angles, students.Q > 0)
        gains = [
            rule.eta * math.prod(analytic.value_at(t, factor, lesson).item() for factor in factors)
            for rule, factors, lesson in zip(
                self._rules, self._schedules, self._lessons, strict=True
            )
        ]
        return np.where(np.eye(len(own)), own, np.outer(gains, gains) * products)

    def _sign_products(self, angles: np.ndarray, has_field: np.ndarray) -> np.ndarray:
        """f/η is σ or (σ − sgn u)/2. Signs that differ with a chance D have the product 1 − 2D."""
        fidelity = np.outer(1 - 2 * self._flips, 1 - 2 * self._flips)
        differ = np.where(np.eye(len(angles)), 0, (1 - fidelity) / 2 + fidelity * angles / np.pi)
        corrects = np.array([type(rule) is PerceptronRule for rule in self._rules]) * has_field / 2
        terms = np.eye(len(angles))[self._labels] * (1 - corrects)[:, None]
        terms -= corrects[:, None] * np.eye(len(corrects), len(angles))
        sums = 1 - 2 * corrects
        return np.outer(sums, sums) - 2 * gram(terms @ differ, terms).mean(0)

    def _adatron_products(self, angles: np.ndarray) -> np.ndarray:
        """⟨u u′⟩ over the examples that both get wrong, for unit lengths."""
        count, label = len(self._rules), self._labels[:, 0]
        apart, to_label = angles[:count, :count], angles[label, :count]
        total, flips = to_label[:, None] + to_label[..., None], self._flips[label, None, None]

        def both_wrong(total: np.ndarray) -> np.ndarray:
            bend = 2 * np.sin(apart / 2) ** 2 * (total - apart)
            return (analytic.x_minus_sine(total) - analytic.x_minus_sine(apart) - bend) / (
                2 * np.pi
            )

        return ((1 - flips) * both_wrong(total) + flips * both_wrong(2 * np.pi - total)).mean(0)
