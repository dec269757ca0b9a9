"""Random combinations of features have the statistics of a plain NumPy simulator.

N is small, so that a slip of order 1/N shows. For a longer search, ask for more
combinations.
"""

import experiment
import numpy as np
import pytest
from features import OPTIONS, combinations
from scipy.stats import norm

COMBINATIONS = list(combinations(28))
COUNT = len(COMBINATIONS)
# The chance that a correct library fails anywhere here, for new random numbers. It is that of one
# comparison with a tolerance of 4 standard errors.
FALSE_ALARM = 2 * norm.sf(4)


def test_every_option_is_drawn():
    wanted = {(feature, option) for feature, options, _ in OPTIONS for option in options}
    assert not wanted - {pair for c in COMBINATIONS for pair in vars(c).items()}
    for engine in ("overlap", "weights"):
        compiled = {c.task for c in COMBINATIONS if c.path == (engine, "compiled")}
        assert compiled >= {c.task for c in COMBINATIONS} - {"large ensemble"}
    for feature in ("is_adaptive", "reads_overlaps", "mixes", "drops_out", "episode"):
        assert len({c.path for c in COMBINATIONS if getattr(c, feature)}) == 4, feature


def gaps(ours, theirs):
    """Between the means of two samples, in standard errors. The floor is for rounding."""
    error = np.sqrt((ours.var(0) + theirs.var(0)) / len(ours))
    return np.ravel(abs(ours.mean(0) - theirs.mean(0)) / (error + 1e-9))


def comparisons(c, simulation, measured):
    """What is compared, and the gap of each of its entries."""
    for index, point in enumerate(measured):
        now = simulation.isel(t=index)
        for (variable, learner), plain in point.items():
            if variable == "counted":
                variable = "eps_train" if c.inputs == "data" else "eps_test"
            found = now[variable]
            found = found.sel(learner=learner) if learner and c.learners > 1 else found
            found = found.values[tuple(map(slice, plain.shape))]  # without a wider one's padding
            name = f"{variable} of {learner} at t = {now.t.item():g}"
            assert found.shape == plain.shape, name
            ours, theirs = found.mean(0), plain.mean(0)
            yield f"the mean {name}: {ours.tolist()} for {theirs.tolist()}", gaps(found, plain)
            if not variable.startswith("eps"):  # a counted error has its inputs' scatter too
                centre = (ours + theirs) / 2
                yield f"the scatter in {name}", gaps(abs(found - centre), abs(plain - centre))


@pytest.mark.filterwarnings("ignore:The result has NaN for eps_g.*binary inputs")
@pytest.mark.parametrize("number", range(COUNT))
def test_the_library_agrees_with_the_plain_simulator(number):
    c = COMBINATIONS[number]
    result, measured = experiment.run(c, seed=number)
    assert (result.engine, result.backend) == c.path
    found = dict(comparisons(c, result.simulation, measured))
    bound = norm.isf(FALSE_ALARM / 2 / COUNT / sum(map(len, found.values())))
    beyond = [f"{name} ({gap.max():.1f})" for name, gap in found.items() if not gap.max() < bound]
    assert not beyond, f"More than {bound:.1f} standard errors for {c}:\n" + "\n".join(beyond)
