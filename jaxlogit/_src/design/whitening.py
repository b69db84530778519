"""A basis in which a weighted Gram matrix is the identity.

One Cholesky factor loses every direction whose singular value is below the square root of the
dtype's precision. Where that happens, the Gram matrix is built again in the basis found so far
(shifted Cholesky QR), which resolves directions down to the rounding of X itself.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.basics.arrays import cross, divide, epsilon, matmul
from jaxlogit._src.basics.factorizations import inverse_cholesky
from jaxlogit._src.design import Design

_MAX_ROUNDS = 8
ALIASED_EPSILONS = 3
"""A combination of columns that cancels to this many roundings counts as exactly zero."""


class Whitening(NamedTuple):
    vectors: Array
    column_norms: Array
    """Squared, in the first Gram matrix."""
    kept: Array
    """The columns that are not known to be aliased."""
    damping: Array
    resolved: Array
    rounds: Array

    @property
    def inflation(self) -> Array:
        return jnp.sum(self.column_norms[:, None] * self.vectors**2)


def damping_for(matrix: Array) -> float:
    """Enough to outweigh the rounding in a matrix with a unit diagonal."""
    return 4 * epsilon(matrix) * len(matrix) ** 0.5


def inverse_factor(matrix: Array, damping: Array | float) -> tuple[Array, Array]:
    """`T` with `T @ T.T = inverse(matrix + damping * its diagonal)`, and the damping's weight.

    The weight nears 1 if the damping hides a direction, and is NaN if the factorization failed.
    A zero row and column of `matrix` is zero in `T`.
    """
    diagonal = jnp.diagonal(matrix)
    scale = jnp.sqrt(divide(1, jnp.where(diagonal > jnp.finfo(matrix.dtype).tiny, diagonal, 0)))
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    unit = jnp.where(identity > 0, 1 + damping, scale[:, None] * matrix * scale)
    inverse = inverse_cholesky(unit)
    return scale[:, None] * inverse, damping * jnp.max(jnp.sum(inverse**2, axis=0))


def damped_inverse_factor(matrix: Array) -> Array:
    """`inverse_factor` at the least damping that lets it succeed."""
    return _least_damped(matrix)[0]


def sufficient_damping(matrix: Array) -> Array:
    """What `damped_inverse_factor` uses. Its search has no reverse mode; `inverse_factor` has."""
    return _least_damped(lax.stop_gradient(matrix))[1]


def _least_damped(matrix: Array) -> tuple[Array, Array]:
    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        factor, hidden = inverse_factor(matrix, state[1])
        again = jnp.isnan(hidden) & (state[1] < 1)
        return factor, jnp.where(again, 30 * state[1], state[1]), again

    start = (matrix, jnp.asarray(damping_for(matrix), matrix.dtype), jnp.ones((), bool))
    return lax.while_loop(lambda state: state[2], attempt, start)[:2]


def whiten(design: Design, weights: Array, ridge: Array, draft: Array | None = None) -> Array:
    return whitening(design, weights, ridge, draft).vectors


def whitening(
    design: Design, weights: Array, ridge: Array, draft: Array | None = None
) -> Whitening:
    """`T` with `T.T @ (A.T @ diag(weights) @ A + diag(ridge)) @ T = I`.

    A column of `T` is zero where that column of A is a combination of earlier ones. `draft` is
    a cheap estimate of the Gram matrix: all rows are read only if it is nearly singular.
    """
    identity = jnp.eye(design.width, dtype=weights.dtype)
    least_damping, rounding = damping_for(identity), (ALIASED_EPSILONS * epsilon(identity)) ** 2

    def absorb(basis: Whitening, matrix: Array, is_first: bool) -> Whitening:
        factor, hidden = inverse_factor(matrix, basis.damping)
        failed = jnp.isnan(hidden)
        vectors = factor if is_first else matmul(basis.vectors, factor)
        norms = jnp.where(basis.column_norms > 0, basis.column_norms, jnp.diagonal(matrix))
        terms = norms[:, None] * vectors**2
        aliased = (terms.sum(axis=0) > 0.5 / rounding) & (jnp.diagonal(terms) > 1e3)
        kept = basis.kept & ~aliased
        # Later columns were made orthogonal to an aliased one's rounding, so begin again.
        restart = aliased.any() & (basis.rounds < _MAX_ROUNDS - 3)
        return Whitening(
            jnp.where(failed, basis.vectors, kept * jnp.where(restart, identity, vectors)),
            norms,
            kept,
            jnp.where(failed, 30 * basis.damping, least_damping),
            (hidden < 0.05) & ~restart,
            basis.rounds + 1,
        )

    def refine(basis: Whitening) -> Whitening:
        # The floor outweighs rounding, which would otherwise pass for a direction of the data.
        vectors, floor = basis.vectors, ridge + rounding * basis.column_norms
        matrix = design.gram(weights, vectors) + cross(vectors, floor[:, None] * vectors)
        return absorb(basis, matrix, is_first=False)

    damping, zeros = jnp.asarray(least_damping, weights.dtype), jnp.zeros_like(ridge)
    basis = Whitening(identity, zeros, zeros == 0, damping, jnp.zeros((), bool), jnp.int32(0))
    if draft is not None:
        basis = absorb(basis, draft + jnp.diag(ridge), is_first=True)
        # A column that the draft saw empty need not be: all rows decide.
        unseen = jnp.diag(jnp.where(basis.column_norms > 0, 0, jnp.ones_like(ridge)))
        basis = basis._replace(
            vectors=basis.vectors + unseen, resolved=basis.resolved & ~unseen.any()
        )
    return lax.while_loop(lambda b: ~b.resolved & (b.rounds < _MAX_ROUNDS), refine, basis)
