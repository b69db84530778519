"""Time to "solved", jaxlogit beside its peers: `python -m experiments.bench --help`."""
