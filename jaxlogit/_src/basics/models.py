"""The logistic models and least squares, for which the bound on the gap has a closed form."""

import operator
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit._src.basics import links
from jaxlogit._src.basics.model import Bernoulli, Classifier, Model, divergence
from jaxlogit._src.execution.namespace import xp

_SAFE_LOGIT_MOVE = 0.75
"""Within this move the curvature changes so little that a Newton step cannot go uphill."""

_ROUNDING, _HALF_ROUNDING = 1e-4, 2.0**-6
"""Of a row of soft labels: in float32 over a thousand classes, and two last digits of bfloat16."""


class _Logistic(Bernoulli):
    logistic, overflows, starts_at_optimum, ratio = True, False, True, "odds_ratio"

    def log_probabilities(self, z: Array) -> Array:
        return -links.binary_cross_entropy(z, 1.0)

    def mean(self, z: Array) -> Array:
        return links.sigmoid(z) if self.has_threshold else jnp.exp(self.log_probabilities(z))

    def limit_move(self, z: Array, y: Array, dz: Array) -> Array:
        return jnp.clip(dz, -0.5 / links.sigmoid(-z), 0.5 / links.sigmoid(z))

    def lasting(self, z: Array, y: Array, reach: Array) -> tuple[Any, Array]:
        no, yes = (_lasting_log_mass(-links.binary_cross_entropy(z, y), reach) for y in (0, 1))
        return jnp.exp(no) + jnp.exp(yes), yes - no

    def overshoots(self, z: Array, y: Array, dz: Array) -> Array:
        return jnp.abs(dz) > _SAFE_LOGIT_MOVE

    def largest_curvature(self, z: Array, y: Array, error: Array) -> Array:
        nearest = jnp.abs(z) if z.ndim == 1 else jnp.abs(z).min(axis=1)
        return jnp.minimum(jnp.exp(error - nearest), 0.25) * (z.size // len(z))

    def certainty(self, z: Array, y: Array) -> Array:
        return self.margins(z, y)


def _lasting_log_mass(log_p: Array, reach: Array) -> Array:
    """The logarithm of `min(p, reach * p**2)`, finite even where `reach` is 0."""
    return log_p + jnp.minimum(log_p + jnp.log(jnp.maximum(reach, 1e-30)), 0)


@dataclass(frozen=True)
class Binary(_Logistic):
    """Two classes: `p = sigmoid(logit)`. `y` holds booleans or numbers in [0, 1]."""

    supports, title = (*Model.supports, "firth"), "Logistic regression"

    def loss(self, z: Array, y: Array) -> Array:
        return links.binary_cross_entropy(z, y)


@dataclass(frozen=True)
class Linear(Model):
    """Linear regression under half the squared error. `y` holds any real numbers."""

    convex, quadratic, overflows, starts_at_optimum = True, True, False, True
    supports = ("rows", "rates")

    def loss(self, z: Array, y: Array) -> Array:
        return (z - y) ** 2 / 2

    def mean(self, z: Array) -> Array:
        return z

    def start(self, summary: Array) -> Array:
        return summary[0]

    def loss_scale(self, summary: Array) -> Any:
        mean, variance = summary[0], summary[1]
        # A constant y has no scale but its size.
        return xp.where(variance > 0, variance, xp.where(mean == 0, 1, mean**2))

    def limit_move(self, z: Array, y: Array, dz: Array) -> Array:
        return dz

    def lasting(self, z: Array, y: Array, reach: Array) -> tuple[Any, Array]:
        return 1.0, z

    def largest_curvature(self, z: Array, y: Array, error: Array) -> Array:
        return self.curvature(z, y)


@dataclass(frozen=True)
class Multiclass(Classifier):
    """Its labels are class numbers."""

    k: int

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

    @property
    def n_classes(self) -> int:
        return self.k

    @property
    def logit_shape(self) -> tuple[int, ...]:
        return (self.k,)

    @property
    def has_threshold(self) -> bool:
        return False

    def targets(self, y: Array) -> Array:
        """Class numbers become indicator rows."""
        if y.ndim == 2:
            return y
        return (y[:, None] == xp.arange(self.k, dtype=y.dtype)).astype(y.dtype)

    def class_targets(self, y: Array) -> Array:
        return self.targets(y)

    def valid_labels(self, y: Array) -> Array:
        if y.ndim == 1:
            return (y >= 0) & (y < self.k) & (y == xp.round(y))
        return super().valid_labels(y).all(axis=1)

    def summarize(self, y: Array, shares: Array) -> Array:
        return xp.weight_by_class(y, shares, self.k) if y.ndim == 1 else xp.cross(shares, y)


@dataclass(frozen=True)
class Softmax(Multiclass, _Logistic):
    """`k` exclusive classes: `p = softmax(logits)`.

    `y` holds integers `0..k-1`, or is an `(n, k)` matrix whose rows sum to 1.
    """

    coupled, elementwise, title = True, False, "Softmax regression against class 0"

    def loss(self, z: Array, y: Array) -> Array:
        return links.softmax_cross_entropy(z, y)

    def log_probabilities(self, z: Array) -> Array:
        return links.log_softmax(z)

    def curvature(self, z: Array, y: Array) -> Array:
        return links.softmax(z)

    def hessian_times(self, curvature: Array, dz: Array) -> Array:
        return curvature * links.log_softmax_tangent(curvature, dz)

    def variance(self, curvature: Array) -> Array:
        # The other classes' total has the digits that `1 - p` loses.
        likely = curvature > 0.75
        rest = links.across_classes(xp.add, xp.where(likely, 0, curvature))
        return curvature * xp.where(likely, rest, 1 - curvature)

    def limit_move(self, z: Array, y: Array, dz: Array) -> Array:
        p = links.softmax(z)
        # Cutting class by class spares the others. It shifts the mean, so it leaves a little room.
        move = links.log_softmax_tangent(p, jnp.maximum(links.log_softmax_tangent(p, dz), -0.4))
        return move / jnp.maximum(-2 * move.min(axis=-1, keepdims=True), 1)

    def lasting(self, z: Array, y: Array, reach: Array) -> tuple[Any, Array]:
        log_mass = _lasting_log_mass(links.log_softmax(z), reach)
        return jnp.exp(log_mass).sum(axis=-1), log_mass

    def largest_curvature(self, z: Array, y: Array, error: Array) -> Array:
        leads = jnp.arange(self.k) == z.argmax(axis=-1, keepdims=True)
        odds = jnp.exp(z - z.max(axis=-1, keepdims=True) + 2 * error[:, None])
        return jnp.minimum(4 * jnp.where(leads, 0, odds).sum(axis=-1), 1)

    def valid_labels(self, y: Array) -> Array:
        in_range = super().valid_labels(y)
        if y.ndim == 1:
            return in_range
        return in_range & (xp.abs(y.sum(axis=1) - 1) <= _ROUNDING)

    def exact_labels(self, y: Array, is_half: bool = False) -> Array:
        if y.ndim == 1:
            return y
        fixed = xp.stop_gradient(y)
        # Labels that have since been widened still lack float32's last 13 bits.
        coarse = is_half | (fixed.astype(np.float32).view(np.int32) & 0x1FFF == 0).all(axis=1)
        total = fixed.sum(axis=1)
        return y / xp.where(coarse & (xp.abs(total - 1) <= _HALF_ROUNDING), total, 1)[:, None]

    def margins(self, z: Array, y: Array) -> Array:
        return xp.where(y > 0, z, jnp.inf).min(axis=1, keepdims=True) - z

    def deviances(self, z: Array, y: Array) -> Array:
        return 2 * divergence(y, self.log_probabilities(z)).sum(axis=1)

    def pearson(self, z: Array, y: Array) -> tuple[Array, Array]:
        return -self.slope(z, y), links.softmax(z)


@dataclass(frozen=True)
class OneVsAll(Multiclass, _Logistic):
    """`k` binary models, each of one class against the rest.

    `y` holds integers `0..k-1`, or is an `(n, k)` matrix of numbers in [0, 1]. Predicted
    probabilities are scaled to sum to 1, unless `multilabel` lets a row have several classes.
    Weights may be `(n, k)`, and `l2`, `l1` and `bounds` may be `(d, k)`.
    """

    multilabel: bool = False
    per_class, supports = Binary(), ("rows", "rates")

    @property
    def has_threshold(self) -> bool:
        return self.multilabel

    @property
    def exclusive(self) -> bool:
        return not self.multilabel

    def loss(self, z: Array, y: Array) -> Array:
        return links.binary_cross_entropy(z, y).sum(axis=-1)

    def log_probabilities(self, z: Array) -> Array:
        each = super().log_probabilities(z)
        # In log space, sigmoids that underflow keep their order.
        return each if self.multilabel else links.log_softmax(each)

    def summarize(self, y: Array, shares: Array) -> Array:
        if y.ndim == 2 or shares.ndim == 2:
            return Classifier.summarize(self, self.targets(y), shares)
        own = xp.weight_by_class(y, shares, self.k)
        return xp.stack([xp.matmul(1 - xp.eye(self.k), own), own], axis=-1)

    def class_shares(self, summary: Array) -> Array:
        return summary[:, 1]
