"""The test for separation: a direction that fits some rows better for ever and none worse.

Large margins alone prove nothing. The candidate is the fit itself, projected so that it leaves
the rows that are not yet saturated unchanged, and it counts only if it then harms no row. So a
verdict of separation is always backed by a direction that shows it.
"""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src import models
from jaxlogit._src.arrays import along_rows, epsilon
from jaxlogit._src.curvature.base import Preconditioner
from jaxlogit._src.linear_cg import Progress, conjugate_gradients
from jaxlogit._src.objective import Objective, Point

_SATURATED_MARGIN = 4.6  # odds of 100 to 1
_ROUNDS = 6
_MAX_PROJECTION_STEPS = 100


class _Search(NamedTuple):
    direction: Array
    held: Array
    """For each row and class, whether the direction must leave its logit level with the label's."""
    rounds: Array
    found: Array
    searching: Array


def separating_direction(
    objective: Objective, point: Point, preconditioner: Preconditioner, wanted: Array
) -> tuple[Array, Array]:
    """Whether a separating direction was found, and which rows of `theta` it uses."""
    binary = point.theta.ndim == 1
    lower, upper = objective.penalty.box(point.theta)
    # A bound on the side that a coefficient has gone to keeps it finite.
    unbounded = jnp.isinf(jnp.where(point.theta > 0, upper, lower))
    free = along_rows(objective.penalty.unpenalized, point.theta) & unbounded
    precondition = preconditioner.within(None if objective.penalty.smooth else free).solve
    counted = objective.weights > 0
    y = objective.targets
    precision = min(100 * epsilon(y), 1e-9 if y.dtype == jnp.float64 else 1)

    def leads(z: Array) -> Array:
        """How far the label's logit is ahead of each other class."""
        if binary:
            return jnp.where(y == 1, z, jnp.where(y == 0, -z, -jnp.abs(z)))
        return jnp.where(y > 0, z, jnp.inf).min(axis=1, keepdims=True) - z

    def over_rows(values: Array) -> Array:
        return jnp.where(along_rows(counted, values), values, 0)

    margins = leads(point.logits)
    # A held row needs curvature to be held by, however saturated it is.
    capped = jnp.minimum(margins, _SATURATED_MARGIN)
    capped = jnp.maximum(capped, -_SATURATED_MARGIN)

    def project(search: _Search) -> Array:
        z = jnp.where(search.held, -capped, -1e4)
        curvature = models.row_curvature(objective.model, z)
        unpenalized = replace(
            objective, penalty=objective.penalty._replace(l2=0 * objective.penalty.l2)
        )

        def operator(v: Array) -> tuple[Array, Array]:
            product, dz = unpenalized.hessian_times(curvature, v)
            return free * product, dz

        pull, start = operator(search.direction)

        def unfinished(progress: Progress) -> Array:
            left = over_rows(leads(start - progress.image))
            slip = jnp.max(jnp.where(search.held, jnp.abs(left), 0))
            return (left.max() > 0.5) & (slip > precision * left.max() / 10)

        steps = jnp.where(search.rounds > 0, _MAX_PROJECTION_STEPS, 0)
        removed = conjugate_gradients(
            operator, pull, lambda r: free * precondition(r), unfinished, steps
        )
        return search.direction - removed.solution

    def attempt(search: _Search) -> _Search:
        first = search.rounds == 0
        direction = project(search)
        # Without this, rounding left in other columns could hide the harm that a real one does.
        size = jnp.abs(direction).reshape(len(direction), -1).max(axis=1)
        noise = ~first & (size < 10 * precision * size.max())
        direction = jnp.where(along_rows(noise, direction), 0, direction)
        gains = over_rows(leads(objective.design.times(direction)))
        rounding = objective.design.times(jnp.where(noise, 0, size), jnp.abs)
        harmed = gains < -along_rows(jnp.where(first, 0, precision * rounding), gains)
        lifts = gains.max() > jnp.where(first, 0, 1)
        allowed = (direction == 0) | jnp.isinf(jnp.where(direction > 0, upper, lower))
        found = lifts & ~harmed.any() & allowed.all()
        held = search.held | (harmed & ~first)
        more = ~found & lifts & (search.rounds < _ROUNDS)
        return _Search(direction, held, search.rounds + 1, found, more)

    has_free_feature = jnp.any(free[int(objective.design.intercept) :])
    start = _Search(
        direction=free * objective.centre(point.theta),
        held=margins < _SATURATED_MARGIN,
        rounds=jnp.int32(0),
        found=jnp.zeros((), bool),
        searching=wanted & has_free_feature & (over_rows(margins).max() > _SATURATED_MARGIN),
    )
    search = lax.while_loop(lambda search: search.searching, attempt, start)
    used = jnp.abs(search.direction).reshape(len(free), -1).max(axis=1) > 0
    return search.found, search.found & used
