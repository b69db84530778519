"""The Hessian itself, by Cholesky, from all rows or from a sample of them."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.basics import models
from jaxlogit._src.basics.arrays import cross, inner, matmul
from jaxlogit._src.curvature.base import Builder, Preconditioner
from jaxlogit._src.curvature.by_class import class_blocks
from jaxlogit._src.curvature.sampling import draw_rows
from jaxlogit._src.design.whitening import damped_inverse_factor, whitening
from jaxlogit._src.problem.objective import Objective, Point

_COUPLED_TRUST = 0.1


def from_factor(objective: Objective, factor: Array, trust: float) -> Preconditioner:
    """`M^-1 = factor @ factor.T`, where the Hessian is taken to be at least `trust * M`."""

    def solve(r: Array) -> Array:
        return objective.centre(matmul(factor, cross(factor, r.ravel())).reshape(r.shape))

    return Preconditioner(solve, lambda r: inner(r, solve(r)) / (2 * trust))


def factored(
    objective: Objective, sample: tuple[Array, int] | None = None, coupled: bool = True
) -> Builder:
    """`sample` is each row's importance, and how many rows to draw.

    Unless `coupled`, softmax classes are factored one by one.
    """

    def build(point: Point) -> Preconditioner:
        curvature = objective.curvature_at(point)
        variance = objective.variance(curvature).reshape(len(curvature), -1).sum(axis=1)
        part, draft = objective, None
        if sample is not None:
            # A saturated row may still be all the curvature that a rare column has.
            floor = 0.3 * objective.weights * variance.sum()
            rows, boost = draw_rows((variance + floor) * sample[0], sample[1])
            part, curvature = objective.take(rows, objective.weights[rows] * boost), curvature[rows]
            draft = part.design.gram(variance[rows] * boost)
        basis = whitening(objective.design, variance, objective.penalty.l2, draft)
        if curvature.ndim == 1:
            found = from_factor(objective, basis.vectors, 0.5 if sample is None else 0.05)
        elif not coupled:
            found = class_blocks(part, curvature, basis.vectors, point.gradient)
        else:
            found = _couple_classes(part, curvature, basis.vectors)
        return replace(found, inflation=basis.inflation)

    return build


def _couple_classes(objective: Objective, curvature: Array, basis: Array) -> Preconditioner:
    """The softmax Hessian, factored in a `basis` that has made the features well conditioned."""
    width, k = objective.shape
    classes = jnp.eye(k, dtype=basis.dtype)

    def kernel(block: Array, weights: Array, curvature: Array) -> Array:
        block = matmul(block, basis)

        def rows_of(one_class: Array) -> Array:
            pull = weights[:, None] * models.row_hessian_times(
                objective.model, curvature, one_class
            )
            return cross(block, (pull[:, :, None] * block[:, None, :]).reshape(len(block), -1))

        return lax.map(rows_of, classes).reshape(k * width, k * width)

    ridge = cross(basis, objective.penalty.hessian_times(basis))
    hessian = objective.design.total(kernel, objective.weights, curvature) + jnp.kron(
        classes, ridge
    )

    factor = damped_inverse_factor(hessian)

    def solve(r: Array) -> Array:
        step = matmul(factor, cross(factor, cross(objective.centre(r), basis).ravel()))
        return objective.centre(matmul(basis, step.reshape(k, width).T))

    return Preconditioner(solve, lambda r: inner(r, solve(r)) / (2 * _COUPLED_TRUST))
