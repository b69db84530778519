"""The solvers, one algorithm a file, and the one loop that drives them all."""
