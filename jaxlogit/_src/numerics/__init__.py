"""Array operations, factorizations, conjugate gradients and products with X. None knows a loss."""
