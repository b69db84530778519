"""A status becomes a warning or an error, and progress becomes a bar."""
