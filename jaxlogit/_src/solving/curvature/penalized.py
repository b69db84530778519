"""The inverse Hessian of J at an optimum, to all the digits of the dtype and differentiable."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.numerics.arrays import by_row, cross, diagonal_matrix, diagonal_of, matmul
from jaxlogit._src.numerics.matrices.whitening import refined, whitening
from jaxlogit._src.problem.models.centring import least_curvatures, pinned
from jaxlogit._src.problem.objective import Objective
from jaxlogit._src.problem.terms import Term
from jaxlogit._src.solving.curvature.exact import data_gram, ridge_of

_TILT_MARGIN = 10
"""How far rounding has turned a null space is an estimate. The solver allows this multiple too."""


class InverseHessian(NamedTuple):
    """The inverse Hessian over `theta.ravel()`, without the moves that `Objective.centre` drops."""

    factor: Array
    """The inverse is `factor @ factor.T`."""
    log_determinant: Array
    """The log-determinant of the Hessian itself, which is not finite if that is singular."""
    centred: Array
    """The rows of `theta` whose common part is left out."""


def inverse_hessian(
    objective: Objective, theta: Array, logits: Array, free: Array
) -> InverseHessian:
    """Invert the Hessian at `theta`, over the parameters that are `free` to move."""
    size, shape, kept = objective.size, objective.shape, free.ravel()
    # Centring turns a row of ones into zeros, and leaves the other rows alone.
    centred = by_row(objective.centre(jnp.ones(shape))) < 0.5
    fixed = lax.stop_gradient((objective, theta, logits))

    def hessian(objective: Objective, theta: Array, logits: Array, basis: Array | None) -> Array:
        data = data_gram(objective, objective.curvature_of(logits), False)
        ridge = ridge_of(objective)
        if basis is None:
            parts = _of_terms(objective, theta, jnp.eye(size)) if objective.terms else []
            return (kept[:, None] & kept) * sum(parts, data(None) + diagonal_matrix(ridge))
        basis = kept[:, None] * basis
        parts = _of_terms(objective, theta, basis)
        return sum(parts, data(basis) + cross(basis, ridge[:, None] * basis))

    first = hessian(*fixed, None)
    pins = least_curvatures(first, free & centred[:, None]) if objective.centre.applies else None
    # One Cholesky factor in float32 would lose a direction among correlated columns.
    rough = whitening(
        lambda basis: pinned(hessian(*fixed, basis), pins, basis),
        jnp.zeros(size),
        pinned(first, pins),
        _rounding_of_terms(fixed[0], fixed[2]) if objective.terms else None,
    ).vectors
    factor = refined(rough, pinned(hessian(objective, theta, logits, rough), pins, rough))
    # The factor is triangular, and each pinned direction is an eigenvector.
    log_determinant = -2 * jnp.log(jnp.abs(diagonal_of(factor))).sum()
    if pins is not None:
        log_determinant -= jnp.log(jnp.where(centred, pins + objective.penalty.l2, 1)).sum()
    factor = (
        jax.vmap(objective.centre.__call__)(factor.T.reshape(size, *shape)).reshape(size, size).T
    )
    return InverseHessian(factor, log_determinant, centred)


def _of_terms(objective: Objective, theta: Array, basis: Array) -> list[Array]:
    """Each further penalty's Hessian in a `basis`, without the moves that centring drops.

    It is formed from products, since the rounding of a strong penalty's matrix would give its null
    space more curvature than the data does.
    """

    def of_term(term: Term) -> Array:
        moves = jax.vmap(objective.centre.__call__)(basis.T.reshape(-1, *objective.shape))
        images = jax.vmap(partial(term.hessian_times, theta))(moves)
        found = matmul(moves.reshape(basis.shape), images.reshape(basis.shape).T)
        return (found + found.T) / 2

    return [of_term(term) for term in objective.terms]


def _rounding_of_terms(objective: Objective, logits: Array) -> Array:
    """The curvature that each parameter may get from rounding that has turned a null space."""
    sizes = objective.typical_squares() * objective.curvature_of(logits).total.sum()
    squares = jnp.stack([term.rounding_squares(sizes) for term in objective.terms]).sum(axis=0)
    return jnp.repeat(_TILT_MARGIN**2 * squares, objective.size // objective.design.width)
