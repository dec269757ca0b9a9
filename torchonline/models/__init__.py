"""Teachers, students and inputs."""

from .activations import sgn
from .clusters import Clusters
from .covariance import GaussianInputs
from .ensemble import EnsembleTeachers
from .heads import Bias
from .sets import Data, TrainingSet
from .student import Student
from .teacher import Teacher

__all__ = [
    "Bias",
    "Clusters",
    "Data",
    "EnsembleTeachers",
    "GaussianInputs",
    "Student",
    "Teacher",
    "TrainingSet",
    "sgn",
]
