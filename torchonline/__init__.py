"""On-line learning in PyTorch: write a rule once, get its simulation and its theory."""

import sys as _sys

from . import theory
from ._support.version import __version__
from .dynamics.divergence import DivergenceWarning
from .models import (
    Bias,
    Clusters,
    Data,
    EnsembleTeachers,
    GaussianInputs,
    Student,
    Teacher,
    TrainingSet,
    sgn,
)
from .results.result import Result, load
from .rules import (
    DNP,
    SNP,
    AdaTron,
    Averaged,
    EpisodeRule,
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
from .sweeps.scan import scan
from .sweeps.sweep import sweep
from .training.callbacks import Callback
from .training.rule_report import check_rule
from .training.trainer import Trainer

# The pickles of version 0.1 look for these two classes where they were then.
_sys.modules["torchonline.result"] = _sys.modules[Result.__module__]
vars(_sys.modules["torchonline.rules.sign_rules"])["OptimalRule"] = OptimalRule

__all__ = [
    "DNP",
    "SNP",
    "AdaTron",
    "Averaged",
    "Bias",
    "Callback",
    "Clusters",
    "Data",
    "DivergenceWarning",
    "EnsembleTeachers",
    "EpisodeRule",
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
    "TrainingSet",
    "WeightDecay",
    "WeightPerturbation",
    "WeightRule",
    "__version__",
    "check_rule",
    "load",
    "scan",
    "sgn",
    "sweep",
    "theory",
]
