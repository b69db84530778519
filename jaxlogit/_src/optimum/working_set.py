"""L1 on many columns: solve on the few that matter, then check the rest in one pass."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.basics.arrays import along_rows
from jaxlogit._src.basics.types import Status
from jaxlogit._src.design import Design, kind_of
from jaxlogit._src.design.columns import BAND, Columns
from jaxlogit._src.problem.objective import Objective, Point
from jaxlogit._src.solvers.driver import Outcome

_LARGEST = 4096
_MAX_ROUNDS = 30
_NEAR = 0.9
"""A column whose gradient is this close to its penalty is likely to enter during the solve."""


def working_set_size(X: Any) -> int:
    """The most columns that a working set of X holds, or 0 where it would not pay."""
    n, d = X.shape
    size = -(-min(n + BAND, _LARGEST, d // 4) // BAND) * BAND
    return size if d >= 512 and n <= 4 * d and kind_of(X) is Design else 0


class _Search(NamedTuple):
    point: Point
    outcome: Outcome
    settled: Array
    goes_on: Array
    rounds: Array


def _restricted(objective: Objective, chosen: Array, count: Array) -> Objective:
    """The objective over the first `count` of the `chosen` rows of theta, intercept first."""
    used, columns = jnp.arange(len(chosen)) < count, Columns.of(objective.design, chosen, count)
    penalty = jax.tree.map(lambda per_row: per_row[chosen], objective.penalty)
    # An unused place holds an empty column, which a penalty keeps at zero.
    penalty = penalty._replace(l1=jnp.where(used, penalty.l1, 1))
    return replace(objective, design=columns, penalty=penalty)


def solve_on_working_sets(
    objective: Objective,
    start: Point,
    valid: Array,
    solve: Callable[[Objective, Point, Array], Outcome],
) -> tuple[Point, Outcome, Array]:
    """The point reached, how, and whether it is the optimum of the whole problem.

    `solve(objective, start, n_iter)` continues from `n_iter` iterations.
    """
    size, penalty = working_set_size(objective.design.X), objective.penalty
    width = objective.design.width

    def by_row(values: Array) -> Array:
        return values.reshape(width, -1).max(axis=1)

    def attempt(point: Point, n_iter: Array) -> tuple[Point, Outcome, Array, Array]:
        needed = by_row(point.theta != 0) | (penalty.l1 == 0)
        urge = by_row(jnp.abs(point.gradient) / along_rows(penalty.l1, point.theta))
        violates = by_row(penalty.face(point.theta, point.gradient).open)
        urge = jnp.where(violates, urge, jnp.where(urge < 1, urge, 0))
        # Without the barrier, XLA merges later slices into this and then sorts every column.
        chosen = lax.optimization_barrier(lax.top_k(jnp.where(needed, jnp.inf, urge), size))[1]
        # Doubling keeps a cold start from filling the set with columns that soon drop out.
        wanted = jnp.minimum((needed | (urge > _NEAR)).sum(), 2 * needed.sum() + BAND // 2)
        count = jnp.minimum(-(-wanted // BAND) * BAND, size).astype(jnp.int32)
        used = jnp.arange(size) < count
        part = _restricted(objective, chosen, count)
        theta, gradient = (along_rows(used, a) * a[chosen] for a in (point.theta, point.gradient))
        outcome = solve(part, point._replace(theta=theta, gradient=gradient), n_iter)

        def scatter(values: Array, like: Array) -> Array:
            return like.at[jnp.where(used, chosen, width)].set(values, mode="drop")

        after = objective.evaluate(scatter(outcome.theta, point.theta))
        inside = scatter(used, jnp.zeros(width, bool))
        separating = scatter(outcome.separating, jnp.zeros(width, bool))
        complete = ~jnp.any(by_row(penalty.face(after.theta, after.gradient).open) & ~inside)
        outcome = outcome._replace(theta=after.theta, separating=separating)
        return after, outcome, complete, outcome.status == Status.CONVERGED.value

    def has_room(point: Point) -> Array:
        return (by_row(point.theta != 0) | (penalty.l1 == 0)).sum() < size - BAND // 4

    def one_round(search: _Search) -> _Search:
        point, outcome, complete, converged = attempt(search.point, search.outcome.n_iter)
        goes_on = converged & ~complete & has_room(point) & (search.rounds < _MAX_ROUNDS)
        return _Search(point, outcome, converged & complete, goes_on, search.rounds + 1)

    zero, no = jnp.int32(0), jnp.zeros((), bool)
    blank = Outcome.blank(start)
    search = _Search(start, blank, no, valid & start.finite & has_room(start), zero)
    search = lax.while_loop(lambda search: search.goes_on, one_round, search)
    return search.point, search.outcome, search.settled
