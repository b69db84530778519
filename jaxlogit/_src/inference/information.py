"""The Fisher information, held as a factor of its inverse.

Here the parameters are one flat vector: each column of the design in turn, and within it each
softmax class but class 0. The information is never formed in those coordinates, since float32
would lose twice the digits that the columns' correlation costs.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.basics import models
from jaxlogit._src.basics.arrays import cross, epsilon, matmul
from jaxlogit._src.basics.models import Model
from jaxlogit._src.design import Design
from jaxlogit._src.design.whitening import inverse_factor, whiten
from jaxlogit._src.inference.aliasing import unused
from jaxlogit._src.problem.objective import Objective

_ROWS_AT_ONCE = 256


class Information(NamedTuple):
    """What the data says about the parameters near `theta`."""

    objective: Objective
    theta: Array
    logits: Array
    factor: Array
    """`factor @ factor.T` inverts the Hessian of the mean loss."""
    aliased: Array
    """For each column of the design."""
    flat: Array
    """Rows that are directions, in general position, along which the loss has no curvature."""

    def undetermined(self, jacobian: Array) -> Array:
        """Which of some quantities, given by their gradients, change along a flat direction."""
        change = jnp.abs(matmul(jacobian, self.flat.T))
        rounding = resolution(change) * jnp.abs(self.flat).max(axis=1)
        return jnp.any(change > jnp.abs(jacobian).sum(axis=1, keepdims=True) * rounding, axis=1)


def resolution(like: Array) -> float:
    """The share of a flat direction's largest entry below which another entry is rounding."""
    return epsilon(like) ** 0.6


def free_classes(per_class: Array) -> Array:
    """A slope or a gradient as a matrix, with a column for each class that has parameters."""
    return per_class[:, None] if per_class.ndim == 1 else per_class[:, 1:]


def against_class_0(theta: Array) -> Array:
    return theta if theta.ndim == 1 else theta[:, 1:] - theta[:, :1]


def unflatten(vector: Array, objective: Objective) -> Array:
    """A flat vector in the shape of the objective's `theta`."""
    if len(objective.shape) == 1:
        return vector
    return jnp.pad(vector.reshape(objective.design.width, -1), ((0, 0), (1, 0)))


def newton_step(objective: Objective, factor: Array, gradient: Array) -> Array:
    return unflatten(matmul(factor, cross(factor, free_classes(gradient).ravel())), objective)


def row_slopes(model: Model, logits: Array, targets: Array) -> Array:
    return jax.grad(lambda z: models.row_loss(model, z, targets).sum())(logits)


def row_scores(block: Array, slopes: Array, basis: Array) -> Array:
    """Each row's gradient along the columns of `basis`, from `free_classes` of its slope."""
    return matmul((block[:, :, None] * slopes[:, None, :]).reshape(len(block), -1), basis)


@dataclass(frozen=True)
class _SoftmaxRows:
    """Stands in for a `Design` whose Gram matrix is the softmax information."""

    objective: Objective
    logits: Array

    @property
    def width(self) -> int:
        return self.objective.size - self.objective.design.width

    def gram(self, weights: Array, basis: Array) -> Array:
        """The score's expected square. Unlike the Hessian's two terms, it cancels nothing."""
        model = self.objective.model

        def kernel(block: Array, weights: Array, z: Array) -> Array:
            def add_label(total: Array, label: tuple[Array, Array]) -> tuple[Array, None]:
                indicator, chance = label
                scores = row_scores(block, free_classes(row_slopes(model, z, indicator)), basis)
                return total + cross(scores * (weights * chance)[:, None], scores), None

            labels = jnp.eye(z.shape[1], dtype=z.dtype), models.row_curvature(model, z).T
            return lax.scan(add_label, jnp.zeros_like(basis), labels)[0]

        return self.objective.design.total(kernel, weights, self.logits)


def _weighted_rows(objective: Objective, logits: Array) -> tuple[Design, Array]:
    if logits.ndim == 2:
        return cast(Design, _SoftmaxRows(objective, logits)), objective.weights
    return objective.design, objective.variance(models.row_curvature(objective.model, logits))


def rough_factor(objective: Objective, logits: Array) -> Array:
    """Right to a few percent, with a zero column for each parameter that adds no curvature."""
    rows, weights = _weighted_rows(objective, logits)
    return whiten(rows, weights, jnp.zeros(rows.width, weights.dtype))


def refined_factor(objective: Objective, logits: Array, rough: Array) -> Array:
    """Right to the dtype's precision, and differentiable."""
    rows, weights = _weighted_rows(objective, logits)
    return matmul(rough, inverse_factor(rows.gram(weights, rough) + jnp.diag(unused(rough)), 0)[0])


def row_matrices(objective: Objective, logits: Array, factor: Array) -> tuple[Array, Array]:
    """For each row, over the free classes: its logits' covariance, and its loss's Hessian."""
    design, model = objective.design, objective.model
    by_column = factor.reshape(design.width, -1)

    def covariance(row: Array) -> Array:
        root = matmul(row, by_column).reshape(-1, len(factor))
        return matmul(root, root.T)

    def kernel(block: Array, _: Array) -> tuple[Array, Any]:
        if logits.ndim == 1:
            return jnp.sum(matmul(block, factor) ** 2, axis=1)[:, None, None], None
        return lax.map(covariance, block, batch_size=_ROWS_AT_ONCE), None

    curvature = models.row_curvature(model, logits)
    moves = jnp.ones(1) if logits.ndim == 1 else jnp.eye(logits.shape[1])[1:]
    hessians = jax.vmap(
        lambda dz: free_classes(models.row_hessian_times(model, curvature, dz)), out_axes=2
    )(moves)
    return design.scan(kernel, objective.weights)[0], hessians
