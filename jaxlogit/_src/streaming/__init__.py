"""Fits of data that is read chunk by chunk, in memory that does not grow with the rows.

The solvers, the driver and the stopping rule are those of `fit`. They run as a host loop, on an
objective whose every sum over rows is one pass over the chunks.
"""
