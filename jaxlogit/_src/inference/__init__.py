"""Standard errors, tests and diagnostics of an unpenalized fit."""
