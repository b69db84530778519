"""A start near the optimum of a tall problem, from a fit to a small sample of its rows."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.basics.arrays import cross, divide, inner, matmul, zeros_like_result
from jaxlogit._src.curvature.sampling import draw_rows, row_importance
from jaxlogit._src.design.whitening import inverse_factor
from jaxlogit._src.problem.objective import Objective, Point
from jaxlogit._src.solvers.line_search import line_search

_ROWS_PER_PARAMETER = 100
_LEAST_ROWS = 4096
_AMPLE_ROWS = 20_000
_MAX_STEPS = 8


def sample_size(objective: Objective) -> int:
    """The rows to sample, or 0 where a sample would save nothing."""
    design = objective.design
    # The tolerance tightens as rows are added, so a sample of fixed size would fall behind.
    share = max(min(design.n_rows // 16, _AMPLE_ROWS), design.n_rows // 32)
    size = max(_ROWS_PER_PARAMETER * objective.size, share)
    applies = len(objective.shape) == 1 and design.can_take_rows and objective.convex
    pays = _LEAST_ROWS <= size <= design.n_rows // 16
    return size if applies and pays and objective.penalty.smooth else 0


def _sample_optimum(objective: Objective, theta: Array, size: int) -> tuple[Array, Array]:
    """Newton's method on the sample. Returns its answer, and the sample's objective at `theta`."""
    importance = row_importance(objective.design, objective.weights, size)
    rows, boost = draw_rows(objective.weights * (1 + importance), size)
    weights = objective.weights[rows] * boost
    sample = objective.take(rows, divide(weights, weights.sum()))
    # A prior worth less than a row keeps a rare dummy, which the sample may separate, in range.
    design = objective.design
    ridge = design.pad(jnp.full(len(design.scale), 0.1 / design.n_rows))
    sample = replace(sample, penalty=sample.penalty._replace(l2=sample.penalty.l2 + ridge))

    def step(state: tuple[Point, Array, Array]) -> tuple[Point, Array, Array]:
        point, steps, _ = state
        gram = sample.design.gram(sample.variance(sample.curvature_at(point)))
        factor = inverse_factor(gram + jnp.diag(sample.penalty.l2), 1e-4)[0]
        whitened = cross(factor, point.gradient)
        after, moved = line_search(sample, point, -matmul(factor, whitened))
        # Closer than its own sampling error would be wasted.
        far = inner(whitened, whitened) > 10 * point.value * objective.size / size
        return after, steps + 1, moved & far & (steps + 1 < _MAX_STEPS)

    first = sample.evaluate(theta)
    last = lax.while_loop(lambda state: state[2], step, (first, jnp.int32(0), jnp.ones((), bool)))[
        0
    ]
    return last.theta, first.value


def warm_start(objective: Objective, theta: Array, size: int) -> Point:
    """The sample's optimum, unless it fits all the rows worse than `theta` fits the sample."""
    candidate, bar = _sample_optimum(objective, theta, size)

    def attempt(state: tuple[Point, Array, Array]) -> tuple[Point, Array, Array]:
        point = objective.evaluate(jnp.where(state[1], candidate, theta))
        return point, jnp.zeros((), bool), state[1] & ~(point.value < bar)

    yes = jnp.ones((), bool)
    start = (zeros_like_result(objective.evaluate, theta), yes, yes)
    return lax.while_loop(lambda state: state[2], attempt, start)[0]
