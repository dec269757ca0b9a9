"""The error of a majority of classifiers that may change their answers at any fields."""

from collections.abc import Sequence

import numpy as np
import scipy  # which loads scipy.special only when that is used

from .._support.gaussian.adaptive import Unresolved
from .._support.gaussian.responses import steps_of, unknown
from .network import Network
from .vote import correlations, root, sampled_mean, sobol_points

_MOST_JUMPS = 512  # of all the networks together


def step_majority_error(networks: Sequence[Network], gram: np.ndarray) -> np.ndarray:
    """`[2, ...]`: the chance and its error. The teacher comes first, in `gram` too.

    It is exact along one direction of the input, and a mean over fixed Sobol points across it.
    """
    found = np.full((2, *gram.shape[:-2]), np.nan)
    for index in np.ndindex(gram.shape[:-2]):
        if np.isfinite(gram[index]).all():
            try:
                found[:, *index] = _of_one_state(networks, gram[index])
            except Unresolved as error:
                unknown(str(error))
    return found


def _of_one_state(networks: Sequence[Network], gram: np.ndarray) -> tuple[float, float]:
    lengths = np.sqrt(np.maximum(gram.diagonal(), 0))
    steps = [steps_of(x.curve, length) for x, length in zip(networks, lengths, strict=True)]
    if sum(len(places) for places, _ in steps) > _MOST_JUMPS:
        raise Unresolved(f"the voters and the teacher have more than {_MOST_JUMPS} jumps there")
    rows, points = root(correlations(gram[None]))[0], sobol_points(len(gram) - 1)[0]
    slopes = rows.sum(-1) / len(rows) ** 0.5
    slopes[abs(slopes) < 1e-16] = 1e-16
    # Along each line: the answers at its start, and where and by how much they change.
    crossings, changes, first = [], [], np.zeros(2)
    for k, (network, (places, values)) in enumerate(zip(networks, steps, strict=True)):
        side, values = np.array([k == 0, k > 0]), (network.gain * values).round()
        crossings.append((places - (points @ rows[k])[:, None]) / slopes[k])
        changes.append(np.outer(side, np.diff(values) * np.sign(slopes[k])))
        first += side * values[0 if slopes[k] > 0 else -1]
    along = np.hstack(crossings)
    order = np.argsort(along)
    label, votes = (
        start + np.pad(change[order].cumsum(1), ((0, 0), (1, 0)))
        for start, change in zip(first, np.hstack(changes), strict=True)
    )
    ends = scipy.special.ndtr(np.take_along_axis(along, order, 1))
    chances = (np.diff(ends, prepend=0, append=1) * (1 - label * np.sign(votes))).sum(1) / 2
    return sampled_mean(chances, chances.max() / len(chances))
