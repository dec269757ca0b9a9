"""The overlap engine as one fused CUDA kernel. Numba is imported only when a kernel is built."""
