"""Design, model and penalty as one problem over working parameters `theta`.

`theta` has one row for each column of the design, and one column for each softmax class.
"""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from operator import itemgetter
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from jaxlogit._src.basics.arrays import along_rows, divide
from jaxlogit._src.basics.linear_cg import Operator
from jaxlogit._src.basics.links import across_classes
from jaxlogit._src.basics.models import Model
from jaxlogit._src.basics.types import Params
from jaxlogit._src.design.dense import Dense
from jaxlogit._src.design.design import take_rows
from jaxlogit._src.design.staging import pilot_rows
from jaxlogit._src.execution import plan
from jaxlogit._src.execution.control import lane_count
from jaxlogit._src.execution.kernels import Found, cheap_row_map, in_numpy, kernel, row_map
from jaxlogit._src.execution.namespace import xp
from jaxlogit._src.execution.programs import Static
from jaxlogit._src.problem.penalties import ElasticNet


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


class Rows(NamedTuple):
    """What each row has beside its features."""

    weights: Any
    """They sum to 1."""
    y: Any
    offset: Any


class Tally(NamedTuple):
    """All that the steering needs to know of the `Rows`."""

    valid: Array
    weight: Array
    """The total, before the weights were scaled."""
    concentration: Array
    """The sum of the squared weights: 1 over the effective number of rows."""
    labels: Array
    """The model's summary."""
    mean_offset: Array | None


class Curvature(NamedTuple):
    """The rows' weighted Hessians in logit space."""

    variance: Array
    """Their diagonals."""
    total: Array
    """Their traces."""
    factors: tuple[Array, Array | None]
    """A weight and, if the classes are coupled, the model's own `curvature`."""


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

    convex = True

    @property
    def can_separate(self) -> bool:
        """Whether this kind of objective can lack a finite optimum."""
        return self.model.has_classes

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
        if lanes_share_X or not matrix.has_blocks:
            return plan.MATRIX_FREE
        return plan.default_method(design.n_rows, design.width, self.size, matrix.can_take_rows)

    def takes_newton_steps(self, lanes_share_X: bool) -> bool:
        return not self.penalty.smooth or self.default_method(lanes_share_X).hessian == "factored"

    def can_factor_hessian(self, has_lanes: bool) -> bool:
        by_gram = self.design.matrix.has_blocks and not self.model.coupled
        return plan.can_factor_hessian(self.work, self.size, by_gram, has_lanes)

    def in_float64(self) -> "Objective":
        """Under x64, the same problem with its rows in that dtype."""
        matrix, rows = _in_float64((self.design.matrix, self.rows))
        return replace(self, design=replace(self.design, matrix=matrix), rows=rows)

    def on_tensor_cores(self) -> "Objective | None":
        """The same problem with quicker and rougher products, where those pay."""
        matrix, lanes = self.design.matrix, lane_count()
        if not (matrix.has_blocks and self.convex and self.penalty.smooth):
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
        applies = xp.on_host and self.design.matrix.has_blocks and self.convex
        return replace(self, sums="hessian") if cheap and applies else self

    def evaluate(self, theta: Array) -> Point:
        theta, design, sums = xp.rounded(theta), self.design, None
        if self.sums is None:
            z, gradient, value = design.sweep(theta, Partial(_loss, self.model), *self.rows)
        else:
            how = Static((self.model, self.sums))
            z, (value, gradient, sums), _ = _evaluate(
                how, design.matrix, self.rows, design.widen(theta)
            )
            gradient = design.trim(gradient)
            if sums.hessian is not None:
                sums = CurvatureSums(sums.variance, design.trim(sums.hessian, 1, 3), None)
        gradient = gradient + self.penalty.hessian_times(theta)
        return Point(theta, value + self.penalty.value(theta), gradient, z, sums)

    def logits(self, point: Point) -> Array:
        return add_offset(point.product, self.rows.offset)

    def logits_at(self, theta: Array) -> Array:
        return add_offset(self.design.times(theta), self.rows.offset)

    def pack(self, flags: Any) -> Any:
        """A flag for each logit, in a form that a loop can carry."""
        return flags

    def unpack(self, packed: Any) -> Any:
        return packed

    def curvature_at(self, point: Point) -> Curvature:
        return self.curvature_of(self.logits(point))

    def curvature_of(self, logits: Array) -> Curvature:
        return curvature_of_rows(self.model, logits, self.rows)

    def data_hessian_times(self, curvature: Curvature, direction: Array) -> Array:
        """Without the penalty's part."""
        return self.design.sweep(
            direction, Partial(respond_to_move, self.model), *curvature.factors
        )[1]

    def hessian(self, point: Point, curvature: Curvature | None = None) -> Operator:
        if self.penalty.smooth or self.sums != "hessian":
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
        return self.penalty.hessian_times(direction)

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
        restricted = self.model.coupled and not self.penalty.smooth
        return Centring(self.model, self.penalty.plain if restricted else None)

    def take(self, rows: Array, factors: Array) -> "Objective":
        """The same objective over some rows, with their weights multiplied by `factors`."""
        weights, y, offset = (take_rows(a, rows) for a in self.rows)
        taken = Rows(_multiply(weights, factors), y, offset)
        return replace(self, design=self.design.take(rows), rows=taken)

    def of_class(self, c: Array) -> "Objective":
        """One of the problems that a model with `per_class` consists of."""
        y = _class_column(self.model, self.rows.y, c)
        offset, tally = self.rows.offset, self.tally
        if offset is not None:
            offset = _class_column(self.model, offset, c)
            tally = tally._replace(mean_offset=xp.pick(tally.mean_offset, c))
        tally = tally._replace(labels=xp.pick(tally.labels, c))
        rows = Rows(self.rows.weights, y, offset)
        sample = self.sample and self.sample.of_class(c)
        return replace(self, rows=rows, tally=tally, model=self.model.per_class, sample=sample)

    def has_empty_class(self) -> Any:
        """Whether an intercept has no finite optimum."""
        if not self.can_separate or not self.design.intercept:
            return np.False_
        return (self.tally.labels == 0).any()

    def base_rate(self) -> Array:
        """The best parameters that use no feature, if there is no offset."""
        theta = xp.zeros(self.shape)
        if not self.design.intercept:
            return theta
        level = self.model.start(self.tally.labels)
        if self.tally.mean_offset is not None:
            level = level - self.tally.mean_offset
        return self.centre(xp.concatenate([level[None], theta[1:]]))

    def params(self, theta: Array) -> Params:
        """The user's parameters, with softmax classes centred where that changes nothing."""
        if not self.model.coupled:
            return self.as_tree(theta)
        coef, intercept = self.design.to_user(self._centred_where_free(theta))
        return Params(coef, intercept - intercept.mean(), self.model)

    def rounded_params(self, theta: Array) -> tuple[Params, Array]:
        """`params` as a fit returns them, and the most that an intercept loses by rounding."""
        less: Any = 0.0
        if self.model.coupled:
            theta = xp.rounded(self._centred_where_free(theta))
            less = self.design.to_user(theta)[1].mean()
        intercept, error = self.design.rounded_intercept(theta, less)
        return Params(self.design.to_user(theta)[0], intercept, self.model), error.max()

    def _centred_where_free(self, theta: Array) -> Array:
        free = along_rows(self.penalty.unpenalized, theta)
        return xp.where(free, self.centre(theta), theta)

    def as_tree(self, theta: Array) -> Params:
        coef, intercept = self.design.to_user(theta)
        return Params(coef, intercept, self.model)

    def from_tree(self, tree: Params) -> Array:
        return self.design.to_working(tree.coef, tree.intercept)


class Centring(NamedTuple):
    """Softmax sees only differences between classes: this drops the part common to all."""

    model: Model
    rows: Array | None
    """If not all, the rows of `theta` in which that part is free."""

    def __call__(self, theta: Array) -> Array:
        if not self.model.coupled:
            return theta
        common = xp.class_mean(theta)
        return theta - (common if self.rows is None else self.rows[:, None] * common)


def _square_sums(pilot: Dense, weights: Array) -> Found:
    squares = xp.minimum(pilot.working(pilot.X) ** 2, 1e30)  # finite, even beside a weight of 0
    return Found(sums=(weights.sum(), xp.einsum("i,ij", weights, squares)))


_add, _multiply = cheap_row_map(lambda a, b: a + b), cheap_row_map(lambda a, b: a * b)


def add_offset(z: Array, offset: Array | None) -> Array:
    return z if offset is None else _add(z, offset)


def _loss(model: Model, z: Array, weights: Array, y: Array, offset: Any) -> tuple[Array, Array]:
    def mean_loss(z: Array) -> Array:
        return jnp.sum(weights * model.loss(add_offset(z, offset), model.targets(y)))

    value, slope = jax.value_and_grad(mean_loss)(z)
    return slope, value


def respond_to_move(model: Model, dz: Array, weights: Array, own: Any) -> tuple[Array, None]:
    """How the weighted slopes follow a move of the logits, from a `Curvature`'s `factors`."""
    return along_rows(weights, dz) * (dz if own is None else model.hessian_times(own, dz)), None


def curvature_of_rows(model: Model, z: Array, rows: Rows) -> Curvature:
    found = _row_curvatures(model, z, rows.weights, rows.y)
    if model.coupled:
        return Curvature(found[0], found[1], (rows.weights, found[2]))
    return Curvature(found, found, (found, None))


@row_map
def _row_curvatures(model: Model, z: Array, weights: Array, y: Array) -> Any:
    own = model.curvature(z, model.targets(y))
    variance = along_rows(weights, z) * model.variance(own)
    return (variance, across_classes(jnp.add, variance)[:, 0], own) if model.coupled else variance


@row_map
def _in_float64(tree: Any) -> Any:
    return jax.tree.map(lambda a: a.astype(float) if a.dtype == np.float32 else a, tree)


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
def _evaluate(how: Static, matrix: Dense, rows: Rows, theta: Array) -> Found:
    model, wanted = how.value
    z, gradient, value = matrix.sweep(theta, partial(_loss, model), *rows)
    curvature = curvature_of_rows(model, add_offset(z, rows.offset), rows)
    hessian = _hessian(model, matrix, None, curvature.factors).sums if wanted == "hessian" else None
    moments = matrix.moments(curvature.variance) if hessian is None else None
    return Found(
        z, (value, gradient, CurvatureSums(curvature.variance.sum(axis=0), hessian, moments))
    )
