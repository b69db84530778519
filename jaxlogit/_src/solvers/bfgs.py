"""BFGS on a dense inverse Hessian (Nocedal and Wright, Numerical Optimization, algorithm 6.1)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import Array

from jaxlogit._src.basics.arrays import divide
from jaxlogit._src.curvature.base import Preconditioner
from jaxlogit._src.execution.control import vmap, where_needed
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.problem.objective import Point
from jaxlogit._src.solvers.base import Need, Problem, Solver, Step
from jaxlogit._src.solvers.line_search import line_search


@dataclass(frozen=True)
class BFGS(Solver):
    """BFGS, which learns a dense inverse Hessian from every step that it takes.

    It starts from the columns' means and spreads, so their units do not matter.
    """

    @property
    def needs(self) -> set[Need]:
        return {"smooth", "few parameters"}

    def init(self, problem: Problem, point: Point) -> tuple[Array, Any]:
        size = point.theta.size
        return xp.zeros((size, size)), np.True_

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
            units = xp.eye(size).reshape(size, *shape)
            return vmap(
                lambda unit, scaling: scaling.by_columns(unit).ravel(), units, preconditioner
            )

        inverse = where_needed(restart, first_guess, learnt)
        direction = -xp.matmul(inverse, point.gradient.ravel()).reshape(shape)
        after, moved = line_search(problem, point, direction)
        step, change = (
            (after.theta - point.theta).ravel(),
            (after.gradient - point.gradient).ravel(),
        )
        weight, guess = divide(1, xp.inner(step, change)), xp.matmul(inverse, change)
        half = weight * step[:, None] * ((1 + weight * xp.inner(change, guess)) / 2 * step - guess)
        return Step(after, (inverse + half + half.T, ~moved), moved)
