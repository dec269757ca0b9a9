"""Numeric theory."""

from .course import Course, Trajectory
from .flow import NoTheory


def converge(course: Course) -> tuple[Trajectory, float]:
    raise NoTheory("there are no analytic averages for this rule")
