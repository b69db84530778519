"""The inverse Hessian of J at an optimum, to all the digits of the dtype and differentiable."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.curvature.exact import data_gram, least_curvatures, pinned, ridge_of
from jaxlogit._src.matrices.whitening import refined, whiten
from jaxlogit._src.numerics.arrays import by_row, cross, diagonal_matrix, diagonal_of
from jaxlogit._src.problem.objective import Objective


class InverseHessian(NamedTuple):
    """The inverse Hessian over `theta.ravel()`, without the moves that `Objective.centre` drops."""

    factor: Array
    """The inverse is `factor @ factor.T`."""
    log_determinant: Array
    """The log-determinant of the Hessian itself, which is not finite if that is singular."""
    centred: Array
    """The rows of `theta` whose common part is left out."""


def inverse_hessian(objective: Objective, logits: Array, free: Array) -> InverseHessian:
    """Invert the Hessian over the parameters that are `free` to move."""
    size, shape, kept = objective.size, objective.shape, free.ravel()
    centred = by_row(objective.centre(jnp.ones(shape))) < 0.5
    fixed, at = lax.stop_gradient((objective, logits))

    def hessian(objective: Objective, logits: Array, basis: Array | None) -> Array:
        data = data_gram(objective, objective.curvature_of(logits), False)
        ridge = ridge_of(objective)
        if basis is None:
            return (kept[:, None] & kept) * (data(None) + diagonal_matrix(ridge))
        basis = kept[:, None] * basis
        return data(basis) + cross(basis, ridge[:, None] * basis)

    first = hessian(fixed, at, None)
    pins = least_curvatures(first, free & centred[:, None]) if objective.centre.applies else None
    # One Cholesky factor in float32 would lose a direction among correlated columns.
    rough = whiten(
        lambda basis: pinned(hessian(fixed, at, basis), pins, basis),
        jnp.zeros(size),
        pinned(first, pins),
    )
    factor = refined(rough, pinned(hessian(objective, logits, rough), pins, rough))
    # The factor is triangular, and each pinned direction is an eigenvector.
    log_determinant = -2 * jnp.log(jnp.abs(diagonal_of(factor))).sum()
    if pins is not None:
        log_determinant -= jnp.log(jnp.where(centred, pins + objective.penalty.l2, 1)).sum()
    factor = (
        jax.vmap(objective.centre.__call__)(factor.T.reshape(size, *shape)).reshape(size, size).T
    )
    return InverseHessian(factor, log_determinant, centred)
