"""Sparse X, as segments of equal length: products are simple gathers and scatters."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.execution import plan
from jaxlogit._src.numerics.arrays import along_rows, as_float
from jaxlogit._src.numerics.matrices.matrix import (
    Cell,
    Matrix,
    join,
    rounding_variance,
    split,
    unchanged,
)

SEGMENT = 8
"""This many entries fill a vector register, and are so few that short rows waste little."""
_UNCHECKED: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SparseMatrix:
    """Each row's entries, cut into segments and padded with zeros. No entry is repeated."""

    values: Array
    """This and `columns` have the shape `(segments, SEGMENT)`."""
    columns: Array
    rows: Array
    """The row of each segment."""
    shape: tuple[int, int] = field(metadata={"static": True})

    ndim = 2

    def times(self, coef: Array) -> Array:
        # Written out, the gathers fuse into one loop that stores nothing.
        terms = (
            along_rows(self.values[:, j], coef) * coef.at[self.columns[:, j]].get(**_UNCHECKED)
            for j in range(SEGMENT)
        )
        zeros = jnp.zeros((self.shape[0], *coef.shape[1:]), coef.dtype)
        return zeros.at[self.rows].add(sum(terms), **_UNCHECKED)

    def transpose_times(self, response: Array, platform: str, cell: Cell = unchanged) -> Array:
        def add_block(total: Array, block: tuple[Array, Array, Array]) -> tuple[Array, None]:
            values, columns, rows = block
            by_segment = response.at[rows].get(**_UNCHECKED)[:, None]
            terms = along_rows(cell(as_float(values)), by_segment) * by_segment
            return total.at[columns].add(terms, **_UNCHECKED), None

        def add_run(total: Array, blocks: tuple[Array, Array, Array]) -> tuple[Array, None]:
            return total + lax.scan(add_block, zeros, blocks)[0], None

        run, block = plan.scatter_sizes(len(self.rows), self.shape[1], platform)
        runs = jax.tree.map(
            lambda a: a.reshape(-1, run // block, block, *a.shape[1:]),
            (self.values, self.columns, self.rows),
        )
        zeros = jnp.zeros((self.shape[1], *response.shape[1:]), response.dtype)
        return lax.scan(add_run, zeros, runs)[0]

    def largest(self, cell: Cell, platform: str) -> Array:
        """The maximum of `cell(values)` in each column."""

        def update(found: Array, values: Array, columns: Array) -> Array:
            return found.at[columns].max(cell(values).astype(found.dtype), **_UNCHECKED)

        return self._reduce(update, jnp.full(self.shape[1], -jnp.inf), platform)

    def counts(self, platform: str) -> Array:
        """The number of nonzero entries in each column."""

        def update(found: Array, values: Array, columns: Array) -> Array:
            return found.at[columns].add((values != 0).astype(found.dtype), **_UNCHECKED)

        return self._reduce(update, jnp.zeros(self.shape[1], jnp.int32), platform)

    def _reduce(
        self, update: Callable[[Array, Array, Array], Array], start: Array, platform: str
    ) -> Array:
        size = plan.scatter_sizes(len(self.rows), self.shape[1], platform)[1]
        blocks = tuple(a.reshape(-1, size, SEGMENT) for a in (self.values, self.columns))
        return lax.scan(lambda found, block: (update(found, *block), None), start, blocks)[0]

    def shifted(self, shift: Array) -> "SparseMatrix":
        """Subtract a `shift`, which must be zero in every column that has a zero."""
        by_entry = shift.at[self.columns].get(**_UNCHECKED)
        return replace(self, values=self.values - jnp.where(self.values == 0, 0, by_entry))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sparse(Matrix):
    """A sparse working matrix. Only full columns have a shift, which the values include."""

    X: SparseMatrix
    platform: str = field(metadata={"static": True})
    scale: Array
    intercept: bool = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, int]:
        return self.X.shape[0], self.X.shape[1] + self.intercept

    @property
    def entries(self) -> int:
        return self.X.values.size

    def times(self, theta: Array, cell: Cell = unchanged) -> Array:
        coef, level = split(theta, cell(self.scale), self.intercept)
        X = replace(self.X, values=cell(as_float(self.X.values)))
        return self._in_registers(X.times, coef, plan.GATHERED_CLASSES) + level

    def transpose_times(self, response: Array, cell: Cell = unchanged) -> Array:
        product = partial(self.X.transpose_times, platform=self.platform, cell=cell)
        by_column = self._in_registers(product, response, plan.SCATTERED_CLASSES)
        return join(response.sum(axis=0), by_column, cell(self.scale), self.intercept)

    def _in_registers(self, product: Callable[[Array], Array], a: Array, multiple: int) -> Array:
        """`product(a)`, on a CPU with the classes padded to a `multiple`."""
        if a.ndim == 1 or self.platform != "cpu":
            return product(a)
        k = a.shape[1]
        # The barrier keeps XLA from padding anew for each entry.
        return product(lax.optimization_barrier(jnp.pad(a, ((0, 0), (0, -k % multiple)))))[:, :k]

    def _total(self, values: Array, response: Array) -> Array:
        return replace(self.X, values=values).transpose_times(response, self.platform)

    def column_variance(self, weights: Array) -> Array:
        X, counted = self.X, (weights > 0).astype(weights.dtype)
        stored = (X.values != 0).astype(weights.dtype)
        mean = self._total(X.values, weights)
        # Counting rows is exact where subtracting weights is not, as in a full column of years.
        full = self._total(stored, lax.stop_gradient(counted)) == counted.sum()
        empty = jnp.where(full, 0, 1 - self._total(stored, weights))
        apart = X.values - stored * mean[X.columns]
        # A stored zero counts among the `empty`. This adds nothing to that but its derivative.
        squares = apart * (apart - 2 * (1 - stored) * mean[X.columns])
        first = self._total(apart, weights) - empty * mean
        second = self._total(squares, weights) + empty * mean**2
        variance = second - first**2
        # Below the rounding of the mean, or of its correction, the column is constant.
        variance = jnp.where(variance > rounding_variance(mean) + 1e-3 * first**2, variance, 0)
        return join(jnp.zeros(()), variance, self.scale**2, self.intercept)
