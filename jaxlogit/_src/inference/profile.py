"""Profile likelihood: the best fit with one coefficient held, as a function of where it is held."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlogit._src.curvature.base import Preconditioner
from jaxlogit._src.curvature.exact import exact
from jaxlogit._src.execution.control import select
from jaxlogit._src.execution.primitive import Lanes, call
from jaxlogit._src.inference.coefficients import to_user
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
from jaxlogit._src.solvers.driver import Search, drive
from jaxlogit._src.solvers.lbfgs import PreconditionedLBFGS
from jaxlogit._src.stopping.criteria import Criterion

_GOAL, _USABLE = 1e-7, 1e-3
"""The log-likelihood that a constrained fit may fall short by.

The first is the aim. The second is still accepted, since it changes no printed end of an interval.
"""

_ROOT_ERROR = 1e-4
"""The tolerance for an interval's end, in standard errors. One more Newton step squares it."""

_MAX_STEPS, _MAX_TRIALS = 200, 30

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


class _Held(NamedTuple):
    """The best fit with the coefficient held at one value."""

    theta: Array
    value: Array
    slope: Array
    """The derivative of the profile in the held coefficient."""
    direction: Array
    found: Array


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
    def plain(self) -> Array:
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
            free, self.contrast, select(variance > 0, divide(response, variance), self.plain)
        )

    def at(self, value: Array, near: _Held) -> _Held:
        """Minimize with the coefficient held at `value`, starting from a fit that is `near`."""
        objective = self.objective

        def moved(line: tuple[Array, Array]) -> Point:
            theta, direction = line
            point = objective.evaluate(theta + direction * (value - inner(self.contrast, theta)))
            return Point(point.theta, jnp.where(point.finite, point.value, np.inf), point.gradient)

        # Far from a separated fit, the null model is the better start.
        lines = (
            [near.theta, near.theta, objective.base_rate()],
            [near.direction, self.plain, self.plain],
        )
        starts = lax.map(moved, tuple(map(jnp.stack, lines)))
        start = objective.evaluate(starts.theta[starts.value.argmin()])
        criterion: Criterion[Objective] = Criterion(_GOAL / self.count)
        search = Search(
            objective, criterion, PreconditionedLBFGS(), integer(_MAX_STEPS), patience=6
        )
        outcome = drive(search, self.holding, start)
        end = outcome.point
        direction = self.holding(end).direction
        found = outcome.check.gap * self.count <= _USABLE
        return _Held(end.theta, end.value, inner(direction, end.gradient), direction, found)


def profile(
    objective: Objective, theta: Array, se: Array, aliased: Array, count: Array, quantile: Array
) -> dict[str, Array]:
    """The ends of the intervals, and as `z` the signed roots of the likelihood-ratio statistics.

    `theta` minimizes `objective`, which is the log-likelihood over `-count`.
    """
    rows = to_user(objective)[0]
    if objective.model._coupled:
        against_first = (jnp.eye(theta.shape[1]) - jnp.eye(theta.shape[1])[0])[1:]
        rows = jnp.kron(rows, against_first)
    # Each coefficient is followed in working units, since the square of its own may overflow.
    units = power_of_two(jnp.abs(rows).max(axis=1)).reshape(se.shape)
    rows, se = rows / units.reshape(-1, 1), se * (1 / units)
    sides = as_float(np.tile([-1.0, 1.0, 0.0], len(rows)))
    items = (
        jnp.repeat(a, 3, axis=0)
        for a in (rows.reshape(-1, *theta.shape), se.ravel(), aliased.ravel())
    )
    found = lax.map(lambda item: _follow(objective, theta, count, quantile, *item), (*items, sides))
    lower, upper, z = (found[kind::3].reshape(se.shape) for kind in range(3))
    p = lax.erfc(jnp.abs(z) / 2**0.5)
    return {"lower": units * lower, "upper": units * upper, "z": z, "p": p}


def _follow(
    given: Objective, theta: Array, count: Array, quantile: Array, contrast: Array, se: Array,
    aliased: Array, side: Array,
) -> Array:  # fmt: skip
    """The interval's end on this `side`; or for a `side` of 0, the signed root at zero."""
    like = theta, count, count, jnp.zeros((), bool)
    arguments = given, theta, count, quantile, contrast, se, aliased, side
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


def _search(lanes: Lanes, *arguments: Any) -> tuple[Array, Array, Array, Array]:
    """Find an interval's end by Newton's method on the signed root, safeguarded by bisection.

    Returns the constrained fit's parameters, the value for `_follow`, the profile's slope there,
    and whether the search converged.
    """
    objective, theta, count, target, contrast, se, aliased, side = widened(arguments)
    along, best = _Profile(objective, count, contrast), objective.evaluate(theta)
    estimate, logit = inner(contrast, theta), jnp.abs(contrast).max()
    has_error = se < np.inf
    direction = select(has_error, along.holding(best).direction, along.plain)

    def root(value: Array) -> Array:
        return jnp.sqrt(2 * count * jnp.maximum(value - best.value, 0))

    def trial(before: _Trial) -> _Trial:
        distance, held = before.distance, before.held
        held = along.at(jnp.where(side == 0, 0, estimate + side * distance), held)
        reached = root(held.value)
        short = reached < target
        inside, outside = select(short, (distance, before.outside), (before.inside, distance))
        newton = distance + (target - reached) * reached / (count * side * held.slope)
        bisected = jnp.where(outside < np.inf, (inside + outside) / 2, 3 * distance)
        # At the optimum, the slope that Newton's step divides by is only rounding.
        sound = (
            (inside <= newton) & (newton <= jnp.minimum(outside, 3 * distance)) & (reached > 0.01)
        )
        settled = (jnp.abs(reached - target) < _ROOT_ERROR) | (
            outside - inside < _ROOT_ERROR * distance
        )
        endless = jnp.isinf(outside) & ~has_error & (distance > _ENDLESS * logit) & ~settled
        onward = jnp.where(
            endless, np.inf, jnp.where(sound, newton, jnp.where(settled, distance, bisected))
        )
        settled = (settled | endless | (side == 0)) & (held.found | endless)
        goes_on = ~settled & (side != 0) & (before.trials < _MAX_TRIALS)
        return _Trial(held, onward, inside, outside, before.trials + 1, goes_on, settled)

    zero, held = real(0), _Held(theta, best.value, real(0), direction, TRUE)
    first = jnp.where(has_error, target * se, logit) + zero
    start = _Trial(held, first, zero, real(np.inf), integer(0), ~aliased & best.finite, FALSE)
    held, distance, *_, settled = lax.while_loop(lambda state: state.goes_on, trial, start)
    found = jnp.where(side == 0, jnp.sign(estimate) * root(held.value), estimate + side * distance)
    return held.theta, found, held.slope, settled
