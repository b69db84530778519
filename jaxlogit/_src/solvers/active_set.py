"""Newton's method for L1 and bounds, after Lin and More (SIAM J. Optimization 9, 1999).

Around a point the objective is smooth within a box: each coefficient keeps its sign and its
bounds. A step minimizes the quadratic model over that box, by conjugate gradients on the open
coefficients, and closes those that reach a side. That is where exact zeros come from.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.basics.arrays import divide, epsilon, inner, select
from jaxlogit._src.basics.linear_cg import Progress, conjugate_gradients
from jaxlogit._src.curvature.base import Operator, Preconditioner
from jaxlogit._src.problem.objective import Objective, Point
from jaxlogit._src.problem.penalties import Face
from jaxlogit._src.solvers.base import Problem, Solver, Step

_MAX_CYCLES = 10
_MAX_INNER_STEPS = 100
_MAX_HALVINGS = 40


class _Model(NamedTuple):
    """A point of the quadratic model."""

    theta: Array
    gradient: Array
    open: Array


@jax.tree_util.register_static
@dataclass(frozen=True)
class ActiveSet(Solver):
    hessian = "diagonal"

    def step(
        self, problem: Problem, point: Point, state: Any, preconditioner: Preconditioner
    ) -> Step:
        assert isinstance(problem, Objective)
        face = problem.penalty.face(point.theta, point.gradient)
        target = _minimize_model(problem, point, face, preconditioner)
        after = _backtrack(problem, point, face, target)
        return Step(after, state, jnp.any(after.theta != point.theta))


def _minimize_model(
    objective: Objective, point: Point, face: Face, preconditioner: Preconditioner
) -> Array:
    hessian = objective.hessian(point)
    start = _Model(point.theta, objective.centre(point.gradient + face.slope), face.open)
    size = inner(start.gradient, preconditioner.within(face.open).solve(start.gradient))
    enough = size * jnp.clip(jnp.sqrt(size), 1e-4, 1e-2)

    def cycle(state: tuple[_Model, Array, Array]) -> tuple[_Model, Array, Array]:
        model, cycles, _ = state

        def operator(v: Array) -> tuple[Array, Array]:
            product = hessian(v)[0]
            return model.open * product, product

        def unfinished(progress: Progress) -> Array:
            # Far outside the box the direction will be cut anyway, and more steps are wasted.
            reached = model.theta + progress.solution
            cut = reached - jnp.clip(reached, face.lower, face.upper)
            inside = inner(cut, cut) < 0.25 * inner(progress.solution, progress.solution)
            return (progress.remaining > enough) & inside

        newton = conjugate_gradients(
            operator,
            -model.gradient * model.open,
            preconditioner.within(model.open).solve,
            unfinished,
            _MAX_INNER_STEPS,
        )
        after = _projected_search(lambda v: hessian(v)[0], model, face, newton)
        return after, cycles + 1, jnp.any(after.open != model.open) & (cycles + 1 < _MAX_CYCLES)

    initial = (start, jnp.int32(0), jnp.ones((), bool))
    return lax.while_loop(lambda state: state[2], cycle, initial)[0].theta


def _projected_search(hessian: Operator, model: _Model, face: Face, newton: Progress) -> _Model:
    """Shorten the step until its projection onto the box lowers the model."""
    direction = newton.solution
    side = jnp.where(direction > 0, face.upper, face.lower)
    room = jnp.where(direction == 0, jnp.inf, (side - model.theta) / direction)
    first_side = jnp.minimum(room.min(), 1)

    def at(length: Array) -> tuple[Array, Array]:
        stopped = room <= length
        return jnp.where(stopped, side, model.theta + length * direction), model.open & ~stopped

    def trial(state: tuple[_Model, Array, Array]) -> tuple[_Model, Array, Array]:
        best, length, _ = state
        theta, still_open = at(length)
        move = theta - model.theta
        change = hessian(move)
        slope = inner(model.gradient, move)
        lower = (slope < 0) & (inner(move, change) / 2 < -0.99 * slope)
        tried = _Model(theta, model.gradient + change, still_open)
        return (
            select(lower, tried, best),
            length / 3,
            ~lower & (length > jnp.maximum(3 * first_side, 0.01)),
        )

    # Up to the first side the path is straight, and needs no product.
    theta, still_open = at(first_side)
    straight = _Model(theta, model.gradient + first_side * newton.image, still_open)
    initial = (straight, jnp.ones_like(first_side), first_side < 1)
    return lax.while_loop(lambda state: state[2], trial, initial)[0]


def _backtrack(objective: Objective, point: Point, face: Face, target: Array) -> Point:
    direction = target - point.theta
    first_slope = inner(point.gradient + face.slope, direction)
    rounding = 16 * epsilon(point.value) * jnp.abs(point.value)

    def trial(state: tuple[Point, Array, Array, Array]) -> tuple[Point, Array, Array, Array]:
        best, length, trials, _ = state
        between = jnp.clip(point.theta + length * direction, face.lower, face.upper)
        tried = objective.evaluate(jnp.where(trials == 0, target, between))
        slope = inner(tried.gradient + face.slope, direction)
        falls = tried.value <= point.value + 1e-4 * length * first_slope + rounding
        accepted = tried.finite & ((slope <= 0) | (falls & (slope < -first_slope)))
        shrink = jnp.clip(jnp.nan_to_num(divide(-first_slope, slope - first_slope)), 0.1, 0.5)
        goes_on = ~accepted & (trials < _MAX_HALVINGS)
        return select(accepted, tried, best), length * shrink, trials + 1, goes_on

    initial = (point, jnp.ones_like(first_slope), jnp.int32(0), first_slope < 0)
    return lax.while_loop(lambda state: state[3], trial, initial)[0]
