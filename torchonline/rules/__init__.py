"""Learning rules, and the signals that they read."""

from .base import EpisodeRule, Rule, StatefulRule, WeightRule
from .followers import Averaged, Momentum
from .gradient import GradientRule, TorchOptimizer
from .optimal import OptimalRule
from .perturbation import DNP, SNP, WeightPerturbation
from .sign_rules import AdaTron, Hebbian, PerceptronRule
from .signals import Signals
from .wrappers import Scheduled, WeightDecay

__all__ = [
    "DNP",
    "SNP",
    "AdaTron",
    "Averaged",
    "EpisodeRule",
    "GradientRule",
    "Hebbian",
    "Momentum",
    "OptimalRule",
    "PerceptronRule",
    "Rule",
    "Scheduled",
    "Signals",
    "StatefulRule",
    "TorchOptimizer",
    "WeightDecay",
    "WeightPerturbation",
    "WeightRule",
]
