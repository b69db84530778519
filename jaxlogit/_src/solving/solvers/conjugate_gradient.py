"""Nonlinear conjugate gradients (Nocedal and Wright, Numerical Optimization, section 5.2)."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit._src.execution.control import select
from jaxlogit._src.numerics.arrays import divide, inner, real
from jaxlogit._src.problem.objective import Point
from jaxlogit._src.solving.curvature.base import Preconditioner
from jaxlogit._src.solving.solvers.base import Problem, Solver, Step
from jaxlogit._src.solving.solvers.line_search import line_search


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
        zeros = jnp.zeros_like(point.theta)
        return _Previous(zeros, zeros, real(0))

    def step(
        self, problem: Problem, point: Point, state: _Previous, preconditioner: Preconditioner
    ) -> Step:
        gradient = point.gradient
        scaled, before = jax.vmap(preconditioner.by_columns)(jnp.stack([gradient, state.gradient]))
        share = divide(inner(scaled, gradient - state.gradient), inner(before, state.gradient))
        direction = jnp.maximum(share, 0) * state.direction - scaled
        direction = select(inner(direction, gradient) < 0, direction, -scaled)
        length = jnp.where(state.gain > 0, divide(state.gain, -inner(direction, gradient)), 1)
        # Conjugacy needs a nearly exact search. The guess, from the last gain, can be far too long.
        after, moved = line_search(problem, point, jnp.minimum(length, 10) * direction, 0.1)
        gain = inner(gradient, point.theta - after.theta)
        return Step(after, _Previous(jnp.where(moved, direction, 0), gradient, gain), moved)
