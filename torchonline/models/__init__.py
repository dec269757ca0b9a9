"""Teachers, students and inputs."""

from .activations import sgn
from .clusters import Clusters
from .covariance import GaussianInputs
from .ensemble import EnsembleTeachers
from .student import Student
from .teacher import Teacher

__all__ = ["Clusters", "EnsembleTeachers", "GaussianInputs", "Student", "Teacher", "sgn"]
