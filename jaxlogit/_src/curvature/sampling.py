"""A sample of rows that stands in for all of them in a Hessian.

A uniform sample misses rare dummies and wild cells. Here a row's chance grows with its share of
each column's sum of squares, so every column is covered.
"""

import jax.numpy as jnp
from jax import Array

from jaxlogit._src.basics.arrays import divide
from jaxlogit._src.design import Design, pilot_rows


def row_importance(design: Design, weights: Array, size: int) -> Array:
    """How much each row says about some column, with 1 for a typical row."""
    rows = pilot_rows(design.n_rows)
    pilot = divide(weights[rows], weights[rows].sum())
    mean_square = design.take(rows).moments(pilot)[1]
    # A row with a value in a column that the pilot saw empty gets the largest importance.
    share = design.squared_lengths(jnp.maximum(mean_square, 1e-12) ** -0.5) / design.width
    return jnp.clip(share, 0.1, 8 * design.n_rows / size)


def draw_rows(mass: Array, size: int) -> tuple[Array, Array]:
    """Up to `size` distinct rows, with chances in proportion to `mass`, and 1 over each chance.

    The draw is systematic, so it needs no key. Unused places have a factor of 0.
    """
    # Whole numbers keep the running total exact over millions of rows.
    unit = 2**30 // (size + 1)
    chance = jnp.minimum(1, size * divide(mass, mass.sum()))
    tickets = jnp.round(chance * unit).astype(jnp.int32)
    running = jnp.cumsum(tickets)
    marks = jnp.arange(size, dtype=jnp.int32) * unit + unit // 2
    rows = jnp.minimum(jnp.searchsorted(running, marks, side="right"), len(mass) - 1)
    return rows, jnp.where(marks < running[-1], divide(unit, tickets[rows].astype(mass.dtype)), 0)
