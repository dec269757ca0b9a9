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
from ..averages.joint import JointCloud, JointProbe, PlacedCloud
from ..averages.probe import RuleProbe
from ..coordinates import Coordinates
from ..equations import Equations


class Increments:
    """Computes D on at least `count` Sobol points."""

    def __init__(self, equations: Equations, count: int, seed: int) -> None:
        self._model = model = equations.model
        self._coordinates = equations.coordinates
        self._joint = joint = JointProbe(model, equations.probes, equations.coordinates.fixed)
        self._cloud = JointCloud(joint, count, seed, is_wide=True)
        self._of_inputs, self._of_squares = self._constant_effects(equations.step.into.T)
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
        means, covariances, products = self._term_moments(t, state, cloud)

        # The terms f (ξ, r) are counted as if f were independent of all of (ξ, r). So what that
        # counts along y and z is taken from the terms that the points cover.
        variances = 1.0 if joint.clusters is None else joint.clusters.variances
        noise = np.einsum("k,kij->ij", joint.chances * variances, products)
        coordinates, size = self._coordinates, self._coordinates.size
        weighted, directions = self._of_inputs.copy(), state.coordinates.shape[1]
        weighted[:, directions:] = state.scatter @ weighted[:, directions:]
        weighted = noise @ weighted.reshape(joint.units, -1)
        D = self._of_inputs.reshape(-1, size).T @ weighted.reshape(-1, size)
        with_axes = np.arange(joint.units) * (joint.fields + joint.units)
        for axis in range(joint.fields):
            covariances[:, with_axes[:, None] + axis, with_axes + axis] -= products

        effects = self._effects_of_terms(state, cloud.field_map)
        weighted = joint.chances[:, None, None] * covariances @ effects
        D += effects.reshape(-1, size).T @ weighted.reshape(-1, size)
        if len(effects) > 1:
            D += self._between_occasions((means.mT @ effects)[:, 0])
        if coordinates.is_held.any():
            changes = coordinates.along_spheres(coordinates.unpack_change(np.eye(size)), state)
            D = (kept := coordinates.pack(changes)).T @ D @ kept
        if drift := self._model.task.drift:
            D += 2 * drift * _teachers_turned(coordinates, state)
        return D, noise.diagonal()

    def _term_moments(self, t: float, state: State, cloud: PlacedCloud) -> list[np.ndarray]:
        """The means and the covariances of an increment's random terms, and ⟨f fᵀ⟩, by occasion.

        The terms are f times y, z and f, then the extra answers, and on clusters f alone.
        """
        joint, roots = self._joint, cloud.weights.sqrt()[:, None]
        answers = joint.answers(t, state, cloud.field_map, cloud.points).mT
        extras = answers[1:].swapaxes(0, 1)[:, torch.from_numpy(self._has_extra)]
        # With the roots of the weights in each row, one product gives all sums.
        count = joint.units * (joint.fields + joint.units)
        rows = roots.new_empty(len(roots), count + extras.shape[1] + joint.units, roots.shape[-1])
        pairs, f = rows[:, :count].unflatten(1, (joint.units, -1)), rows[:, -joint.units :]
        torch.mul(answers[0], roots, out=f)
        torch.mul(extras, roots, out=rows[:, count : -joint.units])
        axes = cloud.points[..., : joint.fields].mT
        torch.mul(f[:, :, None], axes[:, None], out=pairs[:, :, : joint.fields])
        torch.mul(f[:, :, None], answers[0][:, None], out=pairs[:, :, joint.fields :])
        products, terms = f @ f.mT, rows[:, : -joint.units] if joint.clusters is None else rows
        means = terms @ roots.mT
        terms.addcmul_(means, roots, value=-1)
        return [part.numpy() for part in (means, terms @ terms.mT, products)]

    def _between_occasions(self, means: np.ndarray) -> np.ndarray:
        """The covariance of the occasions' mean effects. A fixed order of turns adds nothing."""
        chances, phases = self._joint.chances, self._joint.phases
        of_phase = np.zeros((phases.max() + 1, means.shape[1]))
        np.add.at(of_phase, phases, chances[:, None] * means)
        offsets = means - len(of_phase) * of_phase[phases]
        return offsets.T * chances @ offsets

    def _constant_effects(self, into: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The effects on the vector of f_i (ξ, r)_a and of f_i f_j, both `[i, a or j, entries]`.

        `into[i]` marks the row that unit i's update is added to.
        """
        start = self._coordinates.start
        rows, directions = start.coordinates.shape

        def packed(along: np.ndarray, half: np.ndarray) -> np.ndarray:
            scalars = np.zeros((*half.shape[:2], len(start.scalars)))
            return self._coordinates.pack(State(along, half + half.mT, scalars))

        outer = into[:, None, :, None] * np.eye(directions + rows)[:, None]
        pairs = into[:, None, :, None] * into[:, None]
        nothing = np.zeros((*pairs.shape[:-1], directions))
        return packed(*np.split(outer, [directions], -1)), packed(nothing, pairs / 2)

    def _effects_of_terms(self, state: State, field_map: FieldMap) -> np.ndarray:
        """The effect on the vector of each random term: `[occasions, terms, entries]`."""
        joint, (count, shown, directions) = self._joint, field_map.basis.shape
        along, across = self._of_inputs[:, :directions], self._of_inputs[:, directions:]
        # An axis y or z acts through its covariances with ξ and r.
        with_xi = np.concatenate([field_map.basis, field_map.inverse @ field_map.aside], 1)
        with_r = field_map.inverse @ state.scatter[self._model.student_rows]
        of_axes, of_f = with_xi[:, None] @ along, self._of_squares[None].repeat(count, 0)
        of_axes[:, :, shown:] += with_r[:, None] @ across
        last = []
        if self._has_extra.size:
            each = {probe: self._effects_of_extras(probe, state) for probe in joint.probes}
            last.append(np.stack([sum(each[probe] for probe in asked) for asked in joint.asked]))
        if joint.clusters is not None:
            variances = joint.clusters.variances[:, None, None, None]
            of_axes, of_f = np.sqrt(variances) * of_axes, variances * of_f
            last.append(np.tensordot(joint.clusters.means, along, (1, 1)))
        of_products = np.concatenate([of_axes, of_f], 2).reshape(count, -1, self._coordinates.size)
        return np.concatenate([of_products, *last], 1)

    def _effects_of_extras(self, probe: RuleProbe, state: State) -> np.ndarray:
        """The effect on the vector of each of all units' extras, if it is this probe's."""
        kinds, units = np.nonzero(self._has_extra)
        count = len(kinds)
        extras = np.zeros((count, *self._has_extra.shape))
        extras[np.arange(count), kinds, units] = 1
        mixing, g = probe.split_extras(extras[:, : probe.extras, self._joint.units_of(probe.index)])
        K, scalars = np.zeros((count, *state.scatter.shape)), np.zeros((count, len(state.scalars)))
        if mixing is not None:
            K[:, probe.rows, probe.rows] = mixing
        if g.size:
            scalars[:, probe.scalars] = g
        half = K @ state.scatter
        return self._coordinates.pack(State(K @ state.coordinates, half + half.mT, scalars))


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
