"""Order-parameter theory for N → ∞: the ODE for any rule, and the papers' closed forms."""

from .budget import NoTheory
from .papers import hara, utsumi
from .solve import solve

__all__ = ["NoTheory", "hara", "solve", "utsumi"]
