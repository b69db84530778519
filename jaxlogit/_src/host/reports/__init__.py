"""Warnings and errors that explain the status of a fit, and the progress bar."""
