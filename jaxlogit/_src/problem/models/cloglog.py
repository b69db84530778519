"""The complementary log-log model."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from jaxlogit._src.problem.models.base import LEAST_SHARE, Bernoulli

_SMALL_HAZARD = 0.1
"""Below this hazard, five terms of a series have float64's digits, and their curvature too."""

_CERTAIN, _STRAIGHT = 7.0, 40.0
"""At the first logit `1 - p` underflows. From the second the hazard grows along its tangent."""


@dataclass(frozen=True)
class CLogLog(Bernoulli):
    """Two classes: `p = 1 - exp(-exp(logit))`, as for an event within a period of time.

    `y` is as for `Binary`. A coefficient is a log hazard ratio.

    >>> result = fit([[0.0], [1.0]], [0.5, 0.75], model=CLogLog())
    >>> round(float(jnp.exp(result.params.coef[0])), 2)
    2.0
    """

    title, _ratio = "Complementary log-log regression", "hazard_ratio"

    def log_probabilities(self, z: Array) -> Array:
        hazard = jnp.exp(jnp.minimum(z, _CERTAIN))
        small = hazard < _SMALL_HAZARD
        terms = jnp.array([-1 / 9676800, 1 / 181440, -1 / 2880, 1 / 24, 0], hazard.dtype)
        rare = z - hazard / 2 + jnp.polyval(terms, jnp.where(small, hazard, 0) ** 2)
        return jnp.where(small, rare, jnp.log1p(-jnp.exp(-jnp.where(small, 1, hazard))))

    def _log_complement(self, z: Array) -> Array:
        # Finite, so that it counts for nothing in a row whose label is 1.
        far = z > _STRAIGHT
        return -jnp.exp(jnp.where(far, _STRAIGHT, z)) * jnp.where(far, 1 + z - _STRAIGHT, 1)

    def mean(self, z: Array) -> Array:
        return -jnp.expm1(self._log_complement(z))

    def _start(self, summary: Array) -> Array:
        return jnp.log(jnp.maximum(-jnp.log(jnp.maximum(summary[0], LEAST_SHARE)), LEAST_SHARE))
