"""The functions that Numba compiles. Importing them is slow, and a warm cache never does."""
