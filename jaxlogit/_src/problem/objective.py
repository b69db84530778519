"""Design, model and penalty as one problem over working parameters `theta`.

`theta` has one row for each column of the design, and one column for each softmax class.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from operator import itemgetter
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from jaxlogit._src.basics.arrays import along_rows, divide, epsilon
from jaxlogit._src.basics.linear_cg import Operator
from jaxlogit._src.basics.model import Model
from jaxlogit._src.basics.models import Binary
from jaxlogit._src.basics.types import Params
from jaxlogit._src.design.dense import Dense
from jaxlogit._src.design.design import take_rows
from jaxlogit._src.design.staging import pilot_rows
from jaxlogit._src.execution import plan
from jaxlogit._src.execution.control import lane_count, surely
from jaxlogit._src.execution.kernels import Found, cheap_row_map, in_numpy, kernel, row_map
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.execution.programs import Static
from jaxlogit._src.problem.penalties import ElasticNet
from jaxlogit._src.problem.proximal import Proximal
from jaxlogit._src.problem.rows import (
    Curvature,
    Rows,
    Tally,
    curvature_of_rows,
    respond_to_move,
    row_logits,
    slopes_and_loss,
)
from jaxlogit._src.problem.terms import Term


class Point(NamedTuple):
    """Parameters, and what one pass over the data tells of them."""

    theta: Array
    value: Array
    gradient: Array
    """Of the smooth part: it leaves out L1."""
    product: Any = None
    """`A @ theta`, where there is room to keep it."""
    sums: Any = None
    """`CurvatureSums`, if the objective asks for them."""

    @property
    def finite(self) -> Array:
        return (
            xp.isfinite(self.value) & (xp.isfinite(self.gradient) & xp.isfinite(self.theta)).all()
        )


class CurvatureSums(NamedTuple):
    """What a pass can add up beside the gradient, so that no later one has to."""

    variance: Array
    """Class by class."""
    hessian: Array | None
    """As `Objective.data_hessian` gives it."""
    moments: tuple[Array, Array] | None
    """If there is no `hessian`, as `Matrix.moments` gives them."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Objective:
    design: Any
    rows: Rows
    tally: Tally
    penalty: ElasticNet
    model: Any
    sums: Literal["hessian", "moments"] | None = field(
        default=None, kw_only=True, metadata={"static": True}
    )
    """Where a pass costs much more than its products, what else each evaluation adds up."""
    sample: Any = field(default=None, kw_only=True)
    """Where passes are dear, the same objective on some of the rows."""

    terms: tuple[Term, ...] = field(default=(), kw_only=True)
    """Further penalties, of which one at most has a prox."""
    restated: Any = field(default=None, kw_only=True)
    """The user's model, if the solvers see another."""
    movable: Any = field(default=None, kw_only=True)
    """Set by `in_the_limit`: the parameters that a step may change."""
    has_prior = False
    """Whether something that reads the rows is added to their losses."""

    @property
    def convex(self) -> bool:
        """Whether that is known."""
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
    def is_plain(self) -> bool:
        """Convex, and with no more than an elastic net: what the quickest methods are for."""
        return self.convex and not self.terms

    @property
    def splits_by_class(self) -> bool:
        return self.model.per_class is not None and not self.terms

    @property
    def can_separate(self) -> bool:
        """Whether this kind of objective can lack a finite optimum."""
        return not (self.model.quadratic or self.has_prior)

    @property
    def has_no_negative_part(self) -> bool:
        return self.model.has_classes and self.convex

    @property
    def unpenalized(self) -> Array:
        return self.penalty.unpenalized & ~self.held_by(self.terms)

    def held_by(self, terms: Sequence[Term]) -> Array:
        """The rows of `theta` that any of these keeps from growing for ever."""
        held = xp.zeros(self.design.width, bool)
        for rows in (term.held for term in terms if term.held is not None):
            held = held | xp.concatenate([rows, xp.zeros(len(held) - len(rows), bool)])
        return held

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.design.width, *self.model.logit_shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def platform(self) -> str | None:
        return self.design.matrix.platform

    @property
    def work(self) -> int:
        """The products in a pass."""
        return self.design.matrix.entries * self.size // self.design.width

    @cached_property
    def row_sizes(self) -> Array:
        """How much each row says about some column, with 1 for a typical row."""
        design, rows = self.design, pilot_rows(self.design.n_rows)
        weights = take_rows(self.rows.weights, rows)
        total, squares = in_numpy(_square_sums, design.take(rows).matrix, weights).sums
        squares = design.trim(squares)
        # A row with a value in a column that the pilot saw empty gets the largest size.
        return design.squared_lengths(
            (xp.maximum(divide(squares, total), 1e-12) * design.width) ** -0.5
        )

    def default_method(self, lanes_share_X: bool) -> plan.Method:
        design, matrix = self.design, self.design.matrix
        if (
            self.terms
            or self.restated is not None
            or not (self.model.elementwise or self.model.coupled)
        ):
            # These have only the whole Hessian, or its diagonal.
            whole = plan.factors_by_products(self.size) and self.can_factor_hessian(lanes_share_X)
            return plan.Method("factored") if whole else plan.MATRIX_FREE
        if lanes_share_X or not matrix.has_blocks:
            return plan.MATRIX_FREE
        return plan.default_method(design.n_rows, design.width, self.size, matrix.can_take_rows)

    def takes_newton_steps(self, lanes_share_X: bool) -> bool:
        return not self.penalty.smooth or self.default_method(lanes_share_X).hessian == "factored"

    def can_factor_hessian(self, has_lanes: bool) -> bool:
        by_gram = self.design.matrix.has_blocks and not self.model.logit_shape
        return plan.can_factor_hessian(self.work, self.size, by_gram, has_lanes)

    def in_float64(self) -> "Objective":
        """Under x64, the same problem with its rows in that dtype."""
        matrix, rows = _in_float64((self.design.matrix, self.rows))
        return replace(self, design=replace(self.design, matrix=matrix), rows=rows)

    def on_tensor_cores(self) -> "Objective | None":
        """The same problem with quicker and rougher products, where those pay."""
        matrix, lanes = self.design.matrix, lane_count()
        if not (matrix.has_blocks and self.is_plain and self.smooth):
            return None
        logits = lanes * self.size // self.design.width
        if (precision := plan.rough_precision(lanes * self.work, logits, matrix.platform)) is None:
            return None
        design = replace(self.design, matrix=replace(matrix, precision=precision))
        return replace(self, design=design)

    def summing_hessian(self) -> "Objective":
        """If that is cheap, and if there are launches to be saved."""
        cheap = plan.hessian_is_cheap(
            lane_count() * self.design.n_rows, self.size, self.penalty.smooth
        )
        applies = xp.on_host and self.design.matrix.has_blocks and self.is_plain
        return replace(self, sums="hessian") if cheap and applies else self

    def evaluate(self, theta: Array) -> Point:
        theta, design, sums = xp.rounded(theta), self.design, None
        if self.sums is None:
            z, gradient, value = design.sweep(
                theta, Partial(slopes_and_loss, self.model), *self.rows
            )
        else:
            z, (value, gradient, sums), _ = _evaluate(
                self.model, Static(self.sums), design.matrix, self.rows, design.widen(theta)
            )
            gradient = design.trim(gradient)
            if sums.hessian is not None:
                sums = CurvatureSums(sums.variance, design.trim(sums.hessian, 1, 3), None)
        added, slope = self.penalties_at(theta)
        return Point(theta, value + added, gradient + slope, z, sums)

    def penalties_at(self, theta: Array) -> tuple[Array, Array]:
        """Their value, and the gradient of those that are smooth."""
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
        # A step of exactly 0 could make a plain formula divide 0 by 0.
        proximal = Proximal(self.prox_term, None, xp.full(len(theta), 1e-20))
        return proximal.land(theta, xp.zeros(theta.shape)).theta

    def logits(self, point: Point) -> Array:
        return row_logits(self.model, point.product, self.rows)

    def logits_at(self, theta: Array) -> Array:
        return row_logits(self.model, self.design.times(theta), self.rows)

    def pack(self, flags: Any) -> Any:
        """A flag for each logit, in a form that a loop can carry."""
        return flags

    def unpack(self, packed: Any) -> Any:
        return packed

    def curvature_at(self, point: Point) -> Curvature:
        """For steering: never negative, even where the loss curves down."""
        kind = "curvature" if self.model.convex else "steering_curvature"
        return curvature_of_rows(self.model, self.logits(point), self.rows, kind)

    def true_curvature_at(self, point: Point) -> Curvature:
        return self.curvature_of(self.logits(point))

    def curvature_of(self, logits: Array) -> Curvature:
        return curvature_of_rows(self.model, logits, self.rows)

    def data_hessian_times(self, curvature: Curvature, direction: Array) -> Array:
        """Without the penalty's part."""
        return self.design.sweep(
            direction, Partial(respond_to_move, self.model), *curvature.factors
        )[1]

    def hessian(self, point: Point, curvature: Curvature | None = None) -> Operator:
        if self.penalty.smooth or self.sums != "hessian" or not self.model.convex:
            data = partial(self.data_hessian_times, curvature or self.curvature_at(point))
        else:
            # An active set takes hundreds of products, which need not each be a pass.
            matrix = point.sums.hessian.reshape(self.size, self.size)
            centre = Centring(self.model, None)  # or rounding would curve what is flat

            def data(v: Array) -> Array:  # type: ignore[misc]
                return centre(xp.matmul(matrix, centre(v).T.ravel()).reshape(v.shape[::-1]).T)

        return lambda direction: data(direction) + self.prior_hessian_times(point, direction)

    def prior_hessian_times(self, point: Point, direction: Array) -> Array:
        """All of the Hessian but the data's part."""
        parts = (term.hessian_times(point.theta, direction) for term in self.smooth_terms)
        return sum(parts, self.penalty.hessian_times(direction))

    def prior_change(self, point: Point, step: Array) -> Array:
        """How a step changes the gradient of all but the data's part."""
        if not self.smooth_terms or self.has_prior:
            return self.prior_hessian_times(point, step)
        return self.penalties_at(point.theta + step)[1] - self.penalties_at(point.theta)[1]

    def moments_at(self, point: Point) -> tuple[Array, Array, Array]:
        """`Design.moments` of the rows' variances. Without an intercept, the first are void."""
        if point.sums is None:
            return self.design.moments(self.curvature_at(point).variance)
        variance, hessian, moments = point.sums
        if hessian is not None:
            own = [hessian[c, :, c] for c in range(len(hessian))]
            moments = [
                xp.stack([f(block) for block in own], 1) for f in (itemgetter(0), xp.diagonal)
            ]
        return variance, *(a.reshape(self.shape) for a in moments)

    def gram_at(self, point: Point) -> Array:
        """The data's Hessian, where a row has one logit."""
        if self.sums == "hessian":
            return point.sums.hessian[0, :, 0]
        return self.design.gram(self.curvature_at(point).total)

    def data_hessian(self, curvature: Curvature, basis: Array | None) -> Array:
        """For the columns `A @ basis`, as `(classes, width, classes, width)`."""
        design, basis = self.design, self.design.widen(basis, 0, 1)
        return design.trim(_hessian(self.model, design.matrix, basis, curvature.factors).sums, 1, 3)

    def residual(self, point: Point) -> tuple[Array, Array | None]:
        """The gradient that is zero at the optimum, and under L1 or bounds, what is open."""
        if self.penalty.smooth:
            return self.centre(point.gradient), None
        face = self.penalty.face(point.theta, point.gradient)
        return face.open * self.centre(point.gradient + face.slope), face.open

    @property
    def centre(self) -> "Centring":
        restricted = self.model.coupled and (self.terms or not self.penalty.smooth)
        rows = self.penalty.plain & ~self.held_by(self.terms) if restricted else None
        return Centring(self.model, rows, self.movable)

    def in_the_limit(self) -> "Objective":
        """Softmax without the parameters of a class that has no rows, unless they have a penalty.

        They have next to no curvature, so a step would be their rounding many times magnified.
        """
        if not self.model.coupled or surely(self.present.all()):
            return self
        return replace(self, movable=self.present | ~self.unpenalized[:, None])

    def settled(self, theta: Array) -> Array:
        """With the parameters that cannot move where they would end."""
        if self.movable is None:
            return theta
        base = self.base_rate()
        lead = (self.present * (theta - base)).sum(axis=1) / (self.present + 0 * base[0]).sum()
        return xp.where(self.movable, theta, base + lead[:, None])

    def take(self, rows: Array, factors: Array) -> "Objective":
        """The same objective over some rows, with their weights multiplied by `factors`."""
        weights, y, offset = (take_rows(a, rows) for a in self.rows)
        taken = Rows(_multiply(weights, factors), y, offset)
        return replace(self, design=self.design.take(rows), rows=taken)

    def of_class(self, c: Array) -> "Objective":
        """One of the problems that a model with `per_class` consists of."""

        def own(a: Any) -> Any:
            return a if a is None else _class_column(self.model, a, c)

        (weights, y, offset), tally = self.rows, self.tally
        if offset is not None:
            tally = tally._replace(mean_offset=xp.pick(tally.mean_offset, c))
        if tally.weight.ndim:
            weights, tally = own(weights), tally._replace(weight=xp.pick(tally.weight, c))
        return replace(
            self,
            rows=Rows(weights, own(y), own(offset)),
            tally=tally._replace(labels=xp.pick(tally.labels, c)),
            penalty=jax.tree.map(lambda a: xp.pick(a.T, c) if a.ndim == 2 else a, self.penalty),
            model=self.model.per_class,
            sample=self.sample and self.sample.of_class(c),
        )

    def has_empty_class(self) -> Any:
        """Whether an intercept has no finite optimum."""
        if not (self.can_separate and self.model.has_classes and self.design.intercept):
            return np.False_
        return (self.tally.labels == 0).any()

    @property
    def present(self) -> Any:
        """For each logit of a row, whether its intercept has a finite optimum."""
        if not (self.can_separate and self.model.has_classes and self.design.intercept):
            return np.True_
        counts = self.tally.labels > 0
        return counts if self.model.coupled else counts.sum(axis=-1) > 1

    def base_rate(self) -> Array:
        """The best parameters that use no feature, if there is no offset."""
        theta = xp.zeros(self.shape)
        if not self.design.intercept:
            return theta
        level = self.source.start(self.tally.labels)
        if self.restated is not None:
            features, level = self.restated.from_user(self.as_tree(theta).coef, level)
            theta = xp.concatenate([theta[:1], features])
        if self.tally.mean_offset is not None:
            level = level - self.tally.mean_offset
        return self.centre._replace(movable=None)(xp.concatenate([level[None], theta[1:]]))

    @property
    def source(self) -> Model:
        """The user's model."""
        return self.model if self.restated is None else self.restated

    def params(self, theta: Array) -> Params:
        """The user's parameters, with softmax classes centred where that changes nothing."""
        if not self.model.coupled:
            return self._reported(*self.design.to_user(theta))
        coef, intercept = self.design.to_user(self._centred_where_free(theta))
        return self._reported(coef, intercept - intercept.mean())

    def rounded_params(self, theta: Array) -> tuple[Params, Array]:
        """`params` as a fit returns them, and the most that an intercept loses by rounding."""
        less: Any = 0.0
        if self.model.coupled:
            theta = xp.rounded(self._centred_where_free(theta))
            less = self.design.to_user(theta)[1].mean()
        intercept, error = self.design.rounded_intercept(theta, less)
        params, error = self._reported(self.design.to_user(theta)[0], intercept), error.max()
        if self.restated is not None:
            # Each is rounded once more, and a term may be far stiffer than the rows, which have
            # a curvature of about a quarter.
            stiffness = sum((term.diagonal(theta).sum() for term in self.smooth_terms), 0.25)
            error += epsilon() * xp.abs(params.intercept).max() * xp.sqrt(stiffness)
        return params, error

    def _centred_where_free(self, theta: Array) -> Array:
        centred = self.centre._replace(movable=None)(theta)
        return xp.where(along_rows(self.unpenalized, theta), centred, theta)

    def _reported(self, coef: Array, intercept: Array) -> Params:
        return Params(*self.source.to_user(coef, intercept), self.source.reported)

    def as_tree(self, theta: Array) -> Params:
        """With no other leaves, which an optimizer would take for parameters."""
        params = self._reported(*self.design.to_user(theta))
        return replace(params, model=Binary()) if jax.tree.leaves(params.model) else params

    def from_tree(self, tree: Params) -> Array:
        return self.design.to_working(*self.source.from_user(tree.coef, tree.intercept))


class Centring(NamedTuple):
    """Softmax sees only differences between classes: this drops the part common to all."""

    model: Model
    rows: Array | None
    """If not all, the rows of `theta` in which that part is free."""
    movable: Array | None = None
    """If not all, the entries that take part. The others become 0."""

    def __call__(self, theta: Array) -> Array:
        if not self.model.coupled:
            return theta
        if self.movable is None:
            common = xp.class_mean(theta)
        else:
            theta, share = xp.where(self.movable, theta, 0), xp.class_mean(1.0 * self.movable)
            common = self.movable * divide(xp.class_mean(theta), share)
        return theta - (common if self.rows is None else self.rows[:, None] * common)


def _square_sums(pilot: Dense, weights: Array) -> Found:
    squares = xp.minimum(pilot.working(pilot.X) ** 2, 1e30)  # finite, even beside a weight of 0
    return Found(sums=(weights.sum(), xp.einsum("i,ij", weights, squares)))


@row_map
def _in_float64(tree: Any) -> Any:
    return jax.tree.map(lambda a: a.astype(float) if a.dtype == np.float32 else a, tree)


_multiply = cheap_row_map(lambda a, b: a * b)
_class_column = row_map(lambda model, a, c: model.targets(a)[:, c])


@kernel
def _hessian(model: Model, matrix: Dense, basis: Any, factors: tuple[Array, Any]) -> Found:
    def of_block(block: Array, weights: Array, own: Array) -> Array:
        block = block if basis is None else xp.matmul(block, basis)

        def against(one_class: Array) -> Array:
            response = weights[:, None] * model.hessian_times(own, one_class)
            return xp.cross(block, response[:, :, None] * block[:, None, :])

        return lax.map(against, jnp.eye(own.shape[1]))

    if model.coupled:
        return Found(sums=matrix.total(of_block, *factors))
    return Found(sums=matrix.gram(factors[0], basis)[None, :, None])


@kernel
def _evaluate(model: Model, sums: Static, matrix: Dense, rows: Rows, theta: Array) -> Found:
    wanted = sums.value
    z, gradient, value = matrix.sweep(theta, partial(slopes_and_loss, model), *rows)
    curvature = curvature_of_rows(model, row_logits(model, z, rows), rows, "steering_curvature")
    hessian = _hessian(model, matrix, None, curvature.factors).sums if wanted == "hessian" else None
    moments = matrix.moments(curvature.variance) if hessian is None else None
    return Found(
        z, (value, gradient, CurvatureSums(curvature.variance.sum(axis=0), hessian, moments))
    )
