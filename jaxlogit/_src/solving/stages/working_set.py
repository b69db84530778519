"""A lasso or group lasso on many columns: solve on the few that matter, then check the rest.

That check of the KKT conditions is one pass in the caller's dtype, and allows for its own rounding.
Its gradient also picks the next working set, for this penalty or for the next of a path.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlogit._src.execution import plan
from jaxlogit._src.execution.control import only_if
from jaxlogit._src.execution.plan import BAND
from jaxlogit._src.numerics.arrays import along_rows, by_row, divide, integer, real
from jaxlogit._src.numerics.matrices.design import Design
from jaxlogit._src.problem.objective import Objective, in_dtype, widened
from jaxlogit._src.problem.penalties.group_lasso import GroupLasso
from jaxlogit._src.problem.results import Status
from jaxlogit._src.problem.rows import slopes_and_loss
from jaxlogit._src.solving.solvers.driver import Outcome, Search
from jaxlogit._src.solving.stages.solution import Solution, rounded

_MAX_ROUNDS = 30
"""The working set can double in each round. After these, the whole problem is solved instead."""
_STRIDE = 4
"""From a cold start at a weak penalty, far too many columns enter. So each round weakens the
penalty by at most this factor, which is a short path down to it."""
_NEAR = 0.9
"""A column whose gradient is this close to its penalty is likely to enter during the solve."""
_SUM_ROUNDINGS = 256
"""A sum adds 2,048 rows in turn at most. Equal terms, which round alike, lose a quarter of this."""


class Screening(NamedTuple):
    """What a path carries from one penalty to the next, for each column of the design."""

    typical: Array
    """`Objective.typical_squares`."""
    squares: Array
    """The mean square, outlying cells included."""
    gradient: Array
    """The gradient at the last solution, or NaN if that is not known."""

    @classmethod
    def of(cls, objective: Objective) -> "Screening":
        squares = objective.design.moments(objective.rows.weights)[2]
        return cls(objective.typical_squares(), squares, jnp.full(objective.shape, np.nan))


def _group_lasso(objective: Objective) -> GroupLasso | None:
    """A user's subclass may be another penalty altogether."""
    penalties = [term.penalty for term in objective.terms]
    return penalties[0] if [*map(type, penalties)] == [GroupLasso] else None  # type: ignore[return-value]


def _capacity(objective: Objective) -> int:
    """The most columns that a working set holds, or 0 if there is none."""
    if not objective.design.matrix.can_take_rows:
        return 0
    if groups := _group_lasso(objective):
        return plan.working_set_size(*objective.design.shape, int(groups.sizes.max(initial=1)))
    is_lasso = objective.penalty.l1 is not None and not objective.terms
    return plan.working_set_size(*objective.design.shape) if is_lasso else 0


def picks_columns(objective: Objective) -> bool:
    return _capacity(objective) > 0


def _needed(objective: Objective, theta: Array) -> Array:
    """The columns that are in play, or have no penalty to keep them out."""
    nonzero, groups = by_row(theta != 0), _group_lasso(objective)
    if groups is None:
        return nonzero | (objective.penalty.l1 == 0)
    features = objective.terms[0].rows
    in_play = groups.relative_norms(nonzero[features].astype(theta.dtype))[groups.groups] > 0
    return jnp.ones_like(nonzero).at[features].set(in_play | (groups.strength == 0))


def _ratios(objective: Objective, gradient: Array, doubt: Array | float = 0.0) -> Array:
    """Each column's gradient over its penalty. Above 1, a column that is zero would enter.

    The gradient may be off by `doubt`, and the ratio is the largest that this allows.
    """
    pull, l1 = objective.penalty.pull(gradient, doubt), objective.penalty.l1
    if groups := _group_lasso(objective):
        term = objective.terms[0]
        pull = pull if l1 is None else jnp.maximum(pull - along_rows(l1, pull), 0)
        norms = groups.relative_norms(pull[term.rows] / along_rows(term.unit, pull))
        strength = term.scaled(groups.strength)
        return objective.design.per_column(divide(norms[groups.groups], strength))
    assert l1 is not None
    return divide(by_row(pull), l1)


def _restricted(objective: Objective, chosen: Array, count: Array, factor: Array) -> Objective:
    """The problem on the first `count` of the `chosen` columns, with `factor` times the penalty."""
    net, typical = jax.tree.map(lambda a: a[chosen], (objective.penalty, objective.typical))
    used, terms = jnp.arange(len(chosen)) < count, objective.terms
    if groups := _group_lasso(objective):
        features = chosen[terms[0].start :] - terms[0].start
        own = groups.restricted(features, factor)
        held = None if terms[0].held is None else terms[0].held[chosen]
        terms = (replace(terms[0], penalty=own, unit=terms[0].unit[features], held=held),)
    elif net.l1 is not None:
        # An unused place holds an empty column, which a penalty keeps at zero.
        net = replace(net, l1=jnp.where(used, factor * net.l1, 1))
    design = in_dtype(objective.dtype, Design.columns, objective.design, chosen, count)
    part = replace(objective, design=design, penalty=net, terms=terms, typical=used * typical)
    return part.in_the_limit()


class _Round(NamedTuple):
    solution: Solution
    """The solution over all columns. It is converged only if it solves the whole problem."""
    gradient: Array
    ratios: Array
    factor: Array
    """The multiple of the penalty for which it was solved."""
    goes_on: Array
    rounds: Array


def solve_on_working_sets(
    search: Search[Objective],
    before: Solution,
    solve: Callable[[Search[Objective], Array, Array], Outcome],
) -> Solution:
    """`solve(search, theta, n_iter)` continues from `n_iter` iterations."""
    search, before, dtype = widened(search), widened(before), search.problem.dtype
    screening = before.state or in_dtype(dtype, Screening.of, search.problem)
    objective = replace(search.problem, typical=screening.typical)
    design, first = objective.design, objective.design.first_feature
    capacity = _capacity(objective)

    def has_room(theta: Array) -> Array:
        return _needed(objective, theta).sum() < capacity - BAND // 4

    def choose(last: _Round) -> tuple[Array, Array, Array]:
        """Columns in order of merit, with any intercept first; how many to use; and the factor."""
        kept = _needed(objective, last.solution.theta)
        ratios = jnp.where(kept, 0, jnp.nan_to_num(last.ratios, nan=np.inf))
        # At the highest ratio's multiple of the penalty, no column would enter.
        factor = jnp.maximum(jnp.minimum(last.factor, ratios.max()) / _STRIDE, 1)
        ratios /= factor
        # Doubling keeps a cold start from filling the set with columns that soon drop out.
        wanted = jnp.minimum((kept | (ratios > _NEAR)).sum(), 2 * kept.sum() + BAND // 2)
        count = jnp.clip(plan.ceil_div(wanted, BAND) * BAND, BAND, capacity).astype(np.int32)
        # XLA sorts every value if they are float64, or if it can merge later slices into this.
        merit = jnp.where(kept, np.inf, jnp.minimum(ratios, 1e30)).astype(np.float32)
        return lax.optimization_barrier(lax.top_k(merit, capacity))[1], count, factor

    def one_round(last: _Round) -> _Round:
        chosen, count, factor = choose(last)
        used = jnp.arange(len(chosen)) < count
        part = replace(search, problem=_restricted(objective, chosen, count, factor))
        theta = along_rows(used, last.gradient) * last.solution.theta[chosen]
        found = solve(part, theta, last.solution.n_iter)

        def scatter(values: Array, skipped: int = 0) -> Array:
            whole = jnp.zeros((design.width, *values.shape[1:]), values.dtype)
            return whole.at[chosen[skipped:]].set(along_rows(used[skipped:], values) * values)

        outside, needed = ~scatter(used), _needed(objective, scatter(found.point.theta))
        slopes, doubts = _slopes_and_doubts(part.problem, found)
        gradient = in_dtype(dtype, Design.transpose_times, design, slopes)

        def stay_out(ratios: Array) -> Array:
            within = (ratios <= 1) & ~needed & by_row(jnp.isfinite(gradient))
            return (factor == 1) & (within | ~outside).all()

        def with_doubts() -> Array:
            squares = in_dtype(dtype, Design.moments, design, doubts)[2]
            return _ratios(objective, gradient, jnp.sqrt(squares))

        # The largest doubt of any row is mostly small enough for all, which spares a pass.
        largest = divide(doubts, along_rows(objective.rows.weights, doubts)).max()
        at_most = along_rows(jnp.sqrt(largest * screening.squares), gradient)
        ratios = _ratios(objective, gradient)
        is_close = stay_out(ratios) & ~stay_out(_ratios(objective, gradient, at_most))
        ratios = only_if(is_close, with_doubts, ratios)

        converged, complete = found.status == Status.CONVERGED.value, stay_out(ratios)
        own = rounded(part, found)
        solution = own._replace(
            theta=scatter(own.theta),
            coef=scatter(own.coef, first)[first:],
            status=jnp.where(converged & complete, own.status, Status.MAX_ITER.value),
            separating=scatter(own.separating),
        )
        # A stronger penalty is only a stop on the way, so a rough solution of it will do.
        will_do = converged | ((found.status == Status.STALLED.value) & (factor > 1))
        goes_on = will_do & ~complete & has_room(solution.theta) & (last.rounds < _MAX_ROUNDS)
        return _Round(solution, gradient, ratios, factor, goes_on, last.rounds + 1)

    wanted = objective.summary.valid & has_room(before.theta) & (search.criterion.tol > 0)
    gradient = only_if(
        wanted & ~jnp.isfinite(screening.gradient).all(),
        lambda: in_dtype(dtype, Objective.evaluate, objective, before.theta).gradient,
        screening.gradient,
    )
    wanted &= jnp.isfinite(gradient).all()
    ratios = _ratios(objective, gradient)
    start = _Round(before._replace(state=None), gradient, ratios, real(np.inf), wanted, integer(0))
    last = lax.while_loop(lambda last: last.goes_on, one_round, start)
    if before.state is None:
        return last.solution
    gradient = jnp.where(last.solution.unfinished, np.nan, last.gradient)
    return last.solution._replace(state=screening._replace(gradient=gradient))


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
