"""Whether parameters that a user brings are the optimum of the problem that comes with them.

They are refused only if a point is found at which the objective, in float64, is clearly lower. No
such point exists beside a fit that has converged, however rough the Hessian that leads the search.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlogit._src.execution.primitive import Lanes, call
from jaxlogit._src.numerics.arrays import FALSE, TRUE, cross, epsilon, inner, matmul
from jaxlogit._src.numerics.trials import backtrack
from jaxlogit._src.problem.objective import Objective, widened
from jaxlogit._src.problem.results import Params

_GAP, _GAP_TIMES_ROWS = 1e-5, 0.05
"""Ten times float32's default `tol`, which leaves room for a peer's fit. Within the lesser of the
two, no coefficient is more than a third of a standard error from its optimum."""
_BOUND_ROUNDING = 1e-6
"""A coefficient that float32 held at a bound may be this share beyond it in float64."""


def is_optimum(objective: Objective, params: Params, factor: Array) -> Array:
    """`factor @ factor.T` is near the inverse Hessian over `theta.ravel()`, or 0 in some rows."""
    return call(_no_descent, objective, params, factor, like=FALSE, x64=objective.wide)


def _no_descent(_: Lanes, objective: Objective, params: Params, factor: Array) -> Array:
    objective, params, factor = widened((objective, params, factor))
    start = objective.evaluate(objective.from_tree(params))
    theta, orthant = start.theta, objective.penalty.orthant(start.theta, start.gradient)
    rows = jnp.sum(objective.rows.weights > 0)
    allowed = jnp.minimum(_GAP, _GAP_TIMES_ROWS / rows)
    allowed *= objective.model._loss_scale(objective.summary.labels)
    allowed += 4 * epsilon() * jnp.abs(start.value)

    # Newton's step leaves out a coefficient at a kink, and one whose curvature has underflowed.
    gradient = (orthant.free * (start.gradient + orthant.slope)).ravel()
    newton = jnp.where(factor.any(axis=1), matmul(factor, cross(factor, gradient)), gradient)
    # One outlying row can block that step, but not the undoing of a penalty's shrinkage.
    stretch = jnp.sign(inner(gradient, theta.ravel())) * theta.ravel()

    def falls_along(step: Array) -> Array:
        def attempt(length: Array) -> tuple[Array, Array]:
            moved = theta - length * step.reshape(theta.shape)
            there = objective.evaluate(jnp.clip(moved, orthant.lower, orthant.upper))
            return TRUE, there.value < start.value - allowed

        # A convex function stays above its tangent, so at an optimum little need be tried.
        slope = inner(gradient, step)
        is_finite = jnp.isfinite(slope)
        shortest = jnp.where(is_finite & (slope > 0), allowed / slope, np.inf)
        return backtrack(attempt, ~is_finite, shortest, ratio=2)

    fell = lax.map(falls_along, jnp.stack([newton, stretch])).any()
    beyond = jnp.abs(theta - jnp.clip(theta, *objective.penalty.box(theta)))
    feasible = (beyond <= _BOUND_ROUNDING * jnp.abs(theta)).all()
    return start.finite & feasible & ~fell
