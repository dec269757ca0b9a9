"""Order-parameter theory for N → ∞: the ODE for any rule, and the papers' closed forms."""

from .papers import hara, utsumi
from .solution import solve

__all__ = ["hara", "solve", "utsumi"]
