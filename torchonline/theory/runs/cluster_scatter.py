"""An estimate of the finite-size terms on clusters, for any rule.

The ODE leaves out the rows' scatter along the clusters' means. It arises because each example's
cluster is random. Along an eigenvector of Σ p m mᵀ, where p is a cluster's prior and m its mean,
the rows scatter as they do along a spike of a covariance.
"""

from functools import cached_property, partial

import numpy as np

from ...dynamics.mean_errors import integrates_eps_g
from ...dynamics.measures import for_comparing, teacher_coordinates
from ...dynamics.model import Model
from ...dynamics.state import State
from ..averages.base import Averages, Moments
from ..averages.method import AveragingMethod, probes_of
from ..budget import WORK, Budget
from ..coordinates import WhiteCoordinates, growth
from ..step import MeanStep

_POINTS, _DRAWS = 2**12, 32
_DRAWS_WITH_HEADS = 2  # whose eps_g is integrated anew for each
_LEAST_VARIANCE = 1e-12  # a share of the means' squared length


class NoisierCoordinates(WhiteCoordinates):
    """These include the clusters' means in |x|², where an example adds ⟨f²⟩|x|²/N² to Q."""

    @cached_property
    def _gain(self) -> float:
        mixture = self.model.inputs.mixture
        assert mixture is not None
        square = float(mixture.priors @ mixture.means.square().sum(1)) / self.model.size
        return 1 + square / (float(mixture.priors @ mixture.variances) or np.inf)

    def moments(self, averages: Averages, t: float, state: State) -> Moments:
        moments = averages(t, state)
        return moments._replace(noise=moments.noise * self._gain)


def errors_with_scatter(
    model: Model, times: np.ndarray, states: State, first: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The mean eps_g of runs that scatter along the means around `states`, and the last scatter.

    The scatter is `[eigenvectors, units, units]`, and begins as `first`.
    """
    mixture = model.inputs.mixture
    assert mixture is not None
    means, priors = teacher_coordinates(model), mixture.on_host()[1]
    spikes, axes = np.linalg.eigh(means.T * priors @ means)
    probes, own = probes_of(model, means, states[0], Budget(WORK)), model.student_rows
    variances = np.maximum(mixture.on_host()[2], _LEAST_VARIANCE * spikes.sum())
    for probe in probes:
        assert probe.clusters is not None
        probe.clusters = probe.clusters._replace(variances=variances)
    method = AveragingMethod(model, probes, means)
    responses, noises, shrinkages = method.run(partial(_rates, model, times, states, method))

    gains, size = 1 + spikes.clip(0) / (priors @ variances), model.size
    found = [np.broadcast_to(first, (len(gains), *first.shape[-2:]))]
    for i, duration in enumerate(np.diff(times)):
        response, noise, shrinkage = (x[i : i + 2].mean(0) for x in (responses, noises, shrinkages))
        values, turn = np.linalg.eigh(np.nan_to_num(response + response.T) / 2)
        # Growth from a saddle is left out, since it only changes the time of escape.
        rates = (np.outer(gains, values) - shrinkage @ turn**2).clip(max=-1e-100)
        rates = rates[:, None] + rates[..., None]
        added = gains[:, None, None] * (turn.T @ noise @ turn) / size
        kept = np.exp(rates * duration) * (turn.T @ found[-1] @ turn)
        found.append(turn @ (kept + np.expm1(rates * duration) / rates * added) @ turn.T)

    values, turns = np.linalg.eigh(np.nan_to_num(np.stack(found)))
    count = _DRAWS_WITH_HEADS if integrates_eps_g(model) else _DRAWS
    draws = np.random.default_rng(0).standard_normal((count, *values.shape[1:]))
    draws /= np.sqrt(np.square(draws).mean(0))
    shifts = np.einsum("taij,taj,kaj,da->ktid", turns, np.sqrt(values.clip(0)), draws, axes)
    coordinates, scatter, scalars = (
        np.stack([part] * 2 * count)
        for part in (states.coordinates, states.scatter, states.scalars)
    )
    coordinates[..., own, :] += np.concatenate([shifts, -shifts])
    errors = for_comparing(model, State(coordinates, scatter, scalars))["eps_g"]
    return errors.mean(0), found[-1]


def _rates(
    model: Model, times: np.ndarray, states: State, method: AveragingMethod
) -> list[np.ndarray]:
    """The response, the noise and the mean shrinkage at each time. Normalisation is a shrinkage.

    Each learner is taken alone. What a pupil inherits shows in its tutor's own error first.
    """
    averages, rates, found = method.build(_POINTS), MeanStep(model, model.rows).rates, []
    own = model.student_rows
    owners = model.row_owners[own]
    is_spherical = np.array([learner.student.spherical for learner in model.learners])[owners]
    together = owners == owners[:, None]
    for i, t in enumerate(times):
        moments = averages.apart(t, state := states[i])
        growths = growth(rates(moments, state), state)[own]
        decay = 0.0 if moments.mixing is None else -moments.mixing.diagonal()
        shrinkage = together @ (decay + is_spherical * growths) / together.sum(1)
        found.append((moments.response[:, own] * together, moments.noise, shrinkage))
    return [np.stack(part) for part in zip(*found, strict=True)]
