"""Array operations, factorizations and conjugate gradients, which know nothing of a fit."""
