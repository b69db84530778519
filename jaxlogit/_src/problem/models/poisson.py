"""Poisson regression."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.problem.models.base import LEAST_SHARE, Model, divergence

_STIRLING = 30
"""From this count, three terms of Stirling's series leave an error of 3e-14."""


@dataclass(frozen=True)
class Poisson(Model):
    """Counts with the mean `exp(logit)`. `y` is zero or more, and need not be whole.

    For rates, pass the logarithm of the exposure as `offset`.

    >>> result = fit([[0.0], [1.0]], [3, 6], model=Poisson())
    >>> round(float(jnp.exp(result.params.coef[0])), 2)
    2.0
    """

    convex, _starts_at_optimum, title, _ratio = True, True, "Poisson regression", "rate_ratio"

    def loss(self, z: Array, y: Array) -> Array:
        return divergence(y, z) + _least_loss(y)

    def mean(self, z: Array) -> Array:
        return jnp.exp(z)

    def valid_labels(self, y: Array) -> Array:
        return (y >= 0) & (y < jnp.inf)

    def describe_labels(self) -> str:
        return "counts, which are zero or more. Drop or correct the others."

    def _start(self, summary: Array) -> Array:
        return jnp.log(jnp.maximum(summary[0], LEAST_SHARE))

    def _recession(self, y: Array) -> Array:
        return jnp.where(y == 0, -1.0, 0.0)

    def _deviances(self, z: Array, y: Array) -> Array:
        return 2 * divergence(y, z)


def _least_loss(y: Array) -> Array:
    """`log(y!) - y * log(y) + y`, whose terms cancel for a large count."""
    few, many = jnp.minimum(y, _STIRLING), jnp.maximum(y, _STIRLING)
    series = (1 / 12 - (1 / 360 - 1 / (1260 * many**2)) / many**2) / many
    direct = lax.lgamma(few + 1) - few * jnp.log(jnp.where(few > 0, few, 1)) + few
    direct = jnp.where(y == 0, 0, direct)  # `lgamma(1)` is not quite 0
    return jnp.where(y < _STIRLING, direct, jnp.log(2 * math.pi * many) / 2 + series)
