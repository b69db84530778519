"""A row of no weight may hold anything, and zero times NaN is NaN. So such cells are read as 0."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlogit._src.aliases import PyTree
from jaxlogit._src.execution import plan
from jaxlogit._src.execution.control import largest_over_sharers
from jaxlogit._src.execution.running import platform_of
from jaxlogit._src.numerics.arrays import float_dtype
from jaxlogit._src.numerics.matrices.dense import Dense, Kernel
from jaxlogit._src.numerics.matrices.factors import NO_LEVEL, FactorTable
from jaxlogit._src.numerics.matrices.sharded import Sharded, shard_count
from jaxlogit._src.numerics.matrices.sparse import SparseMatrix

Data = Array | SparseMatrix | FactorTable
"""The forms in which traced code receives X."""

_HARMLESS = 2.0**20
"""A cell up to this many times its column's size can be kept, since its square cannot overflow."""


def masking_limit(reach: Array) -> Array:
    """The size beyond which a cell is read as 0, if those of weighted rows are within `reach`."""
    largest = np.finfo(float_dtype()).max
    return jnp.minimum(_HARMLESS * jnp.where(reach > 0, reach, 1), largest)


def is_kept(values: Array, used: Array) -> Array:
    """Which values can stay, if no column's size is known. `used` broadcasts against `values`."""
    return jnp.isfinite(values) & (used | (jnp.abs(values) <= _HARMLESS**2))


def cells_of(X: Any) -> Array:
    return X.values if isinstance(X, SparseMatrix) else getattr(X, "dense", X)


def rows_in_use(X: Data, weights: Array) -> Array:
    """The rows that any lane sharing X gives a weight, so that one cleaned X serves them all."""
    return largest_over_sharers(
        (weights != 0).reshape(weights.shape[0], -1).any(axis=1), cells_of(X)
    )


def broken_rows(X: Data) -> Array:
    """The rows that hold NaN, infinity or a code out of range."""
    if isinstance(X, FactorTable):
        return broken_rows(X.dense) | ~_known_levels(X).all(axis=1)
    if isinstance(X, SparseMatrix):
        return jax.ops.segment_sum(1.0 * broken_rows(X.values), X.rows, X.shape[0]) > 0
    return _by_blocks(X, lambda x, _: (~jnp.isfinite(x).all(axis=1), None))[0]


def used_extremes(X: Array, used: Array) -> tuple[Array, Array]:
    """The largest of `-X` and of X in each column, among the finite cells of the `used` rows."""

    def of_block(x: Array, _: None, used: Array) -> tuple[None, list[Array]]:
        x, counts = x.astype(float), used[:, None] & jnp.isfinite(x)
        return None, [jnp.where(counts, signed, -np.inf).max(axis=0) for signed in (-x, x)]

    below, high = _by_blocks(lax.stop_gradient(X), of_block, used)[1]
    return jnp.where(jnp.isfinite(below), below, 0), jnp.where(jnp.isfinite(high), high, 0)


def _by_blocks(X: Array, function: Kernel, *rows: Array) -> tuple[PyTree, PyTree]:
    """Run `function` block by block, since on the whole X, XLA would store a mask and a copy."""
    matrix = (Sharded if shard_count(X) > 1 else Dense)(X, platform_of(X))
    return matrix.scan_rows(function, plan.PILOT_ROWS, None, *rows, merge=jnp.maximum)


def _known_levels(X: FactorTable) -> Array:
    return (jnp.asarray(X.codes) >= NO_LEVEL) & (jnp.asarray(X.codes) < np.array(X.levels))


def with_masked_rows_cleared(X: Data, used: Array) -> Data:
    """A copy of X, with zeros for cells that are not finite, or are huge and in an unused row."""
    if isinstance(X, FactorTable):
        codes = jnp.where(_known_levels(X), X.codes, NO_LEVEL)
        return FactorTable(_cleared(X.dense, used), codes, X.levels)
    if isinstance(X, SparseMatrix):
        return replace(X, values=_cleared(X.values, used[X.rows]))
    return _cleared(X, used)


def _cleared(cells: Array, used: Array) -> Array:
    return jnp.where(is_kept(cells, used[:, None]), cells, 0)
