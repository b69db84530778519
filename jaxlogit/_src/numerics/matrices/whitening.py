"""A basis in which a weighted Gram matrix is the identity.

One Cholesky factor loses every direction whose singular value is below the square root of the
dtype's precision. Where that happens, the Gram matrix is built again in the basis found so far
(shifted Cholesky QR), which resolves directions down to the rounding of X itself.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlogit._src.execution.control import only_if, select
from jaxlogit._src.numerics.arrays import (
    FALSE,
    TRUE,
    cross,
    diagonal_matrix,
    diagonal_of,
    epsilon,
    float_dtype,
    integer,
    matmul,
    real,
)
from jaxlogit._src.numerics.factorizations import inverse_cholesky

Gram = Callable[[Array | None], Array]
"""Maps a basis, or None for the columns themselves, to the Gram matrix in it, in one pass."""

_MORE_DAMPING = 30
"""The damping grows by this after a failure. Four or five tries span the digits of float32."""
_HARMLESS = 0.05
"""The damping's share of the weakest direction, up to which a factor is right to a few percent."""
_MAX_ROUNDS = 8
"""A round is a pass. Those beyond `_ROUNDS_TO_RESOLVE` allow restarts."""
_ROUNDS_TO_RESOLVE = 3
"""This many resolve all that float32 can, so a restart must leave room for them."""
_NEAR_NOISE, _MOSTLY_NOISE = 0.01, 0.5
"""The share of a unit vector that rounding makes up, from which it may be aliased, or is."""
_CANCELLED = 1e3
"""A column has all but cancelled if its squared norm is this many times what is left of it."""
_STRETCHED = 2
"""A round that multiplies a vector's squared length by more is too coarse to judge that vector."""
ALIASED_EPSILONS = 3
"""A combination of columns that cancels to this many roundings counts as exactly zero."""
FINEST_RESOLUTION = 1e-13
"""Text files hold about 15 digits, so float64 data is seldom exact to its own precision."""


class Whitening(NamedTuple):
    vectors: Array
    aliases: Array
    """For each aliased column, the combination that cancels, in which it has a weight of 1."""
    kept: Array
    """The columns that are not known to be aliased."""
    damping: Array
    resolved: Array
    rounds: Array


def least_damping_for(size: int) -> Array:
    """The damping that just outweighs the rounding in a matrix with a unit diagonal."""
    return real(4 * epsilon() * size**0.5)


def inverse_factor(matrix: Array, damping: Array | float) -> tuple[Array, Array]:
    """`T` with `T @ T.T = inverse(matrix + damping * its diagonal)`, and the damping's weight.

    The weight nears 1 if the damping hides a direction, and is NaN if the factorization failed.
    A zero row and column of `matrix` is zero in `T`.
    """
    diagonal = diagonal_of(matrix)
    seen = diagonal > np.finfo(float_dtype()).tiny
    scale = jnp.where(seen, lax.rsqrt(jnp.where(seen, diagonal, 1)), 0)
    unit = jnp.where(jnp.eye(len(matrix), dtype=bool), 1 + damping, scale[:, None] * matrix * scale)
    inverse = inverse_cholesky(unit)
    squares = (inverse**2).sum(axis=0)
    # Over many lanes, a CPU's `max` passes over NaN.
    largest = jnp.where(jnp.isnan(squares.sum()), np.nan, squares.max())
    return scale[:, None] * inverse, damping * largest


def damped_factor(matrix: Array) -> Array:
    """`inverse_factor` for a preconditioner, damped enough to succeed at the first try."""
    return jnp.nan_to_num(inverse_factor(matrix, 4 * least_damping_for(len(matrix)))[0])


def least_damped(matrix: Array) -> tuple[Array, Array]:
    """`inverse_factor` at the least damping that lets it succeed, and that damping.

    The search has no reverse mode.
    """

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        _, damping, _ = state
        factor, hidden = inverse_factor(matrix, damping)
        again = jnp.isnan(hidden) & (damping < 1)
        return factor, select(again, _MORE_DAMPING * damping, damping), again

    start = (matrix, least_damping_for(len(matrix)), TRUE)
    return lax.while_loop(lambda state: state[-1], attempt, start)[:2]


def whiten(gram: Gram, ridge: Array, first: Array | None = None) -> Array:
    """`T`, with `T.T @ (gram(None) + diag(ridge)) @ T = I`. `first` is `gram(None)`, if known.

    A column of `T` is zero where that column of A is a combination of earlier ones.
    """
    return whitening(gram, ridge, first).vectors


def whitening(
    gram: Gram,
    ridge: Array,
    first: Array | None = None,
    rounding: Array | None = None,
    classes: int = 1,
) -> Whitening:
    """As `whiten`, where a combination need only cancel to the columns' squared `rounding`.

    Softmax has an entry for each of its `classes` in each column.
    """
    first = (gram(None) if first is None else first) + diagonal_matrix(ridge)
    norms, identity = diagonal_of(first), jnp.eye(len(ridge))
    finest = max(ALIASED_EPSILONS * epsilon(), FINEST_RESOLUTION) ** 2 * norms
    noise = finest if rounding is None else jnp.maximum(rounding, finest)
    least_damping = least_damping_for(len(ridge))

    def refine(basis: Whitening) -> Whitening:
        def in_basis() -> Array:
            # The noise is added, or it would pass for a direction of the data.
            vectors = basis.vectors
            return gram(vectors) + cross(vectors, (ridge + noise)[:, None] * vectors)

        again = (basis.rounds > 0) & ~basis.resolved
        factor, hidden = inverse_factor(only_if(again, in_basis, first), basis.damping)
        failed, vectors = jnp.isnan(hidden), matmul(basis.vectors, factor)
        nearness = matmul(noise, vectors**2)
        aliased, aliases = aliases_in(vectors, noise, norms)
        kept = basis.kept & ~aliased
        if classes > 1:
            # One class alone would still span the aliased direction, once it is centred.
            kept &= jnp.repeat(kept.reshape(-1, classes).sum(axis=1) > 1, classes)
        unsure = ((nearness > _NEAR_NOISE) & ((factor**2).sum(axis=0) > _STRETCHED)).any()
        # Later columns were made orthogonal to an aliased one's rounding, so begin again.
        restart = aliased.any() & (basis.rounds < _MAX_ROUNDS - _ROUNDS_TO_RESOLVE)
        return Whitening(
            select(failed, basis.vectors, kept * select(restart, identity, vectors)),
            jnp.where(aliased, aliases, basis.aliases),
            kept,
            select(failed, _MORE_DAMPING * basis.damping, least_damping),
            ((hidden < _HARMLESS) & ~restart & ~unsure) | (basis.rounds + 1 >= _MAX_ROUNDS),
            basis.rounds + 1,
        )

    every = jnp.ones(len(ridge), bool)
    start = Whitening(identity, jnp.zeros_like(identity), every, least_damping, FALSE, integer(0))
    return lax.while_loop(lambda basis: ~basis.resolved, refine, start)


def aliases_in(vectors: Array, noise: Array, norms: Array) -> tuple[Array, Array]:
    """Which columns a triangular basis shows to be aliased, and their `Whitening.aliases`."""
    own = diagonal_of(vectors)
    aliased = (matmul(noise, vectors**2) > _MOSTLY_NOISE) & (norms * own**2 > _CANCELLED)
    return aliased, jnp.where(aliased, vectors / own, 0)


def refined(rough: Array, nearly_identity: Array) -> Array:
    """Refine a result of `whiten` to the dtype's precision, from the Gram matrix in that basis.

    Unlike `whiten`, this is differentiable. A zero column of `rough` stays zero.
    """
    regular = nearly_identity + diagonal_matrix(~rough.any(axis=0))
    return matmul(rough, inverse_factor(regular, 0)[0])
