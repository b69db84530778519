"""A user's model with `k` logits a row, as the solvers see it. All follows from its loss alone."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlogit._src.numerics.arrays import along_rows, arbitrary, by_row, divide
from jaxlogit._src.problem.models import links
from jaxlogit._src.problem.models.base import Model
from jaxlogit._src.problem.models.logistic import Softmax

_SHIFT_ROUNDING = 1e-5
"""A row's slopes sum to zero if within this share. Float32 loses a fifth of it at logits of 30."""
_LONGEST_MOVE = 1 / 8
"""A logit that moves this far changes no probability by more than 30%, however small it is."""


class _Hessians(NamedTuple):
    """The rows' Hessians, held as the point to differentiate at, so none takes `k * k` cells."""

    z: Array
    y: Array
    diagonal: Array
    added: Array
    """What has been added to the diagonal. `diagonal` includes it."""


@dataclass(frozen=True, repr=False)
class SeveralLogits(Model):
    own: Model = field(metadata={"static": False})
    whole_labels: bool
    """Whether `y` came as one integer a row, which is then how the user's methods get it."""

    _elementwise, _has_row_hessians, _supports = False, False, ("rows", "rates")

    def __repr__(self) -> str:
        return repr(self.own)

    @property
    def logit_shape(self) -> tuple[int, ...]:
        return self.own.logit_shape

    @property
    def _reported(self) -> Model:
        return self.own._reported

    @property
    def _can_be_scored_by_class(self) -> bool:
        # Otherwise `y` may be reals, or several labels a row.
        return self.whole_labels or self.own._has_classes

    def _given(self, y: Array) -> Array:
        return jnp.asarray(y).astype(int) if self.whole_labels else y

    def loss(self, z: Array, y: Array) -> Array:
        return self.own.loss(z, self.own._targets(self._given(y)))

    def mean(self, z: Array) -> Array:
        return self.own.mean(z)

    def predict(self, z: Array, threshold: Array) -> Array:
        return self.mean(z).argmax(axis=-1)

    def _exact_labels(self, y: Array, is_half: bool = False) -> Array:
        return self.own._exact_labels(y, is_half)

    def _class_targets(self, y: Array) -> Array:
        return Softmax(*self.logit_shape)._targets(y)

    def valid_labels(self, y: Array) -> Array:
        finite = ~by_row(~(abs(y) < np.inf))
        if type(self.own).valid_labels is not Model.valid_labels:
            return finite & self.own.valid_labels(self._given(y))
        if y.ndim == 2:
            return finite
        in_range = Softmax(*self.logit_shape).valid_labels(y)
        if self.whole_labels:
            return in_range
        # Class numbers that were read as floats show by a loss of the logits' differences.
        are_classes = (~finite | (y == y.round())).all() & self._summarize(y, 1.0 * in_range)
        return jnp.where(are_classes, in_range, finite)

    def describe_labels(self) -> str:
        if type(self.own).valid_labels is not Model.valid_labels:
            return super().describe_labels()
        return (
            "whole numbers as the class numbers 0 to k - 1. Number the labels with "
            "`jaxlogit.encode_labels`, or for other numbers override `valid_labels`."
        )

    def _summarize(self, y: Array, shares: Array) -> Array:
        """Whether the loss stays the same when all of a row's logits move alike."""
        model, y, shares = lax.stop_gradient((self, y, shares))
        spread = jnp.broadcast_to(arbitrary(self.logit_shape), (len(y), *self.logit_shape))

        def is_flat(shift: Array) -> Array:
            slopes = jnp.where(shares[:, None] > 0, model.slope(spread + shift, y), 0)
            return jnp.abs(slopes.sum(axis=1)).sum() < _SHIFT_ROUNDING * jnp.abs(slopes).sum()

        return lax.map(is_flat, jnp.array([-30.0, 0.0, 30.0])).all()

    def _response(self, z: Array, y: Array, dz: Array) -> Array:
        return jax.jvp(lambda z: self.slope(z, y), (z,), (jnp.broadcast_to(dz, z.shape),))[1]

    def _diagonal_and_rest(self, z: Array, y: Array) -> tuple[Array, Array]:
        """The diagonal of each row's Hessian, and the absolute sums of the off-diagonal entries."""

        def of_column(unit: Array) -> tuple[Array, Array]:
            column = self._response(z, y, unit)
            return (unit * column).sum(axis=1), jnp.abs((1 - unit) * column).sum(axis=1)

        diagonal, rest = lax.map(of_column, jnp.eye(z.shape[1], dtype=z.dtype))
        return diagonal.T, rest.T

    def _curvature(self, z: Array, y: Array) -> _Hessians:
        return _Hessians(z, y, self._diagonal_and_rest(z, y)[0], jnp.zeros_like(z))

    def _positive_curvature(self, z: Array, y: Array) -> _Hessians:
        """Make the Hessians diagonally dominant, so semi-definite, as a cross-entropy's are."""
        diagonal, rest = self._diagonal_and_rest(z, y)
        least = jnp.maximum(rest, self._least_curvature(z, y))
        added = jnp.maximum(least - diagonal, 0)
        return _Hessians(z, y, diagonal + added, added)

    def _hessian_times(self, curvature: _Hessians | Array, dz: Array) -> Array:
        if not isinstance(curvature, _Hessians):
            return Softmax(*self.logit_shape)._hessian_times(curvature, dz)
        return self._response(curvature.z, curvature.y, dz) + curvature.added * dz

    def _variance(self, curvature: _Hessians | Array) -> Array:
        if not isinstance(curvature, _Hessians):
            return Softmax(*self.logit_shape)._variance(curvature)
        return curvature.diagonal

    def _limit_move(self, z: Array, y: Array, dz: Array) -> Array:
        dz = jnp.clip(dz, -_LONGEST_MOVE, _LONGEST_MOVE)
        length = by_row(jnp.abs(dz))
        line = _Line(self, z, divide(dz, length[:, None]))
        return line._limit_move(jnp.zeros_like(length), y, length)[:, None] * line.direction

    # Separation is tested as for softmax, which suits a loss of the logits' differences.

    def _may_separate(self, summary: Array) -> Array:
        return summary

    def _recession(self, y: Array) -> Array:
        """The classes towards which a row's loss falls for ever; or all, if it does not."""
        own = self._class_targets(y) > 0
        line = _Line(self, jnp.zeros(own.shape), 1.0 * own)
        near, middle, far = (line.loss(jnp.full(len(y), t), y) for t in (2.0, 4.0, 1e4))
        falls = (middle < near) & ~(far > middle)
        return 1.0 * (own | ~falls[:, None])

    def _margins(self, z: Array, y: Array) -> Array:
        return Softmax(*self.logit_shape)._margins(z, self._recession(y))

    def _certainty(self, z: Array, y: Array) -> Array:
        return self._margins(z, y)

    def _held_curvature(self, z: Array, y: Array) -> Array:
        return links.softmax(z)


SeveralLogits._is_built_in = False


@dataclass(frozen=True)
class _Line(Model):
    """Each row's loss along a direction of its own, as a model with one logit."""

    model: Model
    origin: Array
    direction: Array

    def loss(self, z: Array, y: Array) -> Array:
        return self.model.loss(self.origin + along_rows(z, self.direction) * self.direction, y)
