"""The demo, the benchmark and worked experiments; not part of the installed package."""
