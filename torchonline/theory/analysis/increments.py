"""D, the covariance of what one example adds to N times the vector of the equations.

Let ξ be the input along the teachers or means, r the fields of what those leave of the rows, and σ²
the variance of the input's noise. With K for the mixing less the shrinkage, the coordinates C, the
scatter S and the scalars θ then gain

    C += f ξᵀ + K C        S += f rᵀ + r fᵀ + σ² f fᵀ + K S + S Kᵀ        θ += g

The rules see only some combinations y and z of ξ and r. The rest is independent of f, and its part
of D is known exactly. So only the products of f with 1, y, z and f itself need sample points. All
learners share those points, which gives their joint fourth moments. Where chance picks the cluster
or the member, the differences between their mean effects add to D.
"""

import numpy as np
import torch

from ...dynamics.state import State, gram
from ..averages.fields import FieldMap
from ..averages.joint import JointCloud, JointProbe
from ..averages.probe import RuleProbe
from ..coordinates import Coordinates
from ..equations import Equations


class Increments:
    """Computes D on at least `count` Sobol points."""

    def __init__(self, equations: Equations, count: int, seed: int) -> None:
        self._model = model = equations.model
        self._coordinates, self._into = equations.coordinates, equations.step.into.T
        self._joint = joint = JointProbe(model, equations.probes, equations.coordinates.fixed)
        self._cloud = JointCloud(joint, count, seed, is_wide=True)
        self._students = np.eye(self._coordinates.rows)[model.student_rows]
        # Which rows of each unit's extra answers exist: `[extras, units]`. See `RuleProbe.extras`.
        counts = np.zeros(joint.units, int)
        for probe in joint.probes:
            np.maximum.at(counts, joint.units_of(probe.index), probe.extras)
        self._has_extra = np.arange(counts.max())[:, None] < counts

    @property
    def width(self) -> int:
        """The number of random variables at each point."""
        return self._joint.width

    def __call__(self, t: float, state: State) -> tuple[np.ndarray, np.ndarray]:
        """D, and each unit's ⟨σ² f²⟩ as these points have it."""
        joint, cloud = self._joint, self._cloud.at(state)
        answers = joint.answers(t, state, cloud.field_map, cloud.points).mT
        f, extras = answers[0], answers[1:].swapaxes(0, 1)
        # The random terms of an increment, `[occasions, terms, points]`.
        partners = torch.cat([cloud.points[..., : joint.fields].mT, f], 1)
        parts = [(f[:, :, None] * partners[:, None]).flatten(1, 2)]
        parts += [extras[:, torch.from_numpy(self._has_extra)]]
        terms = torch.cat(parts + [f] * (joint.clusters is not None), 1)
        means = terms @ cloud.weights[..., None]
        terms -= means
        covariances = ((terms * cloud.weights[:, None]) @ terms.mT).numpy()
        products = ((f * cloud.weights[:, None]) @ f.mT).numpy()

        # The terms f (ξ, r) are counted as if f were independent of all of (ξ, r). So what that
        # counts along y and z is taken from the terms that the points cover.
        variances = 1.0 if joint.clusters is None else joint.clusters.variances
        noise = np.einsum("k,kij->ij", joint.chances * variances, products)
        of_inputs = self._effects_of_inputs(state)
        along, across = np.split(of_inputs, [state.coordinates.shape[1]], 1)
        weighted = np.concatenate([along, state.scatter @ across], 1)
        D = np.tensordot(of_inputs, np.tensordot(noise, weighted, 1), ((0, 1), (0, 1)))
        is_axis = np.diag(np.arange(partners.shape[1]) < joint.fields)
        count = joint.units * len(is_axis)
        covariances[:, :count, :count] -= np.kron(products, is_axis)

        effects = self._effects_of_terms(state, cloud.field_map, of_inputs)
        weighted = joint.chances[:, None, None] * covariances @ effects
        D += np.tensordot(effects, weighted, ((0, 1), (0, 1)))
        D += self._between_occasions((means.mT.numpy() @ effects)[:, 0])
        if drift := self._model.task.drift:
            D += 2 * drift * _teachers_turned(self._coordinates, state)
        return D, noise.diagonal()

    def _between_occasions(self, means: np.ndarray) -> np.ndarray:
        """The covariance of the occasions' mean effects. A fixed order of turns adds nothing."""
        chances, phases = self._joint.chances, self._joint.phases
        of_phase = np.zeros((phases.max() + 1, means.shape[1]))
        np.add.at(of_phase, phases, chances[:, None] * means)
        offsets = means - len(of_phase) * of_phase[phases]
        return offsets.T * chances @ offsets

    def _packed(self, change: State, state: State) -> np.ndarray:
        return self._coordinates.pack(self._coordinates.along_spheres(change, state))

    def _effects_of_inputs(self, state: State) -> np.ndarray:
        """The effect on the vector of unit i's f times entry a of (ξ, r): `[i, a, entries]`."""
        rows, directions = state.coordinates.shape
        outer = self._into[:, None, :, None] * np.eye(directions + rows)[:, None]
        along, across = np.split(outer, [directions], -1)
        scalars = np.zeros((*outer.shape[:2], len(state.scalars)))
        return self._packed(State(along, across + across.mT, scalars), state)

    def _effects_of_terms(
        self, state: State, field_map: FieldMap, of_inputs: np.ndarray
    ) -> np.ndarray:
        """The effect on the vector of each term in `__call__`: `[occasions, terms, entries]`."""
        joint, into, (rows, directions) = self._joint, self._into, state.coordinates.shape

        def nothing(*shape: int) -> State:
            parts = state.coordinates, state.scatter, state.scalars
            return State(*(np.zeros((*shape, *part.shape)) for part in parts))

        # The covariances of y and z with (ξ, r).
        with_y = np.pad(field_map.basis, ((0, 0), (0, 0), (0, rows)))
        outside = field_map.aside, self._students @ state.scatter
        with_z = np.concatenate([field_map.inverse @ part for part in outside], -1)
        of_axes = np.concatenate([with_y, with_z], 1)[:, None] @ of_inputs

        pairs, squares = into[:, None, :, None] * into[:, None], nothing(len(into), len(into))
        squares.scatter[:] = (pairs + pairs.mT) / 2
        of_f = np.stack([self._packed(squares, state)] * len(of_axes))
        last = []
        if joint.clusters is not None:
            variances = joint.clusters.variances[:, None, None, None]
            of_axes, of_f = np.sqrt(variances) * of_axes, variances * of_f
            last = [np.tensordot(joint.clusters.means, of_inputs[:, :directions], (1, 1))]

        of_products = np.concatenate([of_axes, of_f], 2)
        of_products = of_products.reshape(len(of_f), -1, self._coordinates.size)
        each = {probe: self._effects_of_extras(probe, state) for probe in joint.probes}
        of_extras = np.stack([sum(each[probe] for probe in asked) for asked in joint.asked])
        return np.concatenate([of_products, of_extras, *last], 1)

    def _effects_of_extras(self, probe: RuleProbe, state: State) -> np.ndarray:
        """The effect on the vector of each of all units' extras, if it is this probe's."""
        kinds, units = np.nonzero(self._has_extra)
        if not (count := len(kinds)):
            return np.empty((0, self._coordinates.size))
        extras = np.zeros((count, *self._has_extra.shape))
        extras[np.arange(count), kinds, units] = 1
        mixing, g = probe.split_extras(extras[:, : probe.extras, self._joint.units_of(probe.index)])
        K, scalars = np.zeros((count, *state.scatter.shape)), np.zeros((count, len(state.scalars)))
        if mixing is not None:
            K[:, probe.rows, probe.rows] = mixing
        if g.size:
            scalars[:, probe.scalars] = g
        half = K @ state.scatter
        return self._packed(State(K @ state.coordinates, half + half.mT, scalars), state)


def random_start_covariance(coordinates: Coordinates) -> np.ndarray:
    """N times the covariance of the vector, if each learner starts with its own random rotation."""
    start, owners = coordinates.start, coordinates.owners
    between = coordinates.unpack_change(np.eye(coordinates.size)).scatter
    between *= owners != owners[:, None]
    products = np.tensordot(between, start.scatter @ between @ start.scatter, ((1, 2), (1, 2)))
    return _teachers_turned(coordinates, start) + products / 2


def _teachers_turned(coordinates: Coordinates, state: State) -> np.ndarray:
    """N times the covariance of the vector, if the teachers see random parts of the scatter."""
    along = np.eye(state.coordinates.size).reshape(-1, *state.coordinates.shape)
    lost, scalars = gram(along, state.coordinates), np.zeros((len(along), len(state.scalars)))
    effects = coordinates.pack(State(along, -lost - lost.mT, scalars))
    return effects.T @ np.kron(state.scatter, np.eye(state.coordinates.shape[1])) @ effects
