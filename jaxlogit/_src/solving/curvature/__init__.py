"""Stand-ins for the inverse Hessian, one kind a file.

Each preconditions a solver's steps, and the check that says whether a problem is solved.
"""
