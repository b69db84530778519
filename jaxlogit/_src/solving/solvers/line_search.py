"""A line search for the strong Wolfe conditions that goes by slopes.

Near the optimum, values differ only by rounding, while slopes still have their digits.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlogit._src.execution.control import select
from jaxlogit._src.numerics.arrays import (
    FALSE,
    as_float,
    divide,
    epsilon,
    inner,
    integer,
    real,
)
from jaxlogit._src.problem.objective import Point
from jaxlogit._src.solving.solvers.base import Problem

_MAX_TRIALS = 40
"""A trial can move by a factor of ten, so these span the range of float32."""


class _Bracket(NamedTuple):
    length: Array
    """The step length to try next."""
    short: Array
    short_slope: Array
    long: Array
    long_slope: Array
    trials: Array
    goes_on: Array


def _packed(bracket: _Bracket) -> Array:
    """Pack the bracket into one array, since XLA compiles a kernel for each that a loop carries."""
    return jnp.stack([as_float(part) for part in bracket])


def falls_enough(point: Point, tried: Point, first_order: Array) -> Array:
    """Armijo's condition, with room for the rounding of the values."""
    return tried.value <= point.value + 1e-4 * first_order + 16 * epsilon() * jnp.abs(point.value)


def longest_useful(point: Point, first_slope: Array) -> Array:
    """The length at which a step promises a fall of the whole objective.

    A row that is saturated on the wrong side has a slope but next to no curvature. Newton's step is
    then too long by more powers of ten than backtracking could undo.
    """
    length = jnp.abs(point.value) / -first_slope
    return jnp.where(length > 0, length, np.inf)


def line_search(
    problem: Problem, point: Point, direction: Array, flatness: float = 0.9,
    end: Array | None = None, added_slope: Array | float = 0.0,
) -> tuple[Point, Array]:  # fmt: skip
    """Try a unit step, then others, until the slope is within `flatness` of the first.

    With an `end`, the unit step leads exactly there, and none goes beyond. `added_slope` is that of
    L1, which the gradient leaves out. Returns the new point, and whether it differs from `point`.
    """
    first_slope = inner(point.gradient, direction) + added_slope

    def narrow(b: _Bracket, value: Array, slope: Array, lower: Array) -> _Bracket:
        too_short = lower & (slope < 0)
        short, short_slope = select(too_short, (b.length, slope), (b.short, b.short_slope))
        long, long_slope = select(too_short, (b.long, b.long_slope), (b.length, slope))

        # A loss that is linear far out has a slope that jumps, so values narrow it faster.
        width = long - short
        by_slope = divide(-short_slope, long_slope - short_slope)
        excess = value - point.value - b.length * first_slope
        by_value = jnp.where(lower | (short > 0), 1, divide(-first_slope * b.length, 2 * excess))
        # Keep a tenth from either end, so the bracket shrinks; but close in on zero ever faster.
        least = jnp.where(short > 0, 0.1, jnp.exp(-np.log(10) * (1 + b.trials)).astype(width.dtype))
        fraction = jnp.minimum(by_slope, by_value)
        fraction = jnp.where(b.trials > 1, fraction / 4, fraction)
        inside = short + width * jnp.where(fraction > least, jnp.minimum(fraction, 0.9), least)
        is_lost = (short == 0) & (b.trials > 2)
        inside = jnp.where(is_lost, jnp.minimum(inside, longest_useful(point, first_slope)), inside)
        inside = jnp.where((short > 0) & (b.trials > 2), jnp.sqrt(short * long), inside)
        reach = jnp.where(slope > first_slope, first_slope / (first_slope - slope), np.inf)
        # A secant's guess beyond the last trial is trusted only so far.
        length = jnp.where(jnp.isinf(long), b.length * jnp.clip(reach, 1.2, 10), inside)
        # Lengths within 2% of each other gain alike.
        goes_on = (b.trials < _MAX_TRIALS) & ~(width < 0.02 * long)
        return _Bracket(length, short, short_slope, long, long_slope, b.trials + 1, goes_on)

    def trial(state: tuple[Point, Array]) -> tuple[Point, Array]:
        best, b = state[0], _Bracket(*state[1])
        theta = point.theta + b.length * direction
        tried = problem.evaluate(theta if end is None else select(b.trials == 0, end, theta))
        slope = inner(tried.gradient, direction) + added_slope
        lower = falls_enough(point, tried, b.length * first_slope)
        if problem.convex:
            lower |= slope <= 0
        lower &= jnp.isfinite(slope + tried.value)
        accepted = lower & (jnp.abs(slope) <= -flatness * first_slope)
        if end is not None:
            accepted |= lower & (slope < 0) & (b.trials == 0)
        done = b._replace(goes_on=FALSE)
        b = select(accepted, done, narrow(b, tried.value, slope, lower))
        return select(accepted | (lower & (slope < 0)), tried, best), _packed(b)

    zero = real(0)
    start = _Bracket(real(1), zero, first_slope, real(np.inf), zero, integer(0), first_slope < 0)
    best = lax.while_loop(lambda state: state[1][-1] > 0, trial, (point, _packed(start)))[0]
    return best, (best.theta != point.theta).any()
