"""Seeded awkward problems, fitted in every way and judged in float64. `make fuzz` runs them all."""
