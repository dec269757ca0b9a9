"""The theory's variables under a covariance.

A state has the rows' Euclidean coordinates along the modes, and a scatter for each node:
`[..., nodes, rows, rows]`. `modes.py` defines both. The averages and the results take the state
that the inputs see, which has one scatter.
"""

from functools import cached_property

import numpy as np
import torch

from ...dynamics.lesson import Lesson
from ...dynamics.model import Model
from ...dynamics.span import directions_of
from ...dynamics.state import State
from ...models.perceptron import independent_rows
from ..averages.base import Accuracy, Averages, Moments
from ..budget import NoTheory
from ..coordinates import Coordinates
from ..trajectory import TheoryState, scatter_by_level
from .modes import ScatterNodes, bin_ends, modes_of_rows

_INSIDE, _LITTLE_VARIANCE = 0.99, 0.02
_MOST_IN_COUPLED_SPIKES = 0.15  # beyond this share of the variance there is no theory
_APART = 1.02  # the least ratio of a spike's variance to that of the rest
COST_OF_A_PRODUCT = 0.02  # in a matrix product, against a number that a rule computes with
_COST_OF_AN_ENTRY = 5
_TOLERANCE, _CHECKED_TOLERANCE = 1e-8, 1e-6  # a binned spectrum is worth no finer steps
_ROUNDING = 1e-13  # of a sum over the modes
_FAINTEST = 1e-30  # a variance below this share of the largest gets the sizes of that one


class ModeCoordinates(Coordinates):
    """The directions are a few modes in each bin of the spectrum."""

    # The polynomials in each bin. A check has fewer, so the error estimate covers the bins.
    degree, checked_degree = 6, 4
    feedback = 0.0  # a scatter S gains this times (λ response) S (λ response)ᵀ; see `FiniteModes`

    def _place(self, start: TheoryState, is_check: bool) -> State:
        model, degree = self.model, self.checked_degree if is_check else self.degree
        assert model.inputs.spectrum is not None
        self._spectrum = spectrum = model.inputs.spectrum
        levels, count = spectrum.levels, len(model.fixed_rows)
        weights = torch.cat([model.fixed_rows, start.mean.to(model.device)])
        rows = spectrum.to_axes(weights).cpu().numpy()
        spanning = rows[(rows.any(1) & (not self.is_minimal)) | (np.arange(len(rows)) < count)]
        fullest = np.diff(bin_ends(levels.variances)).max()
        self.is_exact, width = bool(fullest <= degree), len(spanning) * min(degree, fullest)
        self.budget.spend(COST_OF_A_PRODUCT * model.size * width * min(width, model.size))
        self._least_tolerance = _CHECKED_TOLERANCE if is_check else _TOLERANCE
        self.mean_variance = float(spectrum.variances.mean())
        self.pace = max(1.0, float(spectrum.variances.max()) / min(self.mean_variance, 1))

        self._modes = modes_of_rows(levels, spanning, degree)
        self._nodes = ScatterNodes(levels, degree)
        self.variances = self._modes.variances
        self.deviations = np.sqrt(self.variances)
        self.teachers, mean = np.split(self._modes.to_modes(rows), [count])
        self.fixed = model.task.teacher_coordinates
        self.directions = directions_of(  # those of the teachers' span, as the inputs see them
            torch.from_numpy(self.teachers * self.deviations), torch.from_numpy(self.fixed)
        ).numpy()
        shares = levels.counts / model.size * self._kept_noise(start)
        spreading = self._nodes.from_levels(shares[:, None, None])

        scatter = self._nodes.from_levels(start.scatter)
        if self.is_minimal:
            # The nodes get all that the modes leave of the start's Gram matrix in each bin.
            whole = scatter_by_level(torch.from_numpy(rows[None, count:]), levels)
            scatter = scatter + self._nodes.from_levels(whole) - self.squares(mean)
        # One of the `noiseless_spikes` has no room for a scatter. Rounding would make one, and it
        # could grow as if the spike had a second axis, such as for a unit that Sanger's rule turns
        # away from it. So a node that has no scatter and gets none is left out.
        lengths = np.sqrt(State(mean, scatter.sum(0), start.scalars).Q)
        is_kept = np.abs(spreading[:, 0, 0]) > _ROUNDING * self._nodes.shares
        is_kept |= ~(np.abs(scatter) <= _ROUNDING * np.outer(lengths, lengths)).all((1, 2))
        if is_kept.any() and not is_kept.all():
            self._nodes.keep(is_kept)
            spreading, scatter = spreading[is_kept], scatter[is_kept]
            vars(self).pop("_to_nodes", None)
        self.node_variances = self._nodes.variances
        self._spreading = spreading * self.node_variances[:, None, None]
        self._cost = _COST_OF_AN_ENTRY * (mean.size + scatter.size)
        return State(mean, scatter, start.scalars)

    def _kept_noise(self, start: TheoryState) -> np.ndarray:
        """The share of each level's noise that becomes scatter."""
        is_noiseless = noiseless_spikes(self.model)
        if (is_noiseless != noiseless_spikes(self.model, most_coupled=2.0)).any():
            raise NoTheory(
                "the rule mixes its units, and the largest spikes of the covariance hold more than "
                f"{_MOST_IN_COUPLED_SPIKES:.0%} of the variance, so chance along them decides "
                "which unit finds which"
            )
        return ~is_noiseless

    @cached_property
    def _to_nodes(self) -> np.ndarray:
        return self._nodes.weights_for(self._modes)

    def squares(self, rows: np.ndarray) -> np.ndarray:
        """`[nodes, rows, rows]`: the Gram matrix of `[rows, modes]`, as a scatter."""
        return np.einsum("nd,dij->nij", self._to_nodes, np.einsum("id,jd->dij", rows, rows))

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

    def _measurable(self, states: State) -> State:
        return self.seen(states)

    def euclidean(self, state: State) -> State:
        return State(state.coordinates, state.scatter.sum(-3), state.scalars)

    def moments(self, averages: Averages, t: float, state: State) -> Moments:
        """By Stein's lemma ⟨f xᵀ⟩ is that of white inputs times Σ. The nodes share the noise."""
        self.budget.spend(self._cost)
        inside, rest = self.split(state)
        moments = averages(t, self._seen(state, inside, rest))
        drift = np.einsum("ia,ad->id", moments.drift, self.directions)
        drift += np.einsum("ij,jd->id", moments.response, rest)
        return moments._replace(
            drift=drift * self.deviations,
            response=self.node_variances[:, None, None] * moments.response,
            noise=self._spreading * moments.noise,
        )

    def with_scatter(self, state: State, variances: np.ndarray) -> State:
        even = self._nodes.from_levels(np.diag(variances / self.mean_variance))
        return State(state.coordinates, state.scatter + even, state.scalars)

    def accuracy(self, of_averages: Accuracy) -> Accuracy:
        least = 0.0 if self.is_exact else self._least_tolerance
        return of_averages._replace(
            tolerance=max(of_averages.tolerance, least),
            rounding=max(of_averages.rounding, _ROUNDING),
        )

    def chance(self, states: State) -> np.ndarray:
        """`[t, rows]`: the standard deviation of the scatter's part of Q between runs, over √2.

        It is that whole part if one axis holds it, and 1/√n of it if n axes share it.
        """
        spreads = states.scatter.diagonal(0, -2, -1) * self.node_variances[:, None]
        axes = np.maximum(self._nodes.shares * self.model.size, 1)
        return np.sqrt(np.einsum("tni,n->ti", spreads**2, 1 / axes))

    def read(self, states: State) -> tuple[State, TheoryState]:
        mean = torch.from_numpy(self._modes.from_modes(states.coordinates[-1]))
        mean = self._spectrum.from_axes(mean.to(self._spectrum.variances))
        scatter = self._nodes.to_levels(states.scatter[-1])
        return self.seen(states), TheoryState(mean, scatter, states.scalars[-1].copy())

    def _least_variances(self) -> tuple[np.ndarray, ...]:
        """The variances of the modes and of the nodes, with none at 0."""
        both = self.variances, self.node_variances
        return tuple(np.maximum(x, _FAINTEST * x.max()) for x in both)

    def _spread_sizes(self, along: np.ndarray, across: np.ndarray, state: State) -> State:
        """An entry moves the seen row by that size, but not the row by more than its length."""
        lengths = np.sqrt(self.leading_Q(state))
        of_modes, of_nodes = (
            np.minimum(
                size[..., None] / np.sqrt(variances),
                np.fmax(lengths, size / self.mean_variance**0.5)[..., None],
            )
            for size, variances in zip((along, across), self._least_variances(), strict=True)
        )
        return State(of_modes, of_nodes.mT[..., None] * of_nodes.mT[..., None, :], state.scalars)

    def tolerances(self, state: State, accuracy: Accuracy, relative: float) -> State:
        """A mode may move the seen state by its tolerance, and no row by a larger share of its own
        length, since what is faint now is all that is left later."""
        seen = super().tolerances(self.seen(state), accuracy, relative)
        variances, of_nodes = self._least_variances()
        lengths = np.sqrt(self.leading_Q(state))
        lengths[lengths == 0] = np.inf
        share = relative + max(accuracy.rounding, accuracy.noise_rounding)
        coordinates = seen.coordinates.min(1, keepdims=True) / np.sqrt(variances)
        scatter = seen.scatter / of_nodes[:, None, None]
        return State(
            np.minimum(coordinates, share * lengths[:, None])
            + accuracy.rounding * np.abs(state.coordinates),
            np.minimum(scatter, (share + accuracy.between) * np.outer(lengths, lengths)),
            seen.scalars,
        )


def noiseless_spikes(model: Model, most_coupled: float = _MOST_IN_COUPLED_SPIKES) -> np.ndarray:
    """The eigenspaces in which chance is a fluctuation of the mean part, and makes no scatter.

    The theory leaves that out, as it does a fluctuation of R for white inputs. There are two kinds:

    - Those in the teachers' span that hold little of the variance. A scatter there would add up
      without end wherever the rule holds a spike's overlap steady.
    - The largest spikes, one for each unit of a learner that mixes its units, if together they hold
      less than the share `most_coupled`. A scatter is orthogonal to every mean part, so a second
      unit would find in it a spike that the first has already taken.
    """
    spectrum = model.inputs.spectrum
    assert spectrum is not None
    levels = spectrum.levels
    directions = independent_rows(spectrum.to_axes(model.fixed_rows).cpu()).numpy()
    inside = np.bincount(levels.of_axis, np.square(directions).sum(0)) / levels.counts
    variances = levels.variances * levels.counts
    of_teachers = (inside > _INSIDE) & (variances < _LITTLE_VARIANCE * variances.sum())
    if not (units := max(map(_coupled_units, model.lessons))) or units >= model.size:
        return of_teachers
    is_spike = levels.variances > _APART * np.repeat(levels.variances, levels.counts)[-units - 1]
    return of_teachers | is_spike & (variances[is_spike].sum() < most_coupled * variances.sum())


def _coupled_units(lesson: Lesson) -> int:
    """The number of units, if the rule gives one a share of another on its made-up examples."""
    if (shares := lesson.sample_update.shares) is None:
        return 0
    return lesson.rows * bool((shares.cpu() * (1 - torch.eye(lesson.rows)).flatten()).any())
