"""The Hessian's diagonal on centred columns: for any number of features."""

import jax.numpy as jnp
from jax import Array

from jaxlogit._src.arrays import along_rows, divide, epsilon, inner
from jaxlogit._src.curvature.base import Builder, Preconditioner
from jaxlogit._src.objective import Objective, Point


def column_scaling(objective: Objective, variance: Array, trust: float) -> Preconditioner:
    """`trust` is the share of the data's curvature that the bound counts on in any direction."""
    design = objective.design
    first, second = design.moments(variance)
    is_feature = along_rows(design.pad(jnp.ones(len(design.scale), bool), False), first)
    mean = jnp.zeros_like(first)
    if design.intercept:
        mean = jnp.where(is_feature, divide(first, first[0]), 0)
    spread = jnp.maximum(second - mean * first, 16 * epsilon(second) * second)
    ridge = along_rows(objective.penalty.l2, spread)

    def restrict(open: Array | None) -> Preconditioner:
        def inverse(curvature: Array, r: Array) -> tuple[Array, Array]:
            centred = r - mean * r[0]
            step = divide(centred, curvature + ridge)
            return centred, step if open is None else open * step

        def solve(r: Array) -> Array:
            step = inverse(spread, objective.centre(r))[1]
            level = step - jnp.sum(mean * step, axis=0)
            return objective.centre(jnp.where(is_feature, step, level))

        def bound(r: Array) -> Array:
            return inner(*inverse(trust * spread, r)) / 2

        return Preconditioner(solve, bound, solve, restrict, second)

    return restrict(None)


def diagonal(objective: Objective) -> Builder:
    def build(point: Point) -> Preconditioner:
        return column_scaling(objective, objective.variance(objective.curvature_at(point)), 1e-6)

    return build
