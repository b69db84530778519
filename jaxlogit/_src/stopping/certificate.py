"""The one meaning of "solved", whatever the solver: a duality gap, derived in docs/derivation.md.

A solver's own idea of its progress only says when to look. A rough Newton step then gives a dual
point, and a floor under the Hessian bounds what it costs to make that point feasible. So a poor
step or preconditioner can make the bound large, but never wrong.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxlogit._src.basics.arrays import along_rows, epsilon
from jaxlogit._src.basics.linear_cg import Progress, conjugate_gradients
from jaxlogit._src.basics.model import Model
from jaxlogit._src.curvature.base import Preconditioner
from jaxlogit._src.execution.control import only_if, select, surely, where_needed
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.execution.with_jax import float_dtype
from jaxlogit._src.problem.objective import Objective, Point
from jaxlogit._src.problem.rows import Curvature, respond_to_move
from jaxlogit._src.stopping.floors import Floor, best_floor
from jaxlogit._src.stopping.saddles import may_curve_down, way_down
from jaxlogit._src.stopping.separation import separating_rows
from jaxlogit._src.stopping.survey import Survey
from jaxlogit._src.stopping.verdict import Verdict, likely_gap

MAX_STEPS = 500
"""Of conjugate gradients. A step that is cut short only loosens the bound."""
_RELATIVE_GAP = 1e-5
"""Where J is tiny, this share of it keeps gradients through the fit accurate."""
NEARLY_RELEASED = 0.1
"""Of the most that the dual point moves a gradient. With less slack, a parameter needs a floor."""


def default_tol(rows: int) -> float:
    """At 0.005 / rows, every coefficient is within a tenth of a standard error."""
    return min(1e-6 if float_dtype() == np.float32 else 1e-10, 0.005 / rows)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GapCertificate:
    tol: Array
    relative: Any
    """Whether to go on, where the objective is tiny, to a small fraction of it."""
    has_lanes: bool = field(default=False, metadata={"static": True})
    aim: float = field(default=1.0, metadata={"static": True})
    """The share of `tol` to go on to, if that can be done."""

    @classmethod
    def of(
        cls, objective: Objective, tol: Any, own_solver: bool, has_lanes: bool = False
    ) -> "GapCertificate":
        relative = np.False_
        if tol is None:
            tol = default_tol(objective.design.n_rows)
            if objective.has_no_negative_part and not own_solver:
                features = objective.unpenalized[int(objective.design.intercept) :]
                relative = ~features.any() & ~objective.has_empty_class()
        scale = objective.model.loss_scale(objective.tally.labels)
        return cls(xp.rounded(tol) * scale, relative, has_lanes)

    def blank(self, point: Point) -> Verdict:
        return Verdict.unexamined(point)

    def goal(self, point: Point) -> Array:
        """For the Newton decrement, of which the bound is about twice."""
        goal = self.aim * self.tol / 2
        return select(self.relative, xp.minimum(goal, _RELATIVE_GAP * point.value), goal)

    def estimate(
        self, objective: Objective, point: Point, preconditioner: Preconditioner, cautious: bool
    ) -> Array:
        gradient, open = objective.residual(point)
        preconditioner = preconditioner.within(open)
        if cautious:
            return preconditioner.bound(gradient)
        return likely_gap(gradient, preconditioner)

    def examine(
        self, objective: Objective, point: Point, preconditioner: Preconditioner, wanted: Any
    ) -> Verdict:
        def examine(point: Point) -> Verdict:
            return self._examine(objective, point, preconditioner, wanted)

        return only_if(wanted, examine, point, Verdict.unexamined(point))

    def _only_rounding_is_left(self, lost: Array, decrement: Array) -> Array:
        """Rounding takes much of `tol`, and what steps could still gain is nothing beside it."""
        return (lost > self.tol / 2) & (decrement < self.tol / 1e3)

    def _examine(
        self, objective: Objective, point: Point, preconditioner: Preconditioner, wanted: Any
    ) -> Verdict:
        survey = Survey.of(objective, point, self.tol)
        point = survey.balanced(objective, point)
        gradient, open = objective.residual(point)
        restricted, goal = preconditioner.within(open), self.goal(point)
        separating = separating_rows(objective, point, preconditioner, wanted)
        separated = separating.any() | objective.has_empty_class()

        movable = xp.ones(objective.shape, bool)
        if open is not None:
            slack = objective.penalty.subgradient(point.theta, point.gradient)[1]
            movable = open | (slack <= NEARLY_RELEASED * xp.sqrt(survey.squares * self.tol))
        # With no optimum or no tolerance there is nothing to show, and an estimate is reported.
        bounded = ~separated & (self.tol > 0)
        floor = best_floor(objective, survey, self.tol, movable, self.has_lanes, wanted & bounded)
        bounded &= floor.noise < self.tol
        repair = _Repair(objective, point, survey, floor, restricted, bounded)

        curvature = objective.true_curvature_at(point)
        newton = _newton_step(repair, curvature, gradient, open, 2 * goal, self.tol, wanted)
        dual = dual_point(objective, point, curvature, newton.solution)
        cost, holds = repair.cost(dual.gradient)
        distance = xp.sqrt(dual.distance) + cost + repair.noise
        if objective.model.coupled:
            common = objective.penalty.ridge(point.theta - objective.centre(point.theta))
            distance = xp.sqrt(distance**2 + common)
        if objective.has_no_negative_part:
            # No loss is negative, so a tiny one bounds the gap.
            negligible = (point.value <= self.tol) & ~separating.any()
            shown = select(bounded & holds, xp.minimum(distance**2, point.value), point.value)
            distance = select(negligible, xp.sqrt(shown), distance)
            shown = negligible | (bounded & holds)
        else:
            shown = bounded & holds

        gap_at = partial(with_rounding, objective, survey, distance)
        gap, lost = gap_at(point.theta)
        solved = shown & (gap <= self.tol)
        decrement = newton.decrease + restricted.bound(newton.residual)
        inside = np.True_ if open is None else _stays_inside(objective, point, newton, open)
        # The two sides are equal, to a percent, unless the dual point had to limit some rows'
        # moves.
        outrun = dual.distance < 1.98 * newton.decrease
        lost += xp.where(separated, 0, xp.minimum(floor.noise, self.tol))
        out_of_reach = ~solved & ~outrun & inside & self._only_rounding_is_left(lost, decrement)

        # The last step is not examined again, so the rounding of its logits must be negligible.
        safe = solved & inside & (dual.far_moves == 0) & (survey.blur**2 < self.tol / 100)
        stepped = where_needed(safe, lambda: gap_at(point.theta + newton.solution)[0], gap)
        safe &= (stepped <= self.tol) & (newton.decrease <= gap)
        # A step that crosses a kink is not taken, so its digits must come from going on.
        close = xp.minimum(decrement, gap) <= select(inside, goal, goal / 100)
        verdict = Verdict(
            gap=select(safe, stepped, gap),
            solved=solved,
            finished=(solved & close) | out_of_reach | (separated & (decrement <= goal)),
            separated=separated,
            last_step=newton.solution,
            gain=select(safe, newton.decrease, xp.real(0)),
            separating=separating,
            outrun=outrun & ~solved & ~separated,
        )
        if objective.convex or objective.has_prior:
            return verdict
        doubtful = wanted & ~separated & may_curve_down(objective, curvature)
        hessian = objective.hessian(point, curvature)
        found = way_down(hessian, restricted.solve, gradient, self.tol, doubtful, open)
        return verdict.unless_saddle(*found)


class _Repair(NamedTuple):
    """What it takes to make a dual point feasible, in the square root of the gap's units."""

    objective: Objective
    point: Point
    survey: Survey
    floor: Floor
    preconditioner: Preconditioner
    bounded: Any
    """If not, the floor is of no use and the costs are estimates."""

    @property
    def noise(self) -> Array:
        return xp.where(self.bounded, xp.sqrt(self.floor.noise), 0)

    def cost(self, gradient: Array) -> tuple[Array, Any]:
        """From the smooth part's `gradient` there. Also whether what is held stays held."""
        objective, slack = self.objective, None
        if not objective.penalty.smooth:
            gradient, slack = objective.penalty.subgradient(self.point.theta, gradient)
        r = objective.centre(gradient)
        squared = where_needed(~self.bounded, lambda: 2 * self.preconditioner.bound(r), xp.real(0))
        cost = xp.sqrt(where_needed(self.bounded, lambda: self.floor.bound(r), squared))
        if slack is None:
            return cost, np.True_
        moves = xp.sqrt(self.survey.squares) * (cost + self.noise) + xp.sqrt(self.survey.noise)
        return cost, (self.floor.covered | (slack >= moves)).all()


def _newton_step(
    repair: _Repair, curvature: Curvature, gradient: Array, open: Array | None, goal: Array,
    tol: Array, wanted: Any,
) -> Progress:  # fmt: skip
    """By conjugate gradients, until it shows a gap of `goal`, or cannot."""
    objective, point, preconditioner = repair.objective, repair.point, repair.preconditioner
    room = xp.sqrt(tol) - repair.noise - repair.survey.blur

    def unfinished(progress: Progress) -> Array:
        there = -progress.residual if open is None else point.gradient + progress.image
        (cost, holds), length = repair.cost(there), xp.sqrt(2 * progress.decrease)
        close = progress.decrease + preconditioner.bound(progress.residual) <= goal / 2
        shown = close & holds & (length + cost <= room)
        rough = is_roughly_beyond(progress, goal / 2)
        # The residual is now below the rounding of the gradient itself.
        spent = progress.remaining < epsilon() ** 2 * progress.decrease
        if open is not None:
            # What the step releases is beyond its reach.
            spent |= close & (repair.cost(there + progress.residual)[0] > 0.9 * cost)
        return ~(shown | rough | spent | (close & holds & (cost < xp.sqrt(tol) / 50)))

    hessian, steps = objective.hessian(point, curvature), wanted * MAX_STEPS
    return conjugate_gradients(hessian, -gradient, preconditioner.solve, unfinished, steps, open)


def is_roughly_beyond(progress: Progress, goal: Array) -> Array:
    """Past the goal the answer is no, and a size within 2% is all that is of use."""
    return (progress.decrease > goal) & (progress.remaining < 0.02 * progress.decrease)


class DualPoint(NamedTuple):
    gradient: Array
    """Of the smooth part, with the dual point's slopes in place of the rows' own."""
    distance: Array
    """Squared: the rows' chi-squared divergences, and the step's length under the ridge."""
    far_moves: Array
    """The weight of the rows that the step moves further than is safe."""


def dual_point(objective: Objective, point: Point, curvature: Curvature, step: Array) -> DualPoint:
    respond = Partial(_limited_response, objective.model)
    rows = *curvature.factors, objective.logits(point), *objective.rows[:2]
    _, change, (distance, far_moves) = objective.design.sweep(step, respond, *rows)
    prior = objective.prior_change(point, step)
    # Only rounding, or a loss that curves down, can make this negative.
    distance = xp.abs(distance + xp.inner(step, prior))
    return DualPoint(point.gradient + change + prior, distance, far_moves)


def _limited_response(
    model: Model, dz: Array, factor: Array, own: Any, z: Array, weights: Array, y: Array
) -> tuple[Array, Any]:
    counts, y = along_rows(weights > 0, dz), model.targets(y)
    move = jnp.where(counts, model.limit_move(z, y, dz), 0)
    response = respond_to_move(model, move, factor, own)[0]
    far = along_rows(weights, dz) * (False if model.quadratic else model.overshoots(z, y, dz))
    return response, (jnp.sum(response * move), far.sum())


def _stays_inside(objective: Objective, point: Point, newton: Progress, open: Array) -> Array:
    """Whether the step keeps to where the objective is smooth, and releases nothing."""
    face = objective.penalty.face(point.theta, point.gradient)
    after = objective.penalty.face(point.theta, point.gradient + newton.image)
    theta = point.theta + newton.solution
    return xp.where(open, (face.lower < theta) & (theta < face.upper), ~after.open).all()


def with_rounding(
    objective: Objective, survey: Survey, distance: Array, theta: Array
) -> tuple[Array, Array]:
    """The gap at `distance` from the dual point, and the part of it that no step can remove."""
    blur = survey.blur + survey.stiffness * _intercept_error(objective, theta)
    return distance**2 + distance * blur + blur**2 / 2, blur**2 / 2


def _intercept_error(objective: Objective, theta: Array) -> Array:
    """What the user's intercept loses, where it has to cancel the columns' means."""
    if surely((objective.design.shift == 0).all()):
        return xp.real(0)
    error = objective.rounded_params(xp.rounded(theta))[1]
    # The curvature can grow by `exp(2 * error)` on the way.
    return error if objective.model.quadratic else error * xp.exp(error)
