"""The size of what the ODE leaves out on clusters: the scatter along the means.

Which cluster an example is from is chance too. So along an eigenvector of Σ p m mᵀ with the
eigenvalue λ, the rows scatter as they do along a spike of a covariance.
"""

from functools import partial
from typing import Any

import numpy as np

from ...dynamics.measures import measure, teacher_coordinates
from ...dynamics.model import Model
from ...dynamics.state import State
from ..analysis.choosing import first_that_suits
from ..averages.base import Averages, Moments
from ..averages.ways import Trial, Way, ways_for
from ..budget import WORK, Budget
from ..flow import rates_of_rows
from ..pupil import Pupil, pupils_of
from ..trajectory import ODE
from ..velocity import growth

_POINTS, _DRAWS = 2**12, 32
_LEAST_VARIANCE = 1e-12  # of the means' squared length


class NoisierODE(ODE):
    """An example adds ⟨f²⟩|x|²/N² to Q. The ODE leaves the means out of |x|², and this does not."""

    def solve(self, pushes: Averages, *others: Any, **options: Any) -> Any:
        mixture = self.model.inputs.mixture
        assert mixture is not None
        square = float(mixture.priors @ mixture.means.square().sum(1)) / self.model.size
        variance = float(mixture.priors @ mixture.variances)

        def noisier(t: float, state: State) -> Moments:
            moments = pushes(t, state)
            return moments._replace(noise=moments.noise * (1 + square / (variance or np.inf)))

        return super().solve(noisier, *others, **options)


def errors_with_chance(
    model: Model, times: np.ndarray, states: State, first: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The mean eps_g of runs that scatter along the means around `states`, and the last scatter.

    That is `[eigenvectors, units, units]`, and begins as `first`.
    """
    mixture = model.inputs.mixture
    assert mixture is not None
    means, priors = teacher_coordinates(model), mixture.on_host()[1]
    spikes, axes = np.linalg.eigh(means.T * priors @ means)
    (pupil,) = pupils_of(model, means, states[0], Budget(WORK))
    clusters, own = pupil.setting.clusters, pupil.rows
    variances = np.maximum(clusters.variances, _LEAST_VARIANCE * spikes.sum())
    pupil.setting.clusters = clusters._replace(variances=variances)
    job = partial(_rates, model, pupil, times, states)
    ways = list(ways_for(pupil, "auto"))
    responses, noises, shrinkages = first_that_suits(ways, job)

    gains, size = 1 + spikes.clip(0) / (priors @ variances), model.size
    found = [np.broadcast_to(first, (len(gains), *first.shape[-2:]))]
    for i, duration in enumerate(np.diff(times)):
        response, noise, shrinkage = (x[i : i + 2].mean(0) for x in (responses, noises, shrinkages))
        values, turn = np.linalg.eigh(np.nan_to_num(response + response.T) / 2)
        # Growth from a saddle is left out, since it only changes the time of escape.
        rates = (np.outer(gains, values) - shrinkage).clip(max=-1e-100)
        rates = rates[:, None] + rates[..., None]
        added = gains[:, None, None] * (turn.T @ noise @ turn) / size
        kept = np.exp(rates * duration) * (turn.T @ found[-1] @ turn)
        found.append(turn @ (kept + np.expm1(rates * duration) / rates * added) @ turn.T)

    values, turns = np.linalg.eigh(np.nan_to_num(np.stack(found)))
    draws = np.random.default_rng(0).standard_normal((_DRAWS, *values.shape[1:]))
    draws /= np.sqrt(np.square(draws).mean(0))
    shifts = np.einsum("taij,taj,kaj,da->ktid", turns, np.sqrt(values.clip(0)), draws, axes)
    coordinates, scatter, scalars = (
        np.stack([part] * 2 * _DRAWS)
        for part in (states.coordinates, states.scatter, states.scalars)
    )
    coordinates[..., own, :] += np.concatenate([shifts, -shifts])
    return measure(model, State(coordinates, scatter, scalars))["eps_g"].mean(0), found[-1]


def _rates(
    model: Model, pupil: Pupil, times: np.ndarray, states: State, way: Way
) -> list[np.ndarray]:
    """At each time: the response, the noise and the mean shrinkage, that of a sphere included."""
    averages, rates, found = way.build(Trial(_POINTS))[0], rates_of_rows(model, model.rows), []
    for i, t in enumerate(times):
        moments = pupil.moments(averages, t, state := states[i])
        shrinkage = np.mean(moments.shrinkage)
        if model.learners[0].student.spherical:
            shrinkage += growth(state, rates(moments, state), state.Q)[pupil.rows].mean()
        found.append((moments.response[:, pupil.rows], moments.noise, shrinkage))
    return [np.stack(part) for part in zip(*found, strict=True)]
