"""Finite-size terms under a covariance: exact for linear descent, and an estimate for other rules.

The ODE gives a mode of the variance λ the noise λ⟨f²⟩/N, as if f did not depend on the input along
that mode. It does, through the fields. By Gaussian fourth moments, a linear rule with the slope A
adds 2 (λ A w)²/N for the weight w there. For other rules that is the size of what is left out.
"""

from dataclasses import replace

import numpy as np

from ..._support.division import safe_divide
from ...dynamics.integrals.means import COMPARING
from ...dynamics.measures import for_comparing, measure
from ...dynamics.model import Model
from ...dynamics.padding import with_axes
from ...dynamics.state import State, scaled
from ...dynamics.variables import error_variables
from ..averages.base import Averages, Moments
from ..budget import WORK, Budget
from ..caveats import unaligned_spikes
from ..equations import Equations
from ..integration import integrate_early_part
from ..modal.coordinates import ModeCoordinates, noiseless_spikes
from ..subgroup import Subgroup, diverged_at_start, spliced
from ..trajectory import TheoryState, Trajectory
from .linear import is_linear_descent

_WIDER, _MOST_VARIATION = 1.2, 100
_MOST_LEFT_OUT = 0.05  # the share of the noise that may go unchecked, along coupled units' spikes
_BLOCK, _MOST_BLOCKS = 256, 16  # the first examples are taken in blocks of this size
_SLOW = 1e-3  # a change of ln ε_g in one example, below which the ODE takes over


class FiniteModes(ModeCoordinates):
    """The modes' coordinates, with the finite-size term added to the noise."""

    def _place(self, start: TheoryState, is_check: bool) -> State:
        model, state = self.model, super()._place(start, is_check)
        # One half of the term is the square of the mean step. The map of batches has that already,
        # and momentum spreads a step over many examples.
        beta = min(learner.momentum for learner in model.learners)
        halves = 1 if model.batch_size > 1 else 2 / (1 + beta)
        self.feedback = halves / model.size
        is_sign = any(learner.student.sign_outputs for learner in model.learners)
        self._has_slopes = not (is_sign or is_linear_descent(model))
        # The differences between an ensemble's members add to the term as a scatter does.
        members = model.views.of(self.teachers)
        apart = np.square(members - members.mean(0)).mean((0, 1))
        self._members = (self._to_nodes @ apart)[:, None, None]
        return state

    def _kept_noise(self, start: TheoryState) -> np.ndarray:
        model, kept = self.model, ~noiseless_spikes(self.model, _MOST_LEFT_OUT)
        return kept | is_linear_descent(model) | unaligned_spikes(model, start)

    def moments(self, averages: Averages, t: float, state: State) -> Moments:
        moments = super().moments(averages, t, state)
        steps = self.squares(moments.drift) + moments.response @ state.scatter @ moments.response.mT
        if self._has_slopes:
            steps += self._members * (moments.response @ moments.response.mT)
            steps *= self._variation(averages, t, self.seen(state))
        # It is made symmetric, since nothing would damp an asymmetry from rounding.
        return moments._replace(noise=moments.noise + self.feedback * (steps + steps.mT) / 2)

    def _variation(self, averages: Averages, t: float, seen: State) -> float:
        """⟨A²⟩/⟨A⟩², from how the noise grows with the scatter. For a ReLU it is about 2."""
        here, wider = (averages(t, replace(seen, scatter=x * seen.scatter)) for x in (1, _WIDER))
        expected = (_WIDER - 1) * np.trace(here.response @ seen.scatter @ here.response.T)
        return float(
            np.clip(safe_divide(np.trace(wider.noise - here.noise), expected), 1, _MOST_VARIATION)
        )


class _FinerModes(FiniteModes):
    degree = 8  # more than the ODE has, since no check covers the first examples


class AcrossModes(ModeCoordinates):
    """The modes' coordinates, without the noise along the teacher's own axes.

    The averages take all scatter to be across the teacher. This shows how much that matters.
    """

    def _kept_noise(self, start: TheoryState) -> np.ndarray:
        return super()._kept_noise(start) * (1 - shares_in_teacher(self.model))


def shares_in_teacher(model: Model) -> np.ndarray:
    """The mean share that one axis of each level has in the variance of a teacher's field."""
    spectrum, task = model.inputs.spectrum, model.task
    assert spectrum is not None
    rows = spectrum.to_axes(task.teacher_weights[task.truth_rows])
    parts, levels = (rows.square() * spectrum.variances).cpu().numpy(), spectrum.levels
    return (
        np.bincount(levels.of_axis, safe_divide(parts, parts.sum(1)[:, None]).max(0))
        / levels.counts
    )


def exact_mean(model: Model, start: TheoryState, times: np.ndarray, share: float) -> Trajectory:
    """The mean of runs of linear descent.

    The ODE with the finite-size term is exact for examples that come at random times. That blurs
    the curve while one example still changes the error visibly, so the first examples are taken one
    by one.
    """

    def of_survivors(are_gone: np.ndarray) -> Trajectory:
        survivors = Subgroup(model, ~are_gone)
        own = exact_mean(survivors.model, survivors.part_of(start), times, share)
        return survivors.among_all(own)

    if model.batch_size > 1 or (are_gone := diverged_at_start(model, start)).all():
        return integrate_early_part(model, start, times, "auto", share, FiniteModes)
    if are_gone.any():
        return of_survivors(are_gone)
    counts = np.rint(times * model.size).astype(np.int64)
    first, count = _first_examples(model, start, counts)
    if first.are_gone is None:
        found = _continued(model, first, np.r_[count, counts[counts > count]], share)
    elif first.are_gone.all():
        found = first
    else:
        found = spliced(first, of_survivors(first.are_gone), int((counts < count).sum()))
    values, shares = measure(model, found.states, COMPARING), _SLOW * (counts > counts[0])
    errors = {
        name: found.point_errors.get(name, 0) + with_axes(shares[: len(x)], x.ndim) * np.abs(x)
        for name in error_variables(model.errors)
        if (x := values.get(name)) is not None
    }
    return replace(found, point_errors=errors)


def _first_examples(model: Model, start: TheoryState, counts: np.ndarray) -> tuple[Trajectory, int]:
    """Take examples one by one, until the ODE can take over.

    Returns the trajectory at those of the rising `counts` of examples that it reaches, and the
    count at its end. If a learner diverges, it has all of the counts, with NaN from there on.
    """
    size, span = model.size, (counts[0] / model.size,) * 2
    equations = Equations(model, start, span, Budget(WORK), kind=_FinerModes)
    equations, modes = equations.using(equations.averaging().build()), equations.coordinates
    assert isinstance(modes, FiniteModes)
    state, count, seen = modes.start, int(counts[0]), modes.seen(modes.start)
    found, error, are_gone = {count: state}, for_comparing(model, seen)["eps_g"], None
    wanted = set(counts.tolist())
    for done in range(1, min(_BLOCK * _MOST_BLOCKS, counts[-1] - count) + 1):
        rates, count = equations.rates(count / size, state), count + 1
        spreading = rates.scatter - modes.squares(rates.coordinates) / size
        coordinates = state.coordinates + rates.coordinates / size
        state = State(coordinates, state.scatter + spreading / size, state.scalars)
        if (flags := equations.diverged(count / size, state)).any():
            are_gone, state = flags, scaled(state, np.full(model.rows, np.nan))
            found |= {n: state for n in wanted if n >= count}
            break
        if count in wanted:
            found[count] = state
        if not done % _BLOCK:
            before, error = error, for_comparing(model, modes.seen(state))["eps_g"]
            if not (np.abs(np.log(error / before)) > _SLOW * _BLOCK).any():
                break
    path = State.stack([*(found[n] for n in counts if n in found), state])
    states, end = modes.read(path)
    diverged_at, chance = None if are_gone is None else count / size, modes.chance(path)[:-1]
    return Trajectory(
        states[:-1], diverged_at, end, are_gone, method="analytic", chance=chance
    ), count


def _continued(model: Model, first: Trajectory, counts: np.ndarray, share: float) -> Trajectory:
    """The `first` trajectory, continued with the ODE from its end, which is at `counts[0]`."""
    later, places = np.unique(counts, return_inverse=True)
    rest = integrate_early_part(model, first.end, later / model.size, "auto", share, FiniteModes)
    early, places = first.states, places[1:][places[1:] < len(rest.states.Q)]
    if rest.states.exponents is not None:
        early = replace(early, exponents=np.zeros_like(early.Q))
    states = [*(early[i] for i in range(len(early.Q))), *(rest.states[i] for i in places)]
    chance = None if rest.chance is None else np.concatenate([first.chance, rest.chance[places]])
    errors = {
        k: x[np.r_[[0] * len(early.Q), places].astype(int)] for k, x in rest.point_errors.items()
    }
    return replace(rest, states=State.stack(states), chance=chance, point_errors=errors)
