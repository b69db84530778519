"""A bound on the gap to the optimum, from any step: see docs/derivation.md.

The slopes that the step predicts for the rows are a dual point. What they leave is found by
a product with X, and the penalties pay for it. So a poor step loosens the bound, but it holds.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxlogit._src.aliases import PyTree
from jaxlogit._src.execution.blocks import Totals, row_totals
from jaxlogit._src.numerics.arrays import (
    along_rows,
    by_row,
    divide,
    epsilon,
    float_dtype,
    inner,
    real,
)
from jaxlogit._src.problem.models.base import Model
from jaxlogit._src.problem.objective import Objective, Point
from jaxlogit._src.problem.rows import Curvature, Rows, respond_to_move

_REAL_CUT = 0.1
"""A step along a separating direction is cut by half, and rounding by far less than this share."""
_LAST_DIGITS = 2
"""A sum in float32 is taken to be off by this many last digits of its terms."""
_LEAST_CURVATURE = 1e-4
"""Without the Hessian, a column is taken to keep this share of its mean square as curvature."""
_OUTLYING = 1e4
"""A column whose mean square is this many times its typical cell's has outlying cells."""
_MOST_CURVATURE = 0.25
"""`p * (1 - p)` at its peak, to which rounding may move any row."""
_SETTLED_MARGIN = 30
"""At this many logits from its boundary, a row's loss is below 1e-13."""


class DualPoint(NamedTuple):
    gradient: Array
    """The gradient of the smooth part, with the dual point's slopes in place of the rows' own."""
    distance: Array
    """The rows' chi-squared divergences, plus the step's squared length under the penalties."""
    outran: Array
    """Whether the step goes further than the curvature of some row lasts."""


def dual_point(
    objective: Objective, point: Point, logits: Array, curvature: Curvature, step: Array
) -> DualPoint:
    """The dual point that `step` predicts.

    Only the rows of this `objective` move, which may be some of those that gave `point`.
    """
    respond = Partial(_limited_response, objective.model)
    rows = *curvature.factors, logits, *objective.rows[:2]
    change, (distance, cut) = objective.design.sweep(step, respond, *rows)
    prior = objective.prior_change(point, step)
    # Only rounding, or a loss that curves down, can make this negative.
    distance = jnp.abs(distance + inner(step, prior))
    return DualPoint(point.gradient + change + prior, distance, cut > 0)


def _limited_response(
    model: Model, dz: Array, factor: Array, own: PyTree, z: Array, weights: Array, y: Array
) -> tuple[Array, tuple[Array, Array]]:
    dz = jnp.where(along_rows(weights > 0, dz), dz, 0)
    move = model._limit_move(z, model._targets(y), dz)
    response, whole = (respond_to_move(model, a, factor, own)[0] for a in (move, dz))
    cut = by_row(jnp.abs(response - whole)) > _REAL_CUT * by_row(jnp.abs(whole))
    return response, (jnp.sum(response * move), cut.sum(dtype=response.dtype))


def bound(
    objective: Objective, point: Point, distance: ArrayLike, left: Array, tolerated: Array
) -> Array:
    """Bound the gap, from a dual point's `distance` and the subgradient that it has `left`."""
    penalty, left = objective.penalty, jnp.abs(objective.centre(left))
    left = jnp.where(left <= tolerated, 0, left)
    by_ridge = jnp.where(left == 0, 0, left**2 / (2 * along_rows(penalty.l2, left)))
    rest = real(0)
    if penalty.l1 is not None and objective.convex and objective.model._is_built_in:
        # No loss is negative, so the lasso's term is at most J, here and at the optimum.
        by_l1 = 2 * point.value * left / along_rows(penalty.l1, left)
        rest = jnp.where(by_l1 < by_ridge, by_l1, 0).max()
        by_ridge = jnp.where(by_l1 < by_ridge, 0, by_ridge)
    if objective.centre.applies:
        # Dropping what the classes share would save its sums of squares too.
        common = point.theta - objective.centre(point.theta)
        rest += penalty.ridge(common) + sum(t(common) for t in objective.terms if t.is_factored)
    return (jnp.sqrt(distance) + jnp.sqrt(by_ridge.sum())) ** 2 + rest


def subgradient(objective: Objective, point: Point, gradient: Array) -> Array:
    """The minimum-norm subgradient at `point`, if the smooth part had this `gradient`."""
    if objective.penalty.smooth:
        return gradient
    return objective.penalty.subgradient(point.theta, gradient)[0]


def rounding_allowance(
    objective: Objective, point: Point, logits: Array, inverse: Array | None
) -> Array | float:
    """The gap that float32 may hide, where no wider dtype is at hand.

    `inverse` is the diagonal of the inverse Hessian. Without it the ridge serves, and a column
    that has none is taken to be far from collinear.
    """
    if float_dtype() == np.float64:
        return 0.0
    design, theta = objective.design, point.theta
    squares = objective.moments_at(point)[2]
    typical = along_rows(objective.typical_squares(), theta)
    if inverse is None:
        inverse = divide(1, along_rows(objective.penalty.l2, theta) + _LEAST_CURVATURE * typical)
    # A direction that was left out may be real, if a column's outlying cells outweigh its others.
    outlying = squares > _OUTLYING * typical * squares[0]
    inverse = jnp.where(outlying & (inverse == 0), np.inf, inverse)
    scale = objective.model._loss_scale(objective.summary.labels)
    sizes = by_row(jnp.abs(theta))
    shifted = inner(design.per_column(jnp.abs(design.shift * design.scale)), sizes)
    error = design.times(sizes, jnp.abs)
    blur = _blur(objective.model, objective.rows, logits, error, shifted).sums
    leverage = jnp.where(squares > 0, squares * inverse, 0).sum()
    return blur + (_LAST_DIGITS * epsilon()) ** 2 * scale * leverage


@row_totals
def _blur(model: Model, rows: Rows, z: Array, terms: Array, shifted: Array) -> Totals:
    """What the rounding of the logits may add to the loss."""
    error, y = _LAST_DIGITS * epsilon() * (terms + shifted), model._targets(rows.y)
    margins = model._certainty(z, y)
    if z.ndim == 2:
        margins = jnp.where(model._class_targets(y) > 0, np.inf, margins).min(axis=1)
    curvature = by_row(jnp.abs(model._variance(model._curvature(z, y))))
    curvature = jnp.maximum(curvature, _MOST_CURVATURE)
    counts = (rows.weights > 0) & ~(margins - 2 * error > _SETTLED_MARGIN)
    return Totals(jnp.where(counts, rows.weights * curvature * error**2, 0).sum())
