"""Truncated Newton (Nocedal and Wright, Numerical Optimization, algorithm 7.1)."""

from dataclasses import dataclass

from jax import Array

from jaxlogit._src.aliases import PyTree
from jaxlogit._src.execution.control import select
from jaxlogit._src.numerics.arrays import inner
from jaxlogit._src.numerics.linear_cg import Progress, conjugate_gradients, forcing
from jaxlogit._src.problem.objective import Point
from jaxlogit._src.solving.curvature.base import Preconditioner
from jaxlogit._src.solving.solvers.base import Problem, Solver, Step
from jaxlogit._src.solving.solvers.line_search import line_search

_MAX_INNER_STEPS = 250
"""An inner step is a pass. Beyond these, a fresh Hessian is worth more than a finer solve."""


@dataclass(frozen=True)
class NewtonCG(Solver):
    """Newton's method with each step solved roughly by conjugate gradients.

    It needs only products with the Hessian, so it suits any number of features.
    """

    @property
    def default_max_iter(self) -> int:
        return 200

    def step(
        self, problem: Problem, point: Point, state: PyTree, preconditioner: Preconditioner
    ) -> Step:
        steepest = -preconditioner.by_columns(point.gradient)
        size = -inner(steepest, point.gradient)
        enough = forcing(size, loosest=0.1)

        def unfinished(progress: Progress) -> Array:
            return progress.remaining > enough

        newton = conjugate_gradients(
            problem.hessian(point),
            -point.gradient,
            preconditioner.by_columns,
            unfinished,
            _MAX_INNER_STEPS,
        )
        descends = inner(newton.solution, point.gradient) < 0
        after, moved = line_search(problem, point, select(descends, newton.solution, steepest))
        return Step(after, state, moved)
