"""The mean of each error function over the inputs: `eps_g`, and those of the user's `errors`.

The built-in function has formulas, in `errors.py`, where no network has a head of the user's.
Every other mean is integrated, by `integrals/`.
"""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from .._support.reproducibility import plain_torch
from .errors import cluster_error, generalisation_error
from .integrals.means import ErrorIntegral, Sampling
from .model import Model
from .network import Network, are_classifiers
from .scoring import error_functions
from .state import State, gram
from .task import Task
from .variables import BUILT_IN_ERROR, ERROR_SUFFIX, Values, error_name

_integrals: WeakKeyDictionary[Task, dict[Any, ErrorIntegral]] = WeakKeyDictionary()


def integrates_eps_g(model: Model) -> bool:
    """Whether a student or a teacher has a head, which leaves eps_g without a formula."""
    return any(network.has_head for network in model.networks)


def integrates_errors(model: Model) -> bool:
    """Whether some mean is integrated, and so depends on the `Sampling`."""
    return bool(model.errors) or integrates_eps_g(model)


def mean_errors(
    model: Model,
    ending: str,
    students: Sequence[Network],
    state: State,
    rows: np.ndarray,
    sampling: Sampling,
    watched: str | None = None,
    formula: Callable[[], Values] | None = None,
) -> Values:
    """The variables with this `ending`, and the numerical errors of those that are integrated.

    Args:
        students: one student, or the voters. `state` has their rows and their readouts.
        rows: the coordinates of the truth, of the `watched` teacher, or of the clusters' means.
        formula: gives the built-in error of voters.
    """
    task, mixture, values = model.task, model.inputs.mixture, {}
    teacher, own = (task.teacher, task.truth_rows) if watched is None else task.watched[watched]
    classifies = are_classifiers(teacher, *students)
    functions, name = error_functions(model.errors, classifies), error_name(BUILT_IN_ERROR, ending)
    if not any(network.has_head for network in (teacher, *students)):
        del functions[BUILT_IN_ERROR]
        if formula is not None:
            values = formula()
        elif mixture is not None:
            values[name] = cluster_error(students[0], state, mixture, rows, classifies)
        else:
            values[name] = generalisation_error(students[0], state, teacher, rows)
        if integrates_eps_g(model):  # then the other learners or teachers have a numerical error
            values.setdefault(name + ERROR_SUFFIX, 0 * values[name])
    for stem, function in functions.items():
        known, key = _integrals.setdefault(task, {}), (id(function), teacher, *students)
        with plain_torch():
            if key not in known:
                overlaps = gram(task.teacher_coordinates[own], task.teacher_coordinates[own])
                known[key] = ErrorIntegral(function, students, teacher, overlaps, mixture)
            name = error_name(stem, ending)
            values[name], values[name + ERROR_SUFFIX] = known[key](name, state, rows, sampling)
    return values
