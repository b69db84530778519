"""What one stage of a fit hands to the next, and the rounding of its parameters."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlogit._src.aliases import PyTree
from jaxlogit._src.execution.control import only_if, select
from jaxlogit._src.numerics.arrays import divide, epsilon, float_dtype, inner, integer, pick
from jaxlogit._src.problem.objective import Objective, Point
from jaxlogit._src.problem.results import Params, Status
from jaxlogit._src.solving.curvature.cholesky import Cholesky
from jaxlogit._src.solving.solvers import history
from jaxlogit._src.solving.solvers.driver import Outcome, Search
from jaxlogit._src.solving.stopping.duality import subgradient

_SHRINKAGE = 2.0**-22
"""A share of two to four steps of float32, which costs nothing and rounds another way."""
_SHRUNK_TRIES = 16
"""Each try at rounding is a pass, which only a fit that would otherwise stall makes."""


class Solution(NamedTuple):
    """What a stage has found, in the caller's dtype."""

    theta: Array
    """The working parameters, which have digits that the user's intercept may lack."""
    coef: Array
    intercept: Array
    loss: Array
    gap: Array
    n_iter: Array
    status: Array
    history: PyTree
    separating: Array
    """The rows of `theta` along which the data separates."""
    state: PyTree = None
    """The state of a solver with a learning rate, or a path's `Screening`."""

    @classmethod
    def at_start(cls, search: Search[Objective], theta: Array) -> "Solution":
        objective, unknown = search.problem, jnp.full((), np.inf, theta.dtype)
        params, entry = objective.params(theta), search.recorder.entry(objective, theta, unknown)
        records = search.recorder.blank(entry)
        counts = jnp.int32(0), jnp.int32(Status.MAX_ITER)
        nothing = jnp.zeros(len(theta), bool)
        return cls(
            theta, params.coef, params.intercept, unknown, unknown, *counts, records, nothing
        )

    @classmethod
    def of(cls, outcome: Outcome, params: Params) -> "Solution":
        point, check, n_iter, status, records, *_ = outcome
        found = point.theta, params.coef, params.intercept, point.value, check.gap
        return cls(*found, n_iter, status, records, check.separating)

    def as_reported(self, tol: Array) -> "Solution":
        """Only a finite loss counts as converged, and only that fit has a gap within `tol`."""
        converged = self.status == Status.CONVERGED.value
        invalid = self.status == Status.INVALID_INPUT.value
        overflows = converged & ~jnp.isfinite(self.loss)
        # Such a gap is an estimate that the check has failed to confirm.
        unproven = ~converged & (self.gap <= tol) & (tol > 0)
        return self._replace(
            loss=jnp.where(invalid, np.inf, self.loss),
            gap=jnp.where(invalid | overflows | unproven, np.inf, self.gap),
            status=jnp.where(overflows, Status.STALLED.value, self.status),
        )

    @property
    def unfinished(self) -> Array:
        return (self.status == Status.MAX_ITER.value) | (self.status == Status.STALLED.value)


class _Way(NamedTuple):
    """A way to round the parameters to the caller's dtype."""

    takes_step: bool = True
    """Whether it starts from where the check's Newton step leads."""
    by_nearest_plane: bool = False
    intercept_follows: bool = True
    shrinkage: float = 0.0


_AFTER_THE_STEP = _Way()
_WITH_CARE = _Way(by_nearest_plane=True)
_WITHOUT_THE_STEP = _Way(takes_step=False)  # in case the step has harmed an outlying row
_EACH_ALONE = _Way(intercept_follows=False)
_SHRUNK = [_WITH_CARE._replace(shrinkage=i * _SHRINKAGE) for i in range(1, _SHRUNK_TRIES + 1)]


def _ways_to_try(objective: Objective) -> list[_Way]:
    ways = [_AFTER_THE_STEP, _WITH_CARE, _WITHOUT_THE_STEP, _EACH_ALONE]
    # Shrinking could cross a bound.
    return ways + _SHRUNK if objective.smooth and objective.dtype == np.float32 else ways


class _Rounding(NamedTuple):
    params: tuple[Array, Array]
    value: Array
    gap: Array
    tries: Array


def rounded(search: Search[Objective], outcome: Outcome) -> Solution:
    """Take the check's Newton step and round it. It converges only if the rounded parameters do."""
    objective, tol = search.problem, search.criterion.tol
    point, check, n_iter, status, records, preconditioner, _ = outcome
    converged = status == Status.CONVERGED.value
    steps = converged & (n_iter < search.max_iter)
    target = jnp.where(steps, check.target, point.theta)

    ways = _ways_to_try(objective)

    def attempt(best: _Rounding) -> _Rounding:
        way = jax.tree.map(lambda *column: pick(np.array(column), best.tries), *ways)
        theta = jnp.where(way.takes_step, target, point.theta) * (1 - way.shrinkage)
        theta = objective.centred_where_free(theta)
        if isinstance(preconditioner, Cholesky) and objective.dtype != float_dtype():
            with_care = partial(_nearest_plane, objective, preconditioner, theta)
            theta = only_if(way.by_nearest_plane, with_care, theta)
        params = objective.rounded_params(theta, way.intercept_follows)
        there = objective.evaluate(objective.from_tree(params))
        gap = jnp.maximum(check.gap + _rise(objective, point, there), 0)
        tried = _Rounding((params.coef, params.intercept), there.value, gap, best.tries)
        is_better = (best.tries == 0) | ~(best.gap <= gap)
        return select(is_better, tried, best)._replace(tries=best.tries + 1)

    def goes_on(best: _Rounding) -> Array:
        return (best.tries == 0) | (converged & ~(best.gap <= tol) & (best.tries < len(ways)))

    params = objective.params(point.theta)
    start = _Rounding((params.coef, params.intercept), point.value, check.gap, integer(0))
    best = lax.while_loop(goes_on, attempt, start)
    status = jnp.where(converged & ~(best.gap <= tol), Status.STALLED.value, status)
    entry = search.recorder.entry(objective, objective.from_tree(Params(*best.params)), best.value)
    records = select(steps, history.write(records, n_iter + 1, entry), records)
    gap = jnp.where(jnp.isnan(best.gap), np.inf, best.gap)
    return Solution(
        target, *best.params, best.value, gap, n_iter + steps, status, records, check.separating
    )


def _nearest_plane(objective: Objective, inverse: Cholesky, theta: Array) -> Array:
    """Babai's rounding: from the last parameter on, the earlier ones make up for each one's error.

    Nearly collinear columns have large coefficients, of which only the sum needs its digits.
    """

    def round_one(flat: Array, item: tuple[Array, Array]) -> tuple[Array, None]:
        index, column = item
        error = objective.rounded(flat[index]) - flat[index]
        return flat + column * divide(error, column[index]), None

    first = theta[0].size if objective.design.intercept else 0
    items = jnp.arange(first, theta.size), inverse.factor.T[first:]
    return lax.scan(round_one, theta.ravel(), items, reverse=True)[0].reshape(theta.shape)


def _rise(objective: Objective, start: Point, end: Point) -> Array:
    """An upper bound on how much the objective rises from `start` to `end`."""
    # Each of the two values is taken to be off by two last digits.
    by_values = end.value - start.value + 4 * epsilon() * jnp.abs(start.value)
    if float_dtype() == np.float64 or not objective.convex or objective.prox_term:
        return by_values
    # Float32's values may be too coarse for `tol`, where its slopes are not.
    slope = subgradient(objective, end, end.gradient)
    return jnp.minimum(by_values, jnp.maximum(inner(slope, end.theta - start.theta), 0))
