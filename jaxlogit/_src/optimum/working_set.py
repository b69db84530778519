"""L1 on many columns: solve on the few that matter, then check the rest in one pass."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlogit._src.basics.arrays import along_rows, by_row, integer
from jaxlogit._src.basics.types import Status
from jaxlogit._src.execution import plan
from jaxlogit._src.execution.control import only_if
from jaxlogit._src.execution.plan import BAND
from jaxlogit._src.problem.objective import Objective, Point
from jaxlogit._src.solvers.driver import Outcome
from jaxlogit._src.stopping.criteria import Check

_MAX_ROUNDS = 30
"""The set can double in each. After these, the whole problem is solved instead."""
_NEAR = 0.9
"""A column whose gradient is this close to its penalty is likely to enter during the solve."""


def picks_columns(objective: Objective) -> bool:
    design = objective.design
    applies = (
        objective.penalty.l1 is not None and design.matrix.can_take_rows and not objective.terms
    )
    return applies and plan.working_set_size(*design.shape) > 0


class _Round(NamedTuple):
    outcome: Outcome
    """Over all the columns. It is converged only if it is the optimum of the whole problem."""
    violates: Array
    """The columns that are free to move."""
    goes_on: Array
    rounds: Array


def solve_on_working_sets(
    objective: Objective, theta: Array, solve: Callable[[Objective, Point, Array], Outcome]
) -> Outcome:
    """`solve(objective, start, n_iter)` continues from `n_iter` iterations."""
    design, penalty = objective.design, objective.penalty
    capacity = plan.working_set_size(*design.shape)

    def needed(point: Point) -> Array:
        return by_row(point.theta != 0) | (penalty.l1 == 0)

    def violates(point: Point) -> Array:
        return by_row(penalty.face(point.theta, point.gradient).open)

    def doubtful(point: Point, gap: Array) -> Array:
        """The columns whose gradient, at the dual point of the set's gap, may free them."""
        slack = penalty.subgradient(point.theta, point.gradient)[1]
        # That point is `sqrt(gap)` from here, and a factor of 2 covers the limits on its moves.
        return by_row(slack < 2 * jnp.sqrt(gap * objective.moments_at(point)[2]))

    def has_room(point: Point) -> Array:
        return needed(point).sum() < capacity - BAND // 4

    def choose(search: _Round) -> tuple[Array, Array]:
        """Columns in order of merit, with any intercept first, and how many of them to use."""
        point = search.outcome.point
        kept = needed(point)
        ratio = by_row(jnp.abs(point.gradient)) / penalty.l1
        ratio = jnp.where(search.violates, jnp.maximum(ratio, 1), jnp.where(ratio < 1, ratio, 0))
        # Doubling keeps a cold start from filling the set with columns that soon drop out.
        wanted = jnp.minimum((kept | (ratio > _NEAR)).sum(), 2 * kept.sum() + BAND // 2)
        count = jnp.clip(-(-wanted // BAND) * BAND, BAND, capacity).astype(np.int32)
        # Without the barrier, XLA merges later slices into this and then sorts every value.
        return lax.optimization_barrier(lax.top_k(jnp.where(kept, np.inf, ratio), capacity))[
            1
        ], count

    def one_round(search: _Round) -> _Round:
        point, (chosen, count) = search.outcome.point, choose(search)
        used = jnp.arange(len(chosen)) < count
        its_penalty = jax.tree.map(lambda per_row: per_row[chosen], penalty)
        # An unused place holds an empty column, which a penalty keeps at zero.
        its_penalty = replace(its_penalty, l1=jnp.where(used, its_penalty.l1, 1))
        part = replace(objective, design=design.columns(chosen, count), penalty=its_penalty)
        theta, gradient = (along_rows(used, a) * a[chosen] for a in (point.theta, point.gradient))
        start = point._replace(theta=theta, gradient=gradient)
        found = solve(part.in_the_limit(), start, search.outcome.n_iter)

        def scatter(values: Array) -> Array:
            whole = jnp.zeros((design.width, *values.shape[1:]), values.dtype)
            return whole.at[chosen].set(along_rows(used, values) * values)

        after, check = objective.evaluate(scatter(found.point.theta)), found.check
        check = check._replace(target=scatter(check.target), separating=scatter(check.separating))
        free, outside = violates(after), ~scatter(used)
        free = only_if(~(free & outside).any(), lambda: doubtful(after, check.gap), free)
        complete, converged = ~(free & outside).any(), found.status == Status.CONVERGED.value
        status = jnp.where(converged & complete, found.status, Status.MAX_ITER.value)
        goes_on = converged & ~complete & has_room(after) & (search.rounds < _MAX_ROUNDS)
        outcome = Outcome(after, check, found.n_iter, status, None)
        return _Round(outcome, free, goes_on, search.rounds + 1)

    start, zero = objective.evaluate(theta), integer(0)
    wanted = objective.tally.valid & start.finite & has_room(start)
    blank = Outcome(start, Check.blank(start.theta), zero, integer(Status.MAX_ITER), None)
    search = _Round(blank, violates(start), wanted, zero)
    return lax.while_loop(lambda search: search.goes_on, one_round, search).outcome
