"""A whole fit as a traceable function, and its derivative."""
