"""What `jaxlogit.metrics` is made of."""
