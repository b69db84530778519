"""The vocabulary that every layer uses: arrays, links, models and results."""
