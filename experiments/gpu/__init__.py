"""Experiments that want a GPU. On a CPU they run scaled down."""
