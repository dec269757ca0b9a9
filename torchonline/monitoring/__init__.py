"""Watching a run: callbacks, the progress bar, TensorBoard and the run's folder."""
