"""A whole fit: which solvers run in turn, and the rounding of their answer."""
