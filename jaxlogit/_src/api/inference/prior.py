"""The Gaussian prior that a ridge and a `Quadratic` make together, in working units.

It is flat along the null space of their sum. There it counts as a Gaussian whose peak has the
density 1 in the user's units.
"""

import math
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.execution.primitive import Lanes, call
from jaxlogit._src.numerics.arrays import (
    TRUE,
    cross,
    diagonal_matrix,
    diagonal_of,
    divide,
    epsilon,
    matmul,
)
from jaxlogit._src.numerics.factorizations import inverse_cholesky, thin_svd
from jaxlogit._src.problem.objective import Objective, widened
from jaxlogit._src.problem.penalties.quadratic import FactoredQuadratic
from jaxlogit._src.problem.terms import Term

_NEGLIGIBLE = 1e-3
"""A curvature of this share of a ridge moves the evidence by half as much."""


class Prior(NamedTuple):
    """The prior of one class's parameters. Every class has the same."""

    log_precisions: Array
    """One for each row of `theta`. Those that a `Quadratic` ties share their log-determinant."""
    root: Array
    """`root @ root.T` is the covariance, without the null space."""


def is_resolved(objective: Objective) -> Array:
    """Whether a `Quadratic`'s null space is clear, or else a ridge outweighs what is in doubt."""
    found = TRUE
    for term in objective.terms:
        if isinstance(term.penalty, FactoredQuadratic):
            doubt = term.scaled(term.penalty.factors.unresolved * term.unit**2)
            found &= ~(doubt > _NEGLIGIBLE * objective.penalty.l2[term.rows]).any()
    return found


def gaussian_prior(objective: Objective, divisor: Array) -> Prior:
    """The prior of an objective that is minus the log posterior, over `divisor`."""
    l2, design = objective.penalty.l2, objective.design
    scale, flat = design.per_column(design.scale, 1.0), 2 * math.pi / divisor
    precisions = jnp.where(l2 > 0, l2, flat * scale**2)
    logs, root = jnp.log(precisions), diagonal_matrix(jnp.where(l2 > 0, lax.rsqrt(precisions), 0))
    if not (objective.terms and len(design.scale)):
        return Prior(logs, root)

    (term,), tied = objective.terms, objective.held_by(objective.terms)
    like = root, flat
    rough, log_determinant = call(_whitened, term, l2, scale, like=like, x64=objective.wide)
    # `rough` has no derivative. The precision in that basis is the identity, but is computed again
    # here so that the correction carries its derivative.
    images = jax.vmap(term.hessian_times, 1, 1)(rough, rough) + l2[:, None] * rough
    unused = ~rough.any(axis=0)
    near_identity = cross(rough, images)
    change = (near_identity + near_identity.T) / 2
    correction = inverse_cholesky(jnp.eye(len(l2)) + change - lax.stop_gradient(change))
    log_determinant -= 2 * jnp.log(diagonal_of(correction)).sum()
    log_determinant += (tied.sum() - (~unused).sum()).astype(flat.dtype) * jnp.log(flat)
    shared = log_determinant / jnp.maximum(tied.sum(dtype=flat.dtype), 1) + 2 * jnp.log(scale)
    # The basis has its columns in front, and they move to the places of the rows that are tied.
    joint = matmul(rough, correction)[:, jnp.cumsum(tied) - 1]
    return Prior(jnp.where(tied, shared, logs), jnp.where(tied, joint, root))


def _whitened(lanes: Lanes, term: Term, l2: Array, scale: Array) -> tuple[Array, Array]:
    """For the rows that `term` ties, a root of the precision's pseudo-inverse.

    Also the logarithm of the product of its nonzero eigenvalues. The user's units decide both. The
    singular values of a root keep a weak ridge beside a strong penalty, as eigenvalues would not.
    """
    term, l2, scale = widened((term, l2, scale))
    factors = cast(FactoredQuadratic, term.penalty).factors
    own = (factors.root + factors.remainder) * term.unit
    own = jnp.pad(own * jnp.sqrt(term.scaled(jnp.ones(()))), ((0, 0), (term.start, 0)))
    assert term.held is not None
    stacked = jnp.concatenate([own, diagonal_matrix(jnp.sqrt(l2) * term.held)])
    # With columns of one size, smooths of very different strengths keep their digits.
    sizes = jnp.sqrt((stacked**2).sum(axis=0))
    sizes = jnp.where(sizes > 0, sizes, scale)
    _, values, vectors = thin_svd(stacked / sizes)
    # Singular values are a few roundings in the null space, and above `sqrt(epsilon)` elsewhere.
    kept = values > epsilon() ** (2 / 3) * values[0]
    in_users_units = vectors.T * (scale / sizes)[:, None]

    null, stretches, _ = thin_svd(in_users_units * ~kept)
    is_null = jnp.arange(len(kept)) < (~kept).sum()
    null, root = null * is_null, in_users_units * divide(kept, values)
    # A minor of a matrix is its determinant times the complementary minor of its inverse.
    logs = jnp.log(jnp.where(kept, values, 1) * jnp.where(is_null, stretches, 1) * sizes / scale)
    return (root - matmul(null, cross(null, root))) / scale[:, None], 2 * logs.sum()
