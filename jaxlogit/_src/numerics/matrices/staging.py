"""From X to a `Design`: coordinates in which float32 loses least, and the way A is held."""

from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlogit._src.execution import plan
from jaxlogit._src.execution.control import only_if
from jaxlogit._src.numerics.arrays import (
    as_float,
    epsilon,
    float_dtype,
    is_half,
    pick,
    power_of_two,
)
from jaxlogit._src.numerics.matrices.dense import Dense
from jaxlogit._src.numerics.matrices.design import Design
from jaxlogit._src.numerics.matrices.factors import Factored, FactorTable
from jaxlogit._src.numerics.matrices.masked_rows import (
    Data,
    masking_limit,
    used_extremes,
    with_masked_rows_cleared,
)
from jaxlogit._src.numerics.matrices.sharded import Sharded, shard_count
from jaxlogit._src.numerics.matrices.sparse import Sparse, SparseMatrix

Ranges = Literal["pilot", "whole", "none"]
"""Which rows the coordinates come from. With "none" they are the user's own."""
_GOLDEN_RATIO = 0.6180339887
"""The fractional parts of its multiples are spread evenly, and have no period."""


class Layout(NamedTuple):
    intercept: bool
    may_shift: bool
    platform: str
    ranges: Ranges

    @property
    def shifts(self) -> bool:
        return self.intercept and self.may_shift and self.ranges != "none"


def pilot_rows(n: int, count: int = plan.PILOT_ROWS) -> np.ndarray:
    """Rows spread over the whole table, at uneven steps so that no period hides a group."""
    if n <= count:
        return np.arange(n)
    steps = np.arange(count)
    jitter = steps * _GOLDEN_RATIO % 1
    return ((steps + jitter) * (n / count)).astype(np.int32)


def coordinates(low: Array, high: Array, shifted: Array | bool) -> tuple[Array, Array]:
    """The shift is the point of a column's range nearest zero, so it makes no value larger.

    It has no digits below those of the largest value, so subtracting it is exact.
    The scale is a power of two, which loses no digit, within limits that keep its square finite.
    """
    shift = jnp.where(shifted, jnp.clip(0, low, high), 0)
    last_digit = epsilon() * power_of_two(jnp.maximum(high, -low))
    shift = jnp.trunc(shift / last_digit) * last_digit
    reach = jnp.maximum(high - shift, shift - low)
    most = 2.0 ** (40 if float_dtype() == np.float32 else 480)
    return shift, 1 / power_of_two(jnp.where(reach > 0, jnp.clip(reach, 1 / most, most), 1))


def stage(
    X: Data,
    layout: Layout,
    used: Array | None = None,
    live: Array | None = None,
    origin: Array | None = None,
) -> Design:
    """Build the `Design` of X.

    Rows that are not `used` may hold anything. If `used` is given, a NaN in X is taken for a
    number.

    If a sparse X ends in empty rows of padding, `live` counts the others. An `origin` has been
    subtracted from a dense X already.
    """
    if used is not None and isinstance(X, SparseMatrix | FactorTable):
        X = with_masked_rows_cleared(X, used)
    if isinstance(X, SparseMatrix):
        return _stage_sparse(X, layout, live)
    if isinstance(X, FactorTable):
        return _stage_factors(X, layout, used)
    return _stage_dense(X, layout, used, origin)


def typical_difference(before: Array, after: Array, used: Array | None) -> Array:
    """The median of `|before - after|` in each column, which a few rows of codes do not sway."""
    rows = pilot_rows(len(before))
    before, after = (as_float(pick(X, rows)) for X in lax.stop_gradient((before, after)))
    counts = jnp.isfinite(before) & (True if used is None else pick(used, rows)[:, None])
    return jnp.median(jnp.where(counts, jnp.abs(before - after), 0), axis=0)


def _stage_dense(
    X: Array, layout: Layout, used: Array | None, origin: Array | None = None
) -> Design:
    n, d = X.shape
    intercept, _, platform, ranges = layout
    sharded = shard_count(X) > 1
    X = X if is_half(X) else as_float(X)
    shift, scale, limit = jnp.zeros(d), jnp.ones(d), None
    if used is not None:
        below, high = used_extremes(X, used)
        limit = masking_limit(jnp.maximum(below, high))
    elif ranges != "none":
        seen = lax.stop_gradient(X)
        if ranges == "pilot" and not sharded and n > plan.PILOT_ROWS:
            seen = pick(seen, pilot_rows(n))
        below, high = -as_float(seen.min(axis=0)), as_float(seen.max(axis=0))
    if ranges != "none":
        # A column gets one shift or the other, since their sum would be rounded.
        shift, scale = coordinates(-below, high, layout.shifts if origin is None else origin == 0)
    held = shift if layout.shifts else None
    matrix = (Sharded if sharded else Dense)(X, platform, held, scale, intercept, limit=limit)
    if not sharded and plan.stores_working_matrix(X.size):
        matrix = matrix.stored()
    return Design(matrix, shift if origin is None else shift + origin, scale, intercept, n)


def _stage_factors(X: FactorTable, layout: Layout, used: Array | None) -> Design:
    dense = _stage_dense(X.dense, layout, used)
    zeros = jnp.zeros(sum(X.levels))
    shift, scale = jnp.concatenate([dense.shift, zeros]), jnp.concatenate([dense.scale, zeros + 1])
    matrix = Factored(dense.matrix, X.codes, X.levels)
    return Design(matrix, shift, scale, layout.intercept, dense.n_rows)


def _stage_sparse(X: SparseMatrix, layout: Layout, live: Array | None) -> Design:
    (n, d), (intercept, _, platform, ranges) = X.shape, layout
    shift, scale = jnp.zeros(d), jnp.ones(d)
    if ranges != "none":
        fixed = lax.stop_gradient(X)
        reach = jnp.maximum(fixed.largest(jnp.abs, platform), 0)

        def stored_extremes() -> Array:
            sides = (lambda a, s=s: jnp.where(a == 0, -np.inf, s * a) for s in (-1, 1))
            return jnp.stack([fixed.largest(side, platform) for side in sides])

        full = layout.shifts & (fixed.counts(platform) == (n if live is None else live))
        ends = jnp.stack([reach, reach])
        ends = jnp.where(full, only_if(full.any(), stored_extremes, ends), ends)
        shift, scale = coordinates(-ends[0], ends[1], layout.shifts)
        X = only_if((shift != 0).any(), lambda: X.shifted(shift), X)
    return Design(Sparse(X, platform, scale, intercept), shift, scale, intercept, n)
