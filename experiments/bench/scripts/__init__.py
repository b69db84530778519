"""What the fresh processes run: a module for each row, and in it a function for each contender.

A function imports its own libraries, so that no process pays for another contender's.
"""
