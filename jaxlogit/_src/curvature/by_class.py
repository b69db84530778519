"""Softmax's Hessian without its coupling between classes: one block a class."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit._src.basics.arrays import cross, matmul
from jaxlogit._src.curvature.base import Preconditioner
from jaxlogit._src.design.whitening import damped_inverse_factor
from jaxlogit._src.problem.objective import Objective

_DAMPING = 0.1
_TRUST = 1e-3
"""The share of the data's curvature that the bound counts on, since coupling cancels much of it."""


def class_blocks(
    objective: Objective, curvature: Array, basis: Array, gradient: Array
) -> Preconditioner:
    """Factored in a `basis` that has made the features well conditioned."""
    width, k = objective.shape

    def kernel(block: Array, variance: Array) -> Array:
        columns = matmul(block, basis).T
        weighted = (variance.T[:, None, :] * columns).reshape(k * width, -1)
        return matmul(weighted, columns.T).reshape(k, width, width)

    data = objective.design.total(kernel, objective.variance(curvature))
    # Far from the optimum, a direction whose rows look saturated would take a wild step.
    floor = _DAMPING * jnp.linalg.norm(cross(basis, gradient)) * jnp.eye(width)
    ridge = cross(basis, objective.penalty.hessian_times(basis))
    both = jnp.concatenate([data + floor, _TRUST * data]) + ridge
    likely, cautious = matmul(basis, jax.vmap(damped_inverse_factor)(both)).reshape(2, k, width, -1)

    def whiten(factors: Array, r: Array) -> Array:
        return jnp.sum(factors * objective.centre(r).T[:, :, None], axis=1)

    def solve(r: Array) -> Array:
        return objective.centre(jnp.sum(likely * whiten(likely, r)[:, None, :], axis=2).T)

    return Preconditioner(solve, lambda r: jnp.sum(whiten(cautious, r) ** 2) / 2)
