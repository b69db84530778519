"""L1 on many columns: solve on the few that matter, then check the rest in one pass."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.arrays import along_rows, cross, matmul
from jaxlogit._src.design import Design
from jaxlogit._src.objective import Objective, Point
from jaxlogit._src.solvers.driver import Outcome
from jaxlogit._src.types import Status

_BAND = 64
_LARGEST = 4096
_MAX_ROUNDS = 30
_NEAR = 0.9
"""A column whose gradient is this close to its penalty is likely to enter during the solve."""


def working_set_size(X: Any) -> int:
    """The most columns that a working set of X holds, or 0 where it would not pay."""
    n, d = X.shape
    size = -(-min(n + _BAND, _LARGEST, d // 4) // _BAND) * _BAND
    return size if d >= 512 and n <= 4 * d else 0


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Columns(Design):
    """Working columns, stored as `X[band, column, row]`. Only the first `bands` are read.

    So one compiled program costs in proportion to the columns in use, however few they are.
    """

    bands: Array

    @property
    def n_rows(self) -> int:
        return self.X.shape[2]

    @property
    def width(self) -> int:
        return self.X.shape[0] * _BAND

    def times(self, theta: Array, cell: Callable[[Array], Array] = lambda a: a) -> Array:
        parts = theta.reshape(-1, _BAND, *theta.shape[1:])
        zeros = jnp.zeros((self.n_rows, *theta.shape[1:]), theta.dtype)
        return lax.fori_loop(
            0, self.bands, lambda i, z: z + cross(cell(self.X[i]), parts[i]), zeros
        )

    def _pull(self, response: Array, cell: Callable[[Array], Array] = lambda a: a) -> Array:
        def band(i: Array, pulled: Array) -> Array:
            return pulled.at[i].set(matmul(cell(self.X[i]), response), mode="promise_in_bounds")

        zeros = jnp.zeros((*self.X.shape[:2], *response.shape[1:]), response.dtype)
        return lax.fori_loop(0, self.bands, band, zeros).reshape(-1, *response.shape[1:])

    def sweep(
        self, theta: Array, respond: Callable[..., tuple[Array, Any]], weights: Array, *rows: Any
    ) -> tuple[Array, Array, Any]:
        z = self.times(theta)
        response, totals = respond(z, weights, *rows)
        return z, self._pull(response), totals

    def moments(self, weights: Array) -> tuple[Array, Array]:
        return self._pull(weights), self._pull(weights, jnp.square)


class _Search(NamedTuple):
    point: Point
    outcome: Outcome
    settled: Array
    goes_on: Array
    rounds: Array


def _restricted(objective: Objective, chosen: Array, count: Array) -> Objective:
    """The objective over the first `count` of the `chosen` rows of theta, intercept first."""
    design, first = objective.design, int(objective.design.intercept)
    used, features = jnp.arange(len(chosen)) < count, jnp.maximum(chosen - first, 0)
    bands = -(-count // _BAND)

    def copy_band(i: Array, stored: Array) -> Array:
        columns, rows, real = (a.reshape(-1, _BAND)[i] for a in (features, chosen, used))
        x = design.X.at[:, columns].get(mode="promise_in_bounds")
        working = jnp.where(rows < first, 1, (x - design.shift[columns]) * design.scale[columns])
        return stored.at[i].set(jnp.where(real, working, 0).T)

    empty = jnp.zeros((len(chosen) // _BAND, _BAND, design.n_rows), design.X.dtype)
    shift, scale = (used * design.shift[features])[first:], design.scale[features][first:]
    columns = _Columns(lax.fori_loop(0, bands, copy_band, empty), shift, scale, bool(first), bands)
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
        violates = by_row(objective.residual(point)[1])
        urge = jnp.where(violates, urge, jnp.where(urge < 1, urge, 0))
        chosen = lax.top_k(jnp.where(needed, jnp.inf, urge), size)[1]
        # Doubling keeps a cold start from filling the set with columns that soon drop out.
        wanted = jnp.minimum((needed | (urge > _NEAR)).sum(), 2 * needed.sum() + _BAND // 2)
        count = jnp.minimum(-(-wanted // _BAND) * _BAND, size).astype(jnp.int32)
        used = jnp.arange(size) < count
        part = _restricted(objective, chosen, count)
        theta, gradient = (along_rows(used, a) * a[chosen] for a in (point.theta, point.gradient))
        outcome = solve(part, point._replace(theta=theta, gradient=gradient), n_iter)

        def scatter(values: Array, like: Array) -> Array:
            return like.at[jnp.where(used, chosen, width)].set(values, mode="drop")

        after = objective.evaluate(scatter(outcome.theta, point.theta))
        inside = scatter(used, jnp.zeros(width, bool))
        separating = scatter(outcome.separating, jnp.zeros(width, bool))
        complete = ~jnp.any(by_row(objective.residual(after)[1]) & ~inside)
        outcome = outcome._replace(theta=after.theta, separating=separating)
        return after, outcome, complete, outcome.status == Status.CONVERGED.value

    def has_room(point: Point) -> Array:
        return (by_row(point.theta != 0) | (penalty.l1 == 0)).sum() < size - _BAND // 4

    def one_round(search: _Search) -> _Search:
        point, outcome, complete, converged = attempt(search.point, search.outcome.n_iter)
        goes_on = converged & ~complete & has_room(point) & (search.rounds < _MAX_ROUNDS)
        return _Search(point, outcome, converged & complete, goes_on, search.rounds + 1)

    zero, no = jnp.int32(0), jnp.zeros((), bool)
    blank = Outcome.blank(start)
    search = _Search(start, blank, no, valid & start.finite & has_room(start), zero)
    search = lax.while_loop(lambda search: search.goes_on, one_round, search)
    return search.point, search.outcome, search.settled
