"""What runs in Python around a fit: users' data becomes arrays, and a status becomes words."""
