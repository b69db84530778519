"""Checking users' arguments, and converting frames, lists and sparse matrices to arrays."""
