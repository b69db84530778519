"""The one meaning of "solved", whatever the solver: a duality gap within `tol`.

A solver's own idea of its progress only says when to look. A Newton step then gives the dual point.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxlogit._src.execution.control import select
from jaxlogit._src.numerics.arrays import (
    FALSE,
    TRUE,
    along_rows,
    as_float,
    float_dtype,
    inner,
    library_of,
    real,
)
from jaxlogit._src.numerics.linear_cg import Operator, Progress, conjugate_gradients, least_residual
from jaxlogit._src.numerics.matrices.matrix import unchanged
from jaxlogit._src.problem.objective import ONE_ROUNDING, Objective, Point
from jaxlogit._src.problem.rows import Curvature
from jaxlogit._src.solving.curvature.base import Preconditioner, likely_gap
from jaxlogit._src.solving.curvature.cholesky import Cholesky
from jaxlogit._src.solving.curvature.exact import ALIASED_GRADIENT, WholeHessian
from jaxlogit._src.solving.curvature.manifold import Manifold, proximal_of, remaining_gap
from jaxlogit._src.solving.stopping import duality
from jaxlogit._src.solving.stopping.criteria import Check, Criterion
from jaxlogit._src.solving.stopping.duality import DualPoint
from jaxlogit._src.solving.stopping.saddles import may_curve_down, way_down
from jaxlogit._src.solving.stopping.separation import separating_rows

_MAX_STEPS = 500
"""The limit on conjugate gradient steps. A solve that is cut short only loosens the bound."""
_RELATIVE_GAP = 1e-5
"""Where J is tiny, this share of it keeps gradients through the fit accurate."""
_KINKED_AIM = 0.01
"""A last Newton step adds digits to a smooth fit. Beside kinks they must come from going on."""
_NEGLIGIBLE = 0.02
"""A Newton step need not be solved further for this share of the goal, or of the gap itself."""
_ALONG_KINKS = 1e-12
"""Six digits of a step along kinks are enough, since the penalty's own bend leaves more."""


def default_tol(rows: ArrayLike) -> Array:
    """At 0.005 / rows, every coefficient is within a tenth of a standard error."""
    return library_of(rows).minimum(1e-6 if float_dtype() == np.float32 else 1e-10, 0.005 / rows)


class _Newton(NamedTuple):
    """A Newton step, and what it shows."""

    target: Array
    decrement: Array
    dual: DualPoint
    left: Array
    """The subgradient that remains at the dual point."""
    excess: Array | float
    """How far a penalty with a prox lies above its tangent."""
    hessian: Operator
    """With `precondition` and `expand`, the step's own system, in which a saddle is looked for."""
    precondition: Operator
    expand: Operator


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DualityGap(Criterion[Objective]):
    aim: Array
    """The goal for the Newton decrement, of which the bound is about twice."""
    share: Array
    """A share of the objective, which becomes the goal where it is below `aim`."""
    has_lanes: bool = field(default=False, metadata={"static": True})

    @classmethod
    def of(cls, objective: Objective, tol: ArrayLike, relative: Array) -> "DualityGap":
        """If `relative`, a penalized fit goes on to a small share of a tiny objective."""
        tol = as_float(tol) * objective.model._loss_scale(objective.summary.labels)
        features = objective.unpenalized[objective.design.first_feature :]
        asked = relative & objective.has_no_negative_part
        applies = asked & (~features.any() & ~objective.has_empty_class())
        aim = tol / 2 if objective.smooth else tol / 2 * _KINKED_AIM
        return cls(tol, aim, jnp.where(applies, real(_RELATIVE_GAP), np.inf))

    def goal(self, point: Point) -> Array:
        return jnp.where(
            self.share < np.inf, jnp.minimum(self.aim, self.share * point.value), self.aim
        )

    def estimate(self, objective: Objective, point: Point, preconditioner: Preconditioner) -> Array:
        if objective.prox_term is not None:
            prox_point = proximal_of(objective, preconditioner).point_from(
                point.theta, point.gradient
            )
            return remaining_gap(objective, point.gradient, prox_point, preconditioner)
        gradient, free = objective.residual(point)
        return likely_gap(gradient, preconditioner.within(free))

    def check(
        self, objective: Objective, point: Point, preconditioner: Preconditioner, estimate: Array,
        wanted: Array,
    ) -> Check:  # fmt: skip
        logits = objective.logits_at(point.theta)
        curvature, goal = objective.curvature_of(logits), self.goal(point)
        tolerated = objective.tolerated_gradient(point, preconditioner.combined_rounding)
        find = _newton_step if objective.prox_term is None else _step_along_kinks
        newton = find(objective, point, logits, curvature, preconditioner, tolerated, goal, wanted)

        trust = _trust_in(preconditioner, objective, newton.dual.outran, self.has_lanes)
        bound = duality.bound(
            objective, point, newton.dual.distance, newton.left, trust.slack * tolerated
        )
        bound += newton.excess
        # A whole Newton step that no row outruns and that leaves no gradient rules out separation.
        doubtful = trust.may_hide_separation | ~(bound <= self.tol)
        if objective.has_no_negative_part:
            bound = jnp.fmin(bound, point.value)
        bound += duality.rounding_allowance(objective, point, logits, trust.inverse_diagonal)
        for term in objective.terms:
            if term.is_factored:
                bound += term.hidden_gap(point.theta, objective.typical_squares())
        separating = separating_rows(
            objective, point.theta, newton.target - point.theta, wanted & doubtful & (self.tol != 0)
        )
        near = newton.decrement <= self.tol
        separated = separating.any() | (objective.has_empty_class() & near)
        solved = (bound <= self.tol) & ~separating.any() & ~objective.has_empty_class()
        finished = (solved | separated) & (jnp.fmin(newton.decrement, bound) <= goal)
        no, target = FALSE, newton.target
        found = Check(bound, newton.decrement, solved, finished, separated, separating, target, no)
        if objective.convex or objective.has_prior:
            return found
        doubtful = wanted & ~separated & may_curve_down(objective, curvature)
        saddle, move = way_down(
            newton.hessian, newton.precondition, point.gradient, self.tol, doubtful
        )
        refused = found._replace(solved=no, finished=no, target=point.theta + newton.expand(move))
        return select(saddle, refused, found)._replace(saddle=saddle)


class _Trust(NamedTuple):
    """What a check can conclude, given the preconditioner that has led its step."""

    slack: Array | int
    """The multiple of the tolerated gradient that may be left."""
    may_hide_separation: Array = TRUE
    inverse_diagonal: Array | None = None


def _trust_in(
    preconditioner: Preconditioner, objective: Objective, outran: Array, has_lanes: bool
) -> _Trust:
    """The first two rows of "Where there is no bound", in docs/derivation.md."""
    if isinstance(preconditioner, Cholesky):
        squares = preconditioner.factor**2
        has_aliases = (squares.sum(axis=0) == 0).any()
        slack = jnp.where(has_aliases & ~outran, ALIASED_GRADIENT, 1)
        return _Trust(slack, outran | has_aliases, squares.sum(axis=1).reshape(objective.shape))
    if isinstance(preconditioner, WholeHessian) and preconditioner.aliased is not None:
        return _Trust(jnp.where(preconditioner.aliased & ~outran, ALIASED_GRADIENT, 1))
    if objective.can_factor_hessian(has_lanes):
        return _Trust(1)
    # Where the Hessian is out of reach, no later stage could do better.
    return _Trust(ONE_ROUNDING)


def _is_beyond(progress: Progress, goal: Array) -> Array:
    """Past the goal the answer is no, and a rough size is all that is of use."""
    return (progress.decrease > goal) & (progress.remaining < _NEGLIGIBLE * progress.decrease)


def _is_spent(progress: Progress) -> Array:
    return progress.remaining < least_residual() * progress.decrease


def _newton_step(
    objective: Objective, point: Point, logits: Array, curvature: Curvature,
    preconditioner: Preconditioner, tolerated: Array, goal: Array, wanted: Array,
) -> _Newton:  # fmt: skip
    # A coefficient that the solver holds at zero by rounding must move here, or it would cost more.
    strict = replace(objective, penalty=replace(objective.penalty, rounding=0.0))
    residual, free = strict.residual(point)
    hessian, solve = objective.hessian(point, curvature), preconditioner.within(free).solve

    def unfinished(progress: Progress) -> Array:
        # What the step releases from a kink is beyond its reach, so only the free part counts.
        repair = duality.bound(objective, point, 0.0, progress.residual, tolerated)
        return ~((repair <= _NEGLIGIBLE * goal) | _is_beyond(progress, goal) | _is_spent(progress))

    if isinstance(preconditioner, Cholesky) and objective.convex and objective.centre.rows is None:
        step = -solve(residual)
        decrement = -inner(step, residual) / 2
    else:
        steps = jnp.where(wanted, _MAX_STEPS, 0)
        last = conjugate_gradients(hessian, -residual, solve, unfinished, steps, free)
        step = last.solution
        decrement = last.decrease + inner(last.residual, solve(last.residual))
    dual, target = duality.dual_point(objective, point, logits, curvature, step), point.theta + step
    found = decrement, dual, duality.subgradient(objective, point, dual.gradient), 0.0
    if free is None:
        return _Newton(target, *found, hessian, solve, unchanged)
    orthant = objective.penalty.orthant(point.theta, point.gradient)
    if (l1 := objective.penalty.l1) is not None:
        # A coefficient that entered on the way may end as only the rounding of its penalty.
        is_rounding = jnp.abs(target) <= objective.penalty.rounding * along_rows(l1, target)
        target = jnp.where(is_rounding, 0, target)
    target = jnp.where(orthant.free, jnp.clip(target, orthant.lower, orthant.upper), point.theta)
    return _Newton(target, *found, lambda v: free * hessian(free * v), solve, lambda v: free * v)


def _step_along_kinks(
    objective: Objective, point: Point, logits: Array, curvature: Curvature,
    preconditioner: Preconditioner, tolerated: Array, goal: Array, wanted: Array,
) -> _Newton:  # fmt: skip
    """The Newton step for a penalty that is known by its prox, which gives a tangent under it."""
    theta, proximal = point.theta, proximal_of(objective, preconditioner)
    prox_point, hessian = (
        proximal.point_from(theta, point.gradient),
        objective.hessian(point, curvature),
    )
    manifold = Manifold(*proximal.lengthened(prox_point), hessian, objective.centre)
    residual = point.gradient + hessian(prox_point.theta - theta) + prox_point.subgradient

    def unfinished(progress: Progress) -> Array:
        has_digits = progress.remaining <= _ALONG_KINKS * progress.decrease
        # Half of what is tolerated is left for that bend.
        passes = (jnp.abs(progress.residual) <= manifold.root * tolerated / 2).all()
        return ~(has_digits | passes | _is_beyond(progress, goal))

    precondition = manifold.preconditioner(preconditioner)
    steps = jnp.where(wanted, _MAX_STEPS, 0)
    move, found = manifold.newton(precondition, residual, unfinished, steps)
    step = prox_point.theta - theta + move
    dual = duality.dual_point(objective, point, logits, curvature, step)
    tangent = proximal.point_from(theta + step, dual.gradient)
    return _Newton(
        theta,
        found.decrease + remaining_gap(objective, point.gradient, prox_point, preconditioner),
        dual,
        dual.gradient + tangent.subgradient,
        proximal.excess(theta, tangent),
        manifold.operator,
        precondition,
        lambda u: manifold.root * manifold.tangent(u),
    )
