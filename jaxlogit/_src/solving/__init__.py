"""From an objective to its optimum, the proof of it, and its derivative."""
