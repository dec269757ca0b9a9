"""The errors of several learners together: of their vote, and of their mean weights."""

import numpy as np

from .observables import Values, generalisation_error, mean_output_error
from .process import Process
from .state import State, dot, squares
from .vote import MOST_EXACT, majority_error


def voters_errors(process: Process, state: State, truth: np.ndarray) -> Values:
    networks = [process.learners[index].problem.student for index in process.voters]
    rows = [np.r_[process.rows_of(index)] for index in process.voters]
    readouts = [state.scalars[..., process.scalars_of(index)] for index in process.voters]
    teacher, first = process.problem.teacher, networks[0]
    if first.sign_outputs:
        values = _of_majority(state, np.array(rows), truth)
    else:
        voters = list(zip(networks, rows, readouts, strict=True))
        values = {"eps_vote": mean_output_error(voters, state, teacher, truth)}
    if all(network.is_like(first) for network in networks):
        mixing = np.zeros((first.units, process.rows))
        mixing[np.arange(first.units), np.array(rows)] = 1 / len(rows)
        mean = state.mixed(mixing, sum(readouts[1:], readouts[0]) / len(rows))
        values["eps_mean"] = generalisation_error(first, mean, teacher, truth)
    return values


def _of_majority(state: State, rows: np.ndarray, truth: np.ndarray) -> Values:
    """`rows` is `[voters, outputs]`."""
    own = rows.T
    products = state.gram[..., own[:, :, None], own[:, None, :]]
    overlaps = dot(state.coordinates[..., own, :], truth[..., None, :])
    lengths = np.broadcast_to(squares(truth), overlaps.shape[:-1])
    parts = majority_error(products, lengths, overlaps)
    chance, error = (np.ascontiguousarray(part).mean(-1) for part in parts)
    return {"eps_vote": chance} | ({"eps_vote_error": error} if len(rows) > MOST_EXACT else {})
