"""Adaptive averages for one unit, where the rule depends on at most two continuous variables."""

from typing import NamedTuple

import numpy as np

from ..._support.division import safe_divide
from ..._support.gaussian.adaptive import (
    IntegrandValues,
    PanelNodes,
    normal_density,
    refine,
    totals,
)
from ..._support.gaussian.roots import even_grid
from ...dynamics.state import State, squares
from ..budget import NoTheory
from ..distance import along_and_across, unit_rows
from .base import Moments, QuadratureSpec
from .nesting import TableCache, inner_cuts, outer_cuts, reweighted
from .probe import Lines, Points, RuleProbe, as_uniform

_WIDER_IN_A_PLANE = 8
_INNER_SHARE = 0.003  # of the tolerance. The outer integral would take larger errors for jumps.
_INNER_EDGES = np.array([-1, -0.38, 0, 0.38, 1])
_REUSED_EDGES = np.array([-1, -0.56, -0.33, -0.15, 0, 0.15, 0.33, 0.56, 1])
_FIELD, _NOISE, _BOTH_FIELDS = ("field",), ("normals", "uniforms"), ("field", "fixed_field")
_ROUNDING = 1e-6  # more than that of float32 weights
_NEAR = 0.15  # how far a field's mean or width may change under one table, over its width


class _OneUnitQuadrature:
    """The base of both methods: it finds the unit's angles to the members, and asks the rule."""

    def __init__(self, probe: RuleProbe, spec: QuadratureSpec, hidden_variance: float) -> None:
        """`hidden_variance` is label noise that counts as a part of the teacher's field."""
        self.probe, self.spec = probe, spec
        # A reused mesh is finer, since its errors last for many steps.
        self.outer_panel = _WIDER_IN_A_PLANE * spec.panel / (2 if spec.reuses_values else 1)
        self.inner_edges = spec.reach * (_REUSED_EDGES if spec.reuses_values else _INNER_EDGES)
        self.flips, self._hidden_variance = probe.lesson.task.teacher.flip_prob, hidden_variance
        self.flips_labels = False  # whether the examples of `points` have the wrong label
        self._aim()

    def table_cache(self) -> TableCache:
        """The cache of tables, which learners with the same rule share."""
        if not self.spec.reuses_values:
            return TableCache(0)
        alike, key = self.probe.alike, (type(self).__name__, self.spec, self.flips_labels)
        return alike[0].tables.setdefault(key, TableCache(len(alike)))

    def _aim(self) -> None:
        rows, hidden_variance = self.probe.shown[:, 0], self._hidden_variance
        self.directions, self.lengths = unit_rows(rows), np.sqrt(squares(rows) + hidden_variance)
        self.clean = np.sqrt(squares(rows)) / self.lengths
        self.tilt = np.sqrt(hidden_variance) / self.lengths
        self.pulls = self.clean[:, None] * self.directions

    def angles(self, state: State) -> tuple[float, np.ndarray, np.ndarray]:
        """The unit's length, and the cosine and sine to each member. A zero unit is at 90°."""
        if self.probe.has_tutor:
            self._aim()
        length = float(np.sqrt(state.Q[0]))
        if length == 0:
            return length, 0 * self.clean, 0 * self.clean + 1
        least = self.probe.distance.least_angle
        along, across = along_and_across(state, self.directions[:, None], least)
        along, across = along[:, 0] / length, across[:, 0] / length
        return length, self.clean * along, np.hypot(across, self.tilt * along)

    def points(self, held: Points, u: np.ndarray, v: np.ndarray, z: np.ndarray | None) -> Points:
        """Examples with the student's fields u, the teacher's v, and the rule's one draw z.

        Their labels have no noise.
        """
        lesson = self.probe.lesson
        normals = np.zeros((u.size, lesson.normals))
        uniforms = np.full((u.size, lesson.uniforms), 1.0 - self.flips_labels)
        for draw in lesson.draws:
            if draw.purpose != "target" and z is not None:
                is_normal = draw.kind == "normal"
                pool = normals if is_normal else uniforms
                pool[:, draw.start] = z.ravel() if is_normal else as_uniform(z.ravel())
        fields = {"field": u.reshape(-1, 1), "fixed_field": v.reshape(-1, 1)}
        return held | fields | {"normals": normals, "uniforms": uniforms}

    def ask(self, held: Points, u: np.ndarray, v: np.ndarray, z: np.ndarray | None) -> np.ndarray:
        """f, f² and any λ and g at the examples of `points`, each in the shape of `u`."""
        answers = self.probe.answers(self.points(held, u, v, z))
        f, *extras = answers.numpy().reshape(-1, *u.shape)
        return np.stack([f, f * f, *extras])

    def edges_along(
        self, varying: tuple[str, ...], lines: Lines, count: int, least: float = 1e-15
    ) -> np.ndarray:
        """The first panels of `count` inner integrals, which end wherever the rule jumps."""
        cuts = inner_cuts(self.probe, varying, lines, count, self.spec.reach, least)
        usual = np.tile(self.inner_edges, (count, 1))
        return np.sort(np.hstack([usual, cuts.table(count, self.spec.reach)]))

    def moments(
        self, state: State, pull: np.ndarray, response: float, power: float, means: np.ndarray
    ) -> Moments:
        drift = pull + response * state.coordinates[0]
        of_f = Moments(drift[None], np.array([[response]]), np.array([[power]]))
        return self.probe.with_extras(of_f, means[:, None])


def _is_one_unit(probe: RuleProbe) -> bool:
    lesson = probe.lesson
    is_pair = lesson.rows == lesson.views.width == 1 and probe.clusters is None
    return is_pair and bool(probe.shown.any(2).all())


def noise_width(probe: RuleProbe) -> int:
    """The number of random values for each example, other than the label's."""
    return sum(draw.width for draw in probe.lesson.draws if draw.purpose != "target")


class _LineTable(NamedTuple):
    """The rule along the field of a student of this length, averaged over its noise."""

    length: float
    nodes: PanelNodes
    # f, f² and any λ and g for each label, then the difference of f between the labels.
    values: np.ndarray


class LabelAverages(_OneUnitQuadrature):
    """The averages of a rule that sees a sign teacher only through its label.

    Given the student's field, the chance of each label is known in closed form, noise and flips
    included. That leaves an integral over this field, and one over the rule's noise if it has any.
    """

    @staticmethod
    def suits(probe: RuleProbe) -> bool:
        lesson = probe.lesson
        sees_label = lesson.task.teacher.sign_outputs and "teacher_field" not in lesson.reads
        return _is_one_unit(probe) and sees_label and noise_width(probe) <= 1

    def __init__(self, probe: RuleProbe, spec: QuadratureSpec) -> None:
        super().__init__(probe, spec, probe.lesson.task.teacher.noise_var)
        self._tables: TableCache[_LineTable] = self.table_cache()
        self._cuts, self._searched = np.empty(0), 0.0  # fields, and how far from 0 they were sought
        margins = probe.margins((*_FIELD, *_NOISE))
        self._cuts_move = any(margin.inputs & set(probe.changing) for margin in margins)

    def __call__(self, t: float, state: State) -> Moments:
        length, cosines, sines = self.angles(state)
        cosine, sine, shares = _representative_angles(cosines, sines)
        steepness = np.arcsinh(_slope(cosines, sines))
        moments = self._tables.moments(
            np.array([length, *steepness.tolist()]),
            _NEAR * np.array([length] + [1.0] * len(steepness)),
            lambda: self._tabulate(self.probe.held(t, state), length, cosine, sine),
            lambda table: self._weigh(table, length, cosine, sine),
            self.spec.tolerance,
        )
        radial, power, *extras = np.einsum("ca,a->c", moments[1:], shares.mean(0))
        pulls = np.einsum("ka,a->k", shares, moments[0]) / len(shares)
        response = (radial - (pulls * cosines).sum()) / length if length else 0.0
        drift = np.einsum("k,kd->d", pulls, self.pulls)
        return self.moments(state, drift, response, power, np.array(extras))

    def _weigh(
        self, table: _LineTable, length: float, cosine: np.ndarray, sine: np.ndarray
    ) -> np.ndarray:
        """The pull towards the teacher, ⟨f u⟩ / l, ⟨f²⟩ and any ⟨λ⟩ and ⟨g⟩, for each angle."""
        made_for, (_, z, weights), values = table
        if self.spec.reuses_values:
            self.probe.budget.spend(3 * z.size * len(sine))
            z, factors = reweighted(z, made_for / length if length else 1.0, 0.0)
            weights = weights * factors
        chances, boundary = self._label_chances(z, cosine, sine)
        by_label = values[:-1].reshape(-1, 2, *z.shape) * weights
        by_label[0] *= z
        pulls = (1 - 2 * self.flips) * np.einsum("pn,apn->a", values[-1] * weights, boundary)
        return np.vstack([pulls, np.einsum("clpn,lapn->ca", by_label, chances)])

    def _label_chances(
        self, z: np.ndarray, cosine: np.ndarray, sine: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The chances of the two labels at each angle, and the density of a zero teacher field."""
        from scipy.special import ndtr

        margins = _slope(cosine, sine)[:, None, None] * z
        # Only the smaller of the two chances needs the function, to keep its digits.
        smaller = self.flips + (1 - 2 * self.flips) * ndtr(-np.abs(margins))
        chances = np.where(np.stack([margins < 0, margins >= 0]), smaller, 1 - smaller)
        return chances, safe_divide(normal_density(margins), sine[:, None, None])

    def _tabulate(
        self, held: Points, length: float, cosine: np.ndarray, sine: np.ndarray
    ) -> _LineTable:
        noise_scale = np.zeros(2 + self.probe.extras)

        def integrand(nodes: PanelNodes) -> IntegrandValues:
            nonlocal noise_scale
            chances, boundary = self._label_chances(nodes.points, cosine, sine)
            chance = chances.mean(1)
            u = np.stack([length * nodes.points] * 2)
            labels = np.ones_like(u) * [[[1]], [[-1]]]
            if noise_width(self.probe):
                importance = nodes.weights * (chance + boundary.mean(0) * sine.max())
                values, noise_scale = self._over_noise(held, u, labels, importance, noise_scale)
            else:
                values = self.ask(held, u, labels, None)
            contrast = values[0, :1] - values[0, 1:]
            factors = np.concatenate([*[chance] * len(values), boundary.mean(0)[None]])
            least = np.r_[np.repeat(noise_scale, 2), noise_scale[0]]
            return IntegrandValues(np.concatenate([*values, contrast]), factors, least)

        reach = self.spec.reach
        panel = self.outer_panel if noise_width(self.probe) else self.spec.panel
        cuts = (
            (self._field_cuts(held, length * reach) / length).clip(-reach, reach) if length else []
        )
        edges = np.union1d(_edges(sine, panel, reach, ratio=2), cuts)
        nodes, values, *_ = refine(integrand, edges[None], self.spec.tolerance)
        return _LineTable(length, nodes, values)

    def _field_cuts(self, held: Points, reach: float) -> np.ndarray:
        """The fields at which the rule jumps or bends for either label, out to `reach` or more."""
        if self._cuts_move or not self._searched / 4 < reach <= self._searched:
            self._searched = searched = reach * (1 if self._cuts_move else 2)

            def plane(label: np.ndarray, x: np.ndarray, z: np.ndarray) -> Points:
                return self.points(held, searched * x, 1.0 - 2 * label, z)

            inner = _NOISE if noise_width(self.probe) else ()
            cuts = outer_cuts(self.probe, plane, 2, even_grid(-1, 1, 32), _FIELD, inner)
            self._cuts = searched * cuts.places
        return self._cuts

    def _over_noise(
        self,
        held: Points,
        u: np.ndarray,
        labels: np.ndarray,
        importance: np.ndarray,
        scale: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        def integrand(nodes: PanelNodes) -> IntegrandValues:
            field, label = (_at_nodes(part, nodes) for part in (u, labels))
            values = self.ask(held, field, label, nodes.points)
            return IntegrandValues(values, importance.ravel()[nodes.owners, None], scale)

        def lines(line: np.ndarray, z: np.ndarray) -> Points:
            return self.points(held, u.ravel()[line], labels.ravel()[line], z)

        edges = self.edges_along(_NOISE, lines, u.size)
        nodes, values, scale, *_ = refine(integrand, edges, self.spec.tolerance * _INNER_SHARE)
        return totals(nodes, values, u.size).reshape(-1, *u.shape), scale


class _PlaneTable(NamedTuple):
    """The rule at the student's fields `centre y + width z`, in panels along z."""

    centre: np.ndarray  # [angles]
    width: np.ndarray  # [angles]
    angle: np.ndarray  # [panels]
    y: np.ndarray  # [panels]
    z: np.ndarray  # [order, panels]: NumPy is faster with the long axis last
    terms: np.ndarray  # [columns, order, panels]: f, f² and any λ and g, times the weights


class PlaneAverages(_OneUnitQuadrature):
    """The averages of a rule of the two fields alone, which are √T y and l (y cos θ + z sin θ)."""

    @staticmethod
    def suits(probe: RuleProbe) -> bool:
        lesson, teacher = probe.lesson, probe.lesson.task.teacher
        # Noise on a linear teacher's label, or before a head's ±1, only makes its field wider.
        absorbs_noise = teacher.activation == "linear" and teacher.readout is None
        absorbs_noise |= teacher.has_head and teacher.is_classifier
        absorbs_noise &= "teacher_field" not in lesson.reads and teacher.outputs == 1
        return (
            _is_one_unit(probe) and not noise_width(probe) and (absorbs_noise or not lesson.draws)
        )

    def __init__(self, probe: RuleProbe, spec: QuadratureSpec, flips_labels: bool = False) -> None:
        noisy = any(draw.purpose == "target" for draw in probe.lesson.draws)
        super().__init__(probe, spec, noisy * probe.lesson.task.teacher.noise_var)
        self.flips_labels = flips_labels
        self._tables: TableCache[_PlaneTable] = self.table_cache()
        may_flip = probe.lesson.uniforms and not flips_labels
        self._flipped = PlaneAverages(probe, spec, True) if may_flip else None
        self._is_at_start = True

    def __call__(self, t: float, state: State) -> Moments:
        moments = self._of_these_labels(t, state)
        if self._flipped is not None:
            pairs = zip(moments, self._flipped._of_these_labels(t, state), strict=True)
            moments = Moments._make(a if a is None else a + self.flips * (b - a) for a, b in pairs)
        if self._is_at_start:
            self._refuse_start_on_teacher(state, moments)
        self._is_at_start = False
        return moments

    def _refuse_start_on_teacher(self, state: State, moments: Moments) -> None:
        """A run meets no mistake there, but the ODE would take the rounding for a first one."""
        probe = self.probe
        classifies = probe.lesson.task.is_classified_by(probe.lesson.student)
        if not classifies or probe.distance.least_angle or moments.mixing is not None:
            return
        if self.angles(state)[2].max() < _ROUNDING and 0 < moments.noise[0, 0] < _ROUNDING:
            raise NoTheory(
                "the student is within rounding of making no mistake, and rounding would decide "
                "whether it stays so; start it a little further from the teacher"
            )

    def _of_these_labels(self, t: float, state: State) -> Moments:
        length, cosines, sines = self.angles(state)
        if not self.probe.distance.least_angle:  # as in `FieldAxes.map`
            sines = np.hypot(sines, self.probe.distance.resolution)
        if len(sines) > 1 and np.ptp(self.lengths) < 1e-6 * self.lengths[0] and sines.min() > 1e-3:
            cosine, sine, shares = _representative_angles(cosines, sines)
            teachers = np.full(len(sine), self.lengths.mean())
        else:
            cosine, sine, shares, teachers = cosines, sines, np.eye(len(sines)), self.lengths
        centre, width = length * cosine, length * sine
        # Near the teacher a rule may take the difference of the two fields, and lose digits.
        rounding = min(1e-13 / least, 0.1) if (least := sine.min()) > 0 else 0.0
        tolerance = self.spec.tolerance + rounding
        moments = self._tables.moments(
            np.concatenate([centre, width, teachers]),
            _NEAR * np.concatenate([width, width, 0 * teachers]),
            lambda: self._tabulate(
                self.probe.held(t, state), centre, width, sine, teachers, tolerance
            ),
            lambda table: self._weigh(table, centre, width),
            tolerance,
        )
        each = np.einsum("ca,ka->ck", moments, shares) / len(shares)  # each member's part
        responses, means = safe_divide(each[0], length * sines), each[2:].sum(1)
        drift = np.einsum("k,kd->d", each[1] - responses * length * cosines, self.pulls)
        return self.moments(state, drift, responses.sum(), means[0], means[1:])

    def _weigh(self, table: _PlaneTable, centre: np.ndarray, width: np.ndarray) -> np.ndarray:
        """⟨f z⟩, ⟨f y⟩, ⟨f²⟩ and any ⟨λ⟩ and ⟨g⟩, for each angle."""
        z, terms = table.z, table.terms
        if self.spec.reuses_values:
            self.probe.budget.spend(z.size)
            stretch = 1 + safe_divide(table.width - width, width)[table.angle]
            shift = safe_divide(table.centre - centre, width)[table.angle] * table.y
            z, factors = reweighted(z, stretch, shift)
            terms = terms * factors
        f, *rest = terms.sum(1)
        columns = np.einsum("np,np->p", terms[0], z), f * table.y, *rest
        return np.array([np.bincount(table.angle, column, len(width)) for column in columns])

    def _tabulate(
        self,
        held: Points,
        centres: np.ndarray,
        widths: np.ndarray,
        sine: np.ndarray,
        teachers: np.ndarray,
        tolerance: float,
    ) -> _PlaneTable:
        reach = self.spec.reach
        least = 1e-15 / max(sine.min(), 1e-14)  # z is no more exact than the field that it makes
        inner_scale = np.zeros(2 + self.probe.extras)
        rounds: list[tuple[PanelNodes, PanelNodes, np.ndarray]] = []

        def plane(angle: np.ndarray, y: np.ndarray, z: np.ndarray) -> Points:
            return self.points(
                held, centres[angle] * y + widths[angle] * z, teachers[angle] * y, None
            )

        def outer(nodes: PanelNodes) -> IntegrandValues:
            nonlocal inner_scale
            angle, y = nodes.owners[:, None], nodes.points
            v, centre = teachers[angle] * y, centres[angle] * y
            width = np.broadcast_to(widths[angle], y.shape)

            def inner(lines: PanelNodes) -> IntegrandValues:
                u = _at_nodes(centre, lines) + _at_nodes(width, lines) * lines.points
                values = self.ask(held, u, _at_nodes(v, lines), None)
                return IntegrandValues(
                    values, nodes.weights.ravel()[lines.owners, None], inner_scale
                )

            def along(line: np.ndarray, z: np.ndarray) -> Points:
                return plane(nodes.owners[line // y.shape[1]], y.ravel()[line], z)

            edges = self.edges_along(_FIELD, along, v.size, least)
            lines, values, inner_scale, *_ = refine(inner, edges, tolerance * _INNER_SHARE)
            rounds.append((nodes, lines, values))
            columns = totals(lines, np.concatenate([values[:1] * lines.points, values]), v.size)
            return IntegrandValues(
                columns.reshape(-1, *v.shape), 1.0, np.r_[inner_scale[0], inner_scale]
            )

        edges = np.tile(_edges(sine, self.outer_panel, reach, ratio=3), (len(sine), 1))
        grid = even_grid(-reach, reach, 32)
        cuts = outer_cuts(self.probe, plane, len(sine), grid, _BOTH_FIELDS, _FIELD, least)
        edges = np.sort(np.hstack([edges, cuts.table(len(sine), reach)]))
        chosen = refine(outer, edges, tolerance).chosen
        parts = []
        for nodes, lines, values in rounds:
            kept, chosen = np.split(chosen, [len(nodes.owners)])
            panel = lines.owners // nodes.points.shape[1]
            used = np.flatnonzero(kept[panel] & values.any((0, 2)))
            line = lines.owners[used]
            terms = values[:, used] * (lines.weights[used] * nodes.weights.ravel()[line, None])
            y = nodes.points.ravel()[line]
            parts.append((nodes.owners[panel[used]], y, lines.points[used], terms))
        *places, columns = zip(*parts, strict=True)
        angle, y, z = map(np.concatenate, places)
        terms = np.concatenate(columns, 1).mT.copy()
        return _PlaneTable(centres, widths, angle, y, z.T.copy(), terms)


def _slope(cosine: np.ndarray, sine: np.ndarray) -> np.ndarray:
    return cosine / np.maximum(sine, 1e-150)


def _at_nodes(values: np.ndarray, nodes: PanelNodes) -> np.ndarray:
    """One value for each integral, repeated at its nodes."""
    return np.repeat(values.ravel()[nodes.owners, None], nodes.points.shape[1], 1)


def _edges(sines: np.ndarray, panel: float, reach: float, ratio: float) -> np.ndarray:
    """Cuts on both sides of 0 that close in on it, down to the width of the zone of mistakes."""
    least = sines[sines > 0].min(initial=1.0)
    count = max(0, int(np.ceil(np.log(panel / least) / np.log(ratio))) + 1)
    graded = panel * float(ratio) ** -np.arange(count, 0, -1)
    side = np.concatenate([graded, np.arange(panel, 0.5 * reach, panel), [0.62 * reach, reach]])
    return np.concatenate([-side[::-1], [0], side])


def _representative_angles(
    cosines: np.ndarray, sines: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A few angles, and the `[members, angles]` matrix that interpolates from them to the members.

    The averages are analytic in x = log cot(θ/2) for |Im x| < π/4, which sets how many it takes.
    """
    if len(sines) > 1 and sines.min() > 0 and np.isfinite(sines).all():
        x = np.arcsinh(cosines / sines)
        middle, radius = (x.max() + x.min()) / 2, max(np.ptp(x) / 2, 1e-300)
        count = int(np.ceil(23 / np.arcsinh(np.pi / 4 / radius)))
        if count < len(x):
            orders = np.arange(count)
            phases = np.pi * (orders + 0.5) / count
            members = np.cos(np.arccos(((x - middle) / radius).clip(-1, 1))[:, None] * orders)
            weights = np.cos(orders[:, None] * phases) * np.where(orders, 2, 1)[:, None] / count
            chosen = middle + radius * np.cos(phases)
            return np.tanh(chosen), 1 / np.cosh(chosen), np.einsum("ko,oa->ka", members, weights)
    return cosines, sines, np.eye(len(sines))
