"""Gradient descent on linear units, whose second moments close at any N."""

from ...dynamics.observables import Values
from ...dynamics.process import Process
from ...rules import GradientRule
from ..averages.analytic import find_entry, unwrapped

_QUADRATIC = {"eps_g", "eps_average", "eps_mean", "R", "Q", "R_matrix", "Q_matrix", "readout"}


def is_linear_descent(process: Process) -> bool:
    """Whether each example changes the rows by one linear map of themselves, plus noise.

    Turns, members and a velocity's own steps would add terms of the size of the one in question.
    """
    return not process.trains_readout and all(
        len(learner.lessons) == 1
        and type(unwrapped(learner.law)[0]) is GradientRule
        and find_entry(learner.law) is not None
        and learner.problem.student.activation == "linear"
        and learner.law.problem.shown_count == 1
        and not learner.problem.spherical
        and (not learner.beta or process.batch_size > 1)
        for learner in process.learners
    )


def is_descent_on(process: Process, *activations: str) -> bool:
    return all(
        law.problem.student.activation in activations and type(unwrapped(law)[0]) is GradientRule
        for law in process.laws
    )


def not_quadratic(process: Process, values: Values) -> list[str]:
    """The variables whose mean does not follow from the second moments of linear units."""
    problem = process.problem
    teachers = [problem.teacher, *(network for network, _ in problem.watched.values())]
    is_linear = all(network.activation == "linear" for network in teachers)
    return [x for x in values if x not in _QUADRATIC and not (x == "eps_watch" and is_linear)]
