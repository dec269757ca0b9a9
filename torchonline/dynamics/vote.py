"""The errors of several learners together: of their vote, and of their mean weights."""

from dataclasses import replace

import numpy as np

from .errors import generalisation_error, mean_output_error, with_teacher
from .integrals.means import Sampling
from .majority import MOST_EXACT, majority_error, step_majority_error
from .mean_errors import mean_errors
from .model import Model
from .network import Network, are_classifiers
from .state import State
from .variables import Values


def voters_errors(model: Model, state: State, truth: np.ndarray, sampling: Sampling) -> Values:
    networks = [model.learners[index].student for index in model.voters]
    rows = [np.r_[model.rows_of(index)] for index in model.voters]
    readouts = [state.scalars[..., model.readout_of(index)] for index in model.voters]
    teacher, first, own = model.task.teacher, networks[0], np.concatenate(rows)

    def by_formula() -> Values:
        if are_classifiers(teacher, *networks):
            return _of_majority(networks, rows, state, teacher, truth)
        voters = list(zip(networks, rows, readouts, strict=True))
        return {"eps_vote": mean_output_error(voters, state, teacher, truth)}

    scatter, scalars = state.scatter[..., own[:, None], own], np.concatenate(readouts, -1)
    together = State(state.coordinates[..., own, :], scatter, scalars)
    values = mean_errors(model, "_vote", networks, together, truth, sampling, formula=by_formula)
    if all(network.is_like(first) for network in networks):
        mixing = np.zeros((first.units, model.rows))
        mixing[np.arange(first.units), np.array(rows)] = 1 / len(rows)
        mean = state.mixed(mixing, sum(readouts[1:], readouts[0]) / len(rows))
        values |= mean_errors(model, "_mean", [first], mean, truth, sampling)
    return values


def _of_majority(
    voters: list[Network], rows: list[np.ndarray], state: State, teacher: Network, truth: np.ndarray
) -> Values:
    """The error of the voters' majority. `rows` has each voter's rows in `state`."""
    if len(voters) <= 2:  # to toss a coin at a tie is to ask one of them at random
        errors = [
            generalisation_error(x, _alone(x, state, own), teacher, truth)
            for x, own in zip(voters, rows, strict=True)
        ]
        return {"eps_vote": sum(errors[1:], errors[0]) / len(errors)}
    networks = [teacher, *voters]
    rows = [state.coordinates.shape[-2] + np.arange(teacher.units), *rows]
    own = np.array([x[n.answering_units] for n, x in zip(networks, rows, strict=True)]).T
    products = with_teacher(state, truth).gram[..., own[:, :, None], own[:, None, :]]
    are_signs = (polarities := np.array([network.polarity for network in networks])).all()
    if are_signs:
        gram = products * np.outer(polarities, polarities)
        parts = majority_error(gram[..., 1:, 1:], gram[..., 0, 0], gram[..., 0, 1:])
    else:
        parts = tuple(step_majority_error(networks, products))
    chance, error = (np.ascontiguousarray(part).mean(-1) for part in parts)
    is_exact = are_signs and len(voters) <= MOST_EXACT
    return {"eps_vote": chance} | ({} if is_exact else {"eps_vote_error": error})


def _alone(classifier: Network, state: State, rows: np.ndarray) -> State:
    """A classifier's part of the state. Its readout is fixed."""
    readout = np.empty(0) if classifier.readout is None else classifier.readout.cpu().numpy()
    scalars = np.broadcast_to(readout, (*state.scalars.shape[:-1], len(readout)))
    return replace(state.part(slice(rows[0], rows[-1] + 1), slice(0)), scalars=scalars)
