"""The host boundary: what users hold becomes arrays, and a status becomes words."""
