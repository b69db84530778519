"""The derivative of a fit: of its optimum, or of its steps."""
