"""The models. Each is one row loss in logit space; JAX supplies its derivatives."""

import operator
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit._src.basics.links import (
    binary_cross_entropy,
    log_softmax,
    log_softmax_tangent,
    softmax,
    softmax_cross_entropy,
)


@dataclass(frozen=True)
class Binary:
    """Two classes: `p = sigmoid(logit)`. `y` holds booleans or numbers in [0, 1]."""


@dataclass(frozen=True)
class Linear:
    """Linear regression under half the squared error. `y` holds any real numbers."""


@dataclass(frozen=True)
class _Multiclass:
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


@dataclass(frozen=True)
class Softmax(_Multiclass):
    """`k` exclusive classes: `p = softmax(logits)`.

    `y` holds integers `0..k-1`, or is an `(n, k)` matrix whose rows sum to 1.
    """


@dataclass(frozen=True)
class OneVsAll(_Multiclass):
    """`k` binary models, each of one class against the rest.

    `y` holds integers `0..k-1`, or is an `(n, k)` matrix of numbers in [0, 1]. Predicted
    probabilities are scaled to sum to 1, unless `multilabel` lets a row have several classes.
    """

    multilabel: bool = False


Model = Binary | Linear | Softmax | OneVsAll


def class_shape(model: Model) -> tuple[int, ...]:
    """The shape of one row's logits."""
    return (model.k,) if isinstance(model, _Multiclass) else ()


def labels_are_independent(model: Model) -> bool:
    """Whether each logit is a yes or no of its own."""
    return isinstance(model, Binary) or getattr(model, "multilabel", False)


def add_offset(z: Array, offset: Array | None) -> Array:
    return z if offset is None else z + offset


def row_loss(model: Model, z: Array, y: Array) -> Array:
    """The negative log-likelihood of each row, from logits and targets of the same shape."""
    match model:
        case Binary():
            return binary_cross_entropy(z, y)
        case OneVsAll():
            return binary_cross_entropy(z, y).sum(axis=-1)
        case Softmax():
            return softmax_cross_entropy(z, y)
        case Linear():
            return (z - y) ** 2 / 2


def row_curvature(model: Model, z: Array) -> Array:
    """What `row_hessian_times` needs of each row, so that many products can share it."""
    if isinstance(model, Softmax):
        return softmax(z)
    slope = jax.grad(lambda z: row_loss(model, z, jnp.zeros_like(z)).sum())
    return jax.jvp(slope, (z,), (jnp.ones_like(z),))[1]


def row_hessian_times(model: Model, curvature: Array, dz: Array) -> Array:
    """Each row's Hessian in logit space, times `dz`."""
    return curvature * (log_softmax_tangent(curvature, dz) if isinstance(model, Softmax) else dz)


def row_variance(model: Model, curvature: Array) -> Array:
    """The diagonal of each row's Hessian in logit space."""
    if not isinstance(model, Softmax):
        return curvature
    likely = curvature > 0.75
    rest = jnp.where(likely, 0, curvature).sum(axis=-1, keepdims=True)
    return curvature * jnp.where(likely, rest, 1 - curvature)


def log_probabilities(model: Binary | Softmax | OneVsAll, z: Array) -> Array:
    if not isinstance(model, Softmax):
        z = -binary_cross_entropy(z, 1.0)
        if isinstance(model, Binary) or model.multilabel:
            return z
    # One-vs-all normalizes in log space too, where sigmoids that underflow keep their order.
    return log_softmax(z)


def targets(model: Model, y: Array) -> Array:
    """`y` in the shape of the logits: class numbers become indicator rows."""
    if class_shape(model) and y.ndim == 1:
        return (y[:, None] == jnp.arange(class_shape(model)[0], dtype=y.dtype)).astype(y.dtype)
    return y


def valid_labels(model: Model, y: Array) -> Array:
    """For each row of `y`, whether the model can take it."""
    if isinstance(model, Linear):
        return jnp.isfinite(y)
    if isinstance(model, _Multiclass) and y.ndim == 1:
        return (y >= 0) & (y < model.k) & (y == jnp.round(y))
    in_range = ((y >= 0) & (y <= 1)).reshape(len(y), -1).all(axis=1)
    if isinstance(model, Softmax):
        return in_range & (jnp.abs(y.sum(axis=1) - 1) <= 1e-4)
    return in_range
