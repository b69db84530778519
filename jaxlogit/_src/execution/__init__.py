"""The two ways to run one algorithm: as Python around small compiled kernels, or traced whole."""
