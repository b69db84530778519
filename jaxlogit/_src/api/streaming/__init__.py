"""Fits of data that is read chunk by chunk, in memory that does not grow with the rows.

A stream is one more source of passes for the solver of `fit`: its rows are `Deferred`.
"""
