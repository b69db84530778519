"""Profile likelihood: the best fit with one coefficient held, as a function of where it is held."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxlogit._src.basics.arrays import divide
from jaxlogit._src.curvature.base import Preconditioner
from jaxlogit._src.curvature.exact import exact
from jaxlogit._src.execution import plan
from jaxlogit._src.execution.control import one_by_one, select, while_loop
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.inference.coefficients import to_user
from jaxlogit._src.problem.objective import Objective, Point
from jaxlogit._src.solvers.driver import Search, drive
from jaxlogit._src.solvers.lbfgs import PreconditionedLBFGS
from jaxlogit._src.stopping.verdict import Hopeful, likely_gap

_GOAL, _USABLE = 1e-7, 1e-3
"""What a held fit may leave of the log-likelihood: the aim, and what moves no printed end."""

_ROOT_ERROR = 1e-4
"""In standard errors. One more Newton step then leaves its square."""

_MAX_STEPS, _MAX_TRIALS = 200, 30

_ENDLESS = 1e3
"""A likelihood that has not fallen after a move of this many logits is taken never to."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Holding(Preconditioner):
    """Its steps leave `contrast @ theta` as it is."""

    free: Preconditioner
    contrast: Array
    direction: Array
    """The cheapest that moves that by 1."""

    def solve(self, r: Array) -> Array:
        step = self.free.solve(r - self.contrast * xp.inner(self.direction, r))
        return step - self.direction * xp.inner(self.contrast, step)

    def bound(self, r: Array) -> Array:
        return likely_gap(r, self)


class _Held(NamedTuple):
    theta: Array
    value: Array
    slope: Array
    """Of the profile."""
    direction: Array
    found: Any


class _Trial(NamedTuple):
    held: _Held
    distance: Array
    inside: Array
    outside: Array
    count: Any
    goes_on: Any
    settled: Any


@dataclass(frozen=True)
class _Profile:
    objective: Objective
    count: Array
    contrast: Array

    @property
    def plain(self) -> Array:
        """A direction that moves the coefficient by 1: the intercept's if it can, as for a cut."""
        first = (xp.arange(len(self.contrast)) == 0).reshape(-1, *[1] * (self.contrast.ndim - 1))
        moved = select((first * self.contrast).any(), first * self.contrast, self.contrast)
        return divide(moved, xp.inner(moved, moved))

    def holding(self, point: Point) -> _Holding:
        free = exact(self.objective)(point)
        response = free.solve(self.contrast)
        variance = xp.inner(self.contrast, response)
        return _Holding(
            free, self.contrast, select(variance > 0, divide(response, variance), self.plain)
        )

    def at(self, value: Array, near: _Held) -> _Held:
        objective = self.objective

        def moved(line: tuple[Array, Array]) -> Point:
            theta, direction = line
            point = objective.evaluate(theta + direction * (value - xp.inner(self.contrast, theta)))
            return Point(point.theta, xp.where(point.finite, point.value, np.inf), point.gradient)

        # Far from a separated fit, the null model is the better start.
        lines = (
            [near.theta, near.theta, objective.base_rate()],
            [near.direction, self.plain, self.plain],
        )
        starts = one_by_one(moved, tuple(map(xp.stack, lines)))
        start = objective.evaluate(starts.theta[starts.value.argmin()])
        judge = Hopeful(_GOAL / self.count)
        search = Search(objective, judge, PreconditionedLBFGS(), _MAX_STEPS, patience=6)
        outcome = drive(search, self.holding, start)
        end = objective.evaluate(outcome.theta)
        direction = self.holding(end).direction
        found = outcome.gap * self.count <= _USABLE
        return _Held(end.theta, end.value, xp.inner(direction, end.gradient), direction, found)


def profile(
    objective: Objective, theta: Array, se: Array, aliased: Array, count: Array, quantile: Array
) -> dict[str, Array]:
    """The ends of the intervals, and as `z` the signed roots of the likelihood-ratio statistics.

    `theta` minimizes `objective`, which is the log-likelihood over `-count`.
    """
    design = objective.design
    # A difference of two mean losses, times the rows, soon uses up float32's digits.
    widens = xp.on_host and plan.can_finish_in_float64(design.matrix.entries, objective.platform)
    with jax.enable_x64(True) if widens else nullcontext():
        objective = objective.in_float64() if widens else objective
        rows = to_user(objective)[0]
        if objective.model.coupled:
            against_first = (xp.eye(theta.shape[1]) - xp.eye(theta.shape[1])[0])[1:]
            rows = xp.kron(rows, against_first)
        kinds = np.tile([-1.0, 1.0, 0.0], len(rows))
        items = (
            xp.repeat(a, 3, axis=0)
            for a in (rows.reshape(-1, *theta.shape), se.ravel(), aliased.ravel())
        )
        found = one_by_one(
            lambda item: _follow(objective, theta, count, quantile, *item),
            (*items, xp.rounded(kinds)),
        )
    lower, upper, z = (found[kind::3].reshape(se.shape) for kind in range(3))
    return {"lower": lower, "upper": upper, "z": z, "p": xp.erfc(xp.abs(z) / 2**0.5)}


def _follow(
    given: Objective, theta: Array, count: Array, quantile: Array, contrast: Array, se: Array,
    aliased: Array, side: Array,
) -> Array:  # fmt: skip
    """The interval's end on this `side`; or for a `side` of 0, the signed root at zero."""
    objective, theta, fixed_count, target, se = xp.stop_gradient(
        (given, theta, count, quantile, se)
    )
    along, best = _Profile(objective, fixed_count, contrast), objective.evaluate(theta)
    estimate, logit = xp.inner(contrast, theta), xp.abs(contrast).max()
    has_error = se < np.inf
    direction = select(has_error, along.holding(best).direction, along.plain)

    def root(value: Array) -> Array:
        return xp.sqrt(2 * fixed_count * xp.maximum(value - best.value, 0))

    def trial(before: _Trial) -> _Trial:
        distance, held = before.distance, before.held
        held = along.at(xp.where(side == 0, 0, estimate + side * distance), held)
        reached = root(held.value)
        short = reached < target
        inside, outside = select(short, (distance, before.outside), (before.inside, distance))
        newton = distance + (target - reached) * reached / (fixed_count * side * held.slope)
        bisected = xp.where(outside < np.inf, (inside + outside) / 2, 3 * distance)
        # At the optimum, the slope that Newton's step divides by is only rounding.
        sound = (
            (inside <= newton) & (newton <= xp.minimum(outside, 3 * distance)) & (reached > 0.01)
        )
        settled = (xp.abs(reached - target) < _ROOT_ERROR) | (
            outside - inside < _ROOT_ERROR * distance
        )
        endless = xp.isinf(outside) & ~has_error & (distance > _ENDLESS * logit) & ~settled
        onward = xp.where(
            endless, np.inf, xp.where(sound, newton, xp.where(settled, distance, bisected))
        )
        settled = (settled | endless | (side == 0)) & (held.found | endless)
        goes_on = ~settled & (side != 0) & (before.count < _MAX_TRIALS)
        return _Trial(held, onward, inside, outside, before.count + 1, goes_on, settled)

    zero, held = xp.real(0), _Held(theta, best.value, xp.real(0), direction, np.True_)
    first = xp.where(has_error, target * se, logit) + zero
    start = _Trial(
        held, first, zero, xp.real(np.inf), np.int32(0), ~aliased & best.finite, np.False_
    )
    held, distance, *_, settled = while_loop(lambda state: state.goes_on, trial, start)
    found = xp.where(side == 0, xp.sign(estimate) * root(held.value), estimate + side * distance)
    if not xp.on_host:
        # At both optima only the direct effect of the inputs counts, which gives the derivative.
        statistic = 2 * count * (given.evaluate(held.theta).value - given.evaluate(theta).value)
        rate = xp.where(side == 0, 2 * found, -2 * fixed_count * held.slope)
        excess = statistic - xp.where(side == 0, 0, quantile**2)
        usable = settled & xp.isfinite(found) & (rate != 0)
        found += xp.where(usable, excess - xp.stop_gradient(excess), 0) / xp.where(usable, rate, 1)
    return xp.where(settled, found, np.nan)
