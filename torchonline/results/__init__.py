"""Results, and the ways to look at them: datasets, plots, TensorBoard and the run's folder."""
