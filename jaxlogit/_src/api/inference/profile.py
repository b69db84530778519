"""Profile likelihood: the best fit with one coefficient held, as a function of where it is held."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlogit._src.api.inference.estimation import to_user
from jaxlogit._src.api.inference.information import logit_covariances
from jaxlogit._src.api.inference.tables import p_value
from jaxlogit._src.execution.control import only_if, select
from jaxlogit._src.execution.primitive import Lanes, call
from jaxlogit._src.numerics.arrays import (
    FALSE,
    TRUE,
    as_float,
    divide,
    inner,
    integer,
    power_of_two,
    real,
)
from jaxlogit._src.problem.objective import Objective, Point, widened
from jaxlogit._src.solving.curvature.base import Preconditioner
from jaxlogit._src.solving.curvature.cholesky import Cholesky
from jaxlogit._src.solving.curvature.exact import exact
from jaxlogit._src.solving.solvers.driver import Search, drive
from jaxlogit._src.solving.solvers.lbfgs import PreconditionedLBFGS
from jaxlogit._src.solving.stopping.criteria import Criterion

_AIM, _USABLE = 1e-7, 1e-3
"""The log-likelihood that a constrained fit may fall short by.

The first is the aim. The second is still accepted, since it changes no printed end of an interval.
"""

_ROOT_ERROR = 1e-4
"""The tolerance for an interval's end, in standard errors. One more Newton step squares it."""

_MAX_STEPS, _MAX_TRIALS = 200, 60
"""Backstops for one constrained fit, and for one end: 60 bisections exhaust float64's digits."""
_GROWTH = 3
"""Until an end is bracketed, a trial goes at most this many times as far, so its start is near."""

_ROWS_OUT, _ROWS_IN, _PUSH, _STRETCH = 5, 2, 6, 10
"""The rival starts under Firth's penalty: see `_Profile.rivals`.

Over simulated small tables, more rows or other lengths found next to no further optimum.
"""
_LOOSE_VARIANCE = 0.5
"""If a row's logit has less variance, its curvature hardly changes within a standard error."""

_ENDLESS = 1e3
"""If the likelihood has not fallen enough after a move of this many logits, the end is infinite."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Holding(Preconditioner):
    """A preconditioner whose steps are projected so that `contrast @ theta` stays fixed."""

    free: Preconditioner
    contrast: Array
    direction: Array
    """The direction that raises `contrast @ theta` by 1 at the least cost in the quadratic model.
    """

    def solve(self, r: Array) -> Array:
        step = self.free.solve(r - self.contrast * inner(self.direction, r))
        return step - self.direction * inner(self.contrast, step)


class _Goal(NamedTuple):
    """What one search looks for, on the profile of the coefficient `contrast @ theta`."""

    contrast: Array
    se: Array
    aliased: Array
    side: Array
    """-1 or 1 for that end of the interval, or 0 for the signed root at zero."""


class _Held(NamedTuple):
    """The best fit with the coefficient held at one value."""

    theta: Array
    value: Array
    slope: Array
    """The derivative of the profile in the held coefficient."""
    direction: Array
    found: Array


class _Attempts(NamedTuple):
    """The state of the search among the local optima at one value."""

    best: _Held
    starts: Array
    left: Array
    """Which of the `starts` are still to be tried."""
    gains: Array
    """How many starts have improved on the best so far. The first always counts."""


class _Trial(NamedTuple):
    """The state of the search for an interval's end, which lies between `inside` and `outside`."""

    held: _Held
    distance: Array
    inside: Array
    outside: Array
    trials: Array
    goes_on: Array
    settled: Array


@dataclass(frozen=True)
class _Profile:
    """The profile of the objective in one coefficient, which is `contrast @ theta`."""

    objective: Objective
    count: Array
    contrast: Array

    @property
    def simple_direction(self) -> Array:
        """A direction that raises the coefficient by 1, by the intercept alone if that can do it.

        For an ordinal cut, this moves all the cuts together.
        """
        by_intercept = self.contrast.at[1:].set(0)
        moved = select(by_intercept.any(), by_intercept, self.contrast)
        return divide(moved, inner(moved, moved))

    def holding(self, point: Point) -> _Holding:
        free = exact(self.objective)(point)
        response = free.solve(self.contrast)
        variance = inner(self.contrast, response)
        return _Holding(
            free,
            self.contrast,
            select(variance > 0, divide(response, variance), self.simple_direction),
        )

    def onward(self, value: Array, near: _Held) -> Array:
        """A start with the coefficient at `value`, from a fit that is `near`."""

        def moved(line: tuple[Array, Array]) -> tuple[Array, Array]:
            theta, direction = line
            theta += direction * (value - inner(self.contrast, theta))
            point = self.objective.evaluate(theta)
            return theta, jnp.where(point.finite, point.value, np.inf)

        # Far from a separated fit, the null model is the better start.
        lines = (
            [near.theta, near.theta, self.objective.base_rate()],
            [near.direction, self.simple_direction, self.simple_direction],
        )
        starts, values = lax.map(moved, tuple(map(jnp.stack, lines)))
        return starts[values.argmin()]

    def descend(self, start: Array) -> tuple[_Held, _Holding]:
        """Minimize from `start`, with the coefficient held where it is."""
        criterion: Criterion[Objective] = Criterion(_AIM / self.count)
        search = Search(
            self.objective, criterion, PreconditionedLBFGS(), integer(_MAX_STEPS), patience=6
        )
        outcome = drive(search, self.holding, self.objective.evaluate(start))
        end, holding = outcome.point, self.holding(outcome.point)
        found, slope = (
            outcome.check.gap * self.count <= _USABLE,
            inner(holding.direction, end.gradient),
        )
        return _Held(end.theta, end.value, slope, holding.direction, found), holding

    def rivals(self, theta: Array, holding: _Holding) -> tuple[Array, Array]:
        """Starts that may lead to other optima than `theta`, and which are worth a try.

        Firth's penalty rewards a few outlying rows for being uncertain, and each choice of those
        can be a local optimum. So the rows of most leverage are each made certain, the loosest are
        each made uncertain, and all logits are shrunk or stretched at once.
        """
        objective, matrix = self.objective, self.objective.design.matrix
        z, (weights, y, _) = objective.logits_at(theta), objective.rows
        free = logit_covariances(matrix, cast(Cholesky, holding.free).factor)[:, 0, 0]
        own = inner(self.contrast, holding.free.solve(self.contrast))
        variance = (weights > 0) * (free - own * matrix.times(holding.direction) ** 2) / self.count
        is_loose = variance > _LOOSE_VARIANCE
        leverage = is_loose * objective.curvature_of(z).total * free
        rows = jnp.argsort(-leverage)[:_ROWS_OUT], jnp.argsort(-variance)[:_ROWS_IN]
        push = jnp.where(y > 0.5, _PUSH, -_PUSH) * jnp.sqrt(jnp.abs(variance))

        def moved(row: Array, dz: Array) -> Array:
            cells = matrix.transpose_times(as_float(jnp.arange(len(z)) == row))
            move = holding.solve(cells)
            return theta + move * divide(dz, inner(cells, move))

        def scaled(factor: float, direction: Array) -> Array:
            return factor * theta + (1 - factor) * inner(self.contrast, theta) * direction

        changes, chosen = jnp.concatenate([push[rows[0]], -z[rows[1]]]), jnp.concatenate(rows)
        by_rows = lax.map(lambda item: moved(*item), (chosen, changes))
        at_once = jnp.stack([scaled(_STRETCH, holding.direction), scaled(0, self.simple_direction)])
        worth = jnp.concatenate([jnp.repeat(is_loose.any(), 2), is_loose[chosen]])
        return jnp.concatenate([at_once, by_rows]), worth

    def at(
        self, value: Array, near: _Held, is_last: Callable[[Array], Array]
    ) -> tuple[_Held, Array]:
        """Minimize with the coefficient held at `value`, starting from a fit that is `near`.

        Under Firth's penalty, the `rivals` are tried too if `is_last` says that this minimum would
        end the search. Also returns whether one of them won.
        """
        start = self.onward(value, near)
        if not self.objective.has_prior:
            return self.descend(start)[0], FALSE

        def attempt(state: _Attempts) -> _Attempts:
            index = state.left.argmax()
            held, holding = self.descend(state.starts[index])
            gains = (state.gains == 0) | (self.count * (state.best.value - held.value) > _USABLE)
            rest = state.starts, state.left.at[index].set(False) & ~gains
            rivals = partial(self.rivals, held.theta, holding)
            starts, left = only_if(gains & is_last(held.value), rivals, rest)
            return _Attempts(select(gains, held, state.best), starts, left, state.gains + gains)

        rows = len(self.objective.rows.y)
        slots = 2 + min(_ROWS_OUT, rows) + min(_ROWS_IN, rows)
        first = _Attempts(near, jnp.tile(start, (slots, 1)), jnp.arange(slots) == 0, integer(0))
        last = lax.while_loop(lambda state: state.left.any(), attempt, first)
        return last.best, last.gains > 1


def profile(
    objective: Objective, theta: Array, chosen: Array | slice, se: Array, aliased: Array,
    count: Array, quantile: Array,
) -> dict[str, Array]:  # fmt: skip
    """The ends of the intervals, and as `z` the signed roots of the likelihood-ratio statistics.

    They are those of the table's `chosen` rows. `theta` minimizes `objective`, which is the
    log-likelihood over `-count`.
    """
    rows, se, aliased = (a[chosen] for a in (to_user(objective)[0], se, aliased))
    rows = objective.model._contrasts(rows)
    # Each coefficient is followed in working units, since the square of its own may overflow.
    units = power_of_two(jnp.abs(rows).max(axis=1)).reshape(se.shape)
    rows, se = rows / units.reshape(-1, 1), se * (1 / units)
    sides = as_float(np.tile([-1.0, 1.0, 0.0], len(rows)))
    contrasts, errors, skipped = (
        jnp.repeat(a, 3, axis=0)
        for a in (rows.reshape(-1, *theta.shape), se.ravel(), aliased.ravel())
    )
    goals = _Goal(contrasts, errors, skipped, sides)
    found = lax.map(partial(_follow, objective, theta, count, quantile), goals)
    lower, upper, z = (found[kind::3].reshape(se.shape) for kind in range(3))
    return {"lower": units * lower, "upper": units * upper, "z": z, "p": p_value(z)}


def _follow(given: Objective, theta: Array, count: Array, quantile: Array, goal: _Goal) -> Array:
    """The interval's end, or the signed root, that `goal` asks for."""
    like, side = (theta, count, count, jnp.zeros((), bool)), goal.side
    arguments = given, theta, count, quantile, goal
    # The search runs in float64: the statistic is a difference of two mean losses times the number
    # of rows, which soon uses up float32's digits.
    held, found, slope, settled = call(_search, *arguments, like=like, x64=given.wide)
    # Both points are optima, so by the envelope theorem the statistic's derivative needs only the
    # direct effect of the inputs.
    statistic = 2 * count * (given.evaluate(held).value - given.evaluate(theta).value)
    rate = jnp.where(side == 0, 2 * found, -2 * lax.stop_gradient(count) * slope)
    excess = statistic - jnp.where(side == 0, 0, quantile**2)
    usable = settled & jnp.isfinite(found) & (rate != 0) & jnp.isfinite(excess)
    found += jnp.where(usable, excess - lax.stop_gradient(excess), 0) / jnp.where(usable, rate, 1)
    return jnp.where(settled, found, np.nan)


def _search(
    lanes: Lanes, objective: Objective, theta: Array, count: Array, target: Array, goal: _Goal
) -> tuple[Array, Array, Array, Array]:
    """Find an interval's end by Newton's method on the signed root, safeguarded by bisection.

    Returns the constrained fit's parameters, the value for `_follow`, the profile's slope there,
    and whether the search converged.
    """
    objective, theta, count, target, goal = widened((objective, theta, count, target, goal))
    contrast, se, aliased, side = goal
    along, best = _Profile(objective, count, contrast), objective.evaluate(theta)
    estimate, logit = inner(contrast, theta), jnp.abs(contrast).max()
    has_error = se < np.inf
    direction = select(has_error, along.holding(best).direction, along.simple_direction)

    def root(value: Array) -> Array:
        return jnp.sqrt(2 * count * jnp.maximum(value - best.value, 0))

    def trial(before: _Trial) -> _Trial:
        distance, held = before.distance, before.held

        def bracket(value: Array) -> tuple[Array, Array]:
            return select(
                root(value) < target, (distance, before.outside), (before.inside, distance)
            )

        def is_last(value: Array) -> Array:
            inside, outside = bracket(value)
            is_narrow = outside - inside < _ROOT_ERROR * distance
            return (jnp.abs(root(value) - target) < _ROOT_ERROR) | is_narrow | (side == 0)

        held, has_jumped = along.at(
            jnp.where(side == 0, 0, estimate + side * distance), held, is_last
        )
        reached, (inside, outside) = root(held.value), bracket(held.value)
        settled = is_last(held.value)
        if objective.has_prior:
            # The bracket's outer end came from a local optimum. With a better one known, drop it.
            is_stale = (has_jumped | settled) & (reached < target - _ROOT_ERROR) & (side != 0)
            outside, settled = jnp.where(is_stale, np.inf, outside), settled & ~is_stale
        newton = distance + (target - reached) * reached / (count * side * held.slope)
        bisected = jnp.where(outside < np.inf, (inside + outside) / 2, _GROWTH * distance)
        sound = (inside <= newton) & (newton <= jnp.minimum(outside, _GROWTH * distance))
        # So near the optimum, the slope that Newton's step divides by is only rounding.
        sound &= reached > 0.01
        endless = jnp.isinf(outside) & ~has_error & (distance > _ENDLESS * logit) & ~settled
        onward = jnp.where(
            endless, np.inf, jnp.where(sound, newton, jnp.where(settled, distance, bisected))
        )
        settled = (settled | endless) & (held.found | endless)
        goes_on = ~settled & (side != 0) & (before.trials < _MAX_TRIALS)
        return _Trial(held, onward, inside, outside, before.trials + 1, goes_on, settled)

    zero, held = real(0), _Held(theta, best.value, real(0), direction, TRUE)
    first = jnp.where(has_error, target * se, logit) + zero
    start = _Trial(held, first, zero, real(np.inf), integer(0), ~aliased & best.finite, FALSE)
    held, distance, *_, settled = lax.while_loop(lambda state: state.goes_on, trial, start)
    found = jnp.where(side == 0, jnp.sign(estimate) * root(held.value), estimate + side * distance)
    return held.theta, found, held.slope, settled
