"""Traces a rule written in PyTorch to a `Program`, and compiles kernels to machine code.

`tracer.py` makes the program, from the formulas in `operations.py`, `reductions.py` and
`layers.py`. `margins.py` and `proportions.py` prove things about it. `code.py` is what kernels are
written with, `primitives.py` puts a program inside one, and `cpu.py` and `cuda.py` compile them.
"""

from .program import CannotCompile, Program
from .tracer import trace

__all__ = ["CannotCompile", "Program", "trace"]
