"""Whether a problem is solved, or has no optimum."""
