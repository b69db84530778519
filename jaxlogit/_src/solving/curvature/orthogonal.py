"""The Hessian's factor from a QR decomposition of the weighted design, never squaring it."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit._src.numerics.arrays import diagonal_matrix, divide
from jaxlogit._src.numerics.factorizations import stack_triangular, svd
from jaxlogit._src.numerics.matrices.dense import Dense
from jaxlogit._src.numerics.matrices.whitening import ALIASED_EPSILONS
from jaxlogit._src.problem.models.links import log_softmax_tangent
from jaxlogit._src.problem.objective import Objective, Point
from jaxlogit._src.solving.curvature.base import Builder, Preconditioner
from jaxlogit._src.solving.curvature.cholesky import Cholesky


def _triangular_factor(matrix: Dense, weights: Array, p: Array | None) -> Array:
    k = 1 if p is None else p.shape[1]
    empty = jnp.zeros((matrix.shape[1] * k,) * 2)

    def of_block(block: Array, weights: Array, p: Array | None) -> tuple[None, Array]:
        if p is None:
            return None, stack_triangular(empty, jnp.sqrt(weights)[:, None] * block)

        # A softmax row's Hessian is the sum over classes of p * outer(d log p, d log p).
        def add_class(upper: Array, c: Array) -> tuple[Array, None]:
            slope = jax.vmap(lambda dz: log_softmax_tangent(p, dz)[:, c], 0, 1)(jnp.eye(k))
            root = jnp.sqrt(weights * p[:, c])[:, None] * slope
            rows = (block[:, :, None] * root[:, None, :]).reshape(len(block), -1)
            return stack_triangular(upper, rows), None

        return None, jax.lax.scan(add_class, empty, jnp.arange(k))[0]

    return matrix.scan(of_block, weights, p, merge=stack_triangular)[1]


def orthogonal(objective: Objective) -> Builder:
    design = objective.design
    k = objective.size // design.width

    def build(point: Point) -> Preconditioner:
        factors = objective.curvature_at(point).factors
        upper = _triangular_factor(design.matrix, *factors)
        prior = diagonal_matrix(jnp.repeat(jnp.sqrt(objective.penalty.l2), k))
        if k > 1:
            # Pin each feature's sum over classes, which no step changes.
            typical = jnp.sqrt((upper**2).sum(axis=0).reshape(-1, k).mean(axis=1) / k)
            prior = jnp.concatenate([prior, jnp.repeat(diagonal_matrix(typical), k, 1)])
        upper = stack_triangular(upper, prior)
        scale = divide(1, jnp.sqrt((upper**2).sum(axis=0)))
        _, singular, right = svd(upper * scale)
        kept = singular > 2 * ALIASED_EPSILONS * objective.resolution * singular[0]
        stretch = divide(1, jnp.where(kept, singular, 0))
        factor = scale[:, None] * right.T * stretch
        return Cholesky(objective.centre, factor)

    return build
