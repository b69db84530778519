"""A large smooth problem: L-BFGS in the caller's dtype, and then one cheap check in float64.

The check's dual point moves only a sample of the rows, or only the intercepts. That gives a loose
bound, so L-BFGS goes on until even that should pass.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxlogit._src.execution import plan
from jaxlogit._src.execution.blocks import Totals, row_totals
from jaxlogit._src.execution.control import only_if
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
from jaxlogit._src.problem.models.centring import pinned, pins_for
from jaxlogit._src.problem.objective import Objective, Point, widened
from jaxlogit._src.problem.results import Params, Status
from jaxlogit._src.problem.rows import Curvature
from jaxlogit._src.solving.curvature.base import Preconditioner, likely_gap
from jaxlogit._src.solving.curvature.cholesky import Cholesky, by_class
from jaxlogit._src.solving.curvature.exact import data_gram, exact, ridge_of
from jaxlogit._src.solving.curvature.sampling import Sample, draw_sample
from jaxlogit._src.solving.solvers.driver import Search, drive
from jaxlogit._src.solving.solvers.lbfgs import PreconditionedLBFGS
from jaxlogit._src.solving.solvers.newton import Newton
from jaxlogit._src.solving.stages.methods import factors_each_class, matrix_free
from jaxlogit._src.solving.stages.solution import Solution
from jaxlogit._src.solving.stopping import duality
from jaxlogit._src.solving.stopping.convergence import DualityGap
from jaxlogit._src.solving.stopping.criteria import Criterion

FIRST_ROUND, _FIRST_ROUND_OF_BLOCKS = 12, 3
"""The steps before a preconditioner is first renewed. Blocks of the Hessian go stale sooner."""
_PATIENCE = 6
"""Steps that gain nothing, after which rounding is taken to be the cause."""
_ROUGH_GAP = 1e-5
"""TF32 keeps 11 bits of each coefficient, which costs about a tenth of this."""
_LOOSENESS = 4
"""A margin for L-BFGS's estimate of the gap, which may be a few times below the bound."""
_BEYOND_A_WEAK_RIDGE = 1e5
"""Where the ridge gives no bound, L-BFGS ends this far below its goal: float32's limit."""
_EXTRA_DIGIT = 100
"""No Newton step follows, and a strong ridge would pass a fit too coarse for a derivative."""
_STEPS_ON_SAMPLE = 8
"""Newton's method needs fewer, unless the sample is separated."""
_SAMPLE_PRIOR = 0.1
"""A rare dummy may separate a sample. A prior that is worth this share of a row keeps it finite."""
_INTERCEPT_ROUNDING = 1e-6
"""The intercepts' step cancels their gradient to this share of its largest entry."""
_HARMLESS_DAMPING = 1e-4
"""The damping's largest share of the weakest direction.

With more, the sample may be separated, or have aliased columns.
"""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Levels:
    """The `whole` objective, which a `cheap` one replaces while the search is `early`."""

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
            first = problem.whole.design.first_feature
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


def from_sample(
    is_cold: Array | None, _: Lanes, search: Search[Objective], start: Solution
) -> Solution:
    """A stream starts from the optimum of the rows that it holds in memory, which saves passes."""
    objective, sample = search.problem, search.problem.sample
    if sample is None or not objective.smooth or is_cold is None:
        return start

    def optimum() -> Array:
        own = Search(
            sample, Criterion(_sampling_error(sample)), Newton(), integer(_STEPS_ON_SAMPLE)
        )
        return drive(own, exact(sample), sample.evaluate(start.theta)).point.theta

    saves = is_cold & (objective.n_rows > sample.design.n_rows)
    return start._replace(theta=only_if(saves, optimum, start.theta))


class _Ending(NamedTuple):
    """How far L-BFGS goes, which depends on what follows it."""

    looseness: float
    ridge: Array | None = None
    """These two are as in `_LikelyBound`."""
    on_sample: bool = False


def has_cheap_check(objective: Objective) -> bool:
    return objective.is_elastic_net and objective.model._has_row_hessians


def lbfgs_alone(
    is_cold: Array | None, lanes: Lanes, search: Search[Objective], start: Solution
) -> Solution:
    """Come near the optimum, for another stage to finish."""
    return _lbfgs(is_cold, lanes, search, start, _Ending(_LOOSENESS))[0]


def lbfgs_and_check(
    is_cold: Array | None, lanes: Lanes, search: Search[Objective], start: Solution
) -> Solution:
    objective = search.problem
    n, count = objective.design.n_rows, _sample_size(objective)
    can_factor = objective.can_factor_hessian(lanes.sharing > 1)
    if can_factor and plan.checks_on_sample(n, count, objective.size):
        # The sample's rows have to make the move of all, so the bound is that much looser.
        ending = _Ending(_LOOSENESS * n / count, on_sample=True)
    else:
        # Only the intercepts move, and the ridge pays for the rest of the gradient.
        ending = _Ending(_BEYOND_A_WEAK_RIDGE, ridge=objective.penalty.l2)
    near, sample = _lbfgs(is_cold, lanes, search, start, ending)
    moved = sample if ending.on_sample else None
    return call(_check, search, near, moved, like=near, x64=objective.wide)


def _sample_size(objective: Objective) -> int:
    design = objective.design
    return plan.sample_rows(design.n_rows, design.width) if design.matrix.can_take_rows else 0


class _Early(NamedTuple):
    """A cheaper objective for the first steps, the gap to reach on it, and the lanes that do."""

    objective: Objective | None
    goal: Array
    wanted: Array


def _early_steps(
    is_cold: Array | None, lanes: Lanes, search: Search[Objective], sample: Objective | None
) -> _Early:
    objective, design, none = search.problem, search.problem.design, _Early(None, real(0), TRUE)
    if not (objective.is_elastic_net and design.matrix.has_blocks) or search.recorder.history:
        return none
    logits = lanes.sharing * objective.size // design.width
    precision = plan.rough_precision(lanes.sharing * objective.work, logits, objective.platform)
    if precision is not None:
        rough = replace(design, matrix=replace(design.matrix, precision=precision))
        return _Early(in_blocks_if_needed(replace(objective, design=rough)), real(_ROUGH_GAP), TRUE)
    pays = plan.starts_from_sample(design.n_rows, _sample_size(objective), objective.size)
    if is_cold is not None and sample is not None and pays:
        cheap = with_prior(sample, _SAMPLE_PRIOR / design.n_rows)
        return _Early(cheap, _sampling_error(sample), is_cold)
    return none


def _lbfgs(
    is_cold: Array | None, lanes: Lanes, search: Search[Objective], start: Solution, ending: _Ending
) -> tuple[Solution, Sample | None]:
    """An unfinished solution, and the sample of rows if one has been drawn."""
    objective, gap = search.problem, cast(DualityGap, search.criterion)
    count, by_blocks = _sample_size(objective), factors_each_class(objective, lanes)
    sample = draw_sample(objective, count) if count and (by_blocks or ending.on_sample) else None
    whole = in_blocks_if_needed(objective, lanes.sharing)
    part = None if sample is None else objective.take(*sample)
    early = _early_steps(is_cold, lanes, search, part)
    if by_blocks:
        build, first_round = by_class(part or whole), _FIRST_ROUND_OF_BLOCKS
    else:
        build, first_round = matrix_free(whole, lanes.sharing), FIRST_ROUND
    can_factor = objective.can_factor_hessian(lanes.sharing > 1)
    most_steps = plan.MATRIX_FREE_STEPS + objective.size if can_factor else None

    def level(before: Solution, is_early: Array) -> tuple[Solution, None]:
        problem = _Levels(whole, early.objective, is_early)
        # The early steps end at their own goal, even under a `tol` of 0.
        tol, early_goal = jnp.where(is_early, 1, gap.tol), jnp.where(is_early, early.goal, 0)
        criterion = _LikelyBound(tol, gap, early_goal, real(ending.looseness), ending.ridge)
        own = replace(
            cast(Search[Any], search), problem=problem, criterion=criterion, patience=_PATIENCE,
            solver=PreconditionedLBFGS(), first_round=first_round, most_steps=most_steps,
        )  # fmt: skip
        point, wanted = problem.evaluate(before.theta), early.wanted | ~is_early
        valid = objective.summary.valid & wanted
        found = drive(own, build, point, valid, before.n_iter, before.history)
        invalid = found.status == Status.INVALID_INPUT.value
        found = found._replace(status=jnp.where(invalid, found.status, Status.MAX_ITER.value))
        return Solution.of(found, Params(before.coef, before.intercept)), None

    if early.objective is None:
        return level(start, FALSE)[0], sample
    return lax.scan(level, start, jnp.array([True, False]))[0], sample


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
        shares = objective.design.per_column(0.0, _INTERCEPT_ROUNDING)
        tolerated = along_rows(shares, step) * jnp.abs(point.gradient).max()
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
    may_separate = dual.outran & objective.unpenalized[objective.first_separating_row :].any()
    regular &= ~may_separate & ~objective.has_empty_class()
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
