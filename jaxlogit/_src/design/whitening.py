"""A basis in which a weighted Gram matrix is the identity.

One Cholesky factor loses every direction whose singular value is below the square root of the
dtype's precision. Where that happens, the Gram matrix is built again in the basis found so far
(shifted Cholesky QR), which resolves directions down to the rounding of X itself.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxlogit._src.basics.arrays import diagonal_matrix, epsilon
from jaxlogit._src.basics.factorizations import inverse_cholesky
from jaxlogit._src.execution.control import select, surely, while_loop
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.execution.with_jax import float_dtype

Gram = Callable[[Array | None], Array]
"""From a basis, or None for the columns themselves, to the Gram matrix in it: one pass."""

_MORE_DAMPING = 30
"""After a failure. Four or five such tries span the digits of float32."""
_HARMLESS = 0.05
"""The damping's share of the weakest direction, up to which a factor is right to a few percent."""
_MAX_ROUNDS = 8
"""Each is a pass. Two or three resolve all that float32 can, and the rest allow for restarts."""
ALIASED_EPSILONS = 3
"""A combination of columns that cancels to this many roundings counts as exactly zero."""
FINEST_RESOLUTION = 1e-13
"""Text files hold about 15 digits, so float64 data is seldom exact to its own precision."""


class Whitening(NamedTuple):
    vectors: Array
    column_norms: Array
    """Squared, in the first Gram matrix."""
    kept: Array
    """The columns that are not known to be aliased."""
    damping: Array
    resolved: Any
    rounds: Any

    @property
    def inflation(self) -> Array:
        return xp.matmul(self.column_norms, self.vectors**2).sum()


def _least_damping(size: int) -> Array:
    """Enough to outweigh the rounding in a matrix with a unit diagonal."""
    return xp.real(4 * epsilon() * size**0.5)


def inverse_factor(matrix: Array, damping: Any) -> tuple[Array, Array]:
    """`T` with `T @ T.T = inverse(matrix + damping * its diagonal)`, and the damping's weight.

    The weight nears 1 if the damping hides a direction, and is NaN if the factorization failed.
    A zero row and column of `matrix` is zero in `T`.
    """
    diagonal = xp.diagonal(matrix)
    seen = diagonal > np.finfo(float_dtype()).tiny
    scale = xp.where(seen, xp.where(seen, diagonal, 1) ** -0.5, 0)
    unit = xp.where(xp.eye(len(matrix), dtype=bool), 1 + damping, scale[:, None] * matrix * scale)
    inverse = inverse_cholesky(unit)
    squares = (inverse**2).sum(axis=0)
    # Over many lanes, a CPU's `max` passes over NaN.
    return scale[:, None] * inverse, damping * xp.where(
        xp.isnan(squares).any(), np.nan, squares.max()
    )


def least_damped(matrix: Array) -> tuple[Array, Array]:
    """`inverse_factor` at the least damping that lets it succeed, and that damping.

    The search has no reverse mode.
    """

    def attempt(state: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
        _, damping, _ = state
        factor, hidden = inverse_factor(matrix, damping)
        again = xp.isnan(hidden) & (damping < 1)
        return factor, select(again, _MORE_DAMPING * damping, damping), again

    start = (matrix, _least_damping(len(matrix)), np.True_)
    return while_loop(lambda state: state[-1], attempt, start)[:2]


def whiten(
    gram: Gram | None, ridge: Array, draft: Array | None = None, epsilons: float = ALIASED_EPSILONS,
    classes: int = 1,
) -> Whitening:  # fmt: skip
    """Its `vectors` are `T`, with `T.T @ (gram(None) + diag(ridge)) @ T = I`.

    A column of `T` is zero where that column of A is a combination of earlier ones. `draft` is
    a cheap estimate of the Gram matrix: all rows are read only if it is nearly singular, and
    never if there is no `gram`. Softmax has an entry for each of its `classes` in each column.
    """
    width = len(ridge)
    identity, least_damping = xp.eye(width), _least_damping(width)
    rounding = max(epsilons * epsilon(), FINEST_RESOLUTION) ** 2

    def absorb(basis: Whitening, matrix: Array, is_first: bool) -> Whitening:
        factor, hidden = inverse_factor(matrix, basis.damping)
        norms = xp.where(basis.column_norms > 0, basis.column_norms, xp.diagonal(matrix))
        if is_first and surely(hidden < _HARMLESS):
            return Whitening(factor, norms, basis.kept, least_damping, np.True_, basis.rounds + 1)
        failed = xp.isnan(hidden)
        vectors = factor if is_first else xp.matmul(basis.vectors, factor)
        terms = norms[:, None] * vectors**2
        nearness = terms.sum(axis=0) * rounding
        # Rounding alone could make up the vector, and its own column has all but cancelled in it.
        aliased = (nearness > 0.5) & (xp.diagonal(terms) > 1e3)
        kept = basis.kept & ~aliased
        if classes > 1:
            # One class alone would still span the aliased direction, once it is centred.
            kept &= xp.repeat(kept.reshape(-1, classes).sum(axis=1) > 1, classes)
        # A round that stretches a direction is too coarse to tell whether it is aliased.
        unsure = ((nearness > 0.01) & ((factor**2).sum(axis=0) > 2)).any()
        # Later columns were made orthogonal to an aliased one's rounding, so begin again.
        restart = aliased.any() & (basis.rounds < _MAX_ROUNDS - 3)
        return Whitening(
            xp.rounded(select(failed, basis.vectors, kept * select(restart, identity, vectors))),
            norms,
            kept,
            select(failed, _MORE_DAMPING * basis.damping, least_damping),
            (hidden < _HARMLESS) & ~restart & ~unsure,
            basis.rounds + 1,
        )

    def refine(basis: Whitening) -> Whitening:
        assert gram is not None
        if surely(basis.rounds == 0):
            return absorb(basis, gram(None) + diagonal_matrix(ridge), is_first=True)
        # The floor outweighs rounding, which would otherwise pass for a direction of the data.
        vectors, floor = basis.vectors, ridge + rounding * basis.column_norms
        matrix = gram(vectors) + xp.cross(vectors, floor[:, None] * vectors)
        return absorb(basis, matrix, is_first=False)

    zeros = xp.zeros(width)
    basis = Whitening(identity, zeros, zeros == 0, least_damping, np.False_, np.int32(0))
    if draft is not None:
        basis = absorb(basis, draft + diagonal_matrix(ridge), is_first=True)
        # A column that the draft saw empty need not be: all rows decide.
        unseen = ~(basis.column_norms > 0)
        basis = basis._replace(
            vectors=basis.vectors + identity * unseen, resolved=basis.resolved & ~unseen.any()
        )
    if gram is None:
        return basis
    return while_loop(lambda b: ~b.resolved & (b.rounds < _MAX_ROUNDS), refine, basis)
