"""The name and the dimensions of every variable of a result."""

import re
from collections.abc import Container

import numpy as np

Values = dict[str, np.ndarray]  # variables by name

# The dimensions after `replica` and `t`. Where there are several learners, `learner` comes first.
_OF_EACH_LEARNER: dict[str, tuple[str, ...]] = {
    "eps_g": (),
    "eps_test": (),
    "eps_train": (),
    "eps_average": (),
    "eps_watch": ("watched",),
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
LEARNER_DIMENSIONS = ("learner", "other_learner")
_OF_THE_GROUP: dict[str, tuple[str, ...]] = {
    "eps_vote": (),
    "eps_vote_error": (),
    "eps_mean": (),
    "cosine_between": LEARNER_DIMENSIONS,
}
VARIABLES = _OF_EACH_LEARNER | _OF_THE_GROUP
_DIMENSIONS = frozenset(("t", "replica")).union(*VARIABLES.values())
THEORY_SUFFIX = "_theory"  # of a variable's second column in a table
SPREAD_SUFFIX = "_std"  # of the theory's standard deviation of a variable


def is_per_learner(name: str) -> bool:
    return name.removesuffix(SPREAD_SUFFIX) in _OF_EACH_LEARNER


def is_built_in(name: str) -> bool:
    """Whether a variable or a dimension has this name. Any other variable is an observable."""
    is_variable = name.removesuffix(SPREAD_SUFFIX) in VARIABLES
    return is_variable or name in _DIMENSIONS or bool(re.fullmatch(r"rule_state_\d+", name))


def extra_dimensions(name: str, count: int, has_learners: bool = False) -> tuple[str, ...]:
    """The dimensions of a variable after `replica` and `t`, of which it has at most `count`."""
    first = ("learner",) if has_learners and is_per_learner(name) else ()
    if name.removesuffix(SPREAD_SUFFIX) == "rule_state":
        return (*first, *(f"rule_state_{axis}" for axis in range(count - len(first))))
    return (*first, *VARIABLES.get(name.removesuffix(SPREAD_SUFFIX), ()))


def check_label(what: str, name: str) -> None:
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


def student_key(learner: str | None) -> str:
    """What a learner's keys start with in a fit's settings. None is a student without a name."""
    return "student" if learner is None else f"student[{learner!r}]"
