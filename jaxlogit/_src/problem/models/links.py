"""The link functions, accurate in value and in every derivative far into the tails."""

from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxlogit._src.execution import plan
from jaxlogit._src.execution.boundary import in_standard_modes
from jaxlogit._src.numerics.arrays import define_jvp, einsum


def _floating(x: ArrayLike) -> Array:
    return jnp.asarray(x, float)


def _decay(z: Array) -> Array:
    """`exp(-|z|)`. Each side is a smooth formula, so derivatives are right at 0 too."""
    return jnp.exp(jnp.where(z > 0, -z, z))


def sigmoid(z: ArrayLike) -> Array:
    """The probability with log-odds `z`: `1 / (1 + exp(-z))`.

    Args:
        z: Logits, of any shape.

    >>> float(sigmoid(0.0))
    0.5
    """
    z = _floating(z)
    decay = _decay(z)
    smaller = decay / (1 + decay)
    return jnp.where(z > 0, 1 - smaller, smaller)


def odds(p: ArrayLike) -> Array:
    """The odds of a probability: `p / (1 - p)`.

    Args:
        p: Probabilities, of any shape.

    >>> float(odds(0.75))
    3.0
    """
    p = _floating(p)
    return p / (1 - p)


def logit(p: ArrayLike) -> Array:
    """The log-odds of a probability, and the inverse of `sigmoid`: `log(p / (1 - p))`.

    Args:
        p: Probabilities, of any shape.

    >>> float(logit(0.5))
    0.0
    """
    return jnp.log(odds(p))


def softmax(z: ArrayLike, axis: int = -1) -> Array:
    """Class probabilities from logits: `exp(z) / sum(exp(z))` along `axis`.

    Args:
        z: Logits.
        axis: That of the classes.

    >>> softmax([3.0, 3.0]).tolist()
    [0.5, 0.5]
    """
    return jnp.moveaxis(_softmax(jnp.moveaxis(_floating(z), axis, -1)), -1, axis)


def binary_cross_entropy(z: Array, y: Array | float) -> Array:
    """`-y log(p) - (1 - y) log(1 - p)` for `p = sigmoid(z)`."""
    return jnp.log1p(_decay(z)) + jnp.where(z > 0, 1 - y, -y) * z


def _class_inner(a: Array, b: Array) -> Array:
    # Where lanes share one factor, XLA's sum of a product is very slow on a CPU.
    return einsum("...k,...k->...", a, b)


def across_classes(combine: Any, a: Array, by_slices: bool = True) -> Array:
    """A reduction that keeps the last axis. If that is short, slices are far quicker."""
    if by_slices and a.ndim > 1 and 0 < a.shape[-1] <= plan.FEW_CLASSES:
        return reduce(combine, [a[..., c : c + 1] for c in range(a.shape[-1])])
    return combine.reduce(a, axis=-1, keepdims=True)


def _softmax_terms(z: Array, by_slices: bool = False) -> tuple[Array, Array, Array]:
    """Logits less the largest, their exponentials, and the sum of those less 1.

    In a loss and its gradient, XLA would find the exponentials anew for each slice.
    """
    across = partial(across_classes, by_slices=by_slices)
    behind = z - across(jnp.maximum, z)
    exponentials = jnp.exp(behind)
    leading = jnp.floor(exponentials)
    ties = across(jnp.add, leading) - 1
    return behind, exponentials, across(jnp.add, exponentials - leading) + ties


@jax.custom_jvp
def _softmax(z: Array) -> Array:
    _, exponentials, rest = _softmax_terms(z, by_slices=True)
    return exponentials * (1 / (1 + rest))


@jax.custom_jvp
def log_softmax(z: Array) -> Array:
    behind, _, rest = _softmax_terms(z)
    return behind - jnp.log1p(rest)


def log_softmax_tangent(p: Array, dz: Array) -> Array:
    """How `log(p)` moves with the logits: `dz` less its mean under `p`."""
    # The second round restores what the first cancels when one probability is nearly 1.
    for _ in range(2):
        dz = dz - _class_inner(p, dz)[..., None]
    return dz


log_softmax.defjvps(in_standard_modes(lambda dz, _, z: log_softmax_tangent(_softmax(z), dz)))
_softmax.defjvps(in_standard_modes(lambda dz, p, _: p * log_softmax_tangent(p, dz)))


@jax.custom_jvp
def softmax_cross_entropy(z: Array, y: Array) -> Array:
    """`-sum(y * log(softmax(z)))`, for rows of `y` that sum to 1."""
    behind, _, rest = _softmax_terms(z)
    return jnp.log1p(rest[..., 0]) - _class_inner(y, behind)


@jax.custom_jvp
def _softmax_residual(z: Array, y: Array) -> Array:
    """`softmax(z) - y`, which keeps its digits where both are nearly 1."""
    _, exponentials, rest = _softmax_terms(z)
    share = 1 / (1 + rest)
    return jnp.where(exponentials == 1, (1 - y) - rest * share, exponentials * share - y)


define_jvp(
    softmax_cross_entropy,
    lambda z, y, dz: _class_inner(_softmax_residual(z, y), dz),
    lambda z, y, dy: -(log_softmax(z) * dy).sum(axis=-1),
)
define_jvp(
    _softmax_residual,
    lambda z, y, dz: jax.jvp(_softmax, (z,), (dz,))[1],
    lambda z, y, dy: _softmax(z) * dy.sum(axis=-1, keepdims=True) - dy,
)
