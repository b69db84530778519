"""How a fit becomes compiled code: its primitive, its launches, and the caches that hold them."""
