"""BFGS on a dense inverse Hessian (Nocedal and Wright, Numerical Optimization, algorithm 6.1)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit._src.execution.control import only_if
from jaxlogit._src.numerics.arrays import TRUE, divide, inner, matmul
from jaxlogit._src.problem.objective import Point
from jaxlogit._src.solving.curvature.base import Preconditioner
from jaxlogit._src.solving.solvers.base import Need, Problem, Solver, Step
from jaxlogit._src.solving.solvers.line_search import line_search


@dataclass(frozen=True)
class BFGS(Solver):
    """BFGS, which learns a dense inverse Hessian from every step that it takes.

    It starts from the columns' means and spreads, so their units do not matter.
    """

    @property
    def needs(self) -> set[Need]:
        return {"smooth", "few parameters"}

    def init(self, problem: Problem, point: Point) -> tuple[Array, Array]:
        size = point.theta.size
        return jnp.zeros((size, size)), TRUE

    def step(
        self,
        problem: Problem,
        point: Point,
        state: tuple[Array, Array],
        preconditioner: Preconditioner,
    ) -> Step:
        learnt, restart = state
        shape, size = point.theta.shape, point.theta.size

        def first_guess() -> Array:
            units = jnp.eye(size).reshape(size, *shape)
            return jax.vmap(lambda unit: preconditioner.by_columns(unit).ravel())(units)

        inverse = only_if(restart, first_guess, learnt)
        direction = -matmul(inverse, point.gradient.ravel()).reshape(shape)
        after, moved = line_search(problem, point, direction)
        step = (after.theta - point.theta).ravel()
        change = (after.gradient - point.gradient).ravel()
        weight, guess = divide(1, inner(step, change)), matmul(inverse, change)
        half = weight * step[:, None] * ((1 + weight * inner(change, guess)) / 2 * step - guess)
        return Step(after, (inverse + half + half.T, ~moved), moved)
