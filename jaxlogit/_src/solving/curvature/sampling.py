"""A sample of rows whose Hessian approximates that of all.

A uniform sample misses rare dummies and outliers. Here a row's chance grows with its share of
each column's sum of squares, so every column is covered.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlogit._src.execution.control import largest_over_sharers
from jaxlogit._src.numerics.arrays import divide, pick
from jaxlogit._src.numerics.matrices.staging import pilot_rows
from jaxlogit._src.problem.objective import Objective


class Sample(NamedTuple):
    """A sample without replacement. Only its unused places may repeat a row."""

    rows: Array
    stands_for: Array
    """1 over each row's chance, and 0 at an unused place."""


def draw_sample(objective: Objective, size: int) -> Sample:
    """Lanes that share X get one sample. The draw is systematic, so it needs no key."""
    design, pilot = objective.design, pilot_rows(objective.design.n_rows)
    weights = largest_over_sharers(jnp.nan_to_num(objective.rows.weights), design.matrix.X)
    total, _, squares = design.take(pilot).moments(pick(weights, pilot))
    # A row with a value in a column that the pilot saw empty gets the largest size.
    units = lax.rsqrt(jnp.maximum(divide(squares, total), 1e-12) * design.width)
    # A typical row has a size of 1, and none should take more than a few places.
    mass = weights * (
        1 + jnp.minimum(design.matrix.squared_lengths(units), 8 * len(weights) / size)
    )
    # Whole numbers keep the running total exact over millions of rows.
    unit = 2**30 // (size + 1)
    tickets = jnp.minimum(unit, mass * divide(size * unit, mass.sum())).round().astype(np.int32)
    running = jnp.cumsum(tickets, dtype=np.int32)
    marks = np.arange(size, dtype=np.int32) * unit + unit // 2
    rows = jnp.minimum(jnp.searchsorted(running, marks, side="right"), len(mass) - 1)
    return Sample(rows, jnp.where(marks < running[-1], divide(unit, 1.0 * pick(tickets, rows)), 0))
