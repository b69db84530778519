"""The one meaning of "solved", whatever the solver.

A solver's own idea of its progress only says when to look. The gap is then measured as the Newton
decrement, by conjugate gradients on the true Hessian.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxlogit._src.basics import models
from jaxlogit._src.basics.arrays import along_rows, divide, epsilon, inner, matmul
from jaxlogit._src.basics.linear_cg import Progress, conjugate_gradients
from jaxlogit._src.basics.models import Linear
from jaxlogit._src.curvature.base import Preconditioner
from jaxlogit._src.problem.objective import Objective, Point
from jaxlogit._src.stopping.separation import separating_direction

_MAX_STEPS = 500
TRUSTED_LOGIT_MOVE = 0.5
_RELATIVE_GAP = 1e-5


class Verdict(NamedTuple):
    gap: Array
    solved: Array
    finished: Array
    """More steps would gain nothing that is wanted."""
    separated: Array
    last_step: Array
    """A Newton step that is safe to take unchecked, or zeros."""
    gain: Array
    """What `last_step` takes off the objective."""
    separating: Any
    """The rows of `theta` along which the data separates."""

    @classmethod
    def unexamined(cls, point: Point) -> "Verdict":
        no, zero = jnp.zeros((), bool), jnp.zeros_like(point.value)
        no_rows = jnp.zeros(len(point.theta), bool)
        return cls(zero + jnp.inf, no, no, no, jnp.zeros_like(point.theta), zero, no_rows)


class RowFindings(NamedTuple):
    """What a verdict needs from the single rows, about a point and its Newton step."""

    outrun: Array
    largest_move: Array
    variance: Array
    """The rows' total curvature, class by class."""
    separated: Array
    separating: Array


def outruns_curvature(objective: Objective, curvature: Array, dz: Array, decrease: Array) -> Array:
    """Whether the Newton step moves a row so far that the quadratic model says little.

    One wild cell can supply nearly all the curvature, and lose it a few logits on.
    """
    if isinstance(objective.model, Linear):
        return jnp.zeros((), bool)
    pull = models.row_hessian_times(objective.model, curvature, dz)
    move = divide(pull, models.row_variance(objective.model, curvature))
    carried = along_rows(objective.weights, pull) * pull * move
    return jnp.any((jnp.abs(move) > TRUSTED_LOGIT_MOVE) & (carried > 1e-6 * decrease))


@dataclass(frozen=True)
class GapCertificate:
    objective: Objective
    tol: Array
    relative: Array
    """Whether to go on, where the objective is tiny, to a small fraction of it."""

    def goal(self, point: Point) -> Array:
        tighter = jnp.minimum(self.tol, _RELATIVE_GAP * point.value)
        return jnp.where(self.relative, tighter, self.tol)

    def estimate(self, point: Point, preconditioner: Preconditioner, cautious: bool) -> Array:
        gradient, open = self.objective.residual(point)
        preconditioner = preconditioner.within(open)
        if cautious:
            return preconditioner.bound(gradient)
        return inner(gradient, preconditioner.solve(gradient)) / 2

    def _newton_step(
        self, point: Point, preconditioner: Preconditioner, wanted: Array
    ) -> tuple[Progress, Array, Array]:
        """The step, the gap that it shows, and whether it stays where the objective is smooth."""
        objective, goal = self.objective, self.goal(point)
        hessian = objective.hessian(point)
        gradient, open = objective.residual(point)
        restricted = preconditioner.within(open)

        def operator(v: Array) -> tuple[Array, tuple[Array, Array | None]]:
            product, dz = hessian(v)
            return (product, (dz, None)) if open is None else (open * product, (dz, product))

        def unfinished(progress: Progress) -> Array:
            total = progress.decrease + restricted.bound(progress.residual)
            # Past the goal the answer is no, and only a rough size is of use.
            rough = (progress.decrease > goal) & (progress.remaining < 0.02 * progress.decrease)
            return (total > goal) & ~rough

        steps = jnp.where(wanted, _MAX_STEPS, 0)
        newton = conjugate_gradients(operator, -gradient, restricted.solve, unfinished, steps)
        common = objective.penalty.ridge(point.theta - objective.centre(point.theta))
        gap = newton.decrease + restricted.bound(newton.residual) + common
        dz, pull = newton.image
        inside = jnp.ones((), bool)
        if open is not None:
            # The step may release a coefficient that is held for now.
            after = objective.penalty.face(point.theta, point.gradient + pull)
            gap += preconditioner.bound(after.open * ~open * (point.gradient + pull + after.slope))
            face = objective.penalty.face(point.theta, point.gradient)
            theta = point.theta + newton.solution
            inside = jnp.all(
                jnp.where(open, (face.lower < theta) & (theta < face.upper), ~after.open)
            )
        return newton._replace(image=dz), gap, inside

    def examine(self, point: Point, preconditioner: Preconditioner, wanted: Array) -> Verdict:
        objective, goal = self.objective, self.goal(point)
        newton, gap, inside = self._newton_step(point, preconditioner, wanted)
        rows = self.inspect_rows(point, preconditioner, newton, wanted)
        separated, separating = rows.separated, rows.separating
        trusted = jnp.isfinite(gap) & (~rows.outrun | objective.has_empty_class())
        if objective.can_separate:
            # No loss is negative, so a tiny one bounds the gap.
            negligible = (point.value <= self.tol) & ~separated
            gap = jnp.where(negligible, jnp.minimum(gap, point.value), gap)
            trusted |= negligible

        lost, noise = self._rounding(point, rows.variance)
        lost += self._blur(point, preconditioner)
        total = (jnp.sqrt(gap) + jnp.sqrt(lost)) ** 2
        solved = trusted & (total <= self.tol)
        out_of_reach = (lost > self.tol / 2) & (gap < lost / 10)
        safe = solved & inside & (noise < self.tol / 100) & (newton.decrease <= gap)
        safe &= rows.largest_move < 2 * TRUSTED_LOGIT_MOVE
        return Verdict(
            gap=total,
            solved=solved,
            finished=(solved & (gap <= jnp.where(inside, goal, goal / 100)))
            | (trusted & out_of_reach)
            | (separated & (gap <= goal)),
            separated=separated,
            last_step=jnp.where(safe, newton.solution, 0),
            gain=jnp.where(safe, newton.decrease, 0),
            separating=separating,
        )

    def inspect_rows(
        self, point: Point, preconditioner: Preconditioner, newton: Progress, wanted: Array
    ) -> RowFindings:
        objective = self.objective
        curvature = objective.curvature_at(point)
        separated, separating = jnp.zeros((), bool), jnp.zeros(len(point.theta), bool)
        if objective.can_separate:
            separated, separating = separating_direction(objective, point, preconditioner, wanted)
        return RowFindings(
            outruns_curvature(objective, curvature, newton.image, newton.decrease),
            jnp.max(jnp.abs(newton.image)),
            objective.variance(curvature).sum(axis=0),
            separated,
            separating,
        )

    def _blur(self, point: Point, preconditioner: Preconditioner) -> Array:
        """The gap that the gradient's own rounding can hide, between nearly collinear columns."""
        residual = 2 * point.value if isinstance(self.objective.model, Linear) else 1
        averaging = jnp.sum(self.objective.weights**2) + 1e-4
        return epsilon(point.value) ** 2 * preconditioner.inflation * residual * averaging / 2

    def _rounding(self, point: Point, variance: Array) -> tuple[Array, Array]:
        """What rounding the user's intercept may add to the gap, and rounding all of `theta`."""
        design = self.objective.design
        coef, intercept = design.to_user(point.theta)
        cancelled = matmul(jnp.abs(design.shift), jnp.abs(coef))
        error = jnp.where(cancelled > 0, jnp.abs(intercept) + cancelled, 0)
        per_square = variance * epsilon(coef) ** 2 / 8
        return jnp.sum(per_square * error**2), jnp.sum(per_square * point.theta**2)
