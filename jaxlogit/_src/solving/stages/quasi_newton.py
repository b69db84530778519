"""A large smooth problem: L-BFGS in the caller's dtype, and then one cheap check in float64.

The check's dual point moves only a sample of the rows, or only the intercepts. That gives a loose
bound, so L-BFGS goes on until even that should pass.
"""

from dataclasses import dataclass, replace
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxlogit._src.execution import plan
from jaxlogit._src.execution.blocks import Totals, row_totals
from jaxlogit._src.execution.primitive import Lanes, call
from jaxlogit._src.numerics.arrays import (
    FALSE,
    TRUE,
    along_rows,
    as_float,
    cross,
    diagonal_matrix,
    diagonal_of,
    integer,
    matmul,
    real,
)
from jaxlogit._src.numerics.matrices.whitening import inverse_factor, least_damping_for
from jaxlogit._src.problem.deferred import in_blocks_if_needed
from jaxlogit._src.problem.objective import Objective, Point, widened
from jaxlogit._src.problem.results import Params, Status
from jaxlogit._src.problem.rows import Curvature
from jaxlogit._src.solving.curvature.base import Preconditioner, likely_gap
from jaxlogit._src.solving.curvature.cholesky import Cholesky, by_class
from jaxlogit._src.solving.curvature.exact import data_gram, exact, pinned, pins_for, ridge_of
from jaxlogit._src.solving.curvature.sampling import Sample, draw_sample
from jaxlogit._src.solving.solvers.driver import Search, drive
from jaxlogit._src.solving.solvers.lbfgs import PreconditionedLBFGS
from jaxlogit._src.solving.solvers.newton import Newton
from jaxlogit._src.solving.stages.methods import factors_each_class, matrix_free
from jaxlogit._src.solving.stages.solution import Solution
from jaxlogit._src.solving.stopping import duality
from jaxlogit._src.solving.stopping.convergence import DualityGap
from jaxlogit._src.solving.stopping.criteria import Criterion

_PATIENCE = 6
"""Steps that gain nothing, after which rounding is taken to be the cause."""
_ROUGH_GAP = 1e-5
"""TF32 keeps 11 bits of each coefficient, which costs about a tenth of this."""
_BEYOND_A_WEAK_RIDGE = 1e5
"""Where the ridge gives no bound, L-BFGS ends this far below its goal: float32's limit."""
_EXTRA_DIGIT = 100
"""No Newton step follows, and a strong ridge would pass a fit too coarse for a derivative."""
_HARMLESS_DAMPING = 1e-4
"""The damping's largest share of the weakest direction.

With more, the sample may be separated, or have aliased columns.
"""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Levels:
    """The `whole` objective, for which a `cheap` one stands in while the search is `early`."""

    whole: Objective
    cheap: Objective | None
    early: Array

    convex = property(lambda self: self.whole.convex)
    work = property(lambda self: self.whole.work)

    def params(self, theta: Array) -> Params:
        return self.whole.params(theta)

    def evaluate(self, theta: Array) -> Point:
        if self.cheap is None:
            return self.whole.evaluate(theta)
        return lax.cond(self.early, self.cheap.evaluate, self.whole.evaluate, theta)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _LikelyBound(Criterion[_Levels]):
    """A guess at what the check will find."""

    gap: DualityGap
    early_goal: Array
    looseness: Array
    """The check's bound, as a multiple of the true gap."""
    ridge: Array | None
    """The L2 strengths, if the check's bound relies on them."""

    def goal(self, point: Point) -> Array:
        return jnp.where(self.early_goal > 0, self.early_goal, self.gap.goal(point))

    def estimate(self, problem: _Levels, point: Point, preconditioner: Preconditioner) -> Array:
        likely = likely_gap(point.gradient, preconditioner)
        bound = self.looseness * likely
        if self.ridge is not None:
            first = int(problem.whole.design.intercept)
            gradient = problem.whole.centre(point.gradient)
            by_ridge = (gradient**2 / (2 * along_rows(self.ridge, gradient)))[first:].sum()
            bound = jnp.fmin(bound, by_ridge + _EXTRA_DIGIT * likely)
        return jnp.where(problem.early, likely, bound)


def with_prior(sample: Objective, l2: ArrayLike) -> Objective:
    l2 = sample.penalty.l2 + sample.design.per_column(l2)
    return replace(sample, penalty=replace(sample.penalty, l2=l2))


def _sampling_error(sample: Objective) -> Array:
    """Roughly, what sampling adds to the objective. A closer fit to the sample would be wasted."""
    scale = sample.model._loss_scale(sample.summary.labels)
    return as_float(scale * sample.size / (16 * sample.design.n_rows))


def optimum_of_sample(sample: Objective, theta: Array) -> Array:
    search = Search(sample, Criterion(_sampling_error(sample)), Newton(), max_iter=integer(8))
    return drive(search, exact(sample), sample.evaluate(theta)).point.theta


def has_cheap_check(objective: Objective) -> bool:
    return objective.is_elastic_net and (objective.model._elementwise or objective.model._coupled)


def quasi_newton(
    lanes: Lanes, search: Search[Objective], start: Solution, is_cold: Array | None, checks: bool
) -> Solution:
    """Run L-BFGS. The result is converged only if it `checks`, and that cheap check passes."""
    objective, gap = search.problem, cast(DualityGap, search.criterion)
    n, size, matrix = objective.design.n_rows, objective.size, objective.design.matrix
    count = plan.sample_rows(n, objective.design.width) if matrix.can_take_rows else 0
    by_blocks = factors_each_class(objective, lanes)
    can_factor = objective.can_factor_hessian(lanes.sharing > 1)
    on_sample = checks and can_factor and plan.checks_on_sample(n, count, size)
    sample = draw_sample(objective, count) if count and (by_blocks or on_sample) else None
    whole = in_blocks_if_needed(objective, lanes.sharing)
    part = whole if sample is None else objective.take(*sample)

    cheap, early_goal, starts_early = None, real(0), TRUE
    logits = lanes.sharing * size // objective.design.width
    precision = plan.rough_precision(lanes.sharing * objective.work, logits, objective.platform)
    if objective.is_elastic_net and matrix.has_blocks and not search.recorder.history:
        if precision is not None:
            design = replace(objective.design, matrix=replace(matrix, precision=precision))
            cheap = in_blocks_if_needed(replace(objective, design=design))
            early_goal = real(_ROUGH_GAP)
        elif is_cold is not None and sample is not None and plan.starts_from_sample(n, count, size):
            # A rare dummy may separate the sample. A prior worth less than a row keeps it in range.
            cheap, early_goal = with_prior(part, 0.1 / n), _sampling_error(part)
            starts_early = is_cold
    build = by_class(part) if by_blocks else matrix_free(whole, lanes.sharing)
    looseness = 4 * n / count if on_sample else _BEYOND_A_WEAK_RIDGE if checks else 4
    ridge = objective.penalty.l2 if checks and not on_sample else None

    def level(before: Solution, early: Array) -> tuple[Solution, None]:
        problem, tol = _Levels(whole, cheap, early), jnp.where(early, 1, gap.tol)
        criterion = _LikelyBound(tol, gap, early * early_goal, real(looseness), ridge)
        own = replace(
            cast(Search[Any], search), problem=problem, criterion=criterion,
            solver=PreconditionedLBFGS(), first_round=3 if by_blocks else 12, patience=_PATIENCE,
            most_steps=plan.MATRIX_FREE_STEPS + size if can_factor else None,
        )  # fmt: skip
        point, wanted = problem.evaluate(before.theta), starts_early | ~early
        valid = objective.summary.valid & wanted
        found = drive(own, build, point, valid, before.n_iter, before.history)
        invalid = found.status == Status.INVALID_INPUT.value
        status = jnp.where(invalid, found.status, Status.MAX_ITER.value)
        return Solution.of(
            found._replace(status=status), Params(before.coef, before.intercept)
        ), None

    if cheap is None:
        near = level(start, FALSE)[0]
    else:
        near = lax.scan(level, start, jnp.array([True, False]))[0]
    if not checks:
        return near
    return call(_check, search, near, sample if on_sample else None, like=near, x64=objective.wide)


def _check(
    lanes: Lanes, search: Search[Objective], near: Solution, sample: Sample | None
) -> Solution:
    objective, tol = widened((search.problem, search.criterion.tol))
    objective = objective.with_typical_squares()
    whole = in_blocks_if_needed(objective, lanes.sharing)
    params = objective.rounded_params(objective.centred_where_free(as_float(near.theta)))
    point = whole.evaluate(objective.from_tree(params))
    part = whole if sample is None else objective.take(sample.rows, sample.stands_for > 0)
    logits, inverse = part.logits_at(point.theta), None
    curvature = part.curvature_of(logits)
    if sample is None:
        step, regular = _step_of_intercepts(part, point, curvature)
        # Whatever the ridge does not cover fails, but for the rounding in the intercepts' step.
        tolerated = (
            along_rows(objective.design.per_column(0.0, 1e-6), step) * jnp.abs(point.gradient).max()
        )
    else:
        matrix = data_gram(part, curvature, lanes.total > 1)(None)
        matrix = pinned(matrix, pins_for(part.model, matrix)) + diagonal_matrix(ridge_of(part))
        factor, hidden = inverse_factor(matrix, least_damping_for(len(matrix)))
        step = -Cholesky(part.centre, factor).solve(point.gradient)
        regular = (hidden < _HARMLESS_DAMPING) & (diagonal_of(matrix) > 0).all()
        tolerated = part.tolerated_gradient(point)
        inverse = (factor**2).sum(axis=1).reshape(step.shape)
    dual = duality.dual_point(part, point, logits, curvature, step)
    bound = duality.bound(objective, point, dual.distance, dual.gradient, tolerated)
    bound += duality.rounding_allowance(whole, point, whole.logits_at(point.theta), inverse)
    # Only a step that no row outruns shows that the data is not separated.
    first = int(objective.design.intercept and objective.model._has_classes)
    regular &= ~(dual.outran & objective.unpenalized[first:].any()) & ~objective.has_empty_class()
    solved = regular & (bound <= tol) & (tol != 0) & near.unfinished
    return near._replace(
        coef=params.coef,
        intercept=params.intercept,
        loss=point.value,
        gap=jnp.where(solved, bound, near.gap),
        status=jnp.where(solved, Status.CONVERGED.value, near.status),
    )


def _step_of_intercepts(
    objective: Objective, point: Point, curvature: Curvature
) -> tuple[Array, Array]:
    """The Newton step of the intercepts alone, and whether each of them has a curvature."""
    step = jnp.zeros_like(point.theta)
    if not objective.design.intercept:
        return step, TRUE
    matrix = _hessian_of_intercepts(*curvature.factors).sums
    factor = inverse_factor(
        pinned(matrix, pins_for(objective.model, matrix)), least_damping_for(len(matrix))
    )[0]
    own = matmul(factor, cross(factor, objective.centre(point.gradient)[0].ravel()))
    return step.at[0].set(-own.reshape(step.shape[1:])), (diagonal_of(matrix) > 0).all()


@row_totals
def _hessian_of_intercepts(weights: Array, p: Array | None) -> Totals:
    if p is None:
        return Totals(weights.sum().reshape(1, 1))
    between = cross(weights[:, None] * p, p) * (1 - jnp.eye(p.shape[1]))
    return Totals(diagonal_matrix(between.sum(axis=1)) - between)
