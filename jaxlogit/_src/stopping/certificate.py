"""The one meaning of "solved", whatever the solver.

A solver's own idea of its progress only says when to look. The gap is then measured as the Newton
decrement, by conjugate gradients on the true Hessian.
"""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxlogit._src.basics.arrays import divide, epsilon
from jaxlogit._src.basics.linear_cg import Progress, conjugate_gradients
from jaxlogit._src.basics.models import Model
from jaxlogit._src.curvature.base import Preconditioner
from jaxlogit._src.execution.control import only_if, select
from jaxlogit._src.execution.kernels import Found, cheap_kernel
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.execution.with_jax import float_dtype
from jaxlogit._src.problem.objective import Curvature, Objective, Point, respond_to_move
from jaxlogit._src.stopping.separation import separating_rows

_MAX_STEPS = 500
_TRUSTED_LOGIT_MOVE = 0.5
"""Within this move a row's curvature changes by less than a factor of 1.7."""
_RELATIVE_GAP = 1e-5
"""Where J is tiny, this share of it keeps gradients through the fit accurate."""


def default_tol(rows: int) -> float:
    """At 0.005 / rows, every coefficient is within a tenth of a standard error."""
    return min(1e-6 if float_dtype() == np.float32 else 1e-10, 0.005 / rows)


class Verdict(NamedTuple):
    gap: Array
    solved: Any
    finished: Any
    """More steps would gain nothing that is wanted."""
    separated: Any
    last_step: Array
    """A Newton step that is safe to take unchecked, if it has a `gain`."""
    gain: Array
    """What `last_step` takes off the objective."""
    separating: Array
    """The rows of `theta` along which the data separates."""
    evidence: Any = None
    """What else the judge has to hand on."""

    @classmethod
    def unexamined(cls, point: Point) -> "Verdict":
        no, shape = np.False_, point.theta.shape
        return cls(
            xp.real(np.inf), no, no, no, xp.zeros(shape), xp.real(0), xp.zeros(shape[0], bool)
        )


class TakenOnTrust(NamedTuple):
    """A judge that believes the preconditioner's `bound`."""

    tol: Array
    share: Any = 0.0
    """Of the objective, which is allowed beside `tol`."""

    def blank(self, point: Point) -> Verdict:
        return Verdict.unexamined(point)

    def goal(self, point: Point) -> Array:
        return self.tol + self.share * xp.abs(point.value)

    def estimate(
        self, problem: Any, point: Point, scaling: Preconditioner, cautious: bool
    ) -> Array:
        return scaling.bound(point.gradient)

    def examine(self, problem: Any, point: Point, scaling: Preconditioner, wanted: Any) -> Verdict:
        gap = scaling.bound(point.gradient)
        solved = gap <= self.goal(point)
        return Verdict.unexamined(point)._replace(gap=gap, solved=solved, finished=solved)


class GapCertificate(NamedTuple):
    tol: Array
    relative: Any
    """Whether to go on, where the objective is tiny, to a small fraction of it."""

    def blank(self, point: Point) -> Verdict:
        return Verdict.unexamined(point)

    @classmethod
    def of(cls, objective: Objective, tol: Any, own_solver: bool) -> "GapCertificate":
        relative = np.False_
        if tol is None:
            tol = default_tol(objective.design.n_rows)
            if objective.can_separate and not own_solver:
                features = objective.penalty.unpenalized[int(objective.design.intercept) :]
                relative = ~features.any() & ~objective.has_empty_class()
        return cls(xp.rounded(tol) * objective.model.loss_scale(objective.tally.labels), relative)

    def goal(self, point: Point) -> Array:
        return select(self.relative, xp.minimum(self.tol, _RELATIVE_GAP * point.value), self.tol)

    def estimate(
        self, objective: Objective, point: Point, preconditioner: Preconditioner, cautious: bool
    ) -> Array:
        gradient, open = objective.residual(point)
        preconditioner = preconditioner.within(open)
        if cautious:
            return preconditioner.bound(gradient)
        return xp.inner(gradient, preconditioner.solve(gradient)) / 2

    def examine(
        self, objective: Objective, point: Point, preconditioner: Preconditioner, wanted: Any
    ) -> Verdict:
        def examine(point: Point) -> Verdict:
            return self._examine(objective, point, preconditioner, wanted)

        return only_if(wanted, examine, point, Verdict.unexamined(point))

    def _examine(
        self, objective: Objective, point: Point, preconditioner: Preconditioner, wanted: Any
    ) -> Verdict:
        goal, empty_class = self.goal(point), objective.has_empty_class()
        curvature = objective.curvature_at(point)
        newton, gap, inside = _newton_step(
            objective, point, curvature, preconditioner, goal, wanted
        )
        dz = objective.design.times(newton.solution)
        _, variance, (outrun, largest_move) = _inspect_rows(
            objective.model, dz, curvature.variance, curvature.factors, newton.decrease
        )
        separating = separating_rows(objective, point, preconditioner, wanted)
        separated = separating.any()
        trusted = xp.isfinite(gap) & (~outrun | empty_class)
        if objective.can_separate:
            # No loss is negative, so a tiny one bounds the gap.
            negligible = (point.value <= self.tol) & ~separated
            gap = select(negligible, xp.minimum(gap, point.value), gap)
            trusted |= negligible

        lost, noise = _rounding(objective, point, variance)
        lost += _blur(objective, point, preconditioner)
        total = (xp.sqrt(gap) + xp.sqrt(lost)) ** 2
        solved = trusted & (total <= self.tol)
        out_of_reach = (lost > self.tol / 2) & (gap < lost / 10)
        safe = solved & inside & (noise < self.tol / 100) & (newton.decrease <= gap)
        safe &= largest_move < 2 * _TRUSTED_LOGIT_MOVE
        return Verdict(
            gap=total,
            solved=solved,
            finished=(solved & (gap <= select(inside, goal, goal / 100)))
            | (trusted & out_of_reach)
            | (separated & (gap <= goal)),
            separated=separated | empty_class,
            last_step=newton.solution,
            gain=select(safe, newton.decrease, xp.real(0)),
            separating=separating,
        )


def _newton_step(
    objective: Objective,
    point: Point,
    curvature: Curvature,
    preconditioner: Preconditioner,
    goal: Array,
    wanted: Any,
) -> tuple[Progress, Array, Any]:
    """The step, the gap that it shows, and whether it stays where the objective is smooth."""
    gradient, open = objective.residual(point)
    restricted, penalty = preconditioner.within(open), objective.penalty

    def unfinished(progress: Progress) -> Array:
        total = progress.decrease + restricted.bound(progress.residual)
        # Past the goal the answer is no, and only a rough size is of use.
        rough = (progress.decrease > goal) & (progress.remaining < 0.02 * progress.decrease)
        return (total > goal) & ~rough

    hessian, steps = objective.hessian(point, curvature), wanted * _MAX_STEPS
    newton = conjugate_gradients(hessian, -gradient, restricted.solve, unfinished, steps, open)
    gap = newton.decrease + restricted.bound(newton.residual)
    if objective.model.coupled:
        gap += penalty.ridge(point.theta - objective.centre(point.theta))
    if open is None:
        return newton, gap, np.True_
    # The step may release a coefficient that is held for now.
    moved = point.gradient + newton.image
    face, after = penalty.face(point.theta, point.gradient), penalty.face(point.theta, moved)
    gap += preconditioner.bound((after.open & ~open) * (moved + after.slope))
    theta = point.theta + newton.solution
    return (
        newton,
        gap,
        xp.where(open, (face.lower < theta) & (theta < face.upper), ~after.open).all(),
    )


@cheap_kernel
def _inspect_rows(model: Model, dz: Array, variance: Array, factors: Any, decrease: Array) -> Found:
    """The total curvature, whether the Newton step outruns it, and the step's largest move.

    One wild cell can supply nearly all the curvature, and lose it a few logits on.
    """
    response = respond_to_move(model, dz, *factors)[0]
    move = divide(response, variance) if model.coupled else dz
    far = (xp.abs(move) > _TRUSTED_LOGIT_MOVE) & (response * move > 1e-6 * decrease)
    return Found(None, variance.sum(axis=0), (far.any() & (not model.quadratic), xp.abs(dz).max()))


def _blur(objective: Objective, point: Point, preconditioner: Preconditioner) -> Array:
    """The gap that the gradient's own rounding can hide, between nearly collinear columns."""
    residual = 2 * point.value if objective.model.quadratic else 1
    averaging = objective.tally.concentration + 1e-4
    return epsilon() ** 2 * preconditioner.inflation * residual * averaging / 2


def _rounding(objective: Objective, point: Point, variance: Array) -> tuple[Array, Array]:
    """What rounding the user's intercept may add to the gap, and rounding all of `theta`."""
    coef, intercept = objective.design.to_user(point.theta)
    cancelled = xp.matmul(xp.abs(objective.design.shift), xp.abs(coef))
    error = xp.where(cancelled > 0, xp.abs(intercept) + cancelled, 0)
    per_square = variance * epsilon() ** 2 / 8
    return (per_square * error**2).sum(), (per_square * point.theta**2).sum()
