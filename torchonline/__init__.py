"""On-line learning in PyTorch: write a rule once, get its simulation and its theory."""

from . import theory
from .models import EnsembleTeachers, Student, Teacher, sgn
from .monitoring.callbacks import Callback
from .order_parameters import DivergenceWarning
from .result import Result, load
from .rule_report import check_rule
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
from .sweep import sweep
from .trainer import Trainer
from .version import __version__

__all__ = [
    "DNP",
    "SNP",
    "AdaTron",
    "Callback",
    "DivergenceWarning",
    "EnsembleTeachers",
    "GradientRule",
    "Hebbian",
    "OptimalRule",
    "PerceptronRule",
    "Result",
    "Rule",
    "Scheduled",
    "Signals",
    "StatefulRule",
    "Student",
    "Teacher",
    "TorchOptimizer",
    "Trainer",
    "WeightDecay",
    "WeightPerturbation",
    "WeightRule",
    "__version__",
    "check_rule",
    "load",
    "sgn",
    "sweep",
    "theory",
]
