"""From a rule written in PyTorch to the source of a function on numbered slots."""

from .program import CannotLower, Frame, Program
from .tracer import lower

__all__ = ["CannotLower", "Frame", "Program", "lower"]
