"""Averages over clusters. In cluster c the fields have the means W m_c and the covariance σ_c² Q.

With the priors p, the moments are

    ⟨f xᵀ⟩ = Σ p_c (⟨f⟩_c m_cᵀ + σ_c² ⟨∂f/∂field⟩_c W)        noise = Σ p_c σ_c² ⟨f fᵀ⟩_c
"""

from typing import Any

import numpy as np

from ..._support.gaussian.adaptive import (
    IntegrandValues,
    PanelNodes,
    normal_density,
    refine,
    totals,
)
from ..._support.gaussian.closed_forms import GaussianField
from ...dynamics.errors import output_matrix
from ...dynamics.state import State, gram
from ..budget import NoTheory
from ..distance import over
from .base import Averages, Mesh, Moments, Setting
from .nesting import inner_cuts
from .sampler import Points, Sampler

_EDGES = np.array([-1, -0.62, -0.45, -0.3, -0.2, -0.1, 0, 0.1, 0.2, 0.3, 0.45, 0.62, 1])
_BENDS = np.array([-8.0, -2, 0, 2, 8])  # fields, where an activation bends within a wide cluster


def joined(
    setting: Setting,
    coordinates: np.ndarray,
    means: np.ndarray,
    responses: np.ndarray,
    powers: np.ndarray,
) -> Moments:
    """From each cluster's ⟨f⟩, ⟨∂f/∂field⟩ and ⟨f fᵀ⟩."""
    clusters = setting.clusters
    spreads = clusters.priors * clusters.variances
    response, noise = (np.einsum("c,cij->ij", spreads, x) for x in (responses, powers))
    pull = np.einsum("c,ci,cd->id", clusters.priors, means, clusters.means)
    return Moments(pull + response @ coordinates, response, noise)


def refuse_jumps_at_points(sampler: Sampler) -> None:
    setting = sampler.setting
    if not (
        setting.has_clusters and setting.clusters.priors[setting.clusters.variances == 0].any()
    ):
        return
    if sampler.jumps_with_field:
        raise NoTheory(
            "a cluster has the variance 0, so that nothing smooths the rule's jumps and kinks; "
            "give it a small variance"
        )


def hebbian(rule: Any, setting: Setting, scalars: np.ndarray) -> Averages:
    labels = setting.clusters.labels
    f = rule.eta * np.broadcast_to(labels, (len(labels), setting.lesson.rows))
    powers = f[:, :, None] * f[:, None]
    return lambda t, state: joined(setting, state.coordinates, f, 0 * powers, powers)


def perceptron(rule: Any, setting: Setting, scalars: np.ndarray) -> Averages:
    """For one unit. A zero unit learns from every example."""
    from scipy.special import ndtr

    labels, means, _, variances = setting.clusters
    f = rule.eta * labels

    def averages(t: float, state: State) -> Moments:
        fields = GaussianField(
            -np.sign(labels) * gram(means, state.coordinates), np.outer(variances, state.Q)
        )
        chances = ndtr(fields.margin)
        slopes = (
            -rule.eta * np.abs(labels) * over(normal_density(fields.margin), fields.variance**0.5)
        )
        return joined(
            setting, state.coordinates, f * chances, slopes[..., None], (f * f * chances)[..., None]
        )

    return averages


def linear_gradient(rule: Any, setting: Setting, scalars: np.ndarray) -> Averages:
    """f = η Vᵀe, for the readout V and the errors e, which are Gaussian in each cluster."""
    student, (labels, means, priors, variances) = setting.lesson.student, setting.clusters
    readout = output_matrix(student, scalars)
    responses = np.stack([-rule.eta * readout.T @ readout] * len(priors))

    def averages(t: float, state: State) -> Moments:
        fields, products = gram(means, state.coordinates), readout @ state.gram
        gaps = labels - fields @ readout.T
        errors = gaps[:, :, None] * gaps[:, None] + variances[:, None, None] * (
            products @ readout.T
        )
        powers = readout.T @ (errors + student.noise_var * np.eye(len(readout))) @ readout
        moments = joined(
            setting, state.coordinates, rule.eta * gaps @ readout, responses, rule.eta**2 * powers
        )
        if not setting.lesson.moves_scalars:
            return moments
        correlations = priors @ (gaps * fields) - priors @ variances * products[0]  # ⟨e u⟩
        return moments._replace(scalar_drift=rule.readout_eta * correlations)

    return averages


class LineAverages:
    """One unit without noise: an integral over its field in each cluster, cut where f jumps."""

    @staticmethod
    def suits(sampler: Sampler) -> bool:
        return sampler.setting.has_clusters and sampler.width == 1

    def __init__(self, sampler: Sampler, mesh: Mesh) -> None:
        self._sampler, self._mesh = sampler, mesh

    def __call__(self, t: float, state: State) -> Moments:
        sampler, reach, held = self._sampler, self._mesh.reach, self._sampler.held(t, state)
        _, means, priors, variances = sampler.setting.clusters
        centres, widths = gram(means, state.coordinates)[:, 0], np.sqrt(variances * state.Q[0])

        def lines(cluster: np.ndarray, z: np.ndarray) -> Points:
            fields = centres[cluster] + widths[cluster] * z
            return held | sampler.random(fields[:, None], views=cluster)

        def integrand(nodes: PanelNodes) -> IntegrandValues:
            z = nodes.points
            answers = sampler.answers(lines(np.repeat(nodes.owners, z.shape[1]), z.ravel()))
            f, *extras = answers.numpy().reshape(-1, *z.shape)
            return IntegrandValues(np.stack([f * z, f, f * f, *extras]), priors[nodes.owners, None])

        count = len(priors)
        cuts = inner_cuts(sampler, ("field",), lines, count, reach, 1e-15).table(count, reach)
        bends = over(_BENDS - centres[:, None], widths[:, None]).clip(-reach, reach)
        edges = np.sort(np.hstack([np.tile(reach * _EDGES, (count, 1)), cuts, bends]))
        nodes, values, *_ = refine(integrand, edges, self._mesh.tolerance)
        radial, mean, power, *extras = totals(nodes, values, count)
        responses = over(radial, widths)[:, None, None]
        moments = joined(
            sampler.setting, state.coordinates, mean[:, None], responses, power[:, None, None]
        )
        return sampler.with_extras(moments, np.reshape(extras, (-1, count)) @ priors[:, None])
