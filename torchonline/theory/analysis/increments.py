"""D, the covariance of what one example adds to N times the equations' vector.

With ξ for the input along the teachers, r for the fields of what those leave of the rows, and σ²
for the variance of the input's noise,

    C += f ξᵀ − λC        S += f rᵀ + r fᵀ + σ² f fᵀ − λS − Sλ        θ += g

The rules see only some combinations y and z of ξ and r. The rest is independent of f, and its part
of D is known exactly. So only the products of f with 1, y, z and itself need sample points. All
learners share those points, which gives their joint fourth moments.
"""

import numpy as np
import torch

from ...dynamics.state import State, gram
from ..averages.joint import JointCloud, JointProbe
from ..coordinates import shrunk
from ..equations import Equations


class Increments:
    """D from at least `count` Sobol points."""

    def __init__(self, equations: Equations, count: int, seed: int) -> None:
        self._equations, self._into = equations, equations.step.into
        self._joint = JointProbe(
            equations.model, [equations.probes[0]], equations.coordinates.fixed
        )
        self._cloud = JointCloud(self._joint, count, seed, is_wide=True)

    def __call__(self, t: float, state: State) -> tuple[np.ndarray, np.ndarray]:
        """D, and each unit's σ² ⟨f²⟩ as these points have it."""
        equations, joint, lesson = self._equations, self._joint, self._equations.probes[0].lesson
        field_map, points, weights = self._cloud.at(state)
        f, *extras = joint.answers(t, state, field_map, points).mT  # [occasions, units, points]
        extras = extras[:1] * lesson.shrinks + extras[1:] * lesson.moves_scalars
        partners = torch.cat([points[..., : joint.fields].mT, f], 1)
        terms = torch.cat([(f[:, :, None] * partners[:, None]).flatten(1, 2), *extras], 1)
        means = terms @ weights[..., None]
        terms -= means
        covariances = ((terms * weights[:, None]) @ terms.mT).numpy()
        products = ((f * weights[:, None]) @ f.mT).numpy()

        # v = (ξ, r) is `known` times (y, z), plus an independent rest.
        views, shown = field_map.basis.shape[:2]
        directions, whole = (
            equations.coordinates.fixed.shape[1],
            equations.coordinates.fixed.shape[1] + equations.coordinates.rows,
        )
        covariance = np.eye(whole)
        covariance[directions:, directions:] = state.scatter
        of_own = np.eye(equations.coordinates.rows)[equations.probes[0].rows]
        looks = np.zeros((views, joint.fields, whole))
        looks[:, :shown, :directions] = field_map.basis
        looks[:, shown:] = np.concatenate(
            [field_map.inverse @ field_map.aside, field_map.inverse @ of_own], -1
        )
        known = looks @ covariance
        rest = covariance - known.mT @ known

        of_v, of_f, of_extras = self._effects(state)
        of_seen = np.concatenate([known[:, None] @ of_v, np.stack([of_f] * views)], 2)
        of_seen = of_seen.reshape(views, -1, equations.coordinates.size)
        effects = np.concatenate([of_seen, np.stack([of_extras] * views)], 1)
        D = (effects.mT @ covariances @ effects).mean(0)
        hidden = np.tensordot(products, rest, (0, 0)) / views
        D += np.tensordot(of_v, (hidden @ of_v).sum(1), ((0, 1), (0, 1)))
        if equations.model.task.random_order:
            drifts = (means.mT.numpy() @ effects)[:, 0]
            drifts -= drifts.mean(0)
            D += drifts.T @ drifts / views
        if delta := equations.model.task.drift:
            D += 2 * delta * turning(equations, state)
        return D, products.mean(0).diagonal()

    def _effects(self, state: State) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """On the vector: of f_i v_a, `[i, a, entry]`; of f_i f_j; and of each λ_i and then g_i."""
        equations, into, lesson = self._equations, self._into.T, self._equations.probes[0].lesson
        directions, count, units = (
            equations.coordinates.fixed.shape[1],
            equations.coordinates.rows,
            len(into),
        )

        def packed(
            coordinates: np.ndarray, scatter: np.ndarray, g: np.ndarray | float
        ) -> np.ndarray:
            scalars = g + np.zeros((*scatter.shape[:-2], len(state.scalars)))
            return equations.coordinates.pack(
                equations.coordinates.along_spheres(State(coordinates, scatter, scalars), state)
            )

        outer = into[:, None, :, None] * np.eye(directions + count)[:, None]
        along, across = outer[..., :directions], outer[..., directions:]
        of_v = packed(along, across + across.mT, 0.0)
        pairs = into[:, None, :, None] * into[:, None]
        of_f = packed(np.zeros((units, units, count, directions)), (pairs + pairs.mT) / 2, 0.0)
        still = State(np.zeros((units, count, directions)), np.zeros((units, count, count)), into)
        extras = [np.empty((0, equations.coordinates.size))]
        if lesson.shrinks:
            decay = shrunk(still, state, np.eye(count)[equations.probes[0].rows])
            extras.append(packed(decay.coordinates, decay.scatter, 0.0))
        if lesson.moves_scalars:
            extras.append(packed(still.coordinates, still.scatter, np.eye(units)))
        return of_v, of_f, np.concatenate(extras)


def turning(equations: Equations, state: State) -> np.ndarray:
    """N times the covariance of the vector, if the teachers see random parts of the scatter."""
    along = np.eye(state.coordinates.size).reshape(-1, *state.coordinates.shape)
    lost = gram(along, state.coordinates)
    effects = equations.coordinates.pack(
        State(along, -lost - lost.mT, np.zeros((len(along), len(state.scalars))))
    )
    return (
        effects.T @ np.kron(state.scatter, np.eye(equations.coordinates.fixed.shape[1])) @ effects
    )
