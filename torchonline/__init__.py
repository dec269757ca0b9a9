"""On-line learning in PyTorch: write a rule once, get its simulation and its theory."""

from . import theory
from ._support.old_pickles import keep_old_pickles as _keep_old_pickles
from ._support.version import __version__
from .dynamics.divergence import DivergenceWarning
from .models import Clusters, EnsembleTeachers, GaussianInputs, Student, Teacher, sgn
from .results.result import Result, load
from .rules import (
    DNP,
    SNP,
    AdaTron,
    Averaged,
    GradientRule,
    Hebbian,
    Momentum,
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
from .sweeps.sweep import sweep
from .training.callbacks import Callback
from .training.rule_report import check_rule
from .training.trainer import Trainer

_keep_old_pickles()

__all__ = [
    "DNP",
    "SNP",
    "AdaTron",
    "Averaged",
    "Callback",
    "Clusters",
    "DivergenceWarning",
    "EnsembleTeachers",
    "GaussianInputs",
    "GradientRule",
    "Hebbian",
    "Momentum",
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
