"""A row of no weight may hold anything, and zero times NaN is NaN. So such cells are read as 0."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit._src.design.dense import Dense
from jaxlogit._src.design.factors import NO_LEVEL, FactorTable
from jaxlogit._src.design.sharded import Sharded, shard_count
from jaxlogit._src.design.sparse import SparseMatrix
from jaxlogit._src.execution import plan
from jaxlogit._src.execution.control import in_any_lane
from jaxlogit._src.execution.kernels import Found, in_numpy, kernel, row_map
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.execution.running import platform_of
from jaxlogit._src.execution.with_jax import float_dtype

_HARMLESS = 2.0**20
"""Times a column's usual size. Its square is far from overflowing, so the value can be kept."""


def junk_limit(reach: Array) -> Array:
    """For columns whose rows of positive weight have this `reach`."""
    largest = np.finfo(float_dtype()).max
    return xp.minimum(_HARMLESS * xp.where(reach > 0, reach, 1), largest)


def is_kept(values: Array, used: Array) -> Array:
    """Where no column's size is at hand. `used` must broadcast against `values`."""
    return xp.isfinite(values) & (used | (xp.abs(values) <= _HARMLESS**2))


def cells_of(X: Any) -> Array:
    return X.values if isinstance(X, SparseMatrix) else getattr(X, "dense", X)


def rows_in_use(X: Any, weights: Array) -> Array:
    """By any lane that shares X, so that cleaning it makes no copy for each."""
    return in_any_lane((weights != 0).reshape(len(weights), -1).any(axis=1), cells_of(X))


def broken_rows(X: Any) -> Array:
    """Those that hold NaN, infinity or a code out of range."""
    if isinstance(X, FactorTable):
        return broken_rows(X.dense) | ~_known_levels(X).all(axis=1)
    if isinstance(X, SparseMatrix):
        return xp.segment_sum(1.0 * broken_rows(X.values), X.rows, X.shape[0]) > 0
    return ~np.isfinite(X).all(axis=1) if _is_in_numpy(X) else xp.asarray(_not_finite(X))


def used_extremes(X: Array, used: Array) -> tuple[Array, Array]:
    """The largest of `-X` and of X in each column, among the finite cells of the `used` rows."""
    found = (
        in_numpy(_of_block, X, used) if _is_in_numpy(X) else _extremes(xp.stop_gradient(X), used)
    )
    return tuple(xp.where(xp.isfinite(end), end, 0) for end in found.maxima)


def _is_in_numpy(X: Any) -> bool:
    return xp.on_host and (
        isinstance(X, np.ndarray) or plan.stages_in_numpy(X.size, platform_of(X))
    )


def _by_blocks(X: Array, function: Any, *rows: Array) -> Any:
    """Whole, XLA would store a mask and a copy of X."""
    matrix = (Sharded if shard_count(X) > 1 else Dense)(X, platform_of(X))
    return matrix.scan_rows(function, plan.PILOT_ROWS, None, *rows, merge=jnp.maximum)


@row_map
def _not_finite(X: Array) -> Array:
    return _by_blocks(X, lambda x, _: (~jnp.isfinite(x).all(axis=1), None))[0]


def _of_block(x: Array, used: Array) -> Found:
    x, counts = x.astype(float_dtype()), used[:, None] & xp.isfinite(x)
    return Found(maxima=tuple(xp.where(counts, signed, -np.inf).max(axis=0) for signed in (-x, x)))


@kernel
def _extremes(X: Array, used: Array) -> Found:
    return Found(
        maxima=_by_blocks(X, lambda x, _, used: (None, _of_block(x, used).maxima), used)[1]
    )


def _known_levels(X: FactorTable) -> Array:
    return (xp.asarray(X.codes) >= NO_LEVEL) & (xp.asarray(X.codes) < np.array(X.levels))


def without_junk(X: Any, used: Array) -> Any:
    """A copy."""
    if isinstance(X, FactorTable):
        codes = xp.where(_known_levels(X), X.codes, NO_LEVEL)
        return FactorTable(without_junk(X.dense, used), codes, X.levels)
    if isinstance(X, SparseMatrix):
        return replace(X, values=without_junk(X.values, used[X.rows]))
    return xp.where(is_kept(X, used[:, None]), X, 0)
