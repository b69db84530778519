"""The Hessian's factor from a QR decomposition of the weighted design, never squaring it."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit._src.basics.arrays import divide, epsilon
from jaxlogit._src.basics.factorizations import few_at_a_time
from jaxlogit._src.basics.links import log_softmax_tangent
from jaxlogit._src.curvature.base import Builder, Preconditioner
from jaxlogit._src.curvature.factored import from_factor
from jaxlogit._src.design.whitening import ALIASED_EPSILONS
from jaxlogit._src.problem.objective import Objective, Point


def _stack(upper: Array, rows: Array) -> Array:
    """The triangular factor of `upper` with `rows` below it."""
    return few_at_a_time(lambda both: jnp.linalg.qr(both, mode="r"), jnp.concatenate([upper, rows]))


def orthogonal(objective: Objective) -> Builder:
    width = objective.design.width
    k = objective.shape[1] if len(objective.shape) > 1 else 1
    classes = jnp.eye(k, dtype=objective.weights.dtype)
    empty = jnp.zeros((width * k, width * k), classes.dtype)

    def kernel(block: Array, weights: Array, curvature: Array) -> tuple[None, Array]:
        if k == 1:
            return None, _stack(empty, jnp.sqrt(weights * curvature)[:, None] * block)

        # A softmax row's Hessian is the sum over classes of p * outer(d log p, d log p).
        def add_class(upper: Array, c: Array) -> tuple[Array, None]:
            slope = jax.vmap(lambda dz: log_softmax_tangent(curvature, dz)[:, c], 0, 1)(classes)
            root = jnp.sqrt(weights * curvature[:, c])[:, None] * slope
            rows = (block[:, :, None] * root[:, None, :]).reshape(len(block), -1)
            return _stack(upper, rows), None

        return None, jax.lax.scan(add_class, empty, jnp.arange(k))[0]

    def build(point: Point) -> Preconditioner:
        curvature = objective.curvature_at(point)
        upper = objective.design.scan(kernel, objective.weights, curvature, merge=_stack)[1]
        prior = jnp.kron(jnp.diag(jnp.sqrt(objective.penalty.l2)), classes)
        if k > 1:
            # Pin each feature's sum over classes, which no step changes.
            typical = jnp.sqrt(jnp.sum(upper**2, axis=0).reshape(width, k).mean(axis=1) / k)
            prior = jnp.concatenate(
                [prior, jnp.kron(jnp.diag(typical), jnp.ones_like(classes[:1]))]
            )
        upper = _stack(upper, prior)
        scale = divide(1, jnp.linalg.norm(upper, axis=0))
        _, singular, right = few_at_a_time(jnp.linalg.svd, jnp.nan_to_num(upper * scale))
        kept = singular > 2 * ALIASED_EPSILONS * epsilon(singular) * singular[0]
        stretch = divide(1, jnp.where(kept, singular, 0))
        found = from_factor(objective, scale[:, None] * right.T * stretch, 0.5)
        return replace(found, inflation=jnp.sum(stretch**2))

    return build
