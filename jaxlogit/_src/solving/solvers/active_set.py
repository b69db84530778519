"""Newton's method for L1 and bounds, after Lin and More (SIAM J. Optimization 9, 1999).

Around a point the objective is smooth within a box: each coefficient keeps its sign and its
bounds. A step minimizes the quadratic model over that box, by conjugate gradients on the free
coefficients, and fixes those that reach a side. That is where exact zeros come from.
"""

from dataclasses import dataclass
from typing import NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit._src.aliases import PyTree
from jaxlogit._src.numerics.arrays import divide, inner
from jaxlogit._src.numerics.linear_cg import Operator, Progress, conjugate_gradients, forcing
from jaxlogit._src.numerics.trials import Trials, backtrack, best_trial
from jaxlogit._src.problem.objective import Objective, Point
from jaxlogit._src.problem.penalties.elastic_net import Orthant
from jaxlogit._src.solving.curvature.base import Preconditioner, damped_hessian, damping_for
from jaxlogit._src.solving.solvers.base import Need, Problem, Solver, Step
from jaxlogit._src.solving.solvers.line_search import line_search

_MAX_CYCLES = 10
_MAX_INNER_STEPS = 100
"""At these two limits a step is rough, not wrong: the next goes on from it."""
_SHORTEST = 1 / 300
"""Six trials lead down to this length. Each is a product, and a shorter step gains too little."""


class _Model(NamedTuple):
    """A point of the quadratic model."""

    theta: Array
    gradient: Array
    free: Array


@dataclass(frozen=True)
class ActiveSet(Solver):
    hessian = "diagonal"

    @property
    def needs(self) -> set[Need]:
        return set()

    def step(
        self, problem: Problem, point: Point, state: PyTree, preconditioner: Preconditioner
    ) -> Step:
        objective = cast(Objective, problem)
        orthant = objective.penalty.orthant(point.theta, point.gradient)
        target = _minimize_model(objective, point, orthant, preconditioner)
        direction = target - point.theta
        of_l1 = inner(orthant.slope, direction)
        after, moved = line_search(objective, point, direction, end=target, added_slope=of_l1)
        return Step(after, state, moved)


def _minimize_model(
    objective: Objective, point: Point, orthant: Orthant, preconditioner: Preconditioner
) -> Array:
    start = _Model(point.theta, objective.centre(point.gradient + orthant.slope), orthant.free)
    damping = damping_for(objective, point.theta, orthant.free * start.gradient)
    hessian = damped_hessian(objective, point, damping)
    preconditioner = preconditioner.damped(damping)
    size = inner(start.gradient, preconditioner.within(orthant.free).solve(start.gradient))
    enough = forcing(size)

    def cycle(cycles: Trials[_Model]) -> Trials[_Model]:
        model = cycles.best

        def unfinished(progress: Progress) -> Array:
            # Far outside the box the direction will be cut anyway, and more steps are wasted.
            reached = model.theta + progress.solution
            cut = reached - jnp.clip(reached, orthant.lower, orthant.upper)
            inside = inner(cut, cut) < 0.25 * inner(progress.solution, progress.solution)
            return (progress.remaining > enough) & inside

        rhs, solve = -model.gradient * model.free, preconditioner.within(model.free).solve
        newton = conjugate_gradients(hessian, rhs, solve, unfinished, _MAX_INNER_STEPS, model.free)
        # Along a flat direction, as in a dummy trap, only L1 has a slope, and the curvature is
        # rounding of either sign. Its size still gives a step that reaches a side.
        onward = divide(newton.remaining, -newton.curvature) * newton.direction
        newton = newton._replace(solution=newton.solution + onward)
        after, count = _projected_search(hessian, model, orthant, newton), cycles.tries + 1
        fixed_some = (after.free != model.free).any()
        return Trials(after, cycles.length, count, fixed_some & (count < _MAX_CYCLES))

    return best_trial(cycle, start).theta


def _projected_search(
    hessian: Operator, model: _Model, orthant: Orthant, newton: Progress
) -> _Model:
    """Shorten the step until its projection onto the box lowers the model."""
    direction = newton.solution
    side = jnp.where(direction > 0, orthant.upper, orthant.lower)
    room = jnp.where(direction == 0, np.inf, (side - model.theta) / direction)
    first_side = jnp.minimum(room.min(), 1)

    def at(length: Array) -> tuple[Array, Array]:
        stopped = room <= length
        return jnp.where(stopped, side, model.theta + length * direction), model.free & ~stopped

    def attempt(length: Array) -> tuple[_Model, Array]:
        theta, still_free = at(length)
        move = theta - model.theta
        change, slope = hessian(move), inner(model.gradient, move)
        # It must gain a hundredth of what its slope promises.
        lower = (slope < 0) & (inner(move, change) / 2 < -0.99 * slope)
        return _Model(theta, model.gradient + change, still_free), lower

    # Up to the first side the path is straight, and needs no product.
    theta, still_free = at(first_side)
    straight = _Model(theta, model.gradient + first_side * newton.image, still_free)
    # Below the first side, the straight step does as well.
    return backtrack(attempt, straight, jnp.maximum(first_side, _SHORTEST))
