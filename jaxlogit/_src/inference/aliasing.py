"""Columns that are combinations of earlier ones, and so have no coefficient of their own."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.basics.arrays import along_rows, cross, epsilon, matmul
from jaxlogit._src.design import Design
from jaxlogit._src.design.whitening import whiten
from jaxlogit._src.problem.inputs import Inputs

# Text files hold about 15 digits, so float64 data is seldom exact to its own precision.
_FINEST_RESOLUTION = 1e-13


def column_basis(design: Design, shares: Array) -> Array:
    """An orthonormalizing basis of the design, with a zero column for each aliased one.

    The design is shifted, but X was rounded before that. So cancellation is measured against
    the columns' own sizes, or the rounding in a total of large values would pass for a variable.
    """
    design, shares = lax.stop_gradient((design, shares))
    sizes = design.moments(shares)[1] + design.pad(design.shift * design.scale) ** 2
    limit = max(epsilon(shares), _FINEST_RESOLUTION) ** -2
    first = int(design.intercept)

    def drop_one(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        kept = state[1]
        remaining = replace(design, scale=design.scale * kept[first:])
        basis = whiten(remaining, shares, jnp.zeros_like(sizes))
        only_rounding = matmul(sizes, basis**2) > limit
        # Later columns were made orthogonal to the first one's noise, so are judged afresh.
        earliest = only_rounding & (jnp.cumsum(only_rounding) == 1)
        return basis, kept & ~earliest, (earliest & kept)[first:].any()

    start = jnp.diag(sizes), jnp.ones(design.width, bool), jnp.ones((), bool)
    return lax.while_loop(lambda state: state[2], drop_one, start)[0]


def unused(basis: Array) -> Array:
    """The coordinates that a triangular basis leaves out."""
    return jnp.diagonal(basis) == 0


def without(aliased: Array, inputs: Inputs, design: Design) -> tuple[Inputs, Design]:
    """The same problem with zeros in the aliased columns."""
    kept = ~aliased[int(design.intercept) :]
    X = inputs.X * kept
    return inputs._replace(X=X), replace(design, X=X, shift=design.shift * kept)


def reassign(theta: Array, design: Design, shares: Array, basis: Array) -> Array:
    """Parameters with the same logits, in which earlier columns do the aliased ones' work."""
    moved = theta * along_rows(unused(basis), theta)
    pull = design.sweep(moved, lambda z, w: (along_rows(w, z) * z, None), shares)[1]
    return theta - moved + matmul(basis, cross(basis, pull))
