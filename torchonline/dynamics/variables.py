"""The name and the dimensions of every variable of a result."""

import re
from collections.abc import Container, Iterable, Mapping
from typing import Any

import numpy as np

Values = dict[str, np.ndarray]  # variables by name

THEORY_SUFFIX = "_theory"  # of a variable's second column in a table
STD_SUFFIX = "_std"  # of the theory's standard deviation of a variable
ERROR_SUFFIX = "_error"  # of a variable's numerical error
BUILT_IN_ERROR = "eps"  # the name of the error function behind eps_g, eps_test and so on

# The variables that each error function gives, by the ends of their names. Here and below, a value
# has the dimensions after `replica` and `t`. Where there are several learners, `learner` is first.
_ERRORS_OF_EACH_LEARNER = {
    "": (),
    "_test": (),
    "_train": (),
    "_average": (),
    "_watch": ("watched",),
}
_ERRORS_OF_THE_GROUP: dict[str, tuple[str, ...]] = {"_vote": (), "_mean": ()}


def error_name(function: str, ending: str = "") -> str:
    """The variable that an error function gives: "eps" gives eps_g, and with "_vote" eps_vote."""
    return "eps_g" if (function, ending) == (BUILT_IN_ERROR, "") else function + ending


def _built_in_errors(*endings: str) -> tuple[str, ...]:
    return tuple(error_name(BUILT_IN_ERROR, ending) for ending in endings)


COUNTED_ERRORS = _built_in_errors("_test", "_train")  # which take the place of a missing eps_g
OTHER_ERRORS = _built_in_errors("_vote", "_mean", "_average")  # to be compared with eps_g
# The errors of a single network against the truth: with its own, its averaged or the mean weights.
ONE_NETWORK_ERRORS = _built_in_errors("", "_average", "_mean")
WATCHED_ERROR = error_name(BUILT_IN_ERROR, "_watch")


def _error_variables(
    functions: Iterable[str], endings: Mapping[str, tuple[str, ...]]
) -> dict[str, tuple[str, ...]]:
    return {
        error_name(function, ending) + suffix: dimensions
        for function in functions
        for suffix in ("", ERROR_SUFFIX)
        for ending, dimensions in endings.items()
    }


_OF_EACH_LEARNER = _error_variables([BUILT_IN_ERROR], _ERRORS_OF_EACH_LEARNER) | {
    "R_J": (),
    "R": (),
    "Q": (),
    "l": (),
    "R_matrix": ("unit", "teacher_unit"),
    "Q_matrix": ("unit", "other_unit"),
    "R_BJ": ("member",),
    "readout": ("unit",),
    "rule_state": (),  # and one for each axis of the state
}
HEAD_DIMENSION = "parameter"
LEARNER_DIMENSIONS = ("learner", "other_learner")
_OF_THE_GROUP = _error_variables([BUILT_IN_ERROR], _ERRORS_OF_THE_GROUP)
VARIABLES = _OF_EACH_LEARNER | _OF_THE_GROUP | {"cosine_between": LEARNER_DIMENSIONS}
_DIMENSIONS = frozenset(("t", "replica")).union(*VARIABLES.values())


def names_made_from(function: str) -> list[str]:
    """Every variable that the error function of this name may give, its own name first."""
    names = _error_variables([function], _ERRORS_OF_EACH_LEARNER | _ERRORS_OF_THE_GROUP)
    return [function, *(x for x in names if x != function), *(x + STD_SUFFIX for x in names)]


def is_per_learner(name: str, errors: Iterable[str] = ()) -> bool:
    """Whether each learner has its own variable of this name. `errors` names the user's errors."""
    own = _error_variables(errors, _ERRORS_OF_EACH_LEARNER)
    return any(x in _OF_EACH_LEARNER or x in own for x in (name, name.removesuffix(STD_SUFFIX)))


def is_of_voters(name: str, errors: Iterable[str] = ()) -> bool:
    return name in _error_variables([BUILT_IN_ERROR, *errors], _ERRORS_OF_THE_GROUP)


def error_variables(errors: Iterable[str] = ()) -> list[str]:
    """The variables that are means of the built-in error function or of the user's `errors`."""
    endings = _ERRORS_OF_EACH_LEARNER | _ERRORS_OF_THE_GROUP
    return [error_name(name, ending) for name in (BUILT_IN_ERROR, *errors) for ending in endings]


def user_error_variables(errors: Iterable[str]) -> list[str]:
    """The variables that are means of the user's `errors`."""
    return [name for name in error_variables(errors) if not is_built_in(name)]


def is_numerical_error(name: str, errors: Iterable[str] = ()) -> bool:
    """Whether this is `eps_g_error` or its like, which describes a number and not a run."""
    stem = name.removesuffix(ERROR_SUFFIX)
    return stem != name and stem in error_variables(errors)


def is_built_in(name: str) -> bool:
    """Whether a variable or a dimension has this name. Any other variable is the user's."""
    is_variable = name.removesuffix(STD_SUFFIX) in VARIABLES
    return is_variable or name in _DIMENSIONS or bool(re.fullmatch(r"rule_state_\d+", name))


def extra_dimensions(
    name: str, count: int, has_learners: bool = False, has_head: bool = False
) -> tuple[str, ...]:
    """The dimensions of a variable after `replica` and `t`, of which it has at most `count`.

    `has_head` says that a student has a head, whose readout does not run over its units.
    """
    if not is_built_in(name):  # only an error function's variables have any
        return (*["learner"] * has_learners, *["watched"] * ("_watch" in name))[: max(count, 0)]
    first = ("learner",) if has_learners and is_per_learner(name) else ()
    if name.removesuffix(STD_SUFFIX) == "rule_state":
        return (*first, *(f"rule_state_{axis}" for axis in range(count - len(first))))
    if name.removesuffix(STD_SUFFIX) == "readout" and has_head:
        return (*first, HEAD_DIMENSION)
    return (*first, *VARIABLES.get(name.removesuffix(STD_SUFFIX), ()))


def check_storable_name(what: str, name: str) -> None:
    """Refuse a name along a dimension that a result's file or TensorBoard would fail to store."""
    if re.search("[\0\ud800-\udfff]", name):
        raise ValueError(
            f"{what} has the name {name!a}, but netCDF cannot store a NUL or a lone surrogate. "
            "Choose another."
        )


def free_name(name: str, taken: Container[object]) -> str:
    """The name, with underscores added until it is not taken, as by one of a sweep's keys."""
    while name in taken:
        name += "_"
    return name


def any_student_has_head(settings: Mapping[str, Any]) -> bool:
    """Whether one of the students of the fit with these settings has a head."""
    return any(f"{student_key(name)}.head" in settings for name in settings.get("learners", [None]))


def student_key(learner: str | None) -> str:
    """What a learner's keys start with in a fit's settings. None is a student without a name."""
    return "student" if learner is None else f"student[{learner!r}]"
