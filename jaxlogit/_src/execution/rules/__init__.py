"""How NumPy computes each primitive that is simple and common.

A missing rule costs only a small compilation, but a wrong one costs an answer. Each gives XLA's
values up to rounding, to the sign of a zero, and to subnormal numbers, which XLA takes for zero.
"""

from jaxlogit._src.execution.rules import elementwise, indexing, products, reductions, shapes
from jaxlogit._src.execution.rules.table import RULES, for_equation, is_key, knows_dtype

__all__ = [
    "RULES",
    "elementwise",
    "for_equation",
    "indexing",
    "is_key",
    "knows_dtype",
    "products",
    "reductions",
    "shapes",
]
