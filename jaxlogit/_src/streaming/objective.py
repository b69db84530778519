"""The objective of a stream: each evaluation, and each product with the Hessian, is one pass."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.basics import models
from jaxlogit._src.basics.arrays import along_rows, cross, matmul
from jaxlogit._src.basics.models import Softmax
from jaxlogit._src.host.reporting import is_concrete
from jaxlogit._src.problem.objective import Hessian, Objective, Point
from jaxlogit._src.streaming.blocks import Blocks, Totals, block_kernel

_MAX_HESSIAN_ENTRIES = 2**20


@dataclass(frozen=True)
class StreamObjective(Objective):
    """Its `targets` and `weights` are a summary of the labels, and its design holds no rows.

    In place of logits, a point carries what its pass saw of the curvature: `hessian_matrices`
    where the parameters are few, and otherwise the columns' moments under the rows' variances.
    """

    blocks: Blocks
    shares: Array

    def over_rows(self, kernel: Callable[..., Totals], *args: Any) -> Totals:
        return self.blocks.reduce(lambda block: kernel(self.model, self.design, block, *args))

    def evaluate(self, theta: Array) -> Point:
        value, gradient, curvature = self.over_rows(_evaluate, theta).sums
        gradient += jax.grad(self.penalty.ridge)(theta)
        return Point(theta, value + self.penalty.value(theta), gradient, curvature)

    def hessian(self, point: Point) -> Hessian:
        def times(direction: Array) -> tuple[Array, None]:
            if not is_concrete(direction):
                return direction, None  # only the result's shape is being asked for
            product = self.over_rows(_hessian_times, point.theta, direction).sums
            return product + self.penalty.hessian_times(direction), None

        return times

    def hessian_in(self, basis: Array, point: Point) -> Array:
        return self.over_rows(_hessian_in, point.theta, basis).sums

    def class_shares(self) -> Array:
        return self.shares


def has_few_parameters(objective: Objective) -> bool:
    coupled = objective.size if isinstance(objective.model, Softmax) else objective.design.width
    return objective.size * coupled <= _MAX_HESSIAN_ENTRIES


def hessian_matrices(objective: Objective, curvature: Array, basis: Array | None) -> Array:
    """The Hessian for the columns `A @ basis`, as `(groups, classes, width, classes, width)`.

    Softmax has one group of all its classes. Otherwise each class is a group of its own.
    """
    design, model = objective.design, objective.model
    if not isinstance(model, Softmax):
        variance = objective.variance(curvature).reshape(len(curvature), -1)
        return lax.map(lambda v: design.gram(v, basis), variance.T)[:, None, :, None]

    def against(one_class: Array) -> Array:
        def kernel(block: Array, pull: Array) -> Array:
            block = block if basis is None else matmul(block, basis)
            return cross(block, pull[:, :, None] * block[:, None, :])

        pull = models.row_hessian_times(model, curvature, one_class)
        return design.total(kernel, along_rows(objective.weights, pull) * pull)

    return lax.map(against, jnp.eye(model.k))[None]


def row_curvature(objective: Objective, theta: Array) -> Array:
    return models.row_curvature(objective.model, objective.design.times(theta))


@block_kernel
def _evaluate(objective: Objective, theta: Array) -> Totals:
    point = objective.evaluate(theta)
    curvature = objective.curvature_at(point)
    seen: Any
    if has_few_parameters(objective):
        seen = hessian_matrices(objective, curvature, None)
    else:
        seen = objective.design.moments(objective.variance(curvature))
    return Totals((point.value, point.gradient, seen))


@block_kernel
def _hessian_times(objective: Objective, theta: Array, direction: Array) -> Totals:
    return Totals(objective.hessian_times(row_curvature(objective, theta), direction)[0])


@block_kernel
def _hessian_in(objective: Objective, theta: Array, basis: Array) -> Totals:
    return Totals(hessian_matrices(objective, row_curvature(objective, theta), basis))
