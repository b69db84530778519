"""Columns that are combinations of earlier ones, and so have no coefficient of their own."""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxlogit._src.basics.arrays import along_rows, divide, epsilon
from jaxlogit._src.basics.model import Model
from jaxlogit._src.design.design import Design
from jaxlogit._src.design.whitening import FINEST_RESOLUTION, whiten
from jaxlogit._src.execution.control import only_if, select, surely, while_loop
from jaxlogit._src.execution.kernels import row_map
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.problem.inputs import Inputs

_WILD = 100
"""Times a typical row's size. A row within that leaves the others five digits in float32."""


class _Elimination(NamedTuple):
    basis: Array
    kept: Array
    goes_on: Any


def compare_columns(model: Model, inputs: Inputs) -> tuple[Design, Array, Array]:
    """What the model sees of the staged design, the rows' shares, and a basis under those."""
    given = xp.stop_gradient(inputs.tallied(model)[0].weights)
    even = _even_shares(inputs.X, given)
    visible = model.visible(inputs.X, inputs.y, even)
    basis = _column_basis(inputs.X, visible, even)
    # Beside a zero that was computed as 1e-17, every ordinary cell looks wild. A true combination
    # of columns is one under any shares, so those that keep more columns are right.
    other = only_if(unused(basis).any(), partial(_column_basis, inputs.X, visible), given, basis)
    keeps_more = unused(other).sum() < unused(basis).sum()
    return visible, *select(keeps_more, (given, other), (even, basis))


def _even_shares(design: Design, shares: Array) -> Array:
    """Less for a row with wild cells, beside which two columns could pass for the same."""
    design, shares = xp.stop_gradient((design, shares))
    # As the user holds the column. What a shift leaves of its least value is only rounding.
    typical = design.typical_sizes(shares)[0]
    typical += design.per_column(xp.abs(design.shift * design.scale))
    return _tamed(shares, design.times(divide(1, typical), jnp.abs) / design.width)


_tamed = row_map(lambda shares, size: shares / jnp.maximum(size / _WILD, 1) ** 2)


def _column_basis(design: Design, visible: Design, shares: Array) -> Array:
    """An orthonormalizing basis of the `visible` design, with a zero column for each aliased one.

    The design is shifted, but X was rounded before that. So cancellation is measured against
    the columns' own sizes, or the rounding in a total of large values would pass for a variable.
    """
    design, visible, shares = xp.stop_gradient((design, visible, shares))
    shift = design.shift if design.removed is None else xp.abs(design.shift) + design.removed
    sizes = design.moments(shares)[2] + design.per_column(shift * design.scale) ** 2
    limit = max(epsilon(), FINEST_RESOLUTION) ** -2

    def drop_one(state: _Elimination) -> _Elimination:
        basis = whiten(
            partial(visible.masked(state.kept).gram, shares), xp.zeros(design.width)
        ).vectors
        only_rounding = xp.matmul(sizes, basis**2) > limit
        # Later columns were made orthogonal to the first one's noise, so are judged afresh.
        earliest = only_rounding & (xp.cumsum(only_rounding) == 1)
        dropped = (earliest & state.kept)[int(design.intercept) :].any()
        return _Elimination(basis, state.kept & ~earliest, dropped)

    start = _Elimination(xp.eye(design.width), xp.ones(design.width, bool), np.True_)
    return while_loop(lambda state: state.goes_on, drop_one, start).basis


def unused(basis: Array) -> Array:
    """The coordinates that a triangular basis leaves out."""
    return xp.diagonal(basis) == 0


def reassign(theta: Array, design: Design, shares: Array, basis: Array) -> Array:
    """Parameters with the same logits, in which earlier columns do the aliased ones' work."""
    if surely(~unused(basis).any()):
        return theta
    moved = theta * along_rows(unused(basis), theta)
    overlap = design.sweep(moved, Partial(_weighted), shares)[1]
    return theta - moved + xp.matmul(basis, xp.cross(basis, overlap))


def _weighted(z: Array, weights: Array) -> tuple[Array, None]:
    return along_rows(weights, z) * z, None
