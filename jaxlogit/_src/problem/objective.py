"""Design, model and penalty as one problem over working parameters `theta`.

`theta` has one row for each column of the design, and one column for each softmax class.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit._src.basics import models
from jaxlogit._src.basics.arrays import along_rows, cross, inner
from jaxlogit._src.basics.models import Linear, Model, Softmax
from jaxlogit._src.basics.types import Params
from jaxlogit._src.design import Design
from jaxlogit._src.problem.penalties import Penalty

Hessian = Callable[[Array], tuple[Array, Any]]
"""From a direction to the Hessian times it, and how it moves the logits."""


class Point(NamedTuple):
    """Parameters, and what one pass over the data tells of them."""

    theta: Array
    value: Array
    gradient: Array
    """Of the smooth part: it leaves out L1."""
    logits: Any = None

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
    targets: Array
    weights: Array
    """They sum to 1."""
    offset: Array | None
    penalty: Penalty
    model: Model = field(metadata={"static": True})

    convex = True

    @property
    def can_separate(self) -> bool:
        """Whether this kind of objective can lack a finite optimum."""
        return not isinstance(self.model, Linear)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.design.width, *models.class_shape(self.model))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def evaluate(self, theta: Array) -> Point:
        def respond(z: Array, weights: Array, y: Array, offset: Any) -> tuple[Array, Array]:
            def mean_loss(z: Array) -> Array:
                return inner(weights, models.row_loss(self.model, models.add_offset(z, offset), y))

            value, slope = jax.value_and_grad(mean_loss)(z)
            return slope, value

        z, gradient, value = self.design.sweep(
            theta, respond, self.weights, self.targets, self.offset
        )
        gradient += jax.grad(self.penalty.ridge)(theta)
        return Point(
            theta, value + self.penalty.value(theta), gradient, models.add_offset(z, self.offset)
        )

    def curvature_at(self, point: Point) -> Array:
        return models.row_curvature(self.model, point.logits)

    def variance(self, curvature: Array) -> Array:
        """Each row's weighted curvature, class by class."""
        return along_rows(self.weights, curvature) * models.row_variance(self.model, curvature)

    def hessian_times(self, curvature: Array, direction: Array) -> tuple[Array, Array]:
        """The Hessian times `direction`, and how `direction` moves the logits."""

        def respond(dz: Array, weights: Array, curvature: Array) -> tuple[Array, None]:
            pull = models.row_hessian_times(self.model, curvature, dz)
            return along_rows(weights, dz) * pull, None

        dz, product, _ = self.design.sweep(direction, respond, self.weights, curvature)
        return product + self.penalty.hessian_times(direction), dz

    def hessian(self, point: Point) -> Hessian:
        return partial(self.hessian_times, self.curvature_at(point))

    def residual(self, point: Point) -> tuple[Array, Array | None]:
        """The gradient that is zero at the optimum, and under L1 or bounds, what is open."""
        if self.penalty.smooth:
            return self.centre(point.gradient), None
        face = self.penalty.face(point.theta, point.gradient)
        return face.open * self.centre(point.gradient + face.slope), face.open

    def centre(self, theta: Array) -> Array:
        """Softmax sees only differences between classes: drop the part common to all."""
        if not isinstance(self.model, Softmax):
            return theta
        common = theta.mean(axis=-1, keepdims=True)
        return theta - (common if self.penalty.smooth else self.penalty.plain[:, None] * common)

    def take(self, rows: Any, weights: Array) -> "Objective":
        """The same objective over some rows, under new weights."""
        targets, offset = jax.tree.map(
            lambda a: a.at[rows].get(mode="promise_in_bounds"), (self.targets, self.offset)
        )
        design = self.design.take(rows)
        return replace(self, design=design, targets=targets, weights=weights, offset=offset)

    def class_shares(self) -> Array:
        """The weighted share of each class, with a binary target counted as two classes."""
        if isinstance(self.model, Softmax):
            return cross(self.weights, self.targets)
        return jnp.stack([inner(self.weights, y) for y in (1 - self.targets, self.targets)])

    def class_targets(self) -> Array:
        if isinstance(self.model, Softmax):
            return self.targets
        return jnp.stack([1 - self.targets, self.targets], axis=-1)

    def has_empty_class(self) -> Array:
        """Whether an intercept has no finite optimum."""
        if not self.can_separate or not self.design.intercept:
            return jnp.zeros((), bool)
        return jnp.any(self.class_shares() == 0)

    def base_rate(self) -> Array:
        """The best parameters that use no feature, if there is no offset."""
        theta = jnp.zeros(self.shape, self.weights.dtype)
        if not self.design.intercept:
            return theta
        if isinstance(self.model, Linear):
            level = inner(self.weights, self.targets)
        else:
            # The floor puts an empty class within any tolerance of its limit at once.
            level = jnp.log(jnp.maximum(self.class_shares(), 1e-15))
            level = level if isinstance(self.model, Softmax) else level[1] - level[0]
        if self.offset is not None:
            level -= jnp.sum(along_rows(self.weights, self.offset) * self.offset, axis=0)
        return self.centre(theta.at[0].set(level))

    def params(self, theta: Array) -> Params:
        """The user's parameters, with softmax classes centred where that changes nothing."""
        free = along_rows(self.penalty.unpenalized, theta)
        coef, intercept = self.design.to_user(jnp.where(free, self.centre(theta), theta))
        if isinstance(self.model, Softmax):
            intercept -= intercept.mean()
        return Params(coef, intercept, self.model)

    def as_tree(self, theta: Array) -> Params:
        return Params(*self.design.to_user(theta), self.model)

    def from_tree(self, tree: Params) -> Array:
        return self.design.to_working(tree.coef, tree.intercept)
