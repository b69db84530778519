"""The Hessian's diagonal on centred columns: for any number of features."""

import jax.numpy as jnp
from jax import Array

from jaxlogit._src.basics.arrays import along_rows, divide, epsilon
from jaxlogit._src.curvature.base import Builder, Preconditioner
from jaxlogit._src.problem.objective import Objective, Point

_INTERCEPT_TRUST = 1e-2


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
            # Centring has made the intercept independent of the features.
            counted = jnp.where(is_feature, trust, _INTERCEPT_TRUST) * spread
            centred, step = inverse(counted, r)
            unmeasured = (r != 0) & ~(spread + ridge > 0)
            return jnp.sum(jnp.where(unmeasured, jnp.inf, centred * step)) / 2

        return Preconditioner(solve, bound, solve, restrict, second)

    return restrict(None)


def diagonal(objective: Objective) -> Builder:
    def build(point: Point) -> Preconditioner:
        variance = objective.variance(objective.curvature_at(point))
        return column_scaling(objective, variance, 8 * epsilon(variance))

    return build
