"""L1 on many columns: solve on the few that matter, then check the KKT conditions of the rest.

Only the few are widened to float64. The check of the rest allows for its own rounding.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlogit._src.execution import plan
from jaxlogit._src.execution.plan import BAND
from jaxlogit._src.execution.primitive import Lanes, call
from jaxlogit._src.numerics.arrays import along_rows, by_row, divide, integer, real
from jaxlogit._src.problem.objective import Objective, widened
from jaxlogit._src.problem.rows import slopes_and_loss
from jaxlogit._src.results import Status
from jaxlogit._src.solvers.driver import Outcome, Search
from jaxlogit._src.stages.solution import Solution, rounded

T = TypeVar("T")

_MAX_ROUNDS = 30
"""The working set can double in each round. After these, the whole problem is solved instead."""
_STRIDE = 4
"""From a cold start at a weak penalty, far too many columns enter. So each round weakens the
penalty by at most this factor, which is a short path down to it."""
_NEAR = 0.9
"""A column whose gradient is this close to its penalty is likely to enter during the solve."""
_SUM_ROUNDINGS = 16
"""A sum over the rows is taken in a tree, and is off by far fewer last digits of its terms."""


def picks_columns(objective: Objective) -> bool:
    design = objective.design
    applies = (
        objective.penalty.l1 is not None and design.matrix.can_take_rows and not objective.terms
    )
    return applies and plan.working_set_size(*design.shape) > 0


class _Round(NamedTuple):
    solution: Solution
    """The solution over all columns. It is converged only if it solves the whole problem."""
    gradient: Array
    violates: Array
    """The columns that violate the KKT conditions, or may within rounding."""
    factor: Array
    """The multiple of `l1` for which it was solved."""
    goes_on: Array
    rounds: Array


def solve_on_working_sets(
    search: Search[Objective],
    before: Solution,
    solve: Callable[[Search[Objective], Array, Array], Outcome],
) -> Solution:
    """`solve(search, theta, n_iter)` continues from `n_iter` iterations."""
    narrow, wide = search.problem, widened(search)
    objective, penalty = wide.problem, wide.problem.penalty
    design, first = objective.design, int(objective.design.intercept)
    l1 = penalty.l1
    assert l1 is not None
    capacity = plan.working_set_size(*design.shape)

    def in_callers_dtype(function: Callable[..., T], *args: Array, like: T) -> T:
        args, like = jax.tree.map(lambda a: a.astype(narrow.dtype), (args, like))
        return widened(call(function, narrow, *args, like=like, x64=narrow.dtype == np.float64))

    def needed(theta: Array) -> Array:
        return by_row(theta != 0) | (l1 == 0)

    def has_room(theta: Array) -> Array:
        return needed(theta).sum() < capacity - BAND // 4

    def choose(last: _Round) -> tuple[Array, Array, Array]:
        """Columns in order of merit, with any intercept first; how many to use; and the factor."""
        kept = needed(last.solution.theta)
        ratio = by_row(jnp.abs(last.gradient)) / l1
        ratio = jnp.where(last.violates, jnp.maximum(ratio, 1), jnp.where(ratio < 1, ratio, 0))
        # At this factor, no column would enter.
        highest = jnp.where(last.violates & ~kept, ratio, 0).max()
        factor = jnp.maximum(jnp.minimum(last.factor, highest) / _STRIDE, 1)
        ratio /= factor
        # Doubling keeps a cold start from filling the set with columns that soon drop out.
        wanted = jnp.minimum((kept | (ratio > _NEAR)).sum(), 2 * kept.sum() + BAND // 2)
        count = jnp.clip(-(-wanted // BAND) * BAND, BAND, capacity).astype(np.int32)
        # XLA sorts every value if they are float64, or if it can merge later slices into this.
        merit = jnp.where(kept, np.inf, jnp.minimum(ratio, 1e30)).astype(np.float32)
        return lax.optimization_barrier(lax.top_k(merit, capacity))[1], count, factor

    def one_round(last: _Round) -> _Round:
        chosen, count, factor = choose(last)
        used = jnp.arange(len(chosen)) < count
        its_penalty = jax.tree.map(lambda per_row: per_row[chosen], penalty)
        # An unused place holds an empty column, which a penalty keeps at zero.
        its_penalty = replace(its_penalty, l1=jnp.where(used, factor * its_penalty.l1, 1))
        part = replace(objective, design=design.columns(chosen, count), penalty=its_penalty)
        its_search = replace(wide, problem=part.in_the_limit())
        theta = along_rows(used, last.gradient) * last.solution.theta[chosen]
        found = solve(its_search, theta, last.solution.n_iter)

        def scatter(values: Array, skipped: int = 0) -> Array:
            whole = jnp.zeros((design.width, *values.shape[1:]), values.dtype)
            return whole.at[chosen[skipped:]].set(along_rows(used[skipped:], values) * values)

        theta, by_rows = scatter(found.point.theta), _slopes_and_doubts(part, found)
        gradient, doubt = in_callers_dtype(_column_sums, *by_rows, like=(theta, theta))
        violates = by_row(~(penalty.subgradient(theta, gradient)[1] >= jnp.sqrt(doubt)))
        converged = found.status == Status.CONVERGED.value
        complete = (factor == 1) & ~(violates & ~scatter(used)).any()
        own = rounded(its_search, found)
        solution = own._replace(
            theta=scatter(own.theta),
            coef=scatter(own.coef, first)[first:],
            status=jnp.where(converged & complete, own.status, Status.MAX_ITER.value),
            separating=scatter(own.separating),
        )
        goes_on = converged & ~complete & has_room(solution.theta) & (last.rounds < _MAX_ROUNDS)
        return _Round(solution, gradient, violates, factor, goes_on, last.rounds + 1)

    before = widened(before)
    gradient = in_callers_dtype(_gradient, before.theta, like=before.theta)
    wanted = objective.summary.valid & jnp.isfinite(gradient).all() & has_room(before.theta)
    violates = by_row(penalty.orthant(before.theta, gradient).open)
    wanted &= search.criterion.tol > 0
    start = _Round(before, gradient, violates, real(np.inf), wanted, integer(0))
    return lax.while_loop(lambda last: last.goes_on, one_round, start).solution


def _gradient(_: Lanes, objective: Objective, theta: Array) -> Array:
    return objective.evaluate(theta).gradient


def _slopes_and_doubts(part: Objective, found: Outcome) -> tuple[Array, Array]:
    """Each row's weighted slope, and its share of how far a gradient may be off, squared.

    The dual point is `sqrt(gap)` away, and a factor of 2 covers the limits on its moves.
    """
    product = part.design.times(found.point.theta)
    slopes = slopes_and_loss(part.model, product, *part.rows)[0]
    variance = jnp.abs(part.curvature_at(found.point).variance)
    rounding = _SUM_ROUNDINGS * np.finfo(part.dtype).eps
    squares = divide(slopes**2, along_rows(part.rows.weights, slopes))
    return slopes, 2 * (4 * found.check.gap * variance + rounding**2 * squares)


def _column_sums(
    _: Lanes, objective: Objective, slopes: Array, doubts: Array
) -> tuple[Array, Array]:
    matrix = objective.design.matrix
    return matrix.transpose_times(slopes), matrix.moments(doubts)[1]
