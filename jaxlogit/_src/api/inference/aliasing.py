"""Columns that are combinations of earlier ones, and so have no coefficient of their own."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from jaxlogit._src.execution.control import only_if, select
from jaxlogit._src.execution.primitive import Lanes, call
from jaxlogit._src.numerics.arrays import TRUE, along_rows, cross, divide, epsilon, matmul
from jaxlogit._src.numerics.matrices.design import Design
from jaxlogit._src.numerics.matrices.whitening import FINEST_RESOLUTION, whiten
from jaxlogit._src.problem.inputs import Inputs
from jaxlogit._src.problem.models.base import Model

_OUTLYING = 100
"""A row is an outlier if it is more than this many times a typical row's size.

A row within that limit leaves the other rows five digits in float32.
"""


class _Elimination(NamedTuple):
    basis: Array
    kept: Array
    goes_on: Array


def compare_columns(model: Model, inputs: Inputs) -> tuple[Design, Array, Array]:
    """Find the aliased columns of a staged design.

    Returns the part of the design that the loss depends on, the rows' weights that were used, and a
    basis that is orthonormal under those weights and has a zero column for each aliased one.
    """
    given = lax.stop_gradient(inputs.summarized(model)[0].weights)
    even = _even_shares(inputs.X, given)
    visible = model._visible(inputs.X, inputs.y, even)
    blank = jnp.zeros((inputs.X.width,) * 2)
    find = partial(call, _column_basis, inputs.X, visible, like=blank)
    basis = find(even)
    # Beside a zero that was computed as 1e-17, every ordinary cell looks like an outlier. A true
    # linear dependence holds under any weights, so the weights that keep more columns are right.
    other = only_if(
        (unused(basis) & (visible.moments(given)[2] > 0)).any(), partial(find, given), basis
    )
    keeps_more = unused(other).sum() < unused(basis).sum()
    return visible, *select(keeps_more, (given, other), (even, basis))


def _even_shares(design: Design, shares: Array) -> Array:
    """Downweight the outlying rows, which could make two different columns look collinear."""
    design, shares = lax.stop_gradient((design, shares))
    # Sizes are those of the unshifted column, because what a shift leaves of the column's least
    # value is only rounding.
    typical = design.typical_sizes(shares)[0]
    typical += design.per_column(jnp.abs(design.shift * design.scale))
    size = design.times(divide(1, typical), jnp.abs) / design.width
    return shares / jnp.maximum(size / _OUTLYING, 1) ** 2


def _column_basis(_: Lanes, design: Design, visible: Design, shares: Array) -> Array:
    """An orthonormalizing basis of the `visible` design, with a zero column for each aliased one.

    The design is shifted, but X was rounded before that. So cancellation is measured against
    the columns' own sizes, or the rounding in a total of large values would pass for a variable.
    """
    shift = design.shift if design.removed is None else jnp.abs(design.shift) + design.removed
    sizes = design.moments(shares)[2] + design.per_column(shift * design.scale) ** 2
    limit = max(epsilon(), FINEST_RESOLUTION) ** -2

    def drop_one(state: _Elimination) -> _Elimination:
        basis = whiten(partial(visible.masked(state.kept).gram, shares), jnp.zeros(design.width))
        only_rounding = matmul(sizes, basis**2) > limit
        # Only the first such column is dropped. The later ones were made orthogonal to its rounding
        # noise, so they are tested again.
        earliest = only_rounding & (jnp.cumsum(only_rounding) == 1)
        dropped = (earliest & state.kept)[design.first_feature :].any()
        return _Elimination(basis, state.kept & ~earliest, dropped)

    start = _Elimination(jnp.eye(design.width), jnp.ones(design.width, bool), TRUE)
    return lax.while_loop(lambda state: state.goes_on, drop_one, start).basis


def unused(basis: Array) -> Array:
    """The coordinates that a triangular basis leaves out."""
    return jnp.diagonal(basis) == 0


def reassign(theta: Array, design: Design, shares: Array, basis: Array) -> Array:
    """Parameters with the same logits, with the aliased columns' effects moved to earlier ones."""
    moved = theta * along_rows(unused(basis), theta)
    overlap = design.sweep(moved, Partial(_weighted), shares)[0]
    return theta - moved + matmul(basis, cross(basis, overlap))


def _weighted(z: Array, weights: Array) -> tuple[Array, None]:
    return along_rows(weights, z) * z, None
