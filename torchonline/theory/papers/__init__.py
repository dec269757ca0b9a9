"""The closed forms of the two papers."""
