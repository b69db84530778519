"""The models. Each is one row loss in logit space, and knows its labels; JAX differentiates it.

`loss`, `mean` and what follows from them are always traced. Methods that are written in `xp` may
also be run by NumPy.
"""

import operator
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit._src.basics import links
from jaxlogit._src.basics.arrays import along_rows
from jaxlogit._src.execution.namespace import xp

_LEAST_SHARE = 1e-15
"""As a start, it puts a class that has no rows within any tolerance of its limit at once."""


class Model:
    """A frozen dataclass that gives `loss` and `mean`. Equal models share compiled programs."""

    coupled: ClassVar[bool] = False
    """Whether a row's logits act together, and only through their differences."""
    quadratic: ClassVar[bool] = False
    """Whether the curvature is the same everywhere."""
    has_classes: ClassVar[bool] = False
    """Such a model is a `Classifier`, and its data can be separated."""
    per_class: ClassVar["Model | None"] = None
    """If each class is a problem of its own, the model of one."""
    supports: ClassVar[tuple[str, ...]] = ()
    """Of "inference" and "firth"."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_static(cls)

    @property
    def logit_shape(self) -> tuple[int, ...]:
        """Of one row."""
        return ()

    @property
    def has_threshold(self) -> bool:
        """Whether each logit is a yes or no of its own."""
        return False

    def loss(self, z: Array, y: Array) -> Array:
        """Each row's negative log-likelihood, from logits and `targets` of the same shape."""
        raise NotImplementedError

    def mean(self, z: Array) -> Array:
        """The expected target."""
        raise NotImplementedError

    def predict(self, z: Array, threshold: Array) -> Array:
        return self.mean(z)

    def slope(self, z: Array, y: Array) -> Array:
        return jax.grad(lambda z: self.loss(z, y).sum())(z)

    def curvature(self, z: Array, y: Array) -> Array:
        """What `hessian_times` needs of each row, so that many products can share it."""
        return jax.jvp(lambda z: self.slope(z, y), (z,), (jnp.ones_like(z),))[1]

    def hessian_times(self, curvature: Array, dz: Array) -> Array:
        """Each row's Hessian in logit space, times `dz`."""
        return curvature * dz

    def variance(self, curvature: Array) -> Array:
        """The diagonal of each row's Hessian in logit space."""
        return curvature

    def limit_move(self, z: Array, dz: Array) -> Array:
        """`dz`, cut so that the slopes which it predicts are half-way inside their range."""
        return dz

    def lasting(self, z: Array, reach: Array) -> tuple[Any, Array]:
        """A factor and logits, whose curvature the slopes have room for: see the derivation.

        `reach` is each row's weight over four times the gap that is to be shown.
        """
        return 1.0, z

    def largest_curvature(self, z: Array, y: Array, error: Array) -> Array:
        """Of each row, along moves of at most 1 in each logit, within `error` of `z`."""
        return self.curvature(z, y)

    def targets(self, y: Array) -> Array:
        """`y` in the shape of the logits."""
        return y

    def valid_labels(self, y: Array) -> Array:
        """For each row of `y`, whether the model can take it."""
        return xp.isfinite(y)

    def summarize(self, y: Array, shares: Array) -> Array:
        """What the methods below need of the labels. Here, their mean and their variance."""
        # Measured from a row that counts, a constant has a variance of exactly 0.
        level = xp.where(shares > 0, y, -jnp.inf).max()
        mean = (shares * (y - level)).sum()
        return xp.stack([level + mean, (shares * (y - level - mean) ** 2).sum()])

    def pool(self, first: Any, second: Any, share: float) -> Any:
        """The summary of two sets of rows, of which the `second` has this `share` of the weight."""
        between = share * (1 - share) * (second[0] - first[0]) ** 2
        return first + share * (second - first) + xp.stack([0 * between, between])

    def start(self, summary: Array) -> Array:
        """The logits that a search starts from: the best that use no feature, if known."""
        return xp.zeros(self.logit_shape)

    def loss_scale(self, summary: Array) -> Any:
        """What `tol` is a share of."""
        return 1.0


class Classifier(Model):
    """Its summary has the weighted share of each outcome along the last axis."""

    has_classes = True

    @property
    def n_classes(self) -> int:
        return 2

    @property
    def exclusive(self) -> bool:
        """Whether each row has exactly one class."""
        return True

    def log_probabilities(self, z: Array) -> Array:
        return -links.binary_cross_entropy(z, 1.0)

    def mean(self, z: Array) -> Array:
        return links.sigmoid(z) if self.has_threshold else jnp.exp(self.log_probabilities(z))

    def predict(self, z: Array, threshold: Array) -> Array:
        if self.has_threshold:
            chosen, unknown = z >= links.logit(threshold), jnp.isnan(z)
        else:
            chosen, unknown = z.argmax(axis=-1), jnp.isnan(z).any(axis=-1)
        return jnp.where(unknown, -1, chosen).astype(jnp.int32)

    def limit_move(self, z: Array, dz: Array) -> Array:
        return jnp.clip(dz, -0.5 / links.sigmoid(-z), 0.5 / links.sigmoid(z))

    def lasting(self, z: Array, reach: Array) -> tuple[Any, Array]:
        no, yes = (_lasting_log_mass(-links.binary_cross_entropy(z, y), reach) for y in (0, 1))
        return jnp.exp(no) + jnp.exp(yes), yes - no

    def largest_curvature(self, z: Array, y: Array, error: Array) -> Array:
        return jnp.minimum(jnp.exp(error - jnp.abs(z)), 0.25)

    def class_targets(self, y: Array) -> Array:
        """With a column for each class."""
        return xp.stack([1 - y, y], axis=-1)

    def valid_labels(self, y: Array) -> Array:
        return (y >= 0) & (y <= 1)

    def summarize(self, y: Array, shares: Array) -> Array:
        return xp.stack([(along_rows(shares, y) * a).sum(axis=0) for a in (1 - y, y)], axis=-1)

    def pool(self, first: Any, second: Any, share: float) -> Any:
        return (1 - share) * first + share * second

    def class_shares(self, summary: Array) -> Array:
        return summary

    def start(self, summary: Array) -> Array:
        level = xp.log(xp.maximum(summary, _LEAST_SHARE))
        return level if self.coupled else level[..., 1] - level[..., 0]

    def margins(self, z: Array, y: Array) -> Array:
        """How far the label's logit is ahead of each other class. Separation makes it grow."""
        return xp.where(y == 1, z, xp.where(y == 0, -z, -xp.abs(z)))


def _lasting_log_mass(log_p: Array, reach: Array) -> Array:
    """The logarithm of `min(p, reach * p**2)`, finite even where `reach` is 0."""
    return log_p + jnp.minimum(log_p + jnp.log(jnp.maximum(reach, 1e-30)), 0)


@dataclass(frozen=True)
class Binary(Classifier):
    """Two classes: `p = sigmoid(logit)`. `y` holds booleans or numbers in [0, 1]."""

    supports = ("inference", "firth")

    @property
    def has_threshold(self) -> bool:
        return True

    def loss(self, z: Array, y: Array) -> Array:
        return links.binary_cross_entropy(z, y)


@dataclass(frozen=True)
class Linear(Model):
    """Linear regression under half the squared error. `y` holds any real numbers."""

    quadratic = True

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


@dataclass(frozen=True)
class _Multiclass(Classifier):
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


@dataclass(frozen=True)
class Softmax(_Multiclass):
    """`k` exclusive classes: `p = softmax(logits)`.

    `y` holds integers `0..k-1`, or is an `(n, k)` matrix whose rows sum to 1.
    """

    coupled = True
    supports = ("inference",)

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

    def limit_move(self, z: Array, dz: Array) -> Array:
        p = links.softmax(z)
        # Cutting class by class spares the others. It shifts the mean, so it leaves a little room.
        move = links.log_softmax_tangent(p, jnp.maximum(links.log_softmax_tangent(p, dz), -0.4))
        return move / jnp.maximum(-2 * move.min(axis=-1, keepdims=True), 1)

    def lasting(self, z: Array, reach: Array) -> tuple[Any, Array]:
        log_mass = _lasting_log_mass(links.log_softmax(z), reach[:, None])
        return jnp.exp(log_mass).sum(axis=-1), log_mass

    def largest_curvature(self, z: Array, y: Array, error: Array) -> Array:
        leads = jnp.arange(self.k) == z.argmax(axis=-1, keepdims=True)
        odds = jnp.exp(z - z.max(axis=-1, keepdims=True) + 2 * error[:, None])
        return jnp.minimum(4 * jnp.where(leads, 0, odds).sum(axis=-1), 1)

    def valid_labels(self, y: Array) -> Array:
        in_range = super().valid_labels(y)
        # Float32's rounding, over a thousand classes.
        return in_range if y.ndim == 1 else in_range & (xp.abs(y.sum(axis=1) - 1) <= 1e-4)

    def summarize(self, y: Array, shares: Array) -> Array:
        return xp.weight_by_class(y, shares, self.k) if y.ndim == 1 else xp.cross(shares, y)

    def margins(self, z: Array, y: Array) -> Array:
        return xp.where(y > 0, z, jnp.inf).min(axis=1, keepdims=True) - z


@dataclass(frozen=True)
class OneVsAll(_Multiclass):
    """`k` binary models, each of one class against the rest.

    `y` holds integers `0..k-1`, or is an `(n, k)` matrix of numbers in [0, 1]. Predicted
    probabilities are scaled to sum to 1, unless `multilabel` lets a row have several classes.
    """

    multilabel: bool = False

    per_class = Binary()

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
        if y.ndim == 2:
            return super().summarize(y, shares)
        own = xp.weight_by_class(y, shares, self.k)
        return xp.stack([xp.matmul(1 - xp.eye(self.k), own), own], axis=-1)

    def class_shares(self, summary: Array) -> Array:
        return summary[:, 1]
