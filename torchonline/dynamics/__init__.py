"""The model of learning, the state that it moves, and what is measured of that state."""
