"""The penalties and bounds of the objective."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit._src.numerics.arrays import along_rows, inner


class Orthant(NamedTuple):
    """The orthant that a descent would enter, cut by the bounds. The objective is smooth in it."""

    lower: Array
    upper: Array
    slope: Array
    """What L1 adds to the gradient in the box."""
    free: Array
    """The coefficients that are free to move: not held at zero or at a bound."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ElasticNet:
    """L2, L1 and bounds: one value for each row of the coefficients, or None if absent.

    Until a one-vs-all problem is split, each may have a value for each class too.
    """

    l2: Array
    l1: Array | None = None
    lower: Array | None = None
    upper: Array | None = None
    on_every_feature: bool = field(default=False, metadata={"static": True})
    """Whether all features are known to be penalized, which spares compiling a separation test."""
    rounding: float = field(default=0.0, metadata={"static": True})
    """A gradient that is past `l1` by only this share must not turn a zero into a tiny number."""

    @property
    def smooth(self) -> bool:
        return self.l1 is None and self.lower is None

    def extended(self, count: int) -> "ElasticNet":
        """The same penalty with `count` more rows, which are free."""

        def longer(rows: Array | None, absent: float) -> Array | None:
            return None if rows is None else jnp.concatenate([rows, jnp.full(count, absent)])

        l2, l1 = jnp.pad(self.l2, (0, count)), longer(self.l1, 0.0)
        lower, upper = longer(self.lower, -np.inf), longer(self.upper, np.inf)
        return replace(self, l2=l2, l1=l1, lower=lower, upper=upper)

    def value(self, coef: Array) -> Array:
        if self.l1 is None:
            return self.ridge(coef)
        # Unlike `abs`, this has the subgradient 0 at 0.
        return self.ridge(coef) + inner(along_rows(self.l1, coef) * jnp.sign(coef), coef)

    def prox(self, coef: Array, step: Array | float) -> Array:
        """The minimizer of `step * value(x) + |x - coef|**2 / 2` within the bounds."""
        if self.l1 is not None:
            reach = step * along_rows(self.l1, coef)
            coef = coef - jnp.clip(coef, -reach, reach)
        coef = coef / (1 + step * along_rows(self.l2, coef))
        return coef if self.lower is None else jnp.clip(coef, *self.box(coef))

    def ridge(self, coef: Array) -> Array:
        return inner(self.hessian_times(coef), coef) / 2

    def hessian_times(self, direction: Array) -> Array:
        """The ridge's Hessian times `direction`, which is also the ridge's gradient there."""
        return along_rows(self.l2, direction) * direction

    @property
    def smooth_rows(self) -> Array:
        """The rows with no kink and no bound."""
        no_kink = jnp.ones(self.l2.shape, bool) if self.l1 is None else self.l1 == 0
        if self.lower is None:
            return no_kink
        return no_kink & (self.lower == -np.inf) & (self.upper == np.inf)

    def pull(self, gradient: Array, doubt: Array | float = 0.0) -> Array:
        """How hard a `gradient` that may be off by `doubt` pulls each zero, within the bounds."""
        lower, upper = self.box(gradient)
        down, up = doubt + gradient, doubt - gradient
        return jnp.maximum(jnp.where(lower < 0, down, 0), jnp.where(upper > 0, up, 0))

    @property
    def unpenalized(self) -> Array:
        if self.l1 is None:
            return self.l2 == 0
        return along_rows(self.l2 == 0, self.l1) & along_rows(self.l1 == 0, self.l2)

    def box(self, like: Array) -> tuple[Array, Array]:
        if self.lower is None or self.upper is None:
            return jnp.full(like.shape, -np.inf), jnp.full(like.shape, np.inf)
        zeros = jnp.zeros(like.shape)
        return along_rows(self.lower, like) + zeros, along_rows(self.upper, like) + zeros

    def interior(self, coef: Array) -> Array:
        """The coefficients that are at no kink and no bound."""
        lower, upper = self.box(coef)
        inside = (lower < coef) & (coef < upper)
        if self.l1 is None:
            return inside
        return inside & ((coef != 0) | along_rows(self.l1 == 0, coef))

    def subgradient(self, coef: Array, gradient: Array) -> tuple[Array, Array]:
        """The minimum-norm subgradient, and how far `gradient` may change while that stays 0."""
        lower, upper = self.box(coef)
        l1 = 0 if self.l1 is None else along_rows(self.l1, coef)
        least = jnp.where(coef <= lower, -np.inf, jnp.where(coef > 0, l1, -l1)) + gradient
        most = jnp.where(coef >= upper, np.inf, jnp.where(coef < 0, -l1, l1)) + gradient
        return jnp.clip(0, least, most), jnp.minimum(-least, most)

    def orthant(self, coef: Array, gradient: Array) -> Orthant:
        """The orthant that a descent from `coef` enters, given the smooth part's `gradient`."""
        lower, upper = self.box(coef)
        slope = jnp.zeros(coef.shape)
        if self.l1 is not None:
            l1 = along_rows(self.l1, coef)
            positive = (coef > 0) | ((coef == 0) & (gradient < 0))
            slope = jnp.where(positive, l1, -l1)
            lower = jnp.where((l1 > 0) & positive, jnp.maximum(lower, 0), lower)
            upper = jnp.where((l1 > 0) & ~positive, jnp.minimum(upper, 0), upper)
        total, noise = gradient + slope, self.rounding * jnp.abs(slope)
        held = ((coef <= lower) & (total >= -noise)) | ((coef >= upper) & (total <= noise))
        return Orthant(lower, upper, slope, ~held)
