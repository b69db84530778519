"""Softmax sees only differences between classes, so a move that all of them share is flat.

Steps and parameters are centred to drop that move. A Hessian is *pinned*, by a curvature along it,
so that it can be factored.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit._src.numerics.arrays import class_mean, cross, diagonal_of, divide
from jaxlogit._src.problem.models.base import Model


class Centring(NamedTuple):
    """Drops the part of `theta` that is common to all classes, where the loss cannot see it."""

    model: Model
    rows: Array | None
    """The rows of `theta` in which the common part is free, or None for all."""
    movable: Array | None = None
    """The entries that take part, or None for all. The others become 0."""

    @property
    def applies(self) -> bool:
        return self.model._coupled or self.rows is not None

    def __call__(self, theta: Array) -> Array:
        if not self.applies:
            return theta
        if self.movable is None:
            common = class_mean(theta)
        else:
            theta, share = jnp.where(self.movable, theta, 0), class_mean(1.0 * self.movable)
            common = self.movable * divide(class_mean(theta), share)
        return theta - (common if self.rows is None else self.rows[:, None] * common)

    def of_intercept(self, intercept: Array) -> Array:
        """The user's intercept, which has taken up the columns' shifts, centred again."""
        if self.model._coupled:
            return intercept - intercept.mean()
        return intercept if self.rows is None else intercept - self.rows[0] * intercept.mean()


def pins_for(model: Model, matrix: Array, kept: Array | None = None) -> Array | None:
    """Pin each row whose classes are all `kept` at its least curvature, so that all keep digits."""
    if not model._coupled:
        return None
    shape = len(matrix) // model.logit_shape[0], *model.logit_shape
    return least_curvatures(matrix, jnp.ones(shape, bool) if kept is None else kept)


def least_curvatures(matrix: Array, kept: Array) -> Array:
    diagonal = diagonal_of(matrix).reshape(kept.shape)
    least = jnp.where(diagonal > 0, diagonal, np.inf).min(axis=1)
    return jnp.where((least < np.inf) & kept.all(axis=1), least, 0)


def pinned(matrix: Array, pins: Array | None, basis: Array | None = None) -> Array:
    """Add a curvature of `pins` along the move, in each row, that all classes share."""
    if pins is None:
        return matrix
    vectors = jnp.eye(len(matrix)) if basis is None else basis
    common = vectors.reshape(len(pins), -1, len(matrix)).sum(axis=1)
    return matrix + cross(common, pins[:, None] * common) * (len(pins) / len(matrix))
