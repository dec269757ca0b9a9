"""The coordinates of the ODE under a covariance.

A state has the rows' Euclidean coordinates along the modes, and a scatter for each node:
`[..., nodes, rows, rows]`. The averages and the results take the state that the inputs see.
"""

import numpy as np
import torch

from ...dynamics.model import Model
from ...dynamics.span import directions_of
from ...dynamics.state import State
from ...models.perceptron import independent_rows
from ..averages.base import Averages, Moments
from ..budget import Budget
from ..snapshot import TheoryState
from .modes import Nodes, bin_ends, modes_of_rows

_INSIDE, _LITTLE_VARIANCE = 0.99, 0.02
COST_OF_A_PRODUCT = 0.02  # in a matrix product, against a number that a rule computes with


class ModalChart:
    """`degree` is the number of polynomials in each bin."""

    feedback = 0.0  # a scatter S gains this times (λ response) S (λ response)ᵀ; see `FiniteChart`

    def __init__(self, model: Model, start: TheoryState, degree: int, budget: Budget) -> None:
        assert model.inputs.spectrum is not None
        self._spectrum = spectrum = model.inputs.spectrum
        levels, count = spectrum.levels, len(model.fixed_rows)
        weights = torch.cat([model.fixed_rows, start.mean.to(model.device)])
        rows = spectrum.to_axes(weights).cpu().numpy()
        spanning = rows[rows.any(1) | (np.arange(len(rows)) < count)]
        fullest = np.diff(bin_ends(levels.variances)).max()
        self.is_exact, width = fullest <= degree, len(spanning) * min(degree, fullest)
        budget.spend(COST_OF_A_PRODUCT * model.size * width * min(width, model.size))

        self._modes, self._nodes = modes_of_rows(levels, spanning, degree), Nodes(levels, degree)
        self.variances, self.node_variances = self._modes.variances, self._nodes.variances
        self.deviations = np.sqrt(self.variances)
        self._teachers, mean = np.split(self._modes.to_modes(rows), [count])
        self.start = State(mean, self._nodes.from_levels(start.scatter), start.scalars)
        self.fixed = model.task.teacher_coordinates
        self.directions = directions_of(  # those of the teachers' span, as the inputs see them
            torch.from_numpy(self._teachers * self.deviations), torch.from_numpy(self.fixed)
        ).numpy()
        shares = levels.counts / model.size * self._kept_noise(model, start)
        self._spreading = self._nodes.from_levels(shares[:, None, None])
        self._spreading *= self.node_variances[:, None, None]
        self._axes_of_nodes = np.maximum(self._nodes.shares * model.size, 1)

    def _kept_noise(self, model: Model, start: TheoryState) -> np.ndarray:
        """The share of each level's noise that becomes scatter."""
        return ~spikes_of_teachers(model)

    def split(self, state: State) -> tuple[np.ndarray, np.ndarray]:
        """The mean part as the inputs see it: along the teachers' span, and the rest."""
        seen = state.coordinates * self.deviations
        inside = np.einsum("...id,ad->...ia", seen, self.directions)
        return inside, seen - np.einsum("...ia,ad->...id", inside, self.directions)

    def seen(self, state: State) -> State:
        return self._seen(state, *self.split(state))

    def _seen(self, state: State, inside: np.ndarray, rest: np.ndarray) -> State:
        scatter = np.einsum("n,...nij->...ij", self.node_variances, state.scatter)
        return State(inside, scatter + np.einsum("...id,...jd->...ij", rest, rest), state.scalars)

    def pushed(self, pushes: Averages, t: float, state: State) -> Moments:
        """By Stein's lemma ⟨f xᵀ⟩ is that of white inputs times Σ. The nodes share the noise."""
        inside, rest = self.split(state)
        drift, response, noise, g, shrinkage = pushes(t, self._seen(state, inside, rest))
        drift = np.einsum("ia,ad->id", drift, self.directions)
        drift += np.einsum("ij,jd->id", response, rest)
        response = self.node_variances[:, None, None] * response
        return Moments(drift * self.deviations, response, self._spreading * noise, g, shrinkage)

    def chance(self, states: State) -> np.ndarray:
        """`[t, rows]`: the standard deviation of the scatter's part of Q between runs, over √2.

        It is that whole part if one axis holds it, and 1/√n of it if n axes share it.
        """
        spreads = states.scatter.diagonal(0, -2, -1) * self.node_variances[:, None]
        return np.sqrt(np.einsum("tni,n->ti", spreads**2, 1 / self._axes_of_nodes))

    def read(self, states: State) -> tuple[State, TheoryState]:
        """The states `[t, ...]` as the inputs see them, and the last one in N dimensions."""
        mean = torch.from_numpy(self._modes.from_modes(states.coordinates[-1]))
        mean = self._spectrum.from_axes(mean.to(self._spectrum.variances))
        scatter = self._nodes.to_levels(states.scatter[-1])
        return self.seen(states), TheoryState(mean, scatter, states.scalars[-1].copy())


def spikes_of_teachers(model: Model) -> np.ndarray:
    """Which eigenspaces lie in the teachers' span, and hold little of the variance.

    Chance there is a fluctuation of R, which the theory leaves out as it does for white inputs. As
    scatter it would add up without end wherever the rule holds a spike's overlap steady.
    """
    spectrum = model.inputs.spectrum
    assert spectrum is not None
    levels = spectrum.levels
    directions = independent_rows(spectrum.to_axes(model.fixed_rows).cpu()).numpy()
    inside = np.bincount(levels.of_axis, np.square(directions).sum(0)) / levels.counts
    variances = levels.variances * levels.counts
    return (inside > _INSIDE) & (variances < _LITTLE_VARIANCE * variances.sum())
