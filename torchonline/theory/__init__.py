"""Order-parameter theory for N → ∞: the ODE for any rule, and the papers' closed forms."""

from .budget import NoTheory
from .papers import hara, utsumi
from .questions import fixed_point, optimal_schedule, stability_limit
from .solve import solve

__all__ = [
    "NoTheory",
    "fixed_point",
    "hara",
    "optimal_schedule",
    "solve",
    "stability_limit",
    "utsumi",
]
