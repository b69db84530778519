"""A line search for the strong Wolfe conditions that steers by slopes.

Near the optimum, float32 values differ only by rounding, while slopes still have their digits.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxlogit._src.basics.arrays import divide, epsilon
from jaxlogit._src.execution.control import select, where_needed, while_loop
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.problem.objective import Point
from jaxlogit._src.solvers.base import Problem

_MAX_TRIALS = 40
"""A trial can move by a factor of ten, so these span the range of float32."""


class _Bracket(NamedTuple):
    length: Array
    """The next to try."""
    short: Array
    short_slope: Array
    long: Array
    long_slope: Array
    trials: Any
    goes_on: Any


class Trials(NamedTuple):
    best: Any
    length: Array
    count: Any
    goes_on: Any


def best_trial(trial: Callable[[Trials], Trials], first: Any, wanted: Any = np.True_) -> Any:
    """From a length of 1, and for as long as `trial` goes on."""
    start = Trials(first, xp.real(1), np.int32(0), wanted)
    return while_loop(lambda trials: trials.goes_on, trial, start).best


def falls_enough(point: Point, tried: Point, first_order: Array) -> Array:
    """Armijo's condition, with room for the rounding of the values."""
    return tried.value <= point.value + 1e-4 * first_order + 16 * epsilon() * xp.abs(point.value)


def line_search(
    problem: Problem, point: Point, direction: Array, flatness: float = 0.9
) -> tuple[Point, Array]:
    """Try a unit step, then others, until the slope is within `flatness` of the first.

    Returns the new point, and whether it differs from `point`.
    """
    first_slope = xp.inner(point.gradient, direction)

    def narrow(b: _Bracket, value: Array, slope: Array, lower: Array) -> _Bracket:
        too_short = lower & (slope < 0)
        short, short_slope = select(too_short, (b.length, slope), (b.short, b.short_slope))
        long, long_slope = select(too_short, (b.long, b.long_slope), (b.length, slope))

        # A loss that is linear far out has a slope that jumps, so values narrow it faster.
        width = long - short
        by_slope = divide(-short_slope, long_slope - short_slope)
        excess = value - point.value - b.length * first_slope
        by_value = xp.where(lower | (short > 0), 1, divide(-first_slope * b.length, 2 * excess))
        # Keep a tenth from either end, so the bracket shrinks; but close in on zero ever faster.
        least = xp.where(short > 0, 0.1, xp.real(0.1) ** (1 + b.trials))
        fraction = xp.minimum(by_slope, by_value)
        fraction = xp.where(b.trials > 1, fraction / 4, fraction)
        inside = short + width * xp.where(fraction > least, xp.minimum(fraction, 0.9), least)
        inside = xp.where((short > 0) & (b.trials > 2), xp.sqrt(short * long), inside)
        reach = xp.where(slope > first_slope, first_slope / (first_slope - slope), np.inf)
        # A secant's guess beyond the last trial is trusted only so far.
        length = xp.where(xp.isinf(long), b.length * xp.clip(reach, 1.2, 10), inside)
        # Lengths within 2% of each other gain alike.
        goes_on = (b.trials < _MAX_TRIALS) & ~(width < 0.02 * long)
        return _Bracket(length, short, short_slope, long, long_slope, b.trials + 1, goes_on)

    def trial(state: tuple[Point, _Bracket]) -> tuple[Point, _Bracket]:
        best, b = state
        tried = problem.evaluate(point.theta + b.length * direction)
        slope = xp.inner(tried.gradient, direction)
        lower = falls_enough(point, tried, b.length * first_slope)
        if problem.convex:
            lower |= slope <= 0
        lower &= xp.isfinite(slope + tried.value)
        accepted = lower & (xp.abs(slope) <= -flatness * first_slope)
        done = b._replace(goes_on=np.False_)
        b = where_needed(~accepted, lambda: narrow(b, tried.value, slope, lower), done)
        return select(accepted | (lower & (slope < 0)), tried, best), b

    zero = xp.real(0)
    start = _Bracket(
        xp.real(1), zero, first_slope, xp.real(np.inf), zero, np.int32(0), first_slope < 0
    )
    best = while_loop(lambda state: state[1].goes_on, trial, (point, start))[0]
    return best, (best.theta != point.theta).any()
