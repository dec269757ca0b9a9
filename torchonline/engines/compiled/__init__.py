"""The compiled back end: each engine's loop as a kernel, with the traced process inlined."""
