"""From X to a `Design`: coordinates in which float32 loses least, and the way A is held."""

from dataclasses import replace
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit._src.basics.arrays import epsilon, is_half, power_of_two
from jaxlogit._src.design.dense import Dense
from jaxlogit._src.design.design import Design, take_rows
from jaxlogit._src.design.factors import Factored, FactorTable
from jaxlogit._src.design.junk import broken_rows, junk_limit, used_extremes, without_junk
from jaxlogit._src.design.sharded import Sharded, shard_count
from jaxlogit._src.design.sparse import Sparse, SparseMatrix
from jaxlogit._src.execution import plan
from jaxlogit._src.execution.control import surely
from jaxlogit._src.execution.kernels import Found, in_numpy, kernel, row_map
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.execution.running import aligned_zeros, place
from jaxlogit._src.execution.with_jax import float_dtype

Ranges = Literal["pilot", "whole", "none"]
"""Which rows the coordinates come from. With "none" they are the user's own."""


def pilot_rows(n: int) -> np.ndarray:
    """Rows spread over the whole table, at uneven steps so that no period hides a group."""
    if n <= plan.PILOT_ROWS:
        return np.arange(n)
    stretch = np.arange(plan.PILOT_ROWS)
    golden = stretch * 0.6180339887 % 1
    return ((stretch + golden) * (n / plan.PILOT_ROWS)).astype(np.int32)


def coordinates(low: Array, high: Array, shifted: bool) -> tuple[Array, Array]:
    """The shift is the point of a column's range nearest zero, so it makes no value larger.

    It has no digits below those of the largest value, so subtracting it is exact.
    The scale is a power of two, which loses no digit, within limits that keep its square finite.
    """
    shift = xp.clip(0, low, high) if shifted else xp.zeros_like(low)
    last_digit = epsilon() * power_of_two(xp.maximum(high, -low))
    shift = xp.trunc(shift / last_digit) * last_digit
    reach = xp.maximum(high - shift, shift - low)
    return shift, 1 / power_of_two(xp.where(reach > 0, xp.clip(reach, 2.0**-40, 2.0**40), 1))


def stage(
    X: Any, intercept: bool, platform: str, ranges: Ranges, logits: int = 1,
    used: Array | None = None,
) -> Design:  # fmt: skip
    """`logits` is how many a pass finds for each row, over all classes and lanes.

    Rows that are not `used` may hold anything. If it is given, a NaN in X is taken for a number.
    """
    if used is not None and isinstance(X, SparseMatrix | FactorTable):
        X = without_junk(X, used)
    may_fill = xp.on_host and ranges != "none"
    if isinstance(X, SparseMatrix):
        if not (may_fill and plan.fills_in(*X.shape, np.count_nonzero(X.values))):
            return _stage_sparse(X, intercept, platform, ranges)
        X = _filled_in(X)
    elif isinstance(X, FactorTable):
        if not (may_fill and plan.fills_in(*X.shape, X.entries)):
            return _stage_factors(X, intercept, platform, ranges, used)
        X = X.filled_in()
    return _stage_dense(X, intercept, platform, ranges, used, logits)


def typical_difference(before: Array, after: Array, used: Array | None) -> Array:
    """In each column. A median, which a few rows of codes do not sway."""
    rows = pilot_rows(len(before))
    before, after = (xp.rounded(take_rows(X, rows)) for X in xp.stop_gradient((before, after)))
    counts = xp.isfinite(before) & (True if used is None else xp.pick(used, rows)[:, None])
    return xp.median(xp.where(counts, xp.abs(before - after), 0), axis=0)


def _stage_dense(
    X: Any, intercept: bool, platform: str, ranges: Ranges, used: Array | None, logits: int = 1,
    may_pad: bool = True,
) -> Design:  # fmt: skip
    (n, d), sharded = X.shape, shard_count(X) > 1
    holder = None if isinstance(X, np.ndarray) else platform
    pads = xp.on_host and may_pad and not sharded and plan.stages_in_numpy(X.size, holder)
    if pads:
        X = np.asarray(X, float_dtype())
    elif X.dtype != float_dtype() and not is_half(X):
        X = _as_floats(X)
    elif holder is None:
        X = place(X)

    def extremes(rows: np.ndarray | None) -> tuple[Array, Array]:
        if pads or (xp.on_host and platform == "cpu" and rows is not None):
            return in_numpy(_extremes, X, rows).maxima
        return kernel(_extremes)(xp.stop_gradient(X), rows).maxima

    shift, scale, limit = xp.zeros(d), xp.ones(d), None
    if used is not None:
        below, high = used_extremes(X, used)
        limit = junk_limit(xp.maximum(below, high))
        # The extremes of a large array pass over NaN.
        if xp.on_host and not broken_rows(X).any() and (xp.maximum(*extremes(None)) <= limit).all():
            limit = None
    if ranges != "none":
        whole = ranges == "whole" or sharded or n <= plan.PILOT_ROWS
        if used is None:
            below, high = extremes(None if whole else pilot_rows(n))
        shift, scale = coordinates(-below, high, intercept)
        if xp.on_host and not (pads or sharded):
            # With no shift, X is read in place. So drop those that gain typical rows under a bit,
            # and read all rows before shifting a rare dummy that looks constant in the pilot.
            typical = np.asarray(take_rows(X, np.array([0, n // 2, n - 1])), float)
            shift = xp.where(xp.abs(shift) < xp.abs(typical - shift).min(axis=0), 0, shift)
            if not whole and shift.any() and (-below == high)[shift != 0].all():
                below, high = extremes(None)
                shift, scale = xp.where(shift == 0, (shift, scale), coordinates(-below, high, True))

    if pads:
        A = aligned_zeros(plan.padded_shape(n, d + intercept, logits))
        features = A[:n, int(intercept) : d + intercept]
        np.multiply(
            X - shift.astype(X.dtype) if shift.any() else X, scale.astype(X.dtype), features
        )
        if limit is not None:
            features[~(np.abs(X) <= limit)] = 0
        A[:n, : int(intercept)] = 1
        return Design(Dense(place(A), platform), shift, scale, intercept, n)
    held = None if surely((shift == 0).all()) or ranges == "none" or not intercept else shift
    matrix = (Sharded if sharded else Dense)(X, platform, held, scale, intercept, limit=limit)
    if not sharded and plan.stores_working_matrix(X.size) and not (matrix.in_place and xp.on_host):
        matrix = _stored(matrix)
    return Design(matrix, shift, scale, intercept, n)


def _stage_factors(
    X: FactorTable, intercept: bool, platform: str, ranges: Ranges, used: Array | None
) -> Design:
    dense = _stage_dense(X.dense, intercept, platform, ranges, used, may_pad=False)
    zeros = xp.zeros(sum(X.levels))
    shift, scale = xp.concatenate([dense.shift, zeros]), xp.concatenate([dense.scale, zeros + 1])
    matrix = Factored(dense.matrix, place(X.codes), X.levels)
    return Design(matrix, shift, scale, intercept, dense.n_rows)


def _stage_sparse(X: SparseMatrix, intercept: bool, platform: str, ranges: Ranges) -> Design:
    n, d = X.shape
    if xp.on_host:
        X = place(replace(X, shape=plan.padded_sparse_shape(n, d)))
    shift, scale = xp.zeros(X.shape[1]), xp.ones(X.shape[1])
    if ranges != "none":
        fixed = xp.stop_gradient(X)
        _, counts, reach = _reach(fixed)
        full, ends = intercept & (counts == n), (reach, reach)
        if not surely(~full.any()):
            ends = xp.where(full, xp.stack(_stored_extremes(fixed).maxima), reach)
        shift, scale = coordinates(-ends[0], ends[1], intercept)
        X = X if surely((shift == 0).all()) else _shifted(X, shift)
    matrix = Sparse(X, platform, place(scale), intercept)
    return Design(matrix, shift[:d], scale[:d], intercept, n)


def _filled_in(X: SparseMatrix) -> np.ndarray:
    values, columns, rows = map(np.asarray, (X.values, X.columns, X.rows))
    dense, stored = np.zeros(X.shape, values.dtype), values != 0
    dense.ravel()[(rows[:, None] * X.shape[1] + columns)[stored]] = values[stored]
    return dense


def _extremes(X: Array, rows: Array | None) -> Found:
    X = X if rows is None else xp.pick(X, rows)
    low, high = (a.astype(float_dtype()) for a in (X.min(axis=0), X.max(axis=0)))
    return Found(maxima=(-low, high))


@kernel
def _reach(X: SparseMatrix) -> Found:
    return Found(sums=X.counts(), maxima=jnp.maximum(X.largest(jnp.abs(X.values)), 0))


@kernel
def _stored_extremes(X: SparseMatrix) -> Found:
    signed = (jnp.where(X.values == 0, -np.inf, sign * X.values) for sign in (-1, 1))
    return Found(maxima=tuple(map(X.largest, signed)))


_as_floats = row_map(lambda X: jnp.asarray(X, float))
_shifted = row_map(SparseMatrix.shifted)
_stored = row_map(Dense.stored)
