"""The compiled back end: each engine's loop as a kernel, with the model's program inside it.

A *kernel* is a Python function that writes machine code when it is run: see `compiler/code.py`.
"""
