"""The same bound for a penalty that is known by its prox, which gives a tangent under it."""

from dataclasses import dataclass
from typing import Any

import jax
from jax import Array

from jaxlogit._src.basics.arrays import divide, epsilon
from jaxlogit._src.basics.linear_cg import Progress
from jaxlogit._src.curvature.manifold import Manifold, proximal_of
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.problem.objective import Objective, Point
from jaxlogit._src.problem.proximal import Landing, Proximal
from jaxlogit._src.stopping.certificate import (
    MAX_STEPS,
    NEARLY_RELEASED,
    GapCertificate,
    dual_point,
    is_roughly_beyond,
    with_rounding,
)
from jaxlogit._src.stopping.floors import best_floor
from jaxlogit._src.stopping.saddles import may_curve_down, way_down
from jaxlogit._src.stopping.separation import separating_rows
from jaxlogit._src.stopping.survey import Survey
from jaxlogit._src.stopping.verdict import Verdict


def remaining_gap(objective: Objective, gradient: Array, landing: Landing, stand_in: Any) -> Array:
    """If the Hessian were its diagonal."""
    residual = objective.centre(gradient + landing.subgradient)
    return xp.inner(residual, divide(residual, stand_in.diagonal(objective.shape))) / 2


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ProxCertificate(GapCertificate):
    def goal(self, point: Point) -> Array:
        # No last Newton step follows, which would add digits to the coefficients.
        return super().goal(point) / 100

    def estimate(
        self, objective: Objective, point: Point, preconditioner: Any, cautious: bool
    ) -> Array:
        landing = proximal_of(objective, preconditioner).land(point.theta, point.gradient)
        return remaining_gap(objective, point.gradient, landing, preconditioner)

    def _examine(
        self, objective: Objective, point: Point, preconditioner: Any, wanted: Any
    ) -> Verdict:
        survey, theta, goal = Survey.of(objective, point, self.tol), point.theta, self.goal(point)
        point, proximal = survey.balanced(objective, point), proximal_of(objective, preconditioner)
        separating = separating_rows(objective, point, preconditioner, wanted)
        separated = separating.any() | objective.has_empty_class()
        curvature = objective.true_curvature_at(point)
        landing = proximal.land(theta, point.gradient)
        hessian = objective.hessian(point, curvature)
        manifold = Manifold(proximal, landing.aimed, hessian, objective.centre)

        def unfinished(progress: Progress) -> Array:
            # To five digits, or to the rounding of the gradient: what is left counts in the gap.
            coarse = progress.remaining > epsilon() ** 2 / 100 + 1e-10 * progress.decrease
            return coarse & ~is_roughly_beyond(progress, self.tol)

        residual = point.gradient + hessian(landing.theta - theta) + landing.subgradient
        move, newton = manifold.newton(preconditioner, residual, unfinished, wanted * MAX_STEPS)
        step = landing.theta - theta + move
        dual = dual_point(objective, point, curvature, step)
        tangent = proximal.land(theta + step, dual.gradient)

        def stays(moves: Array) -> Array:
            return _stays(proximal, theta + step, dual.gradient, moves)

        movable = ~stays(NEARLY_RELEASED * xp.sqrt(survey.squares * self.tol)) | (theta != 0)
        bounded = wanted & ~separated & (self.tol > 0)
        # The floor counts on the penalty's curvature only in blocks that matter to the fit.
        bends = ~proximal.outgrown(theta, xp.sqrt(divide(self.tol, survey.squares)))
        share = bends * proximal.evenness(theta, preconditioner.diagonal(objective.shape))
        floor = best_floor(
            objective, survey, self.tol, movable, self.has_lanes, bounded,
            lambda: [manifold.bend(share)],
        )  # fmt: skip
        left = xp.where(floor.covered, objective.centre(dual.gradient + tangent.subgradient), 0)
        cost = xp.sqrt(floor.bound(left)) + xp.sqrt(floor.noise)
        holds = floor.covered | stays(xp.sqrt(survey.squares) * cost + xp.sqrt(survey.noise))
        if floor.factor is not None:
            spread = xp.sqrt((floor.factor**2).sum(axis=1)).reshape(theta.shape)
            farthest = 2 * cost * spread + (spread > 0) * xp.abs(step)
            holds &= ~(bends & proximal.outgrown(theta, farthest)).any()
        distance = xp.sqrt(dual.distance) + cost
        gap, lost = with_rounding(objective, survey, distance, theta)
        gap += proximal.excess(theta, tangent)
        gap += objective.penalty.ridge(theta - objective.centre(theta))
        solved = ~separated & holds.all() & (gap <= self.tol)
        decrement = newton.decrease + remaining_gap(
            objective, point.gradient, landing, preconditioner
        )
        out_of_reach = self._only_rounding_is_left(floor.noise + lost, decrement)
        verdict = Verdict.unexamined(point)._replace(
            gap=xp.where(separated, decrement, gap),
            solved=solved,
            finished=((solved | separated) & (decrement <= goal)) | out_of_reach,
            separated=separated,
            separating=separating,
        )
        if objective.convex:
            return verdict
        doubtful = wanted & ~separated & may_curve_down(objective, curvature)
        precondition = manifold.preconditioner(preconditioner)
        saddle, u = way_down(manifold.operator, precondition, 0 * theta, self.tol, doubtful)
        return verdict.unless_saddle(saddle, manifold.root * manifold.tangent(u))


def _stays(proximal: Proximal, theta: Array, gradient: Array, moves: Array) -> Array:
    """The coefficients that stay at zero, though their gradients grow or shrink by `moves`."""
    moves = xp.where(gradient < 0, -moves, moves)
    grown, shrunk = (proximal.land(theta, gradient + sign * moves).theta for sign in (1, -1))
    return (theta == 0) & (grown == 0) & (shrunk == 0)
