"""`python -m experiments.benchmarks` prints every table of the performance page."""
