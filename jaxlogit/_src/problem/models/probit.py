"""The probit model."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.problem.models.base import Bernoulli

_TAIL = 3.0
"""Beyond this logit, Laplace's continued fraction needs 12 terms in float32 and 36 in float64."""

_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


@dataclass(frozen=True)
class Probit(Bernoulli):
    """Two classes: `p = Phi(logit)`, the normal distribution function. `y` is as for `Binary`.

    >>> result = fit([[0.0], [1.0]], [0.5, 0.8413], model=Probit())
    >>> round(float(result.params.coef[0]), 2)
    1.0
    """

    title = "Probit regression"

    def log_probabilities(self, z: Array) -> Array:
        return _log_cdf(z)

    def mean(self, z: Array) -> Array:
        return lax.erfc(-z / 2**0.5) / 2

    def _start(self, summary: Array) -> Array:
        return super()._start(summary) / 1.8  # the logistic distribution's standard deviation


@jax.jit  # so that its dozens of terms are traced once for each shape
def _excess(z: Array) -> Array:
    """`pdf / cdf + z` at `-|z|`, if that is in the tail, where the sum would cancel."""
    distance, fraction = jnp.maximum(jnp.abs(z), _TAIL), jnp.zeros_like(z)
    for term in range(12 if z.dtype == jnp.float32 else 36, 0, -1):
        fraction = term / (distance + fraction)
    return fraction


def _log_pdf(z: Array) -> Array:
    """The log-density, kept finite so that a side which the label gives no weight adds zero."""
    return -(jnp.minimum(jnp.abs(z), 1e18) ** 2) / 2 - _LOG_ROOT_TWO_PI


@jax.custom_jvp
def _log_cdf(z: Array) -> Array:
    smaller = lax.erfc(jnp.abs(z) / 2**0.5) / 2
    below = jnp.where(z < -_TAIL, _log_pdf(z) - jnp.log(_excess(z) - z), jnp.log(smaller))
    return jnp.where(z > 0, jnp.log1p(-smaller), below)


@jax.custom_jvp
def _mills(z: Array) -> Array:
    """The inverse Mills ratio, `pdf / cdf`."""
    central = 2 * jnp.exp(_log_pdf(z)) / lax.erfc(-jnp.maximum(z, -_TAIL) / 2**0.5)
    return jnp.where(z < -_TAIL, _excess(z) - z, central)


_log_cdf.defjvps(lambda dz, _, z: _mills(z) * dz)
_mills.defjvps(lambda dz, ratio, z: -ratio * jnp.where(z < -_TAIL, _excess(z), ratio + z) * dz)
