"""D, the covariance of what one example adds to N times the vector of a `System`.

With ξ for the input along the teachers, and r for the fields of what those leave of the rows,

    C += f ξᵀ − λC        S += f rᵀ + r fᵀ + f fᵀ − λS − Sλ        θ += g

The rule sees only some combinations y and z of ξ and r. The rest is independent of f, and its part
of D is known exactly. So only the products of f with y, z and itself need sample points.
"""

import numpy as np
import torch

from ...dynamics.state import State, gram, squares
from ..averages.many_units import Cloud, Frame, sobol_points
from ..distance import over
from ..flow import receivers
from ..velocity import shrunk
from .system import System

_REACH = 7.0  # standard deviations


class Increments:
    """From `count` Sobol points, which are spread wider than the fields since f⁴ has long tails."""

    def __init__(self, system: System, count: int, seed: int) -> None:
        from scipy.special import ndtr

        self._system, sampler = system, system.pupil.sampler
        self._cloud = cloud = Cloud(sampler)
        points = sobol_points(sampler, count, seed)
        self._is_graded = sampler.lesson.task.teacher.sign_outputs and cloud.own_axes.start == 1
        self._evenly = 2 * ndtr(points[..., 0]) - 1
        wide = points[..., int(self._is_graded) : sampler.width - sampler.lesson.uniforms]
        widening = min(1.5, 6 / wide.shape[-1])  # of the variance
        self._weights = np.exp(-widening / 2 * squares(wide))
        wide *= np.sqrt(1 + widening)
        self._points, self._into = points, receivers(system.model, system.count)

    def _weighted_points(self, frame: Frame, own: State) -> tuple[torch.Tensor, torch.Tensor]:
        """They crowd where a sign label changes, as a good student's mistakes do."""
        weights = self._weights
        if self._is_graded:
            sines = over(np.sqrt(squares(frame.across)), np.sqrt(own.Q))
            width = np.where(sines > 0, sines, 1).min(1, keepdims=True)
            stretched = torch.from_numpy(np.arcsinh(_REACH / width) * self._evenly).exp().numpy()
            self._points[..., 0] = y = width * (stretched - 1 / stretched) / 2
            weights = weights * (stretched + 1 / stretched) * np.exp(-y * y / 2)
        weights = weights / weights.sum(1, keepdims=True)
        return torch.from_numpy(self._points), torch.from_numpy(weights)

    def __call__(self, t: float, state: State) -> tuple[np.ndarray, np.ndarray]:
        """D, and each unit's ⟨f²⟩ as these points have it."""
        system, cloud, own = self._system, self._cloud, self._system.pupil.own(state)
        frame, units, seen = cloud.frame(own), cloud.rows, cloud.own_axes.stop
        points, weights = self._weighted_points(frame, own)
        f, *extras = cloud.answers(t, own, frame, points).mT  # each [views, units, points]
        partners = torch.cat([points[..., :seen].mT, f], 1)
        terms = torch.cat([(f[:, :, None] * partners[:, None]).flatten(1, 2), *extras], 1)
        means = terms @ weights[..., None]
        terms -= means
        covariances = ((terms * weights[:, None]) @ terms.mT).numpy()
        products = ((f * weights[:, None]) @ f.mT).numpy()

        # v = (ξ, r) is `known` times (y, z), plus an independent rest.
        directions, whole = system.directions, system.directions + system.count
        covariance = np.eye(whole)
        covariance[directions:, directions:] = state.scatter
        of_own = np.eye(system.count)[system.pupil.rows]
        looks = np.zeros((cloud.views, seen, whole))
        looks[:, : cloud.own_axes.start, :directions] = cloud.basis
        looks[:, cloud.own_axes] = np.concatenate(
            [frame.inverse @ frame.aside, frame.inverse @ of_own], -1
        )
        known = looks @ covariance
        rest = covariance - known.mT @ known

        of_v, of_f, of_extras = self._effects(state)
        of_seen = np.concatenate([known[:, None] @ of_v, np.stack([of_f] * cloud.views)], 2)
        of_seen = of_seen.reshape(cloud.views, units * (seen + units), -1)
        effects = np.concatenate([of_seen, np.stack([of_extras] * cloud.views)], 1)
        D = (effects.mT @ covariances @ effects).mean(0)
        hidden = np.tensordot(products, rest, (0, 0)) / cloud.views
        D += np.tensordot(of_v, (hidden @ of_v).sum(1), ((0, 1), (0, 1)))
        if system.model.task.random_order:
            drifts = (means.mT.numpy() @ effects)[:, 0]
            drifts -= drifts.mean(0)
            D += drifts.T @ drifts / cloud.views
        if delta := system.model.task.drift:
            D += 2 * delta * turning(system, state)
        return D, products.mean(0).diagonal()

    def _effects(self, state: State) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """On the vector: of f_i v_a, `[i, a, entry]`; of f_i f_j; and of each λ_i and then g_i."""
        system, into, lesson = self._system, self._into.T, self._system.pupil.lesson
        directions, count, units = system.directions, system.count, len(into)

        def packed(
            coordinates: np.ndarray, scatter: np.ndarray, g: np.ndarray | float
        ) -> np.ndarray:
            scalars = g + np.zeros((*scatter.shape[:-2], len(state.scalars)))
            return system.pack(system.along_spheres(State(coordinates, scatter, scalars), state))

        outer = into[:, None, :, None] * np.eye(directions + count)[:, None]
        along, across = outer[..., :directions], outer[..., directions:]
        of_v = packed(along, across + across.mT, 0.0)
        pairs = into[:, None, :, None] * into[:, None]
        of_f = packed(np.zeros((units, units, count, directions)), (pairs + pairs.mT) / 2, 0.0)
        still = State(np.zeros((units, count, directions)), np.zeros((units, count, count)), into)
        extras = [np.empty((0, system.size))]
        if lesson.shrinks:
            decay = shrunk(still, state, np.eye(count)[system.pupil.rows])
            extras.append(packed(decay.coordinates, decay.scatter, 0.0))
        if lesson.moves_scalars:
            extras.append(packed(still.coordinates, still.scatter, np.eye(units)))
        return of_v, of_f, np.concatenate(extras)


def turning(system: System, state: State) -> np.ndarray:
    """N times the covariance of the vector, if the teachers see random parts of the scatter."""
    along = np.eye(state.coordinates.size).reshape(-1, *state.coordinates.shape)
    lost = gram(along, state.coordinates)
    effects = system.pack(State(along, -lost - lost.mT, np.zeros((len(along), len(state.scalars)))))
    return effects.T @ np.kron(state.scatter, np.eye(system.directions)) @ effects
