"""The implementation of `jaxlogit.metrics`."""
