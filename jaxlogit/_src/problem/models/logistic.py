"""The logistic models and least squares, for which the bound on the gap has a closed form."""

import operator
from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlogit._src.limits import MAX_CLASSES, check_size
from jaxlogit._src.numerics.arrays import cross, library_of, weight_by_class
from jaxlogit._src.numerics.matrices.dense import Dense
from jaxlogit._src.problem.models import links
from jaxlogit._src.problem.models.base import Bernoulli, Classifier, Model, divergence

_ROUNDING, _HALF_ROUNDING = 1e-4, 2.0**-6
"""How far the sum of a row of soft labels may be from 1.

The first is float32's rounding over a thousand classes, the second two last digits of bfloat16.
"""


class _Logistic(Bernoulli):
    _logistic, _overflows, _starts_at_optimum, _ratio = True, False, True, "odds_ratio"

    def log_probabilities(self, z: Array) -> Array:
        return -links.binary_cross_entropy(z, 1.0)

    def mean(self, z: Array) -> Array:
        return links.sigmoid(z) if self._has_threshold else jnp.exp(self.log_probabilities(z))

    def _limit_move(self, z: Array, y: Array, dz: Array) -> Array:
        return jnp.clip(dz, -0.5 / links.sigmoid(-z), 0.5 / links.sigmoid(z))

    def _certainty(self, z: Array, y: Array) -> Array:
        return self._margins(z, y)


@dataclass(frozen=True)
class Binary(_Logistic):
    """Two classes: `p = sigmoid(logit)`. `y` holds booleans or numbers in [0, 1]."""

    _supports, title = (*Model._supports, "firth"), "Logistic regression"

    def loss(self, z: Array, y: Array) -> Array:
        return links.binary_cross_entropy(z, y)


@dataclass(frozen=True)
class Linear(Model):
    """Linear regression under half the squared error. `y` holds any real numbers."""

    convex, _quadratic, _overflows, _starts_at_optimum = True, True, False, True
    _supports = ("rows", "rates")

    def loss(self, z: Array, y: Array) -> Array:
        return (z - y) ** 2 / 2

    def mean(self, z: Array) -> Array:
        return z

    def _start(self, summary: Array) -> Array:
        return summary[0]

    def _loss_scale(self, summary: Array) -> Array:
        mean, variance = summary[0], summary[1]
        # A constant y has no scale but its size.
        return jnp.where(variance > 0, variance, jnp.where(mean == 0, 1, mean**2))

    def _limit_move(self, z: Array, y: Array, dz: Array) -> Array:
        return dz


@dataclass(frozen=True)
class Multiclass(Classifier):
    """A model whose labels are class numbers."""

    k: int

    _max_classes: ClassVar[int] = MAX_CLASSES

    def __post_init__(self) -> None:
        name = type(self).__name__
        try:
            object.__setattr__(self, "k", operator.index(self.k))
        except TypeError:
            raise TypeError(
                f"{name}(k) takes the number of classes as a Python integer, not {self.k!r}."
            ) from None
        if self.k < 2:
            raise ValueError(f"{name}(k) needs at least 2 classes, not {self.k}.")
        remedy = "Number the labels with `jaxlogit.encode_labels`, and set k to `len(classes)`."
        check_size(self.k, self._max_classes, f"classes for {name}(k)", remedy)

    @property
    def n_classes(self) -> int:
        return self.k

    @property
    def logit_shape(self) -> tuple[int, ...]:
        return (self.k,)

    @property
    def _has_threshold(self) -> bool:
        return False

    def _targets(self, y: Array) -> Array:
        """Class numbers become indicator rows."""
        if y.ndim == 2:
            return y
        # A CPU fuses this with the loss, where it would store a comparison and its conversion.
        xp = library_of(y)
        apart = (y if xp is np else lax.stop_gradient(y))[:, None] - np.arange(
            self.k, dtype=y.dtype
        )
        return xp.maximum(1 - abs(apart), 0)

    def _class_targets(self, y: Array) -> Array:
        return self._targets(y)

    def valid_labels(self, y: Array) -> Array:
        if y.ndim == 1:
            return (y >= 0) & (y < self.k) & (y == y.round())
        return super().valid_labels(y).all(axis=1)

    def _summarize(self, y: Array, shares: Array) -> Array:
        if y.ndim == 2:
            return (shares[:, None] * y).sum(axis=0)
        return weight_by_class(y, shares, self.k)


@dataclass(frozen=True)
class Softmax(Multiclass, _Logistic):
    """`k` exclusive classes: `p = softmax(logits)`.

    `y` holds integers `0..k-1`, or is an `(n, k)` matrix whose rows sum to 1.
    """

    _coupled, _elementwise, title = True, False, "Softmax regression against class 0"

    def loss(self, z: Array, y: Array) -> Array:
        return links.softmax_cross_entropy(z, y)

    def log_probabilities(self, z: Array) -> Array:
        return links.log_softmax(z)

    def _targets(self, y: Array) -> Array:
        if y.ndim == 1 or isinstance(y, np.ndarray):
            return super()._targets(y)
        # Where a row's sum is off by float32's rounding, float64 would find a slope along the
        # flat direction in which all logits move alike, and follow it for ever.
        total = lax.stop_gradient(y.sum(axis=1, keepdims=True))
        return y / jnp.where(abs(total - 1) <= _ROUNDING, total, 1)

    def mean(self, z: Array) -> Array:
        return links.softmax(z)

    def _curvature(self, z: Array, y: Array) -> Array:
        return links.softmax(z)

    def _hessian_times(self, curvature: Array, dz: Array) -> Array:
        return curvature * links.log_softmax_tangent(curvature, dz)

    def _variance(self, curvature: Array) -> Array:
        # The other classes' total has the digits that `1 - p` loses.
        likely = curvature > 0.75
        rest = links.across_classes(jnp.add, jnp.where(likely, 0, curvature))
        return curvature * jnp.where(likely, rest, 1 - curvature)

    def _hessian(self, matrix: Dense, weights: Array, curvature: Array) -> Array:
        def of_block(block: Array, weights: Array, p: Array) -> Array:
            def against(one_class: Array) -> Array:
                response = weights[:, None] * self._hessian_times(p, one_class)
                return cross(block, block[:, :, None] * response[:, None, :])

            return lax.map(against, jnp.eye(self.k)).swapaxes(0, 1)

        return matrix.total(of_block, weights, curvature).reshape(matrix.shape[1] * self.k, -1)

    _held_curvature = _curvature

    def _limit_move(self, z: Array, y: Array, dz: Array) -> Array:
        p = links.softmax(z)
        # Cutting class by class spares the others. It shifts the mean, so it leaves a little room.
        move = links.log_softmax_tangent(p, jnp.maximum(links.log_softmax_tangent(p, dz), -0.4))
        return move / jnp.maximum(-2 * move.min(axis=-1, keepdims=True), 1)

    def valid_labels(self, y: Array) -> Array:
        in_range = super().valid_labels(y)
        if y.ndim == 1:
            return in_range
        return in_range & (abs(y.sum(axis=1) - 1) <= _ROUNDING)

    def _exact_labels(self, y: Array, is_half: bool = False) -> Array:
        if y.ndim == 1:
            return y
        xp = library_of(y)
        fixed = y if xp is np else lax.stop_gradient(y)
        # Labels that have since been widened still lack float32's last 13 bits.
        coarse = is_half | (fixed.astype(np.float32).view(np.int32) & 0x1FFF == 0).all(axis=1)
        total = fixed.sum(axis=1)
        return y / xp.where(coarse & (abs(total - 1) <= _HALF_ROUNDING), total, 1)[:, None]

    def _margins(self, z: Array, y: Array) -> Array:
        return jnp.where(y > 0, z, jnp.inf).min(axis=1, keepdims=True) - z

    def _contrasts(self, rows: Array) -> Array:
        return jnp.kron(rows, (jnp.eye(self.k) - jnp.eye(self.k)[0])[1:])

    def _deviances(self, z: Array, y: Array) -> Array:
        return 2 * divergence(y, self.log_probabilities(z)).sum(axis=1)

    def _pearson(self, z: Array, y: Array) -> tuple[Array, Array]:
        return -self.slope(z, y), links.softmax(z)


@dataclass(frozen=True)
class OneVsAll(Multiclass, _Logistic):
    """`k` binary models, each of one class against the rest.

    `y` holds integers `0..k-1`, or is an `(n, k)` matrix of numbers in [0, 1]. Predicted
    probabilities are scaled to sum to 1, unless `multilabel` lets a row have several classes.
    Weights may be `(n, k)`, and `l2`, `l1` and `bounds` may be `(d, k)`.
    """

    multilabel: bool = False
    _per_class, _supports = Binary(), ("rows", "rates")

    @property
    def _has_threshold(self) -> bool:
        return self.multilabel

    @property
    def _has_one_class_a_row(self) -> bool:
        return not self.multilabel

    def loss(self, z: Array, y: Array) -> Array:
        return links.binary_cross_entropy(z, y).sum(axis=-1)

    def _weighted_losses(self, z: Array, weights: Array, y: Array) -> Array:
        if weights.ndim == 1:
            return super()._weighted_losses(z, weights, y)
        return jnp.sum(weights * links.binary_cross_entropy(z, self._targets(y)), axis=-1)

    def log_probabilities(self, z: Array) -> Array:
        each = super().log_probabilities(z)
        # In log space, sigmoids that underflow keep their order.
        return each if self.multilabel else links.log_softmax(each)

    def _summarize(self, y: Array, shares: Array) -> Array:
        if y.ndim == 2 or shares.ndim == 2:
            return Classifier._summarize(self, self._targets(y), shares)
        own = weight_by_class(y, shares, self.k)
        xp, total = library_of(own), own.sum()
        # For a class that has most of the weight, `total - own` would lose the others' digits.
        most = own > 0.75 * total
        others = xp.where(most, xp.where(most, 0, own).sum(), total - own)
        return xp.stack([others, own], axis=-1)

    def _class_shares(self, summary: Array) -> Array:
        return summary[:, 1]
