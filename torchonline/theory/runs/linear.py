"""Recognises gradient descent on linear units, whose second moments close at any N."""

from ...dynamics.model import Model
from ...dynamics.variables import ONE_NETWORK_ERRORS, WATCHED_ERROR, Values, is_numerical_error
from ...rules import GradientRule
from ..averages.analytic import find_entry, has_own_loss, unwrapped

_QUADRATIC = {*ONE_NETWORK_ERRORS, "R", "Q", "R_matrix", "Q_matrix", "readout"}


def is_linear_descent(model: Model) -> bool:
    """Whether each example changes the rows by one linear map of themselves, plus noise.

    Several tutors, an ensemble, and momentum without batches are excluded. Each would add terms as
    large as the finite-size correction itself.
    """
    return not model.trains_readout and all(
        len(learner.turns) == 1
        and type(unwrapped(learner.lesson)[0]) is GradientRule
        and find_entry(learner.lesson) is not None
        and learner.student.activation == "linear"
        and learner.lesson.task.shown_count == 1
        and not learner.student.spherical
        and (not learner.momentum or model.batch_size > 1)
        for learner in model.learners
    )


def is_descent_on(model: Model, *activations: str) -> bool:
    """Whether every learner descends the squared loss on units with one of these activations."""
    return all(
        lesson.student.activation in activations
        and type(unwrapped(lesson)[0]) is GradientRule
        and not has_own_loss(lesson)
        for lesson in model.lessons
    )


def not_quadratic(model: Model, values: Values) -> list[str]:
    """The variables whose mean does not follow from the second moments of linear units."""
    is_linear = all(network.activation == "linear" for network in model.task.teachers)
    quadratic = _QUADRATIC | ({WATCHED_ERROR} if is_linear else set())
    return [x for x in values if x not in quadratic and not is_numerical_error(x, model.errors)]
