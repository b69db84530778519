"""The penalties and bounds on the coefficients."""
