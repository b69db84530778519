"""Preconditioners, one kind a file.

Each approximates the Hessian for a solver's steps, and for the check that a problem is solved.
"""
