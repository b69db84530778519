"""Firth's bias reduction: the likelihood times Jeffreys' prior (Biometrika 80, 1993)."""

from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlogit._src.numerics.factorizations import inverse_cholesky
from jaxlogit._src.numerics.matrices.whitening import whiten
from jaxlogit._src.problem.objective import Objective, Point


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FirthObjective(Objective):
    """J less `log(det(information)) / (2 * total weight)`, which always has a finite optimum."""

    basis: Array
    """The information is formed in this basis, where it is well conditioned."""

    has_prior = True

    @classmethod
    def of(cls, likelihood: Objective) -> "FirthObjective":
        design, weights = lax.stop_gradient((likelihood.design, likelihood.rows.weights))
        basis = whiten(partial(design.gram, weights), jnp.zeros(design.width))
        return cls(**vars(likelihood), basis=basis)

    def _prior(self, theta: Array) -> Array:
        design, weight = self.design, self.summary.weight
        # From the user's units to the basis, which is triangular. It is 0 for an aliased column.
        stretch = jnp.abs(jnp.diagonal(self.basis)) * design.per_column(design.scale, 1.0)
        curvature, kept = self.curvature_of(self.logits_at(theta)).total, stretch > 0
        information = design.gram(curvature, self.basis) + jnp.diag(~kept)
        root = 1 / jnp.diagonal(inverse_cholesky(information))
        in_user_units = root * jnp.sqrt(weight) / jnp.where(kept, stretch, 1)
        return -jnp.sum(kept * jnp.log(in_user_units)) / weight

    def evaluate(self, theta: Array) -> Point:
        point, (value, gradient) = super().evaluate(theta), jax.value_and_grad(self._prior)(theta)
        return point._replace(value=point.value + value, gradient=point.gradient + gradient)

    def prior_hessian_times(self, point: Point, direction: Array) -> Array:
        own = jax.jvp(jax.grad(self._prior), (point.theta,), (direction,))[1]
        return own + super().prior_hessian_times(point, direction)

    def base_rate(self) -> Array:
        """Half a row of each class keeps the start finite, as it does the optimum."""
        weight = self.summary.weight
        summary = self.summary._replace(labels=(weight * self.summary.labels + 0.5) / (weight + 1))
        return Objective.base_rate(replace(self, summary=summary))
