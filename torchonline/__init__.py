"""On-line learning in PyTorch: write a rule once, get its simulation and its theory."""

from .models import EnsembleTeachers, Student, Teacher, sgn
from .order_parameters import DivergenceWarning
from .rules import (
    DNP,
    SNP,
    AdaTron,
    GradientRule,
    Hebbian,
    OptimalRule,
    PerceptronRule,
    Rule,
    Scheduled,
    Signals,
    StatefulRule,
    TorchOptimizer,
    WeightDecay,
    WeightPerturbation,
    WeightRule,
)
from .version import __version__

__all__ = [
    "DNP",
    "SNP",
    "AdaTron",
    "DivergenceWarning",
    "EnsembleTeachers",
    "GradientRule",
    "Hebbian",
    "OptimalRule",
    "PerceptronRule",
    "Rule",
    "Scheduled",
    "Signals",
    "StatefulRule",
    "Student",
    "Teacher",
    "TorchOptimizer",
    "WeightDecay",
    "WeightPerturbation",
    "WeightRule",
    "__version__",
    "sgn",
]
