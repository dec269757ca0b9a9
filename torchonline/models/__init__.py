"""Teachers and students."""

from .activations import sgn
from .ensemble import EnsembleTeachers
from .student import Student
from .teacher import Teacher

__all__ = ["EnsembleTeachers", "Student", "Teacher", "sgn"]
