"""Firth's bias reduction: the likelihood times Jeffreys' prior (Biometrika 80, 1993)."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.basics import models
from jaxlogit._src.basics.factorizations import inverse_cholesky
from jaxlogit._src.design.whitening import whiten
from jaxlogit._src.problem.objective import Hessian, Objective, Point


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FirthObjective(Objective):
    """J less `log(det(information)) / (2 * total_weight)`, which always has a finite optimum."""

    total_weight: Array
    basis: Array
    """The information is formed in this basis, where it is well conditioned."""

    convex = False
    can_separate = False

    @classmethod
    def of(cls, plain: Objective, total_weight: Array) -> "FirthObjective":
        design, weights = lax.stop_gradient((plain.design, plain.weights))
        basis = whiten(design, weights, jnp.zeros(design.width, weights.dtype))
        return cls(**vars(plain), total_weight=total_weight, basis=basis)

    def _prior(self, theta: Array) -> Array:
        z = models.add_offset(self.design.times(theta), self.offset)
        information = self.design.gram(
            self.weights * models.row_curvature(self.model, z), self.basis
        )
        # The basis is triangular, and zero for aliased columns, which are left out.
        stretch = jnp.abs(jnp.diagonal(self.basis)) * self.design.pad(self.design.scale, 1.0)
        kept = stretch > 0
        root = 1 / jnp.diagonal(inverse_cholesky(information + jnp.diag(~kept)))
        in_user_units = root * jnp.sqrt(self.total_weight) / jnp.where(kept, stretch, 1)
        return -jnp.sum(kept * jnp.log(in_user_units)) / self.total_weight

    def evaluate(self, theta: Array) -> Point:
        point = super().evaluate(theta)
        prior, pull = jax.value_and_grad(self._prior)(theta)
        return point._replace(value=point.value + prior, gradient=point.gradient + pull)

    def hessian(self, point: Point) -> Hessian:
        likelihood = super().hessian(point)

        def times(v: Array) -> tuple[Array, Array]:
            product, dz = likelihood(v)
            return product + jax.jvp(jax.grad(self._prior), (point.theta,), (v,))[1], dz

        return times

    def base_rate(self) -> Array:
        """Half a row of each class keeps the start finite, as it does the optimum."""
        targets = (self.total_weight * self.targets + 0.5) / (self.total_weight + 1)
        return Objective.base_rate(replace(self, targets=targets))
