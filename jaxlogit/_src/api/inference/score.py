"""Rao's score for adding a column to a fit (Proceedings of the Cambridge Phil. Soc. 44, 1948).

With `r` what the fit's columns leave of the new one, in a regression weighted by the rows'
curvatures `v`, the score is `r @ residuals` and its information is `r**2 @ v`.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlogit._src.api.inference.information import Information
from jaxlogit._src.api.inference.sandwich import Errors
from jaxlogit._src.api.sweeps.refits import each_wanted
from jaxlogit._src.execution.control import only_if
from jaxlogit._src.execution.running import platform_of
from jaxlogit._src.numerics.arrays import as_float, epsilon, matmul, power_of_two
from jaxlogit._src.numerics.matrices.sparse import SparseMatrix
from jaxlogit._src.numerics.matrices.whitening import FINEST_RESOLUTION
from jaxlogit._src.problem.inputs import Inputs

_BLOCK_CELLS, _FEWEST_COLUMNS = 2**21, 16
"""Smaller blocks are slowed by their launches, and narrower ones waste most of a cache line."""
_SPANNED_ROUNDINGS = 8
"""A column is spanned if it cancels to this many roundings: its own, X's and a product's."""
_LEAST_LEFT = 0.01
"""A sparse column's information is a difference, which below this share loses two digits."""
_MODERATE = 2.0**30
"""Within this factor of 1, a column's squares can be summed in float32."""


class Null(NamedTuple):
    """What the tests need of the fit. The rows' weights are shares of their total."""

    basis: Array
    """The fit's columns, made orthonormal under the `curvatures`, as `(columns, rows)`."""
    residuals: Array
    """These and the `curvatures` include the weights."""
    curvatures: Array
    shares: Array
    amounts: Array
    """From a column's coordinates in the basis, to the sizes of the terms that make it up."""
    n_obs: Array
    has_intercept: Array


class Scores(NamedTuple):
    """One value for each candidate."""

    z: Array
    se: Array
    is_finite: Array


def null_of(info: Information, inputs: Inputs, errors: Errors) -> Null:
    model, design, shares = info.objective.model, info.objective.design, info.rows.weights
    curvatures = info.objective.curvature_of(info.logits).total
    # X was rounded before it was shifted.
    squares = design.moments(jnp.abs(curvatures))[2]
    squares += jnp.abs(curvatures).sum() * design.per_column(design.shift * design.scale) ** 2
    return Null(
        info.scores(jnp.ones((len(shares), 1))).T,
        -shares * model.slope(info.logits, info.targets),
        curvatures,
        shares,
        lax.stop_gradient(jnp.sqrt(squares)[:, None] * info.factor),
        errors.copies(inputs).sum(),
        jnp.asarray(design.intercept),
    )


def block_width(rows: int) -> int:
    return max(_BLOCK_CELLS // rows, _FEWEST_COLUMNS)


def scores(null: Null, candidates: Array | SparseMatrix, origin: Array | None = None) -> Scores:
    """`origin` is what has been subtracted from each column before it was rounded."""
    if isinstance(candidates, SparseMatrix):
        return _of_sparse(null, candidates)
    m, width = candidates.shape[1], block_width(candidates.shape[0])
    if m <= width:
        return _of_block(null, candidates, origin)

    @jax.checkpoint  # or reverse mode would keep every block, as floats
    def from_column(first: Array) -> Scores:
        cut = partial(lax.dynamic_slice_in_dim, start_index=first, slice_size=width, axis=-1)
        return _of_block(null, *jax.tree.map(cut, (candidates, origin)))

    # The last block overlaps the one before it, so that one program serves all.
    blocks = lax.map(from_column, np.minimum(np.arange(0, m, width, dtype=np.int32), m - width))
    whole = (m - 1) // width * width
    return jax.tree.map(lambda a: jnp.concatenate([a.ravel()[:whole], a[-1, whole - m :]]), blocks)


def _of_block(null: Null, block: Array, origin: Array | None = None) -> Scores:
    columns, unit = as_float(block), jnp.ones(block.shape[1])
    is_finite = jnp.ones(block.shape[1], bool)
    if jnp.issubdtype(block.dtype, jnp.floating):
        columns = jnp.where(null.shares[:, None] > 0, columns, 0)
        is_finite = jnp.isfinite(columns).all(axis=0)
        # A NaN would reach the other columns' derivatives, and extreme units would overflow.
        unit = 1 / power_of_two(jnp.where(is_finite, jnp.abs(lax.stop_gradient(columns)).max(0), 1))
        columns = jnp.where(is_finite, columns * unit, 0)
    # A byte's mean is too small to cost digits, and a scan of bytes should be quick.
    shift = _shift(null, columns) if block.dtype.itemsize > 1 else jnp.zeros_like(unit)
    columns -= shift
    weighted = null.basis * null.curvatures[None]
    coordinates = matmul(weighted, columns)
    left = columns - matmul(null.basis.T, coordinates)
    # Rounding leaves a little of the basis in it, which would pass for information.
    again = matmul(jnp.concatenate([null.residuals[None], weighted]), left)
    information = matmul(null.curvatures, left * left) - (again[1:] ** 2).sum(axis=0)
    sizes = (coordinates**2 + matmul(null.amounts, coordinates) ** 2).sum(axis=0)
    noise = max(_SPANNED_ROUNDINGS * epsilon(), FINEST_RESOLUTION) ** 2 * sizes
    if jnp.issubdtype(block.dtype, jnp.floating):  # it was rounded before it was shifted
        noise += (max(epsilon(), FINEST_RESOLUTION) * shift) ** 2 * null.curvatures.sum()
    if origin is not None:
        noise += (FINEST_RESOLUTION * origin * unit) ** 2 * null.curvatures.sum()
    found = _standardized(null, again[0], information, information > noise)
    return Scores(found.z, found.se * unit, is_finite)


def _shift(null: Null, columns: Array) -> Array:
    """Beside an intercept, the point of each column's range that is nearest zero."""
    columns = lax.stop_gradient(columns)
    counted = jnp.where(null.shares[:, None] > 0, columns, columns[null.shares.argmax()])
    return jnp.where(null.has_intercept, jnp.clip(0, counted.min(axis=0), counted.max(axis=0)), 0)


def _of_sparse(null: Null, candidates: SparseMatrix) -> Scores:
    """From products with the stored entries. The few columns that need more are filled in."""
    m, platform = candidates.shape[1], platform_of(candidates)
    counted = null.shares[candidates.rows][:, None] > 0
    X = replace(candidates, values=jnp.where(counted, candidates.values, 0))
    is_moderate = jnp.abs(X.values) < _MODERATE  # which NaN is not
    moderate, others = (
        replace(X, values=jnp.where(a, X.values, 0)) for a in (is_moderate, ~is_moderate)
    )

    def along(vector: Array) -> Array:
        return moderate.transpose_times(vector, platform)

    coordinates = lax.map(along, null.basis * null.curvatures[None])
    score = along(null.residuals) - matmul(matmul(null.basis, null.residuals), coordinates)
    squares = moderate.transpose_times(null.curvatures, platform, jnp.square)
    information = squares - (coordinates**2).sum(axis=0)
    is_sound = (others.counts(platform) == 0) & (squares > _MODERATE**-2)
    is_sound &= information > _LEAST_LEFT * squares

    def filled_in(column: Array) -> Scores:
        cells = jnp.where(X.columns == column, X.values, 0).sum(axis=1)
        dense = jax.ops.segment_sum(cells, X.rows, X.shape[0])[:, None]
        return jax.tree.map(jnp.squeeze, _of_block(null, dense))

    wanted = ~is_sound & (X.counts(platform) > 0) & jnp.isfinite(null.n_obs)
    found = _standardized(null, score, information, is_sound)
    again = partial(each_wanted, filled_in, wanted, found, m, checkpoints=True)
    return only_if(wanted.any(), again, found)


def _standardized(null: Null, score: Array, information: Array, is_usable: Array) -> Scores:
    # NaN goes in last, so that it stays out of the other columns' derivatives.
    se = lax.rsqrt(null.n_obs * jnp.where(is_usable, information, 1))
    z, se = (jnp.where(is_usable, a, np.nan) for a in (null.n_obs * score * se, se))
    return Scores(z, se, jnp.ones(len(z), bool))
