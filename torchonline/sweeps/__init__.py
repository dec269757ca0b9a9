"""The parts of `sweep`: its grid, one point's work, the executors, and its folder."""
