"""Design, model and penalty as one problem over working parameters `theta`.

`theta` has one row for each column of the design, and one column for each softmax class.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxlogit._src.execution import plan
from jaxlogit._src.execution.blocks import Totals, row_map, row_totals
from jaxlogit._src.execution.control import only_if
from jaxlogit._src.execution.programs import Static
from jaxlogit._src.numerics.arrays import (
    FALSE,
    TRUE,
    along_rows,
    as_float,
    by_row,
    diagonal_of,
    float_dtype,
    matmul,
    pick,
)
from jaxlogit._src.numerics.linear_cg import Operator
from jaxlogit._src.numerics.matrices.columns import Columns
from jaxlogit._src.numerics.matrices.dense import Dense
from jaxlogit._src.numerics.matrices.design import MIDDLING, Design
from jaxlogit._src.numerics.matrices.sparse import SparseMatrix
from jaxlogit._src.numerics.matrices.staging import pilot_rows
from jaxlogit._src.numerics.matrices.whitening import FINEST_RESOLUTION
from jaxlogit._src.problem.models.base import Model
from jaxlogit._src.problem.models.centring import Centring
from jaxlogit._src.problem.models.logistic import Binary
from jaxlogit._src.problem.models.several_logits import SeveralLogits
from jaxlogit._src.problem.penalties.elastic_net import ElasticNet
from jaxlogit._src.problem.proximal import Proximal
from jaxlogit._src.problem.results import Params
from jaxlogit._src.problem.rows import (
    Curvature,
    Rows,
    RowSummary,
    curvature_of_rows,
    respond_to_move,
    row_logits,
    slopes_and_loss,
)
from jaxlogit._src.problem.terms import Term

T = TypeVar("T")
_Cells = Dense | SparseMatrix | Columns

ONE_ROUNDING = 100
"""The tolerated gradient is a hundredth of what one rounding of a column could cause."""
_LEAST_TOLERATED = 1e-14
"""The least tolerance, as a share of a column's largest gradient: dozens of float64 roundings."""


class CurvatureSums(NamedTuple):
    """What a pass can add up beside the gradient, so that no later one has to."""

    variance: Array
    """The sum of the rows' weighted variances, for each class."""
    hessian: Array | None
    """The data's Hessian, as `Objective.data_hessian` gives it."""
    moments: tuple[Array, Array] | None
    """If there is no `hessian`, the `Matrix.moments` of the rows' variances."""


class Point(NamedTuple):
    """Parameters, and what one pass over the data tells of them."""

    theta: Array
    value: Array
    gradient: Array
    """The gradient of the smooth part, which leaves out L1."""
    sums: CurvatureSums | None = None
    """The sums of curvature, if `Objective.sums` asks for them."""

    @property
    def finite(self) -> Array:
        return (
            jnp.isfinite(self.value)
            & (jnp.isfinite(self.gradient) & jnp.isfinite(self.theta)).all()
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Objective:
    design: Design
    rows: Rows
    summary: RowSummary
    penalty: ElasticNet
    model: Model
    sums: Literal["hessian", "moments"] | None = field(
        default=None, kw_only=True, metadata={"static": True}
    )
    """Where a pass costs much more than its products, what else each evaluation adds up."""
    sample: "Objective | None" = field(default=None, kw_only=True)
    """For a stream, the same objective on a sample of its rows, which is held in memory."""

    terms: tuple[Term, ...] = field(default=(), kw_only=True)
    """Further penalties, of which one at most has a prox."""
    restated: Model | None = field(default=None, kw_only=True)
    """The user's model, if the solvers see another."""
    movable: Array | None = field(default=None, kw_only=True)
    """Set by `in_the_limit`: the parameters that a step may change."""
    typical: Array | None = field(default=None, kw_only=True)
    """The result of `typical_squares`, if it has been cached."""
    divisor: Array | None = field(default=None, kw_only=True)
    """Under `reduction="sum"`, what the user's J has been divided by."""
    n_rows: Array | int = field(default=1, kw_only=True)
    """The number of rows in the user's X, without any padding."""
    dtype: type[np.floating[Any]] = field(
        default_factory=float_dtype, kw_only=True, metadata={"static": True}
    )
    """The caller's dtype, in which the parameters are returned."""
    wide: bool = field(default=True, kw_only=True, metadata={"static": True})
    """Whether it can be evaluated in float64."""
    mixed_precision: bool = field(default=False, kw_only=True, metadata={"static": True})
    """Whether curvatures are found in the caller's dtype. They only lead to a step, which
    gradients in float64 then judge and refine."""
    has_prior = False
    """Whether something that reads the rows is added to their losses."""

    @property
    def convex(self) -> bool:
        """Whether the objective is known to be convex."""
        convex = self.model.convex and all(term.penalty.convex for term in self.terms)
        return convex and not self.has_prior

    @property
    def smooth_terms(self) -> list[Term]:
        return [term for term in self.terms if term.penalty.smooth]

    @property
    def quadratic_terms(self) -> list[Term]:
        return [term for term in self.terms if term.penalty.quadratic]

    @property
    def prox_term(self) -> Term | None:
        return next((term for term in self.terms if not term.penalty.smooth), None)

    @property
    def smooth(self) -> bool:
        return self.penalty.smooth and self.prox_term is None

    @property
    def is_elastic_net(self) -> bool:
        """Whether it is convex with at most an elastic net, as the quickest methods need."""
        return self.convex and not self.terms

    @property
    def can_separate(self) -> bool:
        """Whether this kind of objective can lack a finite optimum."""
        return not (self.model._quadratic or self.has_prior)

    @property
    def has_no_negative_part(self) -> bool:
        return self.model._has_classes and self.convex

    @property
    def unpenalized(self) -> Array:
        return by_row(self.penalty.unpenalized) & ~self.held_by(self.terms)

    @property
    def first_separating_row(self) -> int:
        """A classifier's intercept alone separates only an empty class, which is known already."""
        return 1 if self.design.intercept and self.model._has_classes else 0

    def has_free_feature(self) -> Array:
        """Whether some feature has neither `l2` nor `l1`, so that it may be aliased."""
        return self.penalty.unpenalized[self.design.first_feature :].any()

    def held_by(self, terms: Sequence[Term]) -> Array:
        """The rows of `theta` that any of these `terms` keeps bounded."""
        held = jnp.zeros(self.design.width, bool)
        for rows in (term.held for term in terms if term.held is not None):
            held = held | jnp.concatenate([rows, jnp.zeros(len(held) - len(rows), bool)])
        return held

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.design.width, *self.model.logit_shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def platform(self) -> str:
        return self.design.matrix.platform

    @property
    def work(self) -> int:
        """The number of multiplications in a pass."""
        return self.design.matrix.entries * self.size // self.design.width

    @property
    def curvature_dtype(self) -> type[np.floating[Any]]:
        return self.dtype if self.mixed_precision else float_dtype()

    @property
    def resolution(self) -> float:
        """The rounding of the caller's numbers, as a share of their size."""
        return max(float(np.finfo(self.dtype).eps), FINEST_RESOLUTION)

    def typical_squares(self) -> Array:
        """Each column's mean square, if none of its cells were outlying. A rare one may get 0."""
        if self.typical is not None:
            return self.typical
        design, weights = self._pilot()
        typical, mass = design.typical_sizes(weights)
        squares, is_small = typical**2 * mass, (typical > 0) & (typical < MIDDLING[0])
        # Cells that tail off to zero, as a spline's do, drag that size down.
        graded = only_if(is_small.any(), lambda: Design.graded_squares(*self._pilot()), squares)
        return jnp.maximum(squares, graded)

    def _pilot(self) -> tuple[Design, Array]:
        """A few rows, with weights that stand for all."""
        design, weights = (self.sample or self).design, (self.sample or self).rows.weights
        if not (design.matrix.can_take_rows and design.n_rows > plan.PILOT_ROWS):
            return design, weights
        rows = pilot_rows(design.n_rows)
        return design.take(rows), pick(weights, rows) * (design.n_rows / len(rows))

    def rounding_squares(self) -> Array:
        """The mean square by which rounding may have changed each column."""
        typical = self.typical_squares()
        of_terms = (term.rounding_squares(typical) for term in self.terms)
        return sum(of_terms, self.resolution**2 * typical)

    def tolerated_gradient(self, point: Point, combined: Array | None = None) -> Array:
        """What changing each column by a hundredth of its typical cell's rounding could do.

        An aliased column has the `combined` rounding of the columns that it is made of.
        """
        scale, rounding = self.model._loss_scale(self.summary.labels), self.rounding_squares()
        rounding = rounding if combined is None else jnp.maximum(rounding, combined)
        # A row's squared slope is at most about its loss.
        squares = rounding / ONE_ROUNDING**2 * jnp.minimum(jnp.abs(point.value), scale)
        return along_rows(jnp.sqrt(jnp.maximum(squares, _LEAST_TOLERATED**2 * scale)), point.theta)

    def with_typical_squares(self) -> "Objective":
        return replace(self, typical=self.typical_squares())

    def can_factor_hessian(self, has_lanes: bool) -> bool:
        if self.sums == "hessian":
            return True
        if self.sums == "moments":  # each product is a pass over a stream
            return self.size <= plan.FEW_PRODUCTS
        by_gram = self.design.matrix.has_blocks and not self.model.logit_shape
        return plan.can_factor_hessian(self.work, self.size, by_gram, has_lanes)

    def evaluate(self, theta: Array) -> Point:
        theta, design, sums = as_float(theta), self.design, None
        if self.sums is None:
            gradient, value = design.sweep(theta, Partial(slopes_and_loss, self.model), *self.rows)
        else:
            wanted = Static(self.sums)
            gradient, value, sums = _evaluate(
                self.model, wanted, design.matrix, self.rows, theta
            ).sums
        added, slope = self.penalties_at(theta)
        return Point(theta, value + added, gradient + slope, sums)

    def in_users_units(self, value: Array) -> Array:
        """A value of this objective, or a difference of two, as one of the user's J."""
        return value if self.divisor is None else value * self.divisor

    def penalties_at(self, theta: Array) -> tuple[Array, Array]:
        """The value of all penalties, and the gradient of those that are smooth."""
        value, gradient = self.penalty.value(theta), self.penalty.hessian_times(theta)
        for term in self.terms:
            more, slope = term.value_and_gradient(theta)
            value, gradient = value + more, gradient + slope
        return value, gradient

    def feasible(self, theta: Array) -> Array:
        """The nearest point within any bounds and constraints."""
        theta = theta if self.penalty.smooth else self.penalty.prox(theta, 0)
        if self.prox_term is None:
            return theta
        # A step of exactly 0 could make a naive formula divide 0 by 0.
        proximal = Proximal(self.prox_term, None, jnp.full(len(theta), 1e-20))
        return proximal.point_from(theta, jnp.zeros(theta.shape)).theta

    def logits_at(self, theta: Array) -> Array:
        return row_logits(self.model, self.design.times(theta), self.rows)

    def curvature_at(self, point: Point) -> Curvature:
        """The rows' curvature for a step: never negative, even where the loss is not convex."""
        kind = type(self.model)
        method = kind._curvature if self.model.convex else kind._positive_curvature
        product = in_dtype(self.curvature_dtype, Design.times, self.design, point.theta)
        logits = row_logits(self.model, product, self.rows)
        return curvature_of_rows(self.model, logits, self.rows, method)

    def curvature_of(self, logits: Array) -> Curvature:
        return curvature_of_rows(self.model, logits, self.rows, type(self.model)._curvature)

    def data_hessian_times(self, curvature: Curvature, direction: Array) -> Array:
        """The Hessian of the loss alone, without any penalty, times `direction`."""
        return _hessian_times(self.model, self.design, curvature.factors, direction)

    def hessian(self, point: Point, curvature: Curvature | None = None) -> Operator:
        matrix = point.sums and point.sums.hessian
        if curvature is not None or self.smooth or matrix is None:
            factors = (curvature or self.curvature_at(point)).factors
            system = self.model, self.design, factors
            data = partial(in_dtype, self.curvature_dtype, _hessian_times, *system)
        else:
            # An active set takes hundreds of products, which need not each be a pass.
            centre = Centring(self.model, None)  # or rounding would curve what is flat

            def data(v: Array) -> Array:  # type: ignore[misc]
                return centre(matmul(matrix, centre(v).ravel()).reshape(v.shape))

        return lambda direction: data(direction) + self.prior_hessian_times(point, direction)

    def prior_hessian_times(self, point: Point, direction: Array) -> Array:
        """The Hessian of everything but the loss, times `direction`."""
        parts = (term.hessian_times(point.theta, direction) for term in self.smooth_terms)
        return sum(parts, self.penalty.hessian_times(direction))

    def prior_change(self, point: Point, step: Array) -> Array:
        """How a step changes the gradient of all but the data's part."""
        if self.has_prior:
            return self.prior_hessian_times(point, step)
        parts = (term.gradient_change(point.theta, step) for term in self.smooth_terms)
        return sum(parts, self.penalty.hessian_times(step))

    def moments_at(self, point: Point) -> tuple[Array, Array, Array]:
        """`Design.moments` of the rows' variances. Without an intercept, the first are void."""
        if point.sums is None:
            variance = self.curvature_at(point).variance
            return in_dtype(self.curvature_dtype, Design.moments, self.design, variance)
        variance, hessian, moments = point.sums
        if hessian is not None:
            k = self.size // self.design.width
            by_intercept = hessian[:k].reshape(k, -1, k)
            moments = jnp.diagonal(by_intercept, axis1=0, axis2=2), diagonal_of(hessian)
        assert moments is not None
        return variance, moments[0].reshape(self.shape), moments[1].reshape(self.shape)

    def data_hessian(self, curvature: Curvature) -> Array:
        """The Hessian of the loss over `theta.ravel()`. X must be dense."""
        return _hessian(self.model, self.design.matrix, curvature.factors).sums

    def residual(self, point: Point) -> tuple[Array, Array | None]:
        """The gradient that vanishes at the optimum, and under L1 or bounds, the free set."""
        if self.penalty.smooth:
            return self.centre(point.gradient), None
        orthant = self.penalty.orthant(point.theta, point.gradient)
        return orthant.free * self.centre(point.gradient + orthant.slope), orthant.free

    @property
    def centre(self) -> Centring:
        if isinstance(self.model, SeveralLogits):
            unheld = self.unpenalized & self.penalty.smooth_rows
            return Centring(self.model, self.summary.labels & unheld)
        # Like the ridge, a sum of squares is least where the classes have nothing in common.
        squares = self.penalty.smooth and all(term.is_factored for term in self.terms)
        restricted = self.model._coupled and not squares
        rows = self.penalty.smooth_rows & ~self.held_by(self.terms) if restricted else None
        return Centring(self.model, rows, self.movable)

    def in_the_limit(self) -> "Objective":
        """Softmax without the parameters of a class that has no rows, unless they have a penalty.

        They have next to no curvature, so a step would be their rounding many times magnified.
        """
        if not self.model._coupled:
            return self
        return replace(self, movable=self.present | ~self.unpenalized[:, None])

    def settled(self, theta: Array) -> Array:
        """Put the parameters that cannot move at the values where they would end."""
        if self.movable is None:
            return theta
        base = self.base_rate()
        lead = (self.present * (theta - base)).sum(axis=1) / (self.present + 0 * base[0]).sum()
        return jnp.where(self.movable, theta, base + lead[:, None])

    def take(self, rows: Array, factors: Array) -> "Objective":
        """The same objective over some rows, with their weights multiplied by `factors`."""
        weights, y, offset = jax.tree.map(lambda a: pick(a, rows), self.rows)
        taken = Rows(weights * factors, y, offset)
        return replace(self, design=self.design.take(rows), rows=taken)

    def of_class(self, c: Array) -> "Objective":
        """The binary problem of class `c`, for a model that has a `_class_axis`."""

        def own(a: Array) -> Array:
            return _class_column(self.model, a, c)

        (weights, y, offset), summary = self.rows, self.summary
        if summary.mean_offset is not None:
            summary = summary._replace(mean_offset=pick(summary.mean_offset, c))
        if summary.weight.ndim:
            weights, summary = own(weights), summary._replace(weight=pick(summary.weight, c))
        return replace(
            self,
            rows=Rows(weights, own(y), None if offset is None else own(offset)),
            summary=summary._replace(labels=pick(summary.labels, c)),
            penalty=jax.tree.map(lambda a: pick(a.T, c) if a.ndim == 2 else a, self.penalty),
            model=self.model._one_class,
            divisor=jax.tree.map(lambda a: pick(a, c) if a.ndim else a, self.divisor),
            sample=self.sample and self.sample.of_class(c),
        )

    def has_empty_class(self) -> Array:
        """Whether an intercept has no finite optimum."""
        if not (self.can_separate and self.design.intercept):
            return FALSE
        return self.model._lacks_class(self.summary.labels, self.penalty.l2[0])

    @property
    def present(self) -> Array:
        """For each logit of a row, whether its intercept has a finite optimum."""
        if not (self.can_separate and self.design.intercept):
            return TRUE
        return self.model._present(self.summary.labels, self.penalty.l2[0])

    def base_rate(self) -> Array:
        """The best parameters that use no feature, if there is no offset."""
        theta = jnp.zeros(self.shape)
        if not self.design.intercept:
            return theta
        level = self.source._start(self.summary.labels)
        # With a prior on it, the start of an absent class would be far from its optimum.
        level = jnp.where((self.penalty.l2[0] > 0).any(), 0, level)
        if self.restated is not None:
            features, level = self.restated._from_user(self.as_tree(theta).coef, level)
            theta = jnp.concatenate([theta[:1], features])
        if self.summary.mean_offset is not None:
            level = level - self.summary.mean_offset
        return self.centre._replace(movable=None)(jnp.concatenate([level[None], theta[1:]]))

    @property
    def source(self) -> Model:
        """The user's model."""
        return self.model if self.restated is None else self.restated

    def params(self, theta: Array) -> Params:
        """The user's parameters, with softmax classes centred where that changes nothing."""
        return self._centred_params(self.centred_where_free(theta))

    def _centred_params(self, centred: Array) -> Params:
        coef, intercept = self.design.to_user(centred)
        return self._reported(coef, self.centre.of_intercept(intercept))

    def rounded(self, a: Array) -> Array:
        """Round `a` to the caller's precision. XLA would drop a pair of conversions."""
        limits = jnp.finfo(self.dtype)
        return lax.reduce_precision(a, limits.nexp, limits.nmant)

    def rounded_params(self, centred: Array, follows: ArrayLike = True) -> Params:
        """The user's parameters from `centred_where_free(theta)`, rounded to the caller's dtype.

        If it `follows`, the intercept takes up what rounding does at the columns' shift.
        """
        is_feature = along_rows(self.design.per_column(1.0) > 0, centred)
        theta = jnp.where(follows & is_feature, self.rounded(centred), centred)
        params = self._centred_params(theta)
        return replace(
            params, coef=self.rounded(params.coef), intercept=self.rounded(params.intercept)
        )

    def centred_where_free(self, theta: Array) -> Array:
        if not self.centre.applies:
            return theta
        centred = self.centre._replace(movable=None)(theta)
        return jnp.where(along_rows(self.unpenalized, theta), centred, theta)

    def _reported(self, coef: Array, intercept: Array) -> Params:
        return Params(*self.source._to_user(coef, intercept), self.source._reported)

    def as_tree(self, theta: Array) -> Params:
        """`theta` as `Params`, without a model's own leaves, which an optimizer would update."""
        params = self._reported(*self.design.to_user(theta))
        return replace(params, model=Binary()) if jax.tree.leaves(params.model) else params

    def from_tree(self, tree: Params) -> Array:
        return self.design.to_working(*self.source._from_user(tree.coef, tree.intercept))


def widened(tree: T) -> T:
    """Convert every float to the dtype in force, except X, which each product widens."""

    def widen(node: Array | _Cells) -> Array | _Cells:
        if isinstance(node, _Cells):
            return node
        return as_float(node) if jnp.issubdtype(jax.typeof(node).dtype, jnp.floating) else node

    return jax.tree.map(widen, tree, is_leaf=lambda node: isinstance(node, _Cells))


def in_dtype(dtype: type[np.floating[Any]], function: Callable[..., T], *args: object) -> T:
    """`function(*args)` computed in `dtype`, and `widened` back to the dtype in force."""
    if dtype == float_dtype():
        return function(*args)
    with jax.enable_x64(dtype == np.float64):
        found = function(*widened(args))
    return widened(found)


@row_map
def _class_column(model: Model, a: Array, c: Array) -> Array:
    return model._targets(a)[:, c]


def _hessian_times(
    model: Model, design: Design, factors: tuple[Array, Array | None], direction: Array
) -> Array:
    return design.sweep(direction, Partial(respond_to_move, model), *factors)[0]


@row_totals
def _hessian(model: Model, matrix: Dense, factors: tuple[Array, Array | None]) -> Totals:
    return Totals(model._hessian(matrix, *factors))


@row_totals
def _evaluate(model: Model, sums: Static[str], matrix: Dense, rows: Rows, theta: Array) -> Totals:
    z = matrix.times(theta)
    slopes, value = slopes_and_loss(model, z, *rows)
    logits = row_logits(model, z, rows)
    curvature = curvature_of_rows(model, logits, rows, type(model)._positive_curvature)
    hessian = _hessian(model, matrix, curvature.factors).sums if sums.value == "hessian" else None
    moments = matrix.moments(curvature.variance) if hessian is None else None
    found = CurvatureSums(curvature.variance.sum(axis=0), hessian, moments)
    return Totals((matrix.transpose_times(slopes), value, found))
