"""The penalties and bounds of the objective."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxlogit._src.basics.arrays import along_rows, epsilon, inner


class Face(NamedTuple):
    """The box around a point in which the objective is smooth, and which a descent would enter."""

    lower: Array
    upper: Array
    slope: Array
    """What L1 adds to the gradient in the box."""
    open: Array
    """The coefficients that are free to move: not held at zero or at a bound."""


class Penalty(NamedTuple):
    """One value for each row of the coefficients, or None for a term that is absent."""

    l2: Array
    l1: Any = None
    lower: Any = None
    upper: Any = None

    @property
    def smooth(self) -> bool:
        return self.l1 is None and self.lower is None

    def ridge(self, coef: Array) -> Array:
        return inner(self.hessian_times(coef), coef) / 2

    def value(self, coef: Array) -> Array:
        if self.l1 is None:
            return self.ridge(coef)
        # Unlike `abs`, this has the subgradient 0 at 0.
        return self.ridge(coef) + inner(along_rows(self.l1, coef) * jnp.sign(coef), coef)

    def hessian_times(self, direction: Array) -> Array:
        return along_rows(self.l2, direction) * direction

    @property
    def plain(self) -> Array:
        """The rows with no kink and no bound."""
        plain = jnp.ones(self.l2.shape, bool) if self.l1 is None else self.l1 == 0
        if self.lower is None:
            return plain
        return plain & (self.lower == -jnp.inf) & (self.upper == jnp.inf)

    @property
    def unpenalized(self) -> Array:
        return (self.l2 == 0) if self.l1 is None else (self.l2 == 0) & (self.l1 == 0)

    def box(self, like: Array) -> tuple[Array, Array]:
        if self.lower is None:
            return jnp.full_like(like, -jnp.inf), jnp.full_like(like, jnp.inf)
        zeros = jnp.zeros_like(like)
        return along_rows(self.lower, like) + zeros, along_rows(self.upper, like) + zeros

    def clip(self, coef: Array) -> Array:
        return coef if self.lower is None else jnp.clip(coef, *self.box(coef))

    def interior(self, coef: Array) -> Array:
        """The coefficients that are at no kink and no bound."""
        lower, upper = self.box(coef)
        inside = (lower < coef) & (coef < upper)
        if self.l1 is None:
            return inside
        return inside & ((coef != 0) | along_rows(self.l1 == 0, coef))

    def face(self, coef: Array, gradient: Array) -> Face:
        """`gradient` is that of the smooth part of the objective."""
        lower, upper = self.box(coef)
        slope = jnp.zeros_like(coef)
        if self.l1 is not None:
            l1 = along_rows(self.l1, coef)
            positive = jnp.where(coef == 0, gradient < 0, coef > 0)
            slope = jnp.where(positive, l1, -l1)
            lower = jnp.where((l1 > 0) & positive, jnp.maximum(lower, 0), lower)
            upper = jnp.where((l1 > 0) & ~positive, jnp.minimum(upper, 0), upper)
        pull = gradient + slope
        # A pull that is only rounding must not turn an exact zero into a tiny number.
        noise = 32 * epsilon(coef) * jnp.abs(slope)
        held = ((coef <= lower) & (pull >= -noise)) | ((coef >= upper) & (pull <= noise))
        return Face(lower, upper, slope, ~held)
