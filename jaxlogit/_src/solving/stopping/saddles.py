"""Where a loss may not be convex, a point without a gradient need not be a minimum."""

import jax.numpy as jnp
from jax import Array

from jaxlogit._src.execution.blocks import Totals, row_totals
from jaxlogit._src.numerics.arrays import TRUE, arbitrary, as_float, divide, inner
from jaxlogit._src.numerics.linear_cg import Operator, Progress, conjugate_gradients
from jaxlogit._src.problem.objective import Objective
from jaxlogit._src.problem.rows import Curvature

_MAX_STEPS = 100
"""Extreme eigenvalues are the first that conjugate gradients meet."""

_ROUNDING = 1e-3
"""Negative curvature below this share of the preconditioner's may be a flat direction."""

_FALL = 100
"""A step off a saddle aims to gain this many times `tol`, enough to show in the objective."""


def may_curve_down(objective: Objective, curvature: Curvature) -> Array:
    if objective.model.logit_shape or any(not term.penalty.convex for term in objective.terms):
        return TRUE
    return _any_negative(curvature.total).maxima


@row_totals
def _any_negative(values: Array) -> Totals:
    return Totals(maxima=jnp.any(values < 0))


def way_down(
    hessian: Operator, precondition: Operator, gradient: Array, tol: Array, wanted: Array
) -> tuple[Array, Array]:
    """Whether some direction curves down, and a step along it.

    Conjugate gradients cannot solve a system in general position without meeting one.
    """

    def unfinished(progress: Progress) -> Array:
        # Far past an ordinary solve, so that a direction with a small share of `rhs` is met too.
        return progress.remaining > 1e-9 * progress.decrease

    rhs = hessian(as_float(arbitrary(gradient.shape)))
    steps = jnp.where(wanted, _MAX_STEPS, 0)
    found = conjugate_gradients(hessian, rhs, precondition, unfinished, steps)
    side = jnp.where(inner(gradient, found.direction) > 0, -1, 1)
    length = jnp.sqrt(divide(2 * _FALL * tol, -found.curvature))
    return found.curvature < -_ROUNDING * found.remaining, side * length * found.direction
