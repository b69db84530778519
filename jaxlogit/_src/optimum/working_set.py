"""L1 on many columns: solve on the few that matter, then check the rest in one pass."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxlogit._src.basics.arrays import along_rows, by_row
from jaxlogit._src.basics.types import Status
from jaxlogit._src.design.design import Design
from jaxlogit._src.execution import plan
from jaxlogit._src.execution.control import surely, where_needed, while_loop
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.execution.plan import BAND
from jaxlogit._src.problem.objective import Objective, Point
from jaxlogit._src.solvers.driver import Outcome

_MAX_ROUNDS = 30
"""The set can double in each. After these, the whole problem is solved instead."""
_NEAR = 0.9
"""A column whose gradient is this close to its penalty is likely to enter during the solve."""


def working_set_size(design: Design, roomy: bool = False) -> int:
    return plan.working_set_size(*design.shape, roomy) if design.matrix.can_take_rows else 0


class Narrowed(NamedTuple):
    point: Point
    outcome: Outcome
    settled: Any
    """The point is the optimum of the whole problem."""
    violates: Array
    """The columns that are free to move."""
    goes_on: Any
    rounds: Any


def solve_on_working_sets(
    objective: Objective, start: Point, solve: Callable[[Objective, Point, Array], Outcome]
) -> Narrowed:
    """`solve(objective, start, n_iter)` continues from `n_iter` iterations."""
    design, penalty = objective.design, objective.penalty
    # Repeated columns can keep more coefficients than there are rows, and with no ridge the
    # verdict would then factor the whole Hessian. A trace would pay for the room unused.
    capacity = working_set_size(design, roomy=surely((penalty.l2 == 0).all()))

    def needed(point: Point) -> Array:
        return by_row(point.theta != 0) | (penalty.l1 == 0)

    def violates(point: Point) -> Array:
        return by_row(penalty.face(point.theta, point.gradient).open)

    def doubtful(point: Point, outcome: Outcome) -> Array:
        """The columns whose gradient, at the dual point of the set's gap, may free them."""
        slack = penalty.subgradient(point.theta, point.gradient)[1]
        # That point is `sqrt(gap)` from the one examined, which is up to a last step from here.
        return by_row(slack < 3 * xp.sqrt(outcome.gap * objective.moments_at(point)[2]))

    def has_room(point: Point) -> Array:
        return needed(point).sum() < capacity - BAND // 4

    def choose(search: Narrowed) -> tuple[Array, Array]:
        """Columns in order of merit, with any intercept first, and how many of them to use."""
        point, kept = search.point, needed(search.point)
        ratio = by_row(xp.abs(point.gradient)) / penalty.l1
        ratio = xp.where(search.violates, xp.maximum(ratio, 1), xp.where(ratio < 1, ratio, 0))
        # Doubling keeps a cold start from filling the set with columns that soon drop out.
        wanted = xp.minimum((kept | (ratio > _NEAR)).sum(), 2 * kept.sum() + BAND // 2)
        count = xp.clip(-(-wanted // BAND) * BAND, BAND, capacity).astype(np.int32)
        return xp.largest(xp.where(kept, np.inf, ratio), count if xp.on_host else capacity), count

    def one_round(search: Narrowed) -> Narrowed:
        point, (chosen, count) = search.point, choose(search)
        used = xp.arange(len(chosen)) < count
        its_penalty = jax.tree.map(lambda per_row: per_row[chosen], penalty)
        # An unused place holds an empty column, which a penalty keeps at zero.
        its_penalty = replace(its_penalty, l1=xp.where(used, its_penalty.l1, 1))
        part = replace(
            objective, design=design.columns(chosen, count), penalty=its_penalty, sums=None
        ).in_the_limit()
        theta, gradient = (along_rows(used, a) * a[chosen] for a in (point.theta, point.gradient))
        part = part.summing_hessian()
        start = (
            part.evaluate(theta) if xp.on_host else point._replace(theta=theta, gradient=gradient)
        )
        outcome = solve(part, start, search.outcome.n_iter)

        def scatter(values: Array) -> Array:
            whole = xp.zeros((design.width, *values.shape[1:]), values.dtype)
            return xp.overwrite(whole, chosen, along_rows(used, values) * values)

        after = objective.evaluate(scatter(outcome.theta))
        outcome = outcome._replace(theta=after.theta, separating=scatter(outcome.separating))
        free, converged = violates(after), outcome.status == Status.CONVERGED.value
        free = where_needed(~(free & ~scatter(used)).any(), lambda: doubtful(after, outcome), free)
        complete = ~(free & ~scatter(used)).any()
        goes_on = converged & ~complete & has_room(after) & (search.rounds < _MAX_ROUNDS)
        return Narrowed(after, outcome, converged & complete, free, goes_on, search.rounds + 1)

    wanted = objective.tally.valid & start.finite & has_room(start)
    search = Narrowed(start, Outcome.blank(start), np.False_, violates(start), wanted, np.int32(0))
    return while_loop(lambda search: search.goes_on, one_round, search)
