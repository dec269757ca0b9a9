"""Averages over clusters: closed forms, and quadrature for one unit.

In cluster c the fields have the means W m_c and the covariance σ_c² Q. With the priors p, and a
tutor's rows B and fields y if there is one, the moments are

    ⟨f xᵀ⟩ = Σ p_c (⟨f⟩_c m_cᵀ + σ_c² ⟨∂f/∂field⟩_c W + σ_c² ⟨∂f/∂y⟩_c B)
    noise = Σ p_c σ_c² ⟨f fᵀ⟩_c
"""

from typing import Any

import numpy as np

from ..._support.division import safe_divide
from ..._support.gaussian.adaptive import (
    IntegrandValues,
    PanelNodes,
    normal_density,
    refine,
    totals,
)
from ..._support.gaussian.closed_forms import GaussianField
from ...dynamics.errors import output_matrix
from ...dynamics.state import State, gram, squares
from ..budget import NoTheory
from ..distance import along_and_across, unit_rows
from .base import Averages, ClusterTable, Moments, QuadratureSpec
from .nesting import inner_cuts
from .probe import Points, RuleProbe

_EDGES = np.array([-1, -0.62, -0.45, -0.3, -0.2, -0.1, 0, 0.1, 0.2, 0.3, 0.45, 0.62, 1])
_BENDS = np.array([-8.0, -2, 0, 2, 8])  # fields, where an activation bends within a wide cluster
_LABEL_EDGES = np.array([-8.5, -5, -3, -1.5, 0, 1.5, 3, 5, 8.5])  # around a change of the label


def _clusters(probe: RuleProbe) -> ClusterTable:
    assert probe.clusters is not None
    return probe.clusters


def _mixed(
    clusters: ClusterTable,
    coordinates: np.ndarray,
    means: np.ndarray,
    responses: np.ndarray,
    powers: np.ndarray,
) -> Moments:
    """The moments without a tutor's term, given each cluster's ⟨f⟩, ⟨∂f/∂field⟩ and ⟨f fᵀ⟩."""
    spreads = clusters.priors * clusters.variances
    response, noise = (np.einsum("c,cij->ij", spreads, x) for x in (responses, powers))
    pull = np.einsum("c,ci,cd->id", clusters.priors, means, clusters.means)
    return Moments(pull + response @ coordinates, response, noise)


def refuse_jumps_at_points(probe: RuleProbe) -> None:
    """Refuse a rule that jumps or kinks with the fields, if a cluster is a single point."""
    if probe.clusters is None or not probe.clusters.priors[probe.clusters.variances == 0].any():
        return
    analysis = probe.analysis(("field", "fixed_field") if probe.has_tutor else ("field",))
    if analysis is None or not analysis.is_smooth:
        raise NoTheory(
            "a cluster has the variance 0, so that nothing smooths the rule's jumps and kinks; "
            "give it a small variance"
        )


def hebbian(rule: Any, probe: RuleProbe, scalars: np.ndarray) -> Averages:
    """f = η times the cluster's label."""
    clusters = _clusters(probe)
    f = rule.eta * np.broadcast_to(clusters.labels, (len(clusters.labels), probe.lesson.rows))
    powers = f[:, :, None] * f[:, None]
    return lambda t, state: _mixed(clusters, state.coordinates, f, 0 * powers, powers)


def perceptron(rule: Any, probe: RuleProbe, scalars: np.ndarray) -> Averages:
    """The perceptron rule on one unit. A zero unit learns from every example."""
    from scipy.special import ndtr

    labels, means, _, variances = clusters = _clusters(probe)
    f = rule.eta * labels

    def averages(t: float, state: State) -> Moments:
        fields = GaussianField(
            -np.sign(labels) * gram(means, state.coordinates), np.outer(variances, state.Q)
        )
        chances = ndtr(fields.margin)
        slopes = (
            -rule.eta
            * np.abs(labels)
            * safe_divide(normal_density(fields.margin), fields.variance**0.5)
        )
        powers = (f * f * chances)[..., None]
        return _mixed(clusters, state.coordinates, f * chances, slopes[..., None], powers)

    return averages


def linear_gradient(rule: Any, probe: RuleProbe, scalars: np.ndarray) -> Averages:
    """f = η Vᵀe, for the readout V and the errors e, which are Gaussian in each cluster."""
    labels, means, priors, variances = _clusters(probe)
    student, tutor = probe.lesson.student, probe.lesson.task.teacher
    readout, spread, noise_var = (
        output_matrix(student, scalars),
        priors @ variances,
        student.noise_var,
    )
    aim: np.ndarray | float = 0.0  # the weights whose fields are the labels
    if probe.has_tutor:
        labels, noise_var = np.zeros(1), noise_var + tutor.noise_var
        aim = output_matrix(tutor, probe.fixed_scalars) @ probe.shown[0]
    pull = rule.eta * readout.T

    def averages(t: float, state: State) -> Moments:
        gap, outside = aim - readout @ state.coordinates, readout @ state.scatter
        mean_errors = labels + gram(means, gap)
        errors = np.einsum("c,ci,cj->ij", priors * variances, mean_errors, mean_errors)
        errors += priors @ variances**2 * (gram(gap, gap) + outside @ readout.T)
        errors += spread * noise_var * np.eye(len(readout))
        with_inputs = np.einsum("c,co,cd->od", priors, mean_errors, means) + spread * gap  # ⟨e xᵀ⟩
        moments = Moments(pull @ with_inputs, -spread * pull @ readout, pull @ errors @ pull.T)
        if not probe.lesson.moves_scalars:
            return moments
        correlations = gram(with_inputs, state.coordinates) - spread * outside  # ⟨e u⟩
        return moments._replace(scalar_drift=rule.readout_eta * correlations[0])

    return averages


class LineAverages:
    """One unit without noise of its own: an integral over its field in each cluster.

    The label is the cluster's, or a sign tutor's, whose chance at a given field has a closed form.
    """

    @staticmethod
    def suits(probe: RuleProbe) -> bool:
        lesson, tutor = probe.lesson, probe.lesson.task.teacher
        if probe.clusters is None or not probe.has_tutor:
            return probe.has_cluster_labels and probe.width == 1
        return (
            lesson.rows == tutor.units == 1
            and tutor.sign_outputs
            and "teacher_field" not in lesson.reads
            and all(draw.purpose == "target" and draw.kind == "normal" for draw in lesson.draws)
        )

    def __init__(self, probe: RuleProbe, spec: QuadratureSpec) -> None:
        self._probe, self._spec = probe, spec

    def __call__(self, t: float, state: State) -> Moments:
        probe, reach, held = self._probe, self._spec.reach, self._probe.held(t, state)
        _, means, priors, variances = clusters = _clusters(probe)
        # There is a line for each cluster, and with a tutor one for each cluster and label.
        label = _TutorLabel(probe, state) if probe.has_tutor else None
        cluster = np.tile(np.arange(len(priors)), 2 if label else 1)
        centres, widths = gram(means, state.coordinates)[:, 0], np.sqrt(variances * state.Q[0])
        count, line_centres, line_widths = len(cluster), centres[cluster], widths[cluster]

        def lines(line: np.ndarray, z: np.ndarray) -> Points:
            fields = np.zeros((len(line), probe.width))
            fields[:, 0] = line_centres[line] + line_widths[line] * z
            if label:
                fields[:, 1] = label.signs[line]
            return held | probe.random(fields, views=line)

        def integrand(nodes: PanelNodes) -> IntegrandValues:
            z = nodes.points
            answers = probe.answers(lines(np.repeat(nodes.owners, z.shape[1]), z.ravel()))
            f, *extras = answers.numpy().reshape(-1, *z.shape)
            columns = np.stack([f * z, f, f * f, *extras])
            if label:
                chance, slope = label.chance(nodes.owners, z)
                columns = np.concatenate([chance * columns, (slope * f)[None]])
            return IntegrandValues(columns, priors[cluster[nodes.owners], None])

        edges = [
            np.tile(reach * _EDGES, (count, 1)),
            inner_cuts(probe, ("field",), lines, count, reach, 1e-15).table(count, reach),
            safe_divide(_BENDS - line_centres[:, None], line_widths[:, None]),
            *([label.edges] if label else []),
        ]
        sorted_edges = np.sort(np.hstack(edges).clip(-reach, reach))
        nodes, values, *_ = refine(integrand, sorted_edges, self._spec.tolerance)
        sums = totals(nodes, values, count).reshape(len(values), -1, len(priors)).sum(1)
        radial, mean, power, *extras = sums
        drift: np.ndarray | float = 0.0
        if label:
            slopes = extras.pop()  # ⟨∂f/∂y⟩
            radial = radial - label.slopes[: len(priors)] * slopes
            drift = (priors * variances) @ slopes * probe.shown[0]
        responses, powers = safe_divide(radial, widths)[:, None, None], power[:, None, None]
        moments = _mixed(clusters, state.coordinates, mean[:, None], responses, powers)
        moments = moments._replace(drift=moments.drift + drift)
        return probe.with_extras(moments, np.reshape(extras, (-1, len(priors))) @ priors[:, None])


class _TutorLabel:
    """A sign tutor's noisy field y, given the standard score z of the student's field.

    It is Gaussian, with the mean `centre + slope z`. Each array has the clusters twice: for the
    label +1, and for −1.
    """

    def __init__(self, probe: RuleProbe, state: State) -> None:
        clusters, (tutor,) = _clusters(probe), probe.shown[0]
        along, across = along_and_across(state, unit_rows(tutor), probe.distance.least_angle)
        length = np.sqrt(state.Q)
        cosine, sine = (
            safe_divide(along, length),
            np.where(length > 0, safe_divide(across, length), 1),
        )
        deviations = np.tile(np.sqrt(clusters.variances * squares(tutor)), 2)
        self.signs = np.repeat([1.0, -1.0], len(clusters.priors))
        self._centres, self.slopes = np.tile(clusters.means @ tutor, 2), cosine * deviations
        self._variances = (sine * deviations) ** 2 + probe.lesson.task.teacher.noise_var
        fields = np.sqrt(self._variances)[:, None] * _LABEL_EDGES
        self.edges = safe_divide(fields - self._centres[:, None], self.slopes[:, None])

    def chance(self, line: np.ndarray, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The chance of each line's label at `z`, and its derivative by the mean of y."""
        from scipy.special import ndtr

        sign, variance = self.signs[line, None], self._variances[line, None]
        margin = GaussianField(
            self._centres[line, None] + self.slopes[line, None] * z, variance
        ).margin
        return ndtr(sign * margin), sign * safe_divide(normal_density(margin), np.sqrt(variance))
