"""The test for separation: a direction that fits some rows better for ever and none worse.

Large margins alone prove nothing. The candidate is the fit itself, projected so that it leaves
the rows that are not yet saturated unchanged, and it counts only if it then harms no row. So a
verdict of separation is always backed by a direction that shows it.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.basics import models
from jaxlogit._src.basics.arrays import along_rows, epsilon, only_if
from jaxlogit._src.basics.linear_cg import Progress, conjugate_gradients
from jaxlogit._src.curvature.base import Preconditioner
from jaxlogit._src.problem.objective import Objective, Point

SATURATED_MARGIN = 4.6  # odds of 100 to 1
ROUNDS = 6
MAX_PROJECTION_STEPS = 100


class _Search(NamedTuple):
    direction: Array
    held: Array
    """For each row and class, whether the direction must leave its logit level with the label's."""
    rounds: Array
    found: Array
    searching: Array


def precision_of(like: Array) -> float:
    """The share of a direction's effect that may be rounding."""
    return 1e-9 if like.dtype == jnp.float64 else 100 * epsilon(like)


def row_sizes(direction: Array) -> Array:
    return jnp.abs(direction).reshape(len(direction), -1).max(axis=1)


def label_leads(y: Array, z: Array) -> Array:
    """How far the label's logit is ahead of each other class."""
    if y.ndim == 1:
        return jnp.where(y == 1, z, jnp.where(y == 0, -z, -jnp.abs(z)))
    return jnp.where(y > 0, z, jnp.inf).min(axis=1, keepdims=True) - z


def holding_curvature(model: models.Model, held: Array, margins: Array) -> Array:
    """A held row needs curvature to be held by, however saturated it is. Others get none."""
    capped = jnp.clip(margins, -SATURATED_MARGIN, SATURATED_MARGIN)
    return models.row_curvature(model, jnp.where(held, -capped, -1e4))


def separating_direction(
    objective: Objective, point: Point, preconditioner: Preconditioner, wanted: Array
) -> tuple[Array, Array]:
    """Whether a separating direction was found, and which rows of `theta` it uses."""
    unpenalized = objective.penalty.unpenalized[int(objective.design.intercept) :].any()
    nothing = jnp.zeros((), bool), jnp.zeros(len(point.theta), bool)
    return only_if(
        wanted & unpenalized, partial(_search, objective, preconditioner), point, nothing
    )


def _search(
    objective: Objective, preconditioner: Preconditioner, point: Point
) -> tuple[Array, Array]:
    lower, upper = objective.penalty.box(point.theta)
    # A bound on the side that a coefficient has gone to keeps it finite.
    unbounded = jnp.isinf(jnp.where(point.theta > 0, upper, lower))
    free = along_rows(objective.penalty.unpenalized, point.theta) & unbounded
    precondition = preconditioner.within(None if objective.penalty.smooth else free).solve
    counted = objective.weights > 0
    y = objective.targets
    precision, leads = precision_of(y), partial(label_leads, y)

    def over_rows(values: Array) -> Array:
        return jnp.where(along_rows(counted, values), values, 0)

    margins = leads(point.logits)

    def project(search: _Search) -> Array:
        curvature = holding_curvature(objective.model, search.held, margins)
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

        steps = jnp.where(search.rounds > 0, MAX_PROJECTION_STEPS, 0)
        removed = conjugate_gradients(
            operator, pull, lambda r: free * precondition(r), unfinished, steps
        )
        return search.direction - removed.solution

    def attempt(search: _Search) -> _Search:
        first = search.rounds == 0
        direction = project(search)
        # Without this, rounding left in other columns could hide the harm that a real one does.
        size = row_sizes(direction)
        noise = ~first & (size < 10 * precision * size.max())
        direction = jnp.where(along_rows(noise, direction), 0, direction)
        gains = over_rows(leads(objective.design.times(direction)))
        rounding = objective.design.times(jnp.where(noise, 0, size), jnp.abs)
        harmed = gains < -along_rows(jnp.where(first, 0, precision * rounding), gains)
        lifts = gains.max() > jnp.where(first, 0, 1)
        allowed = (direction == 0) | jnp.isinf(jnp.where(direction > 0, upper, lower))
        found = lifts & ~harmed.any() & allowed.all()
        held = search.held | (harmed & ~first)
        more = ~found & lifts & (search.rounds < ROUNDS)
        return _Search(direction, held, search.rounds + 1, found, more)

    has_free_feature = jnp.any(free[int(objective.design.intercept) :])
    start = _Search(
        direction=free * objective.centre(point.theta),
        held=margins < SATURATED_MARGIN,
        rounds=jnp.int32(0),
        found=jnp.zeros((), bool),
        searching=has_free_feature & (over_rows(margins).max() > SATURATED_MARGIN),
    )
    search = lax.while_loop(lambda search: search.searching, attempt, start)
    used = row_sizes(search.direction) > 0
    return search.found, search.found & used
