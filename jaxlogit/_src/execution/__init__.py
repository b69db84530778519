"""How a fit is run: its primitive, its launches, the evaluator that starts them, and the caches."""
