"""Newton's method for a penalty that is known by its prox.

A step minimizes the quadratic model plus the penalty. In turn, a proximal gradient step finds the
kinks that hold, and a Newton step moves along them.
"""

from dataclasses import dataclass
from typing import NamedTuple, cast

import jax.numpy as jnp
from jax import Array

from jaxlogit._src.aliases import PyTree
from jaxlogit._src.execution.control import select
from jaxlogit._src.numerics.arrays import along_rows, divide, epsilon, inner, real
from jaxlogit._src.numerics.linear_cg import Operator, Progress, forcing
from jaxlogit._src.numerics.trials import Trials, backtrack, best_trial
from jaxlogit._src.problem.objective import Objective, Point
from jaxlogit._src.problem.proximal import Proximal, ProximalPoint
from jaxlogit._src.solving.curvature.base import Preconditioner, damped_hessian, damping_for
from jaxlogit._src.solving.curvature.manifold import Manifold, proximal_of, remaining_gap
from jaxlogit._src.solving.solvers.base import Need, Problem, Solver, Step
from jaxlogit._src.solving.solvers.line_search import falls_enough, longest_useful

_MAX_CYCLES, _MAX_INNER_STEPS, _MAX_CUTS = 10, 100, 20
"""At these limits a step is rough, not wrong: the next goes on from it."""


class _Model(NamedTuple):
    """A point of the quadratic model."""

    theta: Array
    gradient: Array


@dataclass(frozen=True)
class ProximalNewton(Solver):
    hessian = "diagonal"

    @property
    def needs(self) -> set[Need]:
        return set()

    def step(
        self, problem: Problem, point: Point, state: PyTree, preconditioner: Preconditioner
    ) -> Step:
        objective = cast(Objective, problem)
        after = _towards(objective, point, _minimize_model(objective, point, preconditioner))
        # Even in float64, thousands of steps so short would gain nothing.
        moved = jnp.abs(after.theta - point.theta) > 1e-11 * jnp.abs(point.theta).max()
        return Step(after, state, moved.any())


def _minimize_model(objective: Objective, point: Point, preconditioner: Preconditioner) -> Array:
    undamped = proximal_of(objective, preconditioner)
    subgradient = undamped.point_from(point.theta, point.gradient).subgradient
    damping = damping_for(objective, point.theta, objective.centre(point.gradient + subgradient))
    preconditioner = preconditioner.damped(damping)
    hessian = damped_hessian(objective, point, damping)
    longest = proximal_of(objective, preconditioner)

    def gap_at(model: _Model) -> Array:
        return remaining_gap(objective, model.gradient, longest.point_from(*model), preconditioner)

    start = _Model(point.theta, point.gradient)
    first_gap = gap_at(start)
    enough = forcing(first_gap)
    # With more coefficients in play than rows, the model is flat along some moves. An outlier
    # must not set the scale, or the moves that it has no part in would crawl.
    typical = along_rows(objective.typical_squares(), point.theta)
    curvature = jnp.minimum(preconditioner._diagonal(objective.shape), typical)
    if_flat = jnp.minimum(jnp.sqrt(first_gap), 0.1) / 10 * curvature

    def unfinished(progress: Progress) -> Array:
        return progress.remaining > enough

    def cycle(trials: Trials[tuple[_Model, Array]]) -> Trials[tuple[_Model, Array]]:
        last, last_gap = trials.best
        proximal, prox_point, gradient = _descend(hessian, longest, last)
        manifold = Manifold(*proximal.lengthened(prox_point), hessian, objective.centre, if_flat)
        residual = gradient + prox_point.subgradient
        move = manifold.newton(
            manifold.preconditioner(preconditioner), residual, unfinished, _MAX_INNER_STEPS
        )[0]
        model = _projected_search(hessian, proximal, prox_point, gradient, move)
        changed = ((model.theta == 0) != (last.theta == 0)).any()
        gap = gap_at(model)
        # Once the zeros have settled, one digit is enough before the model is renewed.
        unsolved = (gap > enough) & (changed | (gap > first_gap / 10))
        rise = inner(last.gradient + model.gradient, model.theta - last.theta) / 2
        rise += longest.value(model.theta) - longest.value(last.theta)
        # Rounding can keep the gap from ever closing.
        gains = (gap < last_gap / 2) | (-rise > epsilon() * jnp.abs(point.value))
        goes_on = unsolved & gains & (trials.tries + 1 < _MAX_CYCLES)
        return Trials((model, gap), trials.length, trials.tries + 1, goes_on)

    return best_trial(cycle, (start, first_gap))[0].theta


def _descend(
    hessian: Operator, longest: Proximal, model: _Model
) -> tuple[Proximal, ProximalPoint, Array]:
    """A proximal gradient step that is short enough to lower the model, and the gradient there."""

    def trial(
        trials: Trials[tuple[Array, ProximalPoint, Array]],
    ) -> Trials[tuple[Array, ProximalPoint, Array]]:
        proximal = longest._replace(step=longest.step * trials.length)
        prox_point = proximal.point_from(*model)
        move = prox_point.theta - model.theta
        change = hessian(move)
        stiffness = divide(inner(move, change), inner(move, move / proximal.lengths(move)))
        # Up to a stiffness of 2, the model falls.
        again = (stiffness > 1.5) & (trials.tries < _MAX_CUTS)
        share = select(again, trials.length / stiffness, trials.length)
        return Trials((share, prox_point, model.gradient + change), share, trials.tries + 1, again)

    blank = ProximalPoint(*[model.theta] * 3)
    share, prox_point, gradient = best_trial(trial, (real(1), blank, model.gradient))
    return longest._replace(step=longest.step * share), prox_point, gradient


def _projected_search(
    hessian: Operator, proximal: Proximal, prox_point: ProximalPoint, gradient: Array, move: Array
) -> _Model:
    before = proximal.value(prox_point.theta)

    def trial(trials: Trials[tuple[_Model, Array]]) -> Trials[tuple[_Model, Array]]:
        # Each length is tried straight too: the prox distorts a block whose units differ widely.
        cuts, retracts = trials.tries // 2, trials.tries % 2 == 0
        part = move / real(3) ** cuts
        theta = select(retracts, proximal.retract(prox_point, part), prox_point.theta + part)
        step = theta - prox_point.theta
        change = hessian(step)
        rise = inner(gradient + change / 2, step) + proximal.value(theta) - before
        rise -= 4 * epsilon() * jnp.abs(before)
        best = select(rise <= trials.best[1], (_Model(theta, gradient + change), rise), trials.best)
        # A whole Newton step gains half of this, and half of that spares the straight try.
        good = jnp.minimum(inner(gradient + prox_point.subgradient, part), 0) / 4
        enough = best[1] < jnp.where(retracts, good, 0)
        return Trials(best, trials.length, trials.tries + 1, ~enough & (trials.tries < _MAX_CUTS))

    return best_trial(trial, (_Model(prox_point.theta, gradient), real(0)))[0]


def _towards(objective: Objective, point: Point, target: Array) -> Point:
    def attempt(length: Array) -> tuple[Point, Array]:
        between = point.theta + length * (target - point.theta)
        tried = objective.evaluate(select(length == 1, target, between))
        return tried, tried.finite & falls_enough(point, tried, real(0))

    second = jnp.minimum(longest_useful(point, inner(point.gradient, target - point.theta)), 1 / 3)
    return backtrack(attempt, point, 2 * second / 3.0**_MAX_CUTS, second=second)
