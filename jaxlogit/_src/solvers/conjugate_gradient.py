"""Nonlinear conjugate gradients (Nocedal and Wright, Numerical Optimization, section 5.2)."""

from dataclasses import dataclass
from typing import NamedTuple

from jax import Array

from jaxlogit._src.basics.arrays import divide
from jaxlogit._src.curvature.base import Preconditioner
from jaxlogit._src.execution.control import both, select
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.problem.objective import Point
from jaxlogit._src.solvers.base import Problem, Solver, Step
from jaxlogit._src.solvers.line_search import line_search


class _Previous(NamedTuple):
    direction: Array
    gradient: Array
    gain: Array
    """What the step took off the objective, to first order."""


@dataclass(frozen=True)
class ConjugateGradient(Solver):
    """Nonlinear conjugate gradients by the Polak-Ribiere rule, with restarts and a line search.

    It scales the gradient by the columns' means and spreads, so their units do not matter.
    """

    def init(self, problem: Problem, point: Point) -> _Previous:
        zeros = xp.zeros_like(point.theta)
        return _Previous(zeros, zeros, xp.real(0))

    def step(
        self, problem: Problem, point: Point, state: _Previous, preconditioner: Preconditioner
    ) -> Step:
        gradient = point.gradient
        scaled, before = both(preconditioner.by_columns, gradient, state.gradient)
        share = divide(
            xp.inner(scaled, gradient - state.gradient), xp.inner(before, state.gradient)
        )
        direction = xp.maximum(share, 0) * state.direction - scaled
        direction = select(xp.inner(direction, gradient) < 0, direction, -scaled)
        length = xp.where(state.gain > 0, divide(state.gain, -xp.inner(direction, gradient)), 1)
        # Conjugacy needs a nearly exact search. The guess, from the last gain, can be wild.
        after, moved = line_search(problem, point, xp.minimum(length, 10) * direction, 0.1)
        gain = xp.inner(gradient, point.theta - after.theta)
        return Step(after, _Previous(moved * direction, gradient, gain), moved)
