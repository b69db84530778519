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
    is_feature = along_rows(design.pad(jnp.ones(design.X.shape[1], bool), False), first)
    mean = jnp.zeros_like(first)
    if design.intercept:
        mean = jnp.where(is_feature, divide(first, first[0]), 0)
    spread = jnp.maximum(second - mean * first, 16 * epsilon(second) * second)
    ridge = along_rows(objective.penalty.l2, spread)

    def centred(r: Array) -> Array:
        return r - mean * r[0]

    def solve(r: Array) -> Array:
        step = divide(centred(r), spread + ridge)
        return objective.centre(jnp.where(is_feature, step, step - jnp.sum(mean * step, axis=0)))

    def bound(r: Array) -> Array:
        return inner(centred(r), divide(centred(r), trust * spread + ridge)) / 2

    return Preconditioner(solve, bound, solve)


def diagonal(objective: Objective) -> Builder:
    def build(point: Point) -> Preconditioner:
        return column_scaling(objective, objective.variance(objective.curvature_at(point)), 1e-6)

    return build
