"""Known results for the other built-in rules."""
