"""Order-parameter theory for N → ∞: the ODE for any rule, and the papers' closed forms."""

from .analysis.fixed_point import fixed_point
from .analysis.rates import rates
from .analysis.schedule import optimal_schedule
from .analysis.stability import stability_limit
from .budget import NoTheory
from .papers import hara, utsumi
from .solve import solve

__all__ = [
    "NoTheory",
    "fixed_point",
    "hara",
    "optimal_schedule",
    "rates",
    "solve",
    "stability_limit",
    "utsumi",
]
