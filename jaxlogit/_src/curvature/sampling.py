"""A sample of rows that stands in for all of them in a Hessian.

A uniform sample misses rare dummies and wild cells. Here a row's chance grows with its share of
each column's sum of squares, so every column is covered.
"""

import numpy as np
from jax import Array

from jaxlogit._src.basics.arrays import divide
from jaxlogit._src.execution.kernels import Found, cheap_kernel, cheap_row_map
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.execution.programs import Static
from jaxlogit._src.problem.objective import Objective


def row_importance(objective: Objective, size: int) -> Array:
    """For a sample of this `size`, in which no row should take more than a few places."""
    return _clip(objective.row_sizes, 0.1, 8 * objective.design.n_rows / size)


_clip = cheap_row_map(lambda a, low, high: xp.clip(a, low, high))


def draw_rows(mass: Array, size: int) -> tuple[Array, Array]:
    """Up to `size` distinct rows, with chances in proportion to `mass`, and 1 over each chance.

    The draw is systematic, so it needs no key. Unused places have a factor of 0.
    """
    return _draw(mass, Static(size)).sums


@cheap_kernel
def _draw(mass: Array, size: Static) -> Found:
    # Whole numbers keep the running total exact over millions of rows.
    unit = 2**30 // (size.value + 1)
    tickets = xp.round(xp.minimum(unit, mass * divide(size.value * unit, mass.sum()))).astype(
        np.int32
    )
    running = xp.cumsum(tickets, dtype=np.int32)
    marks = xp.arange(size.value, dtype=np.int32) * unit + unit // 2
    rows = xp.minimum(xp.searchsorted(running, marks, side="right"), len(mass) - 1)
    boost = xp.where(marks < running[-1], divide(unit, tickets[rows].astype(mass.dtype)), 0)
    return Found(sums=(rows, boost))
