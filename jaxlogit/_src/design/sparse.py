"""Sparse X, as segments of equal length: products are plain gathers and scatters."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.basics.arrays import along_rows, epsilon
from jaxlogit._src.design.dense import Design, inverse_power_of_two
from jaxlogit._src.design.two_pass import TwoPassDesign

SEGMENT = 8
_CPU_BLOCK_SEGMENTS = 1024
_RUN_SEGMENTS = 2**13, 2**16
"""A scatter adds entry after entry, so each run of segments gets a float32 total of its own.

That costs a sweep over the columns, so between these limits a run grows with their number.
"""
_UNCHECKED: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SparseMatrix:
    """Each row's entries, cut into segments and padded with zeros. No entry is repeated."""

    values: Array
    """`(segments, SEGMENT)`, as is `columns`."""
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

    def pull(self, response: Array) -> Array:
        """`X.T @ response`."""

        def add_block(total: Array, block: tuple[Array, Array, Array]) -> tuple[Array, None]:
            values, columns, rows = block
            by_segment = response.at[rows].get(**_UNCHECKED)[:, None]
            terms = along_rows(values, by_segment) * by_segment
            return total.at[columns].add(terms, **_UNCHECKED), None

        def add_run(total: Array, blocks: tuple[Array, Array, Array]) -> tuple[Array, None]:
            return total + lax.scan(add_block, zeros, blocks)[0], None

        shortest, longest = _RUN_SEGMENTS
        run = min(max(2 ** self.shape[1].bit_length(), shortest), longest)
        run = math.gcd(len(self.rows), run)
        block = math.gcd(run, _CPU_BLOCK_SEGMENTS) if jax.default_backend() == "cpu" else run
        runs = jax.tree.map(
            lambda a: a.reshape(-1, run // block, block, *a.shape[1:]),
            (self.values, self.columns, self.rows),
        )
        zeros = jnp.zeros((self.shape[1], *response.shape[1:]), response.dtype)
        return lax.scan(add_run, zeros, runs)[0]


def segment_capacity(needed: int) -> int:
    """Rounded up by a block or an eighth, so that similar matrices share a compiled program."""
    step = max(_CPU_BLOCK_SEGMENTS, 2 ** (needed.bit_length() - 4))
    return step * max(-(-needed // step), 1)


@partial(jax.jit, static_argnums=(3, 4))
def from_csr(
    data: Array, indices: Array, indptr: Array, shape: tuple[int, int], capacity: int
) -> SparseMatrix:
    counts = -(-jnp.diff(indptr) // SEGMENT)
    rows = jnp.repeat(jnp.arange(shape[0], dtype=jnp.int32), counts, total_repeat_length=capacity)
    within = jnp.arange(capacity, dtype=jnp.int32) - (jnp.cumsum(counts) - counts)[rows]
    entries = (indptr[rows] + SEGMENT * within)[:, None] + jnp.arange(SEGMENT, dtype=jnp.int32)
    real = entries < indptr[rows + 1][:, None]
    values, columns = (jnp.where(real, a.at[entries].get(mode="clip"), 0) for a in (data, indices))
    return SparseMatrix(values.astype(float), columns.astype(jnp.int32), rows, shape)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SparseDesign(TwoPassDesign):
    """Columns are scaled but never shifted, which would fill in the zeros."""

    @classmethod
    def conditioned(cls, X: Any, intercept: bool, *, weighted: bool) -> Design:
        zeros = jnp.zeros(X.shape[1], X.values.dtype)
        reach = zeros.at[X.columns].max(jnp.abs(X.values), **_UNCHECKED)
        return cls(X, zeros, inverse_power_of_two(reach), intercept)

    def _cells(self, cell: Callable[[Array], Array]) -> SparseMatrix:
        return replace(self.X, values=cell(self.X.values))

    def times(self, theta: Array, cell: Callable[[Array], Array] = lambda a: a) -> Array:
        coef, level = self._split(theta, cell(self.scale))
        return self._cells(cell).times(coef) + level

    def pull(self, response: Array, cell: Callable[[Array], Array] = lambda a: a) -> Array:
        return self._join(response.sum(axis=0), self._cells(cell).pull(response), cell(self.scale))

    def column_variance(self, weights: Array) -> Array:
        X, counted = self.X, (weights > 0).astype(weights.dtype)
        stored = replace(X, values=(X.values != 0).astype(weights.dtype))
        mean = X.pull(weights)
        # Counting rows is exact where subtracting weights is not, as in a full column of years.
        full = stored.pull(lax.stop_gradient(counted)) == counted.sum()
        empty = jnp.where(full, 0, 1 - stored.pull(weights))
        apart = stored.values * (X.values - mean[X.columns])
        first = replace(X, values=apart).pull(weights) - empty * mean
        second = replace(X, values=apart**2).pull(weights) + empty * mean**2
        variance = second - first**2
        return jnp.where(variance > (4 * epsilon(mean) * mean) ** 2 + 1e-3 * first**2, variance, 0)
