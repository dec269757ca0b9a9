"""The mean of linear descent under a covariance.

The ODE of a `FiniteChart` is exact for examples that come at random times. That blurs the curve
while one example still changes the error visibly, so the first ones are taken one by one.
"""

from dataclasses import replace

import numpy as np

from ...dynamics.divergence import diverged_since
from ...dynamics.measures import measure
from ...dynamics.model import Model
from ...dynamics.state import State, scaled
from ..averages.between import CloudProducts, Gathering
from ..averages.ways import FIRST_POINTS, Trial, ways_for
from ..budget import WORK, Budget
from ..flow import Pushes, one_at_a_time
from ..methods import integrate_early_part
from ..pupil import pupils_of
from ..snapshot import TheoryState
from ..survivors import Survivors, gone_at, run_on
from ..trajectory import Trajectory
from .modes import FiniteChart, FiniteModalODE

_DEGREE = 8  # of the bins. No check covers the first examples, so it is higher than the ODE's.
_BLOCK, _MOST_BLOCKS = 256, 16  # examples
_SLOW = 1e-3  # a change of ln ε_g in one example, below which the ODE takes over


def linear_modes(model: Model, start: TheoryState, times: np.ndarray, share: float) -> Trajectory:
    def of_survivors(are_gone: np.ndarray) -> Trajectory:
        survivors = Survivors(model, are_gone)
        own = linear_modes(survivors.model, survivors.part_of(start), times, share)
        return survivors.among_all(own)

    if model.batch_size > 1 or (are_gone := gone_at(model, start)).all():
        return integrate_early_part(model, start, times, "auto", share, FiniteModalODE)
    if are_gone.any():
        return of_survivors(are_gone)
    counts = np.rint(times * model.size).astype(np.int64)
    first, count = _first_examples(model, start, counts)
    if first.are_gone is None:
        found = _continued(model, first, np.r_[count, counts[counts > count]], share)
    elif first.are_gone.all():
        found = first
    else:
        found = run_on(first, of_survivors(first.are_gone), int((counts < count).sum()))
    blur = _SLOW * np.nanmax(measure(model, found.states)["eps_g"][1:], initial=0)
    return replace(found, error=found.error + float(blur))


def _first_examples(model: Model, start: TheoryState, counts: np.ndarray) -> tuple[Trajectory, int]:
    """At those of the rising `counts` of examples that it reaches, and the count of its `end`.

    If a learner diverges, it has all of the counts, with NaN from there on.
    """
    budget, size = Budget(WORK), model.size
    chart = FiniteChart(model, start, _DEGREE, budget)
    state, count, seen = chart.start, int(counts[0]), chart.seen(chart.start)
    pushes, diverged = (
        _exact_pushes(model, chart.fixed, seen, budget),
        diverged_since(model, seen),
    )
    flow = one_at_a_time(model, lambda t, x: chart.pushed(pushes, t, x), model.rows)
    found, error, are_gone = {count: state}, measure(model, seen)["eps_g"], None
    wanted = set(counts.tolist())
    for done in range(1, min(_BLOCK * _MOST_BLOCKS, counts[-1] - count) + 1):
        rates, count = flow(count / size, state), count + 1
        spreading = rates.scatter - chart.squares(rates.coordinates) / size
        coordinates = state.coordinates + rates.coordinates / size
        state = State(coordinates, state.scatter + spreading / size, state.scalars)
        if (flags := diverged(count / size, seen := chart.seen(state))).any():
            are_gone, state = flags, scaled(state, np.full(model.rows, np.nan))
            found |= {n: state for n in wanted if n >= count}
            break
        if count in wanted:
            found[count] = state
        if not done % _BLOCK:
            before, error = error, measure(model, seen)["eps_g"]
            if not (np.abs(np.log(error / before)) > _SLOW * _BLOCK).any():
                break
    path = State.stack([*(found[n] for n in counts if n in found), state])
    states, end = chart.read(path)
    diverged_at, chance = None if are_gone is None else count / size, chart.chance(path)[:-1]
    return Trajectory(
        states[:-1], diverged_at, end, are_gone, method="analytic", chance=chance
    ), count


def _continued(model: Model, first: Trajectory, counts: np.ndarray, share: float) -> Trajectory:
    """With the ODE from the `first` one's end, which is at `counts[0]`."""
    later, places = np.unique(counts, return_inverse=True)
    rest = integrate_early_part(model, first.end, later / model.size, "auto", share, FiniteModalODE)
    early, places = first.states, places[1:][places[1:] < len(rest.states.Q)]
    if rest.states.exponents is not None:
        early = replace(early, exponents=np.zeros_like(early.Q))
    states = [*(early[i] for i in range(len(early.Q))), *(rest.states[i] for i in places)]
    chance = None if rest.chance is None else np.concatenate([first.chance, rest.chance[places]])
    return replace(rest, states=State.stack(states), chance=chance)


def _exact_pushes(model: Model, fixed: np.ndarray, start: State, budget: Budget) -> Pushes:
    pupils, between = pupils_of(model, fixed, start, budget), None
    averages = [next(ways_for(pupil, "auto")).build(Trial(FIRST_POINTS))[0] for pupil in pupils]
    if len(model.learners) > 1:
        between = CloudProducts(Gathering(model, pupils, fixed), count=FIRST_POINTS, seed=0)
    return Pushes(model, pupils, averages, between)
