"""BFGS on a dense inverse Hessian (Nocedal and Wright, Numerical Optimization, algorithm 6.1)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit._src.basics.arrays import divide, inner, matmul
from jaxlogit._src.curvature.base import Preconditioner
from jaxlogit._src.problem.objective import Point
from jaxlogit._src.solvers.base import Problem, Solver, Step
from jaxlogit._src.solvers.line_search import line_search


@jax.tree_util.register_static
@dataclass(frozen=True)
class BFGS(Solver):
    """BFGS, which learns a dense inverse Hessian from every step that it takes.

    It starts from the columns' means and spreads, so their units do not matter.
    """

    dense = True

    def init(self, problem: Problem, point: Point) -> tuple[Array, Array]:
        size = point.theta.size
        return jnp.zeros((size, size), point.theta.dtype), jnp.ones((), bool)

    def step(
        self,
        problem: Problem,
        point: Point,
        state: tuple[Array, Array],
        preconditioner: Preconditioner,
    ) -> Step:
        learnt, restart = state
        shape, size = point.theta.shape, point.theta.size
        units = jnp.eye(size, dtype=learnt.dtype).reshape(size, *shape)
        inverse = jnp.where(
            restart, jax.vmap(preconditioner.by_columns)(units).reshape(size, size), learnt
        )
        direction = -matmul(inverse, point.gradient.ravel()).reshape(shape)
        after, moved = line_search(problem, point, direction)
        step, change = (
            (after.theta - point.theta).ravel(),
            (after.gradient - point.gradient).ravel(),
        )
        weight, guess = divide(1, inner(step, change)), matmul(inverse, change)
        half = jnp.outer(weight * step, (1 + weight * inner(change, guess)) / 2 * step - guess)
        return Step(after, (inverse + half + half.T, ~moved), moved)
