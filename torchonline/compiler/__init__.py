"""Traces a rule written in PyTorch to a `Program`, and compiles kernels to machine code.

`tracer.py` makes the program of `program.py`, once for each form of `forms.py`. It uses the
formulas in `operations.py`, `reductions.py` and `layers.py`, which compute with `symbols.py`.
`margins.py` and `proportions.py` prove things about a program.

Kernels are written with the values of `lanes.py` and the loops of `code.py`. `primitives.py` puts a
program inside a kernel, `cpu.py` and `cuda.py` compile it, and `checking.py` compares it with
torch.
"""

from .program import CannotCompile, Program
from .tracer import trace

__all__ = ["CannotCompile", "Program", "trace"]
