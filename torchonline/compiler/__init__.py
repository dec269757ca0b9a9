"""From a law written in PyTorch to a program of primitive operations, and on to machine code."""

from .program import CannotCompile, Program
from .tracer import trace

__all__ = ["CannotCompile", "Program", "trace"]
