"""A line search for the strong Wolfe conditions that steers by slopes.

Near the optimum, float32 values differ only by rounding, while slopes still have their digits.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.basics.arrays import divide, epsilon, inner, select
from jaxlogit._src.problem.objective import Point
from jaxlogit._src.solvers.base import Problem

_MAX_TRIALS = 40


class _Bracket(NamedTuple):
    best: Point
    length: Array
    """The next to try."""
    short: Array
    short_slope: Array
    long: Array
    long_slope: Array
    trials: Array
    done: Array


def line_search(
    problem: Problem, point: Point, direction: Array, flatness: float = 0.9
) -> tuple[Point, Array]:
    """Try a unit step, then others, until the slope is within `flatness` of the first.

    Returns the new point, and whether it differs from `point`.
    """
    first_slope = inner(point.gradient, direction)
    rounding = 16 * epsilon(point.value) * jnp.abs(point.value)

    def trial(b: _Bracket) -> _Bracket:
        tried = problem.evaluate(point.theta + b.length * direction)
        slope = inner(tried.gradient, direction)
        lower = tried.value <= point.value + 1e-4 * b.length * first_slope + rounding
        if problem.convex:
            lower |= slope <= 0
        lower &= jnp.isfinite(slope + tried.value)
        accepted = lower & (jnp.abs(slope) <= -flatness * first_slope)
        too_short = lower & (slope < 0)
        short, short_slope = select(too_short, (b.length, slope), (b.short, b.short_slope))
        long, long_slope = select(too_short, (b.long, b.long_slope), (b.length, slope))

        # A loss that is linear far out has a slope that jumps, so values narrow it faster.
        width = long - short
        by_slope = divide(-short_slope, long_slope - short_slope)
        excess = tried.value - point.value - b.length * first_slope
        by_value = jnp.where(lower | (short > 0), 1, divide(-first_slope * b.length, 2 * excess))
        least = jnp.where(short > 0, 0.1, 0.1 ** (1 + b.trials.astype(slope.dtype)))
        fraction = jnp.nan_to_num(jnp.minimum(by_slope, by_value))
        inside = short + width * jnp.clip(
            jnp.where(b.trials > 1, fraction / 4, fraction), least, 0.9
        )
        inside = jnp.where((short > 0) & (b.trials > 2), jnp.sqrt(short * long), inside)
        reach = jnp.where(slope > first_slope, first_slope / (first_slope - slope), jnp.inf)
        beyond = b.length * jnp.clip(reach, 1.2, 10)

        return _Bracket(
            best=select(accepted | too_short, tried, b.best),
            length=jnp.where(jnp.isinf(long), beyond, inside),
            short=short,
            short_slope=short_slope,
            long=long,
            long_slope=long_slope,
            trials=b.trials + 1,
            done=accepted | (b.trials >= _MAX_TRIALS) | (width < 0.02 * long),
        )

    zero = jnp.zeros_like(first_slope)
    start = _Bracket(
        point, zero + 1, zero, first_slope, zero + jnp.inf, zero, jnp.int32(0), ~(first_slope < 0)
    )
    best = lax.while_loop(lambda b: ~b.done, trial, start).best
    return best, jnp.any(best.theta != point.theta)
